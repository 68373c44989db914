"""A causal language model as a policy, whose fast paths are checked against its plain forward pass."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import cached_property

import torch
from torch import Tensor

from ..rollout import Episodes
from .layers import weights_cast_once
from .linear import folded_adapter
from .predictor import Prediction, Predictor, entropy_of
from .verify import SelfChecks

_TOKENS_AT_A_TIME = 256
"""`add_logprobs` needs each token's whole distribution, and holds this many at once."""


class Policy(Predictor):
    """What a sampler, a trainer or a teacher holds. It takes the arguments of `Predictor`."""

    @cached_property
    def checks(self) -> SelfChecks:
        return SelfChecks(self)

    def check(self, episodes: Episodes) -> None:
        """Compare the fast paths with the plain forward pass on `episodes`, and switch off any that differs."""
        self.checks.run(episodes)

    def frozen_logprobs(self, episodes: Episodes) -> Tensor:
        """`logprobs` of another policy's episodes, under a model that never changes, such as a teacher."""
        episodes = replace(episodes, frozen_hidden_states=None)  # they are the other policy's
        self.checks.run_if_due(episodes)
        return self.logprobs(episodes)

    @torch.no_grad()
    def add_logprobs(self, episodes: Episodes) -> Episodes:
        """`episodes` with log-probs, values and entropy, if their sampler recorded none."""
        if episodes.has_logprobs:
            return episodes
        self.checks.run_if_due(episodes)
        parts = []
        for batch in episodes.batches(self.batch_size):
            output = self.forward(batch)
            targets = batch.targets
            for start in range(0, len(targets), _TOKENS_AT_A_TIME):
                tokens = slice(start, start + _TOKENS_AT_A_TIME)
                part = Prediction(output.hidden[tokens], output.logits[tokens], output.values[tokens])
                distribution = self.distribution(part)
                logprobs = distribution.gather(1, targets[tokens, None])[:, 0]
                parts.append(torch.stack([logprobs, part.values, entropy_of(distribution)]))
        logprobs, values, entropy = map(episodes.unflatten, torch.cat(parts, 1))
        return replace(episodes, logprobs=logprobs, values=values, entropy=entropy, has_logprobs=True)

    @contextmanager
    def sampling(self) -> Iterator[None]:
        """Prepare the layers once, for all the tokens that are decoded with the weights as they are now."""
        with weights_cast_once(self.model, self.device):
            self.checks.check_packing_once()
            folding = folded_adapter(self.model) if self.fast_paths.folded_adapter else nullcontext()
            with folding, self.mixers.diverted(), self.faster_layers(frozen=True):
                yield
