"""What a TRL script does to its trainer works here, or is refused by name."""

import inspect
import json
import re

import pytest
import torch
import trl
from datasets import Dataset
from transformers import TrainerCallback, pipeline

import hf_rlhf_ext
from hf_rlhf_ext import DPOConfig, GRPOConfig, GRPOTrainer, PPOConfig, RLOOConfig, RLOOTrainer
from hf_rlhf_ext.rewards import Span, reach
from hf_rlhf_ext.rl import trl_names
from tests.support.tiny import byte_tokenizer, tiny_model
from tests.support.tiny_ppo import assert_same_weights, letters, logged, make_trainer, weights

ROWS = [{"prompt": text} for text in ["the film", "a", "so it was", "then"]]
SETTINGS = {"num_generations": 4, "max_completion_length": 5, "max_steps": 2, "learning_rate": 1e-2}
SETTINGS |= {"save_strategy": "no", "disable_tqdm": True, "logging_steps": 1, "use_cpu": True, "bf16": False}


def make(folder, kind=GRPOTrainer, rows=ROWS, reward=letters, **settings):
    config = (RLOOConfig if issubclass(kind, RLOOTrainer) else GRPOConfig)(str(folder), **SETTINGS | settings)
    return kind(tiny_model("phi", byte_tokenizer()), reward, config, rows, None, byte_tokenizer()), config


@pytest.mark.parametrize("method", ["GRPO", "RLOO"])
def test_each_of_trls_attributes_has_trls_value_or_names_its_counterpart(tmp_path, method):
    tiny_model("phi", byte_tokenizer()).save_pretrained(tmp_path / "start")
    trainers = []
    for library in (hf_rlhf_ext, trl):
        config = getattr(library, f"{method}Config")(str(tmp_path), beta=0.1, **SETTINGS)
        kind = getattr(library, f"{method}Trainer")
        trainers.append(kind(str(tmp_path / "start"), letters, config, Dataset.from_list(ROWS), None, byte_tokenizer()))
    ours, theirs = trainers

    names = set(re.findall(r"self\.([a-z]\w*)(?::[^=\n]+)? = ", inspect.getsource(type(theirs).__init__)))
    assert len(names) > 30
    for name in names & trl_names.COUNTERPARTS.keys():
        with pytest.raises(AttributeError, match=f"`{name}`.*{re.escape(trl_names.COUNTERPARTS[name])}"):
            getattr(ours, name)
    of_another_form = {"generation_config", "generation_kwargs", "chat_template_kwargs", "ref_model", "reward_weights"}
    of_another_form |= {"vllm_importance_sampling_mode", "max_tool_calling_iterations"}
    for name in sorted(names - trl_names.COUNTERPARTS.keys()):
        found = getattr(ours, name)
        assert name in of_another_form or found == getattr(theirs, name), name
    assert ours.reward_weights.tolist() == theirs.reward_weights.tolist()
    assert ours.generation_config.max_new_tokens == theirs.generation_config.max_new_tokens

    ours.train()
    assert_same_weights(ours.ref_model.state_dict(), theirs.ref_model.state_dict())


@pytest.mark.parametrize("kind", [GRPOTrainer, RLOOTrainer])
def test_each_of_trls_methods_is_called_here_too_or_cannot_be_overridden(tmp_path, kind):
    methods = trl_names.methods_of(getattr(trl, kind.__name__))
    assert methods <= {*trl_names.CALLED_HERE_TOO, *trl_names.COUNTERPARTS}
    for name in methods - set(trl_names.CALLED_HERE_TOO):
        with pytest.raises(TypeError, match=f"Mine replaces TRL's `{name}`"):
            type("Mine", (kind,), {name: print})("a model that is never loaded")

    trainer, _ = make(tmp_path, kind)
    trainer._compute_loss = print
    with pytest.raises(TypeError, match="Override `policy_loss"):
        trainer.train()


def test_a_compute_loss_that_reads_trls_inputs_is_told_what_to_override(tmp_path):
    class Mine(GRPOTrainer):
        def compute_loss(self, model, inputs, *args, **kwargs):
            return inputs["completion_ids"]

    with pytest.raises(KeyError, match="no 'completion_ids' here.*policy_loss"):
        make(tmp_path, Mine)[0].train()


def test_a_setting_that_is_changed_later_is_applied_or_refused(tmp_path):
    trainer, config = make(tmp_path, max_steps=-1)
    config.max_steps = 3
    config.use_liger_kernel = True  # its package is not installed, and is not needed
    assert trainer.train().global_step == 3

    for change in (
        lambda trainer, config: setattr(config, "temperature", 0.5),
        lambda trainer, config: setattr(trainer, "temperature", 0.5),
        lambda trainer, config: setattr(trainer.generation_config, "temperature", 0.5),
    ):
        trainer, config = make(tmp_path)
        change(trainer, config)
        with pytest.raises(ValueError, match="was changed.*before the trainer is made"):
            trainer.train()


def test_a_callback_may_change_the_rewards_weights(tmp_path):
    class Doubling(TrainerCallback):
        def on_step_end(self, *args, **kwargs):
            trainer.reward_weights[0] *= 2

    trainer, _ = make(tmp_path, max_steps=3)
    trainer.add_callback(Doubling())
    trainer.train()
    unweighted = logged(trainer, "rewards/letters/mean")
    assert logged(trainer, "reward") == pytest.approx([x * 2**step for step, x in enumerate(unweighted)])


@pytest.mark.parametrize("kind", [PPOConfig, GRPOConfig, RLOOConfig, DPOConfig])
def test_trls_parser_takes_a_bare_switch(tmp_path, kind):
    (config,) = trl.TrlParser(kind).parse_args_and_config(["--use_cpu", "--bf16", "--output_dir", str(tmp_path)])
    assert config.use_cpu is True and config.bf16 is True and config.fp16 is False


@pytest.mark.parametrize("own_limit", [None, 40])
def test_a_saved_model_does_not_stop_at_the_runs_limit(tmp_path, own_limit):
    model = tiny_model("gpt2", byte_tokenizer(), n_positions=512)
    model.generation_config.max_new_tokens = own_limit
    trainer = make_trainer(tmp_path, model, max_steps=1)
    trainer.train()
    trainer.save_model()
    assert json.loads((tmp_path / "generation_config.json").read_text()).get("max_new_tokens") == own_limit
    generate = pipeline("text-generation", str(tmp_path))
    ids = generate("a", suppress_tokens=[0], return_tensors=True)[0]["generated_token_ids"]
    assert len(ids) > 20


@pytest.mark.parametrize("column", ["image", "images"])
def test_rows_with_images_are_refused(tmp_path, column):
    rows = [{"prompt": "a", column: None}, {"prompt": "What is this?", column: ["cat.png"]}]
    with pytest.raises(ValueError, match=f"train_dataset, row 1 has the column '{column}'"):
        make(tmp_path, rows=rows)


def test_an_image_inside_a_message_is_refused(tmp_path):
    parts = [{"type": "image"}, {"type": "text", "text": "What is this?"}]
    with pytest.raises(ValueError, match="row 0.*image"):
        make(tmp_path, rows=[{"prompt": [{"role": "user", "content": parts}]}])


def test_a_moving_reference_and_an_adaptive_bonus_resume_bit_for_bit(tmp_path):
    settings = {"beta": 0.3, "sync_ref_model": True, "ref_model_sync_steps": 2, "num_iterations": 2, "max_steps": 8}
    settings |= {"use_adaptive_entropy": True, "entropy_target": 9.0, "entropy_coef_delta": 0.1}
    whole, _ = make(tmp_path / "whole", save_strategy="steps", save_steps=5, **settings)
    first = weights(whole)
    whole.train()
    resumed, _ = make(tmp_path / "resumed", **settings)
    resumed.train(str(tmp_path / "whole/checkpoint-5"))
    assert_same_weights(weights(resumed), weights(whole))
    assert resumed.entropy_coef == pytest.approx(0.8)
    with resumed.reference.reference_weights():  # "before" is still the model that the run began with
        assert_same_weights(weights(resumed), first)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [(RLOOTrainer, {"beta": 0.0}), (GRPOTrainer, {"importance_sampling_level": "sequence"})],
    ids=["rloo", "gspo"],
)
def test_one_ratio_for_a_whole_completion_still_leaves_dense_credit_on_its_tokens(tmp_path, kind, settings):
    @reach("span")
    def first_character(completion_texts):
        return [[Span(0, 1, float(ord(text[0]) % 5))] if text else [] for text in completion_texts]

    trainer, _ = make(tmp_path, kind, reward=first_character, max_steps=1, **settings)
    trainer.train()
    batch = trainer.rollout
    logprobs = batch.logprobs.clone().requires_grad_()
    trainer.policy_loss(logprobs, batch).where(batch.loss_mask, 0).sum().backward()
    assert batch.advantages.std(1).max() > 0.1
    torch.testing.assert_close(logprobs.grad, -batch.advantages)
