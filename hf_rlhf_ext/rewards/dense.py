"""A dense reward from one that gives a single number, by scoring prefixes."""

import asyncio
import inspect
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

from ..data.errors import count_and_warn
from ..records import Content, Span
from ..terminal import get_logger
from .protocol import (
    DenseReward,
    FinalSpan,
    RewardFunction,
    Run,
    Transcript,
    call_by_keyword,
    call_if_present,
    is_reward_model,
    name_of,
    model_texts,
    token_ends,
    token_at,
    total_score,
)
from .reward_model import RewardModel
from .sentences import sentence_ends

logger = get_logger(__name__)


def _ends_of(pattern: str) -> Callable[[str], list[int]]:
    return lambda text: [match.end() for match in re.finditer(pattern, text)]


PARTS: dict[str, Callable[[str], list[int]]] = {
    "word": _ends_of(r"[\u3040-\u30ff\u4e00-\u9fff]|[^\s\u3040-\u30ff\u4e00-\u9fff]+"),  # unspaced scripts: a character
    "sentence": lambda text: sorted({*sentence_ends(text), *_ends_of(r"\S(?=[^\S\n]*\n)")(text)}),
    "line": _ends_of(r"\S(?=[^\S\n]*\n)"),
    "paragraph": _ends_of(r"\S(?=[^\S\n]*\n[^\S\n]*\n)"),
    "turn": lambda text: [],
}
"""Where the parts of one turn end. White space belongs to the part after it, as it does to the token."""
_OF_THE_COMPLETION = {
    "completions",
    "completion_texts",
    "completion_ids",
    "logprobs",
    "finished",
    "turns",
    "prompt_ids",
}


class _Part(NamedTuple):
    start: int
    end: int
    turn: int
    seen: int
    """Where its prefix ends. That of a turn's last part takes in the environment's reply."""


class Dense(DenseReward):
    """Pays each part of a completion the difference that it makes to `function`'s score of the text so far.

    The parts add up to the score of the whole. It costs a call for each different prefix. See docs/credit.md.

    Args:
        function: A reward that gives one number, plain or `async`; or a reward model, or its name.
        by: "word", "sentence", "line", "paragraph" or "turn".
        max_parts: In a completion with more, neighbouring parts are joined: the text to score grows with their square.
        batch_size: Prefixes in one call.
    """

    def __init__(self, function: Any, by: str = "sentence", *, max_parts: int = 256, batch_size: int = 256) -> None:
        if by not in PARTS:
            raise ValueError(f"by is {by!r}; expected one of {', '.join(PARTS)}.")
        if max_parts < 1 or batch_size < 1:
            raise ValueError("max_parts and batch_size must be 1 or more.")
        self.func = RewardModel(function) if is_reward_model(function) else function
        if not callable(self.func):
            raise ValueError(f"Dense takes a reward function or a reward model, not {function!r:.80}.")
        self.by, self.max_parts, self.batch_size = by, max_parts, batch_size
        self._tokenizer: Any = None
        self._has_said_its_cost = False
        self._counts: Counter[str] = Counter()

    def bind(self, run: Run) -> None:
        self._tokenizer = run.tokenizer
        call_if_present(self.func, "bind", run)

    def scalar(self) -> RewardFunction:
        """The function itself."""
        return self.func

    def __call__(self, **arguments: Any) -> Any:
        texts = arguments.get("completion_texts") or model_texts(arguments.get("completions"), None)
        arguments["completion_texts"] = texts
        turns = [getattr(text, "turns", [(0, len(text))]) for text in texts]
        parts = [self._parts(text, own) for text, own in zip(texts, turns, strict=True)]
        prefixes: dict[Any, dict[str, Any]] = {}
        keys: list[list[Any]] = []
        for row, own in enumerate(parts):
            keys.append([])
            for key, prefix in self._prefixes(arguments, row, own[:-1], turns[row]):
                keys[row].append(key)
                prefixes.setdefault(key, prefix)
        self._say_cost(texts, [prefix["completion_texts"] for prefix in prefixes.values()], arguments.get("log_metric"))

        # The whole completions are scored just as without Dense, so what the function logs is about them.
        shared = arguments | dict.fromkeys(["log_metric", "log_extra"], lambda *_args, **_kwargs: None)
        calls, waiting = [arguments], iter(prefixes.values())
        while batch := list(islice(waiting, self.batch_size)):
            calls.append(shared | {name: [prefix[name] for prefix in batch] for name in batch[0]})
        sizes = [len(call["completion_texts"]) for call in calls]
        results = [call_by_keyword(self.func, call) for call in calls]
        spans = partial(_differences, parts, keys, list(prefixes), sizes)
        return _awaited(spans, results) if inspect.isawaitable(results[0]) else spans(results)

    def _parts(self, text: str, turns: Sequence[tuple[int, int]]) -> list[_Part]:
        parts = []
        for turn, (start, end) in enumerate(turns):
            own, following = text[start:end], turns[turn + 1][0] if turn + 1 < len(turns) else len(text)
            visible_length = len(own.rstrip())
            cuts = [start + cut for cut in PARTS[self.by](own) if cut < visible_length]
            parts += [_Part(low, high, turn, high) for low, high in zip([start, *cuts], cuts, strict=False)]
            parts.append(_Part(cuts[-1] if cuts else start, end, turn, following))
        if len(parts) <= self.max_parts:
            return parts
        joined = f"with parts joined, to fit max_parts={self.max_parts}"
        count_and_warn(f"Dense({name_of(self)}, by={self.by!r})", self._counts, Counter([joined]))
        return _join_parts(parts, self.max_parts)

    def _prefixes(
        self, arguments: dict[str, Any], row: int, parts: list[_Part], turns: Sequence[tuple[int, int]]
    ) -> Iterator[tuple[Any, dict[str, Any]]]:
        """A row's arguments as they were after each of `parts`, each with a key that equal ones share."""
        whole = {name: values[row] for name, values in arguments.items() if isinstance(values, list | tuple)}
        text, ids = whole["completion_texts"], whole.get("completion_ids")
        task = tuple(_identity(name, value) for name, value in whole.items() if name not in _OF_THE_COMPLETION)
        ends = token_ends(self._tokenizer, ids, text) if parts and ids and self._tokenizer else None
        for part in parts:
            so_far = [(start, min(end, part.seen)) for start, end in turns[: part.turn + 1]]
            own: dict[str, Any] = {"completion_texts": Transcript.of(text[: part.seen], so_far), "finished": False}
            own["completions"] = _messages_until(whole.get("completions", text), own["completion_texts"], part, turns)
            own |= {"turns": so_far, "turn_rewards": whole.get("turn_rewards", [])[: part.turn + 1]}
            count = token_at(ends, part.seen) + 1 if ends else 0
            # Outside a run there is no tokenizer to cut these by.
            own |= {
                name: whole[name][:count] if ends else None for name in ("completion_ids", "logprobs") if name in whole
            }
            prefix = whole | {name: value for name, value in own.items() if name in whole}
            yield (task, text[: part.seen], tuple(prefix.get("completion_ids") or ())), prefix

    def _say_cost(self, texts: Sequence[str], prefixes: list[str], log_metric: Callable[..., None] | None) -> None:
        name, times = name_of(self), 1 + sum(map(len, prefixes)) / max(sum(map(len, texts)), 1)
        if log_metric is not None and texts:
            log_metric(f"rewards/{name}/prefixes", len(prefixes) / len(texts))
        if prefixes and not self._has_said_its_cost:
            self._has_said_its_cost = True
            logger.warning(
                f"Dense({name}, by={self.by!r}) scores {len(prefixes):,} prefixes beside {len(texts):,} completions: "
                f"{times:.1f} times their text."
            )


def _join_parts(parts: list[_Part], count: int) -> list[_Part]:
    """Join neighbours into `count` parts of about equal size, within their turns unless there are more turns."""
    turn_ends = list({part.turn: index for index, part in enumerate(parts)}.values())
    if len(turn_ends) >= count:
        lasts = [turn_ends[len(turn_ends) * (k + 1) // count - 1] for k in range(count)]
    else:
        inner = sorted(set(range(len(parts))) - set(turn_ends))
        spare = count - len(turn_ends)
        lasts = sorted(turn_ends + [inner[(len(inner) + 1) * (k + 1) // (spare + 1) - 1] for k in range(spare)])
    firsts = [0, *(last + 1 for last in lasts[:-1])]
    return [parts[last]._replace(start=parts[first].start) for first, last in zip(firsts, lasts, strict=True)]


def _identity(name: str, value: Any) -> Any:
    """A group's rows share their columns' objects, and each has its own copy of the prompt."""
    return repr(value) if name == "prompts" or isinstance(value, str | int | float | None) else id(value)


def _messages_until(completion: Content, text: str, part: _Part, turns: Sequence[tuple[int, int]]) -> Content:
    """What `completions` would have held, had the episode ended with `text`."""
    if isinstance(completion, str):
        return text
    answers = [index for index, message in enumerate(completion) if message.get("role") == "assistant"]
    if len(answers) != len(turns):  # all of its turns stand in one message
        return [{"role": "assistant", "content": text}]
    if part.seen >= turns[part.turn][1]:
        return completion[: answers[part.turn + 1]]
    return [*completion[: answers[part.turn]], {"role": "assistant", "content": text[turns[part.turn][0] :]}]


def _differences(
    parts: list[list[_Part]], keys: list[list[Any]], prefixes: list[Any], sizes: list[int], results: list[Any]
) -> list[list[Span] | None]:
    """A part whose prefix has no score joins the next."""
    scores = []
    for size, result in zip(sizes, results, strict=True):
        if len(result := list(result)) != size:
            raise ValueError(f"it returned {len(result)} rewards for {size} texts")
        scores += [total_score(each.tolist() if hasattr(each, "tolist") else each) for each in result]
    known = dict(zip(prefixes, scores[len(parts) :], strict=True))
    rewards: list[list[Span] | None] = []
    for (*earlier, last), own, whole in zip(parts, keys, scores, strict=False):
        spans, start, before = list[Span](), None, 0.0
        for part, score in zip(earlier, map(known.get, own), strict=True):
            start = part.start if start is None else start
            if score is not None:
                spans.append(Span(start, part.end, score - before))
                start, before = None, score
        start = last.start if start is None else start
        rewards.append(None if whole is None else [*spans, FinalSpan(start, last.end, whole - before)])
    return rewards


async def _awaited(finish: Callable[[list[Any]], Any], results: list[Any]) -> Any:
    return finish(await asyncio.gather(*results))
