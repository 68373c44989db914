"""The reference model of the KL penalty: the policy as it was before training."""

import copy
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

import torch
from accelerate.utils import broadcast
from torch import Tensor

from ..records import Model
from ..rollout import Episodes
from .layers import autocast_weights, swapped_parameters, swapped_weights
from .policy import Policy


class Reference:
    """The policy's own model, with its first weights swapped back in. Only the trained weights are copied.

    Under LoRA that is the adapter. A new adapter adds nothing, so the reference is the base model. An adapter that was
    trained before stays part of the reference.

    Args:
        policy: The policy, before its first update.
        device: Where the policy will train.
        ref_policy: Another model to take as the reference. The first weights are still kept, for `sample`.
        dtype: The dtype of mixed precision. The copies of linear layers are kept in it, as they are only used in it.
    """

    def __init__(
        self, policy: Policy, device: torch.device, ref_policy: Policy | None = None, dtype: torch.dtype | None = None
    ) -> None:
        self.policy = policy
        self.ref_policy = ref_policy
        self.weights: dict[str, Tensor] = {}
        self.moved_weights: dict[str, Tensor] | None = None
        """Under `sync_ref_model`, the reference's weights since its first move. `weights` stay the first ones."""
        self._as_model: Model | None = None
        self.stays_on_device = ref_policy is None
        self._in_16_bits = set(autocast_weights(policy.model)) if dtype else set()
        for name, parameter in policy.model.named_parameters():
            if not parameter.requires_grad:
                continue
            first = torch.empty_like(parameter, device=device, dtype=dtype if name in self._in_16_bits else None)
            if not parameter.is_meta:
                first.copy_(parameter.detach())
            # Every engine takes the policy from the first process, since the others may not have loaded it.
            first = broadcast(first)
            self.weights[name] = first if self.stays_on_device else first.cpu()

    def move_to_host(self) -> None:
        """Free the device's memory, for a run that needs the reference only now and then. Each use then uploads it."""
        self.stays_on_device = False
        self.weights = {name: weight.cpu() for name, weight in self.weights.items()}

    @torch.no_grad()
    def move_towards_policy(self, alpha: float) -> None:
        """reference = (1 - alpha) × reference + alpha × policy (Gorbatovski et al., 2024). Gather the weights first."""
        if self.moved_weights is None:
            # In float32, since 16 bits would round a small move away.
            self.moved_weights = {name: weight.to(torch.float32, copy=True) for name, weight in self.weights.items()}
            self.move_to_host()
        for name, weight in self.moved_weights.items():
            weight.lerp_(self.policy.model.get_parameter(name).to(weight), alpha)
        self._as_model = None

    @torch.no_grad()
    def as_model(self) -> Model:
        """The reference as a frozen model of its own. It takes a whole model's memory, so it is made only on demand."""
        if self.policy.sharded:
            raise ValueError("Under ZeRO-3 or FSDP the reference is no model of its own. Pass ref_model= to have one.")
        if self._as_model is None:
            self._as_model = copy.deepcopy(self.policy.model).requires_grad_(False).eval()
            for name, weight in (self.moved_weights or self.weights).items():
                self._as_model.get_parameter(name).copy_(weight)
        return self._as_model

    def logprobs(self, episodes: Episodes) -> Tensor:
        """(batch, T): the log-probs of the trained tokens."""
        if self.ref_policy is not None:
            return self.ref_policy.frozen_logprobs(episodes)
        with self._swapped_in(self.moved_weights or self.weights):
            return self.policy.logprobs(episodes)

    def reference_weights(self) -> AbstractContextManager[None]:
        """Inside, the policy's model has its first weights."""
        return self._swapped_in(self.weights)

    @contextmanager
    def _swapped_in(self, weights: dict[str, Tensor]) -> Iterator[None]:
        model = self.policy.model
        device = self.policy.device
        may_be_16_bits = autocast_weights(model) if torch.is_autocast_enabled(device.type) else {}
        of_another_dtype = {}
        of_the_same_dtype = []
        for name, weight in weights.items():
            parameter = model.get_parameter(name)
            if name in self._in_16_bits and name in may_be_16_bits:
                weight = of_another_dtype[name] = weight.to(device, self.weights[name].dtype)
            else:
                weight = weight.to(parameter)
                of_the_same_dtype.append((parameter, weight))
            # An engine may have moved or cast the model since the copy was made.
            if self.stays_on_device and weights is self.weights:
                self.weights[name] = weight
        with swapped_weights(of_the_same_dtype), swapped_parameters(model, of_another_dtype):
            yield

    @torch.no_grad()
    def signature(self) -> list[float]:
        """The first weights' log-probs of a fixed sequence. A resumed run knows by them that it has the same model."""
        vocabulary = self.policy.model.config.get_text_config().vocab_size
        ids = torch.arange(1, 18, device=self.policy.device)[None] % vocabulary
        context = ids[:, :-1].contiguous()
        with self.reference_weights():
            logits = self.policy.model(**self.policy.inputs(context, torch.ones_like(context)), use_cache=False).logits
        return logits[0].float().log_softmax(-1).gather(1, ids[0, 1:, None])[:, 0].tolist()
