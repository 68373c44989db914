"""The RL loop's second half: the loss on some rows of a rollout."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from ..algorithms.losses import is_clipped, policy_loss, token_weights, value_loss
from ..episodes import Rollout
from ..models.policy import Policy


@dataclass
class PPOLoss:
    """The settings are `PPOConfig`'s."""

    loss_type: str
    cliprange: float
    epsilon_high: float | None
    entropy_coef: float
    cliprange_value: float
    vf_coef: float

    def terms(
        self, policy: Policy, batch: Rollout, tokens: Tensor, rows: int, engine: nn.Module | None = None
    ) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
        """The policy's loss, its value head's, and metrics. Each is a sum, to divide by the minibatch's `tokens`.

        `batch` is this process's micro-batch of a minibatch of `rows` episodes.
        """
        prediction, mask = policy.forward_on_rollout(batch, engine), batch.loss_mask
        old, advantages = batch.logprobs[mask], batch.advantages[mask]
        weights = token_weights(self.loss_type, mask, tokens, rows, policy.horizon)[mask]
        clip = self.cliprange, self.epsilon_high or self.cliprange

        def surrogate(new: Tensor, part: slice) -> Tensor:
            return weights[part] * policy_loss(new, old[part], advantages[part], *clip)

        actor, logprobs = policy.summed_loss(prediction, batch.targets, surrogate, self.entropy_coef)
        metrics = {
            "policy_loss": surrogate(logprobs, slice(None)).sum(),
            "clip_fraction": is_clipped(logprobs, old, advantages, *clip).sum(),
            "approx_kl": 0.5 * (logprobs - old).square().sum(),
        }
        if policy.value_head is None:
            return actor, torch.zeros_like(actor), metrics
        critic = value_loss(prediction.values, batch.values[mask], batch.returns[mask], self.cliprange_value).sum()
        return actor, self.vf_coef * critic, metrics | {"value_loss": critic.detach()}
