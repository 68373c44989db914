"""Policy and critic in one forward pass of any causal language model."""

import inspect
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from .layers import causal_lm, replaced_forward
from .logprobs import TokenLoss, logits_of, summed_token_loss, token_logprobs
from .products import faster_linear_layers
from .trunk import FrozenTrunk
from .value_head import attach_value_head


@dataclass
class Prediction:
    """What the model makes of the chosen positions, flattened to (tokens, ...)."""

    hidden: Tensor
    values: Tensor
    logits: Tensor | None
    """The model's own logits, or None where its head was skipped so that it can be run in chunks."""
    cache: Any


class Policy:
    """Runs the model's own `forward`, steered by hooks.

    `chunked_head`, `trunk`, `use_cache` and `use_graphs` are the fast paths. Each can be switched off.
    """

    def __init__(
        self, model: Any, temperature: float, horizon: int, *, detach_critic: bool = True, sharded: bool = False
    ) -> None:
        self.model, self.temperature, self.detach_critic = model, temperature, detach_critic
        self.horizon = horizon
        """The most tokens in a completion."""
        self.head = causal_lm(model).get_output_embeddings()
        self.value_head = attach_value_head(model)
        self.takes_positions = "position_ids" in inspect.signature(causal_lm(model).forward).parameters
        # A sharded weight exists only inside its module's own forward pass.
        self.chunked_head = not sharded and type(self.head) is nn.Linear and not hasattr(self.head, "_hf_hook")
        self.trunk = None if sharded else FrozenTrunk.find(model)
        self.sharded, self.use_cache = sharded, True
        self.use_graphs = not sharded and self.takes_positions and _has_fixed_shapes(causal_lm(model))

    def inputs(self, input_ids: Tensor, attention_mask: Tensor) -> dict[str, Any]:
        """The model's arguments for a padded batch, of which `input_ids` may be the last few columns."""
        inputs = {"input_ids": input_ids, "attention_mask": attention_mask}
        if self.takes_positions:
            inputs["position_ids"] = (attention_mask.cumsum(1) - 1).clamp(min=0)[:, -input_ids.shape[1] :]
        return inputs

    def predict(self, where: Tensor, *, trunk: Tensor | None = None, engine: Any = None, **inputs: Any) -> Prediction:
        """One forward pass, with both heads on some positions only.

        `where` is a mask (batch, completion's columns), or while sampling the count of tokens so far, which means each
        row's last position. `trunk` is the frozen blocks' output, if known, and `engine` the model as DDP, DeepSpeed or
        FSDP wrapped it.
        """
        found = {}

        def before_head(_head: nn.Module, args: tuple[Tensor, ...]) -> Tensor:
            if where.ndim == 0:
                hidden, written = args[0][:, -1], where
            else:
                rows, written = where.to(args[0].device).nonzero(as_tuple=True)
                hidden = args[0][rows, written - where.shape[1]]
            found["hidden"] = hidden
            found["values"] = self.value_head(hidden.detach() if self.detach_critic else hidden, written / self.horizon)
            return hidden[None]

        with ExitStack() as stack:
            stack.enter_context(self.head.register_forward_pre_hook(before_head, prepend=True))
            if self.chunked_head:
                stack.enter_context(replaced_forward(self.head, lambda hidden: hidden))
            if not self.sharded:
                stack.enter_context(faster_linear_layers(self.model))
            if self.trunk is not None and trunk is not None:
                stack.enter_context(self.trunk.replaying(trunk))
            output = (self.model if engine is None else engine)(**{"use_cache": False} | inputs)
        logits = None if self.chunked_head else output.logits[0]
        return Prediction(found["hidden"], found["values"], logits, output.get("cache"))

    def recording_trunk(self) -> AbstractContextManager[list[Tensor]]:
        return nullcontext([]) if self.trunk is None else self.trunk.recording()

    def distribution(self, prediction: Prediction, weight: Tensor | None = None) -> Tensor:
        """Log-probs (tokens, vocabulary), after temperature. `weight` is the head's `working_weight`, if at hand."""
        if prediction.logits is None:
            return logits_of(prediction.hidden, self.head, self.temperature, weight).log_softmax(-1)
        return (prediction.logits.float() / self.temperature).log_softmax(-1)

    def logprobs(self, prediction: Prediction, targets: Tensor) -> Tensor:
        if prediction.logits is None:
            return token_logprobs(prediction.hidden, self.head, targets, self.temperature)
        return self.distribution(prediction).gather(1, targets[:, None])[:, 0]

    def summed_loss(self, prediction: Prediction, targets: Tensor, loss: TokenLoss) -> tuple[Tensor, Tensor]:
        """The sum of `loss` over the tokens, with a gradient, and their log-probs, without."""
        if prediction.logits is None:
            return summed_token_loss(prediction.hidden, self.head, targets, self.temperature, loss)
        logprobs = self.logprobs(prediction, targets)
        return loss(logprobs, slice(None)).sum(), logprobs.detach()

    @property
    def device(self) -> torch.device:
        return self.model.get_input_embeddings().weight.device


def _has_fixed_shapes(lm: Any) -> bool:
    """Whether a decoding step is the same kernels on the same memory each time, with no decision made on the host."""
    config = lm.config.get_text_config()
    kinds = getattr(config, "layer_types", None) or [
        "sliding" if getattr(config, "sliding_window", None) else "full_attention"
    ]
    rope = (getattr(config, "rope_parameters", None) or {}).get("rope_type", "default")
    return (
        lm.config._attn_implementation == "sdpa"
        and set(kinds) == {"full_attention"}
        and rope in ("default", "linear", "llama3", "yarn")
        and not getattr(lm, "is_quantized", False)
        and not any(name.endswith("experts") or hasattr(module, "_hf_hook") for name, module in lm.named_modules())
    )
