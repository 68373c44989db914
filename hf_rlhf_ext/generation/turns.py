"""Episodes of several turns: with an environment or tools, or by a user's own `rollout_func`."""

import copy
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..background import in_a_thread
from ..records import Message, Row
from ..rewards.protocol import RewardError, blamed_on
from ..rollout import Episodes, Prompts
from ..runtime.processes import interruptible
from .cache import ReadPrompts
from .decoder import Sampler, may_keep_frozen_states
from .environments import Environments, Session
from .replies import ChatFormat, template_settings

_NEEDED = ("prompt_ids", "completion_ids")


@dataclass
class Trajectory:
    session: Session
    row: Row
    prompt_ids: list[int]
    ids: list[int] = field(default_factory=list)
    sampled: list[bool] = field(default_factory=list)
    messages: list[Message] = field(default_factory=list)
    records: dict[str, list[float]] = field(default_factory=dict)
    """What the sampler knew of each sampled token, by its name in `Episodes`."""
    finished: bool = False
    frozen_hidden_states: Tensor | None = None
    """(tokens - 1, hidden), from its latest turn, for which the sampler read all of it."""

    def extend(self, ids: list[int], *, sampled: bool) -> None:
        self.ids += ids
        self.sampled += [sampled] * len(ids)


@dataclass
class TurnSampler:
    """`sampler` writes each turn. `encode` gives the ids of rows' prompts, and `options` go to the chat template.

    The value head needs each token's position in the whole episode, but `sampler` sees one turn. So `with_values`,
    log-probs and values are recomputed after the last turn.
    """

    sampler: Sampler
    environments: Environments
    form: ChatFormat
    encode: Callable[[Mapping[int, Row]], list[list[int]]]
    options: Mapping[str, Any]
    max_turns: int | None
    with_values: bool = True

    def sync_weights(self) -> None:
        self.sampler.sync_weights()

    def sample(self, prompts: Prompts) -> Episodes:
        episodes = self._begin(prompts)
        going, turns, read = dict(enumerate(episodes)), 0, ReadPrompts()
        while going:
            (calls, device), turns = self._write_turns(prompts, going, read), turns + 1
            steps = {
                row: partial(
                    x.session.step, x.messages[-1], calls[row], is_last=turns == self.max_turns or not x.finished
                )
                for row, x in going.items()
            }
            with interruptible():
                started = {row: in_a_thread(step) for row, step in steps.items() if going[row].session.in_threads}
                # Plain code has the global generators to itself only once those have ended.
                results = {row: outcome.result() for row, outcome in started.items()}
                results |= {row: step() for row, step in steps.items() if row not in started}
            limit = prompts.uniforms.shape[1]
            going = {row: x for row, x in going.items() if results[row] and self._add(x, results[row], limit)}
        self.environments.after_episodes([each.session for each in episodes])
        return _recorded(prompts, episodes, device)

    def _begin(self, prompts: Prompts) -> list[Trajectory]:
        episodes = []
        with interruptible():  # the factory is the user's code too
            sessions = self.environments.sessions(prompts.rows, prompts.task_seeds())
        for index, row, session in zip(prompts.indices, prompts.rows, sessions, strict=True):
            with interruptible():
                row = session.begin(row, self.form)
            episodes.append(Trajectory(session, row, self.encode({index: row})[0]))
        return episodes

    def _write_turns(
        self, prompts: Prompts, going: dict[int, Trajectory], read: ReadPrompts
    ) -> tuple[dict[int, list[Message]], torch.device]:
        """Adds a turn to each episode, and returns its calls. A token's random number follows from its position."""
        limit, contexts = prompts.uniforms.shape[1], [each.prompt_ids + each.ids for each in going.values()]
        room = [limit - len(each.ids) for each in going.values()]
        uniforms = torch.stack([prompts.uniforms[row].roll(-len(x.ids))[: max(room)] for row, x in going.items()])
        indices, rows = [prompts.indices[row] for row in going], [prompts.rows[row] for row in going]
        group = prompts.group[list(going)]
        turns = self.sampler.sample(Prompts(indices, rows, contexts, group, uniforms, prompts.greedy, room, read=read))
        calls = {}
        for (row, each), context, ids, ended in zip(
            going.items(), contexts, turns.ids(), turns.finished.tolist(), strict=True
        ):
            message, calls[row] = self.form.parse(context, ids, each.session.schemas if ended else [])
            each.extend(ids, sampled=True)
            each.messages.append(message)
            each.finished = ended
        hidden, was_read = turns.frozen_hidden_states, turns.read_mask
        for index, each in enumerate(going.values()):
            each.frozen_hidden_states = None if hidden is None else hidden[index, was_read[index]]
        known = ["logprobs", "entropy"] if turns.has_logprobs and not self.with_values else []
        for name in known if turns.sampler_logprobs is None else ["sampler_logprobs"]:
            for each, numbers in zip(going.values(), turns.lists(getattr(turns, name)), strict=True):
                each.records.setdefault(name, []).extend(numbers)
        return calls, turns.input_ids.device

    def _add(self, episode: Trajectory, results: list[Message], limit: int) -> bool:
        """False if the results would leave no room for another token."""
        if sum(len(result["content"]) for result in results) > limit * self.form.longest_token:
            episode.finished = False
            return False
        ids = self.form.results(results, episode.ids[-1], template_settings(self.options, episode.row))
        episode.finished = len(episode.ids) + len(ids) < limit
        if episode.finished:
            episode.extend(ids, sampled=False)
            episode.messages += results
        return episode.finished


def _recorded(prompts: Prompts, episodes: list[Trajectory], device: torch.device) -> Episodes:
    prompts = replace(prompts, ids=[each.prompt_ids for each in episodes])
    sessions = [each.session for each in episodes]
    ids, finished, sampled = ([getattr(each, name) for each in episodes] for name in ("ids", "finished", "sampled"))
    record = Episodes.from_ids(prompts, ids, finished, device, sampled)
    for name in episodes[0].records:
        flat = [number for each in episodes for number in each.records[name]]
        setattr(record, name, record.unflatten(torch.tensor(flat, device=device)))
    record.has_logprobs = "logprobs" in episodes[0].records
    hidden = [each.frozen_hidden_states for each in episodes if each.frozen_hidden_states is not None]
    if len(hidden) == len(episodes) and may_keep_frozen_states(record, hidden[0]):
        was_read = record.read_mask
        record.frozen_hidden_states = hidden[0].new_zeros(*was_read.shape, hidden[0].shape[1])
        record.frozen_hidden_states[was_read] = torch.cat(hidden)
    record.columns = {
        "prompts": [each.row["prompt"] for each in episodes],
        "prompt_ids": prompts.ids,
        "tools": [each.row.get("tools") for each in episodes],
        "completions": [each.messages for each in episodes],
    }
    if sessions[0].environment is not None:
        record.columns["environments"] = [session.environment for session in sessions]
        record.columns["turn_rewards"] = [session.turn_rewards for session in sessions]
    record.metrics = {"completions/mean_turns": [len(session.turn_rewards) for session in sessions]}
    record.metrics |= {name: [x for each in sessions for x in each.metrics[name]] for name in sessions[0].metrics}
    return record


@dataclass
class FunctionSampler:
    """`function` takes the prompts. The policy works out its own log-probs, so the function's are not read."""

    function: Callable[[list[Any]], Mapping[str, Any]]
    eos_ids: Collection[int]
    vocabulary: int
    device: torch.device

    def sync_weights(self) -> None:
        """The function has the trainer, and so the policy's own weights."""

    def sample(self, prompts: Prompts) -> Episodes:
        with interruptible(), blamed_on("rollout_func"):
            output = dict(self.function([copy.deepcopy(row["prompt"]) for row in prompts.rows]))
        if missing := [key for key in _NEEDED if key not in output]:
            raise RewardError(f"rollout_func must return a dict with {', '.join(_NEEDED)}; it lacks {missing[0]}.")
        output.pop("logprobs", None)
        count, limit = prompts.uniforms.shape
        columns = {
            key: _listed(x) if isinstance(x, list | tuple) or getattr(x, "ndim", 0) > 0 else [x] * count
            for key, x in output.items()
        }
        for key, values in columns.items():
            if len(values) != count:
                raise RewardError(f"rollout_func returned {len(values)} {key} for {count} prompts; expected one each.")
        completions, masks = columns.pop("completion_ids"), columns.pop("env_mask", [None] * count)
        masks = [[1] * len(ids) if mask is None else mask for ids, mask in zip(completions, masks, strict=True)]
        for index, prompt, ids, mask in zip(prompts.indices, columns["prompt_ids"], completions, masks, strict=True):
            if not (prompt and any(mask) and len(mask) == len(ids) <= limit):
                raise RewardError(
                    f"rollout_func, row {index} of the dataset: {len(prompt)} prompt_ids, {len(ids)} completion_ids "
                    f"and an env_mask of {len(mask)}, with {sum(mask)} sampled. Expected a prompt, a sampled token, "
                    f"one entry of the mask for each id, and at most max_completion_length={limit} of them."
                )
            if strange := [x for x in (*prompt, *ids) if not (isinstance(x, int) and 0 <= x < self.vocabulary)]:
                raise RewardError(
                    f"rollout_func, row {index} of the dataset: {strange[0]!r:.40} is no token id from 0 to "
                    f"{self.vocabulary - 1}."
                )
        finished = [ids[-1] in self.eos_ids for ids in completions]
        episodes = Episodes.from_ids(
            replace(prompts, ids=columns["prompt_ids"]), completions, finished, self.device, masks
        )
        episodes.columns = columns
        return episodes


def _listed(values: Any) -> list[Any]:
    return [_plain(value) for value in values]


def _plain(value: Any) -> Any:
    """Arrays and their numbers as Python's own."""
    return _listed(value) if type(value) is list else value.tolist() if hasattr(value, "tolist") else value
