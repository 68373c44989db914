"""The peak memory that a run announces, against the bytes that its tensors really hold.

The models have the shapes of Qwen2.5, and the runs keep their default flags. With no GPU, the bytes are counted on a
simulated one that leaves large tensors uncomputed. Only the cases named "sampling" decode their completions. The
others are handed random tokens, since their peak is in the update.
"""

import gc
import subprocess
import sys
from dataclasses import dataclass
from tempfile import TemporaryDirectory
from typing import Any

from .harness import ON_GPU, ROOT


@dataclass(frozen=True)
class Case:
    model: str
    lora: bool
    """An adapter of rank 16 on all linear layers, or else full weights."""
    prompt: int = 256
    completion: int = 512
    rows: int = 8
    micro_batch: int = 8
    beta: float = 0.0
    decodes: bool = False
    trainer: str = "grpo"


CASES = {
    **{f"{size}-lora": Case(size, lora=True) for size in ("0.5B", "1.5B", "3B", "7B")},
    **{f"{size}-full": Case(size, lora=False) for size in ("0.5B", "1.5B", "3B")},
    "0.5B-full-kl": Case("0.5B", lora=False, rows=32, beta=0.04),
    "7B-lora-long": Case("7B", lora=True, prompt=1024, completion=3072),
    "0.5B-sampling": Case("0.5B", lora=True, prompt=1024, completion=8, rows=256, decodes=True),
    "0.5B-lora-sft": Case("0.5B", lora=True, trainer="sft"),
    "0.5B-full-sft": Case("0.5B", lora=False, trainer="sft"),
}


def main(laps: int, only: list[str]) -> None:
    """The simulated device cannot be removed again, so the counting runs in another process."""
    subprocess.run([sys.executable, "-m", "benchmarks.memory", *only], cwd=ROOT, check=True)


def expected_and_counted(case: Case) -> tuple[float, int]:
    """Two steps, since Adam's state exists only after the first."""
    import torch
    from transformers import PrinterCallback

    from hf_rlhf_ext.runtime.footprint import footprint
    from tests.support.simulator import meter

    gc.collect()
    if ON_GPU:
        torch.cuda.reset_peak_memory_stats()
    before = meter.in_use()
    with TemporaryDirectory() as folder:
        trainer = _trainer(case, folder)
        trainer.remove_callback(PrinterCallback)
        trainer._locate_base = lambda: None  # a model that was built from a config would be saved as the base
        if case.trainer == "grpo":  # the self-checks still run, but uncomputed tensors cannot pass them
            trainer.policy.checks._switch_off = lambda _name: True
        meter.reset()
        trainer.train()
        expected = footprint(trainer.model, trainer.args, trainer._workload()).peak
    return expected, torch.cuda.max_memory_allocated() if ON_GPU else meter.peak - before


def _trainer(case: Case, folder: str) -> Any:
    import torch
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM, Qwen2Config, Trainer, TrainingArguments

    from hf_rlhf_ext import GRPOConfig, GRPOTrainer, SFTCollator
    from hf_rlhf_ext.runtime.mixin import SafeTrainerMixin

    from .grpo import arbitrary_scores
    from .models import QWEN2_5, SHAPES, random_words, word_tokenizer

    settings = {"max_steps": 2, "save_strategy": "no", "disable_tqdm": True, "log_level": "error"}
    settings["per_device_train_batch_size"] = case.micro_batch
    if case.trainer == "sft":
        args = TrainingArguments(folder, bf16=True, activation_checkpointing=True, **settings)
    else:
        steps = {"gradient_accumulation_steps": 1 if case.decodes else case.rows // case.micro_batch}
        lengths = {"max_completion_length": case.completion, "generation_batch_size": case.rows}
        args = GRPOConfig(folder, beta=case.beta, **settings, **steps, **lengths)
    with args.device:  # in the dtypes that a bfloat16 checkpoint is given by default
        config = Qwen2Config(**QWEN2_5 | SHAPES[case.model])
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16 if case.lora else torch.float32)
    if case.lora:
        model = get_peft_model(model, LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM"))
    tokenizer = word_tokenizer(30_000)

    if case.trainer == "sft":
        collator = SFTCollator(tokenizer, case.prompt + case.completion)
        rows = collator.prepare([{"text": random_words(case.prompt + case.completion - 1, seed)} for seed in range(16)])
        return type("SFT", (SafeTrainerMixin, Trainer), {})(model, args, collator, rows)

    def random_completions(prompts: list[str], _trainer: Any) -> dict[str, Any]:
        completions = torch.randint(3, 30_000, (len(prompts), case.completion)).tolist()
        return {"prompt_ids": tokenizer(prompts)["input_ids"], "completion_ids": completions, "logprobs": None}

    return GRPOTrainer(
        model,
        lambda completion_ids: arbitrary_scores(completion_ids),
        args,
        [{"prompt": random_words(case.prompt, seed)} for seed in range(case.rows)],
        processing_class=tokenizer,
        rollout_func=None if case.decodes else random_completions,
    )


def _compare(names: list[str]) -> None:
    from tests.support import simulator

    if not ON_GPU:
        simulator.install()
    print("\nPeak memory in GB: announced, counted, and their ratio")
    with simulator.using(simulator.Card("Simulated card", 200 * 10**9, (8, 0), computes=False)):
        for name in names:
            expected, counted = expected_and_counted(CASES[name])
            print(f"  {name:16}{expected / 1e9:7.1f}{counted / 1e9:7.1f}{expected / counted:6.2f}", flush=True)


if __name__ == "__main__":
    _compare(sys.argv[1:] or list(CASES))
