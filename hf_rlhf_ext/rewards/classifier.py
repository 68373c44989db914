"""Running a sequence-classification model on many texts."""

import math
from collections import Counter
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple
from weakref import WeakValueDictionary

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoTokenizer, PreTrainedTokenizerBase

from ..data.errors import count_and_warn
from ..models.linear import faster_linear_layers
from ..models.load_info import source_name
from ..models.loading import is_value_model, longest_input, span_kinds
from ..records import Model
from .frozen import load_frozen, move_to_accelerator

_TOKENS_IN_A_CPU_BATCH = 256
_TOKENS_IN_A_GPU_BATCH = 16384
_LOADED: WeakValueDictionary[str, Model] = WeakValueDictionary()


class EncodedText(NamedTuple):
    """A text's token ids, apart from the special tokens that the tokenizer puts around every text."""

    opening: list[int]
    body: list[int]
    closing: list[int]

    def enclose(self, ids: list[int]) -> list[int]:
        """A part of `body` as a model's input."""
        return self.opening + ids + self.closing


class Classifier:
    """A frozen sequence-classification model with its tokenizer.

    Args:
        model: A Hub id, a folder or a loaded model. Rewards that name the same model share its weights.
        tokenizer: By default, the one that is saved with the model.
    """

    def __init__(self, model: str | Path | Model, tokenizer: PreTrainedTokenizerBase | None = None) -> None:
        if isinstance(model, str | Path):
            model = _load_shared(model)
        self.model = model.eval()
        config = model.config
        self.name = source_name(model) or type(model).__name__
        if "ForToken" in (config.architectures or [""])[0]:
            if not is_value_model(config):
                raise ValueError(f"{self.name} classifies each token; expected a model that classifies a whole text.")
            reward, unit = ("SpanModel", "span") if span_kinds(config) else ("StepModel", "step")
            raise ValueError(f"{self.name} values each {unit}. Use it as {reward}({self.name!r}).")
        self.tokenizer = tokenizer or AutoTokenizer.from_pretrained(self.name)
        self.max_length = longest_input(config, self.tokenizer)
        self._counts: Counter[str] = Counter()

    def index_of(self, label: str) -> int:
        """The column of the logits for `label`, which may be written in any case."""
        labels = self.model.config.id2label
        for index, name in labels.items():
            if name.casefold() == label.casefold() and len(labels) > 1:
                return int(index)
        raise ValueError(f"{self.name} has no label {label!r} to choose; its labels are {', '.join(labels.values())}.")

    def logits(self, texts: Sequence[str]) -> Tensor:
        """(texts, labels), on the CPU.

        A text that is longer than the model's context is read in windows of equal length, and gets the mean of their
        logits. So no part of a text goes unread.
        """
        windows = [self._split_into_windows(text) for text in self.encode(texts)]
        too_long = sum(len(parts) > 1 for parts in windows)
        count_and_warn(self.name, self._counts, +Counter({f"read in windows of {self.max_length} tokens": too_long}))

        window_logits = self.forward([ids for parts in windows for ids in parts])
        logits = torch.zeros(len(texts), self.model.config.num_labels)
        for row, parts in enumerate(window_logits.split([len(parts) for parts in windows])):
            logits[row] = parts.mean(0)
        return logits

    def encode(self, texts: Sequence[str], *, add_special_tokens: bool = True) -> list[EncodedText]:
        """All of each text's tokens, however many they are."""
        if not texts:
            return []
        batch = self.tokenizer(
            list(texts), add_special_tokens=add_special_tokens, return_special_tokens_mask=True, verbose=False
        )
        encoded = []
        for ids, is_added in zip(batch["input_ids"], batch["special_tokens_mask"], strict=True):
            body = [position for position, added in enumerate(is_added) if not added]
            start, stop = (body[0], body[-1] + 1) if body else (len(ids), len(ids))
            encoded.append(EncodedText(ids[:start], ids[start:stop], ids[stop:]))
        return encoded

    def room(self, text: EncodedText) -> int:
        """How many tokens of `text.body` the model can read at once."""
        return self.max_length - len(text.opening) - len(text.closing)

    def _split_into_windows(self, text: EncodedText) -> list[list[int]]:
        count = max(math.ceil(len(text.body) / self.room(text)), 1)
        edges = [len(text.body) * window // count for window in range(count + 1)]
        return [text.enclose(text.body[start:stop]) for start, stop in pairwise(edges)]

    @torch.no_grad()
    def forward(self, rows: Sequence[list[int]]) -> Tensor:
        """The logits (rows, labels) of token ids that fit the model's context, on the CPU. An empty row gets zeros."""
        logits = torch.zeros(len(rows), self.model.config.num_labels)
        move_to_accelerator(self.model)
        pad_id = self.model.config.get_text_config().pad_token_id
        tokens_in_a_batch = _TOKENS_IN_A_CPU_BATCH if self.model.device.type == "cpu" else _TOKENS_IN_A_GPU_BATCH
        if pad_id is None:
            # A decoder's head finds a row's last token by the pad id. Without one, it takes only a row at a time.
            tokens_in_a_batch = 0

        # The longest rows come first, so that rows of like length share a batch.
        waiting = sorted((row for row, ids in enumerate(rows) if ids), key=lambda row: -len(rows[row]))
        while waiting:
            size = max(tokens_in_a_batch // len(rows[waiting[0]]), 1)
            batch = waiting[:size]
            waiting = waiting[size:]
            ids = [torch.tensor(rows[row], device=self.model.device) for row in batch]
            input_ids = pad_sequence(ids, batch_first=True, padding_value=pad_id or 0)
            attention_mask = pad_sequence([torch.ones_like(row) for row in ids], batch_first=True)
            with faster_linear_layers(self.model):
                logits[batch] = self.model(input_ids=input_ids, attention_mask=attention_mask).logits.float().cpu()
        return logits


def _load_shared(name: str | Path) -> Model:
    """Load a model, unless another reward holds it and its folder has not been written to since."""
    files = sorted((path.name, path.stat()) for path in Path(name).glob("*") if path.is_file())
    key = f"{Path(name)} {[(file, stat.st_ino, stat.st_size, stat.st_ctime_ns) for file, stat in files]}"
    model = _LOADED.get(key)
    if model is None:
        model = _LOADED[key] = load_frozen(name, "sequence_classification")
    return model
