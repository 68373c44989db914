"""Each fast path proves itself against the model's plain forward pass, or is switched off."""

import logging
from dataclasses import replace

import torch
from torch import Tensor

from ..models.logprobs import token_logprobs
from ..models.policy import Policy
from .records import Completions
from .replaying import logprobs_of

logger = logging.getLogger(__name__)

_ROWS = 2
_TOLERANCE = {"float32": 1e-3, "coarser": 0.1}
"""Of the mean absolute difference between log-probs, at temperature 1 or above."""


@torch.no_grad()
def check_fast_paths(policy: Policy, completions: Completions, *, just_sampled: bool) -> bool:
    """False if `completions` came from a path that was wrong, and must be sampled again."""
    # The shortest prompts have the most padding, which is what a cache is likeliest to get wrong.
    prompt_lengths = completions.attention_mask.sum(1) - completions.mask.sum(1)
    sample = completions.select(prompt_lengths.argsort(stable=True)[:_ROWS])
    plain, head_is_all = _plain_logprobs(policy, sample)
    tolerance = _TOLERANCE["float32" if is_exact(policy) else "coarser"] / min(policy.temperature, 1)

    def agrees(logprobs: Tensor) -> bool:
        return bool((logprobs[sample.mask] - plain).abs().mean() <= tolerance)

    if policy.chunked_head and not (head_is_all and agrees(logprobs_of(policy, replace(sample, trunk=None), _ROWS))):
        policy.chunked_head = False
        return _failed(policy, "Running the LM head in chunks")
    if just_sampled and policy.use_cache and not agrees(sample.logprobs):
        if policy.use_graphs and policy.device.type == "cuda":
            policy.use_graphs = False
            return _failed(policy, "Sampling with CUDA graphs")
        policy.use_cache = False
        return _failed(policy, "Sampling with a cache")
    if policy.trunk is not None and sample.trunk is not None:
        try:
            trunk_agrees = agrees(logprobs_of(policy, sample, _ROWS))
        except torch.OutOfMemoryError:
            raise
        except (TypeError, ValueError, LookupError, RuntimeError):  # the blocks pass on more than their hidden state
            trunk_agrees = False
        if not trunk_agrees:
            policy.trunk = completions.trunk = None
            _failed(policy, "Reusing the frozen blocks' output")
    return True


def is_exact(policy: Policy) -> bool:
    """Whether the model computes in full float32."""
    return (
        all(parameter.dtype == torch.float32 for parameter in policy.model.parameters())
        and not torch.is_autocast_enabled(policy.device.type)
        and (policy.device.type != "cuda" or torch.backends.cuda.matmul.fp32_precision != "tf32")
    )


def _plain_logprobs(policy: Policy, sample: Completions) -> tuple[Tensor, bool]:
    """The targets' log-probs, and whether the logits are the head's output as it is: some models cap or scale it."""
    seen: dict[str, Tensor] = {}

    def watch(_head: torch.nn.Module, args: tuple[Tensor, ...], output: Tensor) -> None:
        seen.update(hidden=args[0], output=output.clone())

    with policy.head.register_forward_hook(watch):
        logits = policy.model(**policy.inputs(*sample.context()), use_cache=False).logits
    head_is_all = torch.equal(logits.float(), seen["output"].float())
    width = sample.mask.shape[1]
    if head_is_all and policy.chunked_head and seen["output"].dtype != torch.float32:
        # Logits rounded to 16 bits can be further from the truth than any fault we are looking for.
        hidden = seen["hidden"][:, -width:][sample.mask]
        return token_logprobs(hidden, policy.head, sample.targets, policy.temperature), True
    logprobs = (logits[:, -width:][sample.mask].float() / policy.temperature).log_softmax(-1)
    return logprobs.gather(1, sample.targets[:, None])[:, 0], head_is_all


def _failed(policy: Policy, path: str) -> bool:
    logger.warning(
        f"{path} does not match the plain forward pass of {policy.model.config.model_type}, so it is switched off. "
        "Results stay exact, and training is slower."
    )
    return False
