"""Trains with a colocated vLLM, under the Python that has it, and prints the largest gap and the rewards."""

import json
import sys
from functools import partial

import torch
from peft import LoraConfig
from trl.generation import vllm_generation

from tests.integration.test_vllm import gaps_of, on_vllm, settings_for
from tests.support.tiny_ppo import logged

if __name__ == "__main__":
    folder, base, lora = *sys.argv[1:3], sys.argv[3] == "True"
    on_a_cpu = {"worker_cls": "torch_worker.TorchWorker", "dtype": "float32", "enforce_eager": True}
    on_a_cpu |= {"compilation_config": {"custom_ops": ["none"]}, "kv_cache_memory_bytes": 2**28}
    vllm_generation.LLM = partial(
        vllm_generation.LLM, **{"dtype": "float32"} if torch.cuda.is_available() else on_a_cpu
    )
    adapter = {"peft_config": LoraConfig(target_modules="all-linear") if lora else None}
    settings = settings_for(lora, sys.argv[4]) | {"use_cpu": not torch.cuda.is_available(), "bf16": False}
    trainer = on_vllm(folder, base, None, trainer=adapter, **settings)
    gaps = gaps_of(trainer)
    trainer.train()
    print("RESULT", json.dumps([gaps, logged(trainer, "reward")]))
