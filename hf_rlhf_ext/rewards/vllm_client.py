"""Requests to a vLLM server, with retries, and with errors that show no password."""

import json
import time
from base64 import b64encode
from http.client import HTTPException
from typing import Any
from urllib.error import HTTPError
from urllib.parse import unquote, urlsplit
from urllib.request import Request, urlopen

from ..errors import ServerError
from ..terminal import without_secrets

PAUSES = (1, 2, 4)
"""Seconds to wait before each further try of a request."""
_SECONDS_FOR_AN_ANSWER = 4 * 3600


class Server:
    """A client of a vLLM server.

    Args:
        url: It may hold a user name and password, and a query. Neither appears in an error.
        timeout: Seconds to wait for the server to start.
        manual: The page to which an error refers.
    """

    def __init__(self, url: str, timeout: float, *, manual: str = "docs/vllm.md") -> None:
        _check_url(url)
        self.manual = manual
        parts = urlsplit(url)
        login, _, host = parts.netloc.rpartition("@")
        self.url = f"{parts.scheme}://{host}{parts.path}".rstrip("/").removesuffix("/v1")
        self.query = parts.query
        self.timeout = timeout
        self.headers = {"Content-Type": "application/json"}
        if login:
            self.headers["Authorization"] = f"Basic {b64encode(unquote(login).encode()).decode()}"

    def wait_for_start(self) -> None:
        deadline = time.monotonic() + self.timeout
        while True:
            try:
                with urlopen(self._request("/health"), timeout=self.timeout):
                    return
            except (OSError, HTTPException) as error:
                if isinstance(error, HTTPError) and error.code < 500:  # It is up, and will say what is wrong.
                    return
                if time.monotonic() > deadline:
                    fault = f"gives no answer within vllm_server_timeout={self.timeout:g}: {error}"
                    raise self.error(f"{fault}. {self.manual} says how to start it") from None
            time.sleep(min(self.timeout, 1))

    def ask(self, route: str, body: dict[str, Any] | None = None, *, seconds: float | None = None) -> str:
        """Send a POST, or with no `body` a GET, and return the answer. A busy server or lost connection is retried.

        Args:
            seconds: How long to wait for the answer. By default it is hours, as sampling can take that long.
        """
        seconds = seconds or max(self.timeout, _SECONDS_FOR_AN_ANSWER)
        request = self._request(route, body)
        for pause in (*PAUSES, 0):
            try:
                with urlopen(request, timeout=seconds) as response:
                    return str(response.read().decode(errors="replace"))
            except HTTPError as error:
                fault = f"answers {route} with {error.code}: {error.read().decode(errors='replace')[:300]}"
                may_pass = error.code >= 502 or error.code == 429
            except (OSError, HTTPException) as error:
                fault = f"gives no answer to {route}: {error}"
                may_pass = not isinstance(error, TimeoutError)
            if not may_pass:
                break
            time.sleep(pause)
        raise self.error(f"{fault}. {self.manual} says how to start it")

    def error(self, fault: str) -> ServerError:
        """An error to raise. `fault` completes the sentence "The vLLM server at ..."."""
        return ServerError(without_secrets(f"The vLLM server at {self.url} {fault}."))

    def _request(self, route: str, body: dict[str, Any] | None = None) -> Request:
        url = self.url + route
        if self.query:
            url += ("&" if "?" in route else "?") + self.query
        return Request(url, None if body is None else json.dumps(body).encode(), self.headers)


def _check_url(url: str) -> None:
    """The error does not quote `url`: where a URL cannot be parsed, its password cannot be found and hidden."""
    try:
        parts = urlsplit(url)
        is_valid = parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:  # the port is no number
        is_valid = False
    if not is_valid or "@" in parts.path + parts.fragment:
        raise ValueError(
            "The URL of a vLLM server has the form http://HOST:PORT or http://USER:PASSWORD@HOST:PORT. Percent-encode "
            "any /, ? or # in the password."
        )
