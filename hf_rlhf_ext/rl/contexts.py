"""Finding, for each token, the tokens that stand in the same place in the other completions of its group.

A token's *context* is the three tokens before it. Two tokens are in the same place if they have the same context, and
that context has come up equally often before in both completions. So the tokens after the second `"price": "` of each
JSON answer are in the same place, whatever the order of the keys. A token's place does not depend on the token itself,
so a baseline from the other completions' tokens in that place leaves the policy gradient unbiased.
"""

from collections import Counter, defaultdict
from statistics import fmean
from typing import NamedTuple

import torch
from accelerate.utils import gather_object
from torch import Tensor

from ..runtime.processes import all_reduce_sum
from ..statistics import group_means

CONTEXT_TOKENS = 3


class _Place(NamedTuple):
    group: int
    context: tuple[int, ...]
    occurrence: int


def means_by_place(values: Tensor, tokens: Tensor, mask: Tensor, group: Tensor) -> tuple[Tensor, Tensor]:
    """For each token, the mean of `values` over its group's tokens in the same place, on all processes.

    Args:
        values, tokens, mask: (batch, T). A token outside `mask` has no place, and is still context for later ones.
        group: (batch), an id that the completions of one prompt share.

    Returns:
        The means, and how many tokens each is over, its own included. Both are (batch, T), and 0 outside `mask`.
    """
    groups = group.tolist()
    places = list(map(_places, tokens.tolist(), mask.tolist(), groups))
    rows = [
        {place: row_values[position] for position, place in row_places.items()}
        for row_places, row_values in zip(places, values.tolist(), strict=True)
    ]

    # Only the rows of a group that is split between processes need to travel.
    _, sizes = group_means(group[:, None].float(), group, torch.ones_like(group, dtype=torch.bool), all_reduce_sum)
    local_sizes = Counter(groups)
    is_split = [size > local_sizes[own_group] for size, own_group in zip(sizes[:, 0].tolist(), groups, strict=True)]
    staying = [row for row, travels in zip(rows, is_split, strict=True) if not travels]
    travelled = gather_object([row for row, travels in zip(rows, is_split, strict=True) if travels])
    by_place = defaultdict(list)
    for row in staying + travelled:
        for place, value in row.items():
            by_place[place].append(value)

    summaries = {place: (fmean(found), len(found)) for place, found in by_place.items()}
    positions = range(values.shape[1])
    table = [[summaries[row[position]] if position in row else (0, 0) for position in positions] for row in places]
    means, counts = values.new_tensor(table).view(*values.shape, 2).unbind(2)
    return means, counts


def _places(tokens: list[int], mask: list[bool], group: int) -> dict[int, _Place]:
    """The place of each of one completion's tokens in `mask`, by its position."""
    occurrences: Counter[tuple[int, ...]] = Counter()
    places = {}
    for position, is_counted in enumerate(mask):
        if is_counted:
            context = tuple(tokens[max(position - CONTEXT_TOKENS, 0) : position])
            occurrences[context] += 1
            places[position] = _Place(group, context, occurrences[context])
    return places
