"""What the RL loop asks of anything that writes completions."""

from typing import Protocol

from ..episodes import Episodes, Prompts


class Sampler(Protocol):
    def sample(self, prompts: Prompts) -> Episodes:
        """An episode for each prompt, in their order. `Episodes.from_ids` makes them from token ids."""

    def sync_weights(self) -> None:
        """Take over the policy's weights as they are now. All processes call it together, before they sample."""
