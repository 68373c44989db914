"""The forward pass of preference pairs: the prompt runs once for both answers, and the LM head on answers only."""

from collections import Counter
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
from accelerate.utils import is_peft_model
from torch import Tensor, nn
from trl import DPOTrainer

from ..models.layers import causal_lm, replaced_forward, rounding_limit, swapped_attributes
from ..models.packing import Packing, longest_packed_row
from ..records import Model
from ..terminal import get_logger

logger = get_logger(__name__)

TOKENS = ("attention_mask", "input_ids", "completion_mask")
_PER_TOKEN_OUTPUTS = ("log_probs", "entropy", "log_sum_sq_probs", "mean_logits", "is_top1")


class Layout(NamedTuple):
    """How a batch of B pairs, (2B, T) with the chosen side first, is run."""

    inputs: dict[str, Tensor]
    """What the model gets in place of the batch."""
    sources: Tensor
    """(N,) For each answer token, the position in the flattened `inputs` whose hidden state predicts it."""
    targets: Tensor
    """(N,) The answer tokens."""
    scored: Tensor
    """(2B, T - 1) Where in the batch they are, shifted as labels are."""


class PairPasses:
    """The forward passes of one `DPOTrainer`."""

    def __init__(self, trainer: DPOTrainer) -> None:
        self._trainer, self._accelerator, self._args = trainer, trainer.accelerator, trainer.args
        args, model = trainer.args, trainer.model
        # Virtual tokens move every position, and compilers want shapes that do not change with the batch.
        self._enabled = not (
            (is_peft_model(model) and model.active_peft_config.is_prompt_learning)
            or args.torch_compile
            or args.device.type in ("xla", "neuron")
        )
        # Noise would be shared too, and a router's balance would count each prompt once.
        self._sharing = getattr(args, "shared_prompt", True) and not (
            not args.disable_dropout
            or args.neftune_noise_alpha
            or trainer.aux_loss_enabled
            or getattr(model.config.get_text_config(), "output_router_logits", False)
        )
        self._checked: Counter[tuple[int, bool]] = Counter()

    @contextmanager
    def running(self, model: nn.Module, batch: dict[str, Tensor]) -> Iterator[None]:
        """Inside, `model` runs `batch` in its best layout."""
        is_text_only = batch.keys() <= {*TOKENS, "position_ids"}
        with (
            _backbone_named(self._causal_lm(model)) if is_text_only else nullcontext(),
            self._best_layout(model, batch),
        ):
            yield

    def _best_layout(self, model: nn.Module, batch: dict[str, Tensor]) -> AbstractContextManager[None]:
        if not self._enabled or batch.keys() != set(TOKENS):
            return nullcontext()
        lm = self._causal_lm(model)
        ids, mask, scored = batch["input_ids"], batch["attention_mask"], batch["completion_mask"][:, 1:].bool()
        row, column = scored.nonzero(as_tuple=True)
        inputs = {"input_ids": ids, "attention_mask": mask}
        layout = apart = Layout(inputs, row * ids.shape[1] + column, ids[row, column + 1], scored)
        packing = Packing(ids, mask, lm) if self._sharing and ids.shape[1] <= longest_packed_row(lm) else None
        if packing and packing.saves_work():
            layout = apart._replace(inputs=packing.inputs(), sources=packing.token_indices[row, column])

        # Each model is checked before any update, after one (until then a new adapter does nothing), and on a batch
        # that is larger than any so far. Sharded weights need every process in every pass, so all check if one must.
        occasion, tokens = (id(lm), self._trainer.state.global_step > 0), layout.inputs["input_ids"].numel()
        if self._sharing and self._on_any_process(layout is not apart and tokens > 1.25 * self._checked[occasion]):
            self._checked[occasion] = max(self._checked[occasion], tokens * (layout is not apart))
            self._check(model, layout, apart)
        return _laid_out(lm, layout if self._sharing else apart)

    def _check(self, model: nn.Module, joined: Layout, apart: Layout) -> None:
        expected = self._logps(model, apart)
        with self._accelerator.autocast():
            limit = rounding_limit(self._causal_lm(model), lambda: self._logps(model, apart), expected)
        try:
            difference = (self._logps(model, joined) - expected).abs().mean().item()
            fault = "" if difference <= limit else f"log-probabilities differ by {difference:.2g}"
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, ValueError, TypeError, IndexError) as error:
            fault = f"{type(error).__name__}: {error}"
        if self._on_any_process(bool(fault)):
            self._sharing = False
            logger.warning(
                "Sharing the prompt is not exact for this model (%s), so each answer gets a row of its own.",
                fault or "found on another process",
            )

    def _logps(self, model: nn.Module, layout: Layout) -> Tensor:
        was_training = model.training
        model.eval()
        try:
            with torch.no_grad(), self._accelerator.autocast(), _laid_out(self._causal_lm(model), layout):
                return model(**layout.inputs, fused_lm_head=True).log_probs[layout.scored]
        finally:
            model.train(was_training)

    def _on_any_process(self, condition: bool) -> bool:
        return bool(self._accelerator.gather(torch.tensor([int(condition)], device=self._accelerator.device)).any())

    def _causal_lm(self, model: nn.Module) -> Any:
        return causal_lm(self._accelerator.unwrap_model(model))


def right_padded(attention_mask: Tensor, *others: Tensor) -> tuple[Tensor, ...]:
    """The mask and `others`, all (rows, T), with each row's padding moved to its end."""
    order = (attention_mask == 0).to(torch.uint8).argsort(dim=1, stable=True)
    return tuple(tensor.gather(1, order) for tensor in (attention_mask, *others))


def _backbone_named(model: Model) -> AbstractContextManager[None]:
    """Inside, `model.base_model` is the stack under the LM head, which TRL's fused head calls.

    Llama 4's `base_model_prefix` names no part of the model, so its `base_model` is the whole model, head included.
    """
    if model.base_model is not model:
        return nullcontext()
    language_model = getattr(model, "language_model", model)
    return swapped_attributes(model, base_model_prefix="_backbone", _backbone=language_model.model)


def _laid_out(model: Model, layout: Layout) -> AbstractContextManager[None]:
    """Inside, a call to TRL's fused LM head on this causal LM runs `layout`, and answers in the batch's own shape."""
    plain_forward = model.forward

    def keep_sources(module: nn.Module, args: Any, output: Any) -> None:
        states = output.last_hidden_state.flatten(0, 1)
        output.last_hidden_state = states.index_select(0, layout.sources.to(states.device))[None]

    def forward(*args: Any, **kwargs: Any) -> Any:
        if not kwargs.get("fused_lm_head"):
            return plain_forward(*args, **kwargs)
        with model.base_model.register_forward_hook(keep_sources):
            output = plain_forward(**kwargs | layout.inputs | {"shift_labels": layout.targets[None]})
        for name in _PER_TOKEN_OUTPUTS:
            if (values := getattr(output, name)) is not None:
                scored = layout.scored.to(values.device)
                output[name] = values.new_zeros(scored.shape).masked_scatter(scored, values)
        return output

    return replaced_forward(model, forward)
