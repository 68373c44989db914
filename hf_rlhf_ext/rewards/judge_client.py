"""Sending a judge's requests to an OpenAI-compatible server, and telling one bad request from a broken server."""

import os
import re
from concurrent.futures import ThreadPoolExecutor, as_completed
from typing import Any, NamedTuple

from ..terminal import HIDDEN, without_secrets

_REFUSALS = {"temperature": re.compile("temperature"), "response_format": re.compile("response_format|schema", re.I)}
"""The settings that some servers do not take, each with the words by which a server's error names it."""
_CONTROL_MESSAGE = '{"prompt": "Say hello.", "completion": "Hello."}'
"""A request that any working server answers."""


class Reply(NamedTuple):
    """What came of one request."""

    text: str = ""
    fault: str | None = None
    """Why there is no text to read."""


class JudgeClient:
    """Asks one model, under one system message, about many user messages. The other arguments are `Judge`'s.

    Args:
        response_format: The JSON schema of a reply. It is sent until the server refuses it.
        request: The model's name, and any other arguments for `chat.completions.create`.
    """

    def __init__(
        self,
        system_message: str,
        *,
        response_format: dict[str, Any],
        request: dict[str, Any],
        base_url: str,
        api_key_variable: str,
        max_concurrency: int,
        max_retries: int,
        timeout: float,
    ) -> None:
        from openai import OpenAI

        key = os.environ.get(api_key_variable) or "no-key-is-set"
        self._client = OpenAI(base_url=base_url, api_key=key, max_retries=0, timeout=timeout)
        self._system_message = system_message
        self._request = request
        self._optional_settings: dict[str, Any] = {"temperature": 0, "response_format": response_format}
        self._max_concurrency = max_concurrency
        self._max_retries = max_retries

    def ask_all(self, messages: list[str]) -> dict[str, Reply]:
        """The reply to each user message. Raises ConnectionError if the server fails whatever it is asked."""
        from openai import AuthenticationError, NotFoundError, OpenAIError

        replies: dict[str, Reply] = {}
        failures = 0
        has_checked_server = False
        pool = ThreadPoolExecutor(self._max_concurrency)
        try:
            requests = {pool.submit(self._ask, message): message for message in messages}
            for request in as_completed(requests):
                try:
                    replies[requests[request]] = request.result()
                except (AuthenticationError, NotFoundError) as error:  # a wrong key, address or model
                    raise self.connection_error(self._describe(error)) from None
                except OpenAIError as error:
                    replies[requests[request]] = Reply(fault=self._describe(error))
                    failures += 1

                most_failed = 2 * failures > len(messages)
                all_failed_so_far = failures == len(replies) >= self._max_concurrency
                if (most_failed or all_failed_so_far) and not has_checked_server:
                    self._check_server()
                    has_checked_server = True
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
        return replies

    def _check_server(self) -> None:
        """Many failures do not show that the server is broken: a batch may hold nothing but one over-long prompt."""
        from openai import OpenAIError

        try:
            self._ask(_CONTROL_MESSAGE)
        except OpenAIError as error:
            raise self.connection_error(self._describe(error)) from None

    def connection_error(self, cause: str) -> ConnectionError:
        """The error that stops a run whose judge cannot be used."""
        return ConnectionError(without_secrets(f"the server at {self._client.base_url} gives no scores: {cause}"))

    def _describe(self, error: Exception) -> str:
        return without_secrets(f"the request failed: {error}".replace(self._client.api_key, HIDDEN))

    def _ask(self, message: str, *, is_retry: bool = False) -> Reply:
        """Raises OpenAIError if the request fails."""
        import openai

        chat: Any = [{"role": "system", "content": self._system_message}, {"role": "user", "content": message}]
        optional = self._optional_settings
        # The first try goes without the client's retries, which would also repeat a request that timed out.
        client = self._client.with_options(max_retries=self._max_retries - 1 if is_retry else 0)
        try:
            response = client.chat.completions.create(messages=chat, **optional | self._request)
        except ValueError as error:
            raise openai.OpenAIError(f"the response is not JSON ({error})") from None
        except openai.OpenAIError as error:
            if refused := [name for name in optional if _REFUSALS[name].search(str(error))]:
                self._optional_settings = {k: x for k, x in self._optional_settings.items() if k not in refused}
                return self._ask(message, is_retry=is_retry)
            transient = openai.APIConnectionError | openai.RateLimitError | openai.InternalServerError
            is_transient = isinstance(error, transient) and not isinstance(error, openai.APITimeoutError)
            if is_transient and self._max_retries and not is_retry:
                return self._ask(message, is_retry=True)
            raise

        # The client does not validate a response, so any part of it may be missing or of another type.
        choices = getattr(response, "choices", None)
        if not choices or not isinstance(choices, list):  # some proxies send an error with the status 200
            raise openai.OpenAIError(str(getattr(response, "error", response))[:300])
        return _read_choice(choices[0])


def _read_choice(choice: object) -> Reply:
    if getattr(choice, "finish_reason", None) == "length":
        return Reply(fault='the reply was cut off at its token limit. Raise that with request={"max_tokens": ...}')
    content = getattr(getattr(choice, "message", None), "content", None)
    if isinstance(content, list):
        content = "".join(str(part.get("text") or "") for part in content if isinstance(part, dict))
    if not content or not isinstance(content, str):
        return Reply(fault="the reply has no text")
    return Reply(content)
