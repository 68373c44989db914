"""trlx's settings under our names, and the reward of its IMDB example."""

from collections.abc import Callable, Mapping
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
"""Our name for each of trlx's dotted keys."""
_SCALE_REWARDS = {None: "none", False: "none", "ignored": "none", "ref": "first"}
_SECTIONS = {name.rsplit(".", depth)[0] for name in NAMES for depth in (1, 2)}
"""The keys under which trlx nests further settings, such as "method" and "method.gen_kwargs"."""


def translate_settings(settings: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """`settings` with each of trlx's keys, dotted or nested, under our name. Other keys stay as they are."""
    translated: dict[str, Any] = {}
    for name, value in settings.items():
        key = prefix + name
        if isinstance(value, Mapping) and (prefix or key in _SECTIONS):
            translated |= translate_settings(value, f"{key}.")
        elif key == "optimizer.kwargs.betas":
            if not isinstance(value, list) or len(value) != 2:
                raise ValueError(f"{key} is {value!r}; expected two numbers.")
            translated["adam_beta1"], translated["adam_beta2"] = value
        elif key == "method.scale_reward":
            translated[NAMES[key]] = _SCALE_REWARDS.get(value, value)
        else:
            translated[NAMES.get(key, key)] = value
        if key == "train.eval_interval":
            translated["eval_strategy"] = "steps"
    return translated


def imdb_reward(model: str | Model, *, labels: tuple[str, str] = ("negative", "positive")) -> Callable[..., Any]:
    """The dense reward of trlx's IMDB example, with its faults, for comparing with trlx's runs.

    Prompt and completion are cut together, at full stops, into two halves. The probability that the first half is
    negative is assigned to the completion's middle token, and that the second half is positive to its last token.

    Args:
        model: A sentiment classifier, or its Hub id or folder.
        labels: The classifier's names for negative and for positive.

    Returns:
        A reward function.
    """
    # Imported here, so that importing this module does not load torch.
    from ..rewards.adapters import from_trlx
    from ..rewards.classifier import Classifier

    classifier = Classifier(model)
    negative, positive = map(classifier.index_of, labels)

    def trlx(samples: list[str], outputs: list[str], tokenizer: PreTrainedTokenizerBase) -> list[list[float]]:
        sentences = [sample.split(".") for sample in samples]
        first_halves = [".".join(row[: len(row) // 2]) for row in sentences]
        second_halves = [".".join(row[len(row) // 2 :]) for row in sentences]
        first_scores = classifier.logits(first_halves).softmax(1)[:, negative].tolist()
        second_scores = classifier.logits(second_halves).softmax(1)[:, positive].tolist()
        rewards = [[0.0] * len(ids) for ids in tokenizer(outputs)["input_ids"]]
        for row, first_score, second_score in zip(rewards, first_scores, second_scores, strict=True):
            row[len(row) // 2] = first_score
            row[-1] = second_score
        return rewards

    return from_trlx(trlx)
