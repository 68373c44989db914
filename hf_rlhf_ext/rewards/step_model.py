"""A value model as a reward at the end of each step: a process reward model."""

import operator
from collections import Counter
from collections.abc import Callable, Sequence
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor
from transformers import AutoTokenizer, PreTrainedConfig, PreTrainedTokenizerBase

from ..data.encoding import Encoder
from ..data.errors import count_and_warn
from ..data.messages import as_content
from ..data.padding import Padder, pad_id_of
from ..data.truncation import fit_steps, fit_whole
from ..models.layers import causal_lm, swapped_attributes
from ..models.loading import (
    Task,
    is_bare_adapter,
    is_value_model,
    load_config,
    longest_input,
    saved_separator,
    span_kinds,
    task_of,
)
from ..records import Content, Model, Row, Span
from .frozen import load_frozen, move_to_accelerator
from .protocol import DenseReward, model_texts, template_columns

Item = TypeVar("Item")

_REDUCTIONS: dict[str, Callable[[float, float], float]] = {"min": min, "product": operator.mul}
_TOO_LONG = "scored None, as the completion does not fit"


class _Step(NamedTuple):
    start: int
    end: int
    """Offsets in the completion's text, without the white space around the step."""
    last_token: int
    """A position in the step model's input."""


class _Input(NamedTuple):
    """A prompt and its completion, as the step model reads them."""

    ids: list[int]
    steps: list[_Step]


class StepModel(DenseReward):
    """Rewards each step of a completion on the step's last token, with a model from `ValueTrainer`.

    The model gives each step a value from 0 to 1. A completion is worth the minimum or the product of those values
    (Lightman et al., 2023, "Let's Verify Step by Step"), and a step's reward is the change that it makes to that worth:

        worth[k] = reduce(value[1], ..., value[k]), with worth[0] = 0
        reward[k] = worth[k] - worth[k - 1]

    So the rewards add up to the completion's worth, and writing one more step never raises it.

    Args:
        model: A folder or Hub id, or a loaded token- or sequence-classification model with its `tokenizer`.
        reduce: "min" or "product".
        tokenizer: By default, the one that is saved with the model.
        step_separator: The text between two steps. By default, the one that is saved with the model.
        max_length: The most tokens to read; by default, the model's context. A completion with a step that ends past
            this length gets None.
        batch_size: Texts in one forward pass.

    Example:
        With the values 0.9, 0.4 and 0.8, the rewards under "min" are 0.9, -0.5 and 0.
    """

    def __init__(
        self,
        model: str | Path | Model,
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
        if isinstance(model, str | Path) and is_bare_adapter(name):
            model = load_frozen(name, "sequence_classification")  # only the loaded model shows which head it has
        if isinstance(model, str | Path):
            config = load_config(name)
            task = _check_head(name, config, (config.architectures or [config.model_type])[0])
            model = load_frozen(name, task, torch.float32)
        else:
            config = model.config
            task = _check_head(name, config, type(causal_lm(model)).__name__)

        tokenizer = tokenizer or AutoTokenizer.from_pretrained(name)
        self.step_separator = step_separator or saved_separator(config)
        self._model = model.eval()
        self._values_each_token = task == "token_classification"
        self._reduce = reduce
        self._batch_size = batch_size
        self._max_length = max_length or longest_input(config, tokenizer)
        self._encoder = Encoder(tokenizer)
        self._padder = Padder(pad_id_of(tokenizer))
        self._counts: Counter[str] = Counter()

    def __call__(
        self,
        *,
        prompts: Sequence[Content],
        completions: Sequence[Content] | None = None,
        completion_texts: Sequence[str] | None = None,
        **columns: object,
    ) -> list[list[Span] | None]:
        """For each completion, a span with each step's reward; or None if the completion is too long to read."""
        texts = model_texts(completions, completion_texts)
        all_steps = self._step_values(prompts, texts, template_columns(columns, len(texts)))
        return [None if steps is None else self._as_rewards(steps) for steps in all_steps]

    def _as_rewards(self, steps: list[Span]) -> list[Span]:
        worth = [0.0, *accumulate((step.score for step in steps), _REDUCTIONS[self._reduce])]
        return [Span(step.start, step.end, worth[k + 1] - worth[k]) for k, step in enumerate(steps)]

    def step_values(
        self, prompts: Sequence[Content], texts: Sequence[str], **columns: object
    ) -> list[list[Span] | None]:
        """The model's value for each step, before the values are turned into rewards.

        Args:
            prompts: Text or messages, for each completion.
            texts: The completions.
            columns: `tools` and `chat_template_kwargs`, each with an entry for each completion.

        Returns:
            For each completion, a span for each step that is not blank; or None if it is too long to read.
        """
        return self._step_values(prompts, texts, template_columns(columns, len(texts)))

    def _step_values(
        self, prompts: Sequence[Content], texts: Sequence[str], rows: Sequence[Row]
    ) -> list[list[Span] | None]:
        results: list[list[Span] | None] = [None] * len(texts)
        inputs = {}
        # Rows of like length share a batch.
        for row in sorted(range(len(texts)), key=lambda row: len(str(prompts[row])) + len(texts[row])):
            if not any(step.strip() for step in texts[row].split(self.step_separator)):
                results[row] = []
            elif encoded := self._encode(prompts[row], texts[row], rows[row]):
                inputs[row] = encoded

        if self._values_each_token:
            for batch in self._batches(list(inputs)):
                for row, values in zip(batch, self._forward([inputs[row].ids for row in batch]), strict=True):
                    results[row] = [Span(start, end, float(values[token])) for start, end, token in inputs[row].steps]
        else:
            for row, encoded in inputs.items():
                results[row] = self._value_prefixes(prompts[row], texts[row], rows[row], encoded.steps)
        return results

    def _value_prefixes(self, prompt: Content, text: str, row: Row, steps: list[_Step]) -> list[Span] | None:
        """A model of whole trajectories values a step by the text up to the step's end."""
        prefixes = [text[: step.end] for step in steps]
        spans = []
        for step, value in zip(
            steps, self._whole_values([prompt] * len(steps), prefixes, [row] * len(steps)), strict=True
        ):
            if value is None:
                return None
            spans.append(Span(step.start, step.end, value))
        return spans

    def _encode(self, prompt: Content, text: str, row: Row) -> _Input | None:
        """Encode a completion as `StepCollator` does in training. None if a step ends past `max_length`."""
        pieces = text.split(self.step_separator)
        marked = self._encoder.steps(as_content(prompt, "prompt"), pieces, self.step_separator, row)
        (tokens,) = self._encoder.tokenize([marked])
        window, last_tokens = fit_steps(tokens, self._max_length, self._encoder.bos_count(tokens.ids))

        steps = []
        offset = 0
        for piece, last_token in zip(pieces, last_tokens, strict=True):
            if piece.strip():
                if last_token is None:
                    self._count(Counter([_TOO_LONG]))
                    return None
                indent = len(piece) - len(piece.lstrip())
                steps.append(_Step(offset + indent, offset + len(piece.rstrip()), last_token))
            offset += len(piece) + len(self.step_separator)

        cuts: Counter[str] = Counter()
        window.count(len(tokens.ids), cuts)
        self._count(cuts)
        return _Input(window.of(tokens.ids), steps)

    def _whole_values(
        self, prompts: Sequence[Content], texts: Sequence[str], rows: Sequence[Row]
    ) -> list[float | None]:
        """One value for each text, encoded as `ValueCollator` does in training. None for a text that does not fit."""
        encoder = self._encoder
        marked = [
            encoder.completion(as_content(prompt, "prompt"), text, row, eos=False)
            for prompt, text, row in zip(prompts, texts, rows, strict=True)
        ]
        inputs = {}
        for row, tokens in enumerate(encoder.tokenize(marked)):
            cuts: Counter[str] = Counter()
            ids = fit_whole(tokens, encoder.closing, self._max_length, encoder.bos_count(tokens.ids), cuts)
            if cuts["cut at the end"]:
                self._count(Counter([_TOO_LONG]))
            elif ids:
                inputs[row] = ids

        values: list[float | None] = [None] * len(texts)
        for batch in self._batches(list(inputs)):
            for row, value in zip(batch, self._forward([inputs[row] for row in batch]).tolist(), strict=True):
                values[row] = value
        return values

    def _batches(self, items: list[Item]) -> list[list[Item]]:
        return [items[start : start + self._batch_size] for start in range(0, len(items), self._batch_size)]

    def _count(self, counts: Counter[str]) -> None:
        count_and_warn(f"StepModel(max_length={self._max_length})", self._counts, counts)

    @torch.no_grad()
    def _forward(self, ids: list[list[int]]) -> Tensor:
        """Values from 0 to 1: (rows, tokens) from a token classifier, and (rows,) from a sequence classifier."""
        move_to_accelerator(self._model)
        inputs = {name: tensor.to(self._model.device) for name, tensor in self._padder.inputs(ids).items()}
        # A decoder's head finds a row's last token by the pad id.
        with swapped_attributes(self._model.config.get_text_config(), pad_token_id=self._padder.pad_id):
            logits = self._model(**inputs).logits.float().cpu()

        classes = logits.shape[-1]
        if classes == 1:  # a token classifier's single output is a logit, and a sequence classifier's is a regression
            return logits[..., 0].sigmoid() if self._values_each_token else logits[..., 0].clamp(0, 1)
        # The expected class, scaled from 0 to 1. With two classes, that is the probability of a correct step.
        return (logits.softmax(-1) * torch.linspace(0, 1, classes)).sum(-1).clamp(max=1)


def _check_head(name: str, config: PreTrainedConfig, architecture: str) -> Task:
    """Refuse a model whose outputs are not values from 0 to 1, and return the kind of head that it has."""
    name = name or "This"
    task = task_of(architecture)
    if task is None:
        raise ValueError(f"{name} is a {architecture}, which has no value head. Train one with ValueTrainer.")
    if task == "sequence_classification" and config.num_labels == 1 and not is_value_model(config):
        raise ValueError(
            f"{name} is a reward model, whose scores are not values from 0 to 1. Give it as a reward of "
            "its own (--reward_model_name_or_path), or train a step model with ValueTrainer."
        )
    if span_kinds(config):
        raise ValueError(f"{name} marks spans, and values no steps. Use it as a SpanModel.")
    return task
