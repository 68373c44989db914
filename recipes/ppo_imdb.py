"""Teach a language model to write movie reviews that start negative and end positive. See docs/imdb.md.

The data, the rewards and the default settings are in the folder imdb/, beside this file.
"""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from hf_rlhf_ext import PPOConfig, PPOTrainer
from hf_rlhf_ext.scripting import RecipeArguments, parse_arguments, run, train_and_save, warm_up, write_results

if TYPE_CHECKING or __package__:
    from . import imdb
else:  # run as `python ppo_imdb.py`
    import imdb


def main(argv: list[str] | None = None) -> None:
    # Flags
    script, config = parse_arguments(
        Arguments, PPOConfig, argv, name="ppo_imdb", defaults=imdb.DEFAULTS, defaults_for=imdb.defaults_for
    )
    if len(config.reward_weights or [1]) != 1:
        raise ValueError("This recipe has one reward, so --reward_weights takes one number.")

    # Rows: each prompt is the first four words of a review.
    reviews = imdb.load_reviews(script.dataset, for_warm_up=bool(script.warm_up))
    template = script.prompt_template
    train_rows, eval_rows = imdb.load_prompts(reviews, template, script.eval_prompts, script.eval_episodes, config.seed)

    # Rewards: one for sentiment, and some penalties that keep the text readable.
    sentiment, compute_metrics = imdb.sentiment_reward_and_metrics(
        script.reward, script.reward_model, script.negative_label, script.positive_label
    )
    penalties = imdb.style_rewards(script.style_weight, script.sense_weight)
    rewards = [sentiment, *penalties]
    config.reward_weights = [*(config.reward_weights or [1.0]), *penalties.values()]

    # The model. A short supervised warm-up teaches it the form of a review, and its result is PPO's reference.
    start: RecipeArguments = script
    if script.warm_up:
        start = warm_up(script, config, imdb.warm_up_rows(reviews, template, eval_rows, config.seed))
    model, tokenizer = start.load_for(config)

    # Train, save, and compare samples from before and after.
    trainer = PPOTrainer(model, rewards, config, train_rows, eval_rows, tokenizer, compute_metrics=compute_metrics)
    train_and_save(trainer, script)
    write_results(trainer, script)


@dataclass
class Arguments(RecipeArguments):
    reward: str = field(default="arc", metadata={"choices": ["arc", "positive", "trlx"], "help": "What to reward."})
    reward_model: str = field(
        default="distilbert/distilbert-base-uncased-finetuned-sst-2-english",
        metadata={"help": "The sentiment classifier."},
    )
    negative_label: str = field(default="negative", metadata={"help": "The classifier's label for negative text."})
    positive_label: str = field(default="positive", metadata={"help": "The classifier's label for positive text."})
    prompt_template: str = field(default="Movie review: {prompt}", metadata={"help": "Text with {prompt} in it."})
    eval_prompts: list[str] | None = field(
        default=None, metadata={"help": "Openings to evaluate on, or a file of them. By default some are held out."}
    )
    eval_episodes: int = field(default=256, metadata={"help": "Completions in each evaluation."})
    warm_up: bool | None = field(
        default=None, metadata={"help": "Fine-tune on the reviews first. The default for arc with the default model."}
    )
    style_weight: float = field(
        default=0.0, metadata={"help": "Weight of the rewards for variety, length and topic; 2 after a warm-up."}
    )
    sense_weight: float | None = field(
        default=None, metadata={"help": "Weight of the reward for not contradicting itself; 2 after a warm-up."}
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.reward not in ("arc", "positive", "trlx"):
            raise ValueError(f"reward is {self.reward!r}; expected arc, positive or trlx.")
        if "{prompt}" not in self.prompt_template:
            raise ValueError(f"--prompt_template is {self.prompt_template!r}; it must have {{prompt}} in it.")
        if isinstance(self.eval_prompts, str | int):  # YAML and JSON may give one value in place of a list.
            self.eval_prompts = [str(self.eval_prompts)]
        if self.eval_prompts and len(self.eval_prompts) == 1 and self.eval_prompts[0].isdigit():
            self.eval_episodes = int(self.eval_prompts[0])
            self.eval_prompts = None
        if self.eval_episodes < 1:
            raise ValueError(f"--eval_episodes is {self.eval_episodes}; it must be 1 or more.")


if __name__ == "__main__":
    run(main)
