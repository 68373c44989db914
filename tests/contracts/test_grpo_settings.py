"""Each of TRL's GRPO settings makes TRL's update here, or is refused. TRL is given the samples that ours drew."""

import copy
import dataclasses
import re
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import trl
from datasets import Dataset
from peft import LoraConfig
from transformers import TrainingArguments

import hf_rlhf_ext
from hf_rlhf_ext import GRPOConfig, GRPOTrainer
from hf_rlhf_ext.rl.schedule import Schedule
from hf_rlhf_ext.rl.trl_config import COUNTERPARTS, NOT_NEEDED
from tests.support.tiny import byte_tokenizer, tiny_model
from tests.support.tiny_ppo import assert_same_weights, logged, weights

ROWS = Dataset.from_list([{"prompt": text} for text in ["the film", "a", "so it was", "then", "why", "ok", "no"]])
BASE = {
    **{"num_generations": 4, "per_device_train_batch_size": 4, "gradient_accumulation_steps": 2},
    **{"steps_per_generation": 4, "num_iterations": 2, "max_steps": 8, "epsilon": 0.05, "max_completion_length": 6},
    **{"optim": "sgd", "learning_rate": 0.05, "max_grad_norm": 0, "shuffle_dataset": False, "logging_steps": 1},
    **{"save_strategy": "no", "disable_tqdm": True, "use_cpu": True, "bf16": False},
}
MOVING = {"beta": 0.3, "sync_ref_model": True, "ref_model_sync_steps": 3, "ref_model_mixup_alpha": 0.7}
RISING = {"use_adaptive_entropy": True, "entropy_target": 9.0, "entropy_coef_delta": 0.1, "entropy_coef_max": 0.45}
SAME_UPDATE = {
    "beta": [{"beta": 0.3}, {"beta": 0.3, "loss_type": "grpo", "mask_truncated_completions": True}],
    "use_bias_correction_kl": [{"beta": 0.3, "use_bias_correction_kl": False}],
    "num_iterations": [{"num_iterations": 1}, {"num_iterations": 3}],
    "num_generations": [{"num_generations": 2}],
    "generation_batch_size": [{"steps_per_generation": None, "generation_batch_size": 24, "max_steps": 6}],
    "steps_per_generation": [{"steps_per_generation": None, "max_steps": 6}],
    "epsilon": [{"epsilon": 0.01}],
    "epsilon_high": [{"epsilon_high": 0.12}, {"loss_type": "cispo", "epsilon_high": 1.02}],
    "importance_sampling_level": [
        {"importance_sampling_level": "sequence", "epsilon": 0.01, "beta": 0.1},
        {"importance_sampling_level": "sequence", "loss_type": "grpo"},
        {"importance_sampling_level": "sequence", "loss_type": "cispo"},
    ],
    "loss_type": [{"loss_type": name} for name in ("grpo", "dr_grpo", "bnpo", "cispo", "sapo", "luspo", "vespo")]
    + [{"loss_type": "luspo", "importance_sampling_level": "sequence", "epsilon": 0.01, "beta": 0.1}],
    "delta": [{"delta": 1.02}],
    "sapo_temperature_neg": [{"loss_type": "sapo", "sapo_temperature_neg": 9.0}],
    "sapo_temperature_pos": [{"loss_type": "sapo", "sapo_temperature_pos": 9.0}],
    "vespo_k_pos": [{"loss_type": "vespo", "vespo_k_pos": 0.5}],
    "vespo_lambda_pos": [{"loss_type": "vespo", "vespo_lambda_pos": 0.5}],
    "vespo_k_neg": [{"loss_type": "vespo", "vespo_k_neg": 0.5}],
    "vespo_lambda_neg": [{"loss_type": "vespo", "vespo_lambda_neg": 0.5}],
    "off_policy_mask_threshold": [{"off_policy_mask_threshold": 0.01}],
    "top_entropy_quantile": [{"top_entropy_quantile": 0.37, "entropy_coef": 0.2, "beta": 0.1}],
    **dict.fromkeys(["sync_ref_model", "ref_model_mixup_alpha", "ref_model_sync_steps"], [MOVING]),
    **dict.fromkeys(["use_adaptive_entropy", "entropy_target", "entropy_coef_delta", "entropy_coef_max"], [RISING]),
    "entropy_coef_min": [RISING | {"entropy_target": 0.1, "entropy_coef": 0.2, "entropy_coef_min": 0.05}],
    "cast_lm_head_to_fp32": [{"cast_lm_head_to_fp32": True}],
    "reward_weights": [{"reward_weights": [1.0, -0.5]}],
    "multi_objective_aggregation": [{"multi_objective_aggregation": "normalize_then_sum", "reward_weights": [2, -0.5]}],
    "scale_rewards": [{"scale_rewards": value} for value in ("batch", "none", False)],
    "mask_truncated_completions": [{"mask_truncated_completions": True, "loss_type": x} for x in ("dapo", "bnpo")],
    "entropy_coef": [{"entropy_coef": 0.2}],
    "router_aux_loss_coef": [
        *({"router_aux_loss_coef": value, "experts": True} for value in (None, 0.0, 0.5)),
        {"experts": True, "mask_truncated_completions": True},
        {"experts": True, "mask_truncated_completions": True, "max_completion_length": 2, "entropy_coef": 0.1},
    ],
    "temperature": [{"temperature": 0.7}],
    "max_completion_length": [{"max_completion_length": 9, "loss_type": "dr_grpo"}],
    "top_p": [{"top_p": 0.9}],
    "top_k": [{"top_k": 50}],
    "min_p": [{"min_p": 0.01}],
    "repetition_penalty": [{"repetition_penalty": 1.3}],
    "generation_kwargs": [{"generation_kwargs": {"top_k": 50, "suppress_tokens": [5]}}],
    "disable_dropout": [{"disable_dropout": True}],
    "pad_to_multiple_of": [{"pad_to_multiple_of": 8}],
    "cache_implementation": [{"cache_implementation": "static"}],
}
NOT_IN_THE_UPDATE = {
    *("model_init_kwargs", "trust_remote_code", "shuffle_dataset", "num_generations_eval", "chat_template_kwargs"),
    *("max_tool_calling_iterations", "log_completions", "num_completions_to_print", "log_multimodal", "use_vllm"),
    "log_unique_prompts",
    *(f"vllm_{name}" for name in ("mode", "group_port", "gpu_memory_utilization", "max_model_length")),
    *("vllm_enable_sleep_mode", "vllm_tensor_parallel_size"),
    *(f"vllm_server_{name}" for name in ("base_url", "host", "port", "timeout")),
    *(f"vllm_importance_sampling_{name}" for name in ("correction", "mode", "clip_min", "clip_max", "cap")),
}
"""These choose the model, the episodes or the output, and are tested with those. vLLM's weights are in test_vllm."""
OWN = [x for x in dataclasses.fields(trl.GRPOConfig) if x.name not in TrainingArguments.__dataclass_fields__]
REFUSED = [x for x in OWN if x.name not in {*SAME_UPDATE, *NOT_IN_THE_UPDATE}]


def by_tokens(completion_ids, **_):
    return [float(sum(ids) % 5) for ids in completion_ids]


def by_length(prompts, completion_ids, **_):
    return [float(len(ids)) for ids in completion_ids]


def run_both(folder, monkeypatch, settings, rewards=(by_tokens, by_length), peft_config=None, method="GRPO"):
    settings, samples, prompts = BASE | settings, [], []
    experts = {"num_local_experts": 4, "router_aux_loss_coef": 0.1, "output_router_logits": True}
    name, sizes = ("mixtral", experts) if settings.pop("experts", False) else ("phi", {})
    model, tokenizer = tiny_model(name, byte_tokenizer(), initializer_range=0.1, **sizes), byte_tokenizer()
    model.generation_config.eos_token_id = list(range(0, 257, 7))  # so that some completions end and some are cut off
    model.save_pretrained(start := str(folder / "start"))
    tokenizer.pad_token = tokenizer.eos_token

    def minibatch_rows(self, step):
        return torch.arange(self.num_rollouts).split(self.minibatch_size)[step % self.minibatches]

    # Each shuffles a rollout with random numbers of its own.
    monkeypatch.setattr(Schedule, "minibatch_rows", minibatch_rows)
    monkeypatch.setattr(
        import_module(f"trl.trainer.{method.lower()}_trainer"), "shuffle_sequence_dict", lambda batch: batch
    )
    trainers = []
    for library in (hf_rlhf_ext, trl):
        config = getattr(library, f"{method}Config")(str(folder / library.__name__), **copy.deepcopy(settings))
        rows = Dataset.from_list(list(ROWS) * 12)
        kind = getattr(library, f"{method}Trainer")
        trainer = kind(start, list(rewards), config, rows, None, tokenizer, peft_config=peft_config)
        if library is trl:

            def replayed(ids, *_):
                prompts.remove(ids)
                return (samples.pop(0), None, None) if method == "GRPO" else samples.pop(0)

            trainer._generate_single_turn = replayed
        else:
            sample = trainer.sampler.sample

            def recorded(asked, sample=sample):
                episodes = sample(asked)
                prompts.append(asked.ids), samples.append(episodes.ids())
                return episodes

            trainer.sampler = SimpleNamespace(sample=recorded, sync_weights=lambda: None)
        first = weights(trainer)
        trainer.train()
        trainers.append(trainer)
    assert not samples and max((weight - first[name]).abs().max() for name, weight in weights(trainer).items()) > 1e-3
    assert_same_weights(*map(weights, trainers), atol=5e-6)
    if method == "RLOO" and settings.get("mask_truncated_completions"):
        return trainers  # TRL's logged loss has a constant term for each masked completion
    assert logged(trainers[0], "loss") == pytest.approx(logged(trainers[1], "loss"), abs=2e-5)
    return trainers


def names_logged(trainer):
    return {name for entry in trainer.state.log_history for name in entry}


@pytest.mark.parametrize("settings", {str(x): x for each in SAME_UPDATE.values() for x in each}.values(), ids=str)
def test_an_accepted_value_gives_trls_weights_and_metrics(tmp_path, monkeypatch, settings):
    ours, theirs = run_both(tmp_path, monkeypatch, settings)
    assert names_logged(theirs) <= names_logged(ours)
    steps = ours._schedule.steps_per_rollout
    for name in names_logged(theirs):
        if re.match("completions/|reward", name):
            assert logged(ours, name)[::steps] == pytest.approx(logged(theirs, name), abs=1e-5), name
    assert logged(ours, "num_tokens")[::steps] == logged(theirs, "num_tokens")
    assert logged(ours, "entropy_coef") == pytest.approx(logged(theirs, "entropy_coef"))


@pytest.mark.parametrize(
    "setting",
    [{"delta": 1.02}, {"off_policy_mask_threshold": 0.01}, {"top_entropy_quantile": 0.37}, MOVING, RISING],
    ids=str,
)
def test_those_values_do_change_the_update(tmp_path, setting):
    """Otherwise the test above would pass for a setting that both sides ignored."""
    found = []
    for settings in (setting, {"beta": setting.get("beta", 0.0)}):
        model = tiny_model("phi", byte_tokenizer(), initializer_range=0.1)
        config = GRPOConfig(str(tmp_path), **BASE | settings)
        trainer = GRPOTrainer(model, by_tokens, config, ROWS, None, byte_tokenizer())
        trainer.train()
        found.append(weights(trainer))
    assert max((found[0][name] - found[1][name]).abs().max() for name in found[0]) > 5e-5


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"beta": 0.0, "epsilon_high": 0.2, "reward_weights": [1.0, -0.5]},
        {"beta": 0.5, "mask_truncated_completions": True},
        {"normalize_advantages": True, "num_generations": 2},
        {"reward_clip_range": (4.0, 7.5), "normalize_advantages": True},
        {"experts": True},
        MOVING,
    ],
    ids=str,
)
def test_rloo_gives_trls_weights_and_metrics(tmp_path, monkeypatch, settings):
    ours, theirs = run_both(tmp_path, monkeypatch, {"learning_rate": 0.005} | settings, method="RLOO")
    assert names_logged(theirs) <= names_logged(ours)
    assert max(logged(ours, "clip_ratio/region_mean")) > 0
    for name in ("reward", "reward_std"):
        assert logged(ours, name)[:: ours._schedule.steps_per_rollout] == pytest.approx(logged(theirs, name))


def test_each_of_rloos_settings_is_grpos_or_is_tested_above(tmp_path):
    names = {x.name for x in dataclasses.fields(trl.RLOOConfig)} - trl.GRPOConfig.__dataclass_fields__.keys()
    assert names == {"normalize_advantages", "reward_clip_range"}
    ours, theirs = hf_rlhf_ext.RLOOConfig(str(tmp_path)), trl.RLOOConfig(str(tmp_path), use_cpu=True)
    differing = {name for name, value in theirs.to_dict().items() if ours.to_dict()[name] != value}
    assert differing == {"bf16", "activation_checkpointing", "gradient_checkpointing", "ddp_find_unused_parameters"}


def test_so_it_does_with_lora_and_with_groups_that_are_skipped(tmp_path, monkeypatch):
    def for_some_prompts(prompts, completion_ids, **_):
        return [
            float(sum(ids) % 5) * (prompt in ("a", "why")) for prompt, ids in zip(prompts, completion_ids, strict=True)
        ]

    adapter = LoraConfig(target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM")
    ours, _ = run_both(tmp_path, monkeypatch, {"learning_rate": 0.5}, [for_some_prompts], adapter)
    assert min(logged(ours, "frac_reward_zero_std")) >= 0.5


def test_with_one_micro_batch_a_step_the_updates_metrics_are_trls_too(tmp_path, monkeypatch):
    settings = {"gradient_accumulation_steps": 1, "steps_per_generation": 1, "per_device_train_batch_size": 12}
    ours, theirs = run_both(tmp_path, monkeypatch, settings | {"beta": 0.1, "experts": True, "learning_rate": 0.2})
    assert max(logged(ours, "clip_ratio/low_mean")) > 0
    for name in {name for name in names_logged(theirs) if name.startswith("clip_ratio")} | {"kl", "aux_loss"}:
        assert logged(ours, name) == pytest.approx(logged(theirs, name), abs=1e-5), name
    assert logged(ours, "entropy")[::2] == pytest.approx(logged(theirs, "entropy")[::2], abs=1e-4)


@pytest.mark.parametrize("setting", REFUSED, ids=lambda setting: setting.name)
def test_every_other_setting_is_refused_by_name(tmp_path, setting):
    other = not setting.default if isinstance(setting.default, bool) else 0.123
    with pytest.raises(ValueError, match=f"^{setting.name}={other} is not supported") as error:
        GRPOConfig(str(tmp_path), **{setting.name: other})
    assert COUNTERPARTS[setting.name] in str(error.value)


@pytest.mark.parametrize(
    "settings",
    [
        {"steps_per_generation": 1, "gradient_accumulation_steps": 2},
        {"max_completion_length": None},
        {"remove_unused_columns": True},
        {"sync_ref_model": True},  # with no KL term
    ],
    ids=str,
)
def test_so_are_the_values_that_the_loop_lacks(tmp_path, settings):
    with pytest.raises(ValueError, match=next(iter(settings))):
        GRPOConfig(str(tmp_path), **settings)


def test_the_defaults_are_trls(tmp_path):
    ours, theirs = GRPOConfig(str(tmp_path)), trl.GRPOConfig(str(tmp_path), use_cpu=True)
    differing = {name for name, value in theirs.to_dict().items() if ours.to_dict()[name] != value}
    by_the_machine = {"bf16", "activation_checkpointing", "gradient_checkpointing", "ddp_find_unused_parameters"}
    assert differing == {*by_the_machine, "vllm_importance_sampling_mode"}


@pytest.mark.parametrize("epochs", [1, 1.5, 3])
def test_a_run_has_as_many_steps_as_trls(tmp_path, monkeypatch, epochs):
    settings = BASE | {"max_steps": -1, "num_train_epochs": epochs, "max_completion_length": 1}
    steps = []
    for library in (hf_rlhf_ext, trl):
        config = library.GRPOConfig(str(tmp_path / library.__name__), **settings)
        model = tiny_model("phi", tokenizer := byte_tokenizer())
        steps.append(library.GRPOTrainer(model, by_tokens, config, ROWS, None, tokenizer).train().global_step)
    assert steps[0] == steps[1] == 4 * epochs


def test_trls_own_config_and_our_names_for_its_settings_are_refused(tmp_path):
    with pytest.raises(TypeError, match="import GRPOConfig from hf_rlhf_ext"):
        GRPOTrainer("model", by_tokens, trl.GRPOConfig(str(tmp_path), use_cpu=True), ROWS)
    for name in ("num_rollouts", "num_ppo_epochs", "cliprange"):
        with pytest.raises(TypeError, match=name):
            GRPOConfig(str(tmp_path), **{name: 8})


def manual_table():
    rows = {
        "Give the same update as in TRL": [x.name for x in OWN if x.name in SAME_UPDATE and x.name not in NOT_NEEDED],
        "Choose the model, the episodes or the output": [
            x.name for x in OWN if x.name in NOT_IN_THE_UPDATE - {*NOT_NEEDED}
        ],
        "Accepted, with no effect": NOT_NEEDED,
    }
    return "".join(f"| {kind} | {', '.join(f'`{name}`' for name in names)} |\n" for kind, names in rows.items())


def test_the_manual_has_this_table():
    page = (Path(__file__).parents[2] / "docs/grpo.md").read_text()
    assert manual_table() in page
    assert all(f"| `{x.name}` | {COUNTERPARTS[x.name]} |" in page for x in REFUSED)
