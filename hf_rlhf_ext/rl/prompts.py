"""A dataset's rows as prompts to sample: encoded, checked, and cut to the length that the model can read."""

import hashlib
from bisect import bisect_left
from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from ..data.encoding import Encoder
from ..data.errors import RowError, count_and_warn
from ..data.messages import as_content
from ..generation.replies import template_settings
from ..records import Row, Rows, each_row
from ..rollout import Prompts
from ..runtime.processes import failing_together, interruptible
from ..terminal import get_logger
from .shared_rows import same_on_all_processes

logger = get_logger(__name__)

_MEDIA_COLUMNS = ("image", "images", "video", "videos", "audio", "audios")


class _Encoded(NamedTuple):
    ids: list[int]
    was_cut: bool


class PromptEncoder:
    """It keeps nothing of a dataset, so a prompt and its other columns always come from one reading of one row.

    Args:
        max_length: The most tokens in a prompt. A longer text loses its start, and a longer chat its oldest turns.
        template_kwargs: Arguments for the chat template. A row's own `chat_template_kwargs` win over them.
    """

    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, max_length: int | None, template_kwargs: Mapping[str, Any] | None
    ) -> None:
        self.tokenizer = tokenizer
        self.max_length = max_length
        self.template_kwargs = dict(template_kwargs or {})
        self.encoder = Encoder(tokenizer)
        self._warnings_given: set[str] = set()
        self._cut_counts: Counter[str] = Counter()

    def check(self, dataset: Rows, name: str) -> str:
        """Encode every prompt, so that a bad one is found before any training. Returns a hash of them all."""
        check_has_prompts(dataset, name)
        digest = hashlib.sha256()
        cut = 0
        rows = enumerate(each_row(dataset))
        while batch := dict(islice(rows, 1024)):
            for ids, was_cut in self._fitted(batch, name):
                cut += was_cut
                digest.update(np.array(ids, dtype="<i4").tobytes() + b"\xff" * 4)
        warning = f"{name}: {cut} of {len(dataset)} prompts lost their start, to fit in {self.max_length} tokens."
        if cut and warning not in self._warnings_given:
            self._warnings_given.add(warning)
            logger.warning(warning)
        return digest.hexdigest()

    def prompts(self, dataset: Rows, name: str, indices: list[int], group: Tensor, uniforms: Tensor) -> Prompts:
        """The rows at `indices`, ready to sample. All processes call this together.

        `dataset` is a dict from numbers to rows if they come from a stream.
        """
        with failing_together(), interruptible():  # a dataset may run the user's code
            rows = {index: dataset[index] for index in dict.fromkeys(indices)}
        rows = same_on_all_processes(rows)  # a group may lie across processes, and a dataset may draw at random
        if isinstance(dataset, dict):  # `check` has not counted these rows' cuts
            encoded = self.fitted(rows, name)
        else:
            encoded = [prompt.ids for prompt in self._fitted(rows, name)]
        ids = dict(zip(rows, encoded, strict=True))
        return Prompts(indices, [rows[index] for index in indices], [ids[index] for index in indices], group, uniforms)

    def fitted(self, rows: Mapping[int, Row], name: str = "With its tools, the dataset") -> list[list[int]]:
        """The ids of prompts that are known only as they are sampled. It counts those that were cut, and warns."""
        encoded = self._fitted(rows, name)
        cuts = Counter(f"cut at the start, to {self.max_length} tokens" for prompt in encoded if prompt.was_cut)
        count_and_warn(name, self._cut_counts, cuts)
        return [prompt.ids for prompt in encoded]

    def options_of(self, row: Row) -> dict[str, Any]:
        """The chat template's arguments for this row."""
        return template_settings(self.template_kwargs, row)

    def _encode(self, rows: Mapping[int, Row], name: str) -> list[list[int]]:
        """Whole prompts. The keys of `rows` are their indices in the dataset, for errors."""
        texts = []
        for index, row in rows.items():
            prompt = row.get("prompt")
            is_chat = isinstance(prompt, list) and len(prompt) > 0 and isinstance(prompt[0], Mapping)
            if not (isinstance(prompt, str) or is_chat):
                raise ValueError(
                    f'{name}, row {index}: "prompt" is {prompt!r:.60}; expected text or a list of messages.'
                )
            _check_is_text(row, f"{name}, row {index}")
            row = {**row, "chat_template_kwargs": self.options_of(row)}
            try:
                texts.append(self.encoder.prompt(as_content(prompt, "prompt"), row))
            except RowError as error:
                raise ValueError(f"{name}, row {index}: {error}.") from None
        # An empty prompt gets one token, for the model to begin from.
        start = self.tokenizer.eos_token_id if self.tokenizer.bos_token_id is None else self.tokenizer.bos_token_id
        return [tokens.ids or [start] for tokens in self.encoder.tokenize(texts)]

    def _fitted(self, rows: Mapping[int, Row], name: str) -> list[_Encoded]:
        limit = self.max_length
        encoded = []
        for (index, row), ids in zip(rows.items(), self._encode(rows, name), strict=True):
            if limit is None or len(ids) <= limit:
                encoded.append(_Encoded(ids, was_cut=False))
            elif isinstance(row["prompt"], str):
                encoded.append(_Encoded(self._cut_text(ids, limit), was_cut=True))
            else:
                encoded.append(_Encoded(self._cut_chat(index, row, name, limit), was_cut=True))
        return encoded

    def _cut_text(self, ids: list[int], limit: int) -> list[int]:
        """Keep the end, and a BOS token."""
        if ids[0] == self.tokenizer.bos_token_id and limit > 1:
            return [ids[0], *ids[-(limit - 1) :]]
        return ids[-limit:]

    def _cut_chat(self, index: int, row: Row, name: str, limit: int) -> list[int]:
        """Keep the system message, the tools and the template's headers.

        The oldest exchanges go first, and then the start of the last question.
        """
        chat: Any = as_content(row["prompt"], "prompt")
        questions = [place for place, message in enumerate(chat) if message["role"] == "user"]
        last_question = chat[questions[-1]]["content"] if questions else ""

        def encoded(cut: int) -> list[int]:
            """`cut` counts the dropped exchanges, and past the last of them the dropped characters."""
            exchanges = min(cut, len(questions) - 1)
            characters = cut - exchanges
            place = questions[exchanges]
            first_kept = chat[place] | {"content": chat[place]["content"][characters:]}
            shorter = [*chat[: questions[0]], first_kept, *chat[place + 1 :]]
            return self._encode({index: {**row, "prompt": shorter}}, name)[0]

        cuts = range(len(questions) + max(len(last_question) - 1, 0))
        smallest_cut = bisect_left(cuts, True, key=lambda cut: len(encoded(cut)) <= limit)
        if smallest_cut == len(cuts):
            raise ValueError(
                f"{name}, row {index}: even with the user's text cut, the prompt is over {limit} tokens. Shorten its "
                "system message or tools, or raise max_prompt_length."
            )
        return encoded(smallest_cut)


def columns_of(rows: Sequence[Row]) -> dict[str, list[Any]]:
    """Every column but the prompt, as lists. The rows of a list may differ in their keys."""
    names = dict.fromkeys(name for row in rows for name in row if name != "prompt")
    return {name: [row.get(name) for row in rows] for name in names}


def check_has_prompts(dataset: Rows, name: str) -> None:
    """The checks that need no tokenizer."""
    if not hasattr(dataset, "__len__") or isinstance(dataset, str | Mapping):
        raise ValueError(
            f'{name} is a {type(dataset).__name__}; expected a Dataset, a list of rows with a "prompt", or for '
            "training a datasets.IterableDataset. "
            'load_rows(source, kind="prompt") makes one.'
        )
    if len(dataset) == 0:
        raise ValueError(f"{name} has no rows.")
    if not isinstance(dataset[0], Mapping) or "prompt" not in dataset[0]:
        seen = f"the columns {', '.join(dataset[0])}" if isinstance(dataset[0], Mapping) else "rows that are not dicts"
        raise ValueError(f'{name} has {seen}, and needs a "prompt" column. load_rows(source, kind="prompt") makes one.')


def _check_is_text(row: Row, where: str) -> None:
    """TRL shows such a column to the model. Training without it would reward answers to a question never asked."""
    for column in _MEDIA_COLUMNS:
        value = row.get(column)
        if value is not None and not (isinstance(value, list) and not value):
            raise ValueError(
                f"{where} has the column {column!r}, but the model is given text only. To train without that column, "
                "remove it. If only a reward reads it, rename it."
            )
