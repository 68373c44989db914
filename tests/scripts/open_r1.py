"""The calls of open-r1's GRPO script: a config of its own, a callback, resuming, saved metrics, a card and a push."""

import os
from dataclasses import dataclass, field

from datasets import load_dataset
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainerCallback, set_seed
from transformers.trainer_utils import get_last_checkpoint
from trl import GRPOConfig, GRPOTrainer

# isort: split
from trl import ModelConfig, ScriptArguments, TrlParser, get_peft_config


@dataclass
class Config(GRPOConfig):
    benchmarks: list[str] = field(default_factory=list)
    system_prompt: str | None = None
    hub_model_revision: str = "main"


class NoteSaves(TrainerCallback):
    def on_save(self, args, state, control, **kwargs):
        if state.is_world_process_zero:
            print(f"{args.hub_model_id}@{args.hub_model_revision}: step {state.global_step}, {args.benchmarks}")


def as_chat(row):
    return {
        "prompt": [{"role": "system", "content": config.system_prompt}, {"role": "user", "content": row["problem"]}]
    }


def variety(completions, **kwargs):
    return [len(set(completion[0]["content"])) for completion in completions]


script, config, model_flags = TrlParser((ScriptArguments, Config, ModelConfig)).parse_args_and_config()
set_seed(config.seed)
print(config.get_process_log_level(), config.local_rank, config.device, config.n_gpu, config.fp16, config)
last_checkpoint = get_last_checkpoint(config.output_dir) if os.path.isdir(config.output_dir) else None

splits = load_dataset(script.dataset_name, name=script.dataset_config).map(as_chat).remove_columns("messages")
tokenizer = AutoTokenizer.from_pretrained(model_flags.model_name_or_path, revision=model_flags.model_revision)
model = AutoModelForCausalLM.from_pretrained(
    model_flags.model_name_or_path, dtype=model_flags.dtype, use_cache=not config.gradient_checkpointing
)
trainer = GRPOTrainer(
    model=model,
    reward_funcs=[variety],
    args=config,
    train_dataset=splits[script.dataset_train_split],
    eval_dataset=None if config.eval_strategy == "no" else splits[script.dataset_test_split],
    peft_config=get_peft_config(model_flags),
    callbacks=[NoteSaves()],
    processing_class=tokenizer,
)
metrics = trainer.train(resume_from_checkpoint=config.resume_from_checkpoint or last_checkpoint).metrics
metrics["train_samples"] = len(splits[script.dataset_train_split])
trainer.log_metrics("train", metrics)
trainer.save_metrics("train", metrics)
trainer.save_state()

trainer.model.generation_config.eos_token_id = tokenizer.eos_token_id
trainer.save_model(config.output_dir)
card = {"dataset_name": script.dataset_name, "tags": ["open-r1"]}
if trainer.accelerator.is_main_process:
    trainer.create_model_card(**card)
    trainer.model.config.use_cache = True
    trainer.model.config.save_pretrained(config.output_dir)
if config.do_eval:
    metrics = trainer.evaluate()
    trainer.log_metrics("eval", metrics)
    trainer.save_metrics("eval", metrics)
if config.push_to_hub:
    trainer.push_to_hub(**card)
