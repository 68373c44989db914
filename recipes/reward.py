"""Learn a Bradley-Terry reward model from preference pairs, with TRL's `RewardTrainer`. See docs/preferences.md."""

from dataclasses import dataclass
from pathlib import Path

from trl import RewardConfig, RewardTrainer

from hf_rlhf_ext import load_rows
from hf_rlhf_ext.scripting import (
    HeldOutArguments,
    parse_arguments,
    reward_pairs,
    run,
    train_and_save,
    write_card,
    write_summary,
)

DEFAULTS = {
    "learning_rate": 5e-5,
    "num_train_epochs": 1,
    "center_rewards_coefficient": 0.01,  # A critic that starts from this model should start near 0.
    "per_device_eval_batch_size": 1,  # TRL averages each batch's accuracy, so a short last one would count for more.
    "pad_to_multiple_of": 8,
    "activation_checkpointing": False,
    "gradient_checkpointing": False,
    "save_total_limit": 1,
}
BUILT_IN_PAIRS = Path(__file__).parent / "samples" / "courteous_pairs.jsonl"  # model-written


def main(argv: list[str] | None = None) -> None:
    script, config = parse_arguments(Arguments, RewardConfig, argv, name="reward", defaults=DEFAULTS)
    if config.chat_template_path or config.eos_token or config.pad_token:
        raise ValueError(
            "--chat_template_path, --eos_token and --pad_token do not work here, as the model must read the same text "
            "in training and later as a reward. Set the template and the tokens in its tokenizer."
        )
    rows = load_rows(script.dataset or str(BUILT_IN_PAIRS), kind="preference", seed=config.seed)
    train_rows, eval_rows = script.hold_out(rows, config.seed)

    model, tokenizer = script.load_for(config, task="sequence_classification", num_labels=1)
    train_pairs = reward_pairs(train_rows, model, tokenizer, config.max_length)
    eval_pairs = reward_pairs(eval_rows, model, tokenizer, config.max_length)
    trainer = RewardTrainer(
        model, config, train_dataset=train_pairs, eval_dataset=eval_pairs or None, processing_class=tokenizer
    )
    train_and_save(trainer, script)

    metrics = trainer.evaluate() if eval_pairs else {}
    write_summary(script, config, accuracy=metrics.get("eval_accuracy"), metrics=metrics)
    write_card(trainer, after=metrics)
    if metrics:
        trainer.accelerator.print(f"Accuracy on {len(eval_pairs)} held-out pairs: {metrics['eval_accuracy']:.3f}")


@dataclass
class Arguments(HeldOutArguments):
    """Add a flag here as a field."""


if __name__ == "__main__":
    run(main)
