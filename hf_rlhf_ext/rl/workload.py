"""The largest batches of an RL run, for the estimate of its memory."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace

import torch
from torch import nn

from ..generation.capacity import ROWS_ON_A_CPU, USABLE_MEMORY
from ..models.critic import Critic, ValueModel
from ..models.fast_paths import describe_obstacles, find_obstacles
from ..models.policy import Policy
from ..models.reference import Reference
from ..records import Rows
from ..runtime.footprint import Workload, footprint
from ..runtime.memory import total_memory
from .config import PPOConfig
from .prompts import PromptEncoder

_MOST_PROMPTS_MEASURED = 256


def longest_prompt(encoder: PromptEncoder, rows: Rows) -> int:
    """In tokens, among prompts that are spread evenly over `rows`."""
    indices = list(range(0, len(rows), len(rows) // _MOST_PROMPTS_MEASURED + 1))
    unused = torch.zeros(len(indices), 1)
    return max(map(len, encoder.prompts(rows, "train_dataset", indices, unused, unused).ids))


def rl_workload(policy: Policy, args: PPOConfig, prompt: int, other_models: int) -> Workload:
    """The workload when every prompt has `prompt` tokens, and every completion reaches its limit."""
    completion = args.max_completion_length
    rows = args.per_device_train_batch_size
    is_packed = policy.fast_paths.packed_batches and prompt + completion <= policy.longest_packed_row
    group_size = args.num_generations if is_packed else 1
    workload = Workload(
        update_tokens=math.ceil(rows / group_size) * prompt + rows * completion,
        scored_tokens=rows * completion,
        has_chunked_head=policy.fast_paths.chunked_head,
        prompt_tokens=prompt,
        completion_tokens=completion,
        group_size=group_size,
        other_models=other_models,
        slow_paths=_slow_paths(policy, args, prompt + completion),
    )
    if args.use_vllm:
        is_beside_us = args.vllm_mode == "colocate" and not args.vllm_enable_sleep_mode
        engine = args.vllm_gpu_memory_utilization * (total_memory(args.device) or 0) if is_beside_us else 0
        return replace(workload, other_models=other_models + int(engine))
    return replace(workload, sampled_rows=_sampled_rows(policy, args, workload))


def _slow_paths(policy: Policy, args: PPOConfig, longest_row: int) -> tuple[str, ...]:
    obstacles = find_obstacles(policy.model, sharded=policy.sharded, use_graphs=args.use_cuda_graphs)
    if longest_row > policy.longest_packed_row:
        reason = f"some rows may pass the model's attention chunk of {policy.longest_packed_row} tokens"
        obstacles |= {name: obstacles[name] or reason for name in ("packed_batches", "packed_prompts")}
    return tuple(describe_obstacles(obstacles))


def _sampled_rows(policy: Policy, args: PPOConfig, workload: Workload) -> int:
    """The rows that the decoder will take at once."""
    rows = args.num_rollouts // args.world_size
    if args.local_rollout_forward_batch_size:
        return min(rows, args.local_rollout_forward_batch_size)
    if args.device.type == "cpu":
        return min(rows, ROWS_ON_A_CPU)
    if (total := total_memory(args.device)) is None:
        return rows
    one, two = (footprint(policy.model, args, replace(workload, sampled_rows=count)) for count in (1, 2))
    row = sum(two.sampling.values()) - sum(one.sampling.values())
    free = total - sum(one.always.values()) - (sum(one.sampling.values()) - row)
    return max(min(rows, int(USABLE_MEMORY * free / row)), 1)


def other_model_bytes(reference: Reference, critic: Critic, reward_functions: Iterable[object]) -> int:
    """The bytes of the models that share the policy's device."""
    weights = list(reference.weights.values()) if reference.stays_on_device else []
    if reference.ref_policy is not None:
        weights += reference.ref_policy.model.parameters()
    scorers = {model for function in reward_functions for model in _models_in(function)}
    weights += (weight for model in scorers - {reference.policy.model} for weight in model.parameters())
    total = sum(weight.nbytes for weight in weights)
    if isinstance(critic, ValueModel):
        # A trained weight also has a gradient and Adam's two averages.
        total += sum(weight.nbytes * (4 if weight.requires_grad else 1) for weight in critic.model.parameters())
    return total


def _models_in(holder: object, depth: int = 3) -> Iterator[nn.Module]:
    """The models that a reward object holds in its attributes, or in theirs."""
    if isinstance(holder, nn.Module):
        yield holder
    elif depth > 0:
        for value in getattr(holder, "__dict__", {}).values():
            yield from _models_in(value, depth - 1)
