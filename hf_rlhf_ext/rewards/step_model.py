"""A value model as a reward at the end of each step."""

import operator
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoTokenizer, PreTrainedTokenizerBase

from ..data.encoding import Encoder, Padder, fit_steps, fit_whole, pad_id_of
from ..data.errors import count_and_warn
from ..data.messages import as_content
from ..models.layers import causal_lm, swapped_attributes
from ..models.loading import (
    is_bare_adapter,
    is_value_model,
    load_config,
    load_model,
    load_with_its_head,
    longest_input,
    saved_separator,
    span_kinds,
    task_of,
    unsharded_loading,
)
from ..records import Content, Model, Row, Span
from ..terminal import get_logger
from .classifier import move_to_accelerator
from .protocol import DenseReward, template_columns, texts_of

logger = get_logger(__name__)

_REDUCTIONS: dict[str, Callable[[float, float], float]] = {"min": min, "product": operator.mul}


class StepModel(DenseReward):
    """Rewards each step of a completion on its last token, with a model from `ValueTrainer`.

    The model gives each step a value from 0 to 1, and a completion is worth their minimum or product. A step's reward
    is how it changes that worth: the first earns its own value, and a later one loses what it takes away. So the
    rewards add up to the scalar form, and writing one more step never raises it.

    Args:
        model: A folder or Hub id, or a loaded token- or sequence-classification model with its `tokenizer`.
        reduce: "min" or "product".
        step_separator: By default, the one saved with the model.
        max_length: By default, what the model reads. A step that ends past it has the value 0.
        batch_size: Texts in one forward pass.
    """

    def __init__(
        self,
        model: str | Model,
        *,
        reduce: str = "min",
        tokenizer: PreTrainedTokenizerBase | None = None,
        step_separator: str | None = None,
        max_length: int | None = None,
        batch_size: int = 8,
    ) -> None:
        if reduce not in _REDUCTIONS:
            raise ValueError(f'reduce is {reduce!r}; expected "min" or "product".')
        if step_separator == "" or batch_size < 1:
            raise ValueError("step_separator must not be empty, and batch_size must be 1 or more.")
        name = str(model) if isinstance(model, str | Path) else model.config.name_or_path
        if isinstance(model, str | Path) and is_bare_adapter(name):  # its config says too little, so ask the model
            with unsharded_loading():
                model = load_with_its_head(name)
        config, is_name = (load_config(name), True) if isinstance(model, str | Path) else (model.config, False)
        architecture = (config.architectures or [config.model_type])[0] if is_name else type(causal_lm(model)).__name__
        if (task := task_of(architecture)) is None:
            raise ValueError(
                f"{name or 'This'} is a {architecture}, which has no value head. Train one with ValueTrainer."
            )
        if task == "sequence_classification" and config.num_labels == 1 and not is_value_model(config):
            raise ValueError(
                f"{name or 'This'} is a reward model, whose scores are not values from 0 to 1. Give it as a reward of "
                "its own (--reward_model_name_or_path), or train a step model with ValueTrainer."
            )
        if span_kinds(config):
            raise ValueError(f"{name or 'This'} marks spans, and values no steps. Use it as a SpanModel.")
        self.step_separator = step_separator or saved_separator(config)
        if isinstance(model, str | Path):
            with unsharded_loading():
                model = load_model(name, task=task, config=config).requires_grad_(False)
        self._model, self._reduce, self._batch_size = model.eval(), reduce, batch_size
        tokenizer = tokenizer or AutoTokenizer.from_pretrained(name)
        self._max_length = max_length or longest_input(config, tokenizer)
        self._per_step = task == "token_classification"
        self._encoder, self._padder = Encoder(tokenizer), Padder(pad_id_of(tokenizer), "right", None)
        self._cut: Counter[str] = Counter()
        self._pad_id = pad_id_of(tokenizer)

    def __call__(
        self,
        *,
        prompts: Sequence[Any],
        completions: Sequence[Any] | None = None,
        completion_texts: Sequence[str] | None = None,
        **columns: Any,
    ) -> list[list[Span]]:
        rewards, own = [], {name: columns.get(name) for name in ("tools", "chat_template_kwargs")}
        for steps in self.step_values(prompts, texts_of(completions, completion_texts), **own):
            worth = list(accumulate((step.score for step in steps), _REDUCTIONS[self._reduce]))
            changes = map(operator.sub, worth, [0.0, *worth])
            rewards.append([step._replace(score=change) for step, change in zip(steps, changes, strict=True)])
        return rewards

    def step_values(self, prompts: Sequence[Any], texts: Sequence[str], **columns: Any) -> list[list[Span]]:
        """Each step of each text that is not blank, with the model's own value for it."""
        found: list[list[Span]] = [[] for _ in texts]
        unread, rows = 0, template_columns(columns, len(texts))
        order = sorted(range(len(texts)), key=lambda row: len(str(prompts[row])) + len(texts[row]))
        for batch in self._batches([row for row in order if any(self._step_spans(texts[row]))]):
            ids, ends = zip(*(self._steps(prompts[row], texts[row], rows[row]) for row in batch), strict=True)
            token_values = self._values(ids) if self._per_step else None
            for index, row in enumerate(batch):
                steps = [step for step in zip(self._step_spans(texts[row]), ends[index], strict=True) if step[0]]
                read = [(span, token) for span, token in steps if token is not None]
                if token_values is not None:
                    values = token_values[index, [token for _, token in read]].tolist()
                else:
                    prefixes = [texts[row][: span[1]] for span, _ in read]
                    values = self._whole_values([prompts[row]] * len(read), prefixes, [rows[row]] * len(read))
                known = dict(zip((span for span, _ in read), values, strict=True))
                found[row] = [Span(span[0], span[1], known.get(span, 0.0)) for span, _ in steps]
                unread += len(read) < len(steps)
        if unread:
            logger.warning(
                f"StepModel reads {self._max_length} tokens: in {unread} of {len(texts)} completions, "
                "the steps past that have the value 0."
            )
        return found

    def _step_spans(self, text: str) -> Iterator[tuple[int, ...]]:
        """Where each step starts and ends, less the white space around it; nothing for a blank one."""
        start = 0
        for step in text.split(self.step_separator):
            yield (start + len(step) - len(step.lstrip()), start + len(step.rstrip())) if step.strip() else ()
            start += len(step) + len(self.step_separator)

    def _steps(self, prompt: Content, text: str, row: Row) -> tuple[list[int], list[int | None]]:
        """The ids, and the token on which each step ends, as `StepCollator` gives them in training."""
        separator, counts = self.step_separator, Counter[str]()
        marked = self._encoder.steps(as_content(prompt, "prompt"), text.split(separator), separator, row)
        (tokens,) = self._encoder.tokenize([marked])
        window, ends = fit_steps(tokens, self._max_length, self._encoder.bos_count(tokens.ids))
        window.count(len(tokens.ids), counts)
        count_and_warn(f"StepModel(max_length={self._max_length})", self._cut, counts)
        return window.of(tokens.ids), ends

    def _whole_values(self, prompts: Sequence[Any], answers: Sequence[str], rows: Sequence[Row]) -> list[float]:
        """A model of whole trajectories values a step by the text up to it, as `ValueCollator` encodes it."""
        encoder = self._encoder
        texts = [
            encoder.completion(as_content(prompt, "prompt"), answer, row, eos=False)
            for prompt, answer, row in zip(prompts, answers, rows, strict=True)
        ]
        ids = [
            fit_whole(tokens, encoder.closing, self._max_length, encoder.bos_count(tokens.ids), Counter())
            for tokens in encoder.tokenize(texts)
        ]
        return [value for batch in self._batches(ids) for value in self._values(batch).tolist()]

    def _batches(self, items: list[Any]) -> list[list[Any]]:
        return [items[start : start + self._batch_size] for start in range(0, len(items), self._batch_size)]

    @torch.no_grad()
    def _values(self, ids: Sequence[list[int]]) -> Tensor:
        """The expected class, with class 0 as 0 and the last as 1: for two classes, the chance of being right."""
        move_to_accelerator(self._model)
        inputs = {name: x.to(self._model.device) for name, x in self._padder.inputs(list(ids), positions=False).items()}
        # A decoder's head finds a row's last token by this id.
        with swapped_attributes(self._model.config.get_text_config(), pad_token_id=self._pad_id):
            logits = self._model(**inputs).logits.float().cpu()
        if logits.shape[-1] == 1:
            return logits[..., 0].sigmoid() if self._per_step else logits[..., 0].clamp(0, 1)
        return (logits.softmax(-1) * torch.linspace(0, 1, logits.shape[-1])).sum(-1).clamp(max=1)
