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
    "reward_weights": [0.5, 1, 0],  # the game's own score pays a near miss almost as well as a win
    "kl_coef": 0.0,
    "learning_rate": 2e-4,
    "warmup_steps": 2,
    "logging_steps": 8,
}
HIGHEST, GUESSES, DEMONSTRATIONS, HELD_OUT = 9, 4, 64, 192
Game = partial(TextArena, "GuessTheNumber-v0", max_number=HIGHEST, max_turns=GUESSES)


def won(turn_rewards: list[list[float | None]]) -> list[float]:
    return [float(own[-1] == 1) for own in turn_rewards]


@reach("part")
def heeds_the_hints(completions: list[Any], turns: list[list[tuple[int, int]]]) -> list[list[Span]]:
    """A fine on each guess that the hints so far have ruled out. It reads only what the player has seen."""
    rewards = []
    for messages, places in zip(completions, turns, strict=True):
        possible, spans = range(1, HIGHEST + 1), []
        hints = [message["content"] for message in messages[1::2]]
        for said, hint, place in zip(messages[::2], [*hints, ""], places, strict=True):
            guess = int(found[1]) if (found := re.search(r"\[(\d{1,9})\]", said["content"])) else 0
            spans.append(Span(*place, -float(guess not in possible)))
            low = max(possible.start, guess + 1) if hint.endswith("higher.") else possible.start
            possible = range(low, min(possible.stop, guess) if hint.endswith("lower.") else possible.stop)
        rewards.append(spans)
    return rewards


def demonstration(seed: int) -> dict[str, Any]:
    """The form of a move, by a player that makes random legal ones. How to play well is left to RL."""
    game, messages = Game(), list[dict[str, str]]()
    text, _ = game.reset(seed)
    for guess in random.Random(f"player {seed}").sample(range(1, HIGHEST + 1), GUESSES):
        messages += [{"role": "user", "content": text}, {"role": "assistant", "content": f"[{guess}]"}]
        text, _, has_ended, *_ = game.step(f"[{guess}]")
        if has_ended:
            break
    return {"messages": messages}


def warmed_up(script: RecipeArguments, config: TrainingArguments) -> RecipeArguments:
    return warm_up(script, config, list(map(demonstration, range(DEMONSTRATIONS))))


def main(argv: list[str] | None = None) -> None:
    script, config = parse_arguments(RecipeArguments, PPOConfig, argv, name="game", defaults=DEFAULTS)
    if script.dataset:
        raise ValueError("The game sets its own tasks, so this recipe takes no --dataset. Copy it for your own.")
    start = warmed_up(script, config)
    model, tokenizer = start.load_for(config)
    held_out = [dict[str, Any]()] * HELD_OUT
    trainer = PPOTrainer(model, [won, heeds_the_hints], config, None, held_out, tokenizer, text_environment=Game)
    train_and_save(trainer, script)
    write_results(trainer, script)


if __name__ == "__main__":
    run(main)
