"""The forward pass of preference pairs: the prompt runs once for both answers, and the LM head on answers only."""

from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
from accelerate.utils import is_peft_model
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.utils import ModelOutput
from trl import DPOTrainer

from ..models.layers import backbone, causal_lm, replaced_forward, rounding_limit, runs_blocks_again, swapped_attributes
from ..models.mixers import Mixers
from ..models.packing import Packing, longest_packed_row, obstacle_to_packing
from ..models.policy import Policy
from ..models.verify import narrow_window
from ..runtime.processes import will_shard
from ..terminal import get_logger

logger = get_logger(__name__)

TOKEN_INPUTS = ("attention_mask", "input_ids", "completion_mask")
"""The tensors of a batch of text, each (2 * pairs, tokens) with the chosen sides first."""
_PER_TOKEN_OUTPUTS = ("log_probs", "entropy", "log_sum_sq_probs", "mean_logits", "is_top1")
"""The fields of the output of TRL's fused LM head."""
_GROWTH_BEFORE_NEW_CHECK = 1.25


class Layout(NamedTuple):
    """How a batch of pairs is run: each side in a row of its own, or all packed into one row with shared prompts."""

    inputs: dict[str, Tensor]
    """The batch's ids and attention mask."""
    sources: Tensor
    """(answer tokens,) the position, in the flattened `inputs` or in `packing`, that predicts each answer token."""
    targets: Tensor
    """(answer tokens,) their ids."""
    scored: Tensor
    """(2 * pairs, tokens - 1) True where the batch has an answer token, shifted as labels are."""
    packing: Packing | None = None


class PairPasses:
    """Runs the forward passes of one `DPOTrainer` in their fastest exact layout."""

    def __init__(self, trainer: DPOTrainer) -> None:
        self._trainer = trainer
        self._accelerator = trainer.accelerator
        args = trainer.args
        model = trainer.model
        # A soft prompt moves every position, and compilers want shapes that do not change with the batch.
        has_soft_prompt = is_peft_model(model) and model.active_peft_config.is_prompt_learning
        is_compiled = args.torch_compile or args.device.type in ("xla", "neuron")
        self._changes_layout = not (has_soft_prompt or is_compiled)
        has_noise = not args.disable_dropout or args.neftune_noise_alpha  # which the two sides would share
        self._shares_prompts = getattr(args, "shared_prompt", True) and not has_noise
        self._is_sharded = will_shard(args)
        if self._shares_prompts and (obstacle := obstacle_to_packing(self._causal_lm(model), sharded=self._is_sharded)):
            self._shares_prompts = False
            logger.warning(f"Each answer gets a row of its own, which is slower, because {obstacle}.")
        self._has_checked_gradient = False
        self._step_contexts: ExitStack | None = None
        """During a training step, the contexts that must last until its backward pass has ended."""
        self._checked_tokens: Counter[tuple[int, bool]] = Counter()
        """The longest packed row that was checked, by the model's id and by whether training has begun."""

    @contextmanager
    def updating(self) -> Iterator[None]:
        """Around a training step, whose backward pass may run the blocks of a packed batch again."""
        with ExitStack() as stack, swapped_attributes(self, _step_contexts=stack):
            yield

    @contextmanager
    def running(self, model: nn.Module, batch: dict[str, Tensor]) -> Iterator[None]:
        """Inside this block, a call of `model` through TRL's fused LM head runs `batch` in its best layout."""
        lm = self._causal_lm(model)
        with ExitStack() as stack:
            if batch.keys() <= {*TOKEN_INPUTS, "position_ids"}:  # A batch with images needs the whole model.
                stack.enter_context(_backbone_named(lm))
            if self._changes_layout and batch.keys() == set(TOKEN_INPUTS):
                stack.enter_context(_laid_out(lm, self._choose_layout(model, batch)))
            yield
        # A checkpointed block runs again in the backward pass, and must find its mixers diverted then too.
        if self._shares_prompts and self._step_contexts is not None and torch.is_grad_enabled():
            self._step_contexts.enter_context(Mixers(lm).diverted())

    def _choose_layout(self, model: nn.Module, batch: dict[str, Tensor]) -> Layout:
        lm = self._causal_lm(model)
        ids = batch["input_ids"]
        attention_mask = batch["attention_mask"]
        scored = batch["completion_mask"][:, 1:].bool()
        row, column = scored.nonzero(as_tuple=True)
        separate = Layout(
            inputs={"input_ids": ids, "attention_mask": attention_mask},
            sources=row * ids.shape[1] + column,
            targets=ids[row, column + 1],
            scored=scored,
        )
        if self._shares_prompts and self._step_contexts is not None and not self._has_checked_gradient:
            self._stop_sharing_if_gradient_is_inexact()
        can_divert_backward = self._step_contexts is not None or not runs_blocks_again(lm)
        if not (self._shares_prompts and can_divert_backward):
            return separate

        layout = separate
        packed_tokens = 0
        if ids.shape[1] <= longest_packed_row(lm):
            packing = Packing(ids, attention_mask, lm)
            if packing.saves_work():
                layout = separate._replace(packing=packing, sources=packing.token_indices[row, column])
                packed_tokens = len(packing)

        # Each model is checked before any update, after one (until then a new adapter does nothing), and on a batch
        # that is larger than any so far. Sharded weights need every process in every pass, so all check if one must.
        occasion = (id(lm), self._trainer.state.global_step > 0)
        if self._on_any_process(packed_tokens > _GROWTH_BEFORE_NEW_CHECK * self._checked_tokens[occasion]):
            self._checked_tokens[occasion] = max(self._checked_tokens[occasion], packed_tokens)
            self._stop_sharing_if_inexact(model, layout, separate)
            config = lm.config.get_text_config()
            if self._shares_prompts and getattr(config, "sliding_window", None):
                with narrow_window(config):  # a later batch may be the first to pass the real window
                    self._stop_sharing_if_inexact(model, layout, separate)
        return layout if self._shares_prompts else separate

    def _stop_sharing_if_gradient_is_inexact(self) -> None:
        """Run the RL policy's check, on made-up rows. A recurrent layer's kernel may pass no gradient to its state."""
        self._has_checked_gradient = True
        model = self._accelerator.unwrap_model(self._trainer.model)
        policy = Policy(model, temperature=1.0, max_new_tokens=1, sharded=self._is_sharded)
        policy.fast_paths.chunked_head = False
        policy.fast_paths.fused_layers = False
        with self._accelerator.autocast(), ExitStack() as stack:
            # Under reentrant checkpointing, `autograd.grad` would not reach the blocks' weights.
            for module in model.modules():
                if vars(module).get("gradient_checkpointing"):
                    stack.enter_context(swapped_attributes(module, gradient_checkpointing=False))
            policy.checks.check_gradient()
        self._shares_prompts = not self._on_any_process(not policy.fast_paths.packed_batches)

    def _stop_sharing_if_inexact(self, model: nn.Module, packed: Layout, separate: Layout) -> None:
        expected = self._logps(model, separate)
        with self._accelerator.autocast():
            limit = rounding_limit(self._causal_lm(model), lambda: self._logps(model, separate), expected)
        try:
            difference = (self._logps(model, packed) - expected).abs().mean().item()
            fault = "" if difference <= limit else f"log-probabilities differ by {difference:.2g}"
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, ValueError, TypeError, LookupError, AttributeError) as error:
            fault = f"{type(error).__name__}: {error}"
        if self._on_any_process(bool(fault)):
            self._shares_prompts = False
            logger.warning(
                "Sharing the prompt is not exact for this model (%s), so each answer gets a row of its own.",
                fault or "found on another process",
            )

    def _logps(self, model: nn.Module, layout: Layout) -> Tensor:
        """(answer tokens,) their log-probabilities in evaluation mode, each plus any balancing loss of the experts."""
        router = {"output_router_logits": True} if self._trainer.aux_loss_enabled else {}
        was_training = model.training
        model.eval()
        try:
            with torch.no_grad(), self._accelerator.autocast(), _laid_out(self._causal_lm(model), layout):
                output = model(**layout.inputs, **router, fused_lm_head=True)
                return output.log_probs[layout.scored] + (output.aux_loss if router else 0)
        finally:
            model.train(was_training)

    def _on_any_process(self, condition: bool) -> bool:
        return bool(self._accelerator.gather(torch.tensor([int(condition)], device=self._accelerator.device)).any())

    def _causal_lm(self, model: nn.Module) -> PreTrainedModel:
        return causal_lm(self._accelerator.unwrap_model(model))


def move_padding_right(batch: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The batch's `TOKEN_INPUTS`, with each row's padding moved to its end."""
    order = (batch["attention_mask"] == 0).to(torch.uint8).argsort(dim=1, stable=True)
    return {name: batch[name].gather(1, order) for name in TOKEN_INPUTS}


def _backbone_named(model: PreTrainedModel) -> AbstractContextManager[None]:
    """Inside this block, `model.base_model` is the stack under the LM head, which TRL's fused head calls."""
    if model.base_model is backbone(model):
        return nullcontext()
    return swapped_attributes(model, base_model_prefix="_backbone", _backbone=backbone(model))


def _laid_out(model: PreTrainedModel, layout: Layout) -> AbstractContextManager[None]:
    """Inside this block, a call of TRL's fused LM head runs `layout`, and answers in the batch's own shape."""
    plain_forward = model.forward

    def keep_sources(_module: nn.Module, _args: object, output: ModelOutput) -> None:
        """The head gets one row, of only the hidden states that predict an answer token."""
        states = output.last_hidden_state.flatten(0, 1)
        output.last_hidden_state = states.index_select(0, layout.sources.to(states.device))[None]

    def forward(*args: Any, **kwargs: Any) -> ModelOutput:
        if not kwargs.get("fused_lm_head"):
            return plain_forward(*args, **kwargs)
        with ExitStack() as stack:
            stack.enter_context(model.base_model.register_forward_hook(keep_sources))
            if layout.packing is not None:
                stack.enter_context(layout.packing.packed_backbone(model.base_model))
                stack.enter_context(Mixers(model).diverted())
            output = plain_forward(**kwargs | layout.inputs | {"shift_labels": layout.targets[None]})
        # Put each token's results back where the batch has that token.
        for name in _PER_TOKEN_OUTPUTS:
            values = getattr(output, name)
            if values is not None:
                scored = layout.scored.to(values.device)
                output[name] = values.new_zeros(scored.shape).masked_scatter(scored, values)
        return output

    return replaced_forward(model, forward)
