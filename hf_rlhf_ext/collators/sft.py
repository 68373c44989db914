"""Batches for supervised fine-tuning, and the checks that a model gives the same loss in each of their layouts."""

from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import compress, pairwise, repeat
from typing import Any

import torch
from datasets import Dataset
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from ..data.encoding import make_labels
from ..data.errors import DataError, Dropped, RowError
from ..data.messages import as_content, as_messages, as_turns, joined
from ..data.padding import IGNORE
from ..data.values import as_segments, as_text
from ..models.loading import has_loaded_weights
from ..models.sharding import gather_weights
from ..records import Content, Message, Model, Row, Rows, TextWithSpans, Tokens
from .base import IDS, Collator

_FIRST, _OTHER, _SECOND = [3, 4, 5, 6, 7], [11, 12, 13, 14, 15], [8, 9, 10]


class SFTCollator(Collator):
    """Gives `input_ids`, `attention_mask`, `position_ids` and `labels`, for a causal LM under a stock `Trainer`.

    Rows hold `text`, `messages`, `prompt` + `completion`, `segments`, or `input_ids` with optional `labels`.

    Args:
        completion_only_loss: In `prompt` + `completion` rows, no loss on the prompt.
        assistant_only_loss: In chats, loss on the assistant's turns alone.
        padding_free: Lay each batch out as one row. Needs `model`, which is checked once to keep rows apart.
        skip_unused_logits: Have the model run its LM head only where a target is predicted. The loss is the same, but
            `logits` no longer line up with `labels`, so nothing else may read them. Needs `model`.
        padding_side: `left` or `right`; by default the tokenizer's.
    """

    _formats = "text, messages, prompt + completion, or segments"

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        max_length: int | None = None,
        *,
        completion_only_loss: bool = True,
        assistant_only_loss: bool = True,
        padding_free: bool = False,
        skip_unused_logits: bool = False,
        model: Model | None = None,
        padding_side: str | None = None,
        pad_to_multiple_of: int | None = None,
    ) -> None:
        super().__init__(tokenizer, max_length, padding_side=padding_side, pad_to_multiple_of=pad_to_multiple_of)
        self._completion_only_loss, self._assistant_only_loss = completion_only_loss, assistant_only_loss
        self._padding_free, self._skip_unused_logits = padding_free, skip_unused_logits
        if skip_unused_logits and model is None:
            raise DataError("skip_unused_logits=True needs model=, to check that it then gives the same loss.")
        if padding_free and model is None:
            raise DataError("padding_free=True needs model=, to check that its rows cannot see each other.")
        if skip_unused_logits and has_loaded_weights():
            require_same_loss(model)
        if padding_free and has_loaded_weights():
            require_isolation(model)

    def _texts(self, row: Row) -> list[TextWithSpans] | None:
        if "segments" in row:
            return [self._encoder.segments(as_segments(row["segments"]))]
        if "prompt" in row and "completion" in row:
            return [self._completion(row)]
        if "messages" in row:
            return [self._chat(as_messages(row["messages"], "messages"), row)]
        if "text" in row:
            text = as_text(row["text"], "text")
            return [self._encoder.segments([(text, bool(text))])]
        return None

    def _conversations(self, row: Row) -> list[Content]:
        if not (self._completion_only_loss and self._assistant_only_loss and {"prompt", "completion"} <= row.keys()):
            return []
        return [joined(as_content(row["prompt"], "prompt"), as_content(row["completion"], "completion"))]

    def _completion(self, row: Row) -> TextWithSpans:
        prompt, completion = as_content(row["prompt"], "prompt"), as_content(row["completion"], "completion")
        if isinstance(prompt, str) and isinstance(completion, str):
            return self._encoder.segments([(prompt, not self._completion_only_loss), (completion, True)])
        if self._completion_only_loss:
            chat = self._encoder.completion(prompt, completion, row)
            return chat if self._assistant_only_loss or not chat.ranges else _marked_from(chat, chat.ranges[0][0])
        return self._chat(as_turns(prompt, "user") + as_turns(completion, "assistant"), row)

    def _chat(self, messages: list[Message], row: Row) -> TextWithSpans:
        if self._assistant_only_loss:
            return self._encoder.chat(messages, row)
        return _marked_from(self._encoder.chat(messages, row, start=len(messages)), 0)

    def _kept(self, row: Row, tokens: list[Tokens], counts: Counter[str]) -> Row:
        ids, labels = (tokens[0].ids, make_labels(*tokens[0])) if tokens else self._given(row)
        packed = {} if tokens else _positions(row)
        if packed:  # nothing predicts the first token of each of the rows that were packed
            labels = [
                label if position else IGNORE for label, position in zip(labels, packed["position_ids"], strict=True)
            ]
        first = next((index for index, label in enumerate(labels) if label != IGNORE), None)
        if first is None:
            raise Dropped("no token to train on")
        window = self._window(ids, first, first)
        window.count(len(ids), counts)
        return {name: window.of(items) for name, items in {"input_ids": ids, "labels": labels, **packed}.items()}

    def _features(self, rows: Rows) -> dict[str, Any]:
        columns = (
            rows.column_names
            if isinstance(rows, Dataset)
            else {key for row in rows if isinstance(row, Mapping) for key in row}
        )
        is_packed = "seq_lengths" in columns or "position_ids" in columns
        return super()._features(rows) | ({"position_ids": IDS} if is_packed else {})

    def _given(self, row: Row) -> tuple[list[int], list[int]]:
        """The ids and labels of a row that was tokenised before, by `prepare` or in TRL's columns."""
        ids = row["input_ids"]
        labels: list[int] = row.get("labels") or ids
        masks = {"attention_mask": True, "completion_mask": self._completion_only_loss}
        masks["assistant_masks"] = self._assistant_only_loss
        for name in ("labels", "position_ids", *masks):
            if name in row and (not isinstance(row[name], list) or len(row[name]) != len(ids)):
                raise RowError("is not a list as long as input_ids", name)
        for name in (name for name, applies in masks.items() if applies and name in row):
            labels = [label if keep else IGNORE for label, keep in zip(labels, row[name], strict=True)]
        if 0 in row.get("attention_mask", ()):
            real = [index for index, keep in enumerate(row["attention_mask"]) if keep]
            ids, labels = [ids[index] for index in real], [labels[index] for index in real]
        return ids, [IGNORE, *labels[1:]]

    def _batch(self, rows: list[Row]) -> dict[str, Any]:
        ids, labels = ([part for row in rows for part in _unpacked(row, name)] for name in ("input_ids", "labels"))
        if self._padding_free:
            # transformers finds the rows in `position_ids` only where there is no attention mask and no cache.
            batch: dict[str, Any] = self._padder.packed(ids, labels) | {"use_cache": False}
        else:
            batch = self._padder.inputs(ids, positions=True) | {"labels": self._padder.pad(labels, IGNORE)}
        return batch | used_logits(batch["labels"]) if self._skip_unused_logits else batch


def _positions(row: Row) -> dict[str, list[int]]:
    """Of a row from `trl.pack_dataset`. `Trainer` would remove its `seq_lengths`, so `prepare` writes these."""
    positions = row.get("position_ids") or [
        position for length in row.get("seq_lengths", ()) for position in range(length)
    ]
    if positions and len(positions) != len(row["input_ids"]):
        raise RowError("does not add up to the length of input_ids", "seq_lengths")
    real = list(compress(positions, row.get("attention_mask") or repeat(1)))
    return {"position_ids": real} if 0 in real[1:] else {}


def _unpacked(row: Row, name: str) -> list[list[int]]:
    starts = [index for index, position in enumerate(row.get("position_ids", ())) if index and not position]
    return [row[name][start:end] for start, end in pairwise([0, *starts, len(row[name])])]


def _marked_from(text: TextWithSpans, start: int) -> TextWithSpans:
    return text._replace(ranges=[(start, len(text.text))])


def require_isolation(model: Model) -> None:
    """Changes one row, and compares the next row's logits with how far they move when the two are a single text."""
    refusal = f"{type(model).__name__} does not keep the rows of a padding-free batch apart"
    try:
        with probing(model):
            leak = _influence(model, [*range(len(_FIRST)), *range(len(_SECOND))])
            unrestrained = _influence(model, [*range(len(_FIRST) + len(_SECOND))])
    except TypeError as error:
        raise DataError(f"{refusal} ({error}). Use padding_free=False.") from error
    # Not zero: mixtures of experts round differently when other tokens take other routes.
    if not leak <= max(1e-3, 4 * torch.finfo(model.dtype).eps) * unrestrained:
        raise DataError(f"{refusal}: one row moved the logits of another by {leak:.1e}. Use padding_free=False.")


@contextmanager
def probing(model: Model) -> Iterator[None]:
    """Evaluation mode, in a form that can run before `Trainer` has placed the model. Afterwards it is as it was."""
    modes, attention = [(module, module.training) for module in model.modules()], model.config._attn_implementation
    try:
        model.eval()
        if "flash" in str(attention):  # which runs only on a GPU, in 16 bits, and finds the rows in the same way
            model.config._attn_implementation = "eager"
        with gather_weights(model):
            yield
    finally:
        if "flash" in str(attention):
            model.config._attn_implementation = attention
        for module, training in modes:
            module.training = training


@torch.no_grad()
def _influence(model: Model, positions: list[int]) -> float:
    def logits(first: list[int]) -> torch.Tensor:
        ids, position_ids = (torch.tensor([row], device=model.device) for row in (first + _SECOND, positions))
        return model(input_ids=ids, position_ids=position_ids, use_cache=False).logits[0, len(first) :].float()

    return (logits(_FIRST) - logits(_OTHER)).abs().max().item()


def used_logits(labels: Tensor) -> dict[str, Tensor]:
    """The model's arguments for the positions that predict a target in any row of `labels` (batch, tokens)."""
    positions = (labels[:, 1:] != IGNORE).any(0).nonzero()[:, 0]
    return {"logits_to_keep": positions, "shift_labels": labels[:, positions + 1]}


@torch.no_grad()
def require_same_loss(model: Model) -> None:
    ids = torch.arange(3, 11, device=model.device)[None]
    batch: dict[str, Any] = {"input_ids": ids, "labels": ids.masked_fill(ids % 3 == 0, IGNORE), "use_cache": False}
    with probing(model):
        expected = model(**batch).loss
        try:
            is_same = torch.isclose(model(**batch, **used_logits(batch["labels"])).loss, expected, rtol=1e-2)
        except (TypeError, ValueError, RuntimeError):
            is_same = torch.tensor(False)
    if not is_same:
        raise DataError(f"{type(model).__name__} cannot leave out unused logits. Use skip_unused_logits=False.")
