"""What a reward function is given during training, and what it may do."""

import random
from importlib.resources import files

import pytest
import torch
from datasets import Dataset
from transformers import AutoModelForSequenceClassification

from hf_rlhf_ext import load_rows
from hf_rlhf_ext.rollout import Episodes
from tests.support.tiny import byte_tokenizer, tiny_model
from tests.support.tiny_ppo import PROMPTS, logged, make_trainer


def recorder(seen):
    def reward(**arguments):
        seen.append(arguments)
        return [0.0] * len(arguments["prompts"])

    return reward


@pytest.mark.parametrize("change", ["shuffled", "assigned"])
def test_a_prompt_and_its_columns_come_from_one_row_of_the_current_dataset(tmp_path, change):
    rows, seen = [{"prompt": f"p{n}", "n": n} for n in range(8)], []
    trainer = make_trainer(tmp_path, reward=recorder(seen), prompts=rows, max_steps=1)
    if change == "shuffled":
        random.Random(0).shuffle(rows)
    else:
        trainer.train_dataset = rows = [{"prompt": f"p{n}", "n": n} for n in range(10, 18)]
    trainer.train()
    sampled_from = byte_tokenizer().batch_decode(seen[0]["prompt_ids"])
    assert sampled_from == seen[0]["prompts"] == [f"p{n}" for n in seen[0]["n"]]
    assert sorted(seen[0]["n"]) == sorted(row["n"] for row in rows)


def test_a_reward_model_that_is_saved_again_in_its_folder_is_loaded_again(tmp_path):
    trainers = []
    for seed in range(2):
        judge = tiny_model("gpt2", byte_tokenizer(), auto=AutoModelForSequenceClassification, num_labels=1, seed=seed)
        judge.save_pretrained(tmp_path / "judge")
        byte_tokenizer().save_pretrained(tmp_path / "judge")
        trainers.append(make_trainer(tmp_path, reward=str(tmp_path / "judge")))
        (function,) = trainers[-1].reward_manager.functions
        assert torch.equal(function.classifier.model.score.weight, judge.score.weight)


def test_a_metric_with_the_name_of_one_of_ours_does_not_replace_it(tmp_path):
    def one(prompts, log_metric):
        log_metric("reward", 5)
        return [1.0] * len(prompts)

    (trainer := make_trainer(tmp_path, reward=one, max_steps=1)).train()
    assert (logged(trainer, "reward"), logged(trainer, "rewards/one/reward")) == ([1], [5])


@pytest.mark.parametrize("score", [10**400, 1e39, [10**400] * 6])
def test_a_score_too_large_to_train_on_is_refused_by_name(tmp_path, score):
    def huge(prompts):
        return [score] * len(prompts)

    with pytest.raises(ValueError, match=r"Reward function huge, row \d"):
        make_trainer(tmp_path, reward=huge).train()


@pytest.mark.parametrize("name", ["answer", "solution", "gold_answer"])
def test_the_column_that_gave_the_ground_truth_keeps_its_own_name_too(tmp_path, name):
    (tmp_path / "rows.csv").write_text(f"question,{name}\n2+2?,four\n")
    seen, rows = [], load_rows(tmp_path / "rows.csv", kind="prompt")
    make_trainer(tmp_path / "run", reward=recorder(seen), prompts=rows, max_steps=1).train()
    assert seen[0][name] == seen[0]["ground_truth"] == ["four"] * 8


def test_a_column_with_the_name_of_a_newer_argument_keeps_it(tmp_path):
    seen, rows = [], Dataset.from_list([{"prompt": "a", "finished": "in May"}])
    make_trainer(tmp_path, reward=recorder(seen), prompts=rows, max_steps=1).train()
    assert seen[0]["finished"] == ["in May"] * 8


def test_chat_template_kwargs_reach_the_template_under_a_rows_own(tmp_path):
    tokenizer, seen, chat = byte_tokenizer(), [], [{"role": "user", "content": "hi"}]
    tokenizer.chat_template = "{{ mood }}:{% for m in messages %}{{ m.content }}{% endfor %}"
    rows = [{"prompt": chat}, {"prompt": chat, "chat_template_kwargs": {"mood": "sad"}}]
    make_trainer(tmp_path, reward=recorder(seen), tokenizer=tokenizer, chat_template_kwargs={"mood": "glad"}).sample(
        rows
    )
    assert tokenizer.batch_decode(seen[0]["prompt_ids"]) == ["glad:hi", "sad:hi"]


@pytest.mark.parametrize(
    "template, specials, reply",
    [
        (
            "gptoss",
            ["<|start|>", "<|end|>", "<|channel|>", "<|message|>", "<|return|>"],
            "<|channel|>analysis<|message|>Maybe 3.<|end|><|start|>assistant<|channel|>final<|message|>4<|return|>",
        ),
        ("gemma4", ["<|turn>", "<turn|>", "<|channel>", "<channel|>"], "<|channel>thought\nMaybe 3.<channel|>4<turn|>"),
    ],
)
def test_reasoning_between_special_tokens_is_kept_apart_from_the_answer(tmp_path, template, specials, reply):
    tokenizer, rows = byte_tokenizer(), [{"prompt": [{"role": "user", "content": "2+2?"}]}]
    tokenizer.add_special_tokens({"extra_special_tokens": specials})
    tokenizer.chat_template = (files("trl") / f"chat_templates/{template}.jinja").read_text()
    model = tiny_model("llama", tokenizer, max_position_embeddings=1024)
    trainer = make_trainer(tmp_path, model, tokenizer=tokenizer, prompts=rows)
    prompts = trainer._source.encoder.prompts(rows, "rows", [0], torch.arange(1), torch.zeros(1, 64))
    episodes = Episodes.from_ids(prompts, [tokenizer(reply)["input_ids"]], [True], "cpu")
    ((message,),) = trainer.reward_manager.reward_kwargs(prompts, episodes)["completions"]
    assert message["content"] == "4" and "Maybe 3." in (message.get("thinking"), message.get("reasoning_content"))


def test_the_steps_after_the_last_logging_step_are_logged(tmp_path):
    (trainer := make_trainer(tmp_path, prompts=PROMPTS, max_steps=7, logging_steps=5)).train()
    assert [entry["step"] for entry in trainer.state.log_history if "policy_loss" in entry] == [5, 7]
