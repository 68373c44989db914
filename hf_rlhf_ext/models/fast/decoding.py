"""Decoding that reads a group's prompt once, caches in place, keeps the frozen blocks' output, and checks itself."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from transformers import DynamicCache

from ...episodes import Episodes
from ..decoding import Decoder, Step
from ..layers import is_exact
from ..policy import Prediction
from .cache import SharedCache, append_in_place
from .chunked_head import working_weight
from .policy import FastPolicy

_MOST_TRUNK_BYTES = 2**32


@dataclass
class FastDecoder(Decoder):
    policy: FastPolicy

    @property
    def must_not_wait(self) -> bool:
        return self.policy.device.type != "cpu"

    @contextmanager
    def sampling(self) -> Iterator[None]:
        with super().sampling(), self.policy.sampling():
            yield

    def start(self, input_ids: Tensor, attention_mask: Tensor, groups: Tensor | None = None) -> None:
        super().start(input_ids, attention_mask)
        self.groups = groups
        self.head_weight = working_weight(self.policy.head.weight) if self.policy.chunked_head else None
        self.unread, self.is_padded = input_ids.shape[1], not attention_mask.all()
        self.trunk: Tensor | None = None
        """(batch, positions that the last step read, hidden)"""

    def record(self, step: Step, episodes: Episodes, rows: Tensor, index: int) -> None:
        super().record(step, episodes, rows, index)
        if self.trunk is None or episodes.input_ids.numel() * self.trunk[0, 0].nbytes > _MOST_TRUNK_BYTES:
            return
        if episodes.trunk is None:
            episodes.trunk = self.trunk.new_zeros(len(episodes), episodes.input_ids.shape[1] - 1, self.trunk.shape[-1])
        column = episodes.input_ids.shape[1] - episodes.loss_mask.shape[1] + index
        episodes.trunk[rows, column - self.trunk.shape[1] : column] = self.trunk

    def finish(self) -> None:
        super().finish()
        self.head_weight = self.trunk = None

    def stands_by(self, episodes: Episodes) -> bool:
        policy = self.policy
        policy.sampling_is_checked = policy.sampling_is_checked or policy.check(episodes, just_sampled=True)
        return policy.sampling_is_checked

    def _predict(self) -> Prediction:
        policy, ids, is_first = self.policy, self.input_ids, self.cache is None
        may_share = is_first and policy.use_cache and policy.shares_cache
        if packing := may_share and policy.packing(ids, self.attention_mask, policy.horizon):
            on_cpu = ids.is_cpu and is_exact(policy.model)
            self.cache = SharedCache(packing, self.groups.tolist() if on_cpu and self.groups is not None else None)
            with policy.recording_trunk() as recorded:
                prediction = policy.predict(packing.places[:, -1], self.written, **self.cache.prompt_inputs())
            self.trunk, self.unread = recorded[0][0, packing.places] if recorded else None, 1
            return prediction
        prediction = self._recorded(self._inputs())
        if not isinstance(self.cache, SharedCache):
            self.cache = prediction.cache
            if is_first:
                append_in_place(self.cache)
        return prediction

    def _recorded(self, inputs: dict[str, Any]) -> Prediction:
        with self.policy.recording_trunk() as recorded:
            prediction = self.policy.predict(None, self.written, **inputs)
        self.trunk, self.unread = recorded[0][:, -self.unread :] if recorded else None, 1
        return prediction

    def _inputs(self) -> dict[str, Any]:
        inputs = super()._inputs()
        if isinstance(self.cache, SharedCache):
            del inputs["cache"]
            inputs |= {"use_cache": False, "attention_mask": self.cache.next_mask(inputs["input_ids"])}
        elif self.must_not_wait and self.policy.has_fixed_shapes and isinstance(self.cache, DynamicCache):
            # The model would look whether its mask is all ones, and the host would wait for the answer.
            inputs["attention_mask"] = self.attention_mask.bool()[:, None, None] if self.is_padded else None
        return inputs

    def _distribution(self, prediction: Prediction) -> Tensor:
        return self.policy.distribution(prediction, self.head_weight)
