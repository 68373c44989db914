"""The calls of the script behind `trl grpo`: flags in, and a model on the Hub out."""

from datasets import load_dataset
from trl import GRPOConfig, GRPOTrainer

# isort: split
from trl import ModelConfig, ScriptArguments, TrlParser, get_peft_config, get_quantization_config
from trl.rewards import get_soft_overlong_punishment, think_format_reward

parser = TrlParser((ScriptArguments, GRPOConfig, ModelConfig))
script, config, model = parser.parse_args_and_config(fail_with_unknown_args=False)
config.model_init_kwargs = {
    "revision": model.model_revision,
    "trust_remote_code": config.trust_remote_code,
    "attn_implementation": model.attn_implementation,
    "dtype": model.dtype,
}
splits = load_dataset(script.dataset_name, name=script.dataset_config, streaming=script.dataset_streaming)
trainer = GRPOTrainer(
    model=model.model_name_or_path,
    reward_funcs=[think_format_reward, get_soft_overlong_punishment(max_completion_len=8, soft_punish_cache=6)],
    args=config,
    train_dataset=splits[script.dataset_train_split],
    eval_dataset=None if config.eval_strategy == "no" else splits[script.dataset_test_split],
    quantization_config=get_quantization_config(model),
    peft_config=get_peft_config(model),
)
trainer.train(resume_from_checkpoint=config.resume_from_checkpoint)
trainer.save_model(config.output_dir)
if config.push_to_hub:
    trainer.push_to_hub(dataset_name=script.dataset_name)
    trainer.accelerator.print(f"Published as {trainer.hub_model_id}")
trainer.end()
