"""Episodes that a user's own function samples, in the form of TRL's `rollout_func`."""

import copy
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch

from ..episodes import Episodes, Prompts
from ..rewards.protocol import RewardError
from ..runtime.signals import interruptible

_NEEDED = ("prompt_ids", "completion_ids", "logprobs")


@dataclass
class FunctionSampler:
    """`function` takes the prompts. The policy works out its own log-probs, so the function's are not read."""

    function: Callable[[list[Any]], Mapping[str, Any]]
    eos_ids: Collection[int]
    device: torch.device

    def sync_weights(self) -> None:
        """The function has the trainer, and so the policy's own weights."""

    def sample(self, prompts: Prompts) -> Episodes:
        try:
            with interruptible():
                output = dict(self.function([copy.deepcopy(row["prompt"]) for row in prompts.rows]))
        except (Exception, SystemExit) as error:
            raise RewardError(f"rollout_func raised {type(error).__name__} ({error}).") from error
        if missing := [key for key in _NEEDED if key not in output]:
            raise RewardError(f"rollout_func must return a dict with {', '.join(_NEEDED)}; it lacks {missing[0]}.")
        del output["logprobs"]
        count, limit = prompts.uniforms.shape
        columns = {
            key: _listed(x) if isinstance(x, list | tuple | torch.Tensor) else [x] * count for key, x in output.items()
        }
        for key, values in columns.items():
            if len(values) != count:
                raise RewardError(f"rollout_func returned {len(values)} {key} for {count} prompts; expected one each.")
        completions, masks = columns.pop("completion_ids"), columns.pop("env_mask", [None] * count)
        masks = [[1] * len(ids) if mask is None else mask for ids, mask in zip(completions, masks, strict=True)]
        for place, prompt, ids, mask in zip(prompts.places, columns["prompt_ids"], completions, masks, strict=True):
            if not (prompt and any(mask) and len(mask) == len(ids) <= limit):
                raise RewardError(
                    f"rollout_func, row {place} of the dataset: {len(prompt)} prompt_ids, {len(ids)} completion_ids "
                    f"and an env_mask of {len(mask)}, with {sum(mask)} sampled. Expected a prompt, a sampled token, "
                    f"one entry of the mask for each id, and at most max_completion_length={limit} of them."
                )
        finished = [ids[-1] in self.eos_ids for ids in completions]
        episodes = Episodes.from_ids(
            replace(prompts, ids=columns["prompt_ids"]), completions, finished, self.device, masks
        )
        episodes.columns = columns
        return episodes


def _listed(values: Any) -> list[Any]:
    return [value.tolist() if isinstance(value, torch.Tensor) else value for value in values]
