"""Samplers of episodes with several turns: against an environment or tools, or by a user's own `rollout_func`."""

import copy
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..background import in_a_thread
from ..errors import RewardError, blamed_on
from ..records import Content, Message, Row
from ..rewards.protocol import as_python
from ..rollout import Episodes, Prompts
from ..runtime.processes import interruptible
from .decoder import may_keep_frozen_states
from .environments import Environments, Session
from .packed_cache import ReadPrompts
from .replies import ChatFormat, template_settings
from .sampler import Sampler

_REQUIRED_KEYS = ("prompt_ids", "completion_ids")


@dataclass
class Trajectory:
    """An episode while it is being sampled."""

    session: Session
    row: Row
    """The dataset's row, with the environment's first observation in its prompt."""
    prompt_ids: list[int]
    ids: list[int] = field(default_factory=list)
    """The completion so far: the model's turns, and the environment's replies."""
    sampled: list[bool] = field(default_factory=list)
    """For each of `ids`, whether the model sampled it."""
    messages: list[Message] = field(default_factory=list)
    calls: list[Message] = field(default_factory=list)
    """The tool calls of the latest turn."""
    token_values: dict[str, list[float]] = field(default_factory=dict)
    """A number for each sampled token, such as its log-prob, by the name of the field in `Episodes`."""
    finished: bool = False
    """False if the length limit cut off the latest turn, or left no room after the reply to it."""
    frozen_hidden_states: Tensor | None = None
    """(tokens - 1, hidden). They come from the latest turn, for which the sampler read the whole episode."""

    def extend(self, ids: list[int], *, sampled: bool) -> None:
        self.ids += ids
        self.sampled += [sampled] * len(ids)


@dataclass
class TurnSampler:
    """Samples episodes in which the model and an environment take turns.

    Args:
        sampler: Samples one turn for a batch of contexts.
        environments: Answers the turns.
        chat_format: Parses the model's turns, and encodes the replies.
        encode: Gives the prompt ids of rows, which are keyed by their indices in the dataset.
        template_kwargs: The run's keyword arguments for the chat template.
        max_turns: The most turns of the model's in an episode, or None for no limit.
        with_values: Whether the policy has a value head. That head needs each token's position in the whole episode,
            but `sampler` sees one turn. So log-probs and values are then computed again after the last turn.
    """

    sampler: Sampler
    environments: Environments
    chat_format: ChatFormat
    encode: Callable[[Mapping[int, Row]], list[list[int]]]
    template_kwargs: Mapping[str, Any]
    max_turns: int | None
    with_values: bool = True

    def sync_weights(self) -> None:
        """Bring the inner sampler up to date with the policy."""
        self.sampler.sync_weights()

    def sample(self, prompts: Prompts) -> Episodes:
        """Play an episode for each prompt. All episodes that are still going take each turn together, as one batch."""
        trajectories = self._begin(prompts)
        max_length = prompts.uniforms.shape[1]
        cache = ReadPrompts()
        active = dict(enumerate(trajectories))
        turns_taken = 0
        while active:
            device = self._sample_turn(prompts, active, cache)
            turns_taken += 1
            replies = _step_environments(active, is_last_turn=turns_taken == self.max_turns)
            for row, trajectory in list(active.items()):
                if replies[row]:
                    self._append_reply(trajectory, replies[row], max_length)
                if not (replies[row] and trajectory.finished):
                    del active[row]
        self.environments.after_episodes([trajectory.session for trajectory in trajectories])
        return _to_episodes(prompts, trajectories, device)

    def _begin(self, prompts: Prompts) -> list[Trajectory]:
        with interruptible():  # the factory is the user's code too
            sessions = self.environments.sessions(prompts.rows, prompts.task_seeds())
        trajectories = []
        for index, row, session in zip(prompts.indices, prompts.rows, sessions, strict=True):
            with interruptible():
                row = session.begin(row, self.chat_format)
            (prompt_ids,) = self.encode({index: row})
            trajectories.append(Trajectory(session, row, prompt_ids))
        return trajectories

    def _sample_turn(self, prompts: Prompts, active: dict[int, Trajectory], cache: ReadPrompts) -> torch.device:
        """Add a turn of the model's to each `active` episode. Returns the device on which the sampler works."""
        turn_prompts = _next_prompts(prompts, active, cache)
        turns = self.sampler.sample(turn_prompts)
        token_values = {name: turns.lists(getattr(turns, name)) for name in self._fields_to_keep(turns)}
        turn_ids = turns.ids()
        finished = turns.finished.tolist()
        read_mask = turns.read_mask

        for index, trajectory in enumerate(active.values()):
            # A call that the length limit cut off is not the model's fault, so it is parsed without the schemas.
            schemas = trajectory.session.schemas if finished[index] else []
            message, trajectory.calls = self.chat_format.parse(turn_prompts.ids[index], turn_ids[index], schemas)
            trajectory.extend(turn_ids[index], sampled=True)
            trajectory.messages.append(message)
            trajectory.finished = finished[index]
            for name, rows in token_values.items():
                trajectory.token_values.setdefault(name, []).extend(rows[index])
            if turns.frozen_hidden_states is None:
                trajectory.frozen_hidden_states = None
            else:
                trajectory.frozen_hidden_states = turns.frozen_hidden_states[index, read_mask[index]]
        return turns.input_ids.device

    def _fields_to_keep(self, turns: Episodes) -> list[str]:
        """The sampler's per-token results that also hold for the whole episode."""
        if turns.sampler_logprobs is not None:
            return ["sampler_logprobs"]
        if turns.has_logprobs and not self.with_values:
            return ["logprobs", "entropy"]
        return []

    def _append_reply(self, trajectory: Trajectory, reply: list[Message], max_length: int) -> None:
        """Add the environment's reply. If that would leave no room for another token, cut the episode off."""
        characters = sum(len(message["content"]) for message in reply)
        if characters > max_length * self.chat_format.longest_token:  # too long to be worth encoding
            trajectory.finished = False
            return
        settings = template_settings(self.template_kwargs, trajectory.row)
        ids = self.chat_format.results(reply, trajectory.ids[-1], settings)
        trajectory.finished = len(trajectory.ids) + len(ids) < max_length
        if trajectory.finished:
            trajectory.extend(ids, sampled=False)
            trajectory.messages += reply


def _next_prompts(prompts: Prompts, active: dict[int, Trajectory], cache: ReadPrompts) -> Prompts:
    """The episodes so far, as the prompts for their next turns."""
    max_length = prompts.uniforms.shape[1]
    room = [max_length - len(trajectory.ids) for trajectory in active.values()]
    # The token at position t of an episode is drawn with that row's t-th random number, in whichever turn it falls.
    uniforms = [prompts.uniforms[row].roll(-len(trajectory.ids))[: max(room)] for row, trajectory in active.items()]
    return Prompts(
        indices=[prompts.indices[row] for row in active],
        rows=[prompts.rows[row] for row in active],
        ids=[trajectory.prompt_ids + trajectory.ids for trajectory in active.values()],
        group=prompts.group[list(active)],
        uniforms=torch.stack(uniforms),
        greedy=prompts.greedy,
        max_new_tokens=room,
        read=cache,
    )


def _step_environments(active: dict[int, Trajectory], *, is_last_turn: bool) -> dict[int, list[Message]]:
    """Give each episode's latest turn to its environment. The reply is empty where the episode has ended."""
    steps = {
        row: partial(each.session.step, each.messages[-1], each.calls, is_last=is_last_turn or not each.finished)
        for row, each in active.items()
    }
    with interruptible():
        futures = {row: in_a_thread(step) for row, step in steps.items() if active[row].session.in_threads}
        replies = {row: future.result() for row, future in futures.items()}
        # The other episodes wait for those threads to end, so that they have the global random generators alone.
        replies |= {row: step() for row, step in steps.items() if row not in futures}
    return replies


def _to_episodes(prompts: Prompts, trajectories: list[Trajectory], device: torch.device) -> Episodes:
    """The ended episodes as one padded batch, with the arguments for their rewards."""
    prompt_ids = [each.prompt_ids for each in trajectories]
    episodes = Episodes.from_ids(
        replace(prompts, ids=prompt_ids),
        [each.ids for each in trajectories],
        [each.finished for each in trajectories],
        device,
        [each.sampled for each in trajectories],
    )

    for name in trajectories[0].token_values:
        flat = [value for each in trajectories for value in each.token_values[name]]
        setattr(episodes, name, episodes.unflatten(torch.tensor(flat, device=device)))
    episodes.has_logprobs = "logprobs" in trajectories[0].token_values

    hidden = [each.frozen_hidden_states for each in trajectories if each.frozen_hidden_states is not None]
    if len(hidden) == len(trajectories) and may_keep_frozen_states(episodes, hidden[0]):
        read_mask = episodes.read_mask
        episodes.frozen_hidden_states = hidden[0].new_zeros(*read_mask.shape, hidden[0].shape[1])
        episodes.frozen_hidden_states[read_mask] = torch.cat(hidden)

    sessions = [each.session for each in trajectories]
    episodes.columns = {
        "prompts": [each.row["prompt"] for each in trajectories],
        "prompt_ids": prompt_ids,
        "tools": [each.row.get("tools") for each in trajectories],
        "completions": [each.messages for each in trajectories],
    }
    if sessions[0].environment is not None:
        episodes.columns["environments"] = [session.environment for session in sessions]
        episodes.columns["turn_rewards"] = [session.turn_rewards for session in sessions]

    # A session records a reward, be it None, for each turn.
    episodes.metrics = {"completions/mean_turns": [len(session.turn_rewards) for session in sessions]}
    for name in sessions[0].metrics:
        episodes.metrics[name] = [value for session in sessions for value in session.metrics[name]]
    return episodes


@dataclass
class FunctionSampler:
    """Samples with a user's `rollout_func`, as TRL's `GRPOTrainer` takes one.

    Args:
        function: Takes a prompt for each completion. Returns `prompt_ids`, `completion_ids`, and perhaps an `env_mask`
            that is 0 on an environment's tokens. Its `logprobs` are ignored, since the policy computes its own. Any
            other key goes to the rewards.
        eos_ids: A completion that ends in one of these has finished.
        vocabulary: The number of token ids.
        device: Where the episodes go.
    """

    function: Callable[[list[Content]], Mapping[str, Any]]
    eos_ids: Collection[int]
    vocabulary: int
    device: torch.device

    def sync_weights(self) -> None:
        """There is nothing to do: the function samples from the trainer's own model."""

    def sample(self, prompts: Prompts) -> Episodes:
        """Call the function, check what it returned, and pad that into a batch."""
        count, max_length = prompts.uniforms.shape
        with interruptible(), blamed_on("rollout_func"):
            output = dict(self.function([copy.deepcopy(row["prompt"]) for row in prompts.rows]))
        columns = _as_columns(output, count)

        completions = columns.pop("completion_ids")
        given_masks = columns.pop("env_mask", [None] * count)
        masks: list[Any] = [
            [1] * len(ids) if mask is None else mask for ids, mask in zip(completions, given_masks, strict=True)
        ]
        for index, prompt, ids, mask in zip(prompts.indices, columns["prompt_ids"], completions, masks, strict=True):
            self._check_episode(index, prompt, ids, mask, max_length)

        finished = [ids[-1] in self.eos_ids for ids in completions]
        prompts = replace(prompts, ids=columns["prompt_ids"])
        episodes = Episodes.from_ids(prompts, completions, finished, self.device, masks)
        episodes.columns = columns
        return episodes

    def _check_episode(self, index: int, prompt: list[int], ids: list[int], mask: list[int], max_length: int) -> None:
        if not (prompt and any(mask) and len(mask) == len(ids) <= max_length):
            raise RewardError(
                f"rollout_func, row {index} of the dataset: {len(prompt)} prompt_ids, {len(ids)} completion_ids "
                f"and an env_mask of {len(mask)}, with {sum(mask)} sampled. Expected a prompt, a sampled token, "
                f"one entry of the mask for each id, and at most max_completion_length={max_length} of them."
            )
        for token in (*prompt, *ids):
            if not (isinstance(token, int) and 0 <= token < self.vocabulary):
                raise RewardError(
                    f"rollout_func, row {index} of the dataset: {token!r:.40} is no token id from 0 to "
                    f"{self.vocabulary - 1}."
                )


def _as_columns(output: dict[str, Any], count: int) -> dict[str, list[Any]]:
    """What a `rollout_func` returned, as lists of `count` entries. A single value is repeated for each completion."""
    for key in _REQUIRED_KEYS:
        if key not in output:
            raise RewardError(f"rollout_func must return a dict with {', '.join(_REQUIRED_KEYS)}; it lacks {key}.")
    columns = {}
    for key, value in output.items():
        if key == "logprobs":
            continue
        is_column = isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0
        columns[key] = [_without_arrays(entry) for entry in value] if is_column else [value] * count
        if len(columns[key]) != count:
            raise RewardError(
                f"rollout_func returned {len(columns[key])} {key} for {count} prompts; expected one each."
            )
    return columns


def _without_arrays(value: object) -> object:
    """`value` with each tensor or NumPy value in it, at any depth of lists, as Python's lists and numbers."""
    if type(value) is list:
        return [_without_arrays(entry) for entry in value]
    return as_python(value)
