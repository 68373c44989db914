"""Batches for supervised fine-tuning."""

from collections import Counter
from itertools import compress, pairwise

from transformers import PreTrainedTokenizerBase

from ..data.encoding import make_labels
from ..data.errors import DataError, Dropped, RowError
from ..data.messages import as_content, as_messages, as_turns, joined
from ..data.padding import IGNORE
from ..data.values import as_segments, as_text
from ..models.loading import has_loaded_weights
from ..records import Content, Message, Model, Row, Rows, TextWithSpans, Tokens
from .base import TOKEN_LIST, Batch, Collator, Features, column_names
from .model_checks import check_logits_can_be_skipped, check_rows_stay_apart, used_logits_arguments


class SFTCollator(Collator):
    """Makes batches for a causal LM: `input_ids`, `attention_mask`, `position_ids` and `labels`, each (batch, tokens).

    A row has `text`, `messages`, `prompt` and `completion`, `segments`, or `input_ids` with optional `labels`. The
    batches work under a stock `Trainer`.

    Args:
        tokenizer: The model's fast tokenizer.
        max_length: The most tokens in a row, or None for no limit.
        completion_only_loss: In rows of `prompt` and `completion`, put no loss on the prompt.
        assistant_only_loss: In chats, put loss only on the assistant's turns.
        padding_free: Lay each batch out as one row, with no `attention_mask`. This needs `model`.
        skip_unused_logits: Have the model run its LM head only where a target is predicted. The loss is the same, but
            the `logits` no longer line up with `labels`, so nothing else may read them. This needs `model`.
        model: The model that will be trained. It is run once on a few tokens, to check the two options above.
        padding_side: `left` or `right`. The default is the tokenizer's side.
        pad_to_multiple_of: Round the width of each batch up to a multiple of this.

    Example:
        >>> collator = SFTCollator(tokenizer, max_length=1024)
        >>> Trainer(model, args, train_dataset=collator.prepare(rows), data_collator=collator).train()
    """

    _expected_columns = "text, messages, prompt + completion, or segments"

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
        self._completion_only_loss = completion_only_loss
        self._assistant_only_loss = assistant_only_loss
        self._padding_free = padding_free
        self._skip_unused_logits = skip_unused_logits

        if skip_unused_logits and model is None:
            raise DataError("skip_unused_logits=True needs model=, to check that the model then gives the same loss.")
        if padding_free and model is None:
            raise DataError("padding_free=True needs model=, to check that the rows of a batch cannot see each other.")
        # Under FSDP, some processes have no weights until training starts, and so cannot run the checks.
        if skip_unused_logits and has_loaded_weights():
            check_logits_can_be_skipped(model)
        if padding_free and has_loaded_weights():
            check_rows_stay_apart(model)

    def _render(self, row: Row) -> list[TextWithSpans] | None:
        if "segments" in row:
            return [self._encoder.segments(as_segments(row["segments"]))]
        if "prompt" in row and "completion" in row:
            return [self._render_completion(row)]
        if "messages" in row:
            return [self._render_chat(as_messages(row["messages"], "messages"), row)]
        if "text" in row:
            text = as_text(row["text"], "text")
            is_trained = text != ""  # an empty text would train on EOS alone
            return [self._encoder.segments([(text, is_trained)])]
        return None

    def _render_completion(self, row: Row) -> TextWithSpans:
        prompt = as_content(row["prompt"], "prompt")
        completion = as_content(row["completion"], "completion")
        if isinstance(prompt, str) and isinstance(completion, str):
            return self._encoder.segments([(prompt, not self._completion_only_loss), (completion, True)])
        if not self._completion_only_loss:
            return self._render_chat(as_turns(prompt, "user") + as_turns(completion, "assistant"), row)

        chat = self._encoder.completion(prompt, completion, row)
        if self._assistant_only_loss or not chat.ranges:
            return chat
        return _mark_all_from(chat, start=chat.ranges[0][0])

    def _render_chat(self, messages: list[Message], row: Row) -> TextWithSpans:
        if self._assistant_only_loss:
            return self._encoder.chat(messages, row)
        # Starting past the last message spares the search for the assistant's turns.
        return _mark_all_from(self._encoder.chat(messages, row, start=len(messages)), start=0)

    def _sampled_conversations(self, row: Row) -> list[Content]:
        # The saved ids mark the completion alone, so they serve only where the loss is on the completion alone.
        trains_completion_alone = self._completion_only_loss and self._assistant_only_loss
        if not (trains_completion_alone and "prompt" in row and "completion" in row):
            return []
        return [joined(as_content(row["prompt"], "prompt"), as_content(row["completion"], "completion"))]

    def _prepare_row(self, row: Row, tokens: list[Tokens], counts: Counter[str]) -> Row:
        if tokens:
            columns = {"input_ids": tokens[0].ids, "labels": make_labels(tokens[0].ids, tokens[0].ranges)}
        else:
            columns = self._read_tokenised(row)

        first_target = next((index for index, label in enumerate(columns["labels"]) if label != IGNORE), None)
        if first_target is None:
            raise Dropped("no token to train on")
        window = self._choose_window(columns["input_ids"], prompt_length=first_target, needed_index=first_target)
        window.count(len(columns["input_ids"]), counts)
        return {name: window.of(values) for name, values in columns.items()}

    def _read_tokenised(self, row: Row) -> dict[str, list[int]]:
        """Return the ids and labels of a row that `prepare` or TRL has tokenised, and its positions if it is packed."""
        ids = row["input_ids"]
        for name in ("labels", "position_ids", "attention_mask", "completion_mask", "assistant_masks"):
            if name in row and (not isinstance(row[name], list) or len(row[name]) != len(ids)):
                raise RowError("is not a list as long as input_ids", name)

        labels = row.get("labels") or ids
        if self._completion_only_loss and "completion_mask" in row:
            labels = _ignore_where_zero(labels, row["completion_mask"])
        if self._assistant_only_loss and "assistant_masks" in row:
            labels = _ignore_where_zero(labels, row["assistant_masks"])
        if "attention_mask" in row:  # remove any padding
            ids = list(compress(ids, row["attention_mask"]))
            labels = list(compress(labels, row["attention_mask"]))
        labels = [IGNORE, *labels[1:]]  # nothing predicts a row's first token

        if positions := _packed_positions(row):
            # Nor does anything predict the first token of each of the rows that were packed.
            return {"input_ids": ids, "labels": _ignore_where_zero(labels, positions), "position_ids": positions}
        return {"input_ids": ids, "labels": labels}

    def _prepared_features(self, rows: Rows) -> Features:
        features = super()._prepared_features(rows)
        # `Trainer` would remove the `seq_lengths` of packed rows, so `prepare` keeps them as positions.
        if column_names(rows) & {"seq_lengths", "position_ids"}:
            features["position_ids"] = TOKEN_LIST
        return features

    def _build_batch(self, rows: list[Row]) -> Batch:
        ids = [part for row in rows for part in _unpack(row, "input_ids")]
        labels = [part for row in rows for part in _unpack(row, "labels")]
        batch: Batch = {}
        if self._padding_free:
            batch |= self._padder.packed(ids, labels)
            # transformers finds the rows in `position_ids` only where there is no attention mask and no cache.
            batch["use_cache"] = False
        else:
            batch |= self._padder.inputs(ids, positions=True)
            batch["labels"] = self._padder.pad(labels, IGNORE)
        if self._skip_unused_logits:
            batch |= used_logits_arguments(batch["labels"])
        return batch


def _mark_all_from(text: TextWithSpans, start: int) -> TextWithSpans:
    return text._replace(ranges=[(start, len(text.text))])


def _ignore_where_zero(labels: list[int], mask: list[int]) -> list[int]:
    return [label if keep else IGNORE for label, keep in zip(labels, mask, strict=True)]


def _packed_positions(row: Row) -> list[int]:
    """Return the positions of a row from `trl.pack_dataset`, or nothing if the row holds only one example."""
    positions = row.get("position_ids")
    if not positions:
        positions = [position for length in row.get("seq_lengths", ()) for position in range(length)]
    if positions and len(positions) != len(row["input_ids"]):
        raise RowError("does not add up to the length of input_ids", "seq_lengths")
    if row.get("attention_mask"):
        positions = list(compress(positions, row["attention_mask"]))
    return positions if 0 in positions[1:] else []


def _unpack(row: Row, column: str) -> list[list[int]]:
    """Split a column of a prepared row wherever the row's positions restart."""
    restarts = [index for index, position in enumerate(row.get("position_ids", ())) if index > 0 and position == 0]
    return [row[column][start:end] for start, end in pairwise([0, *restarts, len(row[column])])]
