"""A run's sampling settings, as a sampler and as a saved model's `GenerationConfig`."""

from pathlib import Path
from typing import Any, cast

from accelerate import Accelerator
from transformers import GenerationConfig, PreTrainedTokenizerBase

from ..generation.decoder import Decoder, Sampler
from ..generation.environments import Environments
from ..generation.graphs import GraphDecoder
from ..generation.stopping import Stopping, eos_ids_of, stop_strings_of
from ..generation.tokens import logits_processors
from ..generation.tools import Toolbox
from ..generation.turns import TurnSampler
from ..generation.vllm import Server, VLLMSampler, VLLMServerSampler, sampling_settings
from ..models.layers import causal_lm
from ..models.policy import Policy
from ..records import Model
from .config import PPOConfig
from .prompts import PromptEncoder

_SETTINGS = ("top_k", "top_p", "min_p", "repetition_penalty", "stop_strings")
_WITH_VLLM = (*_SETTINGS, "eos_token_id")
_WITH_OUR_DECODER = (*_WITH_VLLM, "suppress_tokens", "bad_words_ids", "no_repeat_ngram_size")
_VLLM_NAMES = {"stop": "stop_strings", "stop_token_ids": "eos_token_id", "max_tokens": "max_new_tokens"}


def sampling_of(args: PPOConfig) -> dict[str, Any]:
    """The settings that choose a token or end a completion, under `generation_kwargs`, by transformers' names."""
    given = cast(dict[str, Any], args.generation_kwargs or {})
    own = {name: getattr(args, name) for name in _SETTINGS} | {"do_sample": True}
    return own | {_VLLM_NAMES.get(name, name): value for name, value in given.items() if value is not None}


def check_sampling(args: PPOConfig) -> None:
    settings, known = sampling_of(args), _WITH_VLLM if args.use_vllm else _WITH_OUR_DECODER
    same = {"do_sample": True, "temperature": args.temperature, "max_new_tokens": args.max_completion_length}
    for name, value in settings.items():
        if name not in known and same.get(name) != value:
            raise ValueError(f"generation_kwargs has {name}={value!r}, and may set only {', '.join(known)}.")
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
    settings = sampling_of(args)
    return bool(settings["top_k"] or settings["min_p"] or (settings["top_p"], settings["repetition_penalty"]) != (1, 1))


def sampler_of(
    policy: Policy, tokenizer: PreTrainedTokenizerBase, accelerator: Accelerator, args: PPOConfig
) -> Sampler:
    """Of single turns."""
    check_sampling(args)
    stopping, given = Stopping(tokenizer, *_ends(policy.model, tokenizer, args)), sampling_of(args)
    if not args.use_vllm:
        processors, cuts = logits_processors(given), (given["top_k"], given["top_p"])
        decoder = GraphDecoder if args.use_cuda_graphs and not processors else Decoder
        return decoder(policy, stopping, *cuts, args.local_rollout_forward_batch_size, given["min_p"] or 0, processors)
    settings = sampling_settings(stopping, args.temperature, given)
    if args.vllm_mode == "server":
        server = Server(args.vllm_server_base_url or "http://127.0.0.1:8000", args.vllm_server_timeout)
        folder = Path(args.output_dir) if args.process_index == 0 else None
        return VLLMServerSampler(server, policy, stopping, settings, folder)
    engine = {
        "gpu_memory_utilization": args.vllm_gpu_memory_utilization,
        "max_model_length": args.vllm_max_model_length,
        "enable_sleep_mode": args.vllm_enable_sleep_mode,
        "tensor_parallel_size": args.vllm_tensor_parallel_size,
        "trust_remote_code": args.trust_remote_code,
    }
    return VLLMSampler(policy, stopping, settings, accelerator, engine)


def with_turns(
    sampler: Sampler, environments: Environments | None, encoder: PromptEncoder, policy: Policy, args: PPOConfig
) -> Sampler:
    if environments is None:
        return sampler
    if isinstance(sampler, VLLMSampler) and args.vllm_tensor_parallel_size > 1:
        raise ValueError("Processes that share an engine must take equally many turns. Use vllm_mode='server'.")
    answered = args.max_tool_calling_iterations if isinstance(environments, Toolbox) else None
    most = min(filter(None, [args.max_turns, None if answered is None else answered + 1]), default=None)
    form, with_values = environments.form(encoder.tokenizer), policy.value_head is not None
    return TurnSampler(sampler, environments, form, encoder.fitted, encoder.template_kwargs, most, with_values)


def generation_config_of(model: Model, tokenizer: PreTrainedTokenizerBase, args: PPOConfig) -> GenerationConfig:
    """The run's sampling settings, to save with the model."""
    settings, (eos_ids, stop_strings) = sampling_of(args), _ends(model, tokenizer, args)
    defaults = {"min_p": None, "repetition_penalty": 1}
    more = (*defaults, "suppress_tokens", "bad_words_ids", "no_repeat_ngram_size")
    return GenerationConfig(
        do_sample=True,
        temperature=float(args.temperature),
        top_k=settings["top_k"],
        top_p=float(settings["top_p"]),
        **{name: settings[name] for name in more if settings.get(name) != defaults.get(name)},
        max_new_tokens=args.max_completion_length,
        stop_strings=stop_strings or None,
        bos_token_id=tokenizer.bos_token_id,
        eos_token_id=eos_ids or None,
        pad_token_id=tokenizer.eos_token_id if tokenizer.pad_token_id is None else tokenizer.pad_token_id,
        use_cache=True,
    )


def _ends(model: Model, tokenizer: PreTrainedTokenizerBase, args: PPOConfig) -> tuple[list[int], list[str]]:
    given = map(sampling_of(args).get, ("eos_token_id", "stop_strings"))
    ids, strings = (list[Any]([x] if isinstance(x, int | str) else x or ()) for x in given)
    return list(dict.fromkeys(eos_ids_of(causal_lm(model), tokenizer) + ids)), stop_strings_of(tokenizer, strings)
