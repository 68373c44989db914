"""Sampling with vLLM: in this process, or on a server that gets the weights through a folder."""

import json
import math
import shutil
import time
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import torch
from accelerate import Accelerator

from ..background import in_a_thread
from ..errors import ServerError
from ..models.layers import causal_lm
from ..models.policy import Policy
from ..models.value_head import without_value_head
from ..rewards.vllm_client import PAUSES, Server
from ..rollout import Episodes, Prompts
from ..runtime.processes import failing_together, interruptible
from ..runtime.versions import check_trl_version
from .stopping import Stopping


class Completion(NamedTuple):
    """One answer of vLLM's."""

    ids: Sequence[int]
    logprobs: Sequence[float | None]
    finish_reason: str


_ADAPTER_NAME = "hf-rlhf-ext-policy"
_REQUESTS_AT_ONCE = 256
_CHECKED_TOKENS = 32
_MOST_STOP_STRINGS = 4
_LARGEST_GAP = 0.5
"""In nats a token. Rounding explains far less, so a larger gap means that vLLM holds other weights."""
_UNTRUNCATED = {"top_k": 0, "top_p": 1.0, "min_p": 0.0, "repetition_penalty": 1.0}
"""The settings under which vLLM samples from the policy's own distribution."""


class VLLMSampler:
    """A colocated vLLM: each process has an engine of its own, which TRL starts and gives the weights.

    Args:
        settings: From `sampling_settings`.
        engine: Arguments for TRL's `VLLMGeneration`.
    """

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

        self.policy = policy
        self.stopping = stopping
        self.settings = settings
        self.generation = VLLMGeneration(policy.model, accelerator, stopping.tokenizer, max_num_seqs=256, **engine)
        self._has_weights = False

    def sync_weights(self) -> None:
        """Give the engine the policy's weights, with any adapter merged in, and reset its prefix cache."""
        with torch.autocast(self.policy.device.type, enabled=False), without_value_head(self.policy.model):
            self.generation.sync_weights()
        self._has_weights = True

    def sample(self, prompts: Prompts) -> Episodes:
        """Calls the engine directly, because TRL's `generate` has one seed and one length for all rows."""
        from vllm import SamplingParams

        requests, ours = self._gather_requests(list(zip(prompts.ids, _row_settings(prompts), strict=True)))
        inputs = [{"prompt_token_ids": ids} for ids, _ in requests]
        parameters = [SamplingParams(**self.settings | row_settings) for _, row_settings in requests]
        with torch.autocast(self.policy.device.type, enabled=False), self._awake():
            results = self.generation.llm.generate(inputs, parameters, use_tqdm=False)[ours]
        completions = []
        for result in results:
            output = result.outputs[0]
            # For each position, vLLM gives a dict of log-probs by token id.
            logprobs = [by_id[token].logprob for token, by_id in zip(output.token_ids, output.logprobs, strict=True)]
            completions.append(Completion(output.token_ids, logprobs, output.finish_reason))
        return episodes_of(prompts, completions, self.stopping, self.policy.device)

    def _gather_requests(self, requests: list[Any]) -> tuple[list[Any], slice]:
        """Processes that share an engine must each give it the requests of all. Returns those, and where ours lie."""
        group_size = self.generation.tensor_parallel_size
        if group_size == 1:
            return requests, slice(None)
        by_process: list[Any] = [None] * group_size
        torch.distributed.all_gather_object(by_process, requests, group=self.generation.tp_group)
        rank = torch.distributed.get_rank(self.generation.tp_group)
        start = sum(map(len, by_process[:rank]))
        return [request for part in by_process for request in part], slice(start, start + len(requests))

    @contextmanager
    def _awake(self) -> Iterator[None]:
        """An engine that sleeps drops its weights, so each turn of an episode needs them again."""
        if not self._has_weights:
            self.sync_weights()
        sleeps = self.generation.enable_sleep_mode
        if sleeps:
            self.generation.llm.wake_up(tags=["kv_cache"])
        yield
        if sleeps:
            self.generation.llm.sleep(level=2)
            self._has_weights = False


def sampling_settings(stopping: Stopping, temperature: float, given: dict[str, Any]) -> dict[str, Any]:
    """The run's sampling settings under vLLM's names. All are spelled out, or a server would use the model's own."""
    return {
        "top_k": given["top_k"],
        "top_p": given["top_p"],
        "repetition_penalty": given["repetition_penalty"],
        "min_p": given["min_p"] or 0.0,
        "stop_token_ids": sorted(stopping.eos_ids),
        "stop": stopping.stop_strings,
        "presence_penalty": 0.0,
        "frequency_penalty": 0.0,
        "temperature": temperature,
        "logprobs": 0,  # Only the sampled token's.
    }


def _row_settings(prompts: Prompts) -> list[dict[str, int]]:
    """Each row's seed and length limit. With one seed for all, a group's equal prompts would get equal samples."""
    shared = {"temperature": 0} if prompts.greedy else {}
    return [
        shared | {"seed": zlib.crc32(uniforms.numpy().tobytes()), "max_tokens": limit}
        for uniforms, limit in zip(prompts.uniforms, prompts.max_new_tokens, strict=True)
    ]


def episodes_of(
    prompts: Prompts, completions: Iterable[Completion], stopping: Stopping, device: torch.device
) -> Episodes:
    """Make episodes of vLLM's answers, each cut where `stopping` ends it. A missing log-prob becomes NaN."""
    kept_ids = []
    finished = []
    kept_logprobs: list[float] = []
    for ids, logprobs, finish_reason in completions:
        end = stopping.length(list(ids), len(ids))
        kept_ids.append(ids[:end])
        finished.append(finish_reason == "stop" or end is not None)
        kept_logprobs += [math.nan if logprob is None else logprob for logprob in logprobs[:end]]
    episodes = Episodes.from_ids(prompts, kept_ids, finished, device)
    episodes.sampler_logprobs = episodes.unflatten(torch.tensor(kept_logprobs, device=device))
    return episodes


def check_same_weights(gap: float) -> None:
    """Raise if `gap`, the mean distance between vLLM's log-probs and the policy's, is too large for rounding."""
    if gap > _LARGEST_GAP:
        raise ServerError(
            f"vLLM's log-probs are {gap:.1f} a token from the policy's, so it holds another model or another "
            "run's weights. Start it again."
        )


class VLLMServerSampler:
    """Samples on a vLLM server, which loads the policy's weights from a folder.

    Args:
        settings: From `sampling_settings`.
        folder: Where the weights are written for the server. None on all processes but the main one.
    """

    def __init__(
        self, server: Server, policy: Policy, stopping: Stopping, settings: dict[str, Any], folder: Path | None
    ) -> None:
        self.server = server
        self.policy = policy
        self.stopping = stopping
        self.folder = folder
        server.wait_for_start()
        self.has_adapter = policy.model is not causal_lm(policy.model)
        self._weight_names = list(policy.model.state_dict())  # Read now: under FSDP2, `state_dict` shards the weights.
        served_name = self._check_served_model()
        config = json.loads(server.ask("/server_info?config_format=json"))["vllm_config"]["model_config"]
        if config["logprobs_mode"] != "processed_logprobs" and settings["temperature"] != 1:
            raise server.error(
                "gives log-probs before the temperature. Start it with --logprobs-mode processed_logprobs"
            )
        # Truncated sampling leaves a gap between vLLM's log-probs and the policy's, which would hide wrong weights.
        self._needs_untruncated_check = any(settings[name] != value for name, value in _UNTRUNCATED.items())
        self.settings = settings | {
            "model": _ADAPTER_NAME if self.has_adapter else served_name,
            "return_token_ids": True,
            # A server takes only so many stop strings. `episodes_of` cuts a completion at the others too.
            "stop": settings["stop"][:_MOST_STOP_STRINGS],
        }

    def _check_served_model(self) -> str:
        """Raise unless the server holds the policy's model. Returns the name under which it serves that model."""
        base_models = [card for card in self._model_cards() if not card.get("parent")]  # An adapter has a parent.
        served_names = [card[key] for card in base_models for key in ("id", "root")]
        policy_name = self.policy.model.config.name_or_path
        if Path(policy_name).name not in (Path(name or "").name for name in served_names):
            raise self.server.error(
                f"holds {served_names[0]}, and the policy is {policy_name}. If they are the same, use "
                "--served-model-name"
            )
        return base_models[0]["id"]

    def _model_cards(self) -> list[dict[str, Any]]:
        return json.loads(self.server.ask("/v1/models"))["data"]

    def sync_weights(self) -> None:
        """Have the server load the policy's weights. All processes call this together."""
        with failing_together():
            if self.folder is not None:
                with interruptible():
                    self._send_weights(self._weights_folder.name)
                    self._reset_prefix_cache()

    @cached_property
    def _weights_folder(self) -> TemporaryDirectory[str]:
        """It is deleted with the sampler. `Trainer` uploads nothing whose name starts with an underscore."""
        assert self.folder is not None
        self.folder.mkdir(parents=True, exist_ok=True)
        for left_by_killed_run in self.folder.glob("_for_vllm-*"):
            shutil.rmtree(left_by_killed_run)
        folder = TemporaryDirectory(prefix="_for_vllm-", dir=self.folder.absolute(), ignore_cleanup_errors=True)
        shutil.copymode(self.folder, folder.name)  # The server may run as another user.
        return folder

    def _send_weights(self, path: str) -> None:
        model = self.policy.model
        tensors = dict(model.named_parameters(remove_duplicate=False)) | dict(model.named_buffers())
        state_dict = {name: tensors[name].detach() for name in self._weight_names if name in tensors}
        model.save_pretrained(path, state_dict=state_dict)
        if self.has_adapter:
            if any(card["id"] == _ADAPTER_NAME for card in self._model_cards()):
                self.server.ask("/v1/unload_lora_adapter", {"lora_name": _ADAPTER_NAME})
            self.server.ask("/v1/load_lora_adapter", {"lora_name": _ADAPTER_NAME, "lora_path": path})
            return
        # From vLLM 0.34 on, the cache of a server that is not paused leaves the reload no memory.
        self.server.ask("/pause?mode=wait", {})
        try:
            self.server.ask("/collective_rpc", {"method": "reload_weights", "kwargs": {"weights_path": path}})
        finally:
            self.server.ask("/resume", {})

    def _reset_prefix_cache(self) -> None:
        """The cache holds keys and values that the old weights made, and the server would go on using them."""
        for pause in PAUSES:
            if json.loads(self.server.ask("/reset_prefix_cache", {}) or "{}").get("success", True):
                return
            time.sleep(pause)
        raise self.server.error(
            "cannot reset its prefix cache, as other requests are running. It must serve one run alone"
        )

    def sample(self, prompts: Prompts) -> Episodes:
        """Send one request for each row, many at a time."""
        if self._needs_untruncated_check:
            self._needs_untruncated_check = False
            self._check_untruncated(prompts.select([0]))
        requests = [
            partial(self._complete, ids, settings)
            for ids, settings in zip(prompts.ids, _row_settings(prompts), strict=True)
        ]
        completions: list[Completion] = []
        with interruptible():
            for start in range(0, len(requests), _REQUESTS_AT_ONCE):
                running = [in_a_thread(request) for request in requests[start : start + _REQUESTS_AT_ONCE]]
                completions += [request.result() for request in running]
        return episodes_of(prompts, completions, self.stopping, self.policy.device)

    def _check_untruncated(self, prompt: Prompts) -> None:
        """Sample a few tokens with no truncation, and raise if their log-probs are far from the policy's."""
        length = min(prompt.max_new_tokens[0], _CHECKED_TOKENS)
        settings = _row_settings(prompt)[0] | _UNTRUNCATED | {"max_tokens": length}
        episodes = episodes_of(prompt, [self._complete(prompt.ids[0], settings)], self.stopping, self.policy.device)
        episodes = self.policy.add_logprobs(episodes)
        assert episodes.sampler_logprobs is not None
        gaps = (episodes.logprobs - episodes.sampler_logprobs).abs().where(episodes.sampler_logprobs.isfinite(), 0)
        check_same_weights(float(gaps[episodes.loss_mask].mean()))

    def _complete(self, prompt: list[int], settings: Mapping[str, float]) -> Completion:
        body = {**self.settings, **settings, "prompt": prompt}
        (choice,) = json.loads(self.server.ask("/v1/completions", body))["choices"]
        return Completion(choice["token_ids"], choice["logprobs"]["token_logprobs"], choice["finish_reason"])
