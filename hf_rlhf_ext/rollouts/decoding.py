"""Extending a batch by one token at a time."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..algorithms.sampling import draw_tokens
from ..models.logprobs import working_weight
from ..models.policy import Policy, Prediction
from .cache import append_in_place


class Step(NamedTuple):
    """One new token for each row. All are (batch) but `trunk`, which is (batch, positions just read, hidden)."""

    tokens: Tensor
    logprobs: Tensor
    values: Tensor
    entropy: Tensor
    trunk: Tensor | None


class Decoder:
    """Decodes with the model's own growing cache, or with none. Finished rows can leave."""

    def __init__(self, policy: Policy, top_k: int, top_p: float, input_ids: Tensor, attention_mask: Tensor) -> None:
        self.policy, self.top_k, self.top_p = policy, top_k, top_p
        self.input_ids, self.attention_mask = input_ids, attention_mask
        self.head_weight = working_weight(policy.head) if policy.chunked_head else None
        self.cache: Any = None
        self.unread = input_ids.shape[1]
        self.written = input_ids.new_zeros(())

    def step(self, uniforms: Tensor) -> Step:
        ids = self.input_ids if self.cache is None else self.input_ids[:, -1:]
        inputs = self.policy.inputs(ids, self.attention_mask)
        if self.policy.use_cache:
            inputs |= {"use_cache": True, "cache": self.cache}
        step, prediction = self._draw(inputs, uniforms, self.unread)
        if self.cache is None and ids.is_cpu:  # on a GPU, a step's time goes into launching kernels, not into copies
            append_in_place(prediction.cache)
        self.cache, self.unread = prediction.cache, 1
        self.input_ids = torch.cat([self.input_ids, step.tokens[:, None]], 1)
        self.attention_mask = torch.nn.functional.pad(self.attention_mask, (0, 1), value=1)
        return step

    def keep(self, rows: Tensor) -> Tensor:
        """Go on with at least `rows`. Returns the rows that stay."""
        self.input_ids, self.attention_mask = self.input_ids[rows], self.attention_mask[rows]
        if self.cache is not None:
            self.cache.reorder_cache(rows)
        return rows

    def _draw(self, inputs: dict[str, Any], uniforms: Tensor, unread: int) -> tuple[Step, Prediction]:
        with self.policy.recording_trunk() as recorded:
            prediction = self.policy.predict(self.written, **inputs)
        self.written += 1
        logprobs = self.policy.distribution(prediction, self.head_weight)
        tokens, entropy = draw_tokens(logprobs, uniforms, self.top_k, self.top_p)
        chosen = logprobs.gather(1, tokens[:, None])[:, 0]
        hidden = recorded[0][:, -unread:] if recorded else None
        return Step(tokens, chosen, prediction.values, entropy, hidden), prediction
