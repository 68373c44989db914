"""Sampling with vLLM in this process, and what that has in common with sampling on a server."""

import zlib
from collections.abc import Iterable, Mapping, Sequence
from importlib.util import find_spec
from typing import Any

import torch
from accelerate import Accelerator

from ..episodes import Episodes, Prompts
from ..models.policy import Policy
from .stopping import Stopping

Completion = tuple[Sequence[int], Sequence[float], str]
"""Token ids, their log-probs, and vLLM's `finish_reason`."""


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
        from trl.generation.vllm_generation import VLLMGeneration

        self.policy, self.stopping, self.settings = policy, stopping, settings
        self.generation = VLLMGeneration(policy.model, accelerator, stopping.tokenizer, max_num_seqs=256, **engine)

    def sync_weights(self) -> None:
        """With an adapter merged in. It resets the prefix cache too."""
        with torch.autocast(self.policy.device.type, enabled=False):
            self.generation.sync_weights()

    def sample(self, prompts: Prompts) -> Episodes:
        """Not by TRL's `generate`, which has one seed and one length for all rows."""
        from vllm import SamplingParams

        settings = [SamplingParams(**self.settings | own) for own in settings_of_rows(prompts)]
        with torch.autocast(self.policy.device.type, enabled=False):
            ids = [{"prompt_token_ids": ids} for ids in prompts.ids]
            outputs = [each.outputs[0] for each in self.generation.llm.generate(ids, settings, use_tqdm=False)]
        completions = (
            (x.token_ids, [top[i].logprob for i, top in zip(x.token_ids, x.logprobs, strict=True)], x.finish_reason)
            for x in outputs
        )
        return episodes_of(prompts, completions, self.stopping, self.policy.device)


def sampling_settings(stopping: Stopping, temperature: float, top_k: int, top_p: float) -> dict[str, Any]:
    """Whatever is left unsaid, a server takes from the model's generation config."""
    neutral = {"min_p": 0.0, "repetition_penalty": 1.0, "presence_penalty": 0.0, "frequency_penalty": 0.0}
    stops = {"stop_token_ids": sorted(stopping.eos_ids), "stop": stopping.stop_strings}
    return neutral | stops | {"temperature": temperature, "top_k": top_k, "top_p": top_p, "logprobs": 0}


def settings_of_rows(prompts: Prompts) -> list[dict[str, int]]:
    """With one seed for all, vLLM would give a group's equal prompts equal samples."""
    shared, rows = {"temperature": 0} if prompts.greedy else {}, zip(prompts.uniforms, prompts.limits(), strict=True)
    return [shared | {"seed": zlib.crc32(own.numpy().tobytes()), "max_tokens": limit} for own, limit in rows]


def episodes_of(
    prompts: Prompts, completions: Iterable[Completion], stopping: Stopping, device: torch.device
) -> Episodes:
    kept, finished, line = [], [], list[float]()
    for ids, logprobs, reason in completions:
        end = stopping.length(list(ids), len(ids))
        kept.append(ids[:end])
        finished.append(reason == "stop" or end is not None)
        line += logprobs[:end]
    episodes = Episodes.from_ids(prompts, kept, finished, device)
    episodes.sampler_logprobs = episodes.spread_out(torch.tensor(line, device=device))
    return episodes
