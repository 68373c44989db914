"""Nobody gets another algorithm, batch or setting than they asked for."""

import itertools
import re
import subprocess
import sys

import pytest
import torch
from datasets import IterableDataset
from transformers import LogitsProcessorList, MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper
from trl.chat_template_utils import qwen2_5_chat_template

from hf_rlhf_ext import PPOConfig, cli, load_rows
from hf_rlhf_ext.cli.pages import PAGES
from hf_rlhf_ext.data import sources
from hf_rlhf_ext.generation.tokens import sample_tokens
from hf_rlhf_ext.rl.prompts import PromptEncoder
from hf_rlhf_ext.scripting import RecipeArguments, parse_arguments
from tests.support.tiny import byte_tokenizer, tiny_model
from tests.support.tiny_ppo import PROMPTS, AtStep, letters, logged, make_trainer


def test_a_runs_first_line_says_what_it_does(tmp_path, capsys):
    make_trainer(tmp_path, num_generations=4, max_steps=1, reward_reach=["part"]).train()
    line = "PPO with a critic: rollouts of 8 in groups of 4, minibatches of 4, 2 epochs a rollout, 1 step; letters"
    assert capsys.readouterr().err.startswith(f"{line} (reach part)\n")


def test_a_rollout_is_at_least_a_minibatch(tmp_path):
    sizes = {"per_device_train_batch_size": 8, "gradient_accumulation_steps": 16}
    assert [PPOConfig(**x).num_rollouts for x in ({}, sizes, {"num_generations": 5})] == [32, 128, 35]
    with pytest.raises(ValueError, match="num_rollouts is 32, less than a minibatch of 128"):
        make_trainer(tmp_path, num_rollouts=32, **sizes).train()


def test_a_recipes_own_minibatch_shrinks_to_its_rollout_until_the_user_gives_a_size(tmp_path):
    def minibatch(*flags):
        flags, defaults = ["--output_dir", str(tmp_path), *flags], {"num_rollouts": 4}
        return parse_arguments(RecipeArguments, PPOConfig, flags, name="mine", defaults=defaults)[1].minibatch_size

    assert (minibatch(), minibatch("--gradient_accumulation_steps", "2")) == (4, 16)


@pytest.mark.parametrize(
    "command, given, meant",
    [
        *(("ppo", *x) for x in [("beta", "kl_coef"), ("num_iterations", "num_ppo_epochs"), ("epsilon", "cliprange")]),
        ("grpo", "num_rollouts", "generation_batch_size"),
    ],
)
def test_the_other_trainers_name_for_a_flag_gets_its_counterpart(capsys, command, given, meant):
    with pytest.raises(SystemExit):
        cli.main([command, f"--{given}", "1"])
    assert f"Its counterpart here is --{meant}." in capsys.readouterr().err


@pytest.mark.parametrize(
    "name, value", [("temperature", 0.01), ("kl_coef", 1), ("reward_weights", [2]), ("num_rollouts", 16)]
)
def test_a_setting_that_is_changed_too_late_is_refused_by_name(tmp_path, name, value):
    setattr((trainer := make_trainer(tmp_path)).args, name, value)
    with pytest.raises(ValueError, match=f"^{name} was changed"):
        trainer.train()
    trainer = make_trainer(tmp_path, trainer={"callbacks": [AtStep(1, lambda _: setattr(trainer.args, name, value))]})
    with pytest.raises(ValueError, match=f"^{name} was changed"):
        trainer.train()


def test_one_that_is_read_at_each_step_is_applied(tmp_path):
    (trainer := make_trainer(tmp_path, max_steps=4, learning_rate=1e-2)).args.cliprange = 1e3
    trainer.train()
    assert max(logged(trainer, "clip_fraction")) == 0 < max(logged(trainer, "approx_kl"))


@pytest.mark.parametrize("coef", [None, 0.0])
def test_a_mixture_of_experts_trains_with_its_balancing_loss_under_ppo_too(tmp_path, coef):
    model = tiny_model("mixtral", byte_tokenizer(), num_local_experts=4, output_router_logits=True)
    (trainer := make_trainer(tmp_path, model, max_steps=2, router_aux_loss_coef=coef, num_layers_unfrozen=1)).train()
    assert len(logged(trainer, "aux_loss")) == (2 if coef is None else 0)
    with pytest.raises(ValueError, match="gpt2 has no router"):
        make_trainer(tmp_path, router_aux_loss_coef=0.1)


def test_a_dataset_that_takes_any_index_stops_at_its_length(tmp_path):
    class Cyclic(torch.utils.data.Dataset):
        def __len__(self):
            return 3

        def __getitem__(self, index):
            assert index < 100
            return PROMPTS[index % 3]

    (trainer := make_trainer(tmp_path, prompts=Cyclic(), max_steps=1, trainer={"compute_metrics": lambda: {}})).train()
    assert len(trainer.sample(Cyclic()).episodes) == 3


def test_load_rows_refuses_an_endless_stream(monkeypatch):
    monkeypatch.setattr(sources, "_MOST_STREAMED", 500)
    endless = IterableDataset.from_generator(lambda: ({"prompt": f"Count {n}"} for n in itertools.count()))
    assert len(load_rows(endless.take(500), kind="prompt")) == 500
    with pytest.raises(ValueError, match="over 500 rows, and may never end. Give it to the trainer"):
        load_rows(endless, kind="prompt")


@pytest.mark.parametrize("spare, kept", [(50, "2nd.*Yes.*0123"), (10, "user\n0123"), (-5, "user\n56789<")])
def test_a_long_chat_keeps_its_frame(caplog, spare, kept):
    (tokenizer := byte_tokenizer()).chat_template = qwen2_5_chat_template
    turns = [("system", "Be kind and always keep to the point."), ("user", "1st"), ("assistant", "No"), ("user", "2nd")]
    turns += [("assistant", "Yes"), ("user", "0123456789")]
    rows = [{"prompt": [{"role": role, "content": text} for role, text in turns]}]
    tokenizer.add_tokens(["<|im_start|>"])
    shortest = len(
        tokenizer.apply_chat_template([rows[0]["prompt"][i] for i in (0, 5)], add_generation_prompt=True)["input_ids"]
    )
    limit = shortest + spare
    (encoder := PromptEncoder(tokenizer, limit, None)).check(rows, "rows")
    text = tokenizer.decode(ids := encoder.fitted(dict(enumerate(rows)))[0])
    assert len(ids) <= limit and "1st" not in text and re.search(kept, text, re.DOTALL) and "1 of 1" in caplog.text
    assert text.startswith(f"<|im_start|>system\n{turns[0][1]}") and text.endswith("<|im_start|>assistant\n")
    with pytest.raises(ValueError, match="rows, row 0: even with the user's text cut"):
        PromptEncoder(tokenizer, shortest - 10, None).check(rows, "rows")


@pytest.mark.parametrize("top_k, top_p, min_p", [(0, 1.0, 0.2), (0, 0.7, 0.1), (0, 0.95, 0.4), (6, 0.9, 0.15)])
def test_min_p_gives_the_distribution_that_transformers_does(top_k, top_p, min_p):
    uniforms = (torch.arange(4000) + 0.5) / 4000
    for logits in torch.randn(5, 1, 12, generator=torch.Generator().manual_seed(0)):
        warpers = LogitsProcessorList([TopKLogitsWarper(top_k or 12), TopPLogitsWarper(top_p), MinPLogitsWarper(min_p)])
        tokens, _ = sample_tokens(logits.log_softmax(-1).expand(4000, -1), uniforms, top_k, top_p, min_p)
        torch.testing.assert_close(
            tokens.bincount(minlength=12) / 4000, warpers(None, logits).softmax(-1)[0], atol=1e-3, rtol=0
        )


@pytest.mark.parametrize(
    "settings",
    [
        {"repetition_penalty": 1.5},
        {"no_repeat_ngram_size": 1},
        {"suppress_tokens": list(range(1, 200))},
        {"bad_words_ids": [[token] for token in range(1, 200)]},
        {"eos_token_id": list(range(0, 257, 3))},
    ],
    ids=lambda settings: next(iter(settings)),
)
def test_sampling_settings_choose_the_tokens_that_generate_does(tmp_path, settings):
    model, found = tiny_model("gpt2", tokenizer := byte_tokenizer(), initializer_range=0.1), []

    def reward(completion_ids):
        found.append(completion_ids)
        return [0.0] * len(completion_ids)

    for own in ({}, settings):
        trainer = make_trainer(tmp_path, model, reward, temperature=0.5, generation_kwargs={"top_k": 1} | own)
        trainer.sample(PROMPTS)
    for row, ids in zip(PROMPTS, found[1], strict=True):
        prompt = tokenizer(row["prompt"], return_tensors="pt")
        expected = model.generate(**prompt, do_sample=False, max_new_tokens=6, pad_token_id=0, **settings)
        assert ids == expected[0, prompt["input_ids"].shape[1] :].tolist()
    assert found[0] != found[1]


def test_other_generation_kwargs_are_refused(tmp_path):
    for name in ("num_beams", "temperature"):
        with pytest.raises(ValueError, match=f"generation_kwargs has {name}=2"):
            make_trainer(tmp_path, generation_kwargs={name: 2})


def test_model_init_kwargs_reach_the_model_or_are_refused(tmp_path):
    tiny_model("llama", byte_tokenizer()).save_pretrained(start := str(tmp_path / "start"))
    given = {"attn_implementation": "eager", "torch_dtype": "bfloat16"}
    model = make_trainer(tmp_path, start, model_init_kwargs=given, trust_remote_code=True).model
    assert model.config._attn_implementation == "eager" and model.dtype == torch.bfloat16
    with pytest.raises(ValueError, match="already loaded, so attn_implementation"):
        make_trainer(tmp_path, model_init_kwargs=given)


def test_unshuffled_prompts_come_in_their_order(tmp_path):
    seen = []
    reward = lambda topic, completion_texts: seen.extend(topic) or letters(completion_texts)  # noqa: E731
    make_trainer(tmp_path, reward=reward, shuffle_dataset=False, num_generations=2).train()
    assert seen[::2] == [0, 1, 2, 3, 4, 0, 1, 2]


@pytest.mark.parametrize("command", ["ppo", "grpo"])
def test_help_is_a_page_of_real_flags_and_help_all_leaves_out_the_refused_ones(capsys, command):
    code = (
        f"import sys; from hf_rlhf_ext import cli; cli.main(['{command}', '--help']); assert 'torch' not in sys.modules"
    )
    page = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert page == PAGES[command] + "\n" and page.count("\n") < 40
    with pytest.raises(SystemExit):
        cli.main([command, "--help-all"])
    flags = set(re.findall(r"^  (--\w+)", capsys.readouterr().out, re.MULTILINE))
    assert set(re.findall(r"--\w+", page)) - flags <= {"--help", "--config"}
    assert "--adam_beta2" in flags and not flags & {"--torch_compile", "--use_transformers_paged"}
