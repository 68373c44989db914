"""A dataset's prompts as token ids, with the columns that go to the reward functions."""

import hashlib
import logging
from collections.abc import Mapping, Sequence
from itertools import islice
from typing import Any

import numpy as np

from ..data.encoding import encode_prompts

logger = logging.getLogger(__name__)


class Prompts:
    """Encodes every prompt at once, so that a bad one is found before any training."""

    def __init__(self, dataset: Any, tokenizer: Any, max_length: int | None, name: str) -> None:
        self.dataset = dataset
        self.ids: list[np.ndarray] = []
        digest, cut, rows = hashlib.sha256(), 0, iter(dataset)
        while batch := list(islice(rows, 1024)):
            for ids in self._encoded(batch, tokenizer, name):
                if max_length is not None and len(ids) > max_length:
                    start = ids[:1] if ids[0] == tokenizer.bos_token_id and max_length > 1 else []
                    ids, cut = start + ids[len(start) - max_length :], cut + 1
                self.ids.append(np.array(ids, dtype="<i4"))
                digest.update(self.ids[-1].tobytes() + b"\xff" * 4)
        self.fingerprint = digest.hexdigest()
        if cut:
            logger.warning(f"{name}: {cut} of {len(self)} prompts lost their start, to fit in {max_length} tokens.")

    def __len__(self) -> int:
        return len(self.ids)

    def _encoded(self, batch: list[Any], tokenizer: Any, name: str) -> list[list[int]]:
        for index, row in enumerate(batch, len(self)):
            prompt = row.get("prompt")
            if not (isinstance(prompt, str) or prompt and isinstance(prompt, list) and isinstance(prompt[0], Mapping)):
                raise ValueError(
                    f'{name}, row {index}: "prompt" is {prompt!r:.60}; expected text or a list of messages.'
                )
        try:
            encoded = encode_prompts(tokenizer, batch)
        except ValueError as error:
            raise ValueError(f"{name}, counting from row {len(self)}: {error}") from error
        # A model needs one token to begin from.
        start = tokenizer.eos_token_id if tokenizer.bos_token_id is None else tokenizer.bos_token_id
        return [list(ids) or [start] for ids in encoded]

    def reward_arguments(self, rows: Sequence[int], ids: list[list[int]], texts: list[str]) -> dict[str, Any]:
        """What TRL passes to a reward function for these rows and their completions, and `completion_texts`."""
        records = [self.dataset[row] for row in rows]
        names = dict.fromkeys(name for record in records for name in record)
        columns = {name: [record.get(name) for record in records] for name in names}
        prompts = columns.pop("prompt")
        completions = [
            text if isinstance(prompt, str) else [{"role": "assistant", "content": text}]
            for prompt, text in zip(prompts, texts, strict=True)
        ]
        own = {"prompts": prompts, "completions": completions, "completion_ids": ids, "completion_texts": texts}
        return columns | own


def check_has_prompts(dataset: Any, name: str) -> None:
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
