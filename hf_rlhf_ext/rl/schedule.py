"""Which prompts, random numbers and rows belong to each step."""

import math
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from .config import PPOConfig

# Each use of randomness has a stream of its own. Saved runs depend on these numbers.
_PROMPTS, _TOKENS, _MINIBATCHES, _EVALUATION, _GLOBAL = range(5)


@dataclass(frozen=True, kw_only=True)
class Schedule:
    """Everything here follows from the seed, the step and the number of rollouts sampled so far.

    So resuming needs no saved generator, and any number of processes makes the same updates: row i of a rollout is the
    same episode everywhere, and belongs to group i // num_generations. A group's rows share their prompt's computation
    only within a process and a minibatch, so they are dealt out and shuffled together, as far as the sizes allow.
    """

    seed: int
    data_seed: int
    num_rollouts: int
    """The rows of a rollout, over all processes."""
    minibatch_size: int
    """The rows of a step, over all processes."""
    num_ppo_epochs: int
    rank: int = 0
    processes: int = 1
    num_generations: int = 1
    shuffles_prompts: bool = True
    reshuffles: bool = True
    """Whether each pass over a rollout has other minibatches."""
    deals_groups: bool = True
    """Whether a process gets whole groups. If not, each has a part of every group, so any group can replace another."""

    @classmethod
    def from_config(cls, args: PPOConfig) -> "Schedule":
        return cls(
            seed=args.seed,
            data_seed=args.seed if args.data_seed is None else args.data_seed,
            num_rollouts=args.num_rollouts,
            minibatch_size=args.minibatch_size,
            num_ppo_epochs=args.num_ppo_epochs,
            rank=args.process_index,
            processes=args.world_size,
            num_generations=args.num_generations,
            shuffles_prompts=args.shuffle_dataset,
            reshuffles=args.update_rules().reshuffles,
            deals_groups=not args.refill_groups,
        )

    @property
    def minibatches(self) -> int:
        """In one pass over a rollout. The last may be short."""
        return math.ceil(self.num_rollouts / self.minibatch_size)

    @property
    def steps_per_rollout(self) -> int:
        return self.minibatches * self.num_ppo_epochs

    def starts_rollout(self, step: int) -> bool:
        """Whether the step after `step` finished ones needs a new rollout."""
        return step % self.steps_per_rollout == 0

    def steps_for(self, episodes: float) -> int:
        """The steps that train on at least this many episodes, in whole rollouts."""
        return math.ceil(episodes / self.num_rollouts) * self.steps_per_rollout

    @property
    def rows_shuffled_together(self) -> int:
        """A whole group, or the largest part of one that a minibatch is a multiple of."""
        return math.gcd(self.num_generations, self.minibatch_size)

    def owners(self) -> np.ndarray:
        """The process of each row of a rollout."""
        run = 1
        if self.deals_groups:
            per_process = self.minibatch_size // self.processes, self.num_rollouts // self.processes
            run = math.gcd(self.rows_shuffled_together, *per_process)
        return np.arange(self.num_rollouts) // run % self.processes

    def _local_rows(self) -> Tensor:
        """This process's rows of a rollout."""
        return torch.from_numpy(np.flatnonzero(self.owners() == self.rank))

    def prompt_rows(self, rollout: int, num_prompts: int | None) -> list[int]:
        """The dataset row of each of this process's rows. `num_prompts` is None for a stream, whose rows count on."""
        numbers = ((rollout * self.num_rollouts + self._local_rows()) // self.num_generations).tolist()
        if num_prompts is None:
            return numbers
        if not self.shuffles_prompts:
            return [number % num_prompts for number in numbers]
        # Each epoch is a new permutation, so every prompt is used once before any is used again.
        epochs_and_places = (divmod(number, num_prompts) for number in numbers)
        return [int(_permutation(self.data_seed, epoch, num_prompts)[place]) for epoch, place in epochs_and_places]

    def groups(self) -> Tensor:
        """The group of each of this process's rows."""
        return self._local_rows() // self.num_generations

    def uniforms(self, rollout: int, tokens: int) -> Tensor:
        """(rows, tokens): the random numbers from which this process draws its tokens."""
        return _uniforms([self.seed, _TOKENS, rollout], self.num_rollouts, tokens)[self._local_rows()]

    def evaluation_rows(self, rows: int) -> Tensor:
        """This process's rows. With fewer rows than processes each takes all, so that none has an empty batch."""
        if rows < self.processes:
            return torch.arange(rows)
        return torch.arange(self.rank, rows, self.processes)

    def evaluation_uniforms(self, rows: int, tokens: int) -> Tensor:
        """The same at every evaluation, so that two evaluations differ by what was learned and not by luck."""
        return _uniforms([self.seed, _EVALUATION], rows, tokens)

    def global_seed(self, rollout: int) -> int:
        """For the global generators, which reward functions may use."""
        return int(np.random.default_rng([self.seed, _GLOBAL, rollout, self.rank]).integers(2**32))

    def minibatch_rows(self, step: int) -> Tensor:
        """This process's rows of the step's minibatch, as indices into its own part of the rollout.

        Rows are shuffled between minibatches but never between processes, so each process gives the same number of
        rows to every minibatch. For that the rows stand in a table, a minibatch to a line, and each column is shuffled.
        """
        size = self.minibatch_size
        shuffle_number, line = divmod(step, self.minibatches)
        if not self.reshuffles:
            shuffle_number //= self.num_ppo_epochs

        # A column is shuffled by sorting random keys. Rows that stay together get the same key.
        generator = np.random.default_rng([self.seed, _MINIBATCHES, shuffle_number])
        keys = generator.random(self.minibatches * size // self.rows_shuffled_together)
        keys = keys.repeat(self.rows_shuffled_together)
        keys[self.num_rollouts :] = 2  # the gaps of a short last line sort last, and so stay there
        source_lines = keys.reshape(self.minibatches, size).argsort(0, "stable")[line]
        rows = source_lines * size + np.arange(size)

        local = self._local_rows()
        return torch.searchsorted(local, torch.from_numpy(rows[np.isin(rows, local)]))


@lru_cache(maxsize=2)
def _permutation(seed: int, epoch: int, count: int) -> np.ndarray:
    return np.random.default_rng([seed, _PROMPTS, epoch]).permutation(count)


def _uniforms(seed: list[int], rows: int, tokens: int) -> Tensor:
    return torch.from_numpy(np.random.default_rng(seed).random((rows, tokens), dtype=np.float32))
