"""Episodes of several turns: the model writes, its tool calls are answered, and it writes on."""

import copy
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch

from ..background import in_a_thread
from ..episodes import Episodes, Prompts
from ..records import Message, Row
from ..runtime.signals import interruptible
from .protocol import Sampler
from .tool_calls import ToolFormat
from .tools import Session, Toolbox


@dataclass
class _Episode:
    session: Session
    row: Row
    prompt_ids: list[int]
    ids: list[int] = field(default_factory=list)
    sampled: list[bool] = field(default_factory=list)
    messages: list[Message] = field(default_factory=list)
    records: dict[str, list[float]] = field(default_factory=dict)
    """What the sampler knew of each sampled token, by its name in `Episodes`."""
    finished: bool = False

    def extend(self, ids: list[int], *, sampled: bool) -> None:
        self.ids += ids
        self.sampled += [sampled] * len(ids)


@dataclass
class TurnSampler:
    """`sampler` writes each turn. `encode` gives the ids of rows' prompts, and `options` go to the chat template.

    A value head reads how far the episode has come, which `sampler` does not know. So `with_values`, the policy works
    out its records again.
    """

    sampler: Sampler
    toolbox: Toolbox
    form: ToolFormat
    encode: Callable[[Mapping[int, Row]], list[list[int]]]
    options: Mapping[str, Any]
    most_iterations: int | None
    with_values: bool = True

    def sync_weights(self) -> None:
        self.sampler.sync_weights()

    def sample(self, prompts: Prompts) -> Episodes:
        episodes = self._begin(prompts)
        going, iteration = dict(enumerate(episodes)), 0
        while going:
            calls, device = self._write_turns(prompts, going)
            may_go_on = iteration != self.most_iterations
            with interruptible():
                steps = [partial(_step, going[row].session, calls[row] if may_go_on else []) for row in going]
                results = [outcome.result() for outcome in list(map(in_a_thread, steps))]
            answered = zip(going.items(), results, strict=True)
            going = {
                row: each for (row, each), own in answered if own and self._add(each, own, prompts.uniforms.shape[1])
            }
            iteration += 1
        return _recorded(prompts, episodes, device)

    def _begin(self, prompts: Prompts) -> list[_Episode]:
        episodes = []
        for place, row, session in zip(prompts.places, prompts.rows, self.toolbox.sessions(prompts.rows), strict=True):
            *earlier, last = row["prompt"]
            if session.environment is not None:
                own = {name: x for name, x in row.items() if name != "environment" or not self.toolbox.is_routed}
                with interruptible():
                    last = last | {"content": last["content"] + (session.ask("reset", **copy.deepcopy(own)) or "")}
            row = row | {"prompt": [*earlier, last], "tools": session.schemas}
            episodes.append(_Episode(session, row, self.encode({place: row})[0]))
        return episodes

    def _write_turns(
        self, prompts: Prompts, going: dict[int, _Episode]
    ) -> tuple[dict[int, list[Message]], torch.device]:
        """Adds a turn to each episode, and returns its calls. A token's random number follows from its place."""
        limit, contexts = prompts.uniforms.shape[1], [each.prompt_ids + each.ids for each in going.values()]
        room = [limit - len(each.ids) for each in going.values()]
        uniforms = torch.stack([prompts.uniforms[row].roll(-len(x.ids))[: max(room)] for row, x in going.items()])
        places, rows = [prompts.places[row] for row in going], [prompts.rows[row] for row in going]
        turns = self.sampler.sample(Prompts(places, rows, contexts, prompts.group[list(going)], uniforms, room=room))
        calls = {}
        for (row, each), context, ids, ended in zip(
            going.items(), contexts, turns.ids(), turns.finished.tolist(), strict=True
        ):
            message, own = self.form.parse(context, ids, each.session.schemas)
            each.extend(ids, sampled=True)
            each.messages.append(message)
            each.finished, calls[row] = ended, own if ended else []
        known = ["logprobs", "entropy"] if turns.recorded and not self.with_values else []
        for name in known if turns.sampler_logprobs is None else ["sampler_logprobs"]:
            for each, numbers in zip(going.values(), turns.lists(getattr(turns, name)), strict=True):
                each.records.setdefault(name, []).extend(numbers)
        return calls, turns.input_ids.device

    def _add(self, episode: _Episode, results: list[Message], limit: int) -> bool:
        """False if the results would leave no room for another token."""
        ids = self.form.results(
            results, episode.ids[-1], {**self.options, **(episode.row.get("chat_template_kwargs") or {})}
        )
        episode.finished = len(episode.ids) + len(ids) < limit
        if episode.finished:
            episode.extend(ids, sampled=False)
            episode.messages += results
        return episode.finished


def _step(session: Session, calls: list[Message]) -> list[Message]:
    results = session.answer(calls)
    session.end_turn()
    return results


def _recorded(prompts: Prompts, episodes: list[_Episode], device: torch.device) -> Episodes:
    prompts, sessions = (
        replace(prompts, ids=[each.prompt_ids for each in episodes]),
        [each.session for each in episodes],
    )
    ids, finished, sampled = ([getattr(each, name) for each in episodes] for name in ("ids", "finished", "sampled"))
    record = Episodes.from_ids(prompts, ids, finished, device, sampled)
    for name in episodes[0].records:
        line = [number for each in episodes for number in each.records[name]]
        setattr(record, name, record.spread_out(torch.tensor(line, device=device)))
    record.recorded = "logprobs" in episodes[0].records
    record.columns = {
        "prompts": [each.row["prompt"] for each in episodes],
        "prompt_ids": prompts.ids,
        "completions": [each.messages for each in episodes],
    }
    if sessions[0].environment is not None:
        record.columns["environments"] = [session.environment for session in sessions]
        record.columns["turn_rewards"] = [session.turn_rewards for session in sessions]
    record.metrics = {
        "tools/call_frequency": [len(session.failures) for session in sessions],
        "tools/failure_frequency": [failed for session in sessions for failed in session.failures],
    }
    return record
