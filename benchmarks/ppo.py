"""A PPO iteration, against TRL 1.12's `PPOTrainer`. A lap is one rollout and all of its updates."""

import os
from types import SimpleNamespace
from typing import Any

import torch
from datasets import Dataset
from peft import LoraConfig, inject_adapter_in_model
from transformers import AutoModelForSequenceClassification, TrainerCallback

from hf_rlhf_ext import PPOConfig, PPOTrainer
from hf_rlhf_ext.models.freezing import train_attention_only, train_top_layers
from hf_rlhf_ext.rewards import Sentiment

from .harness import ON_GPU, Stopwatch, installed_apart, race, report, shared_settings
from .models import DISTILGPT2, SMOLLM2, judge_for, model_of, prompts_for, tokenizer_of

PEER = "trl==1.12.0"
FIRST_ROW = {"model": DISTILGPT2, "trained": "top", "rollouts": 32, "tokens": 40, "epochs": 4, "minibatch": 16}
_ON_A_GPU = {"rollouts": 64, "tokens": 128, "epochs": 4, "minibatch": 32}
CASES: dict[str, dict[str, Any]] = (
    {
        f"{size}-{how}": _ON_A_GPU | {"model": size, "trained": how}
        for size in ("0.5B", "1.5B")
        for how in ("top", "all", "lora")
    }
    if ON_GPU
    else {
        **{how: FIRST_ROW | {"trained": how} for how in ("top", "all", "lora")},
        "smollm2": FIRST_ROW | {"model": SMOLLM2},
    }
)


def main(laps: int, only: list[str]) -> None:
    for name in only or CASES:
        peer = {} if os.environ.get("HF_HUB_OFFLINE") else {"trl": installed_apart(PEER)}  # it has to be downloaded
        sides = [*(["graphs"] if ON_GPU else []), "ours", *peer]
        report(f"PPO iteration, {name}: {CASES[name]}", race("ppo", sides, CASES[name], laps, peer))


def train(side: str, case: dict[str, Any], laps: int) -> None:
    if side == "trl":
        their_trainer(case, laps, [Stopwatch()]).train()
    else:
        stopwatch = Stopwatch(steps_in_a_lap(case))
        our_trainer(case, laps, [stopwatch], use_cuda_graphs=side == "graphs").train()


def steps_in_a_lap(case: dict[str, Any]) -> int:
    return case["epochs"] * case["rollouts"] // case["minibatch"]


def our_trainer(case: dict[str, Any], laps: int, callbacks: list[TrainerCallback], **settings: Any) -> Any:
    model, tokenizer = model_of(case["model"]), tokenizer_of(case["model"])
    model.generation_config.eos_token_id = tokenizer.eos_token = None  # like TRL's, no completion ends early
    own = {
        "total_episodes": laps * case["rollouts"],
        "num_rollouts": case["rollouts"],
        "per_device_train_batch_size": case["minibatch"],
        "num_ppo_epochs": case["epochs"],
        "max_completion_length": case["tokens"],
        "num_layers_unfrozen": {"top": 2, "attention": 5}.get(case["trained"]),
        "train_attention_only": case["trained"] == "attention",
        "learning_rate": 1e-5,
    }
    return PPOTrainer(
        model,
        Sentiment(**judge_for(case["model"])),
        PPOConfig(**shared_settings() | own | settings),
        [{"prompt": prompt} for prompt in prompts_for(case["model"])],
        processing_class=tokenizer,
        callbacks=callbacks,
        peft_config=_lora() if case["trained"] == "lora" else None,
    )


def their_trainer(case: dict[str, Any], laps: int, callbacks: list[TrainerCallback], **settings: Any) -> Any:
    from trl.experimental import ppo

    model, tokenizer = model_of(case["model"]), tokenizer_of(case["model"])
    critic = model_of(case["model"], AutoModelForSequenceClassification, num_labels=1)
    if case["trained"] == "top":
        train_top_layers(model, 2)
        train_top_layers(critic, 2)
    elif case["trained"] == "attention":
        train_top_layers(model, 5)
        train_attention_only(model)
        critic.requires_grad_(False)  # in so short a run, training more than its head only costs time
    elif case["trained"] == "lora":
        inject_adapter_in_model(_lora(), critic)
    critic.score.requires_grad_()
    tokenizer.padding_side = "left"
    own = {
        "total_episodes": laps * case["rollouts"],
        "per_device_train_batch_size": case["rollouts"],  # TRL's name for the rollout, which it cuts into minibatches
        "num_mini_batches": case["rollouts"] // case["minibatch"],
        "num_ppo_epochs": case["epochs"],
        "response_length": case["tokens"],
        "temperature": 1.0,
        "num_sample_generations": 0,
        "learning_rate": 1e-5,
    }
    rows = Dataset.from_dict({"input_ids": tokenizer(prompts_for(case["model"]))["input_ids"]})
    return ppo.PPOTrainer(
        args=ppo.PPOConfig(**shared_settings() | own | settings),
        processing_class=tokenizer,
        model=model,
        ref_model=None,
        reward_model=DecodingJudge(
            Sentiment(**judge_for(case["model"])), tokenizer, (own | settings)["response_length"]
        ),
        train_dataset=rows,
        eval_dataset=rows,
        value_model=critic,
        callbacks=callbacks,
        peft_config=_lora() if case["trained"] == "lora" else None,
    )


class DecodingJudge(torch.nn.Module):
    """Our judge in the shape of TRL's reward model, which is fed the policy's ids and read at each row's last one."""

    base_model_prefix = "backbone"

    def __init__(self, judge: Sentiment, tokenizer: Any, tokens: int) -> None:
        super().__init__()
        self.judge, self.tokenizer, self.tokens = judge, tokenizer, tokens
        self.score = torch.nn.Identity()
        self.logged: dict[str, float] = {}

    def backbone(self, input_ids: torch.Tensor, attention_mask: torch.Tensor, **_kwargs: Any) -> Any:
        rows = zip(input_ids[:, -self.tokens :], attention_mask[:, -self.tokens :], strict=True)
        texts = self.tokenizer.batch_decode([ids[kept].tolist() for ids, kept in rows], skip_special_tokens=True)
        scores = self.judge(completion_texts=texts, log_metric=self.logged.__setitem__)
        everywhere = torch.tensor(scores, device=input_ids.device)[:, None, None].repeat(1, input_ids.shape[1], 1)
        return SimpleNamespace(hidden_states=[everywhere])


def _lora() -> LoraConfig:
    return LoraConfig(r=16, lora_alpha=32)
