"""A dataset's rows as prompts to sample."""

import hashlib
from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import islice
from typing import Any

import numpy as np
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from ..data.errors import RowError, add_and_tell
from ..data.messages import as_content
from ..data.tokens.encoding import Encoder
from ..episodes import Prompts
from ..records import Row, Rows
from ..terminal import get_logger

logger = get_logger(__name__)


class PromptEncoder:
    """Keeps nothing of a dataset, so a prompt and its columns always come from one reading of one row.

    `template_kwargs` go to the chat template, under those of a row's own `chat_template_kwargs`.
    """

    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, max_length: int | None, template_kwargs: Mapping[str, Any] | None
    ) -> None:
        self.tokenizer, self.max_length, self.template_kwargs = tokenizer, max_length, dict(template_kwargs or {})
        self._encoder = Encoder(tokenizer)
        self._checked: set[str] = set()
        self._counts: Counter[str] = Counter()

    def check(self, dataset: Rows, name: str) -> str:
        """Encodes every prompt, so that a bad one is found before any training. Returns a hash of them all."""
        check_has_prompts(dataset, name)
        digest, cut, rows = hashlib.sha256(), 0, enumerate(dataset)
        while batch := dict(islice(rows, 1024)):
            for ids in self._encode(batch, name):
                cut += len(fitted := self._fit(ids)) < len(ids)
                digest.update(np.array(fitted, dtype="<i4").tobytes() + b"\xff" * 4)
        if cut and digest.hexdigest() not in self._checked:
            logger.warning(
                f"{name}: {cut} of {len(dataset)} prompts lost their start, to fit in {self.max_length} tokens."
            )
        self._checked.add(digest.hexdigest())
        return digest.hexdigest()

    def prompts(self, dataset: Rows, name: str, places: list[int], group: Tensor, uniforms: Tensor) -> Prompts:
        rows = {place: dataset[place] for place in dict.fromkeys(places)}
        ids = dict(zip(rows, map(self._fit, self._encode(rows, name)), strict=True))
        return Prompts(places, [rows[place] for place in places], [ids[place] for place in places], group, uniforms)

    def fitted(self, rows: Mapping[int, Row]) -> list[list[int]]:
        """For prompts that are known only as they are sampled, by their places in the dataset."""
        whole = self._encode(rows, "With its tools, the dataset")
        cut = sum(len(self._fit(ids)) < len(ids) for ids in whole)
        add_and_tell(
            "Prompts with tools", self._counts, +Counter({f"cut at the start, to {self.max_length} tokens": cut})
        )
        return list(map(self._fit, whole))

    def _encode(self, rows: Mapping[int, Row], name: str) -> list[list[int]]:
        texts = []
        for place, row in rows.items():
            prompt, own = row.get("prompt"), row.get("chat_template_kwargs") or {}
            if not (isinstance(prompt, str) or prompt and isinstance(prompt, list) and isinstance(prompt[0], Mapping)):
                raise ValueError(
                    f'{name}, row {place}: "prompt" is {prompt!r:.60}; expected text or a list of messages.'
                )
            options = self.template_kwargs | {key: value for key, value in own.items() if value is not None}
            try:
                texts.append(
                    self._encoder.prompt(as_content(prompt, "prompt"), {**row, "chat_template_kwargs": options})
                )
            except RowError as error:
                raise ValueError(f"{name}, row {place}: {error}.") from None
        # A model needs one token to begin from.
        start = self.tokenizer.eos_token_id if self.tokenizer.bos_token_id is None else self.tokenizer.bos_token_id
        return [tokens.ids or [start] for tokens in self._encoder.tokenize(texts)]

    def _fit(self, ids: list[int]) -> list[int]:
        if self.max_length is None or len(ids) <= self.max_length:
            return ids
        start = ids[:1] if ids[0] == self.tokenizer.bos_token_id and self.max_length > 1 else []
        return start + ids[len(start) - self.max_length :]


def columns_of(rows: Sequence[Row]) -> dict[str, list[Any]]:
    """All but the prompt. The rows of a list may differ in their keys."""
    names = dict.fromkeys(name for row in rows for name in row if name != "prompt")
    return {name: [row.get(name) for row in rows] for name in names}


def check_has_prompts(dataset: Rows, name: str) -> None:
    """The checks that need no tokenizer."""
    if not hasattr(dataset, "__len__") or isinstance(dataset, str | Mapping):
        raise ValueError(
            f'{name} is a {type(dataset).__name__}; expected a Dataset or a list of rows, each with a "prompt". '
            'load_rows(source, kind="prompt") makes one.'
        )
    if len(dataset) == 0:
        raise ValueError(f"{name} has no rows.")
    if not isinstance(dataset[0], Mapping) or "prompt" not in dataset[0]:
        seen = f"the columns {', '.join(dataset[0])}" if isinstance(dataset[0], Mapping) else "rows that are not dicts"
        raise ValueError(f'{name} has {seen}, and needs a "prompt" column. load_rows(source, kind="prompt") makes one.')
