"""Recurrent and convolutional layers on a packed sequence.

Such a layer reads a row from left to right, and carries a state. So the packed sequence is cut into *runs*. A run
starts either at the beginning of a row, or from the state in which another run ended. A group's prompt is one run, and
each completion is a run that starts from the prompt's final state, through which its gradient flows back.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers.cache_utils import LinearAttentionLayer


class State(LinearAttentionLayer):
    """What one layer remembers of each row: its convolution's last inputs, and its recurrent state.

    transformers' own class writes over the old state, which the backward pass still needs. This one replaces it.
    """

    def update_conv_state(
        self, conv_states: Tensor, state_idx: int = 0, conv_kernel_size: int | None = None, **_kwargs: Any
    ) -> Tensor:
        """Takes the convolution's new inputs (rows, channels, tokens), and returns them after the earlier ones."""
        size = conv_kernel_size or conv_states.shape[-1]
        earlier = self.conv_states[state_idx]
        if earlier is not None:
            conv_states = torch.cat([earlier, conv_states], -1)
        elif conv_states.shape[-1] < size:
            conv_states = pad(conv_states, (size - conv_states.shape[-1], 0))
        self.conv_states[state_idx] = conv_states[..., -size:]
        self.has_previous_state[state_idx] = True
        return conv_states

    def update_recurrent_state(self, recurrent_states: Any, state_idx: int = 0, **_kwargs: Any) -> Tensor:
        self.recurrent_states[state_idx] = recurrent_states
        return recurrent_states

    def select(self, rows: Tensor) -> "State":
        """A copy of these rows."""
        return _combined([self], lambda tensors: tensors[0].index_select(0, rows.to(tensors[0].device)))

    @staticmethod
    def joined(states: Sequence["State"]) -> "State":
        """The rows of all `states`, one after another."""
        return states[0] if len(states) == 1 else _combined(states, torch.cat)


def _combined(states: Sequence[State], combine: Callable[[list[Tensor]], Tensor]) -> State:
    def of_all(tensors: list[Any]) -> Tensor | None:
        return None if tensors[0] is None else combine(tensors)

    result = State()
    result.conv_states[0] = of_all([state.conv_states[0] for state in states])
    result.recurrent_states[0] = of_all([state.recurrent_states[0] for state in states])
    result.has_previous_state[0] = True
    return result


RecurrentLayer = Callable[[Tensor, State, Tensor | None], Tensor]
"""Takes hidden states (rows, tokens, size), the state that it updates, and a mask (rows, tokens) of left padding."""


class Run(NamedTuple):
    tokens: range
    """Its indices in the packed sequence."""
    source: int | None = None
    """The run in whose final state it starts, or None at the beginning of a row."""


class _Call(NamedTuple):
    """One call of the layer, on a batch with a row for each of several runs."""

    tokens: Tensor
    """(rows, width): indices in the packed sequence."""
    padding_mask: Tensor | None
    states: Tensor | None
    """(rows): where each row's initial state is among all states so far. None starts from no state."""


class Schedule:
    """The few calls of a layer that work through some runs. All recurrent layers of a pass follow one schedule.

    Args:
        runs: Their `source` numbers the previous turn's runs from 0. After those come the `runs` that begin a row.
        earlier_runs: The number of runs in the episode's previous turn, whose final states will be given.
        keeps_states: Whether every run's final state is needed, as it is for decoding.
    """

    def __init__(self, runs: Sequence[Run], device: torch.device, *, earlier_runs: int, keeps_states: bool) -> None:
        self._device = device
        self._calls: list[_Call] = []
        self._state_count = earlier_runs
        self._output_count = 0
        self._output_of = [0] * sum(len(run.tokens) for run in runs)
        """For each packed token, its place among the flattened outputs of all calls."""

        state_of = {run: run.source for run in runs if run.source is not None}
        later_runs = list(state_of)
        # Padding on the left leaves a run's final state right, but only if the run starts from no state.
        if first_runs := [run for run in runs if run.source is None]:
            state_of |= zip(first_runs, self._add_call([run.tokens for run in first_runs], None), strict=True)
        if keeps_states:
            self._add_unpadded_calls(later_runs, state_of)
        elif later_runs:
            # Padding on the right spoils only the final state. A layer takes a width of 1 for a decoding step, whose
            # kernel may have no backward pass.
            self._add_call([run.tokens for run in later_runs], [state_of[run] for run in later_runs], least_width=2)
        self._outputs = torch.tensor(self._output_of, device=device)
        self._final_states = torch.tensor([state_of[run] for run in runs], device=device) if keeps_states else None

    def _add_unpadded_calls(self, runs: list[Run], state_of: dict[Run, int]) -> None:
        """Each call at least halves the longest unread part of any run, so n tokens take about log2(n) calls."""
        unread = {run: run.tokens for run in runs}
        while longest := max(map(len, unread.values()), default=0):
            width = min(len(tokens) for tokens in unread.values() if 2 * len(tokens) > longest)
            taken = [run for run in runs if len(unread[run]) >= width]
            final_states = self._add_call([unread[run][:width] for run in taken], [state_of[run] for run in taken])
            state_of |= zip(taken, final_states, strict=True)
            unread |= {run: unread[run][width:] for run in taken}

    def _add_call(self, rows: list[range], states: list[int] | None, least_width: int = 1) -> range:
        """Returns where the rows' final states will be, among all states."""
        width = max(least_width, *map(len, rows))
        padded = []
        for tokens in rows:
            left = width - len(tokens) if states is None else 0
            padded.append([*[-1] * left, *tokens, *[-1] * (width - left - len(tokens))])
            first = self._output_count + left
            self._output_of[tokens.start : tokens.stop] = range(first, first + len(tokens))
            self._output_count += width

        indices = torch.tensor(padded, device=self._device)
        has_left_padding = states is None and min(map(len, rows)) < width
        padding_mask = indices >= 0 if has_left_padding else None
        initial_states = None if states is None else indices.new_tensor(states)
        self._calls.append(_Call(indices.clamp(min=0), padding_mask, initial_states))
        self._state_count += len(rows)
        return range(self._state_count - len(rows), self._state_count)

    def __call__(
        self, layer: RecurrentLayer, hidden: Tensor, earlier: State | None = None
    ) -> tuple[Tensor, State | None]:
        """The layer's output for `hidden` (1, packed tokens, size), and each run's final state if those are kept."""
        states = [] if earlier is None else [earlier]
        outputs = []
        for call in self._calls:
            state = State() if call.states is None else State.joined(states).select(call.states)
            rows = hidden[0].index_select(0, call.tokens.flatten().to(hidden.device)).unflatten(0, call.tokens.shape)
            outputs.append(layer(rows, state, call.padding_mask).flatten(0, 1))
            states.append(state)
        output = torch.cat(outputs).index_select(0, self._outputs.to(hidden.device))[None]
        if self._final_states is None:
            return output, None
        return output, State.joined(states).select(self._final_states)
