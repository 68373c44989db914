"""Decoding on a GPU, where a step's time goes into launching kernels: record them once, and replay them."""

from dataclasses import dataclass, field
from functools import cache
from typing import Any

import torch
from torch import Tensor
from transformers import StaticCache

from .decoder import Decoder, Step

_FEWEST_STEPS = 8


@dataclass
class GraphDecoder(Decoder):
    """Reads the prompt and one token as usual, then replays a CUDA graph. Finished rows stay, as shapes are fixed.

    The graph lives for one batch only, so it never holds the address of a weight that has since moved. `latest`
    keeps the last graph, never replayed again, so that the next takes over its memory: the pool of a dead graph
    would stay reserved. Where graphs are switched off or would not pay, it decodes as usual.
    """

    latest: list[Any] = field(default_factory=list)

    def start(self, input_ids: Tensor, attention_mask: Tensor) -> None:
        super().start(input_ids, attention_mask)
        self.is_static = False
        if self.policy.use_graphs and input_ids.is_cuda and self.policy.max_new_tokens >= _FEWEST_STEPS:
            self._make_static()

    def _make_static(self) -> None:
        length, self.is_static = self.policy.max_new_tokens, True
        self.cache = StaticCache(config=self.policy.model.config, max_cache_len=self.input_ids.shape[1] + length)
        # Later positions are already 1: the causal mask hides them until they are written.
        self.whole_mask = torch.nn.functional.pad(self.attention_mask, (0, length), value=1)
        self.tokens = torch.zeros_like(self.input_ids[:, -1:])
        self.positions = self.attention_mask.sum(1, keepdim=True)
        self.uniforms = torch.zeros(len(self.input_ids), device=self.input_ids.device)
        self.steps = 0
        self.graph: Any = None
        self.replayed: Step

    def step(self, uniforms: Tensor) -> Step:
        if not self.is_static:
            return super().step(uniforms)
        self.uniforms.copy_(uniforms)
        self.steps += 1
        if self.steps == 1:
            return self._advance(self.policy.inputs(self.input_ids, self.attention_mask))
        if self.steps == 2:  # for real, so that the libraries choose their kernels before any is recorded
            return self._next_token()
        if self.graph is None:
            self._capture()
        self.graph.replay()
        return self.replayed

    def keep(self, rows: Tensor) -> None:
        if not self.is_static:
            super().keep(rows)

    def _capture(self) -> None:
        # Not `torch.cuda.graph`, which would collect garbage and empty the allocator's cache for each batch.
        self.graph, stream = torch.cuda.CUDAGraph(), _side_stream(self.tokens.device)
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            self.graph.capture_begin(self.latest[0].pool() if self.latest else None, capture_error_mode="thread_local")
            try:
                self.replayed = self._next_token()
            finally:
                self.graph.capture_end()
        torch.cuda.current_stream().wait_stream(stream)
        self.latest[:] = [self.graph]

    def _next_token(self) -> Step:
        step = self._advance({"input_ids": self.tokens, "position_ids": self.positions})
        self.positions += 1
        return step

    def _advance(self, inputs: dict[str, Any]) -> Step:
        fixed = {"attention_mask": self.whole_mask, "use_cache": True, "cache": self.cache}
        step = self._choose(self._predict(inputs | fixed), self.uniforms)
        self.tokens.copy_(step.tokens[:, None])
        return step


@cache
def _side_stream(device: torch.device) -> Any:
    """One for good: each new stream would get its own cuBLAS workspace."""
    return torch.cuda.Stream(device)
