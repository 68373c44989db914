"""The calls of TRL's GSPO example: slices of a dataset, made into chats, and a reward that may give None."""

import torch
from datasets import load_dataset
from trl import GRPOConfig, GRPOTrainer

# isort: split
from trl import ModelConfig, ScriptArguments, TrlParser, get_peft_config, get_quantization_config
from trl.rewards import think_format_reward


def as_chat(row):
    return {"prompt": [{"role": "system", "content": "Think first."}, {"role": "user", "content": row["problem"]}]}


def shares_a_digit(completions, solution, **kwargs):
    pairs = zip((completion[0]["content"] for completion in completions), solution, strict=True)
    return [None if answer == "0" else float(bool(set(text) & set(answer))) for text, answer in pairs]


script, config, model = TrlParser((ScriptArguments, GRPOConfig, ModelConfig)).parse_args_and_config()
config.model_init_kwargs = {
    "revision": model.model_revision,
    "attn_implementation": model.attn_implementation,
    "dtype": model.dtype if model.dtype in ("auto", None) else getattr(torch, model.dtype),
    "device_map": None,
    "quantization_config": get_quantization_config(model),
}
parts = load_dataset(script.dataset_name, split=["train[:50%]", "test[:50%]"])
train_rows, eval_rows = (part.map(as_chat).remove_columns(["messages", "problem"]) for part in parts)
trainer = GRPOTrainer(
    model=model.model_name_or_path,
    args=config,
    reward_funcs=[think_format_reward, shares_a_digit],
    train_dataset=train_rows,
    eval_dataset=eval_rows,
    peft_config=get_peft_config(model),
)
trainer.train()
trainer.save_model(config.output_dir)
if config.push_to_hub:
    trainer.push_to_hub(dataset_name=script.dataset_name)
