"""Teach a small model TextArena's Guess The Number, with a reward on each turn. See docs/agents.md."""

import random
import re
from functools import partial
from typing import Any

from transformers import TrainingArguments

from hf_rlhf_ext import PPOConfig, PPOTrainer
from hf_rlhf_ext.compat.games import TextArena
from hf_rlhf_ext.rewards import Span, reach
from hf_rlhf_ext.scripting import RecipeArguments, parse_arguments, run, train_and_save, warm_up, write_results

DEFAULTS: dict[str, Any] = {
    "model_name_or_path": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "total_episodes": 1536,
    "advantage_estimator": "grpo",
    "scale_rewards": "none",
    "num_generations": 4,  # a group has one secret number, and a minibatch needs several to tell higher from lower
    "num_generations_eval": 1,
    "per_device_train_batch_size": 16,
    "num_ppo_epochs": 1,
    "num_layers_unfrozen": 16,
    "train_attention_only": True,
    "max_completion_length": 96,
    "max_turns": 4,
    "reward_weights": [0.5, 1, 0],  # the game's own score is almost as high for a near miss as for a win
    "kl_coef": 0.0,
    "learning_rate": 2e-4,
    "warmup_steps": 2,
    "logging_steps": 8,
}
HIGHEST = 9
GUESSES = 4
DEMONSTRATIONS = 64
HELD_OUT = 192
Game = partial(TextArena, "GuessTheNumber-v0", max_number=HIGHEST, max_turns=GUESSES)


def main(argv: list[str] | None = None) -> None:
    script, config = parse_arguments(RecipeArguments, PPOConfig, argv, name="game", defaults=DEFAULTS)
    if script.dataset:
        raise ValueError("The game sets its own tasks, so this recipe takes no --dataset. Copy it for your own.")
    model, tokenizer = warmed_up(script, config).load_for(config)
    eval_rows: list[dict[str, Any]] = [{}] * HELD_OUT  # The game gives each row its prompt.
    trainer = PPOTrainer(model, [won, heeds_the_hints], config, None, eval_rows, tokenizer, text_environment=Game)
    train_and_save(trainer, script)
    write_results(trainer, script)


def won(turn_rewards: list[list[float | None]]) -> list[float]:
    """1 for an episode whose last turn got the game's full score."""
    return [float(scores[-1] == 1) for scores in turn_rewards]


@reach("part")
def heeds_the_hints(completions: list[Any], turns: list[list[tuple[int, int]]]) -> list[list[Span]]:
    """A penalty on each guess that the hints so far have ruled out. It reads only what the player has seen."""
    rewards = []
    for messages, turn_ranges in zip(completions, turns, strict=True):
        # The player and the game take turns, and the last guess gets no hint.
        moves = [message["content"] for message in messages[::2]]
        hints = [message["content"] for message in messages[1::2]] + [""]
        lowest = 1
        highest = HIGHEST
        spans = []
        for move, hint, (start, end) in zip(moves, hints, turn_ranges, strict=True):
            found = re.search(r"\[(\d{1,9})\]", move)
            guess = int(found[1]) if found else 0
            spans.append(Span(start, end, 0.0 if lowest <= guess <= highest else -1.0))
            if hint.endswith("higher."):
                lowest = max(lowest, guess + 1)
            elif hint.endswith("lower."):
                highest = min(highest, guess - 1)
        rewards.append(spans)
    return rewards


def warmed_up(script: RecipeArguments, config: TrainingArguments) -> RecipeArguments:
    return warm_up(script, config, [demonstration(seed) for seed in range(DEMONSTRATIONS)])


def demonstration(seed: int) -> dict[str, Any]:
    """A chat that shows the form of a move, by a player that makes random legal ones. Playing well is left to RL."""
    game = Game()
    observation, _ = game.reset(seed)
    messages = []
    for guess in random.Random(f"player {seed}").sample(range(1, HIGHEST + 1), GUESSES):
        messages += [{"role": "user", "content": observation}, {"role": "assistant", "content": f"[{guess}]"}]
        observation, _, has_ended, *_ = game.step(f"[{guess}]")
        if has_ended:
            break
    return {"messages": messages}


if __name__ == "__main__":
    run(main)
