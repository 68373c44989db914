"""A reward model beside a function, on plain text, for one epoch of GSPO."""

import sys

from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer


def variety(completions, **kwargs):
    return [len(set(text)) for text in completions]


config = GRPOConfig(
    "reward_model",
    num_train_epochs=1,
    num_iterations=2,
    max_completion_length=8,
    importance_sampling_level="sequence",
    reward_weights=[1.0, 0.1],
    entropy_coef=0.01,
    logging_steps=1,
    bf16=False,
)
rows = Dataset.from_dict({"prompt": ["The film was", "My day began"]})
trainer = GRPOTrainer(sys.argv[1], [sys.argv[2], variety], config, rows)
trainer.train()
trainer.save_model()
