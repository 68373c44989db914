"""Runs with TRL 1.12 first on its path: `trl_ppo_worker.py FILE` saves the variables of each of its PPO updates."""

import sys

import torch
from datasets import Dataset
from transformers import AutoModelForSequenceClassification
from trl.experimental.ppo import PPOConfig, PPOTrainer

from tests.support.tiny import byte_tokenizer, tiny_model

tokenizer, updates = byte_tokenizer(), []
tokenizer.add_special_tokens({"pad_token": "<pad>"})  # past the models' vocabulary, so all completions are full length
policy, reference = (tiny_model("llama", byte_tokenizer(), seed=seed, initializer_range=0.1) for seed in (0, 1))
critic, judge = (
    tiny_model("llama", byte_tokenizer(), auto=AutoModelForSequenceClassification, seed=seed, num_labels=1)
    for seed in (2, 3)
)
settings = {"gamma": 0.9, "lam": 0.8, "kl_coef": 0.3, "cliprange": 0.1, "cliprange_value": 0.05, "learning_rate": 3e-3}
quiet = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "num_sample_generations": 0}
args = PPOConfig(
    f"{sys.argv[1]}.out", total_episodes=8, per_device_train_batch_size=8, response_length=7, **settings | quiet
)
rows = Dataset.from_dict({"input_ids": [[5 + row, 9, 40 + row] for row in range(8)]})
trainer = PPOTrainer(args, tokenizer, policy, reference, judge, rows, critic, eval_dataset=rows)
backward = trainer.accelerator.backward


def watched(loss):
    variables = sys._getframe(1).f_locals
    found = {name: value.detach().clone() for name, value in variables.items() if torch.is_tensor(value)}
    updates.append(found | {"order": torch.as_tensor(variables["micro_batch_inds"]).clone()})
    backward(loss)


trainer.accelerator.backward = watched
trainer.train()
torch.save(updates, sys.argv[1])
