"""A token classifier that has learned where a text's faults lie, as a reward."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from transformers import PreTrainedTokenizerBase

from ..data.encoding import Encoder
from ..data.errors import count_and_warn
from ..data.messages import as_content
from ..data.padding import Padder, pad_id_of
from ..data.truncation import fit_spans
from ..models.loading import load_config, longest_input, span_kinds, tokenizer_of
from ..records import Content, Model, Row, Span
from .frozen import load_frozen, move_to_accelerator
from .protocol import DenseReward, model_texts, template_columns


class _Word(NamedTuple):
    start: int
    end: int
    """Offsets in the completion's text."""
    tokens: range
    """Positions in the span model's input."""


class _Input(NamedTuple):
    """A prompt and its completion, as the span model reads them."""

    ids: list[int]
    words: list[_Word]


class SpanModel(DenseReward):
    """Penalises each word by the probability that it lies in a fault.

        reward(word) = -(mean over the word's tokens of: sum over kinds k of weights[k] * P(token is in a fault of k))

    The model is one that `ValueTrainer` made from rows with marked spans.

    Args:
        model: A folder or Hub id, or a loaded model with its `tokenizer`.
        weights: The penalty for a certain fault of each kind, where it is not 1. A negative weight gives a reward.
        tokenizer: By default, the one that is saved with the model.
        max_length: The most tokens to read; by default, the model's context. A long prompt loses its start, and a
            completion that still does not fit gets None.
        batch_size: Texts in one forward pass.

    Example:
        reward = SpanModel("runs/value_model", weights={"Irrelevant": 0.5})
    """

    reach = "span"

    def __init__(
        self,
        model: str | Path | Model,
        *,
        weights: Mapping[str, float] | None = None,
        tokenizer: PreTrainedTokenizerBase | None = None,
        max_length: int | None = None,
        batch_size: int = 8,
    ) -> None:
        config = load_config(str(model)) if isinstance(model, str | Path) else model.config
        kinds = span_kinds(config)
        weights = weights or {}
        if not kinds:
            raise ValueError(f"{config.name_or_path or 'This'} is no span model. Train one on rows with spans.")
        if unknown := set(weights) - set(kinds):
            raise ValueError(f"weights names {min(unknown)!r}, and the model's kinds are {', '.join(kinds)}.")
        if batch_size < 1:
            raise ValueError("batch_size must be 1 or more.")

        tokenizer = tokenizer or tokenizer_of(model)
        if isinstance(model, str | Path):
            model = load_frozen(model, "token_classification", torch.float32)
        self._model = model.eval()
        # Class 0 is "in no span", and the kinds follow.
        self._class_rewards = -torch.tensor([0.0, *(weights.get(kind, 1.0) for kind in kinds)])
        self._encoder = Encoder(tokenizer)
        self._padder = Padder(pad_id_of(tokenizer))
        self._max_length = max_length or longest_input(config, tokenizer)
        self._batch_size = batch_size
        self._counts: Counter[str] = Counter()

    def __call__(
        self,
        *,
        prompts: Sequence[Content],
        completions: Sequence[Content] | None = None,
        completion_texts: Sequence[str] | None = None,
        **columns: object,
    ) -> list[list[Span] | None]:
        """For each completion, a span for each word; or None if the completion is too long to read."""
        texts = model_texts(completions, completion_texts)
        inputs = self._encode(prompts, texts, template_columns(columns, len(texts)))
        rewards: list[list[Span] | None] = [[] if row in inputs else None for row in range(len(texts))]

        # Rows of like length share a batch.
        order = sorted((row for row in inputs if inputs[row].words), key=lambda row: len(inputs[row].ids))
        for start in range(0, len(order), self._batch_size):
            batch = order[start : start + self._batch_size]
            for row, token_rewards in zip(batch, self._token_rewards([inputs[row].ids for row in batch]), strict=True):
                rewards[row] = [
                    Span(word.start, word.end, sum(token_rewards[token] for token in word.tokens) / len(word.tokens))
                    for word in inputs[row].words
                ]
        return rewards

    def _encode(self, prompts: Sequence[Content], texts: Sequence[str], rows: Sequence[Row]) -> dict[int, _Input]:
        """The inputs of the completions that can be read whole, by their positions in the batch."""
        places = [[word.span() for word in re.finditer(r"\S+", text)] for text in texts]
        marked = [
            self._encoder.spans(as_content(prompt, "prompt"), text, words, row)
            for prompt, text, words, row in zip(prompts, texts, places, rows, strict=True)
        ]
        inputs = {}
        counts: Counter[str] = Counter()
        for row, tokens in enumerate(self._encoder.tokenize(marked)):
            cuts: Counter[str] = Counter()
            ids, ranges = fit_spans(tokens, self._max_length, self._encoder.bos_count(tokens.ids), cuts)
            # The first range is the whole completion, and one for each word follows.
            first, stop = tokens.ranges[0]
            if len(ranges[0]) < stop - first:
                counts["scored None, as the completion does not fit"] += 1
                continue
            counts += cuts
            words = [_Word(*place, positions) for place, positions in zip(places[row], ranges[1:], strict=True)]
            # A tokenizer may drop a word of control characters, which then has no token to score.
            inputs[row] = _Input(ids, [word for word in words if word.tokens])
        count_and_warn(f"SpanModel(max_length={self._max_length})", self._counts, counts)
        return inputs

    @torch.no_grad()
    def _token_rewards(self, ids: list[list[int]]) -> list[list[float]]:
        """Each token's expected reward under the model's class probabilities."""
        move_to_accelerator(self._model)
        inputs = {name: tensor.to(self._model.device) for name, tensor in self._padder.inputs(ids).items()}
        probabilities = self._model(**inputs).logits.float().cpu().softmax(-1)
        return (probabilities @ self._class_rewards).tolist()
