"""Sampling on a server that the user has started with `vllm serve`. Weights reach it through a folder."""

import json
import time
from functools import partial
from http.client import HTTPException
from pathlib import Path
from typing import Any
from urllib.error import HTTPError
from urllib.request import Request, urlopen

from ..background import in_a_thread
from ..episodes import Episodes, Prompts
from ..models.layers import causal_lm
from ..models.policy import Policy
from ..rewards.protocol import RewardError
from ..runtime.processes import failing_together
from ..runtime.signals import interruptible
from ..terminal import without_secrets
from .stopping import Stopping
from .vllm import Completion, episodes_of, settings_of_rows

_ADAPTER, _PAUSES, _REQUESTS_AT_ONCE = "hf-rlhf-ext-policy", (1, 2, 4), 256


class ServerError(RewardError):
    """Like a reward's, it comes between two updates, so the run is saved."""


class Server:
    def __init__(self, url: str, timeout: float) -> None:
        self.url, self.timeout = url.rstrip("/").removesuffix("/v1"), timeout

    def ask(self, route: str, body: dict[str, Any] | None = None) -> str:
        """A POST, or without `body` a GET. What may pass, such as a lost connection, is tried again."""
        data = None if body is None else json.dumps(body).encode()
        request = Request(self.url + route, data, {"Content-Type": "application/json"})
        for pause in (*_PAUSES, None):
            try:
                with urlopen(request, timeout=self.timeout) as response:
                    return str(response.read().decode())
            except HTTPError as error:
                fault = f"answers {route} with {error.code}: {error.read().decode(errors='replace')[:300]}"
                if error.code < 502 and error.code != 429:
                    break
            except (OSError, HTTPException) as error:
                fault = f"gives no answer to {route}, with vllm_server_timeout={self.timeout:g}: {error}"
            time.sleep(pause or 0)
        raise self.error(f"{fault}. docs/vllm.md says how to start it")

    def error(self, fault: str) -> ServerError:
        return ServerError(without_secrets(f"The vLLM server at {self.url} {fault}."))


class VLLMServerSampler:
    """`settings` come from `sampling_settings`. Only the main process has a `folder`, and writes to it."""

    def __init__(
        self, server: Server, policy: Policy, stopping: Stopping, settings: dict[str, Any], folder: Path | None
    ) -> None:
        self.server, self.policy, self.stopping, self.folder = server, policy, stopping, folder
        self.has_adapter = policy.model is not causal_lm(policy.model)
        self._names = list(policy.model.state_dict())  # now, since under FSDP2 `state_dict` will shard the weights
        served = [card for card in json.loads(server.ask("/v1/models"))["data"] if not card.get("parent")]
        ours, theirs = policy.model.config.name_or_path, [card[key] for card in served for key in ("id", "root")]
        if Path(ours).name not in (Path(name or "").name for name in theirs):
            raise server.error(
                f"holds {theirs[0]}, and the policy is {ours}. If they are the same, use --served-model-name"
            )
        wanted = {"model": _ADAPTER if self.has_adapter else served[0]["id"], "return_token_ids": True}
        self.settings = settings | wanted

    def sync_weights(self) -> None:
        with failing_together():
            if self.folder is not None:
                with interruptible():
                    self._send_weights(self.folder)

    def _send_weights(self, folder: Path) -> None:
        model, path = self.policy.model, str(folder.absolute())
        own = dict(model.named_parameters(remove_duplicate=False)) | dict(model.named_buffers())
        model.save_pretrained(path, state_dict={name: own[name].detach() for name in self._names if name in own})
        if self.has_adapter:
            if any(card["id"] == _ADAPTER for card in json.loads(self.server.ask("/v1/models"))["data"]):
                self.server.ask("/v1/unload_lora_adapter", {"lora_name": _ADAPTER})
            self.server.ask("/v1/load_lora_adapter", {"lora_name": _ADAPTER, "lora_path": path})
        else:
            self.server.ask("/collective_rpc", {"method": "reload_weights", "kwargs": {"weights_path": path}})
        # It holds keys and values that the old weights made, and would go on using them.
        for pause in _PAUSES:
            if json.loads(self.server.ask("/reset_prefix_cache", {}) or "{}").get("success", True):
                return
            time.sleep(pause)
        raise self.server.error(
            "cannot reset its prefix cache, as other requests are running. It must serve one run alone"
        )

    def sample(self, prompts: Prompts) -> Episodes:
        requests = [partial(self._complete, *row) for row in zip(prompts.ids, settings_of_rows(prompts), strict=True)]
        rows: list[Completion] = []
        with interruptible():
            for start in range(0, len(requests), _REQUESTS_AT_ONCE):
                rows += [
                    outcome.result() for outcome in list(map(in_a_thread, requests[start : start + _REQUESTS_AT_ONCE]))
                ]
        return episodes_of(prompts, rows, self.stopping, self.policy.device)

    def _complete(self, prompt: list[int], settings: dict[str, int]) -> Completion:
        body = self.settings | settings | {"prompt": prompt}
        (choice,) = json.loads(self.server.ask("/v1/completions", body))["choices"]
        return choice["token_ids"], choice["logprobs"]["token_logprobs"], choice["finish_reason"]
