"""Which prompts, random numbers and rows belong to each step, and a dataset's rows as prompts to sample."""

import hashlib
import math
from bisect import bisect_left
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import islice
from typing import Any

import numpy as np
import torch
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

_PROMPTS, _TOKENS, _MINIBATCHES, _EVALUATION, _GLOBAL = range(5)


@dataclass(frozen=True)
class Schedule:
    """Everything follows from the seed, the step and the count of rollouts drawn.

    So resuming needs no saved generator, and any number of processes makes the same updates: row i of a rollout is
    the same episode everywhere, and belongs to group i // num_generations. A group's rows share their prompt only
    within a process and a minibatch, so they are dealt out and shuffled together, as far as the counts allow.
    """

    seed: int
    data_seed: int
    num_rollouts: int
    minibatch_size: int
    num_ppo_epochs: int
    rank: int = 0
    processes: int = 1
    num_generations: int = 1
    shuffles_prompts: bool = True
    reshuffles: bool = True
    """Whether each pass over a rollout has other minibatches. Under TRL's GRPO they stay."""
    shuffles_groups: bool = True
    deals_groups: bool = True
    """Otherwise every process has a part of each group, so that any group can take another's place."""

    @property
    def _shuffled_together(self) -> int:
        return math.gcd(self.num_generations, self.minibatch_size) if self.shuffles_groups else 1

    def owners(self) -> np.ndarray:
        """The process of each row of a rollout."""
        sizes = self._shuffled_together, self.minibatch_size // self.processes, self.num_rollouts // self.processes
        return np.arange(self.num_rollouts) // (math.gcd(*sizes) if self.deals_groups else 1) % self.processes

    def _own_rows(self) -> Tensor:
        return torch.from_numpy(np.flatnonzero(self.owners() == self.rank))

    @property
    def minibatches(self) -> int:
        return -(-self.num_rollouts // self.minibatch_size)

    @property
    def steps_per_rollout(self) -> int:
        return self.minibatches * self.num_ppo_epochs

    def steps_for(self, episodes: float) -> int:
        return int(-(-episodes // self.num_rollouts)) * self.steps_per_rollout

    def prompt_rows(self, rollout: int, num_prompts: int | None) -> list[int]:
        """The prompt of each of this process's rows. Each is used once before any is again. A stream has no number."""
        numbers = ((rollout * self.num_rollouts + self._own_rows()) // self.num_generations).tolist()
        if num_prompts is None or not self.shuffles_prompts:
            return [number % num_prompts for number in numbers] if num_prompts else numbers
        return [int(_shuffled(self.data_seed, x // num_prompts, num_prompts)[x % num_prompts]) for x in numbers]

    def groups(self) -> Tensor:
        """The group of each of this process's rows."""
        return self._own_rows() // self.num_generations

    def uniforms(self, rollout: int, tokens: int) -> Tensor:
        """(rows, tokens): the random numbers from which this process draws its tokens."""
        return _uniforms([self.seed, _TOKENS, rollout], self.num_rollouts, tokens)[self._own_rows()]

    def evaluation_rows(self, rows: int) -> Tensor:
        """This process's. With fewer rows than processes, each takes all: none is then left with an empty batch."""
        return torch.arange(self.rank, rows, self.processes) if rows >= self.processes else torch.arange(rows)

    def evaluation_uniforms(self, rows: int, tokens: int) -> Tensor:
        """The same at every evaluation, so that two differ by what was learned and not by luck."""
        return _uniforms([self.seed, _EVALUATION], rows, tokens)

    def global_seed(self, rollout: int) -> int:
        """For the global generators, which reward functions may use."""
        return int(np.random.default_rng([self.seed, _GLOBAL, rollout, self.rank]).integers(2**32))

    def minibatch_rows(self, step: int) -> Tensor:
        """This process's rows of the step's minibatch, as indices into its own part of the rollout.

        Rows are shuffled between minibatches but never between processes, so each process gives the same number of
        rows to every minibatch. For that they stand in a table, a minibatch to a line, and each column is shuffled.
        """
        epoch, line = divmod(step, self.minibatches)
        epoch = epoch if self.reshuffles else epoch // self.num_ppo_epochs
        size, unit = self.minibatch_size, self._shuffled_together
        keys = np.random.default_rng([self.seed, _MINIBATCHES, epoch]).random(self.minibatches * size // unit)
        keys = keys.repeat(unit)
        keys[self.num_rollouts :] = 2  # the gaps in a short last line stay there
        rows = keys.reshape(self.minibatches, -1).argsort(0, "stable")[line] * size + np.arange(size)
        own = self._own_rows()
        return torch.searchsorted(own, torch.from_numpy(rows[np.isin(rows, own)]))


@lru_cache(maxsize=2)
def _shuffled(seed: int, epoch: int, count: int) -> np.ndarray:
    return np.random.default_rng([seed, _PROMPTS, epoch]).permutation(count)


def _uniforms(seed: list[int], rows: int, tokens: int) -> Tensor:
    return torch.from_numpy(np.random.default_rng(seed).random((rows, tokens), dtype=np.float32))


class PromptEncoder:
    """Keeps nothing of a dataset, so a prompt and its columns always come from one reading of one row.

    `template_kwargs` go to the chat template, under those of a row's own `chat_template_kwargs`.
    """

    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, max_length: int | None, template_kwargs: Mapping[str, Any] | None
    ) -> None:
        self.tokenizer, self.max_length, self.template_kwargs = tokenizer, max_length, dict(template_kwargs or {})
        self.encoder = Encoder(tokenizer)
        self.keeps_frame = True
        self._told: set[tuple[str, int, int]] = set()
        self._counts: Counter[str] = Counter()

    def check(self, dataset: Rows, name: str) -> str:
        """Encodes every prompt, so that a bad one is found before any training. Returns a hash of them all."""
        check_has_prompts(dataset, name)
        digest, cut, rows = hashlib.sha256(), 0, enumerate(each_row(dataset))
        while batch := dict(islice(rows, 1024)):
            for ids, was_cut in self._fitted(batch, name):
                cut += was_cut
                digest.update(np.array(ids, dtype="<i4").tobytes() + b"\xff" * 4)
        if cut and (name, cut, len(dataset)) not in self._told:
            logger.warning(
                f"{name}: {cut} of {len(dataset)} prompts lost their start, to fit in {self.max_length} tokens."
            )
        self._told.add((name, cut, len(dataset)))
        return digest.hexdigest()

    def prompts(self, dataset: Rows, name: str, indices: list[int], group: Tensor, uniforms: Tensor) -> Prompts:
        """`dataset` is a dict for the rows of a stream, which `check` has not seen."""
        with failing_together(), interruptible():  # a dataset may run the user's code
            rows = {index: dataset[index] for index in dict.fromkeys(indices)}
        rows = same_on_all_processes(rows)  # a group may lie across processes, and a dataset may draw at random
        own = self.fitted(rows, name) if isinstance(dataset, dict) else [ids for ids, _ in self._fitted(rows, name)]
        ids = dict(zip(rows, own, strict=True))
        return Prompts(indices, [rows[index] for index in indices], [ids[index] for index in indices], group, uniforms)

    def fitted(self, rows: Mapping[int, Row], name: str = "With its tools, the dataset") -> list[list[int]]:
        """For prompts that are known only as they are sampled, by their indices in the dataset. Counts the cuts."""
        found = self._fitted(rows, name)
        cuts = Counter({f"cut at the start, to {self.max_length} tokens": sum(was_cut for _, was_cut in found)})
        count_and_warn(name, self._counts, +cuts)
        return [ids for ids, _ in found]

    def options_of(self, row: Row) -> dict[str, Any]:
        return template_settings(self.template_kwargs, row)

    def _encode(self, rows: Mapping[int, Row], name: str) -> list[list[int]]:
        texts = []
        for index, row in rows.items():
            prompt, options = row.get("prompt"), self.options_of(row)
            if not (isinstance(prompt, str) or prompt and isinstance(prompt, list) and isinstance(prompt[0], Mapping)):
                raise ValueError(
                    f'{name}, row {index}: "prompt" is {prompt!r:.60}; expected text or a list of messages.'
                )
            try:
                texts.append(
                    self.encoder.prompt(as_content(prompt, "prompt"), {**row, "chat_template_kwargs": options})
                )
            except RowError as error:
                raise ValueError(f"{name}, row {index}: {error}.") from None
        # A model needs one token to begin from.
        start = self.tokenizer.eos_token_id if self.tokenizer.bos_token_id is None else self.tokenizer.bos_token_id
        return [tokens.ids or [start] for tokens in self.encoder.tokenize(texts)]

    def _fitted(self, rows: Mapping[int, Row], name: str) -> list[tuple[list[int], bool]]:
        limit, found = self.max_length, []
        for (index, row), ids in zip(rows.items(), self._encode(rows, name), strict=True):
            if limit is None or len(ids) <= limit:
                found.append((ids, False))
            elif self.keeps_frame and not isinstance(row["prompt"], str):
                found.append((self._cut_chat(index, row, name, limit), True))
            else:
                start = ids[:1] if ids[0] == self.tokenizer.bos_token_id and limit > 1 else []
                found.append((start + ids[len(start) - limit :], True))
        return found

    def _cut_chat(self, index: int, row: Row, name: str, limit: int) -> list[int]:
        """Keeps the system message, tools and headers. The oldest exchanges go, and then the last question's start."""
        chat: Any = as_content(row["prompt"], "prompt")
        asked = [place for place, message in enumerate(chat) if message["role"] == "user"]
        question = chat[asked[-1]]["content"] if asked else ""

        def encoded(cut: int) -> list[int]:
            place, start = asked[min(cut, len(asked) - 1)], max(cut - len(asked) + 1, 0)
            first = chat[place] | {"content": chat[place]["content"][start:]}
            return self._encode({index: {**row, "prompt": [*chat[: asked[0]], first, *chat[place + 1 :]]}}, name)[0]

        cuts = range(len(asked) + max(len(question) - 1, 0))
        if (cut := bisect_left(cuts, True, key=lambda cut: len(encoded(cut)) <= limit)) == len(cuts):
            raise ValueError(
                f"{name}, row {index}: even with the user's text cut, the prompt is over {limit} tokens. Shorten its "
                "system message or tools, or raise max_prompt_length."
            )
        return encoded(cut)


def columns_of(rows: Sequence[Row]) -> dict[str, list[Any]]:
    """All but the prompt. The rows of a list may differ in their keys."""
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
