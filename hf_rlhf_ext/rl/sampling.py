"""A run's sampling settings, as a sampler and as a saved model's `GenerationConfig`.

To add a sampler:

1. Write a class with the two methods of `generation.sampler.Sampler`, which lists what it must honour. It can read the
   run's settings from `sampling_settings`, or as a `GenerationConfig` from `build_generation_config`.
2. Give `PPOConfig` a setting that selects it. Refuse that setting together with `use_vllm` in `check_sampling`.
3. Return it from `_single_turn_sampler`. Tools and environments then work on top of it.
4. If it takes memory on the policy's device, count that in `rl/workload.py`, as is done for vLLM.
"""

import copy
from collections.abc import Callable
from pathlib import Path
from typing import Any, cast

from accelerate import Accelerator
from transformers import GenerationConfig, PreTrainedTokenizerBase

from ..generation.decoder import Decoder
from ..generation.environments import Environments
from ..generation.graphs import GraphDecoder
from ..generation.sampler import Sampler
from ..generation.stopping import Stopping, stop_strings_of
from ..generation.tokens import logits_processors
from ..generation.tools import Toolbox
from ..generation.turns import FunctionSampler, TurnSampler
from ..generation.vllm import VLLMSampler, VLLMServerSampler
from ..generation.vllm import sampling_settings as vllm_settings
from ..models.layers import causal_lm
from ..models.policy import Policy
from ..models.stop_tokens import eos_ids_of
from ..records import Content, Model
from ..rewards.vllm_client import Server
from .config import PPOConfig
from .prompts import PromptEncoder

_CONFIG_FIELDS = ("top_k", "top_p", "min_p", "repetition_penalty", "stop_strings")
_PROCESSORS = ("suppress_tokens", "bad_words_ids", "no_repeat_ngram_size")
_WITH_VLLM = (*_CONFIG_FIELDS, "eos_token_id")
_WITH_OUR_DECODER = (*_WITH_VLLM, *_PROCESSORS)
_FROM_VLLM_NAMES = {"stop": "stop_strings", "stop_token_ids": "eos_token_id", "max_tokens": "max_new_tokens"}


def build_sampler(
    policy: Policy,
    encoder: PromptEncoder,
    accelerator: Accelerator,
    args: PPOConfig,
    environments: Environments | None = None,
    *,
    rollout_func: Callable[[list[Content]], dict[str, Any]] | None = None,
) -> Sampler:
    """The run's sampler: the user's `rollout_func`, or a single-turn sampler with any `environments` on top."""
    tokenizer = encoder.tokenizer
    if rollout_func is not None:
        end_ids = {*eos_ids_of(policy.model, tokenizer), tokenizer.pad_token_id}
        return FunctionSampler(rollout_func, end_ids, policy.model.config.get_text_config().vocab_size, args.device)

    check_sampling(args)
    sampler = _single_turn_sampler(policy, tokenizer, accelerator, args)
    if environments is None:
        return sampler
    if isinstance(sampler, VLLMSampler) and args.vllm_tensor_parallel_size > 1:
        raise ValueError("Processes that share an engine must take equally many turns. Use vllm_mode='server'.")
    return TurnSampler(
        sampler,
        environments,
        environments.form(tokenizer),
        encoder.fitted,
        encoder.template_kwargs,
        _most_turns(environments, args),
        policy.value_head is not None,
    )


def _single_turn_sampler(
    policy: Policy, tokenizer: PreTrainedTokenizerBase, accelerator: Accelerator, args: PPOConfig
) -> Sampler:
    """Our decoder, or vLLM."""
    settings = sampling_settings(args)
    stopping = Stopping(tokenizer, *_eos_ids_and_stop_strings(policy.model, tokenizer, args))
    if not args.use_vllm:
        processors = logits_processors(settings)
        # A logits processor reads the growing text on the host, which a CUDA graph cannot replay.
        decoder_class = GraphDecoder if args.use_cuda_graphs and not processors else Decoder
        return decoder_class(
            policy,
            stopping,
            top_k=settings["top_k"],
            top_p=settings["top_p"],
            min_p=settings["min_p"] or 0,
            processors=processors,
            batch_size=args.local_rollout_forward_batch_size,
        )

    request = vllm_settings(stopping, args.temperature, settings)
    if args.vllm_mode == "server":
        server = Server(args.vllm_server_base_url or "http://127.0.0.1:8000", args.vllm_server_timeout)
        weights_folder = Path(args.output_dir) if args.process_index == 0 else None
        return VLLMServerSampler(server, policy, stopping, request, weights_folder)
    engine = {
        "gpu_memory_utilization": args.vllm_gpu_memory_utilization,
        "max_model_length": args.vllm_max_model_length,
        "enable_sleep_mode": args.vllm_enable_sleep_mode,
        "tensor_parallel_size": args.vllm_tensor_parallel_size,
        "trust_remote_code": args.trust_remote_code,
    }
    return VLLMSampler(policy, stopping, request, accelerator, engine)


def _most_turns(environments: Environments, args: PPOConfig) -> int | None:
    limits = [] if args.max_turns is None else [args.max_turns]
    if isinstance(environments, Toolbox) and args.max_tool_calling_iterations is not None:
        limits.append(args.max_tool_calling_iterations + 1)  # one more turn follows the last call that is answered
    return min(limits, default=None)


def sampling_settings(args: PPOConfig) -> dict[str, Any]:
    """The settings that choose a token or end a completion, by transformers' names. `generation_kwargs` win."""
    settings = {name: getattr(args, name) for name in _CONFIG_FIELDS} | {"do_sample": True}
    for name, value in cast(dict[str, Any], args.generation_kwargs or {}).items():
        if value is not None:
            settings[_FROM_VLLM_NAMES.get(name, name)] = value
    return settings


def check_sampling(args: PPOConfig) -> None:
    """Refuse sampling settings that the sampler would ignore, or that would spoil vLLM's importance weights."""
    settings = sampling_settings(args)
    supported = _WITH_VLLM if args.use_vllm else _WITH_OUR_DECODER
    # `generation_kwargs` may repeat these, but not change them.
    decided = {"do_sample": True, "temperature": args.temperature, "max_new_tokens": args.max_completion_length}
    for name, value in settings.items():
        if name not in supported and decided.get(name) != value:
            raise ValueError(f"generation_kwargs has {name}={value!r}, and may set only {', '.join(supported)}.")
    if not (args.use_vllm and args.vllm_importance_sampling_correction):
        return
    if settings["repetition_penalty"] != 1:
        raise ValueError("With vLLM, repetition_penalty needs vllm_importance_sampling_correction=False.")
    if "sequence" in args.vllm_importance_sampling_mode and changes_distribution(args):
        raise ValueError(
            "With top_k, top_p or min_p, vLLM's probabilities are above the policy's at every token, so a long "
            "completion's importance weight would be near 0. Set vllm_importance_sampling_mode='token_truncate'."
        )


def changes_distribution(args: PPOConfig) -> bool:
    """Whether tokens are drawn from anything but the policy's own distribution at its temperature."""
    settings = sampling_settings(args)
    return bool(settings["top_k"] or settings["min_p"] or settings["top_p"] != 1 or settings["repetition_penalty"] != 1)


def build_generation_config(model: Model, tokenizer: PreTrainedTokenizerBase, args: PPOConfig) -> GenerationConfig:
    """The run's sampling settings."""
    settings = sampling_settings(args)
    eos_ids, stop_strings = _eos_ids_and_stop_strings(model, tokenizer, args)
    optional = {name: settings[name] for name in ("min_p", *_PROCESSORS) if settings.get(name) is not None}
    if settings["repetition_penalty"] != 1:
        optional["repetition_penalty"] = settings["repetition_penalty"]
    return GenerationConfig(
        do_sample=True,
        temperature=float(args.temperature),
        top_k=settings["top_k"],
        top_p=float(settings["top_p"]),
        max_new_tokens=args.max_completion_length,
        stop_strings=stop_strings or None,
        bos_token_id=tokenizer.bos_token_id,
        eos_token_id=eos_ids or None,
        pad_token_id=tokenizer.eos_token_id if tokenizer.pad_token_id is None else tokenizer.pad_token_id,
        use_cache=True,
        **optional,
    )


def without_length_limit(config: GenerationConfig, model: Model) -> GenerationConfig:
    """The sampling settings to save. A run's limit on length only bounds its cost, so the model keeps its own."""
    saved = copy.deepcopy(config)
    own = getattr(causal_lm(model), "generation_config", None)
    saved.max_new_tokens = getattr(own, "max_new_tokens", None)
    saved.max_length = getattr(own, "max_length", None)
    return saved


def _eos_ids_and_stop_strings(
    model: Model, tokenizer: PreTrainedTokenizerBase, args: PPOConfig
) -> tuple[list[int], list[str]]:
    """The model's own, and those that the settings add."""
    settings = sampling_settings(args)
    eos_ids = eos_ids_of(causal_lm(model), tokenizer) + _as_list(settings.get("eos_token_id"))
    return list(dict.fromkeys(eos_ids)), stop_strings_of(tokenizer, _as_list(settings["stop_strings"]))


def _as_list(value: Any) -> list[Any]:
    return [value] if isinstance(value, int | str) else list(value or ())
