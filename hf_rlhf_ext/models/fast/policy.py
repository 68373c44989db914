"""The policy with its speed-ups, and the check of each against the model's plain forward pass."""

import inspect
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig

from ...episodes import Episodes
from ...records import Model
from ...terminal import get_logger
from ..layers import causal_lm, is_exact, replaced_forward
from ..policy import Policy, Prediction, TokenLoss
from ..swapping import swapped_attributes
from .chunked_head import Head, logits_of, summed_token_loss, token_logprobs
from .lora import folded_adapter, fused_adapter
from .onednn import faster_linear_layers
from .packing import Packing, longest_packed_row
from .trunk import FrozenTrunk

logger = get_logger(__name__)

_CHECKED_ROWS, _CHECKED_POSITIONS = 2, 64
_TOLERANCE = {"float32": 1e-3, "coarser": 0.1}
"""Of the mean absolute difference between log-probs, at temperature 1 or above."""
_SAMPLING = {
    "use_graphs": "Sampling with CUDA graphs",
    "folds_adapter": "Folding the adapter in while sampling",
    "shares_cache": "Sampling with a group's prompt held once",
    "use_cache": "Sampling with a cache",
}


class FastPolicy(Policy):
    """The fast paths are `chunked_head`, `trunk`, `packs` and, for sampling, those in `_SAMPLING`. Each can be off.

    With `chunked_head`, the model's forward pass skips its LM head, and a prediction's `logits` are not to be read.
    """

    def __init__(self, *args: Any, sharded: bool = False, use_graphs: bool = False, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.sharded = sharded
        self.chunked_head = type(self.head) is nn.Linear and not hasattr(self.head, "_hf_hook")
        self.scale_and_cap: tuple[float, float | None] = (1.0, None)
        self.trunk = None if sharded else FrozenTrunk.find(self.model)
        self.has_fixed_shapes = self.takes_positions and _has_fixed_shapes(self.model)
        self.use_graphs = use_graphs and not sharded and self.has_fixed_shapes
        self.folds_adapter = not sharded and self.model is not causal_lm(self.model)
        self.longest_packed_row = longest_packed_row(causal_lm(self.model))
        self.packs: bool | None = None
        """None until it is checked."""
        self.shares_cache = self.longest_packed_row > 0
        self.sampling_is_checked = self._is_sampling = False

    @contextmanager
    def sampling(self) -> Iterator[None]:
        """The layers are prepared once, for all the steps."""
        self.check_packing()
        with ExitStack() as stack:
            if self.folds_adapter:
                stack.enter_context(folded_adapter(self.model))
            if not self.sharded:
                stack.enter_context(faster_linear_layers(self.model, frozen=True))
            stack.enter_context(swapped_attributes(self, _is_sampling=True))
            yield

    def packing(self, input_ids: Tensor, attention_mask: Tensor, to_come: int = 0) -> Packing | None:
        """Where it is exact and saves work, for rows that will grow by `to_come` tokens."""
        if not self.packs or input_ids.shape[1] + to_come > self.longest_packed_row:
            return None
        packing = Packing(input_ids, attention_mask, self.model)
        return packing if packing.saves_work() else None

    def predict(
        self, places: Tensor | None, written: Tensor, *, engine: nn.Module | None = None, **inputs: Any
    ) -> Prediction:
        copies: list[Tensor] = []

        def skip_head(hidden: Tensor) -> Tensor:
            if not (self.sharded and torch.is_grad_enabled()):
                return hidden
            # A sharded weight is whole only in here. Its engine takes the gradient after it has passed the output.
            copies.extend(weight.clone() for weight in (self.head.weight, self.head.bias) if weight is not None)
            return hidden + 0 * sum(weight.flatten()[0] for weight in copies)

        with ExitStack() as stack:
            if self.chunked_head:
                stack.enter_context(replaced_forward(self.head, skip_head))
            if not (self.sharded or self._is_sampling):
                stack.enter_context(fused_adapter(self.model))
                stack.enter_context(faster_linear_layers(self.model))
            return replace(super().predict(places, written, engine=engine, **inputs), head_weights=tuple(copies))

    def _head(self, prediction: Prediction | None = None) -> Head:
        copies = prediction.head_weights if prediction else ()
        weight, bias = (*copies, self.head.bias)[:2] if copies else (self.head.weight, self.head.bias)
        return Head(weight, bias, *self.scale_and_cap)

    def forward_on_rollout(self, episodes: Episodes, engine: nn.Module | None = None) -> Prediction:
        (ids, mask), (places, written), hidden = episodes.context(), episodes.sources(), episodes.trunk
        inputs = self.inputs(ids, mask)
        if packing := self.packing(ids, mask * episodes.attention_mask[:, 1:]):  # a row's last token predicts nothing
            inputs, places = packing.inputs(), packing.places.flatten()[places]
            hidden = None if hidden is None else hidden.flatten(0, 1)[None, packing.origins]
        with nullcontext() if self.trunk is None or hidden is None else self.trunk.replaying(hidden):
            return self.predict(places, written, engine=engine, **inputs)

    def fill(self, episodes: Episodes) -> Episodes:
        if not (episodes.recorded or self.sampling_is_checked):  # they were sampled elsewhere
            self.sampling_is_checked = self.check(episodes)
        return super().fill(episodes)

    def recording_trunk(self) -> AbstractContextManager[list[Tensor]]:
        return nullcontext([]) if self.trunk is None else self.trunk.recording()

    def distribution(self, prediction: Prediction, weight: Tensor | None = None) -> Tensor:
        """`weight` is the head's `working_weight`, if at hand."""
        if not self.chunked_head:
            return super().distribution(prediction)
        return logits_of(prediction.hidden, self._head(prediction), self.temperature, weight).log_softmax(-1)

    def target_logprobs(self, prediction: Prediction, targets: Tensor) -> Tensor:
        if not self.chunked_head:
            return super().target_logprobs(prediction, targets)
        return token_logprobs(prediction.hidden, self._head(prediction), targets, self.temperature)

    def summed_loss(
        self, prediction: Prediction, targets: Tensor, loss: TokenLoss, entropy_coef: float = 0.0
    ) -> tuple[Tensor, Tensor]:
        if not self.chunked_head:
            return super().summed_loss(prediction, targets, loss, entropy_coef)
        head = self._head(prediction)
        total, logprobs = summed_token_loss(prediction.hidden, head, targets, self.temperature, loss, entropy_coef)
        return total + 0 * prediction.logits[:1, :1].sum() if prediction.head_weights else total, logprobs

    @torch.no_grad()
    def check(self, episodes: Episodes, *, just_sampled: bool = False) -> bool:
        """Switch off a path that is wrong. False if `episodes` came from it, and so must be sampled again."""
        self.check_packing()
        # The shortest prompts have the most padding, which is what a cache is likeliest to get wrong.
        prompt_lengths = episodes.attention_mask.sum(1) - episodes.completion_mask.sum(1)
        sample = episodes.select(prompt_lengths.argsort(stable=True)[:_CHECKED_ROWS])
        written = sample.completion_mask.any(0).nonzero()[:, 0]
        chosen = written[torch.linspace(0, len(written) - 1, _CHECKED_POSITIONS).long()]
        sample.loss_mask = sample.completion_mask & torch.isin(
            torch.arange(sample.loss_mask.shape[1]).to(chosen), chosen
        )
        assumed, (plain, head_is_all) = self.scale_and_cap, self._plain_logprobs(sample)
        tolerance = self._tolerance() / min(self.temperature, 1)

        def agrees(logprobs: Tensor) -> bool:
            return bool((logprobs[sample.loss_mask] - plain).abs().mean() <= tolerance)

        if self.chunked_head and not (head_is_all and agrees(self.logprobs(replace(sample, trunk=None)))):
            self.chunked_head = False
            return self._failed("Running the LM head in chunks")
        if just_sampled and self.scale_and_cap != assumed:
            return False
        if just_sampled and self.use_cache and not agrees(sample.logprobs):
            self.use_graphs &= self.device.type == "cuda"
            suspect = next(name for name in _SAMPLING if getattr(self, name))
            setattr(self, suspect, False)
            return self._failed(_SAMPLING[suspect])
        if self.trunk is not None and sample.trunk is not None:
            try:
                trunk_agrees = agrees(self.logprobs(sample))
            except torch.OutOfMemoryError:
                raise
            except (TypeError, ValueError, LookupError, RuntimeError):  # blocks pass on more than their hidden state
                trunk_agrees = False
            if not trunk_agrees:
                self.trunk = episodes.trunk = None
                self._failed("Reusing the frozen blocks' output")
        return True

    @torch.no_grad()
    def check_packing(self) -> None:
        """Once, before it is first used, on two rows that start alike. It depends on the architecture alone."""
        if self.packs is not None or not self.longest_packed_row:
            return
        ids = torch.tensor([[11, 12, 13, 14, 15, 16], [11, 12, 17, 18, 19, 20]], device=self.device)
        ids = ids[:, : self.longest_packed_row] % self.model.config.get_text_config().vocab_size
        mask, packing = torch.ones_like(ids), Packing(ids, torch.ones_like(ids), self.model)

        def logprobs(places: Tensor, inputs: dict[str, Any]) -> Tensor:
            return self.target_logprobs(self.predict(places, ids.new_zeros(()), **inputs), ids.flatten())

        plain = logprobs(torch.arange(ids.numel(), device=ids.device), self.inputs(ids, mask))
        try:
            gap = (logprobs(packing.places.flatten(), packing.inputs()) - plain).abs().mean()
            self.packs = bool(gap <= self._tolerance() / min(self.temperature, 1))
        except torch.OutOfMemoryError:
            raise
        except (TypeError, ValueError, LookupError, RuntimeError):  # it does more with its mask than hand it on
            self.packs = False
        if not self.packs:
            self.shares_cache = self._failed("Running a batch as one line of tokens")

    def _tolerance(self) -> float:
        return _TOLERANCE["float32" if is_exact(self.model) else "coarser"]

    def _plain_logprobs(self, sample: Episodes) -> tuple[Tensor, bool]:
        """The targets' log-probs, and whether the logits follow from the head's output. Sets `scale_and_cap`."""
        seen: dict[str, Tensor] = {}

        def watch(_head: nn.Module, args: tuple[Tensor, ...], output: Tensor) -> None:
            seen.update(hidden=args[0], output=output.clone())

        ids, attention_mask = sample.context()
        columns = sample.loss_mask.any(0).nonzero()[:, 0]
        mask, places = sample.loss_mask[:, columns], columns + ids.shape[1] - sample.loss_mask.shape[1]
        can_choose = "logits_to_keep" in inspect.signature(causal_lm(self.model).forward).parameters
        inputs = self.inputs(ids, attention_mask) | ({"logits_to_keep": places} if can_choose else {})
        # From this pass the trunk learns what its blocks return: a resumed run replays it before it samples.
        with self.head.register_forward_hook(watch), self.recording_trunk():
            logits = self.model(**inputs, use_cache=False).logits
        logits, output, hidden = (
            (x if can_choose else x[:, places])[mask] for x in (logits, seen["output"], seen["hidden"])
        )
        found = _scale_and_cap(self.model.config.get_text_config(), output, logits)
        self.scale_and_cap = found or self.scale_and_cap
        if found and self.chunked_head and output.dtype != torch.float32:
            # Logits rounded to 16 bits can be further from the truth than any fault we are looking for.
            return token_logprobs(hidden, self._head(), sample.targets, self.temperature), True
        logprobs = (logits.float() / self.temperature).log_softmax(-1)
        return logprobs.gather(1, sample.targets[:, None])[:, 0], bool(found)

    def _failed(self, path: str) -> bool:
        logger.warning(
            f"{path} does not match the plain forward pass of {self.model.config.model_type}, so it is switched off. "
            "Results stay exact, and training is slower."
        )
        return False


def _scale_and_cap(config: PreTrainedConfig, output: Tensor, logits: Tensor) -> tuple[float, float | None] | None:
    """What turns the LM head's `output` into the model's `logits`, of that which its config names."""
    if torch.equal(logits.float(), output.float()):
        return 1.0, None
    names = ("logit_scale", "lm_head_multiplier", "logits_scaling", "final_logit_softcapping")
    first, second, divisor, cap = (getattr(config, name, None) for name in names)
    scale, rounding = (first or 1) * (second or 1) / (divisor or 1), 4 * torch.finfo(output.dtype).eps
    expected = cap * torch.tanh(output.float() * scale / cap) if cap else output.float() * scale
    return (scale, cap) if expected.shape == logits.shape and expected.allclose(logits.float(), rounding) else None


def _has_fixed_shapes(model: Model) -> bool:
    """Whether a decoding step is the same kernels on the same memory each time, with no decision made on the host."""
    lm = causal_lm(model)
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
