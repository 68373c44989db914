"""Calling all of a run's reward functions on a batch of episodes, and assigning their scores to tokens."""

import asyncio
import copy
import inspect
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any

import torch
from transformers import TrainerState

from ..background import EventLoop
from ..errors import RewardError, ServerError
from ..generation.replies import parsed, response_parser
from ..records import Content, Reach, Row, Span
from ..rewards.alignment import TokenScore, Turn, WholeScore, decode, to_token_rewards, turns_of
from ..rewards.protocol import RewardFunction, Run, Transcript, call_by_keyword, call_if_present, name_of, reach_of
from ..rollout import CANCELLED_SCORE, METRICS, Episodes, Prompts, Rewards, cancel_out
from ..runtime.processes import interruptible
from ..statistics import last_tokens
from ..terminal import get_logger
from .prompts import columns_of

logger = get_logger(__name__)

Arguments = dict[str, Any]
"""The keyword arguments of a reward function. All but `trainer_state` are lists with an entry for each completion."""

_DATASET_COLUMN_WINS = ("prompt_ids", "logprobs", "finished", "turns", "environments", "turn_rewards")
"""A dataset's column of one of these names takes the place of our argument."""


class RewardManager:
    """Turns the results of reward functions into a `Rewards`.

    Args:
        functions: The reward functions.
        run: What a function's `bind` method is told about the run.
        weights: One for each function. By default, all are 1.
        reach: One for each function, in place of its own. None keeps the function's own.
        missing_eos_penalty: Subtracted from a truncated completion. It counts as one more function, after the others.
        loop: Where async functions run. An environment's rewards must share the environment's loop.
    """

    def __init__(
        self,
        functions: Sequence[RewardFunction],
        run: Run,
        weights: Sequence[float] | None = None,
        reach: Sequence[Reach] | None = None,
        missing_eos_penalty: float | None = None,
        loop: EventLoop | None = None,
    ) -> None:
        self.functions = list(functions)
        self.tokenizer = run.tokenizer
        self.weights = list(weights or [1.0] * len(functions))
        self.reach = list(reach or [None] * len(functions))
        self.missing_eos_penalty = missing_eos_penalty
        self.loop = loop or EventLoop()
        self.trainer_state: TrainerState | None = None

        names = [name_of(function) for function in functions]
        self.names = [f"{name}_{index}" if names.count(name) > 1 else name for index, name in enumerate(names)]
        self.seconds = dict.fromkeys(self.names, 0.0)
        """How long each function took on the last batch."""
        self._parser = response_parser(run.tokenizer)
        self._has_warned_of_none = False
        for function in functions:
            reach_of(function)  # refuses a reach that is misspelt
            call_if_present(function, "bind", run)

    def __call__(self, prompts: Prompts, episodes: Episodes) -> Rewards:
        device = episodes.input_ids.device
        turns = self._turns(episodes)
        arguments = self.with_columns(prompts.rows, self.reward_kwargs(prompts, episodes, turns))
        with interruptible(), torch.autocast(device.type, enabled=False):  # a reward model keeps its own precision
            rewards = self.score(arguments, episodes.loss_mask.shape[1], prompts.indices, turns)
        if not rewards.scored.all() and not self._has_warned_of_none:
            self._has_warned_of_none = True
            logger.warning(
                f"No reward function scored {int((~rewards.scored).sum())} of {len(episodes)} completions: each gave "
                "None. Such completions are not trained on and enter no mean. completions/unscored_ratio counts them."
            )
        rewards = rewards.to(device)
        if self.missing_eos_penalty:
            last_token = last_tokens(episodes.loss_mask & rewards.scored[:, None])
            rewards.applies[-1] = rewards.scored
            rewards.reward_mask[-1] = last_token
            rewards.scores[-1] = -self.missing_eos_penalty * (last_token & ~episodes.finished[:, None])
        return rewards

    def reach_of(self, function: int, data_source: str | None = None) -> Reach:
        """The reach of the function with that index. A `Router`'s depends on the row's `data_source`."""
        if self.reach[function] is not None:
            return self.reach[function]
        return reach_of(self.functions[function], data_source)

    # From results to `Rewards`.

    def score(
        self, arguments: Arguments, width: int, rows: Sequence[int], turns: Sequence[Sequence[Turn]] = ()
    ) -> Rewards:
        """Call every function, and assign its scores to tokens. The result is on the CPU.

        Args:
            width: T, the number of token positions.
            rows: Each completion's index in the dataset, for error messages.
            turns: Each completion's turns, if episodes can have several.
        """
        rewards = self._empty_rewards(arguments, width)
        for function, results in enumerate(self._call_all(arguments, rewards, rows)):
            for row, result in enumerate(results):
                if result is None:
                    continue
                text = arguments["completion_texts"][row]
                completion = arguments["completion_ids"][row], text, self.tokenizer
                row_turns = turns[row] if turns else ()
                try:
                    scores, spans = to_token_rewards(result, *completion, turns=row_turns)
                    if rewards.reach[function][row] == "total":  # as if the function had given one number
                        scores, _ = to_token_rewards(sum(x.score for x in scores), *completion, turns=row_turns)
                except (ValueError, TypeError) as error:
                    where = _describe_row(rows[row], text)
                    raise RewardError(f"Reward function {self.names[function]}, {where}: {error}.") from None
                self._record(rewards, function, row, scores, spans)
                if rewards.applies[function, row]:
                    self._record_coverage(rewards, function, row, scores, row_turns, has_spans=bool(spans))
        return rewards

    def _empty_rewards(self, arguments: Arguments, width: int) -> Rewards:
        """A `Rewards` in which every function has given None."""
        count = len(arguments["completion_ids"])
        sources = arguments.get("data_source") or [None] * count
        names = list(self.names)
        weights = list(self.weights)
        reach = [[self.reach_of(function, source) for source in sources] for function in range(len(names))]
        if self.missing_eos_penalty:
            names.append("missing_eos_penalty")
            weights.append(1.0)
            reach.append([None] * count)
        return Rewards(
            names=names,
            scores=torch.zeros(len(names), count, width),
            reward_mask=torch.zeros(len(names), count, width, dtype=torch.bool),
            applies=torch.zeros(len(names), count, dtype=torch.bool),
            weights=weights,
            reach=reach,
            by_function=[dict.fromkeys(self.names) for _ in range(count)],
            spans=[{} for _ in range(count)],
        )

    def _record(
        self, rewards: Rewards, function: int, row: int, scores: list[TokenScore], spans: list[Span] | None
    ) -> None:
        """Record the scores that one function gave one completion."""
        name = self.names[function]
        weight = self.weights[function]
        by_token = defaultdict[int, float](float)
        for _, last, score in scores:
            by_token[last] += score
        total = sum(by_token.values())
        rewards.by_function[row][name] = total
        rewards.logged[f"rewards/{name}/mean"].append(total)
        if spans:
            rewards.spans[row][name] = spans
        if weight == 0:
            # The function is only logged. If it counted as applying, it would change which completions are trained,
            # and how far back the KL penalty reaches.
            return

        tokens = function, row, list(by_token)
        rewards.applies[function, row] = True
        rewards.scores[tokens] = torch.tensor(list(by_token.values())) * weight
        rewards.reward_mask[tokens] = True

    def _record_coverage(
        self,
        rewards: Rewards,
        function: int,
        row: int,
        scores: list[TokenScore],
        turns: Sequence[Turn],
        *,
        has_spans: bool,
    ) -> None:
        """Record in `rewards.covered` the credit that does not follow from the tokens on which the scores land."""
        reach = rewards.reach[function][row]
        if reach == "span":
            # This reach credits every token of a span, so it also needs to know where each span starts.
            covering = [score for score in scores if has_spans or score.first < score.last]
        elif reach not in (None, "all", "total") and any(isinstance(score, WholeScore) for score in scores):
            covering = _spread_whole_score(scores, reach, turns)
        else:
            return
        for first, last, score in covering:
            rewards.covered.setdefault((function, row, last), []).append((first, score * self.weights[function]))
        for last in {score.last for score in covering}:
            if cancel_out([score for _, score in rewards.covered[function, row, last]]):
                rewards.scores[function, row, last] = CANCELLED_SCORE

    # The functions' arguments.

    def reward_kwargs(self, prompts: Prompts, episodes: Episodes, turns: list[list[Turn]] | None = None) -> Arguments:
        """The arguments that come from sampling. `with_columns` adds the dataset's."""
        ids = episodes.ids()
        texts = [decode(self.tokenizer, row) for row in ids]
        turn_ranges = [[turn.characters for turn in row] for row in turns or self._turns(episodes)]
        if turn_ranges:
            texts = list(map(Transcript.of, texts, turn_ranges))
        else:
            turn_ranges = [[(0, len(text))] for text in texts]
        prompt_ids = episodes.columns.get("prompt_ids", prompts.ids)
        given_prompts = [copy.deepcopy(row["prompt"]) for row in prompts.rows]
        completions = episodes.columns.get("completions")
        return {
            "prompts": given_prompts,
            "completions": completions or list(map(self._completion, given_prompts, prompt_ids, ids, texts)),
            "completion_ids": ids,
            "completion_texts": texts,
            "prompt_ids": [list(row) for row in prompt_ids],
            "logprobs": episodes.lists(episodes.logprobs),
            "finished": episodes.finished.tolist(),
            "turns": turn_ranges,
        } | episodes.columns

    def with_columns(self, rows: Sequence[Row], sampled: Arguments) -> Arguments:
        """The `sampled` arguments, the other columns of the dataset's `rows`, and `trainer_state`."""
        arguments: Arguments = columns_of(rows)
        for name, values in sampled.items():
            if name not in _DATASET_COLUMN_WINS or name not in arguments:
                arguments[name] = values
        return arguments | {"trainer_state": self.trainer_state}

    def _turns(self, episodes: Episodes) -> list[list[Turn]]:
        """Each episode's turns. Empty for a sampler whose episodes are always one turn, which adds no `columns`."""
        if not episodes.columns:
            return []
        rows = zip(episodes.ids(), episodes.lists(episodes.loss_mask), strict=True)
        return [turns_of(self.tokenizer, ids, decode(self.tokenizer, ids), is_policys) for ids, is_policys in rows]

    def _completion(self, prompt: Content, prompt_ids: list[int], ids: list[int], text: str) -> Content:
        """As in TRL, the completion of a text is text, and the completion of a chat is a list of messages."""
        if isinstance(prompt, str):
            return text
        if self._parser is None:
            return [{"role": "assistant", "content": text}]
        return [parsed(self._parser, ids, prompt_ids)]

    def _logging_arguments(self, function_name: str, rewards: Rewards) -> dict[str, Callable[..., None]]:
        def log_metric(name: str, value: float) -> None:
            is_taken = name in METRICS or any(name == f"rewards/{other}/mean" for other in self.names)
            key = f"rewards/{function_name}/{name}" if is_taken else name
            # Once for each row, so that a process with more rows counts for more.
            rewards.logged[key].extend([float(value)] * len(rewards.scored))

        def log_extra(column: str, values: Sequence[object]) -> None:
            rewards.extra[column].extend(values)

        return {"log_metric": log_metric, "log_extra": log_extra}

    # Calling the functions.

    def _call_all(self, arguments: Arguments, rewards: Rewards, rows: Sequence[int]) -> list[Sequence[Any]]:
        """Each function's list of results. All are started first, so that the async ones run side by side."""
        started = [self._start(function, arguments, rewards, rows) for function in range(len(self.functions))]
        return [self._finish(function, call, arguments, rows) for function, call in enumerate(started)]

    def _start(self, function: int, arguments: Arguments, rewards: Rewards, rows: Sequence[int]) -> object:
        """The function's result, or a `Future` of it."""
        name = self.names[function]
        # Each function gets its own lists, so that one which sorts or pops does not misplace the next one's scores.
        copies = {key: list(value) if isinstance(value, list) else value for key, value in arguments.items()}
        copies["completion_ids"] = [list(ids) for ids in copies["completion_ids"]]
        start = time.perf_counter()
        try:
            result = call_by_keyword(self.functions[function], copies | self._logging_arguments(name, rewards))
            self.seconds[name] = time.perf_counter() - start
            return self.loop.start(result) if inspect.isawaitable(result) else result
        except ServerError:  # no row is to blame, and nor is the function
            raise
        except (Exception, SystemExit) as error:
            raise self._blame(self.functions[function], error, arguments, rows) from error

    def _finish(self, function: int, call: object, arguments: Arguments, rows: Sequence[int]) -> Sequence[Any]:
        """Wait for the result of `_start`, and check that it has one entry for each completion."""
        name = self.names[function]
        start = time.perf_counter()
        try:
            result: Any = call.result() if isinstance(call, Future) else call
            if inspect.isgenerator(result):
                result = list(result)
        except ServerError:
            raise
        except (Exception, SystemExit, asyncio.CancelledError) as error:
            raise self._blame(self.functions[function], error, arguments, rows) from error
        self.seconds[name] += time.perf_counter() - start

        is_list = isinstance(result, list | tuple) or getattr(result, "ndim", 0) > 0
        if not is_list or len(result) != len(rows):
            returned = f"{len(result)} rewards" if is_list else f"{result!r:.80}"
            first = _describe_row(rows[0], arguments["completion_texts"][0])
            raise RewardError(
                f"Reward function {name} returned {returned} for {len(rows)} completions (the first is {first}); "
                "expected a list with one entry for each."
            )
        return result.tolist() if hasattr(result, "tolist") else result

    def _blame(
        self, function: RewardFunction, error: BaseException, arguments: Arguments, rows: Sequence[int]
    ) -> RewardError:
        """An exception does not say which row caused it, so call the function again on one row at a time."""
        what = f"Reward function {name_of(function)} raised {type(error).__name__} ({error})"
        if isinstance(error, ConnectionError | TimeoutError):  # a server that is down is not asked again for each row
            return RewardError(f"{what}.")
        texts = arguments["completion_texts"]
        no_logging = dict.fromkeys(["log_metric", "log_extra"], lambda *_args, **_kwargs: None)
        for row in range(len(rows)):
            one = {key: value[row : row + 1] if isinstance(value, list) else value for key, value in arguments.items()}
            try:
                result = call_by_keyword(function, one | no_logging)
                if inspect.isawaitable(result):
                    self.loop.start(result).result()
            except (Exception, SystemExit) as again:
                if type(again) is type(error):
                    return RewardError(f"{what} on {_describe_row(rows[row], texts[row])}.")
        first = _describe_row(rows[0], texts[0])
        return RewardError(f"{what} on a batch of {len(rows)}, though on no row alone; the first is {first}.")


def _spread_whole_score(scores: list[TokenScore], reach: Reach, turns: Sequence[Turn]) -> list[TokenScore]:
    """Spans that give every token the rest of a score for the whole, where `reach` is "part" or a discount.

    The score lands on the last token, from which the reach carries only a fraction of it to token t. So token t lacks
    whole × (1 - fraction[t]). Each span starts where that lack changes, holds the change, and ends on the last token.
    """
    whole = sum(score.score for score in scores if isinstance(score, WholeScore))
    last = max(score.last for score in scores)
    tokens = [token for turn in turns for token in turn.tokens] or list(range(last + 1))
    if isinstance(reach, float | int):
        fractions = [reach**distance for distance in reversed(range(len(tokens)))]
    else:
        previous_score = max((score.last for score in scores if score.last < last), default=-1)
        fractions = [float(token > previous_score) for token in tokens]

    spans = []
    previous_lack = None
    for token, fraction in zip(tokens, fractions, strict=True):
        lack = whole * (1 - fraction)
        if lack != previous_lack:
            spans.append(TokenScore(token, last, lack - (previous_lack or 0.0)))
        previous_lack = lack
    # The last token lacks nothing, so these spans add up to 0. But the spans of a token must add up to its score, as
    # clipping and scaling change them in proportion to it. A span of that token alone does it, and credits no other.
    return [*spans, TokenScore(last, last, sum(score.score for score in scores if score.last == last))]


def _describe_row(row: int, text: str) -> str:
    return f"row {row} of the dataset, completion {text[:200]!r}"
