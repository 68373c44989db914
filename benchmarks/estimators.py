"""Episodes to a fixed result for each way of estimating advantages, with dense rewards and with their sum.

The task is small enough to tune every side. A three-block GPT-2 has learned to encode 12 digits from examples in which
only 40% of the digits follow the right cipher. Each word of three digits earns 1 if all of it is right.
"""

import copy
import logging
import random
import statistics
import tempfile
from typing import Any

import torch
from tokenizers import Tokenizer, decoders, models
from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast, PrinterCallback, TrainerCallback

from hf_rlhf_ext import PPOConfig, PPOTrainer
from hf_rlhf_ext.rewards import Span

_DIGITS, _WORD, _ROLLOUT = 12, 3, 64
_CIPHERS = [random.Random(seed).sample(range(10), 10) for seed in range(4)]  # the first is the right one
_TARGET, _WINDOW, _MOST_EPISODES, _TUNING_SEED = 0.9, 2, 6400, 100
_SHARED = {
    "num_rollouts": _ROLLOUT,
    "per_device_train_batch_size": 32,
    "num_ppo_epochs": 2,
    "max_completion_length": _DIGITS,
    "kl_coef": 0.0,
    "lr_scheduler_type": "constant",
    "logging_steps": 4,
    "save_strategy": "no",
    "disable_tqdm": True,
}
_RATES = {"learning_rate": [1e-3, 3e-4, 3e-3]}
_GAE = {"lam": [0.95, 0.7, 0.4], "critic_learning_rate": [3e-3, 1e-3, 1e-2], "cliprange_value": [10.0, 0.2]}
SIDES: dict[str, dict[str, list[Any]]] = {  # the values that are tried, starting from the first of each
    "head": _RATES | _GAE,
    "value_model": _RATES | _GAE,  # a copy of the policy
    "grpo": _RATES
    | {"advantage_estimator": ["grpo"], "num_generations": [8, 4, 16], "scale_rewards": ["group", "none"]},
}
_FORMS: dict[str, dict[str, list[Any]]] = {
    "dense, reach part": {"reward_reach": [["part"]]},
    "dense": {"gamma": [1.0, 0.8]},
    "summed": {},
}


def dense(prompts: list[str], completion_texts: list[str]) -> list[list[Span]]:
    rewards = []
    for prompt, text in zip(prompts, completion_texts, strict=True):
        right = "".join(str(_CIPHERS[0][int(digit)]) for digit in prompt)
        ends = range(_WORD, len(text) + 1, _WORD)
        rewards.append(
            [Span(end - _WORD, end, float(text[end - _WORD : end] == right[end - _WORD : end])) for end in ends]
        )
    return rewards


def summed(prompts: list[str], completion_texts: list[str]) -> list[float]:
    return [sum(span.score for span in spans) for spans in dense(prompts, completion_texts)]


class _UntilTheTarget(TrainerCallback):
    """Judges by the last `_WINDOW` rollouts, whose prompts the model had not seen."""

    reached = False

    def on_log(self, args: Any, state: Any, control: Any, **_kwargs: Any) -> None:
        recent = [entry["reward"] for entry in state.log_history if "reward" in entry][-_WINDOW:]
        self.reached = statistics.fmean(recent) >= _TARGET * _DIGITS / _WORD
        control.should_training_stop |= self.reached


def main(laps: int, only: list[str]) -> None:
    """`laps` is the number of seeds. Each side is first tuned on another seed, one setting at a time."""
    print(f"\nEpisodes until {_TARGET:.0%} of the words are right; inf is over {_MOST_EPISODES:,}")
    # Here every completion is meant to be cut off, which the report would warn of.
    logging.getLogger("hf_rlhf_ext.rl.reporting").setLevel(logging.ERROR)
    model = _pretrained()
    for side in only or SIDES:
        for form, choices in _FORMS.items():
            reward = summed if form == "summed" else dense
            settings = _tuned(model, side, reward, SIDES[side] | choices)
            counts, explained = zip(*(_run(model, side, reward, settings, seed) for seed in range(laps)), strict=True)
            critic = "" if side == "grpo" else f", explained variance {statistics.fmean(explained):.2f}"
            print(f"  {side:13}{form:20}{statistics.median(counts):6.0f} {counts}{critic}", flush=True)
            print(f"    {settings}", flush=True)


def _tuned(model: Any, side: str, reward: Any, choices: dict[str, list[Any]]) -> dict[str, Any]:
    settings = {name: values[0] for name, values in choices.items()}
    best = _run(model, side, reward, settings, _TUNING_SEED)[0]
    for name, values in choices.items():
        for value in values[1:]:
            if (count := _run(model, side, reward, settings | {name: value}, _TUNING_SEED, best)[0]) < best:
                best, settings = count, settings | {name: value}
    return settings


def _run(
    model: Any, side: str, reward: Any, settings: dict[str, Any], seed: int, most: float = _MOST_EPISODES
) -> tuple[float, float]:
    """The episodes needed, and the critic's mean explained variance over the run."""
    rng, stop = random.Random(seed), _UntilTheTarget()
    rows = [{"prompt": "".join(rng.choices("0123456789", k=_DIGITS))} for _ in range(int(min(most, _MOST_EPISODES)))]
    critic = copy.deepcopy(model) if side == "value_model" else None
    with tempfile.TemporaryDirectory() as folder:
        config = PPOConfig(folder, seed=seed, total_episodes=len(rows), **_SHARED | settings)
        trainer = PPOTrainer(
            copy.deepcopy(model), reward, config, rows, None, _tokenizer(), callbacks=[stop], value_model=critic
        )
        trainer.remove_callback(PrinterCallback)
        trainer.train()
    history = [entry for entry in trainer.state.log_history if "reward" in entry]
    explained = statistics.fmean(entry.get("explained_variance", 0.0) for entry in history)
    return history[-1]["episodes"] if stop.reached else float("inf"), explained


def _tokenizer() -> Any:
    tokenizer = Tokenizer(models.BPE({**{str(digit): digit for digit in range(10)}, "<eos>": 10}, []))
    tokenizer.decoder = decoders.Fuse()
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<eos>")


def _pretrained() -> Any:
    torch.manual_seed(0)
    sizes = {"vocab_size": 11, "n_positions": 32, "n_embd": 64, "n_layer": 3, "n_head": 4}
    model = GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=10, eos_token_id=10)).eval()
    model.loss_type = "ForCausalLM"
    optimizer = torch.optim.AdamW(model.parameters(), 2e-3)
    for _ in range(500):
        prompts, encoded = _examples(0.4)
        labels = torch.cat([torch.full_like(prompts, -100), encoded], 1)
        model(torch.cat([prompts, encoded], 1), labels=labels).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return model


def _examples(share_right: float) -> tuple[torch.Tensor, torch.Tensor]:
    prompts = torch.randint(10, (64, _DIGITS))
    cipher = torch.randint(1, len(_CIPHERS), prompts.shape) * (torch.rand(prompts.shape) > share_right)
    return prompts, torch.tensor(_CIPHERS)[cipher, prompts]
