"""Extending a batch by one token at a time."""

from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..algorithms.sampling import draw_tokens
from ..episodes import Episodes
from .policy import Policy, Prediction
from .swapping import weights_cast_once


class Step(NamedTuple):
    """One new token for each row. All are (batch)."""

    tokens: Tensor
    logprobs: Tensor
    values: Tensor
    entropy: Tensor


@dataclass
class Decoder:
    """Decodes a batch at a time, with the model's own growing cache or with none. Finished rows can leave."""

    policy: Policy
    top_k: int = 0
    top_p: float = 1.0

    def sampling(self) -> AbstractContextManager[None]:
        """Around all the batches that are decoded with the weights as they are now."""
        return weights_cast_once(self.policy.model, self.policy.device.type)

    def start(self, input_ids: Tensor, attention_mask: Tensor, groups: Tensor | None = None) -> None:
        """Begin a batch, from prompts that are padded on the left. Those of a group start alike."""
        self.input_ids, self.attention_mask = input_ids, attention_mask
        self.cache: Any = None
        self.written = input_ids.new_zeros(())

    def step(self, uniforms: Tensor) -> Step:
        step = self._draw(self._predict(), uniforms)
        self.input_ids = torch.cat([self.input_ids, step.tokens[:, None]], 1)
        self.attention_mask = torch.nn.functional.pad(self.attention_mask, (0, 1), value=1)
        return step

    def record(self, step: Step, episodes: Episodes, rows: Tensor, index: int) -> None:
        """Write the last step into those `rows`, as the token at `index` of their completions."""
        episodes.input_ids[rows, index - episodes.loss_mask.shape[1]] = step.tokens
        episodes.logprobs[rows, index] = step.logprobs
        episodes.values[rows, index] = step.values
        episodes.entropy[rows, index] = step.entropy

    def keep(self, rows: Tensor) -> Tensor:
        """Go on with at least `rows`. Returns the rows that stay."""
        self.input_ids, self.attention_mask = self.input_ids[rows], self.attention_mask[rows]
        if self.cache is not None:
            self.cache.reorder_cache(rows)
        return rows

    def finish(self) -> None:
        """Let go of the batch's memory."""
        self.cache = None

    def stands_by(self, episodes: Episodes) -> bool:
        """False if a speed-up decoded `episodes` wrongly. It is then switched off, and they must be sampled again."""
        return True

    def _predict(self) -> Prediction:
        prediction = self.policy.predict(None, self.written, **self._inputs())
        self.cache = prediction.cache
        return prediction

    def _inputs(self) -> dict[str, Any]:
        ids = self.input_ids if self.cache is None else self.input_ids[:, -1:]
        cached = {"use_cache": True, "cache": self.cache} if self.policy.use_cache else {}
        return self.policy.inputs(ids, self.attention_mask) | cached

    def _draw(self, prediction: Prediction, uniforms: Tensor) -> Step:
        self.written += 1
        logprobs = self._distribution(prediction)
        tokens, entropy = draw_tokens(logprobs, uniforms, self.top_k, self.top_p)
        return Step(tokens, logprobs.gather(1, tokens[:, None])[:, 0], prediction.values, entropy)

    def _distribution(self, prediction: Prediction) -> Tensor:
        return self.policy.distribution(prediction)
