"""Kernels, waits and peak bytes of a GRPO step on a simulated GPU, beside TRL's. These are counts, and no times.

Both sides load a bfloat16 checkpoint by name and keep their default flags. The model has the 24 layers and the heads
of Qwen2.5-0.5B at a tenth of the width, since the number of kernels does not depend on the width.
"""

import subprocess
import sys
from dataclasses import dataclass
from tempfile import TemporaryDirectory
from typing import Any

from .harness import ROOT


@dataclass(frozen=True)
class Case:
    lora: str | None = None
    """The adapter's `target_modules`: "all-linear", or "default" for peft's choice. None trains all weights."""
    prompts: int = 4
    group: int = 8
    tokens: int = 16
    micro_batch: int = 32
    layers: int = 24
    hidden: int = 112
    short_answers: bool = False
    """Whether every completion ends with its third token."""
    family: str | None = None
    """An architecture of the tests' toy size, in place of Qwen2.5. The prompts pass its window."""


CASES = {
    "full": Case(),
    "lora": Case(lora="all-linear"),
    "lora-qv": Case(lora="default"),
    "full-by-8": Case(micro_batch=8),
    "lora-by-8": Case(lora="all-linear", micro_batch=8),
    "short": Case(layers=2, tokens=64, short_answers=True),
    "many": Case(layers=2, prompts=32),
    "wide-full": Case(layers=4, hidden=448, prompts=1, group=2, micro_batch=2, tokens=4),
    "wide-lora": Case(layers=4, hidden=448, prompts=1, group=2, micro_batch=2, tokens=4, lora="all-linear"),
    **{name: Case(family=name, layers=6) for name in ("qwen3_5_text", "lfm2", "gemma4_text", "gpt_oss")},
}


def main(laps: int, only: list[str]) -> None:
    """The simulated device cannot be removed again, so the counting runs in another process."""
    command = [sys.executable, "-m", "benchmarks.launches", *only]
    subprocess.run(command, cwd=ROOT, check=True)


def count_step(side: str, case: Case) -> dict[str, float]:
    """The counts of a run's third step. The first two also hold our self-checks, and the creation of Adam's state."""
    import torch
    import trl
    from datasets import Dataset
    from peft import LoraConfig
    from transformers import AutoModelForCausalLM, PrinterCallback, Qwen2Config, TrainerCallback

    import hf_rlhf_ext
    from tests.support.families import deep_config
    from tests.support.simulator import meter

    from .grpo import arbitrary_scores
    from .models import random_words, word_tokenizer

    counts: dict[str, float] = {}
    passes = []
    last_read: list[Any] = []

    class Counting(TrainerCallback):
        def on_step_end(self, args: Any, state: Any, control: Any, **_kwargs: Any) -> None:
            counts.update(kernels=meter.kernels.total(), waits=meter.waits.total(), peak=meter.peak - bytes_before)
            counts.update(passes=len(passes), by_operator=meter.kernels)
            meter.reset()
            passes.clear()

    def note_pass(_embeddings: Any, inputs: Any) -> None:
        last_read[:] = inputs
        if not torch.is_grad_enabled():
            passes.append(1)

    def answer_in_three_tokens(_norm: Any, _inputs: Any, hidden: Any) -> Any:
        """Point the hidden state at the next token of the answer 998, 999, EOS."""
        following = torch.where(last_read[0] == 999, 1, torch.where(last_read[0] == 998, 999, 998))
        return hidden + 1e4 * trainer.model.get_output_embeddings().weight.detach()[following]

    bytes_before = meter.in_use()
    with TemporaryDirectory() as folder:
        torch.manual_seed(0)
        sizes = {"hidden_size": case.hidden, "intermediate_size": 5 * case.hidden, "num_hidden_layers": case.layers}
        config = Qwen2Config(vocab_size=1000, num_attention_heads=14, num_key_value_heads=2, **sizes)
        if case.family:
            config = deep_config(case.family, case.layers, vocab_size=1000)
        (model := AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)).save_pretrained(folder)
        counts["weights"] = model.num_parameters()
        library = trl if side == "trl" else hf_rlhf_ext
        rows = case.prompts * case.group
        args = library.GRPOConfig(
            f"{folder}/run",
            num_generations=case.group,
            max_completion_length=case.tokens,
            per_device_train_batch_size=case.micro_batch,
            gradient_accumulation_steps=rows // case.micro_batch,
            max_steps=3,
            save_strategy="no",
            disable_tqdm=True,
            log_level="error",
        )
        targets = None if case.lora == "default" else case.lora
        trainer = library.GRPOTrainer(
            folder,
            lambda completion_ids, **_: arbitrary_scores(completion_ids),
            args,
            Dataset.from_list([{"prompt": random_words(20 + seed % 5, seed, 990)} for seed in range(4 * rows)]),
            processing_class=word_tokenizer(1000),
            callbacks=[Counting()],
            peft_config=case.lora and LoraConfig(r=16, target_modules=targets, task_type="CAUSAL_LM"),
        )
        trainer.remove_callback(PrinterCallback)
        trainer.model.get_input_embeddings().register_forward_pre_hook(note_pass)
        if case.short_answers:
            trainer.model.get_decoder().norm.register_forward_hook(answer_in_three_tokens)
        trainer.train()
    return counts


def _compare(names: list[str]) -> None:
    from tests.support import simulator

    simulator.install()
    import transformers

    transformers.logging.disable_progress_bar()
    print(f"\nA GRPO step on a {simulator.A100.name}: ours, TRL's, and their ratio")
    print(f"{'':18}{'kernels':>24}{'waits':>24}{'passes, no gradient':>24}{'peak bytes a weight':>24}")
    for name in names:
        sides = []
        for side in ("ours", "trl"):
            counts = count_step(side, CASES[name])
            sides.append(counts | {"peak": counts["peak"] / counts["weights"]})
        ours, theirs = sides
        cells = (f"{ours[x]:10.5g}{theirs[x]:8.5g}{ours[x] / theirs[x]:6.2f}" for x in _COLUMNS)
        print(f"{name:18}{''.join(cells)}", flush=True)


_COLUMNS = ("kernels", "waits", "passes", "peak")

if __name__ == "__main__":
    _compare(sys.argv[1:] or list(CASES))
