"""Runs in each launched process: `ppo_worker.py FOLDER SCENARIO...` writes FOLDER/SCENARIO-RANK.pt for each."""

import copy
import gc
import os
import signal
import sys
from pathlib import Path
from unittest import mock

import torch
from datasets import IterableDataset
from peft import LoraConfig
from safetensors.torch import save_model
from torch.distributed.fsdp import fully_shard
from transformers import Trainer, TrainingArguments

from hf_rlhf_ext import SFTCollator
from hf_rlhf_ext.models import lm_head
from hf_rlhf_ext.models.critic import SeparateHead
from hf_rlhf_ext.rewards import Span
from hf_rlhf_ext.rl.losses import StepSize
from hf_rlhf_ext.scripting import RecipeArguments, train_and_save
from tests.support.manual import GSPOTrainer, RankTrainer, plain_gspo_loss
from tests.support.plain import plain_logprobs
from tests.support.tiny import byte_tokenizer, tiny_model
from tests.support.tiny_ppo import PROMPTS, AtStep, letters, logged, make_trainer, numbered, one_in_three, weights

RANK, PROCESSES = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
ON_GPU = torch.cuda.is_available() and "ACCELERATE_MIXED_PRECISION" in os.environ
LOGS = ("reward", "reward_std", "frac_reward_zero_std", "kl", "kl_coef", "explained_variance", "loss", "value_loss")


def halves(completion_texts, **_):
    return [
        [Span(0, len(text) // 2, score), Span(0, len(text), -1.0)]
        for text, score in zip(completion_texts, letters(completion_texts), strict=True)
    ]


def trainer_for(folder, reward=halves, *, lora=False, critic=False, model=None, callbacks=None, **settings):
    """Everything that must be global is on. Completions end at different lengths, so one process must wait."""
    model = model or tiny_model("llama", byte_tokenizer(), initializer_range=0.1)
    model.generation_config.eos_token_id = list(range(0, 257, 4))
    # From a folder, so that ZeRO-3 shards it as it loads. `save_pretrained` would write on the first process only.
    (base := folder.with_name(f"{folder.name}-base-{RANK}")).mkdir(parents=True, exist_ok=True)
    save_model(model, base / "model.safetensors")
    model.config.to_json_file(base / "config.json")
    model.generation_config.to_json_file(base / "generation_config.json")
    defaults = {
        "per_device_train_batch_size": 4 // PROCESSES,
        "gradient_accumulation_steps": 2,
        "num_rollouts": 16,
        "max_completion_length": 16,
        "max_steps": 10,
        "adam_epsilon": 1e-3,  # or Adam turns rounding errors in near-zero gradients into whole steps
        "center_rewards": True,
        "scale_rewards": "running",
        "kl_target": 0.01,
        "kl_horizon": 32,
        "use_cpu": not ON_GPU,
        "bf16": False,
    }
    extra = {"callbacks": callbacks, "peft_config": LoraConfig() if lora else None}
    extra["value_model"] = str(base) if critic else None
    trainer = make_trainer(folder, str(base), reward, trainer=extra, **defaults | settings)
    if trainer.is_deepspeed_enabled:  # or weights this small would stay whole
        trainer.accelerator.state.deepspeed_plugin.deepspeed_config["zero_optimization"][
            "stage3_param_persistence_threshold"
        ] = 0
    return trainer


def outcome(trainer):
    with trainer._gather_weights():
        whole = {name: x.detach().cpu().clone() for name, x in trainer.model.named_parameters(remove_duplicate=False)}
        if isinstance(trainer.critic, SeparateHead):
            prefix = "base_model.model." * hasattr(trainer.model, "peft_config") + "value_head"
            whole |= {name: x.detach().cpu().clone() for name, x in trainer.critic.head.named_parameters(prefix)}
        found = {"weights": whole, "engine": trainer.accelerator.distributed_type.value}
    found["logs"] = {name: logged(trainer, name) for name in LOGS}
    evaluations = [trainer.sample(PROMPTS), trainer.sample(PROMPTS[:1]), trainer.sample(PROMPTS, reference=True)]
    return found | {"evaluations": [evaluation.summary() for evaluation in evaluations]}


def trained_and_resumed(folder, **settings):
    trainer = trainer_for(folder / "first", save_strategy="steps", save_steps=5, **settings)
    trainer.train()
    trainer.save_model()
    first = outcome(trainer)
    trainer = trainer_for(folder / "second", **settings)
    trainer.train(str(folder / "first" / "checkpoint-5"))
    return first | {"resumed": outcome(trainer)}


def whole(folder):
    return trained_and_resumed(folder)


def top(folder):
    return trained_and_resumed(folder, num_layers_unfrozen=1)


def lora(folder):
    return trained_and_resumed(folder, lora=True, activation_checkpointing=True)


def steered(folder):
    """A moving reference and an adaptive bonus. The entropy's quantile is over one micro-batch of all processes."""
    settings = {"sync_ref_model": True, "ref_model_sync_steps": 2, "top_entropy_quantile": 0.55, "loss_type": "vespo"}
    settings |= {"use_adaptive_entropy": True, "entropy_target": 9.0, "entropy_coef_delta": 0.05}
    settings |= {"per_device_train_batch_size": 8 // PROCESSES, "gradient_accumulation_steps": 1}
    return trained_and_resumed(folder, **settings)


def groups(folder):
    """Groups of three, so each lies unevenly over the processes. Some rows have no score, and some are cut off."""

    def some(completion_texts, **_):
        return [
            None if len(text) == 1 else x for text, x in zip(completion_texts, halves(completion_texts), strict=True)
        ]

    settings = {"num_rollouts": 18, "num_generations": 3, "scale_rewards": "group", "center_rewards": False}
    settings |= {"loss_type": "grpo", "entropy_coef": 0.01, "max_completion_length": 6, "missing_eos_penalty": 1.0}
    return trained_and_resumed(folder, reward=some, advantage_estimator="grpo", **settings)


def refilled_stream(folder, **settings):
    settings = {"advantage_estimator": "grpo", "num_generations": 2, "refill_groups": 1, "kl_coef": 0} | settings
    settings |= {"prompts": IterableDataset.from_generator(numbered), "kl_target": None, "center_rewards": False}

    def reward(completion_ids, number=None):  # the evaluation's rows have no number
        return one_in_three(number or [0] * len(completion_ids), completion_ids)

    return trained_and_resumed(folder, reward=reward, **settings)


def refilled_unevenly(folder):
    """A group of three can take only every other place, so one process would choose otherwise."""
    return refilled_stream(folder, num_generations=3, num_rollouts=18)


def with_every_reach(folder, **settings):
    """Groups of three lie unevenly over the processes, and one function gives some rows no score."""

    def some(completion_texts):
        return [None if len(text) % 3 == 0 else len(text) for text in completion_texts]

    reach = ["all", "part", "span", 0.5, "total", "part", None]
    settings |= {"num_rollouts": 18, "reward_reach": reach, "gamma": 0.9}
    return trained_and_resumed(folder, reward=[*[halves] * 6, some], center_rewards=False, **settings)


def reach_under_gae(folder):
    return with_every_reach(folder)


def reach_under_grpo(folder):
    return with_every_reach(folder, advantage_estimator="grpo", num_generations=3, scale_rewards="group")


def reach_under_rloo(folder):
    return with_every_reach(folder, advantage_estimator="rloo", num_generations=3)


def value_model(folder):
    return trained_and_resumed(folder, critic=True, lora=True, critic_warmup_steps=2, num_generations=2)


def in_bf16(folder):
    return trained_and_resumed(folder, bf16=True)


def tied(folder):
    """Gemma 2 also caps its logits."""
    model = tiny_model("gemma2", byte_tokenizer(), initializer_range=0.1, head_dim=8, final_logit_softcapping=2.0)
    return trained_and_resumed(folder, model=model)


def large_logits_in_bf16(folder):
    """The share of tokens that are clipped before any update. As in GPT-2's real weights, all logits lie near -100."""
    model = tiny_model("gpt2", byte_tokenizer(), tie_word_embeddings=False, initializer_range=0.1)
    with torch.no_grad():
        model.transformer.ln_f.weight[0], model.transformer.ln_f.bias[0], model.lm_head.weight[:, 0] = 0, 100, -1
    trainer = trainer_for(folder, model=model, bf16=True, temperature=0.7, max_steps=1)
    trainer.train()
    assert trainer.policy.fast_paths.chunked_head and logged(trainer, "approx_kl")[0] < 0.05**2 / 2
    return logged(trainer, "clip_fraction")[0]


def checked_collator(folder):
    """Whether the model that the collator checked was sharded."""
    model = trainer_for(folder).model
    SFTCollator(byte_tokenizer(), padding_free=True, skip_unused_logits=True, model=model)
    return all(weight.numel() == 0 for weight in model.model.layers.parameters())


def reward_raises_on_one(folder):
    def brittle(completion_texts, trainer_state):
        return [1 / (RANK == 0 or trainer_state.global_step < 4)] * len(completion_texts)

    try:
        trainer_for(folder, brittle).train()
    except ValueError as error:
        return str(error)


def signal_reaches_one(folder):
    stop = AtStep(3, lambda _: RANK and os.kill(os.getpid(), signal.SIGTERM))
    try:
        trainer_for(folder, callbacks=[stop]).train()
    except SystemExit:
        trainer = trainer_for(folder)
        trainer.train(True)
        return outcome(trainer)["weights"]


def sft(folder):
    tokenizer = byte_tokenizer()
    model = tiny_model("llama", tokenizer)
    rows = [{"prompt": "q" * (i + 1), "completion": "answer"[: i % 6 + 1] * (i % 3 + 1)} for i in range(8)]
    collator = SFTCollator(
        tokenizer, max_length=64, model=model, padding_free=PROCESSES > 1, skip_unused_logits=PROCESSES > 1
    )
    settings = {"optim": "sgd", "learning_rate": 0.1, "max_steps": 3, "use_cpu": True, "disable_tqdm": True}
    args = TrainingArguments(str(folder), per_device_train_batch_size=8 // PROCESSES, **settings)
    trainer = Trainer(model, args, collator, collator.prepare(rows))
    train_and_save(trainer, RecipeArguments())
    return weights(trainer)


def shard(trainer):
    """Trainer has no FSDP on a CPU."""
    model, trainer.policy.sharded, trainer.policy.fast_paths.frozen_layers = trainer.model, True, False
    for unit in [*model.model.layers, model.model.embed_tokens, [model.model.norm, model.lm_head], model]:
        fully_shard(unit, reshard_after_forward=True)


def own_advantages(folder):
    return trained_and_resumed(folder, kind=RankTrainer, advantage_estimator="grpo", num_generations=4)


def sequence_loss(folder):
    """Three steps on one rollout, sharded. For each: our gradient, a plain loop's, and how far off-policy it was."""
    trainer = trainer_for(folder, kind=GSPOTrainer, advantage_estimator="grpo", num_generations=4)
    plain, found = copy.deepcopy(trainer.model), []
    shard(trainer)
    rollout, optimizers = (
        trainer._next_rollout(),
        [torch.optim.SGD(x.parameters(), 0.003) for x in (plain, trainer.model)],
    )
    for _ in range(3):
        with mock.patch.dict(lm_head._LOGITS_IN_A_CHUNK, cpu=5 * 257):  # so that chunks cut through rows
            inputs = {"rollout": rollout.select(slice(None)), "step": StepSize(torch.tensor(1), 16, 2, 6)}
            trainer.compute_loss(trainer.model, inputs).backward()
        plain_gspo_loss(plain, rollout, 0.2).backward()
        for weight in plain.parameters():
            torch.distributed.all_reduce(weight.grad)
        moved = (plain_logprobs(plain, rollout) - rollout.logprobs[rollout.loss_mask]).abs().mean().item()
        ours = [weight.grad.full_tensor() for weight in trainer.model.parameters()]
        found.append((ours, [weight.grad for weight in plain.parameters()], moved))
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    return found, rollout.loss_mask.sum(1).tolist()


def fsdp2(folder):
    """Does what PPOTrainer does, with the model sharded and whole."""
    found = {}
    for sharded in (False, True):
        trainer = trainer_for(folder)
        model, gathers = trainer.model, []
        if sharded:
            shard(trainer)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        for _ in range(2):
            with torch.profiler.profile() as profile:
                rollout = trainer._next_rollout()
            gathers.append(
                sum(
                    event.name == "FSDP::all_gather" or event.name.startswith("FSDP::all_gather (")
                    for event in profile.events()
                )
            )
            inputs = {"rollout": rollout.select(slice(None)), "step": StepSize(torch.tensor(PROCESSES), 16, 2, 16)}
            trainer.compute_loss(model, inputs).backward()
            for parameter in [] if sharded else model.parameters():
                torch.distributed.all_reduce(parameter.grad.div_(PROCESSES))
            optimizer.step()
            optimizer.zero_grad()
        with trainer._gather_weights():
            found[sharded] = {name: parameter.detach().clone() for name, parameter in model.named_parameters()}
    return found | {"gathers": gathers}


if __name__ == "__main__":
    gc.freeze()  # as in tests/conftest.py
    for scenario in sys.argv[2:]:
        torch.save(globals()[scenario](Path(sys.argv[1], scenario)), Path(sys.argv[1], f"{scenario}-{RANK}.pt"))
    torch.distributed.destroy_process_group()
