"""What the trainer needs of anything that writes completions."""

from typing import Protocol

from ..rollout import Episodes, Prompts


class Sampler(Protocol):
    """`rl/sampling.py` builds a run's sampler, and says how to add one."""

    def sample(self, prompts: Prompts) -> Episodes:
        """An episode for each of `prompts.ids`, in the same order. A sampler must:

        - draw from the policy's distribution at the run's temperature, or take the likeliest token if `prompts.greedy`;
        - end a completion at `Stopping.length`, with its EOS included, or else at its `prompts.max_new_tokens`;
        - take a row's randomness from its `prompts.uniforms`, if need be as a seed that is derived from them. Then a
          resumed run, and a run on any number of processes, sample the same completions.

        A sampler that has only token ids returns `Episodes.from_ids(...)`, and the policy adds their log-probs.
        """

    def sync_weights(self) -> None:
        """Take over the policy's weights as they are now. All processes call it together, before they sample."""
