"""A teacher's log-probs from a vLLM server, which scores the tokens of any prompt that it is given."""

import json
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, TypeVar

from transformers import PreTrainedTokenizerBase

from ..background import in_a_thread
from ..errors import ServerError
from .vllm_client import Server

Result = TypeVar("Result")

_TOKENS_COMPARED = 256
_NO_LOGPROB = -9999.0
"""vLLM writes this for minus infinity, which JSON lacks."""
_ROUNDING = 1e-3
_CONTROL_IDS = [0, 0]
"""A prompt that any working server scores."""


class Reading(NamedTuple):
    """What a teacher made of one completion."""

    logprobs: list[float] | None
    """One for each of the completion's tokens."""
    cause: str | None = None
    """Why there are no log-probs. Completions are counted by it."""
    detail: str | None = None


class TeacherServer:
    """The model `name` on the vLLM server at `url`. `timeout` is in seconds, for each answer."""

    def __init__(self, name: str, url: str, *, requests_at_once: int, timeout: float) -> None:
        self._name = name
        self._server = Server(url, timeout, manual="docs/rewards.md")
        self._requests_at_once = requests_at_once
        self._timeout = timeout

    def check_vocabulary(self, tokenizer: PreTrainedTokenizerBase) -> None:
        """Raise unless the server serves the model, and reads token ids as the policy's `tokenizer` does."""
        self._context_length()  # refuses a model that is not served
        # Models of one family may differ in their added tokens. Of the others, take some from the last to the first.
        ordinary = sorted(set(tokenizer.get_vocab().values()) - tokenizer.added_tokens_decoder.keys(), reverse=True)
        ids = ordinary[:: max(len(ordinary) // _TOKENS_COMPARED, 1)]
        theirs = self._ask("/detokenize", {"model": self._name, "tokens": ids}, lambda reply: reply["prompt"].split())
        ours = tokenizer.decode(ids).split()
        if "".join(theirs) != "".join(ours):  # without spaces, which a tokenizer's settings may tidy
            raise ValueError(
                f"Teacher ({self._name}) has another vocabulary than the policy, whose token ids it must read. Use a "
                "model of the same family."
            )

    def _context_length(self) -> int | None:
        """The most tokens in a request and its answer. It is asked for each batch, as a server may be started anew."""
        cards = self._ask("/v1/models", None, lambda reply: {card["id"]: card for card in reply["data"]})
        if self._name not in cards:
            raise self._server.error(f"serves {', '.join(cards) or 'no model'}, and not the teacher {self._name}")
        card = cards[self._name]
        return cards.get(card.get("parent"), card).get("max_model_len")  # an adapter has its parent's

    def read(self, prompt_ids: list[list[int]], completion_ids: list[list[int]]) -> list[Reading]:
        """Score each completion. Raises `ServerError` if the server fails whatever it is asked."""
        context = self._context_length()
        requests = [
            partial(self._read_one, prompt, completion, context)
            for prompt, completion in zip(prompt_ids, completion_ids, strict=True)
        ]
        readings: list[Reading] = []
        for start in range(0, len(requests), self._requests_at_once):
            running = [in_a_thread(request) for request in requests[start : start + self._requests_at_once]]
            finished = [request.result() for request in running]
            if any(reading.detail for reading in finished):
                self._logprobs(_CONTROL_IDS, first=1)  # if this fails too, no row is to blame
            readings += finished
        return readings

    def _read_one(self, prompt: list[int], completion: list[int], context: int | None) -> Reading:
        ids = [*prompt, *completion]
        if context and len(ids) + 1 > context:  # the server must have room to sample one token
            return Reading(None, f"as longer than the teacher's {context - 1} tokens")
        try:
            logprobs = self._logprobs(ids, first=len(prompt))
        except ServerError as error:
            return Reading(None, "as the server failed on the request", detail=str(error))
        if any(logprob > _ROUNDING for logprob in logprobs):
            raise self._server.error("gives logits in place of log-probs. Start it without --logprobs-mode")
        if not all(logprob > _NO_LOGPROB for logprob in logprobs):  # NaN fails this too
            return Reading(None, "for a log-prob that is not finite")
        return Reading(logprobs)

    def _logprobs(self, ids: list[int], first: int) -> list[float]:
        """The log-prob of each token from `ids[first]` on, given the tokens before it."""

        def from_reply(reply: Any) -> list[float]:
            # For each position, vLLM gives a dict of entries by token id.
            positions = reply["choices"][0]["prompt_logprobs"][first:]
            return [float(by_id[str(token)]["logprob"]) for token, by_id in zip(ids[first:], positions, strict=True)]

        body = {"model": self._name, "prompt": ids, "prompt_logprobs": 0, "max_tokens": 1, "temperature": 1.0}
        return self._ask("/v1/completions", body, from_reply)

    def _ask(self, route: str, body: dict[str, Any] | None, from_reply: Callable[[Any], Result]) -> Result:
        """What `from_reply` takes from the server's JSON. A reply of another shape raises `ServerError`."""
        text = self._server.ask(route, body, seconds=self._timeout)
        try:
            return from_reply(json.loads(text))
        except (ValueError, LookupError, TypeError, AttributeError):
            raise self._server.error(f"answers {route} in a form that is not vLLM's: {text[:200]!r}") from None
