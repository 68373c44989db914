"""How many rows are decoded together."""

from ..models.layers import autocast_dtype
from ..models.policy import Policy
from ..rollout import Prompts
from ..runtime.footprint import Shape, activation_size, bytes_per_sampled_row
from ..runtime.memory import free_memory

ROWS_ON_A_CPU = 64
"""A CPU's products reach their full rate well below this."""

USABLE_MEMORY = 0.8
"""The fraction of the free memory that a batch may take. The rest allows for fragmentation."""


class Capacity:
    """A pass over many rows takes a GPU little longer than one over few, so the default is as many as fit."""

    def __init__(self) -> None:
        self.most_rows: int | None = None
        """Set once a batch has run out of memory."""

    def rows(self, policy: Policy, prompts: Prompts) -> int:
        count = min(len(prompts.ids), self.most_rows or len(prompts.ids))
        if policy.device.type == "cpu":
            return min(count, ROWS_ON_A_CPU)
        if (free := free_memory(policy.device)) is None:
            return count

        size = activation_size(policy.model, autocast_dtype(policy.device))
        group_size = 1.0
        if policy.fast_paths.packed_prompts and not policy.fast_paths.cuda_graphs:
            group_size = len(prompts.ids) / len(set(map(tuple, prompts.ids)))
        prompt = max(map(len, prompts.ids))
        row = bytes_per_sampled_row(Shape.from_model(policy.model), size, prompt, prompts.uniforms.shape[1], group_size)
        return max(min(count, int(USABLE_MEMORY * free / row)), 1)
