"""Sampling with vLLM: in this process, or on a server that gets the weights through a folder."""

import json
import math
import shutil
import time
import zlib
from base64 import b64encode
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from http.client import HTTPException
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from urllib.error import HTTPError
from urllib.parse import unquote, urlsplit
from urllib.request import Request, urlopen

import torch
from accelerate import Accelerator
from torch import Tensor

from ..background import in_a_thread
from ..models.layers import causal_lm
from ..models.policy import Policy
from ..models.value_head import without_value_head
from ..rewards.protocol import RewardError
from ..rollout import Episodes, Prompts
from ..runtime.processes import all_reduce_sum, failing_together, interruptible
from ..runtime.versions import check_trl_version
from ..statistics import moments
from ..terminal import without_secrets
from .stopping import Stopping

Completion = tuple[Sequence[int], Sequence[float | None], str]
"""Token ids, their log-probs, and vLLM's `finish_reason`."""

_ADAPTER, _PAUSES, _REQUESTS_AT_ONCE = "hf-rlhf-ext-policy", (1, 2, 4), 256
_SECONDS_FOR_AN_ANSWER, _CHECKED_TOKENS, _MOST_STOP_STRINGS = 4 * 3600, 32, 4
_LARGEST_GAP, _LEAST_WEIGHT, _MOST_WEIGHTLESS = 0.5, 0.01, 0.95
_UNCUT = {"top_k": 0, "top_p": 1.0, "min_p": 0.0, "repetition_penalty": 1.0}


class VLLMSampler:
    """Each process has an engine of its own, which TRL starts and gives the weights. `engine` goes to TRL."""

    def __init__(
        self,
        policy: Policy,
        stopping: Stopping,
        settings: dict[str, Any],
        accelerator: Accelerator,
        engine: Mapping[str, Any],
    ) -> None:
        if find_spec("vllm") is None:
            raise ImportError(
                'use_vllm needs vLLM: pip install "hf-rlhf-ext[vllm]". Or give a server in vllm_server_base_url.'
            )
        check_trl_version("A colocated vLLM (vllm_mode='colocate')")
        from trl.generation.vllm_generation import VLLMGeneration

        self.policy, self.stopping, self.settings = policy, stopping, settings
        self.generation = VLLMGeneration(policy.model, accelerator, stopping.tokenizer, max_num_seqs=256, **engine)
        self._has_weights = False

    def sync_weights(self) -> None:
        """With an adapter merged in. It resets the prefix cache too."""
        with torch.autocast(self.policy.device.type, enabled=False), without_value_head(self.policy.model):
            self.generation.sync_weights()
        self._has_weights = True

    def sample(self, prompts: Prompts) -> Episodes:
        """Not by TRL's `generate`, which has one seed and one length for all rows."""
        from vllm import SamplingParams

        requests, own = self._with_the_groups(list(zip(prompts.ids, settings_of_rows(prompts), strict=True)))
        ids = [{"prompt_token_ids": ids} for ids, _ in requests]
        settings = [SamplingParams(**self.settings | row) for _, row in requests]
        with torch.autocast(self.policy.device.type, enabled=False), self._awake():
            outputs = [each.outputs[0] for each in self.generation.llm.generate(ids, settings, use_tqdm=False)[own]]
        completions = (
            (x.token_ids, [top[i].logprob for i, top in zip(x.token_ids, x.logprobs, strict=True)], x.finish_reason)
            for x in outputs
        )
        return episodes_of(prompts, completions, self.stopping, self.policy.device)

    def _with_the_groups(self, requests: list[Any]) -> tuple[list[Any], slice]:
        """Processes that share an engine each give it all of their requests. Returns those, and where ours are."""
        if (size := self.generation.tensor_parallel_size) == 1:
            return requests, slice(None)
        parts: list[Any] = [None] * size
        torch.distributed.all_gather_object(parts, requests, group=self.generation.tp_group)
        start = sum(map(len, parts[: torch.distributed.get_rank(self.generation.tp_group)]))
        return [request for part in parts for request in part], slice(start, start + len(requests))

    @contextmanager
    def _awake(self) -> Iterator[None]:
        """An engine that sleeps drops its weights, so each turn of an episode needs them again."""
        if not self._has_weights:
            self.sync_weights()
        if sleeps := self.generation.enable_sleep_mode:
            self.generation.llm.wake_up(tags=["kv_cache"])
        yield
        if sleeps:
            self.generation.llm.sleep(level=2)
            self._has_weights = False


def sampling_settings(stopping: Stopping, temperature: float, given: dict[str, Any]) -> dict[str, Any]:
    """Whatever is left unsaid, a server takes from the model's generation config."""
    own = {name: given[name] for name in ("top_k", "top_p", "repetition_penalty")} | {"min_p": given["min_p"] or 0.0}
    stops = {"stop_token_ids": sorted(stopping.eos_ids), "stop": stopping.stop_strings}
    return own | stops | {"presence_penalty": 0.0, "frequency_penalty": 0.0, "temperature": temperature, "logprobs": 0}


def settings_of_rows(prompts: Prompts) -> list[dict[str, int]]:
    """With one seed for all, vLLM would give a group's equal prompts equal samples."""
    shared = {"temperature": 0} if prompts.greedy else {}
    rows = zip(prompts.uniforms, prompts.max_new_tokens, strict=True)
    return [shared | {"seed": zlib.crc32(own.numpy().tobytes()), "max_tokens": limit} for own, limit in rows]


def episodes_of(
    prompts: Prompts, completions: Iterable[Completion], stopping: Stopping, device: torch.device
) -> Episodes:
    kept, finished, flat = [], [], list[float]()
    for ids, logprobs, reason in completions:
        end = stopping.length(list(ids), len(ids))
        kept.append(ids[:end])
        finished.append(reason == "stop" or end is not None)
        flat += [math.nan if logprob is None else logprob for logprob in logprobs[:end]]
    episodes = Episodes.from_ids(prompts, kept, finished, device)
    episodes.sampler_logprobs = episodes.unflatten(torch.tensor(flat, device=device))
    return episodes


class ServerError(RewardError):
    """Like a reward's, it comes between two updates, so the run is saved."""


class Server:
    def __init__(self, url: str, timeout: float) -> None:
        parts, self.timeout, self.headers = urlsplit(url), timeout, {"Content-Type": "application/json"}
        login, _, host = parts.netloc.rpartition("@")
        self.url = f"{parts.scheme}://{host}{parts.path}".rstrip("/").removesuffix("/v1")
        self.query = parts.query and f"?{parts.query}"
        self.headers |= {"Authorization": f"Basic {b64encode(unquote(login).encode()).decode()}"} if login else {}

    def wait_for_start(self) -> None:
        deadline = time.monotonic() + self.timeout
        while True:
            try:
                with urlopen(Request(f"{self.url}/health{self.query}", None, self.headers), timeout=self.timeout):
                    return
            except (OSError, HTTPException) as error:
                if isinstance(error, HTTPError) and error.code < 500:  # it is up, and will say what is wrong
                    return
                if time.monotonic() > deadline:
                    fault = f"gives no answer within vllm_server_timeout={self.timeout:g}: {error}"
                    raise self.error(f"{fault}. docs/vllm.md says how to start it") from None
            time.sleep(min(self.timeout, 1))

    def ask(self, route: str, body: dict[str, Any] | None = None) -> str:
        """A POST, or without `body` a GET. What may pass, such as a lost connection, is tried again."""
        data, query = None if body is None else json.dumps(body).encode(), self.query
        request = Request(
            self.url + route + (query.replace("?", "&", 1) if "?" in route else query), data, self.headers
        )
        for pause in (*_PAUSES, None):
            try:
                with urlopen(request, timeout=max(self.timeout, _SECONDS_FOR_AN_ANSWER)) as response:
                    return str(response.read().decode())
            except HTTPError as error:
                fault = f"answers {route} with {error.code}: {error.read().decode(errors='replace')[:300]}"
                if error.code < 502 and error.code != 429:
                    break
            except (OSError, HTTPException) as error:
                fault = f"gives no answer to {route}: {error}"
                if isinstance(error, TimeoutError):
                    break
            time.sleep(pause or 0)
        raise self.error(f"{fault}. docs/vllm.md says how to start it")

    def error(self, fault: str) -> ServerError:
        return ServerError(without_secrets(f"The vLLM server at {self.url} {fault}."))


class VLLMServerSampler:
    """`settings` come from `sampling_settings`. Only the main process has a `folder`, and passes weights there."""

    def __init__(
        self, server: Server, policy: Policy, stopping: Stopping, settings: dict[str, Any], folder: Path | None
    ) -> None:
        self.server, self.policy, self.stopping, self.folder = server, policy, stopping, folder
        server.wait_for_start()
        self.has_adapter = policy.model is not causal_lm(policy.model)
        self._names = list(policy.model.state_dict())  # now, since under FSDP2 `state_dict` will shard the weights
        served = [card for card in json.loads(server.ask("/v1/models"))["data"] if not card.get("parent")]
        ours, theirs = policy.model.config.name_or_path, [card[key] for card in served for key in ("id", "root")]
        if Path(ours).name not in (Path(name or "").name for name in theirs):
            raise server.error(
                f"holds {theirs[0]}, and the policy is {ours}. If they are the same, use --served-model-name"
            )
        config = json.loads(server.ask("/server_info?config_format=json"))["vllm_config"]["model_config"]
        if config["logprobs_mode"] != "processed_logprobs" and settings["temperature"] != 1:
            raise server.error(
                "gives log-probs before the temperature. Start it with --logprobs-mode processed_logprobs"
            )
        self._is_unchecked = any(settings[name] != value for name, value in _UNCUT.items())
        wanted = {"model": _ADAPTER if self.has_adapter else served[0]["id"], "return_token_ids": True}
        # A server takes only so many stop strings. `episodes_of` cuts a completion at the others too.
        self.settings = settings | wanted | {"stop": settings["stop"][:_MOST_STOP_STRINGS]}

    def sync_weights(self) -> None:
        with failing_together():
            if self.folder is not None:
                with interruptible():
                    self._send_weights(self._passage.name)

    @cached_property
    def _passage(self) -> TemporaryDirectory[str]:
        """It goes when the sampler does. `Trainer` uploads nothing whose name starts with an underscore."""
        assert self.folder is not None
        self.folder.mkdir(parents=True, exist_ok=True)
        for left in self.folder.glob("_for_vllm-*"):  # by a run that was killed
            shutil.rmtree(left)
        passage = TemporaryDirectory(prefix="_for_vllm-", dir=self.folder.absolute(), ignore_cleanup_errors=True)
        shutil.copymode(self.folder, passage.name)  # the server may be another user's
        return passage

    def _send_weights(self, path: str) -> None:
        model = self.policy.model
        own = dict(model.named_parameters(remove_duplicate=False)) | dict(model.named_buffers())
        model.save_pretrained(path, state_dict={name: own[name].detach() for name in self._names if name in own})
        if self.has_adapter:
            if any(card["id"] == _ADAPTER for card in json.loads(self.server.ask("/v1/models"))["data"]):
                self.server.ask("/v1/unload_lora_adapter", {"lora_name": _ADAPTER})
            self.server.ask("/v1/load_lora_adapter", {"lora_name": _ADAPTER, "lora_path": path})
        else:
            # From 0.34 on, its cache would otherwise leave the reload no memory.
            self.server.ask("/pause?mode=wait", {})
            try:
                self.server.ask("/collective_rpc", {"method": "reload_weights", "kwargs": {"weights_path": path}})
            finally:
                self.server.ask("/resume", {})
        # It holds keys and values that the old weights made, and would go on using them.
        for pause in _PAUSES:
            if json.loads(self.server.ask("/reset_prefix_cache", {}) or "{}").get("success", True):
                return
            time.sleep(pause)
        raise self.server.error(
            "cannot reset its prefix cache, as other requests are running. It must serve one run alone"
        )

    def sample(self, prompts: Prompts) -> Episodes:
        if self._is_unchecked:  # a cut distribution makes a gap of its own, which would hide other weights
            first, self._is_unchecked = prompts.select([0]), False
            settings = (
                settings_of_rows(first)[0] | _UNCUT | {"max_tokens": min(first.max_new_tokens[0], _CHECKED_TOKENS)}
            )
            episodes = episodes_of(first, [self._complete(first.ids[0], settings)], self.stopping, self.policy.device)
            _check_gap(float(_log_ratio(self.policy.add_logprobs(episodes))[episodes.loss_mask].abs().mean()))
        requests = [partial(self._complete, *row) for row in zip(prompts.ids, settings_of_rows(prompts), strict=True)]
        rows: list[Completion] = []
        with interruptible():
            for start in range(0, len(requests), _REQUESTS_AT_ONCE):
                rows += [
                    outcome.result() for outcome in list(map(in_a_thread, requests[start : start + _REQUESTS_AT_ONCE]))
                ]
        return episodes_of(prompts, rows, self.stopping, self.policy.device)

    def _complete(self, prompt: list[int], settings: Mapping[str, float]) -> Completion:
        body = {**self.settings, **settings, "prompt": prompt}
        (choice,) = json.loads(self.server.ask("/v1/completions", body))["choices"]
        return choice["token_ids"], choice["logprobs"]["token_logprobs"], choice["finish_reason"]


def importance_correction(episodes: Episodes, args: Any, is_cut: bool) -> Tensor | float:
    """(batch, T), to multiply the advantages by, as vLLM is not quite the policy. All processes call it together."""
    assert episodes.sampler_logprobs is not None
    log_ratio, mask, metrics = _log_ratio(episodes), episodes.loss_mask, episodes.metrics
    metrics["sampling/sampling_logp_difference/mean"] = log_ratio[mask].abs().tolist()
    metrics["sampling/missing_logp_ratio"] = (~episodes.sampler_logprobs[mask].isfinite()).tolist()
    if not is_cut:
        _check_gap(float(moments(log_ratio[mask].abs(), all_reduce_sum)[0]))
    if not args.vllm_importance_sampling_correction:
        return 1.0
    mode = args.vllm_importance_sampling_mode
    limits = args.vllm_importance_sampling_clip_min, args.vllm_importance_sampling_clip_max
    weights = importance_weights(log_ratio, mask, mode, *limits)
    metrics["sampling/importance_sampling_ratio/mean"] = weights[mask].tolist()
    metrics["sampling/weightless_ratio"] = (is_weightless := weights[mask] < _LEAST_WEIGHT).tolist()
    if (share := float(moments(is_weightless.float(), all_reduce_sum)[0])) > _MOST_WEIGHTLESS:
        raise ServerError(
            f"Under vllm_importance_sampling_mode={mode!r}, {share:.0%} of the tokens have a weight below "
            f"{_LEAST_WEIGHT}, so the run would learn next to nothing. Use token_truncate, and cut the sampling less."
        )
    return weights


def _log_ratio(episodes: Episodes) -> Tensor:
    """0 where vLLM gave no number."""
    assert episodes.sampler_logprobs is not None
    return (episodes.logprobs - episodes.sampler_logprobs).where(episodes.sampler_logprobs.isfinite(), 0)


def _check_gap(gap: float) -> None:
    if gap > _LARGEST_GAP:
        raise ServerError(
            f"vLLM's log-probs are {gap:.1f} a token from the policy's, so it holds another model or another "
            "run's weights. Start it again."
        )


def importance_weights(log_ratio: Tensor, mask: Tensor, mode: str, low: float | None, high: float | None) -> Tensor:
    """(batch, tokens) from the policy's log-probs less the sampler's. `mode` is one of TRL's, such as `token_mask`.

    A `sequence` has one ratio for all its tokens. A ratio outside `low` to `high` is cut to that by `truncate`, and
    made 0 by `mask`.
    """
    log_ratio = log_ratio.where(mask, 0)
    ratio = (log_ratio.sum(1, keepdim=True).expand_as(mask) if mode.startswith("sequence") else log_ratio).exp()
    within = ratio.clamp(low or 0, math.inf if high is None else high)
    return within if mode.endswith("truncate") else ratio.where(ratio == within, 0)
