"""Decoding on a GPU, where a step's time goes into launching kernels: record them once, and replay them."""

from dataclasses import dataclass, field
from functools import cache

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers import StaticCache

from ..models.policy import Policy
from .batch import DecodeBatch, Step
from .decoder import Decoder
from .packed_cache import ReadPrompts
from .tokens import TokenFilters

_FEWEST_STEPS = 8
"""Recording a graph costs about as much as this many steps."""


@dataclass
class GraphMemory:
    """Keeps the last graph, never replayed again, so that the next takes over its memory pool.

    The pool of a graph that was deleted would stay reserved.
    """

    last_graph: torch.cuda.CUDAGraph | None = None


@dataclass(frozen=True)
class GraphDecoder(Decoder):
    """A `Decoder` that replays CUDA graphs. Where they are switched off or would not pay, it decodes as usual."""

    memory: GraphMemory = field(default_factory=GraphMemory, repr=False)

    def new_batch(
        self, filters: TokenFilters, input_ids: Tensor, mask: Tensor, *, read: ReadPrompts | None, will_join: bool
    ) -> DecodeBatch:
        is_on_cuda = input_ids.device.type == "cuda"
        if is_on_cuda and self.policy.fast_paths.cuda_graphs and self.policy.max_new_tokens >= _FEWEST_STEPS:
            return GraphBatch(self.policy, filters, input_ids, mask, self.memory)
        return super().new_batch(filters, input_ids, mask, read=read, will_join=will_join)


class GraphBatch(DecodeBatch):
    """Reads the prompt and one token as usual, then replays a graph. Its shapes are fixed, so finished rows stay.

    The graph lives for this batch only, so it never holds the address of a weight that has since moved.
    """

    def __init__(
        self, policy: Policy, filters: TokenFilters, input_ids: Tensor, attention_mask: Tensor, memory: GraphMemory
    ) -> None:
        super().__init__(policy, filters, input_ids, attention_mask)
        self.cache = StaticCache(config=policy.model.config, max_cache_len=input_ids.shape[1] + policy.max_new_tokens)
        self._memory = memory
        self._steps = 0
        self._graph: torch.cuda.CUDAGraph | None = None
        self._replayed: Step

        # A graph reads and writes the same memory each time, so these are changed in place.
        self.uniforms = torch.zeros(len(input_ids), device=input_ids.device)
        self._tokens = torch.zeros_like(input_ids[:, -1:])
        self._positions = attention_mask.sum(1, keepdim=True)
        # Later positions are already 1: the causal mask hides them until they are written.
        self._whole_mask = pad(attention_mask, (0, policy.max_new_tokens), value=1)

    def step(self, uniforms: Tensor) -> Step:
        self.uniforms.copy_(uniforms)
        self._steps += 1
        if self._steps == 1:
            return self._advance(self.policy.inputs(self.input_ids, self.attention_mask))
        if self._steps == 2:  # run for real, so that the libraries choose their kernels before any is recorded
            return self.next_token()
        if self._graph is None:
            self._graph = self._capture()
        self._graph.replay()
        return self._replayed

    def keep(self, rows: list[int]) -> bool:
        return False

    def next_token(self) -> Step:
        """The step that the graph records."""
        step = self._advance({"input_ids": self._tokens, "position_ids": self._positions})
        self._positions += 1
        return step

    def _advance(self, inputs: dict[str, Tensor]) -> Step:
        fixed = {"attention_mask": self._whole_mask, "use_cache": True, "cache": self.cache}
        prediction, frozen = self._predict(inputs | fixed)
        step = self._choose(prediction, frozen, self.uniforms)
        self._tokens.copy_(step.tokens[:, None])
        return step

    def _capture(self) -> torch.cuda.CUDAGraph:
        # Not `torch.cuda.graph`, which would collect garbage and empty the allocator's cache for each batch.
        graph = torch.cuda.CUDAGraph()
        earlier = self._memory.last_graph
        stream = _side_stream(self._tokens.device)
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            graph.capture_begin(None if earlier is None else earlier.pool(), capture_error_mode="thread_local")
            try:
                self._replayed = self.next_token()
            finally:
                graph.capture_end()
        torch.cuda.current_stream().wait_stream(stream)
        self._memory.last_graph = graph
        return graph


@cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """One stream for the whole process: each new stream would get its own cuBLAS workspace."""
    return torch.cuda.Stream(device)
