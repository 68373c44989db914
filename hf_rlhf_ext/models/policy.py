"""Any causal language model as a policy, by its plain forward pass. `fast/policy.py` computes the same, sooner."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from ..episodes import Episodes
from ..records import Model
from .layers import causal_lm, model_inputs, takes_positions
from .value_head import ValueHead

_TOKENS_AT_A_TIME = 256

TokenLoss = Callable[[Tensor, slice], Tensor]
"""Takes the log-probs of a slice of the tokens, and that slice; returns a loss for each of them."""


@dataclass
class Prediction:
    """What the model makes of the chosen positions, flattened to (tokens, ...)."""

    hidden: Tensor
    logits: Tensor
    values: Tensor
    """0 if the policy has no value head."""
    cache: Any
    head_weights: tuple[Tensor, ...] = ()
    """Copies of the LM head's, where they exist only during the forward pass."""


class Policy:
    """Runs the model's own `forward`. A hook gives its LM head, and the value head if any, the chosen positions only.

    `horizon` is the most tokens in a completion, and `batch_size` the most rows in a pass over sampled episodes.
    """

    def __init__(
        self,
        model: Model,
        temperature: float,
        horizon: int,
        *,
        batch_size: int = 8,
        value_head: ValueHead | None = None,
        detach_critic: bool = True,
    ) -> None:
        self.model, self.temperature, self.horizon, self.batch_size = model, temperature, horizon, batch_size
        self.value_head, self.detach_critic = value_head, detach_critic
        self.head = causal_lm(model).get_output_embeddings()
        self.takes_positions = takes_positions(causal_lm(model))
        self.use_cache = True

    @property
    def device(self) -> torch.device:
        return self.model.get_input_embeddings().weight.device

    def inputs(self, input_ids: Tensor, attention_mask: Tensor) -> dict[str, Any]:
        return model_inputs(input_ids, attention_mask, self.takes_positions)

    def predict(
        self, places: Tensor | None, written: Tensor, *, engine: nn.Module | None = None, **inputs: Any
    ) -> Prediction:
        """One forward pass. `engine` is the model as DDP, DeepSpeed or FSDP wrapped it.

        `places` are the chosen positions in the flattened `input_ids`, or None for each row's last. `written` counts
        the completion's tokens so far, at each of them.
        """
        found: dict[str, Tensor] = {}

        def before_head(_head: nn.Module, args: tuple[Tensor, ...]) -> Tensor:
            hidden = args[0][:, -1] if places is None else args[0].flatten(0, 1).index_select(0, places)
            found.update(hidden=hidden, values=self._values(hidden, written / self.horizon))
            return hidden[None]

        with self.head.register_forward_pre_hook(before_head, prepend=True):
            output = (self.model if engine is None else engine)(**{"use_cache": False} | inputs)
        return Prediction(found["hidden"], output.logits[0], found["values"], output.get("cache"))

    def _values(self, hidden: Tensor, progress: Tensor) -> Tensor:
        if self.value_head is None:
            return hidden.new_zeros(len(hidden), dtype=torch.float32)
        return self.value_head(hidden.detach() if self.detach_critic else hidden, progress)

    def forward_on_rollout(self, episodes: Episodes, engine: nn.Module | None = None) -> Prediction:
        """The prediction for each of `episodes.targets`."""
        return self.predict(*episodes.sources(), engine=engine, **self.inputs(*episodes.context()))

    def distribution(self, prediction: Prediction) -> Tensor:
        """Log-probs (tokens, vocabulary), after temperature."""
        return (prediction.logits.float() / self.temperature).log_softmax(-1)

    def target_logprobs(self, prediction: Prediction, targets: Tensor) -> Tensor:
        return self.distribution(prediction).gather(1, targets[:, None])[:, 0]

    def summed_loss(
        self, prediction: Prediction, targets: Tensor, loss: TokenLoss, entropy_coef: float = 0.0
    ) -> tuple[Tensor, Tensor]:
        """The sum over the tokens of `loss` less the entropy bonus, with a gradient, and their log-probs, without."""
        distribution = self.distribution(prediction)
        logprobs = distribution.gather(1, targets[:, None])[:, 0]
        bonus = entropy_coef * entropy_of(distribution).sum() if entropy_coef else 0
        return loss(logprobs, slice(None)).sum() - bonus, logprobs.detach()

    @torch.no_grad()
    def logprobs(self, episodes: Episodes) -> Tensor:
        """(batch, T): of the trained tokens, under the weights as they are now."""
        parts = episodes.batches(self.batch_size)
        return episodes.spread_out(
            torch.cat([self.target_logprobs(self.forward_on_rollout(part), part.targets) for part in parts])
        )

    @torch.no_grad()
    def fill(self, episodes: Episodes) -> Episodes:
        """`episodes` with log-probs, values and entropy, where their sampler recorded none."""
        if episodes.recorded:
            return episodes
        lines = []
        for part in episodes.batches(self.batch_size):
            whole = self.forward_on_rollout(part)
            tensors = whole.hidden, whole.logits, whole.values, part.targets
            for hidden, logits, values, targets in zip(*(x.split(_TOKENS_AT_A_TIME) for x in tensors), strict=True):
                distribution = self.distribution(Prediction(hidden, logits, values, None))
                lines.append(
                    torch.stack([distribution.gather(1, targets[:, None])[:, 0], values, entropy_of(distribution)])
                )
        logprobs, values, entropy = map(episodes.spread_out, torch.cat(lines, 1))
        return replace(episodes, logprobs=logprobs, values=values, entropy=entropy, recorded=True)


def entropy_of(logprobs: Tensor) -> Tensor:
    """(tokens) from (tokens, vocabulary). A word that the model rules out has -inf, and 0 × inf is NaN."""
    return -(logprobs.exp() * logprobs.clamp(min=-1e4)).sum(-1)
