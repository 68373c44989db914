"""An agent with one tool, on a stream of questions."""

import sys

from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer


def double(number: int) -> int:
    """Doubles a number.

    Args:
        number: Any whole number.
    """
    return 2 * number


def mentions_it(completions, answer, **kwargs):
    return [
        (gold in turns[-1]["content"]) + len(turns[-1]["content"]) / 99
        for turns, gold in zip(completions, answer, strict=True)
    ]


rows = [{"prompt": [{"role": "user", "content": f"Double {n}."}], "answer": str(2 * n)} for n in range(8)]
trainer = GRPOTrainer(
    model=sys.argv[1],
    reward_funcs=mentions_it,
    args=GRPOConfig("tools", max_steps=2, max_completion_length=8, logging_steps=1, bf16=False, loss_type="cispo"),
    train_dataset=Dataset.from_list(rows).to_iterable_dataset(),
    tools=[double],
)
trainer.train()
trainer.save_model()
