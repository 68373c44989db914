"""trlx's settings by our names, and the reward of its IMDB example."""

from collections.abc import Mapping
from typing import Any

from transformers import PreTrainedTokenizerBase

from ..records import Model

__all__ = ["imdb_reward"]

_SAME = ["num_rollouts", "gamma", "lam", "cliprange", "cliprange_value", "vf_coef", "cliprange_reward"]
NAMES = {
    "train.total_steps": "max_steps",
    "train.batch_size": "per_device_train_batch_size",
    "train.seed": "seed",
    "train.checkpoint_dir": "output_dir",
    "train.checkpoint_interval": "save_steps",
    "train.eval_interval": "eval_steps",
    "model.model_path": "model_name_or_path",
    "model.num_layers_unfrozen": "num_layers_unfrozen",
    "optimizer.kwargs.lr": "learning_rate",
    "optimizer.kwargs.betas": "adam_beta1",
    "optimizer.kwargs.eps": "adam_epsilon",
    "optimizer.kwargs.weight_decay": "weight_decay",
    "method.ppo_epochs": "num_ppo_epochs",
    "method.init_kl_coef": "kl_coef",
    "method.target": "kl_target",
    "method.horizon": "kl_horizon",
    "method.scale_reward": "scale_rewards",
    "method.gen_kwargs.max_new_tokens": "max_completion_length",
    **{f"method.{name}": name for name in _SAME},
    **{f"method.gen_kwargs.{name}": name for name in ("top_k", "top_p", "temperature")},
}
_SCALES = {None: "none", False: "none", "ignored": "none", "ref": "first"}
_SECTIONS = {name.rsplit(".", depth)[0] for name in NAMES for depth in (1, 2)}


def translated(settings: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """`settings`, with trlx's keys, dotted or nested, under our names. Other keys stay as they are."""
    ours: dict[str, Any] = {}
    for name, value in settings.items():
        key = prefix + name
        if isinstance(value, Mapping) and (prefix or key in _SECTIONS):
            ours |= translated(value, f"{key}.")
        elif key == "optimizer.kwargs.betas":
            if not isinstance(value, list) or len(value) != 2:
                raise ValueError(f"{key} is {value!r}; expected two numbers.")
            ours["adam_beta1"], ours["adam_beta2"] = value
        else:
            ours[NAMES.get(key, key)] = _SCALES.get(value, value) if key == "method.scale_reward" else value
        if key == "train.eval_interval":
            ours["eval_strategy"] = "steps"
    return ours


def imdb_reward(model: str | Model, *, labels: tuple[str, str] = ("negative", "positive")) -> Any:
    """The dense reward of trlx's IMDB example, with its faults, for comparing with its runs.

    Prompt and completion are cut together, at full stops, into two halves. The probability that the first is negative
    lands on the completion's middle token, and that the second is positive on its last.
    """
    from ..rewards.adapters import from_trlx
    from ..rewards.classifier import Classifier

    judge = Classifier(model)
    negative, positive = map(judge.index_of, labels)

    def trlx(samples: list[str], outputs: list[str], tokenizer: PreTrainedTokenizerBase) -> list[list[float]]:
        pieces = [sample.split(".") for sample in samples]
        first = judge.logits([".".join(row[: len(row) // 2]) for row in pieces]).softmax(1)[:, negative]
        second = judge.logits([".".join(row[len(row) // 2 :]) for row in pieces]).softmax(1)[:, positive]
        rewards = [[0.0] * len(ids) for ids in tokenizer(outputs)["input_ids"]]
        for row, early, late in zip(rewards, first.tolist(), second.tolist(), strict=True):
            row[len(row) // 2] = early
            row[-1] = late
        return rewards

    return from_trlx(trlx)
