"""All that is needed only to open what earlier releases saved. Each function gives today's form."""

from typing import Any

import torch
from torch import Tensor

EARLIER_NUM_ROLLOUTS = 32
"""The default before format 3, whatever the minibatch."""
_FIXED_IN_FORMAT_1 = {"num_generations": 1, "advantage_estimator": "gae", "value_model": None, "ref_model": None}
_RECIPE_DEFAULTS: dict[tuple[str, int], dict[str, Any]] = {
    ("ppo_imdb", 1): {"warm_up": False, "stop_credit_at_spans": True},
    ("ppo_imdb", 2): {"stop_credit_at_spans": True, "sense_weight": 0.0},
    **{("sft", version): {"eval_size": 200, "test_size": 200} for version in (1, 2)},
}


def migrated_marker(marker: dict[str, Any]) -> dict[str, Any]:
    return {"began_in_format": 1, "fixed": {}, "origin": [], "learning_rate": None} | marker


def migrated_state(state: dict[str, Any], version: int, rollouts: int) -> dict[str, Any]:
    """Of `ppo_state.json`. Format 1 holds what is `fixed` on resuming here, and not in the checkpoint's marker."""
    if version == 1:
        state["running_std"], state["metrics"] = state.pop("spread"), state.pop("figures")
        state["fixed"] |= _FIXED_IN_FORMAT_1
    return state if version >= 3 else state | {"draws": rollouts}  # each of the `rollouts` so far was one draw


def migrated_rollout(tensors: dict[str, Tensor], version: int) -> dict[str, Tensor]:
    if version == 1:  # it trained every sampled token. Updates read neither `group` nor `finished`.
        tensors["loss_mask"] = mask = tensors["attention_mask"][:, -tensors["logprobs"].shape[1] :].bool()
        tensors |= {"group": torch.arange(len(mask), device=mask.device), "finished": ~mask[:, -1]}
    return tensors


def clips_head_with_policy(marker: dict[str, Any]) -> bool:
    """A run goes on as it began, and one of format 1 clipped the two gradients together."""
    return marker["began_in_format"] == 1


def began_before_format_3(marker: dict[str, Any]) -> bool:
    """No function had a reach of its own then, and under gae any function's span stopped the credit of all.

    A long chat lost its first tokens, experts had no balancing loss, and a rollout could be less than a minibatch.
    Groups were split between processes and minibatches, and DeepSpeed trained the value head.
    """
    return marker["began_in_format"] < 3


def earlier_defaults(recipe: str, marker: dict[str, Any]) -> dict[str, Any]:
    """Those of a recipe's defaults under which the run began, and that have changed since."""
    return _RECIPE_DEFAULTS.get((recipe, marker["began_in_format"]), {})
