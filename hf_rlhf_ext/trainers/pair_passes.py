"""Chooses the layout of each batch of pairs, and checks the shared prompt against the plain forward pass."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from accelerate.utils import is_peft_model
from torch import Tensor, nn

from ..models.fast.shared_prompt import Layout, Pairs, laid_out, widest_joined_row
from ..models.layers import causal_lm
from ..terminal import get_logger

logger = get_logger(__name__)

TOKENS = ("attention_mask", "input_ids", "completion_mask")

# Mean absolute difference of a token's log-probability that rounding alone can explain.
_TOLERANCES = {torch.float32: 1e-4, torch.float16: 0.02, torch.bfloat16: 0.1}


class PairPasses:
    """The forward passes of one `DPOTrainer`."""

    def __init__(self, trainer: Any) -> None:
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
        self._checked: set[tuple[int, bool]] = set()

    def running(self, model: nn.Module, batch: dict[str, Tensor]) -> AbstractContextManager[None]:
        """Inside, `model` runs `batch` in its best layout."""
        if not self._enabled or batch.keys() != set(TOKENS):
            return nullcontext()
        lm = self._causal_lm(model)
        pairs = Pairs(**batch, multiple=self._args.pad_to_multiple_of or 1)
        share = (
            self._sharing
            and pairs.joined_width <= widest_joined_row(lm)
            and pairs.sharing_saves_work(lm.config.get_text_config().hidden_size)
        )
        layout = pairs.joined(lm.dtype) if share else pairs.apart()

        # Each model is checked before any update and again after one: until then, a new adapter does nothing.
        # Sharded weights need every process in every pass, so all check if one has something to check.
        occasion = id(lm), self._trainer.state.global_step > 0
        if self._sharing and occasion not in self._checked and self._on_any_process(share):
            self._checked.add(occasion)
            self._check(model, layout, pairs.apart())
        return laid_out(lm, layout if self._sharing or not share else pairs.apart())

    def _check(self, model: nn.Module, joined: Layout, apart: Layout) -> None:
        expected = self._logps(model, apart)
        try:
            difference = (self._logps(model, joined) - expected).abs().mean().item()
            fault = "" if difference <= self._tolerance(model) else f"log-probabilities differ by {difference:.2g}"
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
            with torch.no_grad(), self._accelerator.autocast(), laid_out(self._causal_lm(model), layout):
                return model(**layout.inputs, fused_lm_head=True).log_probs[layout.scored]
        finally:
            model.train(was_training)

    def _tolerance(self, model: nn.Module) -> float:
        lm = self._causal_lm(model)
        if self._args.bf16 or getattr(lm, "is_quantized", False):
            return _TOLERANCES[torch.bfloat16]
        tf32 = self._args.device.type == "cuda" and torch.backends.cuda.matmul.fp32_precision == "tf32"
        if lm.dtype == torch.float32 and (self._args.fp16 or tf32):
            return _TOLERANCES[torch.float16]
        return _TOLERANCES.get(lm.dtype, _TOLERANCES[torch.float32])

    def _on_any_process(self, condition: bool) -> bool:
        return bool(self._accelerator.gather(torch.tensor([int(condition)], device=self._accelerator.device)).any())

    def _causal_lm(self, model: nn.Module) -> Any:
        return causal_lm(self._accelerator.unwrap_model(model))
