"""The frozen models that give scores: each has all of its weights, and reads all of a completion or gives None."""

import subprocess
import sys

import pytest
from peft import LoraConfig
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoModelForTokenClassification

from hf_rlhf_ext.models.loading import (
    load_model,
    peft_task_of,
    record_settings,
    save_beside_adapter,
    tokenizer_of,
    with_adapter,
)
from hf_rlhf_ext.rewards import Dense, Sentiment, SentimentArc, SpanModel, StepModel, Teacher
from hf_rlhf_ext.rewards.reward_model import RewardModel
from tests.support.tiny import byte_tokenizer, tiny_model
from tests.support.whole_models import WHOLE_MODELS, save_model

SEQUENCE, TOKEN = AutoModelForSequenceClassification, AutoModelForTokenClassification
SCORERS = {
    "reward model": (RewardModel, SEQUENCE, 1),
    "dense reward model": (Dense, SEQUENCE, 1),
    "sentiment": (lambda name: Sentiment("label_0", model=name), SEQUENCE, 2),
    "arc": (lambda name: SentimentArc(["label_0"], model=name), SEQUENCE, 2),
    "steps": (StepModel, TOKEN, 2),
    "trajectories": (StepModel, SEQUENCE, 2),
    "spans": (SpanModel, TOKEN, 2),
    "teacher": (Teacher, AutoModelForCausalLM, 2),
}


def save(folder, scorer, *, as_adapter=False):
    _, auto, labels = SCORERS[scorer]
    model = tiny_model("llama", byte_tokenizer(), auto=auto, num_labels=labels)
    if as_adapter:
        tiny_model("llama", byte_tokenizer()).save_pretrained(folder / "lm")
        model.name_or_path = str(folder / "lm")
        model = with_adapter(model, LoraConfig(), peft_task_of(model))
    if labels == 2 and scorer != "teacher":
        record_settings(model, "\n\n", ["rude"] if scorer == "spans" else ())
    model.save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    if as_adapter and labels == 2:
        save_beside_adapter(model.config, folder)


def rename(path, old, new):
    weights = load_file(path)
    assert any(old in key for key in weights)
    save_file({key.replace(old, new): weight for key, weight in weights.items()}, path, {"format": "pt"})


@pytest.mark.parametrize("scorer", SCORERS)
@pytest.mark.parametrize("part", ["head", "body"])
def test_a_whole_model_that_lacks_a_weight_is_refused_by_that_weights_name(tmp_path, scorer, part):
    save(tmp_path, scorer)
    SCORERS[scorer][0](str(tmp_path))
    old = "model.norm" if part == "body" else "lm_head" if scorer == "teacher" else "score"
    rename(tmp_path / "model.safetensors", old, "value_head")
    with pytest.raises(ValueError, match=rf"lacks weights.*{old}\.weight.*not used: value_head\."):
        SCORERS[scorer][0](str(tmp_path))


@pytest.mark.parametrize("scorer", ["reward model", "sentiment", "steps", "spans", "teacher"])
@pytest.mark.parametrize(
    "file, old", [("adapter_model.safetensors", "layers.1."), ("lm/model.safetensors", "model.norm")]
)
def test_an_adapter_is_refused_if_it_or_its_base_lacks_a_weight(tmp_path, scorer, file, old):
    save(tmp_path, scorer, as_adapter=True)
    SCORERS[scorer][0](str(tmp_path))
    rename(tmp_path / file, old, "other.")
    with pytest.raises(ValueError, match=old):
        SCORERS[scorer][0](str(tmp_path))


def test_a_head_is_checked_also_where_the_config_names_a_class_of_its_own(tmp_path):
    save(tmp_path, "reward model")
    config = tmp_path / "config.json"
    config.write_text(config.read_text().replace("LlamaForSequenceClassification", "LlamaRewardModel"))
    RewardModel(tmp_path)
    rename(tmp_path / "model.safetensors", "score", "value_head")
    with pytest.raises(ValueError, match=r"lacks weights.*score\.weight.*not used: value_head\.weight"):
        RewardModel(tmp_path)


def test_a_language_model_is_no_classifier(tmp_path):
    save(tmp_path, "teacher")
    with pytest.raises(ValueError, match=r"lacks weights.*score\.weight"):
        Sentiment("label_0", model=str(tmp_path))


@pytest.mark.parametrize("labels", [1, 2])
def test_a_reward_model_cuts_only_the_prompt_and_gives_none_for_a_completion_that_does_not_fit(caplog, labels):
    tokenizer = byte_tokenizer()
    model = tiny_model("gpt2", tokenizer, auto=SEQUENCE, num_labels=labels, max_position_embeddings=16, pad_token_id=0)
    record_settings(model, "\n\n")
    too_long, cut, empty = RewardModel(model, tokenizer)(["Q", "Q" * 40, ""], ["x" * 17, "abcdefgh", ""])
    logits = model(**tokenizer("Q" * 8 + "abcdefgh", return_tensors="pt")).logits[0]
    assert too_long is None and empty is None and "1 row scored None" in caplog.text
    assert cut == pytest.approx((logits[0] if labels == 1 else logits.softmax(0)[1]).item(), abs=1e-5)


def test_a_completion_that_the_reward_models_template_cannot_render_is_none():
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = "{% for m in messages %}{{ m.content }}{% for call in m.tool_calls %}"
    tokenizer.chat_template += (
        "{% for pair in call.function.arguments | items %}{{ pair }}{% endfor %}" + "{% endfor %}" * 2
    )
    reward = RewardModel(tiny_model("gpt2", tokenizer, auto=SEQUENCE, num_labels=1), tokenizer)
    replies = [
        [{"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "f", "arguments": arguments}}]}]
        for arguments in ([1], {"a": 1})
    ]
    malformed, whole = reward([[{"role": "user", "content": "Q"}]] * 2, replies)
    assert malformed is None and isinstance(whole, float)


def test_a_teacher_gives_none_past_its_context_and_its_vocabulary():
    model = tiny_model("gpt2", byte_tokenizer(), max_position_embeddings=8)
    completions = [[5] * 8, [5] * 7, [5, 300]]
    logprobs = [[0.0] * len(ids) for ids in completions]
    found = Teacher(model, temperature=1.0)(prompt_ids=[[1, 2]] * 3, completion_ids=completions, logprobs=logprobs)
    expected = model(model.transformer.wte.weight.new_tensor([[1, 2, *[5] * 6]]).long()).logits[0, 1:].log_softmax(-1)
    assert found == [None, pytest.approx(expected[:, 5].tolist(), abs=1e-5), None]


@pytest.mark.slow
def test_a_new_process_loads_scorers_of_families_for_which_transformers_has_no_classifier(tmp_path):
    code = ["from hf_rlhf_ext.rewards import Dense, StepModel"]
    for family in WHOLE_MODELS:
        save_model(tmp_path / family, family)
        for reward, task, labels in (("Dense", "sequence_classification", 1), ("StepModel", "token_classification", 2)):
            folder = tmp_path / f"{family}_{task}"
            load_model(tmp_path / family, task=task, num_labels=labels).save_pretrained(folder)
            tokenizer_of(tmp_path / family).save_pretrained(folder)
            code.append(f"assert {reward}({str(folder)!r})(prompts=['Q'], completions=['a'])[0]")
    subprocess.run([sys.executable, "-c", "\n".join(code)], check=True)
