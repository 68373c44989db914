"""Sampling completions, and recording on the way all that PPO needs of them."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..models.policy import Policy
from ..models.swapping import weights_cast_once
from .decoding import Decoder, Step
from .graphs import GraphDecoder
from .records import Completions
from .stopping import Stopping

_STEPS_BETWEEN_LOOKS = 16
"""On an accelerator, looking for finished rows means waiting for it."""
_FEWEST_STEPS_FOR_A_GRAPH = 8
_MOST_TRUNK_BYTES = 2**32


@dataclass
class Sampler:
    """Follows its own settings alone, whatever the model's generation config says."""

    policy: Policy
    stopping: Stopping
    top_k: int = 0
    top_p: float = 1.0
    batch_size: int = 64
    _graphs: list[Any] = field(default_factory=list)

    @torch.no_grad()
    def sample(self, prompts: Sequence[np.ndarray], uniforms: Tensor) -> Completions:
        """A completion for each prompt. `uniforms` (prompts, most new tokens) are the random numbers to use."""
        device, (count, length) = self.policy.device, uniforms.shape
        width = max(map(len, prompts))
        input_ids = torch.zeros(count, width + length, dtype=torch.long)
        for row, prompt in enumerate(prompts):
            input_ids[row, width - len(prompt) : width] = torch.as_tensor(prompt)
        columns, starts = torch.arange(width + length), torch.tensor([width - len(prompt) for prompt in prompts])
        attention_mask = ((columns >= starts[:, None]) & (columns < width)).long()
        recorded = (torch.zeros(count, length, device=device) for _ in range(3))
        out = Completions(input_ids.to(device), attention_mask.to(device), None, *recorded)

        # Prompts of like length go together, so that little of each batch is padding.
        with weights_cast_once(self.policy.model, device.type):
            for rows in starts.argsort(stable=True).tensor_split(-(-count // self.batch_size)):
                self._complete(out, rows.to(device), int(starts[rows].min()), uniforms[rows].to(device))

        for tensor in (out.logprobs, out.values, out.entropy):
            tensor.masked_fill_(~out.mask, 0)
        if not out.logprobs.isfinite().all():
            raise FloatingPointError("The model gives NaN or infinite logits. If it has trained, lower learning_rate.")
        return out

    def _complete(self, out: Completions, rows: Tensor, start: int, uniforms: Tensor) -> None:
        length = uniforms.shape[1]
        width = out.input_ids.shape[1] - length
        prompt = out.input_ids[rows, start:width], out.attention_mask[rows, start:width]
        if self.policy.use_graphs and rows.is_cuda and length >= _FEWEST_STEPS_FOR_A_GRAPH:
            decoder: Decoder = GraphDecoder(self.policy, self.top_k, self.top_p, *prompt, length, self._graphs)
        else:
            decoder = Decoder(self.policy, self.top_k, self.top_p, *prompt)
        interval = 1 if rows.is_cpu else _STEPS_BETWEEN_LOOKS
        all_rows, ends, seen = rows, dict.fromkeys(rows.tolist()), 0

        for written in range(1, length + 1):
            self._record(out, rows, written - 1, decoder.step(uniforms[:, written - 1]))
            if written % interval and written < length:
                continue
            so_far = out.input_ids[rows, width : width + written].tolist()
            for row, ids in zip(rows.tolist(), so_far, strict=True):
                ends[row] = ends[row] or self.stopping.length(ids, written - seen)
            going, seen = [place for place, row in enumerate(rows.tolist()) if ends[row] is None], written
            if not going or written == length:
                break
            if len(going) < len(rows):
                staying = decoder.keep(rows.new_tensor(going))
                rows, uniforms = rows[staying], uniforms[staying]

        lengths = rows.new_tensor([end or length for end in ends.values()])
        out.attention_mask[all_rows, width:] = (torch.arange(length, device=rows.device) < lengths[:, None]).long()

    def _record(self, out: Completions, rows: Tensor, index: int, step: Step) -> None:
        column = out.input_ids.shape[1] - out.logprobs.shape[1] + index
        out.input_ids[rows, column] = step.tokens
        out.logprobs[rows, index] = step.logprobs
        out.values[rows, index] = step.values
        out.entropy[rows, index] = step.entropy
        if step.trunk is None or out.input_ids.numel() * step.trunk[0, 0].nbytes > _MOST_TRUNK_BYTES:
            return
        if out.trunk is None:
            out.trunk = step.trunk.new_zeros(len(out), out.input_ids.shape[1] - 1, step.trunk.shape[-1])
        out.trunk[rows, column - step.trunk.shape[1] : column] = step.trunk
