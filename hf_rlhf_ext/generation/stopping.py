"""Where a completion ends: at an EOS token or a stop string."""

from bisect import bisect_left
from collections.abc import Sequence

from transformers import PreTrainedTokenizerBase

from ..models.stop_tokens import end_of_turn_strings
from ..rewards.alignment import decode


class Stopping:
    """A completion's last token is its first EOS, or the token that completes its first stop string."""

    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, eos_ids: Sequence[int], stop_strings: Sequence[str] = ()
    ) -> None:
        self.tokenizer = tokenizer
        self.stop_strings = list(stop_strings)
        self.eos_ids = set(eos_ids)
        if stop_strings:
            # Decoded text has no special tokens, so a stop string that is one has to be looked for by its id.
            added = tokenizer.added_tokens_decoder
            self.eos_ids |= {index for index, token in added.items() if token.special and token.content in stop_strings}
        # A token has at least one byte, so a stop string lies within this many tokens.
        self._longest_stop = max((len(string.encode()) for string in stop_strings), default=0) + 1

    def length(self, ids: list[int], unseen: int) -> int | None:
        """Find where a completion ends.

        Args:
            ids: The completion so far.
            unseen: How many of its last tokens are new. An end before those was ruled out by an earlier call.

        Returns:
            The completion's length, or None if it has not ended.
        """
        first_new = len(ids) - unseen
        eos_end = next((index + 1 for index in range(first_new, len(ids)) if ids[index] in self.eos_ids), None)
        ids = ids[:eos_end]
        # Decoding the tail first keeps the cost of a token from growing with the length.
        tail = ids[max(first_new - self._longest_stop, 0) :]
        if self.stop_strings and self._has_stop_string(tail) and self._has_stop_string(ids):
            # The shortest prefix that holds a stop string, by binary search.
            return bisect_left(range(len(ids) + 1), True, key=lambda count: self._has_stop_string(ids[:count]))
        return eos_end

    def _has_stop_string(self, ids: list[int]) -> bool:
        text = decode(self.tokenizer, ids)
        return any(string in text for string in self.stop_strings)


def stop_strings_of(tokenizer: PreTrainedTokenizerBase, given: Sequence[str] | None) -> list[str]:
    """The `given` stop strings, and the text that ends the chat template's turns if that is no single token."""
    return list(dict.fromkeys([*(given or ()), *end_of_turn_strings(tokenizer)]))
