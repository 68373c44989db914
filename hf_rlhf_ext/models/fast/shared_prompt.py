"""The forward pass of preference pairs: the prompt runs once for both answers, and the LM head on answers only.

A pair becomes one row, `prompt chosen rejected`. The rejected answer takes up the positions after the prompt again,
and a mask hides the chosen answer from it, so every token sees what it would see in a row of its own.
"""

import inspect
import sys
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ..layers import replaced_forward

# A model applies these by a token's place in the row, or leaves them to the mask that ours replaces.
_LENGTH_LIMITS = ("sliding_window", "attention_chunk_size", "window_size", "max_position_embeddings")
_PER_TOKEN_OUTPUTS = ("log_probs", "entropy", "log_sum_sq_probs", "mean_logits", "is_top1")


@dataclass(frozen=True)
class Layout:
    """How a batch of B pairs, (2B, T) with the chosen side first, is run."""

    inputs: dict[str, Tensor]
    """What the model gets in place of the batch."""
    sources: Tensor
    """(N,) For each answer token, the place in the flattened rows of `inputs` whose hidden state predicts it."""
    targets: Tensor
    """(N,) The answer tokens."""
    scored: Tensor
    """(2B, T - 1) Where in the batch they are, shifted as labels are."""


class Pairs:
    """A right-padded batch of pairs, measured. Its tensors are (2B, T), with the chosen side first."""

    def __init__(self, input_ids: Tensor, attention_mask: Tensor, completion_mask: Tensor, multiple: int = 1) -> None:
        self.input_ids, self.attention_mask = input_ids, attention_mask
        self.scored = completion_mask[:, 1:].bool()
        chosen, rejected = input_ids.chunk(2)
        self.chosen_length, rejected_length = attention_mask.sum(1, keepdim=True).chunk(2)
        # Whatever both sides start with is shared: sides with unlike prompts may still agree on a system message.
        alike = (chosen == rejected) & attention_mask.bool().unflatten(0, (2, -1)).all(0)
        self.shared_length = alike.cumprod(1).sum(1, keepdim=True)
        self.joined_length = self.chosen_length + rejected_length - self.shared_length
        self.joined_width = -(-int(self.joined_length.max()) // multiple) * multiple

    def sharing_saves_work(self, hidden_size: int) -> bool:
        """Half as many rows, but longer ones, and attention under a mask cannot skip its upper triangle."""
        # A layer spends about 24 h^2 operations on a token, and 4 h on each token that it looks at.
        width = self.input_ids.shape[1]
        apart = 2 * width * (6 * hidden_size + width / 2)
        joined = self.joined_width * (6 * hidden_size + self.joined_width)
        return joined < 0.95 * apart

    def apart(self) -> Layout:
        """A row for each side, as the batch came."""
        row, column = self.scored.nonzero(as_tuple=True)
        inputs = {"input_ids": self.input_ids, "attention_mask": self.attention_mask}
        return Layout(inputs, row * self.input_ids.shape[1] + column, self.input_ids[row, column + 1], self.scored)

    def joined(self, dtype: torch.dtype) -> Layout:
        """A row for each pair. `dtype` is the model's, for the mask."""
        chosen, rejected = self.input_ids.chunk(2)
        pairs, width = chosen.shape
        place = torch.arange(self.joined_width, device=chosen.device)
        skipped = self.chosen_length - self.shared_length
        in_rejected = place >= self.chosen_length
        positions = torch.where(in_rejected, place - skipped, place).where(place < self.joined_length, 0)
        input_ids = torch.cat([chosen, rejected], 1).gather(1, positions + width * in_rejected)

        only_chosen = (place >= self.shared_length) & ~in_rejected
        hidden = (place > place[:, None]) | (in_rejected[:, :, None] & only_chosen[:, None, :])
        # Eager attention adds the mask to its scores, so a boolean one would hide nothing.
        mask = torch.zeros_like(hidden, dtype=dtype).masked_fill_(hidden, torch.finfo(dtype).min)

        row, column = self.scored.nonzero(as_tuple=True)
        pair = row % pairs
        moved = (row >= pairs) & (column >= self.shared_length[pair, 0])
        sources = pair * self.joined_width + column + moved * skipped[pair, 0]
        inputs = {"input_ids": input_ids, "position_ids": positions, "attention_mask": mask[:, None]}
        return Layout(inputs, sources, self.input_ids[row, column + 1], self.scored)


def widest_joined_row(model: Any) -> int:
    """The most tokens that this causal LM can take in a joined row and stay exact; 0 if it can take none."""
    config = model.config.get_text_config()
    layer_types = set(getattr(config, "layer_types", None) or [])
    if (
        config._attn_implementation not in ("eager", "sdpa")
        or "position_ids" not in inspect.signature(type(model).forward).parameters
        or getattr(config, "alibi", False)
        or not layer_types <= {"full_attention", "sliding_attention", "chunked_attention"}
    ):
        return 0
    return min(getattr(config, name, None) or sys.maxsize for name in _LENGTH_LIMITS)


def right_padded(attention_mask: Tensor, *others: Tensor) -> tuple[Tensor, ...]:
    """The mask and `others`, all (rows, T), with each row's padding moved to its end."""
    order = (attention_mask == 0).to(torch.uint8).argsort(dim=1, stable=True)
    return tuple(tensor.gather(1, order) for tensor in (attention_mask, *others))


def laid_out(model: Any, layout: Layout) -> AbstractContextManager[None]:
    """Inside, a call to TRL's fused LM head on this causal LM runs `layout`, and answers in the batch's own shape."""
    plain_forward = model.forward

    def keep_sources(module: nn.Module, args: Any, output: Any) -> None:
        states = output.last_hidden_state.flatten(0, 1)
        output.last_hidden_state = states.index_select(0, layout.sources.to(states.device))[None]

    def forward(*args: Any, **kwargs: Any) -> Any:
        if not kwargs.get("fused_lm_head"):
            return plain_forward(*args, **kwargs)
        with model.base_model.register_forward_hook(keep_sources):
            output = plain_forward(**kwargs | layout.inputs | {"shift_labels": layout.targets[None]})
        for name in _PER_TOKEN_OUTPUTS:
            if (values := getattr(output, name)) is not None:
                scored = layout.scored.to(values.device)
                output[name] = values.new_zeros(scored.shape).masked_scatter(scored, values)
        return output

    return replaced_forward(model, forward)
