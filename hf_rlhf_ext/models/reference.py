"""The policy that the KL penalty holds on to."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch
from accelerate.utils import broadcast
from torch import Tensor

from ..episodes import Episodes
from .policy import Policy
from .swapping import autocast_weights, other_parameters, swapped_weights


class Reference:
    """The policy as it was before training: the same model, with its first weights swapped back in. Or `other`.

    Frozen weights are shared. Under LoRA only the adapter is copied: a new adapter adds nothing, so the reference
    is the base model, while one that was already tuned stays part of it. With `dtype`, which is that of mixed
    precision, the linear layers' copies are kept in it.
    """

    def __init__(
        self, policy: Policy, device: torch.device, other: Policy | None = None, dtype: torch.dtype | None = None
    ) -> None:
        self.policy, self.other = policy, other
        self.weights = {}
        self.halved = set(autocast_weights(policy.model)) if dtype else set()
        for name, parameter in policy.model.named_parameters():
            if parameter.requires_grad:
                # From the first process, as every engine does with the policy: the others' may be unloaded.
                copy = torch.empty_like(parameter, device=device, dtype=dtype if name in self.halved else None)
                copy = broadcast(copy if parameter.is_meta else copy.copy_(parameter.detach()))
                self.weights[name] = copy if other is None else copy.cpu()

    def kl(self, episodes: Episodes) -> Tensor:
        """(batch, T): each sampled token's log-prob, less the reference's."""
        if self.other is not None:
            return episodes.logprobs - self.other.logprobs(replace(episodes, trunk=None))
        with self.first_weights():
            return episodes.logprobs - self.policy.logprobs(episodes)

    @contextmanager
    def first_weights(self) -> Iterator[None]:
        model, device = self.policy.model, self.policy.device
        parameters = {name: model.get_parameter(name) for name in self.weights}
        as_kept = (
            self.halved & parameters.keys() & autocast_weights(model).keys()
            if torch.is_autocast_enabled(device.type)
            else set()
        )
        weights = {name: self.weights[name].to(device if name in as_kept else p) for name, p in parameters.items()}
        if self.other is None:  # they are needed for every rollout, so they stay where the engine has put the model
            self.weights = weights
        pairs = [(parameter, weights[name]) for name, parameter in parameters.items() if name not in as_kept]
        with swapped_weights(pairs), other_parameters(model, {name: weights[name] for name in as_kept}):
            yield

    @torch.no_grad()
    def signature(self) -> list[float]:
        """The first weights' log-probs for a fixed sequence, by which a resumed run knows that they are the same."""
        vocabulary = self.policy.model.config.get_text_config().vocab_size
        ids = torch.arange(1, 18, device=self.policy.device)[None] % vocabulary
        context = ids[:, :-1].contiguous()
        with self.first_weights():
            logits = self.policy.model(**self.policy.inputs(context, torch.ones_like(context)), use_cache=False).logits
        return logits[0].float().log_softmax(-1).gather(1, ids[0, 1:, None])[:, 0].tolist()
