"""Opening what earlier releases saved. Each function takes saved data, and returns it in today's form.

Only this file knows a format's number, and `zero_migration.py` has the one migration that rewrites an engine's files.
Both migrate data and never behaviour: an older run goes on under today's rules.
"""

import math
from typing import Any

import torch
from torch import Tensor

_FIXED_IN_FORMAT_1 = {"num_generations": 1, "advantage_estimator": "gae", "value_model": None, "ref_model": None}


def migrated_marker(marker: dict[str, Any]) -> dict[str, Any]:
    """The content of `checkpoint.json`.

    It may gain two keys. `is_from_other_rules` says that the run began before today's rules. `split` holds the sizes
    of the parts that the run held out, where those no longer follow from its flags.
    """
    absent_in_format_1: dict[str, Any] = {"began_in_format": 1, "fixed": {}, "origin": [], "learning_rate": None}
    marker = absent_in_format_1 | marker
    if marker["began_in_format"] < 3:
        marker |= {"fixed": _fixed_before_format_3(marker["fixed"]), "is_from_other_rules": True}
        if "ppo_state.json" not in marker["files"]:  # `sft` held out this many rows, however small its dataset was.
            marker["split"] = {"eval_size": 200, "test_size": 200}
    elif {"num_rollouts", "the minibatch size"} <= marker["fixed"].keys():
        # On many processes, a recipe's minibatch could be larger than its rollout. Each step took the whole rollout.
        fixed = marker["fixed"]
        marker["fixed"] = fixed | {"the minibatch size": min(fixed["the minibatch size"], fixed["num_rollouts"])}
    return marker


def _fixed_before_format_3(fixed: dict[str, Any]) -> dict[str, Any]:
    """Drop from what a resumed run must keep all that today's rules make different."""
    fixed = dict(fixed)
    if "num_rollouts" not in fixed:  # not an RL run
        return fixed
    # A rollout could be smaller than a minibatch. Now the rollout grows, or a recipe's minibatch shrinks, until the two
    # are equal. Either way a rollout is still one step.
    if fixed["num_rollouts"] < fixed["the minibatch size"]:
        del fixed["num_rollouts"], fixed["the minibatch size"]
    # The hash is of the prompts' tokens, and long chats were cut in another way. Only the count can still be compared.
    count, _, rest = str(fixed.get("train_dataset")).partition(" ")
    if rest.startswith("prompts with hash"):
        del fixed["train_dataset"]
        fixed["the number of prompts"] = int(count)
    return fixed


def migrated_state(state: dict[str, Any], version: int, step: int, steps_per_rollout: int) -> dict[str, Any]:
    """The content of `ppo_state.json`, saved after `step` steps."""
    if version == 1:
        state["running_std"] = state.pop("spread")
        state["metrics"] = state.pop("figures")
        # Format 1 holds what is fixed on resuming here, and not in the checkpoint's marker.
        state["fixed"] = _fixed_before_format_3(state["fixed"] | _FIXED_IN_FORMAT_1)
    if version < 3:  # nothing was refilled, so each rollout so far was one draw
        state["draws"] = math.ceil(step / steps_per_rollout)
    return state


def migrated_rollout(tensors: dict[str, Tensor], version: int) -> dict[str, Tensor]:
    """The tensors of a `rollout_RANK.safetensors`."""
    if version == 1:  # it trained every sampled token. No update reads `group` or `finished`.
        mask = tensors["attention_mask"][:, -tensors["logprobs"].shape[1] :].bool()
        tensors |= {"loss_mask": mask, "group": torch.arange(len(mask), device=mask.device), "finished": ~mask[:, -1]}
    return tensors


def migrated_sample_settings(settings: dict[str, Any]) -> dict[str, Any]:
    """The content of `sample_settings.json`, without its `format_version`."""
    settings = dict(settings)
    if settings.pop("format_version") == 1:
        # The hash is of the prompts' tokens, and long chats were cut in another way. Only the count can be compared.
        settings["the number of rows"] = int(settings.pop("the dataset").partition(" ")[0])
    return settings
