"""A published model has a true card whose example runs, and nothing of the run's prompts, paths or secrets."""

import json
import re
from importlib import import_module

import pytest
import torch
from datasets import IterableDataset
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt
from peft import LoraConfig
from trl.chat_template_utils import qwen2_5_chat_template

from hf_rlhf_ext import PPOTrainer, load_model
from hf_rlhf_ext.rewards import Span, reach
from tests.support.mock_hub import mock_hub
from tests.support.tiny import byte_tokenizer, tiny_model
from tests.support.tiny_ppo import assert_same_weights, letters, make_trainer, weights

PRIVATE = "patient 7"
PROMPTS = [{"prompt": f"{PRIVATE}{'!' * number}"} for number in range(4)]
REPO = "tester/out"
TOKEN = "hf_" + "s3cret" * 6
MODEL_FILES = {"README.md", "config.json", "generation_config.json", "model.safetensors", "value_head.safetensors"}
MODEL_FILES |= {"tokenizer.json", "tokenizer_config.json"}


@pytest.fixture
def hub(tmp_path):
    with mock_hub(tmp_path / "cache") as hub:
        yield hub


def save_base(folder, *, chat=False):
    tokenizer = byte_tokenizer()
    if chat:
        tokenizer.add_special_tokens({"eos_token": "<|im_end|>"})
        tokenizer.chat_template = qwen2_5_chat_template
    tiny_model("llama", tokenizer, max_position_embeddings=512).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return tokenizer


def run_example(card):
    (example,) = re.findall(r"^```python\n(.*?)^```", card, re.DOTALL | re.MULTILINE)
    exec(example, variables := {})
    return variables


def assert_nothing_private_was_sent(hub, tmp_path):
    assert hub.received
    for name, content in hub.received:
        assert not re.search(r"report|summary|completions/|rollout_|training_args|tfevents|notes", name)
        for private in (PRIVATE, str(tmp_path), TOKEN):
            assert private.encode() not in content, name


@torch.no_grad()
def assert_same_logits(found, expected):
    ids = torch.arange(1, 9)[None]
    torch.testing.assert_close(found.eval()(input_ids=ids).logits, expected.eval()(input_ids=ids).logits)


@reach("span")
def first_character(completion_texts, **_):
    return [[Span(0, 1, 1.0)] if text else [] for text in completion_texts]


def test_the_card_names_the_base_the_method_the_data_the_rewards_and_the_held_out_figures(tmp_path, hub):
    save_base(tmp_path / "start")
    hub.add("acme/start", tmp_path / "start")
    settings = {"max_steps": 2, "reward_weights": [1, 0.5], "trainer": {"eval_dataset": PROMPTS}}
    trainer = make_trainer(tmp_path / "out", "acme/start", [letters, first_character], **settings)
    trainer.train()
    before = trainer.sample(reference=True).metrics["reward"]
    after = trainer.evaluate()["eval_reward"]
    trainer.evaluate([{"prompt": "These rows are not the held-out ones."}])
    trainer.create_model_card("Letters", tags="first", license="mit")
    trainer.push_to_hub(dataset_name="acme/prompts", tags=["second"], language="en", private=True)

    card = ModelCard(hub.card(REPO))
    assert (card.data.base_model, card.data.datasets) == ("acme/start", ["acme/prompts"])
    assert (card.data.model_name, card.data.license, card.data.language) == ("Letters", "mit", "en")
    assert {"ppo", "first", "second"} <= set(card.data.tags)
    assert "with PPO, on [`acme/prompts`]" in card.text
    assert "| `letters` | 1 | `all`" in card.text and "| `first_character` | 0.5 | `span`" in card.text
    assert "| Before | After step 2 |" in card.text and f"| `reward` | {before:.4g} | {after:.4g} |" in card.text
    assert hub.private == {REPO} and set(hub.repos[REPO]) == MODEL_FILES


def test_the_figures_are_those_of_the_best_model_when_that_is_the_one_that_is_saved(tmp_path):
    def falling(completion_texts, trainer_state):
        return [-10.0 * trainer_state.global_step] * len(completion_texts)

    settings = {"max_steps": 2, "eval_strategy": "steps", "eval_steps": 1, "eval_on_start": True}
    settings |= {"save_strategy": "steps", "save_steps": 1, "load_best_model_at_end": True}
    trainer = make_trainer(tmp_path, reward=falling, trainer={"eval_dataset": PROMPTS}, **settings)
    trainer.train()
    trainer.save_model()
    card = (tmp_path / "README.md").read_text()
    assert "| Before | After step 1 |" in card and "| `reward` | 0 | -10 |" in card


@pytest.mark.parametrize(
    "kind, chat",
    [("whole", False), ("whole", True), ("adapter", False), ("adapter", True), ("adapter on a changed base", False)],
)
def test_the_cards_example_runs_the_trained_model_from_the_hub_and_from_its_folder(
    tmp_path, monkeypatch, hub, kind, chat
):
    tokenizer = save_base(tmp_path / "start", chat=chat)
    hub.add("acme/start", tmp_path / "start")
    adapter = None
    if kind != "whole":
        adapter = LoraConfig(r=2, init_lora_weights="pissa" if "changed" in kind else True)
    settings = {"max_steps": 2, "learning_rate": 1e-2, "trainer": {"peft_config": adapter}}
    trainer = make_trainer(tmp_path / "out", "acme/start", tokenizer=tokenizer, **settings)
    trainer.train()
    trainer.save_model()
    monkeypatch.chdir(tmp_path / "out")
    assert_same_logits(run_example((tmp_path / "out/README.md").read_text())["model"], trainer.model)

    trainer.push_to_hub()
    assert_nothing_private_was_sent(hub, tmp_path)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "out").rename(tmp_path / "gone")
    example = run_example(hub.card(REPO))
    assert example["name"] == REPO and ("messages" in example) == chat
    assert_same_logits(example["model"], trainer.model)


def test_a_downloaded_adapter_is_published_again_with_the_base_that_came_with_it(tmp_path, hub):
    first = make_trainer(tmp_path / "out", trainer={"peft_config": LoraConfig(r=2)})
    first.push_to_hub()
    make_trainer(tmp_path / "next", REPO).push_to_hub()
    assert hub.repos["tester/next"]["base/model.safetensors"] == hub.repos[REPO]["base/model.safetensors"]
    assert_nothing_private_was_sent(hub, tmp_path)


def test_a_base_in_a_folder_is_not_uploaded_and_may_be_named_by_its_hub_id(tmp_path, hub):
    save_base(tmp_path / "base")  # the name that a run gives a base of its own making
    trainer = make_trainer(tmp_path / "out", str(tmp_path / "base"), trainer={"peft_config": LoraConfig(r=2)})
    trainer.push_to_hub()
    assert "not trained yet" in hub.card(REPO) and "looks for it in `./base-model`" in hub.card(REPO)
    assert not any("model.safetensors" in name.split("/") for name in hub.repos[REPO])
    hub.add("acme/start", tmp_path / "base")
    trainer.push_to_hub(finetuned_from="acme/start")
    assert_same_logits(load_model(REPO), trainer.model)
    assert_nothing_private_was_sent(hub, tmp_path)
    local_config = json.loads((tmp_path / "out/adapter_config.json").read_text())
    assert local_config["base_model_name_or_path"] == str(tmp_path / "base")


def test_a_users_text_stays_text_on_the_card_without_secrets_or_paths(tmp_path):
    def reward(completion_texts, **_):
        return letters(completion_texts)

    reward.__name__ = "a|b` <img src=x> ![](http://x/y.png)\n# heading\x1b"
    trainer = make_trainer(tmp_path, reward=reward)
    dataset = [f"https://me:{TOKEN}@host/rows.csv?token=abc", tmp_path / "mine.jsonl"]
    trainer.create_model_card("<script>\n---\n[x](y)", tags=[TOKEN, f"from {tmp_path}/a\nlicense: x"], dataset=dataset)
    text = (tmp_path / "README.md").read_text()
    card = ModelCard(text)
    page = MarkdownIt("commonmark").enable("table").render(card.text)
    assert not re.search("<img|<script|<a |\x1b", page) and page.count("<h1>") == 1
    assert "<td><code>a|b` &lt;img src=x&gt;" in page and "<code>rows.csv</code> and <code>mine.jsonl</code>" in page
    assert card.data.license is None and card.data.datasets is None
    assert TOKEN not in text and "abc" not in text and str(tmp_path) not in text


def test_a_card_that_a_person_has_taken_over_is_kept_and_uploaded(tmp_path, hub):
    trainer = make_trainer(tmp_path / "out", trainer={"peft_config": LoraConfig(r=2)})
    trainer.save_model()
    path = tmp_path / "out/README.md"
    for own in (re.sub("<!--.*-->", "My words.", path.read_text()), "# My project\n"):
        path.write_text(own)
        trainer.push_to_hub(dataset_name="acme/prompts")
        assert path.read_text() == hub.card(REPO) == own


@pytest.mark.parametrize("strategy", ["end", "every_save", "checkpoint", "all_checkpoints"])
def test_no_strategy_uploads_prompts_completions_or_logs(tmp_path, hub, caplog, strategy):
    (tmp_path / "out").mkdir()
    (tmp_path / "out/notes.txt").write_text(PRIVATE)
    settings = {"max_steps": 4, "save_strategy": "steps", "save_steps": 2, "save_total_limit": 1}
    settings |= {"push_to_hub": True, "hub_strategy": strategy, "hub_always_push": True, "hub_token": TOKEN}
    trainer = make_trainer(tmp_path / "out", prompts=PROMPTS, log_completions=True, **settings)
    trainer.train()
    assert set(hub.repos[REPO]) >= MODEL_FILES if strategy != "end" else not hub.received
    trainer.save_model()

    assert PRIVATE in (tmp_path / "out/report.json").read_text()
    assert_nothing_private_was_sent(hub, tmp_path)
    folders = {"checkpoint": {"last-checkpoint"}, "all_checkpoints": {"checkpoint-2", "checkpoint-4"}}
    assert {name.partition("/")[0] for name in hub.repos[REPO]} == MODEL_FILES | folders.get(strategy, set())
    assert caplog.text.count("that copy cannot be resumed") == (strategy in folders)  # Step 2 is inside a rollout.
    assert not list((tmp_path / "out").glob("_upload*"))


@pytest.mark.parametrize("step, include_samples", [(4, False), (6, True)])
def test_a_run_on_a_stream_resumes_exactly_from_a_checkpoint_on_the_hub(tmp_path, hub, step, include_samples):
    def rows():
        return ({"prompt": f"{PRIVATE}{number}"} for number in range(40))

    stream = IterableDataset.from_generator(rows).shuffle(seed=0, buffer_size=8)
    settings = {"push_to_hub": True, "hub_strategy": "all_checkpoints", "hub_always_push": True}
    settings |= {"hub_include_samples": include_samples, "save_strategy": "steps", "save_steps": step}
    unbroken = make_trainer(tmp_path / "out", prompts=stream, **settings)
    unbroken.train()
    if not include_samples:
        assert_nothing_private_was_sent(hub, tmp_path)
    resumed = make_trainer(tmp_path / "elsewhere", prompts=stream)
    resumed.train(str(hub.download(REPO, tmp_path / "download") / f"checkpoint-{step}"))
    assert_same_weights(weights(resumed), weights(unbroken))


def test_hub_settings_that_are_changed_after_the_trainer_is_made_are_followed(tmp_path, hub):
    args = make_trainer(tmp_path / "out", max_steps=1, save_strategy="steps").args
    tokenizer = byte_tokenizer()
    during = PPOTrainer(tiny_model("gpt2", tokenizer), letters, args, PROMPTS, None, tokenizer)
    after = PPOTrainer(tiny_model("gpt2", tokenizer), letters, args, PROMPTS, None, tokenizer)
    args.push_to_hub = True
    during.train()
    args.hub_model_id = "acme/late"
    after.push_to_hub()
    assert set(hub.repos[REPO]) == set(hub.repos["acme/late"]) == MODEL_FILES


def test_samples_are_uploaded_when_asked_for(tmp_path, hub):
    trainer = make_trainer(tmp_path / "out", prompts=PROMPTS, max_steps=1, log_completions=True)
    trainer.train()
    trainer.push_to_hub(include_samples=True, blocking=False).result()
    assert set(hub.repos[REPO]) - MODEL_FILES == {"report.html", "report.json", "completions/step_000001.jsonl"}


def test_a_failed_upload_is_reported_and_does_not_end_training(tmp_path, hub, caplog):
    hub.refuses_commits = True
    trainer = make_trainer(tmp_path / "out", max_steps=2, save_strategy="steps", save_steps=1, push_to_hub=True)
    assert trainer.train().global_step == 2
    with pytest.raises(OSError, match="storage is full"):
        trainer.push_to_hub()
    assert "An upload to the Hub failed" in caplog.text


def test_the_shards_of_an_earlier_upload_are_removed(tmp_path, hub):
    hub.repos[REPO] = dict.fromkeys(
        ["model-00001-of-00002.safetensors", "model.safetensors.index.json", "LICENSE"], b"1"
    )
    make_trainer(tmp_path / "out").push_to_hub()
    assert set(hub.repos[REPO]) == MODEL_FILES | {"LICENSE"}


@pytest.mark.parametrize(
    "recipe, method, figure, more",
    [
        ("sft", "supervised fine-tuning", r"`test_loss` \| [\d.]+ \| [\d.]+ \|", []),
        ("dpo", "DPO", "`rewards/accuracies`", []),
        ("reward", "reward model", "`accuracy`", []),
        ("value_model", "step model", "`accuracy`", ["--use_peft"]),
        ("ppo", "GRPO", r"`reward` \| [\d.]+ \| [\d.]+ \|", []),
        ("rl_math", "PPO", r"`rewards/same_number/mean` \| [\d.]+ \| [\d.]+ \|", []),
    ],
)
def test_a_recipe_publishes_a_card_with_its_figures(tmp_path, monkeypatch, hub, flags_of, recipe, method, figure, more):
    flags = flags_of(recipe, tmp_path / "out")
    start = flags[flags.index("--model_name_or_path") + 1]
    if recipe == "ppo":  # Its built-in prompts are chats.
        save_base(start := tmp_path / "start", chat=True)
    hub.add("acme/start", start)
    flags += ["--model_name_or_path", "acme/start", "--push_to_hub", "--max_steps", "1", *more]
    import_module(f"recipes.{recipe}").main(flags)

    card = hub.card(REPO)
    assert method in card and re.search(figure, card) and ModelCard(card).data.base_model == "acme/start"
    assert card == (tmp_path / "out/README.md").read_text()
    assert_nothing_private_was_sent(hub, tmp_path)
    assert run_example(card)["name"] == REPO
