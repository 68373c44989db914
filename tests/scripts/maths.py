"""Maths with LoRA: two of TRL's own rewards and one of the user's, with an evaluation."""

import sys

from datasets import Dataset
from peft import LoraConfig
from trl import GRPOConfig, GRPOTrainer
from trl.rewards import accuracy_reward, think_format_reward


def brevity(completions, **kwargs):
    return [-len(completion[0]["content"]) / 100 for completion in completions]


rows = [{"prompt": [{"role": "user", "content": f"What is {n} + {n}?"}], "solution": str(2 * n)} for n in range(8)]
config = GRPOConfig(
    output_dir="maths",
    model_init_kwargs={"attn_implementation": "eager"},
    learning_rate=1e-4,
    per_device_train_batch_size=4,
    gradient_accumulation_steps=2,
    num_generations=4,
    max_completion_length=8,
    beta=0.04,
    max_steps=2,
    logging_steps=1,
    eval_strategy="steps",
    eval_steps=2,
    bf16=False,
    log_completions=True,
)
trainer = GRPOTrainer(
    model=sys.argv[1],
    reward_funcs=[accuracy_reward, think_format_reward, brevity],
    args=config,
    train_dataset=Dataset.from_list(rows),
    eval_dataset=Dataset.from_list(rows[:2]),
    peft_config=LoraConfig(r=4, target_modules="all-linear", task_type="CAUSAL_LM"),
)
trainer.train()
trainer.save_model(config.output_dir)
