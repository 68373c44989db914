import math
import random

import pytest
import torch
from transformers import AutoModelForSequenceClassification, AutoModelForTokenClassification

from hf_rlhf_ext.models.loading import record_settings
from hf_rlhf_ext.rewards import StepModel
from tests.support.plain import landed
from tests.support.tiny import byte_tokenizer, tiny_model


def judge(tokenizer, auto=AutoModelForTokenClassification, **config):
    return tiny_model("gpt2", tokenizer, auto=auto, initializer_range=0.2, **config)


def last_logits(model, tokenizer, text):
    logits = model(**tokenizer(text, return_tensors="pt")).logits[0]
    return logits[-1] if logits.ndim == 2 else logits


@pytest.mark.parametrize("auto", [AutoModelForTokenClassification, AutoModelForSequenceClassification])
def test_a_steps_value_is_the_models_own_on_the_text_up_to_it(gpt2_tokenizer, auto):
    model = judge(gpt2_tokenizer, auto)
    texts = ["2+2=4\n\n4+1=5", "", " So 🙂  \n\n\n\n \n\nDone.\n\n", " \n", "One"]
    ends = [[5, 12], [], [5, 19], [], [3]]
    found = StepModel(model, tokenizer=gpt2_tokenizer, batch_size=2).step_values(["Sum: "] * 5, texts)
    assert [[step.end for step in steps] for steps in found] == ends
    for text, steps in zip(texts, found, strict=True):
        expected = [last_logits(model, gpt2_tokenizer, "Sum: " + text[: step.end]).softmax(-1)[1] for step in steps]
        assert [step.score for step in steps] == pytest.approx([value.item() for value in expected], abs=1e-5)


def test_chat_prompts_get_the_step_models_own_template(smol_tokenizer):
    model, prompt = judge(smol_tokenizer), [{"role": "user", "content": "2+2?"}]
    reply = [{"role": "assistant", "content": "It is 4"}]
    [[step]] = StepModel(model, tokenizer=smol_tokenizer)(prompts=[prompt], completions=[reply])
    text = smol_tokenizer.apply_chat_template(prompt, tokenize=False, add_generation_prompt=True) + "It is 4"
    assert step.score == pytest.approx(last_logits(model, smol_tokenizer, text).softmax(-1)[1].item(), abs=1e-5)


def test_scores_land_on_each_steps_last_token_of_another_tokenizer(gpt2_tokenizer, smol_tokenizer):
    text = "12 + 30 = 42\n\nThat is nice 🙂\n\n#### 42"
    ids = [*smol_tokenizer(text).input_ids, smol_tokenizer.eos_token_id]
    reward = StepModel(judge(gpt2_tokenizer), tokenizer=gpt2_tokenizer, reduce="product")
    [spans] = reward(prompts=["Q"], completions=[text])
    placed = landed(spans, ids, text, smol_tokenizer)
    assert [smol_tokenizer.decode(ids[: token + 1]) for token in placed] == [text[:12], text[:28], text]
    assert list(placed.values()) == [span.score for span in spans]


@pytest.mark.parametrize(("reduce", "function"), [("min", min), ("product", math.prod)])
def test_rewards_add_up_to_the_scalar_form_and_another_step_never_pays(reduce, function):
    tokenizer, generator = byte_tokenizer(), random.Random(0)
    reward = StepModel(judge(tokenizer), tokenizer=tokenizer, reduce=reduce)
    for _ in range(10):
        steps = ["".join(generator.choices("abc12", k=3)) for _ in range(6)]
        texts = ["\n\n".join(steps[:count]) for count in range(1, 7)]
        values = [step.score for step in reward.step_values(["Q"], texts[-1:])[0]]
        totals = [sum(span.score for span in spans) for spans in reward(prompts=["Q"] * 6, completions=texts)]
        assert totals == pytest.approx([function(values[:count]) for count in range(1, 7)], abs=1e-5)
        assert reward.scalar()(prompts=["Q"] * 6, completions=texts) == pytest.approx(totals)
        assert all(later <= earlier + 1e-5 for earlier, later in zip(totals, totals[1:], strict=False))
    assert reward.scalar()(prompts=["Q"], completions=["\n\n"]) == [0.0]


@pytest.mark.parametrize("auto", [AutoModelForTokenClassification, AutoModelForSequenceClassification])
def test_a_completion_with_a_step_that_the_model_cannot_read_is_none_and_counted(caplog, auto):
    tokenizer = byte_tokenizer()
    reward = StepModel(judge(tokenizer, auto), tokenizer=tokenizer, max_length=16)
    arguments = {"prompts": ["Q: "] * 3, "completions": ["good\n\n" + "junk" * 10, "good", "good" + "\n" * 40]}
    too_long, short, padded = reward(**arguments)
    assert too_long is None and short[0].score > 0 and padded[0].score == pytest.approx(short[0].score, abs=1e-5)
    assert reward.scalar()(**arguments)[0] is None
    assert "1 row scored None, as the completion does not fit" in caplog.text


def test_several_classes_give_their_expected_rank_and_a_float_is_kept_within_0_and_1():
    tokenizer = byte_tokenizer()
    for labels in (4, 1):
        model = judge(tokenizer, AutoModelForSequenceClassification, num_labels=labels)
        record_settings(model, "\n\n")  # as ValueTrainer does: without it, one output means a reward model
        found = StepModel(model, tokenizer=tokenizer).scalar()(prompts=["Q: "] * 8, completions=list("abcdefgh"))
        logits = torch.stack([last_logits(model, tokenizer, f"Q: {text}") for text in "abcdefgh"])
        expected = logits.softmax(-1) @ torch.tensor([0, 1, 2, 3]).div(3) if labels == 4 else logits[:, 0].clamp(0, 1)
        assert found == pytest.approx(expected.tolist(), abs=1e-5)


def test_a_model_without_a_trained_head_is_refused(tmp_path):
    tiny_model().save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="GPT2LMHeadModel, which has no value head"):
        StepModel(tmp_path)


@pytest.mark.parametrize("pad_id", [None, 7])
def test_the_models_own_pad_id_is_left_as_it_was(gpt2_tokenizer, pad_id):
    model = judge(gpt2_tokenizer, AutoModelForSequenceClassification)
    model.config.pad_token_id = pad_id
    StepModel(model, tokenizer=gpt2_tokenizer)(prompts=["Q", "Q"], completions=["One", "One and two"])
    assert model.config.pad_token_id == pad_id
