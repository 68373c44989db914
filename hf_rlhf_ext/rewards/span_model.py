"""A model that has learned where a text's faults lie, as a reward."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedTokenizerBase

from ..data.encoding import Encoder, Padder, fit_spans, pad_id_of
from ..data.errors import count_and_warn
from ..data.messages import as_content
from ..models.loading import load_config, load_with_its_head, longest_input, span_kinds, tokenizer_of, unsharded_loading
from ..records import Model, Span
from .classifier import move_to_accelerator
from .protocol import DenseReward, template_columns, texts_of


class SpanModel(DenseReward):
    """Fines each word by the chance that it lies in a fault, with a model that `ValueTrainer` made from marked spans.

    Args:
        model: A folder or Hub id, or a loaded model with its `tokenizer`.
        weights: The fine for a sure fault of each kind, where it is not 1. A negative one pays.
        max_length: By default, what the model reads. A word past it gets the largest fine, so no fault hides there.
        batch_size: Texts in one forward pass.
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
        if not (kinds := span_kinds(config)):
            raise ValueError(f"{config.name_or_path or 'This'} is no span model. Train one on rows with spans.")
        if unknown := set(weights or ()) - set(kinds):
            raise ValueError(f"weights names {min(unknown)!r}, and the model's kinds are {', '.join(kinds)}.")
        if batch_size < 1:
            raise ValueError("batch_size must be 1 or more.")
        tokenizer = tokenizer or tokenizer_of(model)
        with unsharded_loading():
            self._model = (load_with_its_head(model) if isinstance(model, str | Path) else model).eval()
        self._scores = -torch.tensor([0.0, *((weights or {}).get(kind, 1.0) for kind in kinds)])
        self._encoder, self._padder = Encoder(tokenizer), Padder(pad_id_of(tokenizer))
        self._max_length, self._batch_size = max_length or longest_input(config, tokenizer), batch_size
        self._cut: Counter[str] = Counter()

    @torch.no_grad()
    def __call__(
        self,
        *,
        prompts: Sequence[Any],
        completions: Sequence[Any] | None = None,
        completion_texts: Sequence[str] | None = None,
        **columns: Any,
    ) -> list[list[Span]]:
        move_to_accelerator(self._model)
        texts, encoder, counts = texts_of(completions, completion_texts), self._encoder, Counter[str]()
        words = [[word.span() for word in re.finditer(r"\S+", text)] for text in texts]
        rows = zip(prompts, texts, words, template_columns(columns, len(texts)), strict=True)
        marked = [encoder.spans(as_content(prompt, "prompt"), text, own, row) for prompt, text, own, row in rows]
        fitted = [fit_spans(x, self._max_length, encoder.bos_count(x.ids), counts) for x in encoder.tokenize(marked)]
        count_and_warn(f"SpanModel(max_length={self._max_length})", self._cut, counts)

        rewards: list[list[Span]] = [[] for _ in texts]
        order = sorted((row for row, own in enumerate(words) if own), key=lambda row: len(fitted[row][0]))
        for batch in (order[start : start + self._batch_size] for start in range(0, len(order), self._batch_size)):
            inputs = self._padder.inputs([fitted[row][0] for row in batch])
            logits = self._model(**{name: x.to(self._model.device) for name, x in inputs.items()}).logits
            for row, scores in zip(batch, (logits.float().cpu().softmax(-1) @ self._scores).tolist(), strict=True):
                for word, tokens in zip(words[row], fitted[row][1][1:], strict=True):
                    score = sum(scores[token] for token in tokens) / len(tokens) if tokens else self._scores.min()
                    rewards[row].append(Span(*word, float(score)))
        return rewards
