"""Episodes until a small task is learned, with each reach.

The policy is a table: eight logits for each of 32 positions. A run is judged by those logits, and not by its rewards.
"""

import logging
import statistics
import tempfile
from collections.abc import Callable
from typing import Any

import torch
from tokenizers import Tokenizer, decoders, models
from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast, PrinterCallback, TrainerCallback

from hf_rlhf_ext import PPOConfig, PPOTrainer
from hf_rlhf_ext.rewards import Span

_LETTERS, _TOKENS, _ROLLOUT, _MOST_EPISODES, _TARGET = "xgabcdef", 32, 8, 640, 0.8
_RATES, _TUNING_SEEDS = [0.1, 0.3, 1.0], [100, 101, 102]
REACHES = ["total", "all", 0.5, "part", "span"]


def _at(position: int, score: float) -> Span:
    return Span(min(position, _TOKENS - 1), min(position, _TOKENS - 1) + 1, score)


def fines(text: str, delay: int = 0, score: float = -1.0) -> list[Span]:
    return [_at(position + delay, score) for position, letter in enumerate(text) if letter == "x"]


def answer(text: str) -> list[Span]:
    return [_at(_TOKENS, text[:4].count("g"))]


TASKS: dict[str, tuple[list[Callable[[str], list[Span]]], tuple[str, ...]]] = {  # its functions, and what to learn
    "each bad token is fined": ([fines], ("avoid",)),
    "the fine falls on the next token": ([lambda text: fines(text, 1)], ("avoid",)),
    "the last token's span is earned by the first four": ([answer], ("find",)),
    "fines and that span, from one function": ([lambda text: fines(text) + answer(text)], ("avoid", "find")),
    "a token earns 1 now and costs 2 later": ([lambda text: fines(text, 0, 1.0) + fines(text, 8, -2.0)], ("avoid",)),
    "fines, and an answer whose reach is all": ([fines, answer], ("avoid", "find")),
}


class _UntilLearned(TrainerCallback):
    def __init__(self, aims: tuple[str, ...]) -> None:
        self.aims, self.episodes = aims, float("inf")

    def on_step_end(self, args: Any, state: Any, control: Any, model: Any, **_kwargs: Any) -> None:
        probs, chance = model.transformer.wpe.weight[:_TOKENS].softmax(1), 1 / len(_LETTERS)
        gains = {"avoid": 1 - probs[:, 0].mean() / chance, "find": (probs[:4, 1].mean() - chance) / (1 - chance)}
        if all(gains[aim] >= _TARGET for aim in self.aims):
            self.episodes, control.should_training_stop = state.global_step * _ROLLOUT, True


def main(laps: int, only: list[str]) -> None:
    """`laps` is the number of seeds. Each cell's rate is tuned on three others.

    `only` may name estimators, tasks by their number, and one rate for all cells: `reach:6,0.3`.
    """
    # Here every completion is meant to be cut off, which the report would warn of.
    logging.getLogger("hf_rlhf_ext.rl.reporting").setLevel(logging.ERROR)
    rates = [float(word) for word in only if "." in word] or _RATES
    tasks = [list(TASKS)[int(word) - 1] for word in only if word.isdigit()] or TASKS
    for estimator in filter(str.isalpha, only) if any(map(str.isalpha, only)) else ["grpo"]:
        print(f"\n{estimator}: median episodes until {_TARGET:.0%} of the gain; inf is over {_MOST_EPISODES:,}")
        print(f"{'':52}{''.join(f'{reach:>8}' for reach in REACHES)}")
        for task in tasks:
            cells = (episodes_needed(task, reach, laps, rates, advantage_estimator=estimator) for reach in REACHES)
            print(f"  {task:50}{''.join(f'{cell:8.0f}' for cell in cells)}", flush=True)


def episodes_needed(task: str, reach: Any, seeds: int, rates: list[float], **settings: Any) -> float:
    def worst(rate: float) -> float:
        """A high rate is quickest on some seeds, and on others fixes a wrong token for good."""
        most = 0.0
        for seed in _TUNING_SEEDS:
            most = most if most == float("inf") else max(most, _run(task, reach, seed, rate, settings))
        return most

    rate = min(rates, key=worst) if rates[1:] else rates[0]
    return statistics.median(_run(task, reach, seed, rate, settings) for seed in range(seeds))


def _run(task: str, reach: Any, seed: int, rate: float, settings: dict[str, Any]) -> float:
    functions, stop = TASKS[task][0], _UntilLearned(TASKS[task][1])
    rewards = [lambda completion_texts, own=own: list(map(own, completion_texts)) for own in functions]
    sizes = {"total_episodes": _MOST_EPISODES, "num_rollouts": _ROLLOUT, "per_device_train_batch_size": _ROLLOUT}
    sizes |= {"num_generations": 8, "num_ppo_epochs": 1, "max_completion_length": _TOKENS}
    quiet = {"save_strategy": "no", "logging_strategy": "no", "disable_tqdm": True, "log_level": "error"}
    own = {"seed": seed, "learning_rate": rate, "lr_scheduler_type": "constant", "kl_coef": 0.0}
    with tempfile.TemporaryDirectory() as folder:
        config = PPOConfig(folder, reward_reach=[reach, "all"][: len(rewards)], **sizes | quiet | own | settings)
        trainer = PPOTrainer(_table(), rewards, config, [{"prompt": "a"}], None, _tokenizer(), callbacks=[stop])
        trainer.remove_callback(PrinterCallback)
        trainer.train()
    return stop.episodes


def _table() -> Any:
    """A GPT-2 whose logits are its position embeddings."""
    sizes = {
        "vocab_size": len(_LETTERS),
        "n_embd": len(_LETTERS),
        "n_positions": _TOKENS + 1,
        "n_layer": 1,
        "n_head": 1,
    }
    model = GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=None, eos_token_id=None, tie_word_embeddings=False))
    model.transformer.ln_f = torch.nn.Identity()
    for weight in model.requires_grad_(False).parameters():
        weight.zero_()
    torch.nn.init.eye_(model.lm_head.weight)
    model.transformer.wpe.requires_grad_()
    logging.getLogger("hf_rlhf_ext.rl.setup").setLevel(logging.ERROR)  # its block is frozen on purpose
    return model


def _tokenizer() -> Any:
    tokenizer = Tokenizer(models.BPE({letter: index for index, letter in enumerate(_LETTERS)}, []))
    tokenizer.decoder = decoders.Fuse()
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer)
