"""The formula for a PPO run's memory, against the peaks of small models with a large vocabulary, and for a 7B run."""

import os
from dataclasses import asdict, dataclass, replace
from typing import Any

import psutil
import torch
from peft import LoraConfig
from transformers import AutoModelForCausalLM, Qwen2Config

from hf_rlhf_ext import PPOConfig, PPOTrainer

from .harness import ON_GPU, Stopwatch, race, shared_settings
from .models import random_words, tokenizer_of

_VOCABULARY, _RANK = 152_064, 16


@dataclass
class Run:
    """A model of Qwen2's shape, trained with activation checkpointing."""

    hidden: int = 256
    intermediate: int = 1408
    layers: int = 8
    heads: int = 4
    key_heads: int = 2
    lora: bool = True
    prompt: int = 768
    completion: int = 256
    sampled: int = 4  # together
    micro_batch: int = 2
    size: int = 4  # bytes of a frozen weight or an activation
    shards: int = 1
    logits_in_a_chunk: int = 2**28 if ON_GPU else 2**24

    def terms(self) -> tuple[dict[str, float], ...]:
        """Bytes on each device: at all times, while sampling, while updating, and while checking the fast paths."""
        h, i, size, tokens = self.hidden, self.intermediate, self.size, self.prompt + self.completion
        keys, head = h // self.heads * self.key_heads, _VOCABULARY * h
        weights = 2 * head + self.layers * h * (2 * h + 2 * keys + 3 * i)
        trained = self.layers * _RANK * (9 * h + 2 * keys + 3 * i) if self.lora else weights
        always = {
            "frozen weights": size * weights * self.lora,
            "trained weights and Adam's state": 12 * trained / self.shards,
            "the reference": size * trained,
        }
        sampling = {
            "gathered weights": size * weights * (self.shards > 1),
            "keys and values": size * self.sampled * tokens * 2 * self.layers * keys,
            "reading the prompts": size * self.sampled * self.prompt * (3 * i + 4 * h),
        }
        updating = {
            "gradients": 4 * trained / self.shards,
            "activations": size * self.micro_batch * tokens * ((self.layers + 10) * h + 6 * i),
            "a chunk of logits": (4 + size % 4) * self.logits_in_a_chunk,
            "the LM head, whole, with its gradient": (4 + 4 * size) * head * (self.shards > 1),
        }
        return always, sampling, updating, {"six copies of 128 tokens' logits": 6 * 4 * 128 * _VOCABULARY}

    def peak(self) -> float:
        always, *phases = (sum(terms.values()) for terms in self.terms())
        return always + max(phases)


MEASURED = {
    "lora": Run(),
    "whole": Run(lora=False),
    "long": Run(prompt=3968, completion=128, sampled=2, layers=4),
    "many": Run(prompt=1008, completion=16, sampled=32, micro_batch=1, layers=4),
}
_7B = Run(
    3584, 18944, 28, 28, 4, prompt=1024, completion=3072, sampled=32, micro_batch=8, size=2, logits_in_a_chunk=2**28
)
COMPUTED = {"7B with LoRA": _7B, "7B with full weights on 8 GPUs": replace(_7B, lora=False, shards=8)}


def main(laps: int, only: list[str]) -> None:
    print("\nPeak memory of PPO in GB, beside the libraries' own: measured, by the formula, and their ratio")
    os.environ["MALLOC_MMAP_THRESHOLD_"] = "65536"  # or freed tensors would go on counting
    for name in only or MEASURED:
        _, second = race("memory", ["ours"], asdict(MEASURED[name]), laps=2, warm_up=False)["ours"]
        measured, expected = second["memory"] - second["libraries"], MEASURED[name].peak()
        print(f"  {name:6}{measured / 1e9:6.2f}{expected / 1e9:6.2f}{expected / measured:6.2f}", flush=True)
    for name, run in COMPUTED.items():
        print(f"\n{name}, computed: {run.peak() / 1e9:.1f} GB")
        for terms in run.terms():
            print("  " + "; ".join(f"{term} {count / 1e9:.1f}" for term, count in terms.items()))


def train(side: str, case: dict[str, Any], laps: int) -> None:
    """The second lap samples beside Adam's state."""
    run, tokenizer, stopwatch = Run(**case), tokenizer_of("0.5B"), Stopwatch()
    tokenizer.eos_token = None
    shape = {"hidden_size": run.hidden, "intermediate_size": run.intermediate, "num_hidden_layers": run.layers}
    config = Qwen2Config(
        vocab_size=_VOCABULARY, num_attention_heads=run.heads, num_key_value_heads=run.key_heads, **shape
    )
    libraries = 0 if ON_GPU else psutil.Process().memory_info().rss

    def reward(prompts: list[str]) -> list[float]:
        stopwatch.figures["libraries"] = libraries
        return torch.rand(len(prompts)).tolist()

    settings = {
        "max_steps": laps,
        "num_rollouts": run.sampled,
        "num_ppo_epochs": 1,
        "max_completion_length": run.completion,
        "per_device_train_batch_size": run.micro_batch,
        "gradient_accumulation_steps": run.sampled // run.micro_batch,
        "activation_checkpointing": True,
    }
    PPOTrainer(
        AutoModelForCausalLM.from_config(config),
        reward,
        PPOConfig(**shared_settings() | settings),
        [{"prompt": random_words(run.prompt, seed)} for seed in range(run.sampled)],
        processing_class=tokenizer,
        callbacks=[stopwatch],
        peft_config=LoraConfig(r=_RANK, target_modules="all-linear") if run.lora else None,
    ).train()
