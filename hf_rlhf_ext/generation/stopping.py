"""Where a completion ends: at an EOS token or a stop string."""

from bisect import bisect_left
from collections.abc import Sequence

from transformers import PreTrainedTokenizerBase

from ..models.stop_tokens import end_of_turn_strings, eos_ids
from ..records import Model
from ..rewards.protocol import decode


class Stopping:
    """A completion's last token is its first EOS, or the token that completes its first stop string."""

    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, eos_ids: Sequence[int], stop_strings: Sequence[str] = ()
    ) -> None:
        self.tokenizer, self.stop_strings = tokenizer, list(stop_strings)
        # Decoded text has no special tokens, so a stop string that is one has to be looked for by its id.
        added = tokenizer.added_tokens_decoder.items() if stop_strings else ()
        self.eos_ids = {*eos_ids, *(i for i, token in added if token.special and token.content in stop_strings)}
        self._longest = max((len(string.encode()) for string in stop_strings), default=0) + 1

    def length(self, ids: list[int], unseen: int) -> int | None:
        """The length at which `ids` ends, or None. An end before the last `unseen` tokens was ruled out earlier."""
        first = len(ids) - unseen
        end = next((count + 1 for count in range(first, len(ids)) if ids[count] in self.eos_ids), None)
        ids = ids[:end]
        # Decoding the tail first keeps the cost of a token from growing with the length.
        if self.stop_strings and self._stops(ids[max(first - self._longest, 0) :]) and self._stops(ids):
            return bisect_left(range(len(ids) + 1), True, key=lambda count: self._stops(ids[:count]))
        return end

    def _stops(self, ids: list[int]) -> bool:
        text = decode(self.tokenizer, ids)
        return any(string in text for string in self.stop_strings)


def eos_ids_of(model: Model, tokenizer: PreTrainedTokenizerBase) -> list[int]:
    """The tokens that end a completion. Chat models often name some only in their generation config or template."""
    return eos_ids(model, tokenizer)


def stop_strings_of(tokenizer: PreTrainedTokenizerBase, given: Sequence[str] | None) -> list[str]:
    """The `given` stop strings, and the text that ends the chat template's turns if that is no single token."""
    return list(dict.fromkeys([*(given or ()), *end_of_turn_strings(tokenizer)]))
