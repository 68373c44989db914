"""Making a dense reward from one that gives a single number, by scoring each prefix of a completion."""

import asyncio
import inspect
import re
from collections import Counter
from collections.abc import Awaitable, Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from transformers import PreTrainedTokenizerBase

from ..data.errors import count_and_warn
from ..records import Content, Model, Row, Span
from ..terminal import get_logger
from .alignment import FinalSpan, token_at, token_ends
from .protocol import (
    DenseReward,
    LogMetric,
    Reward,
    RewardFunction,
    Run,
    Transcript,
    as_python,
    call_by_keyword,
    call_if_present,
    is_reward_model,
    model_texts,
    name_of,
    total_score,
)
from .reward_model import RewardModel
from .sentences import sentence_ends

logger = get_logger(__name__)

Turns = Sequence[tuple[int, int]]
"""The (start, end) of each of the model's turns in a completion's text."""


def _match_ends(pattern: str) -> Callable[[str], list[int]]:
    return lambda text: [match.end() for match in re.finditer(pattern, text)]


_line_ends = _match_ends(r"\S(?=[^\S\n]*\n)")

PARTS: dict[str, Callable[[str], list[int]]] = {
    # Japanese and Chinese put no spaces between words, so each of their characters counts as a word.
    "word": _match_ends(r"[\u3040-\u30ff\u4e00-\u9fff]|[^\s\u3040-\u30ff\u4e00-\u9fff]+"),
    "sentence": lambda text: sorted({*sentence_ends(text), *_line_ends(text)}),
    "line": _line_ends,
    "paragraph": _match_ends(r"\S(?=[^\S\n]*\n[^\S\n]*\n)"),
    "turn": lambda text: [],
}
"""For each value of `by`, where the parts of one turn end. White space belongs to the part after it, as in a token."""

_COMPLETION_ARGUMENTS = {
    "completions",
    "completion_texts",
    "completion_ids",
    "logprobs",
    "finished",
    "turns",
    "prompt_ids",
}
"""The arguments that play no part in telling one task from another."""


class _Part(NamedTuple):
    """A word, sentence, line, paragraph or turn of a completion, by its offsets in the text."""

    start: int
    end: int
    turn: int
    """The index of the turn in which the part ends."""
    prefix_end: int
    """Where the text that is scored for this part ends. For a turn's last part, that is after the turn's reply."""


@dataclass
class _Plan:
    """What has to be scored for one batch of completions."""

    parts: list[list[_Part]] = field(default_factory=list)
    """For each completion."""
    prefix_keys: list[list[Hashable]] = field(default_factory=list)
    """For each completion, a key of `prefixes` for each part but the last, whose prefix is the whole completion."""
    prefixes: dict[Hashable, Row] = field(default_factory=dict)
    """The reward function's arguments for each distinct prefix. Completions that begin alike share their prefixes."""
    call_sizes: list[int] = field(default_factory=list)
    """The number of texts in each call of the reward function: first the completions, then batches of prefixes."""


class Dense(DenseReward):
    """Rewards each part of a completion with the change that the part makes to a function's score.

        reward[k] = function(parts 1 to k) - function(parts 1 to k - 1), where the empty text scores 0

    The sum telescopes, so the parts' rewards add up to the function's score of the whole completion. This is
    potential-based shaping (Ng et al., 1999). Each distinct prefix has to be scored. See docs/credit.md.

    Args:
        function: A reward function that gives one number, plain or `async`; or a reward model, or its name.
        by: The parts: "word", "sentence", "line", "paragraph" or "turn".
        max_parts: In a completion with more parts, neighbours are joined. The text to score grows with the square of
            the number of parts.
        batch_size: The most prefixes in one call of `function`.

    Example:
        def no_commas(completion_texts):
            return [-text.count(",") for text in completion_texts]

        Dense(no_commas, by="word")(completion_texts=["Red, then blue"])  # three spans, which score -1, 0 and 0
    """

    def __init__(
        self,
        function: RewardFunction | str | Path | Model,
        by: str = "sentence",
        *,
        max_parts: int = 256,
        batch_size: int = 256,
    ) -> None:
        if by not in PARTS:
            raise ValueError(f"by is {by!r}; expected one of {', '.join(PARTS)}.")
        if max_parts < 1 or batch_size < 1:
            raise ValueError("max_parts and batch_size must be 1 or more.")
        wrapped = RewardModel(function) if is_reward_model(function) else function
        if not callable(wrapped):
            raise ValueError(f"Dense takes a reward function or a reward model, not {function!r:.80}.")
        self.func: RewardFunction = wrapped
        self.by = by
        self.max_parts = max_parts
        self.batch_size = batch_size
        self._tokenizer: PreTrainedTokenizerBase | None = None
        self._has_logged_cost = False
        self._counts: Counter[str] = Counter()

    def bind(self, run: Run) -> None:
        """Take the run's tokenizer, with which `completion_ids` and `logprobs` are cut to each prefix."""
        self._tokenizer = run.tokenizer
        call_if_present(self.func, "bind", run)

    def scalar(self) -> RewardFunction:
        """The wrapped function, whose score is the sum of the parts' rewards."""
        return self.func

    def __call__(self, **arguments: Any) -> Any:
        """For each completion, a span for each part, or None. If the function is `async`, the result is awaitable."""
        texts = arguments.get("completion_texts") or model_texts(arguments.get("completions"), None)
        arguments["completion_texts"] = texts
        plan = self._plan(arguments)
        self._log_cost(texts, plan, arguments.get("log_metric"))

        # The whole completions are scored just as without Dense. Only that call may log, so the logs are about them.
        calls = [arguments]
        silenced = arguments | {"log_metric": _log_nothing, "log_extra": _log_nothing}
        prefixes = list(plan.prefixes.values())
        for start in range(0, len(prefixes), self.batch_size):
            batch = prefixes[start : start + self.batch_size]
            calls.append(silenced | {name: [prefix[name] for prefix in batch] for name in batch[0]})
        plan.call_sizes = [len(call["completion_texts"]) for call in calls]

        results = [call_by_keyword(self.func, call) for call in calls]
        if inspect.isawaitable(results[0]):
            return _await_rewards(plan, results)
        return _rewards(plan, results)

    def _plan(self, arguments: dict[str, Any]) -> _Plan:
        plan = _Plan()
        columns = {name: values for name, values in arguments.items() if isinstance(values, list | tuple)}
        for index, text in enumerate(arguments["completion_texts"]):
            turns = text.turns if isinstance(text, Transcript) else [(0, len(text))]
            parts = self._split(text, turns)
            row = {name: values[index] for name, values in columns.items()}
            keys = []
            for key, prefix in self._prefixes(row, parts[:-1], turns):
                keys.append(key)
                plan.prefixes.setdefault(key, prefix)
            plan.parts.append(parts)
            plan.prefix_keys.append(keys)
        return plan

    def _split(self, text: str, turns: Turns) -> list[_Part]:
        """The parts of the model's turns. An environment's replies lie between parts."""
        parts = []
        for turn, (turn_start, turn_end) in enumerate(turns):
            turn_text = text[turn_start:turn_end]
            visible_length = len(turn_text.rstrip())  # white space at the end is no part of its own
            start = turn_start
            for length in PARTS[self.by](turn_text):
                if length < visible_length:
                    end = turn_start + length
                    parts.append(_Part(start, end, turn, prefix_end=end))
                    start = end
            reply_end = turns[turn + 1][0] if turn + 1 < len(turns) else len(text)
            parts.append(_Part(start, turn_end, turn, prefix_end=reply_end))

        if len(parts) <= self.max_parts:
            return parts
        joined = f"with parts joined, to fit max_parts={self.max_parts}"
        count_and_warn(f"Dense({name_of(self)}, by={self.by!r})", self._counts, Counter([joined]))
        return _join_parts(parts, self.max_parts)

    def _prefixes(self, row: Row, parts: list[_Part], turns: Turns) -> Iterator[tuple[Hashable, Row]]:
        """A completion's arguments as they would have been after each of `parts`, with a key that equal ones share."""
        text: str = row["completion_texts"]
        ids = row.get("completion_ids")
        task = tuple(_identity(name, value) for name, value in row.items() if name not in _COMPLETION_ARGUMENTS)
        ends = token_ends(self._tokenizer, ids, text) if parts and ids and self._tokenizer else None

        for part in parts:
            turns_so_far = [(start, min(end, part.prefix_end)) for start, end in turns[: part.turn + 1]]
            prefix_text = Transcript.of(text[: part.prefix_end], turns_so_far)
            shortened = {
                "completion_texts": prefix_text,
                "completions": _shorten_completion(row.get("completions", text), prefix_text, part, turns),
                "finished": False,
                "turns": turns_so_far,
                "turn_rewards": row.get("turn_rewards", [])[: part.turn + 1],
            }
            for name in row.keys() & {"completion_ids", "logprobs"}:
                # Outside a run there is no tokenizer, so these cannot be cut.
                shortened[name] = row[name][: token_at(ends, part.prefix_end) + 1] if ends else None
            prefix = row | {name: value for name, value in shortened.items() if name in row}
            yield (task, text[: part.prefix_end], tuple(prefix.get("completion_ids") or ())), prefix

    def _log_cost(self, texts: Sequence[str], plan: _Plan, log_metric: LogMetric | None) -> None:
        name = name_of(self)
        if log_metric is not None and texts:
            log_metric(f"rewards/{name}/prefixes", len(plan.prefixes) / len(texts))
        if plan.prefixes and not self._has_logged_cost:
            self._has_logged_cost = True
            prefix_characters = sum(len(prefix["completion_texts"]) for prefix in plan.prefixes.values())
            factor = 1 + prefix_characters / max(sum(map(len, texts)), 1)
            logger.warning(
                f"Dense({name}, by={self.by!r}) scores {len(plan.prefixes):,} prefixes beside {len(texts):,} "
                f"completions: {factor:.1f} times their text."
            )


def _log_nothing(*_args: object, **_kwargs: object) -> None:
    pass


def _join_parts(parts: list[_Part], count: int) -> list[_Part]:
    """Join neighbours into `count` parts of about equal size, within their turns unless there are more turns."""
    # Choose the parts that will be the last of a joined part.
    turn_ends = list({part.turn: index for index, part in enumerate(parts)}.values())
    if len(turn_ends) >= count:
        lasts = [turn_ends[len(turn_ends) * (k + 1) // count - 1] for k in range(count)]
    else:
        inner = sorted(set(range(len(parts))) - set(turn_ends))
        spare = count - len(turn_ends)
        lasts = sorted(turn_ends + [inner[(len(inner) + 1) * (k + 1) // (spare + 1) - 1] for k in range(spare)])
    firsts = [0, *(last + 1 for last in lasts[:-1])]
    return [parts[last]._replace(start=parts[first].start) for first, last in zip(firsts, lasts, strict=True)]


def _identity(name: str, value: object) -> Hashable:
    """A key that is equal for one column's values in the completions of one prompt.

    Those completions share their row's objects, so `id` will do. But each has its own copy of the prompt.
    """
    if name == "prompts" or isinstance(value, str | int | float | None):
        return repr(value)
    return id(value)


def _shorten_completion(completion: Content, prefix_text: str, part: _Part, turns: Turns) -> Content:
    """What the argument `completions` would have held, had the episode ended after `part`."""
    if isinstance(completion, str):
        return prefix_text
    answers = [index for index, message in enumerate(completion) if message.get("role") == "assistant"]
    if len(answers) != len(turns):  # one message holds all turns, as with a `rollout_func`
        return [{"role": "assistant", "content": prefix_text}]
    turn_start, turn_end = turns[part.turn]
    if part.prefix_end >= turn_end:  # the whole turn, and the replies to it
        return completion[: answers[part.turn + 1]]
    return [*completion[: answers[part.turn]], {"role": "assistant", "content": prefix_text[turn_start:]}]


async def _await_rewards(plan: _Plan, results: list[Awaitable[Iterable[Reward]]]) -> list[list[Span] | None]:
    return _rewards(plan, await asyncio.gather(*results))


def _rewards(plan: _Plan, results: Sequence[Iterable[Reward]]) -> list[list[Span] | None]:
    """Each completion's spans, from the results of the function's calls."""
    scores: list[float | None] = []
    for size, result in zip(plan.call_sizes, results, strict=True):
        rewards = list(result)
        if len(rewards) != size:
            raise ValueError(f"it returned {len(rewards)} rewards for {size} texts")
        scores += [total_score(as_python(reward)) for reward in rewards]

    whole_scores = scores[: len(plan.parts)]
    prefix_scores = dict(zip(plan.prefixes, scores[len(plan.parts) :], strict=True))
    return [
        None if whole_score is None else _differences(parts, [prefix_scores[key] for key in keys], whole_score)
        for parts, keys, whole_score in zip(plan.parts, plan.prefix_keys, whole_scores, strict=True)
    ]


def _differences(parts: list[_Part], prefix_scores: list[float | None], whole_score: float) -> list[Span]:
    """reward[k] = score[k] - score[k - 1]. A part whose prefix has no score joins the next part."""
    spans = []
    first = 0  # the first part that is in no span yet
    previous_score = 0.0
    for index, score in enumerate(prefix_scores):
        if score is not None:
            spans.append(Span(parts[first].start, parts[index].end, score - previous_score))
            first = index + 1
            previous_score = score
    return [*spans, FinalSpan(parts[first].start, parts[-1].end, whole_score - previous_score)]
