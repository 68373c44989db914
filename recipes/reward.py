"""Learn a Bradley-Terry reward model from preference pairs, with TRL's `RewardTrainer`. See docs/preferences.md."""

from dataclasses import dataclass, field
from pathlib import Path

from trl import RewardConfig, RewardTrainer

from hf_rlhf_ext import load_rows, split_rows
from hf_rlhf_ext.scripting import RecipeArguments, parse_arguments, reward_pairs, run, train_and_save, write_summary

DEFAULTS = {
    "learning_rate": 5e-5,
    "num_train_epochs": 1,
    "center_rewards_coefficient": 0.01,  # a critic that starts from this model should start near 0
    "per_device_eval_batch_size": 1,  # TRL averages each batch's accuracy, so a short last one would count for more
    "pad_to_multiple_of": 8,
    "activation_checkpointing": False,
    "gradient_checkpointing": False,
    "save_total_limit": 1,
}
BUILT_IN_PAIRS = Path(__file__).parent / "samples" / "courteous_pairs.jsonl"  # model-written


@dataclass
class Arguments(RecipeArguments):
    eval_share: float = field(default=0.1, metadata={"help": "The share of pairs to hold out; 0 for none."})

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 0 <= self.eval_share < 1:
            raise ValueError(f"--eval_share is {self.eval_share}; it must be at least 0 and below 1.")


def main(argv: list[str] | None = None) -> None:
    script, config = parse_arguments(Arguments, RewardConfig, argv, name="reward", defaults=DEFAULTS)
    if config.chat_template_path or config.eos_token or config.pad_token:
        raise ValueError("The model must read the same text as a reward: set its template and tokens in its tokenizer.")
    rows = load_rows(script.dataset or str(BUILT_IN_PAIRS), kind="preference", seed=config.seed)
    parts = split_rows(rows, 1.0 - script.eval_share, script.eval_share, 0, seed=config.seed)

    model, tokenizer = script.load_for(config, "sequence_classification", num_labels=1)
    train, held_out = (reward_pairs(parts[name], model, tokenizer, config.max_length) for name in ("train", "eval"))
    trainer = RewardTrainer(model, config, None, train, held_out or None, tokenizer)
    train_and_save(trainer, script)

    metrics = trainer.evaluate() if held_out else {}
    write_summary(script, config, accuracy=metrics.get("eval_accuracy"), metrics=metrics)
    if metrics:
        trainer.accelerator.print(f"Accuracy on {len(held_out)} held-out pairs: {metrics['eval_accuracy']:.3f}")


if __name__ == "__main__":
    run(main)
