"""PPOTrainer as a Trainer: evaluation, logs, saving, and errors."""

import json
from pathlib import Path

import pytest
import torch
from datasets import Dataset
from peft import LoraConfig
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, EarlyStoppingCallback

from hf_rlhf_ext import PPOConfig, PPOTrainer
from hf_rlhf_ext.scripting import write_report
from tests.support.tiny import byte_tokenizer, tiny_model
from tests.support.tiny_ppo import PROMPTS, letters, logged, make_trainer, weights


def test_logs_show_each_reward_and_the_health_of_the_run(tmp_path):
    trainer = make_trainer(
        tmp_path, reward=[letters, lambda topic: topic], reward_weights=[1, 10], report_to="tensorboard"
    )
    trainer.train()
    entry = trainer.state.log_history[0]
    assert entry["reward"] == pytest.approx(entry["rewards/letters/mean"] + 10 * entry["rewards/<lambda>/mean"])
    expected = {
        "kl",
        "entropy",
        "clip_fraction",
        "explained_variance",
        "completions/mean_length",
        "episodes_per_second",
    }
    assert expected <= set(entry)
    assert logged(trainer, "learning_rate") == pytest.approx([1e-3 * (1 - step / 8) for step in range(8)])
    assert list(tmp_path.rglob("events.out.tfevents*"))


@pytest.mark.parametrize(
    "settings, steps, episodes",
    [
        ({"max_steps": -1, "total_episodes": 24}, 12, 24),
        ({"max_steps": -1, "total_episodes": 17, "gradient_accumulation_steps": 2}, 6, 24),
        ({"max_steps": 5, "total_episodes": 800}, 5, 16),
        ({"max_steps": -1, "num_train_epochs": 3}, 8, 16),
    ],
)
def test_the_length_of_a_run_follows_max_steps_then_episodes_then_epochs(tmp_path, settings, steps, episodes):
    seen = []
    trainer = make_trainer(tmp_path, reward=lambda topic: seen.extend(topic) or topic, **settings)
    assert trainer.train().global_step == steps
    assert len(seen) == logged(trainer, "episodes")[-1] == episodes


def test_chat_prompts_get_the_template_and_rewards_get_trls_arguments(tmp_path, smol_tokenizer):
    chat, given = [{"role": "user", "content": "Hi"}], {}
    rows = Dataset.from_list([{"prompt": chat, "answer": "007"}])
    trainer = make_trainer(
        tmp_path,
        "llama",
        lambda **kw: given.update(kw) or [0.0] * 8,
        tokenizer=smol_tokenizer,
        prompts=rows,
        max_steps=1,
    )
    trainer.train()
    expected = smol_tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    assert trainer.rollout.input_ids[0, :-6].tolist() == expected
    assert given["prompts"] == [chat] * 8 and given["answer"] == ["007"] * 8
    assert given["completions"] == [[{"role": "assistant", "content": text}] for text in given["completion_texts"]]
    assert {"completion_ids", "trainer_state", "log_metric", "log_extra"} < set(given)


def test_the_best_model_by_a_users_metric_is_loaded_at_the_end(tmp_path):
    def peaks_at_four(completion_texts, topic, trainer_state):
        assert topic == list(range(5)) and len(completion_texts) == 5
        return {"mine": -abs(trainer_state.global_step - 4)}

    trainer = make_trainer(
        tmp_path,
        max_steps=20,
        eval_strategy="steps",
        eval_steps=2,
        save_strategy="steps",
        save_steps=2,
        save_total_limit=1,
        load_best_model_at_end=True,
        metric_for_best_model="mine",
        trainer={"eval_dataset": PROMPTS, "compute_metrics": peaks_at_four, "callbacks": [EarlyStoppingCallback(2)]},
    )
    trainer.train()
    assert logged(trainer, "eval_mine") == [-2, 0, -2, -4]
    best, now = tmp_path / "checkpoint-4", weights(trainer)
    assert all(torch.equal(now[name], tensor) for name, tensor in load_file(best / "model.safetensors").items())
    assert torch.equal(now["value_head.weight"], load_file(best / "value_head.safetensors")["weight"])


def test_evaluating_changes_nothing_and_the_reference_stays_as_it_began(tmp_path):
    plain = make_trainer(tmp_path, scale_rewards="running")
    evaluated = make_trainer(
        tmp_path, scale_rewards="running", eval_strategy="steps", eval_steps=1, trainer={"eval_dataset": {"a": PROMPTS}}
    )
    before = evaluated.sample(PROMPTS)
    plain.train()
    evaluated.train()
    torch.testing.assert_close(weights(evaluated), weights(plain), atol=0, rtol=0)
    assert len(logged(evaluated, "eval_a_reward")) == 8
    assert (
        evaluated.sample(PROMPTS, reference=True).summary() == before.summary() != evaluated.sample(PROMPTS).summary()
    )


@pytest.mark.parametrize("lora", [False, True])
def test_a_saved_model_loads_in_plain_transformers_and_its_critic_comes_back(tmp_path, lora):
    tiny_model("gpt2", byte_tokenizer()).save_pretrained(tmp_path / "base")
    extra = {"peft_config": LoraConfig()} if lora else {}
    trainer = make_trainer(tmp_path / "out", str(tmp_path / "base"), temperature=0.7, top_p=0.9, trainer=extra)
    trainer.train()
    trainer.save_model()

    loaded, report = AutoModelForCausalLM.from_pretrained(tmp_path / "out", output_loading_info=True)
    assert not any(report.values())
    ids = torch.arange(9)[None]
    torch.testing.assert_close(loaded(ids).logits, trainer.model.eval()(ids).logits)
    saved = json.loads((tmp_path / "out" / "generation_config.json").read_text())
    assert saved.items() >= {"do_sample": True, "temperature": 0.7, "top_p": 0.9, "top_k": 0}.items()

    again = make_trainer(tmp_path / "next", str(tmp_path / "out"))
    assert trainer.model.value_head.weight.any()
    torch.testing.assert_close(again.model.value_head.state_dict(), trainer.model.value_head.state_dict())


def test_a_reward_model_is_loaded_by_name(tmp_path):
    tokenizer = byte_tokenizer()
    tiny_model("gpt2", tokenizer, auto=AutoModelForSequenceClassification, num_labels=1).save_pretrained(
        tmp_path / "rm"
    )
    tokenizer.save_pretrained(tmp_path / "rm")
    trainer = make_trainer(tmp_path / "out", reward=str(tmp_path / "rm"), max_steps=1)
    trainer.train()
    assert logged(trainer, "rewards/rm/mean")[0] == pytest.approx(logged(trainer, "reward")[0])


def test_the_save_before_a_push_to_the_hub_leaves_out_the_rollout(tmp_path):
    trainer = make_trainer(tmp_path, max_steps=1)
    trainer.train()
    trainer.save_model(_internal_call=True)
    names = {path.name for path in tmp_path.iterdir()}
    assert "model.safetensors" in names and not names & {"rollout_0.safetensors", "ppo_state.json"}


def test_a_reward_that_names_no_column_is_refused_before_the_model_is_looked_for():
    with pytest.raises(ValueError, match="needs the argument 'word'. It can have words, prompts, completions"):
        PPOTrainer("./no/model", lambda completions, word, n=1: [], train_dataset=[{"prompt": "a", "words": "b"}])


def test_a_users_optimizer_also_trains_the_critic(tmp_path):
    model = tiny_model("gpt2", byte_tokenizer())
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1)
    make_trainer(tmp_path, model, trainer={"optimizers": (optimizer, scheduler)}).train()
    assert model.value_head.weight.any()


def test_prompts_are_cut_to_fit_and_counted_or_the_lengths_are_refused(tmp_path, caplog):
    seen = set()

    def reward(prompt_ids):
        seen.update(map(byte_tokenizer().decode, prompt_ids))
        return [0.0] * len(prompt_ids)

    trainer = make_trainer(
        tmp_path, reward=reward, prompts=[{"prompt": "x" * 300 + "end"}, {"prompt": "y"}], max_steps=1
    )
    trainer.train()
    assert "1 of 2 prompts lost their start" in caplog.text
    assert seen == {"x" * 247 + "end", "y"}
    with pytest.raises(ValueError, match="reads 256 tokens.*max_completion_length=256"):
        make_trainer(tmp_path, max_completion_length=256)


def test_a_completion_is_text_in_the_report(tmp_path, capsys):
    hostile = "<script>alert(1)</script>=1+1\x1b[2J"

    def reward(prompts, log_extra, log_metric, **_):
        log_extra("<i>note", [hostile] * len(prompts))
        log_metric("<i>metric", 1)
        return [1.0] * len(prompts)

    trainer = make_trainer(tmp_path, reward=reward, max_steps=2)
    trainer.train()
    found = trainer.sample([{"prompt": hostile}])
    episode = found.episodes[0]
    found.episodes[0] = episode._replace(completion=hostile, tokens=[hostile] * len(episode.tokens))
    write_report(trainer, before=found, after=found)
    page = (tmp_path / "report.html").read_text()
    assert "<script" not in page and "<i>" not in page and "&lt;script&gt;alert(1)&lt;/script&gt;=1+1" in page
    assert "\x1b" not in capsys.readouterr().out


@pytest.mark.parametrize(
    "setting",
    [
        {"temperature": 0},
        {"top_p": 1.5},
        {"top_k": -1},
        {"num_rollouts": 0},
        {"num_ppo_epochs": 1.5},
        {"lam": float("nan")},
        {"kl_coef": "much"},
        {"num_layers_unfrozen": 0},
        {"scale_rewards": "epoch"},
        {"stop_strings": [""]},
        {"neftune_noise_alpha": 5},
        {"ddp_find_unused_parameters": True},
    ],
)
def test_a_wrong_setting_is_refused_by_name(setting):
    with pytest.raises(ValueError, match=next(iter(setting))):
        PPOConfig(**setting)


@pytest.mark.parametrize(
    "given, message",
    [
        ({"train_dataset": [{"text": "a"}]}, 'columns text, and needs a "prompt"'),
        ({"train_dataset": []}, "no rows"),
        ({"train_dataset": None}, "train_dataset is a NoneType"),
        ({"reward_funcs": []}, "reward_funcs"),
        ({"args": PPOConfig(reward_weights=[1, 2])}, "2 entries for 1"),
    ],
)
def test_wrong_arguments_are_refused_before_the_model_is_looked_for(given, message):
    with pytest.raises(ValueError, match=message):
        PPOTrainer(**{"model": Path("no/such/model"), "reward_funcs": letters, "train_dataset": PROMPTS} | given)


def test_weights_that_would_not_train_as_asked_are_refused_or_named(tmp_path, caplog):
    tiny_model("gpt2", byte_tokenizer()).save_pretrained(start := str(tmp_path / "start"))
    with pytest.raises(ValueError, match="float16"):
        make_trainer(tmp_path, start, model_init_kwargs={"dtype": "float16"})
    model = make_trainer(tmp_path, tiny_model("gpt2", byte_tokenizer()).bfloat16(), num_layers_unfrozen=1).model
    assert model.dtype == torch.float32 and "frozen before" not in caplog.text
    make_trainer(tmp_path, model, num_layers_unfrozen=3)
    assert "2 of the 3 blocks to train were frozen before" in caplog.text


def test_a_null_prompt_is_refused_with_its_row(tmp_path):
    with pytest.raises(ValueError, match='train_dataset, row 5: "prompt" is None'):
        make_trainer(tmp_path, prompts=[*PROMPTS, {"prompt": None}])


@pytest.mark.parametrize("end, is_one_token", [("<|im_end|>", True), ("<!>", False)])
def test_sampling_stops_where_the_chat_template_ends_a_turn(tmp_path, end, is_one_token):
    tokenizer, prompt = byte_tokenizer(), [{"role": "user", "content": "Hi"}]
    tokenizer.add_tokens([end] * is_one_token, special_tokens=True)
    tokenizer.chat_template = "{% for m in messages %}{{ m.content }}" + end + "{% endfor %}"
    model = tiny_model("gpt2", tokenizer)
    ids = tokenizer(f"Hi{end}ok{end} and on", return_tensors="pt").input_ids
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    for _ in range(60):
        optimizer.zero_grad()
        model(ids, labels=ids).loss.backward()
        optimizer.step()
    trainer = make_trainer(tmp_path, model, tokenizer=tokenizer, top_k=1, max_completion_length=12)
    (episode,) = trainer.sample([{"prompt": prompt}]).episodes
    assert episode.completion == ("ok" if is_one_token else "ok<!>") and len(episode.tokens) < 6
