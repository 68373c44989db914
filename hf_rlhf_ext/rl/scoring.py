"""Calling all of a run's reward functions on a batch of episodes."""

import asyncio
import copy
import inspect
import time
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any

import torch

from ..background import EventLoop
from ..generation.replies import parsed, response_parser
from ..records import Content, Reach, Row, Span
from ..rewards.protocol import (
    RewardError,
    RewardFunction,
    Run,
    TokenScore,
    Transcript,
    Turn,
    call_by_keyword,
    call_if_present,
    decode,
    name_of,
    reach_of,
    to_token_rewards,
    turns_of,
)
from ..rollout import CANCELLED_SCORE, METRICS, Episodes, Prompts, Rewards, cancel_out
from ..runtime.processes import interruptible
from ..statistics import last_tokens
from ..terminal import get_logger
from .prompts import columns_of

logger = get_logger(__name__)

_COLUMN_WINS = ("prompt_ids", "logprobs", "finished", "turns", "environments", "turn_rewards")


class RewardManager:
    """`missing_eos_penalty` counts as one more function, after the others. A `reach` wins over its function's own."""

    def __init__(
        self,
        functions: Sequence[RewardFunction],
        run: Run,
        weights: Sequence[float] | None = None,
        reach: Sequence[Reach] | None = None,
        missing_eos_penalty: float | None = None,
        loop: EventLoop | None = None,
    ) -> None:
        self.functions, self.tokenizer, self.missing_eos_penalty = list(functions), run.tokenizer, missing_eos_penalty
        self.weights, self.reach = list(weights or [1.0] * len(functions)), list(reach or [None] * len(functions))
        names = [name_of(function) for function in functions]
        self.names = [f"{name}_{i}" if names.count(name) > 1 else name for i, name in enumerate(names)]
        self.trainer_state: Any = None
        self.loop, self.seconds = loop or EventLoop(), dict.fromkeys(self.names, 0.0)
        self._parser, self._warned = response_parser(run.tokenizer), False
        for function in functions:
            reach_of(function)  # refuses one that is misspelt
            call_if_present(function, "bind", run)

    def __call__(self, prompts: Prompts, episodes: Episodes) -> Rewards:
        turns, device = self._turns(episodes), episodes.input_ids.device
        arguments = self.with_columns(prompts.rows, self.reward_kwargs(prompts, episodes, turns))
        with interruptible(), torch.autocast(device.type, enabled=False):  # a judge keeps its own precision
            rewards = self.score(arguments, episodes.loss_mask.shape[1], prompts.indices, turns)
        if not rewards.scored.all() and not self._warned:
            self._warned = True
            logger.warning(
                f"No reward function scored {int((~rewards.scored).sum())} of {len(episodes)} completions: each gave "
                "None. Such completions teach nothing and enter no mean; completions/unscored_ratio is their share."
            )
        vars(rewards).update({name: x.to(device) for name, x in vars(rewards).items() if torch.is_tensor(x)})
        if self.missing_eos_penalty:
            rewards.applies[-1] = rewards.scored
            rewards.reward_mask[-1] = last = last_tokens(episodes.loss_mask & rewards.scored[:, None])
            rewards.scores[-1] = -self.missing_eos_penalty * (last & ~episodes.finished[:, None])
        return rewards

    def reach_of(self, index: int, data_source: str | None = None) -> Reach:
        if self.reach[index] is not None:
            return self.reach[index]
        return reach_of(self.functions[index], data_source)

    def score(
        self, arguments: dict[str, Any], width: int, rows: Sequence[int], turns: Sequence[Sequence[Turn]] = ()
    ) -> Rewards:
        """On `width` token positions, within any `turns`. `rows`, indices in the dataset, are for errors."""
        ids, texts = arguments["completion_ids"], arguments["completion_texts"]
        names = [*self.names, *["missing_eos_penalty"] * bool(self.missing_eos_penalty)]
        scores, sources = torch.zeros(len(names), len(ids), width), arguments.get("data_source") or [None] * len(ids)
        reward_mask = torch.zeros_like(scores, dtype=torch.bool)
        rewards = Rewards(
            names,
            scores,
            reward_mask,
            applies=torch.zeros(scores.shape[:2], dtype=torch.bool),
            weights=[*self.weights, 1.0][: len(names)],
            reach=[[self.reach_of(i, x) if i < len(self.names) else None for x in sources] for i in range(len(names))],
            by_function=[dict.fromkeys(self.names) for _ in ids],
            spans=[{} for _ in ids],
        )
        for index, results in enumerate(self._call_all(arguments, rewards, rows)):
            for row, result in ((row, result) for row, result in enumerate(results) if result is not None):
                on_tokens = partial(to_token_rewards, ids=ids[row], text=texts[row], tokenizer=self.tokenizer)
                try:
                    own, spans = on_tokens(result, turns=turns[row] if turns else ())
                    if rewards.reach[index][row] == "total":
                        own, _ = on_tokens(sum(each.score for each in own), turns=turns[row] if turns else ())
                except (ValueError, TypeError) as error:
                    raise RewardError(
                        f"Reward function {names[index]}, {_where(rows[row], texts[row])}: {error}."
                    ) from None
                self._add(rewards, index, row, own, spans)
        return rewards

    def _add(self, rewards: Rewards, index: int, row: int, scores: list[TokenScore], spans: list[Span] | None) -> None:
        """Record the scores that function `index` gave the completion in `row`."""
        name = self.names[index]
        weight = self.weights[index]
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

        tokens = index, row, list(by_token)
        rewards.applies[index, row] = True
        rewards.scores[tokens] = torch.tensor(list(by_token.values())) * weight
        rewards.reward_mask[tokens] = True
        if rewards.reach[index][row] != "span":
            return
        for first, last, score in scores:
            if spans or first < last:
                rewards.covered.setdefault((index, row, last), []).append((first, score * weight))
        for last in by_token:
            if cancel_out([score for _, score in rewards.covered.get((index, row, last), ())]):
                rewards.scores[index, row, last] = CANCELLED_SCORE

    def reward_kwargs(
        self, prompts: Prompts, episodes: Episodes, turns: list[list[Turn]] | None = None
    ) -> dict[str, list[Any]]:
        """The arguments that are not the dataset's other columns."""
        spans = [[turn.characters for turn in row] for row in turns or self._turns(episodes)]
        prompt_ids = episodes.columns.get("prompt_ids", prompts.ids)
        given, ids = [copy.deepcopy(row["prompt"]) for row in prompts.rows], episodes.ids()
        texts = [decode(self.tokenizer, row) for row in ids]
        texts = list(map(Transcript.of, texts, spans)) if spans else texts
        return {
            "prompts": given,
            "completions": episodes.columns.get("completions")
            or list(map(self._completion, given, prompt_ids, ids, texts)),
            "completion_ids": ids,
            "completion_texts": texts,
            "prompt_ids": [list(row) for row in prompt_ids],
            "logprobs": episodes.lists(episodes.logprobs),
            "finished": episodes.finished.tolist(),
            "turns": spans or [[(0, len(text))] for text in texts],
        } | episodes.columns

    def _turns(self, episodes: Episodes) -> list[list[Turn]]:
        """Empty for a sampler whose episodes are always one turn."""
        tokenizer = self.tokenizer
        rows = zip(episodes.ids(), episodes.lists(episodes.loss_mask), strict=True) if episodes.columns else ()
        return [turns_of(tokenizer, ids, decode(tokenizer, ids), sampled) for ids, sampled in rows]

    def with_columns(self, rows: Sequence[Row], kwargs: dict[str, list[Any]]) -> dict[str, Any]:
        columns = columns_of(rows)
        ours = {name: values for name, values in kwargs.items() if not (name in _COLUMN_WINS and name in columns)}
        return columns | ours | {"trainer_state": self.trainer_state}

    def _completion(self, prompt: Content, prompt_ids: list[int], ids: list[int], text: str) -> Content:
        if isinstance(prompt, str):
            return text
        if self._parser is None:
            return [{"role": "assistant", "content": text}]
        return [parsed(self._parser, ids, prompt_ids)]

    def _loggers(self, function_name: str, rewards: Rewards) -> dict[str, Any]:
        def log_metric(name: str, value: float) -> None:
            is_taken = name in METRICS or any(name == f"rewards/{each}/mean" for each in self.names)
            key = f"rewards/{function_name}/{name}" if is_taken else name
            # Once for each row, so that processes with more rows count for more.
            rewards.logged[key].extend([float(value)] * len(rewards.scored))

        return {"log_metric": log_metric, "log_extra": lambda column, values: rewards.extra[column].extend(values)}

    def _call_all(self, arguments: dict[str, Any], rewards: Rewards, rows: Sequence[int]) -> list[Sequence[Any]]:
        """Async functions are started as they come, and run together while the others are called."""
        results: list[Any] = []
        for function, name in zip(self.functions, self.names, strict=True):
            try:
                # Each gets its own lists, so one that sorts or pops does not misplace the next one's scores.
                own = {key: list(value) if isinstance(value, list) else value for key, value in arguments.items()}
                own["completion_ids"] = [list(ids) for ids in own["completion_ids"]]
                started, result = time.perf_counter(), call_by_keyword(function, own | self._loggers(name, rewards))
                self.seconds[name] = time.perf_counter() - started
                results.append(self.loop.start(result) if inspect.isawaitable(result) else result)
            except (Exception, SystemExit) as error:
                raise self._blame(function, error, arguments, rows) from error

        for index, (function, name) in enumerate(zip(self.functions, self.names, strict=True)):
            try:
                started = time.perf_counter()
                result = results[index].result() if isinstance(results[index], Future) else results[index]
                results[index] = result = list(result) if inspect.isgenerator(result) else result
                self.seconds[name] += time.perf_counter() - started
            except (Exception, SystemExit, asyncio.CancelledError) as error:
                raise self._blame(function, error, arguments, rows) from error
            is_list = isinstance(result, list | tuple) or getattr(result, "ndim", 0) > 0
            if not is_list or len(result) != len(rows):
                given = f"{len(result)} rewards" if is_list else f"{result!r:.80}"
                first = _where(rows[0], arguments["completion_texts"][0])
                raise RewardError(
                    f"Reward function {name} returned {given} for {len(rows)} completions (the first is {first}); "
                    "expected a list with one entry for each."
                )
            results[index] = result.tolist() if hasattr(result, "tolist") else result
        return results

    def _blame(
        self, function: RewardFunction, error: BaseException, arguments: dict[str, Any], rows: Sequence[int]
    ) -> RewardError:
        """An exception does not say which row caused it, so try them one at a time."""
        if isinstance(error, ConnectionError | TimeoutError):  # a server that is down is not asked again for each row
            return RewardError(f"Reward function {name_of(function)} raised {type(error).__name__} ({error}).")
        texts = arguments["completion_texts"]
        where = f"on a batch of {len(rows)}, though on no row alone; the first is {_where(rows[0], texts[0])}"
        silent = dict.fromkeys(["log_metric", "log_extra"], lambda *_args, **_kwargs: None)
        for row in range(len(rows)):
            one = {key: value[row : row + 1] if isinstance(value, list) else value for key, value in arguments.items()}
            try:
                if inspect.isawaitable(result := call_by_keyword(function, one | silent)):
                    self.loop.start(result).result()
            except (Exception, SystemExit) as again:
                if type(again) is type(error):
                    where = f"on {_where(rows[row], texts[row])}"
                    break
        return RewardError(f"Reward function {name_of(function)} raised {type(error).__name__} ({error}) {where}.")


def _where(row: int, text: str) -> str:
    return f"row {row} of the dataset, completion {text[:200]!r}"
