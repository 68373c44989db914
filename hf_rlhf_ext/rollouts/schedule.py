"""Which prompts, random numbers and rows belong to each step. All follow from the seed and the step alone.

So resuming needs no saved generator, and any number of processes makes the same updates: row i of a rollout is
the same episode everywhere, and lies with process i % processes. It belongs to group i // num_generations.
"""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

_PROMPTS, _TOKENS, _MINIBATCHES, _EVALUATION, _GLOBAL = range(5)


@dataclass(frozen=True)
class Schedule:
    seed: int
    data_seed: int
    num_rollouts: int
    minibatch_size: int
    num_ppo_epochs: int
    rank: int = 0
    processes: int = 1
    num_generations: int = 1

    @property
    def minibatches(self) -> int:
        return -(-self.num_rollouts // self.minibatch_size)

    @property
    def steps_per_rollout(self) -> int:
        return self.minibatches * self.num_ppo_epochs

    def steps_for(self, episodes: float) -> int:
        return int(-(-episodes // self.num_rollouts)) * self.steps_per_rollout

    def prompt_rows(self, rollout: int, num_prompts: int) -> list[int]:
        """The prompt of each of this process's rows. Every prompt is used once before any is used again."""
        episodes = range(rollout * self.num_rollouts + self.rank, (rollout + 1) * self.num_rollouts, self.processes)
        places = (divmod(episode // self.num_generations, num_prompts) for episode in episodes)
        return [int(_shuffled(self.data_seed, lap, num_prompts)[place]) for lap, place in places]

    def groups(self) -> Tensor:
        """The group of each of this process's rows."""
        return torch.arange(self.rank, self.num_rollouts, self.processes) // self.num_generations

    def uniforms(self, rollout: int, tokens: int) -> Tensor:
        """(rows, tokens): the random numbers from which this process draws its tokens."""
        return _uniforms([self.seed, _TOKENS, rollout], self.num_rollouts, tokens)[self.rank :: self.processes]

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

        The rollout is laid out with a minibatch to a line, and each column is shuffled on its own. A column lies
        with one process, so every minibatch takes equally many rows from each.
        """
        epoch, line = divmod(step, self.minibatches)
        keys = np.random.default_rng([self.seed, _MINIBATCHES, epoch]).random(self.minibatches * self.minibatch_size)
        keys[self.num_rollouts :] = 2  # the gaps in a short last line stay there
        lines = keys.reshape(self.minibatches, -1).argsort(0)[line]
        rows = (lines * self.minibatch_size + np.arange(self.minibatch_size))[self.rank :: self.processes]
        return torch.from_numpy(rows[rows < self.num_rollouts] // self.processes)


@lru_cache(maxsize=2)
def _shuffled(seed: int, lap: int, count: int) -> np.ndarray:
    return np.random.default_rng([seed, _PROMPTS, lap]).permutation(count)


def _uniforms(seed: list[int], rows: int, tokens: int) -> Tensor:
    return torch.from_numpy(np.random.default_rng(seed).random((rows, tokens), dtype=np.float32))
