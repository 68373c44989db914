"""The LM head in chunks: the logits of a whole batch never exist at once, and are never computed twice."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from .layers import autocast_dtype
from .linear import add_product, product
from .precision import has_native_bfloat16

TokenLoss = Callable[[Tensor, slice], Tensor]
"""Takes the log-probs of a slice of the tokens, and that slice; returns a loss for each of them."""

_LOGITS_IN_A_CHUNK = {"cpu": 2**24, "other": 2**28}
_CPU_BLOCK = 2048
"""A CPU takes the vocabulary in blocks of this size, each of which stays in its cache until it is exponentiated."""


class Head(NamedTuple):
    """Its logits are z = `scale` × (`weight` @ hidden + `bias`), or with a `cap`, cap × tanh(z / cap)."""

    weight: Tensor
    bias: Tensor | None = None
    scale: float = 1.0
    cap: float | None = None


class LogitTransform(NamedTuple):
    """What a model does to its LM head's output. See `Head`."""

    scale: float = 1.0
    cap: float | None = None


def find_logit_transform(config: PreTrainedConfig, output: Tensor, logits: Tensor) -> LogitTransform | None:
    """The transform that turns the head's `output` into the model's `logits`, or None if the config names no such."""
    if torch.equal(logits.float(), output.float()):
        return LogitTransform()
    scale = (getattr(config, "logit_scale", None) or 1) * (getattr(config, "lm_head_multiplier", None) or 1)
    scale /= getattr(config, "logits_scaling", None) or 1
    cap = getattr(config, "final_logit_softcapping", None)
    expected = output.float() * scale
    if cap:
        expected = cap * torch.tanh(expected / cap)
    if expected.shape == logits.shape and expected.allclose(logits.float(), rtol=4 * torch.finfo(output.dtype).eps):
        return LogitTransform(scale, cap)
    return None


def logits_of(hidden: Tensor, head: Head, temperature: float, weight: Tensor | None = None) -> Tensor:
    """Float32 logits (tokens, vocabulary) of `hidden` (tokens, hidden), after temperature."""
    weight = working_weight(head.weight) if weight is None else weight
    blocks = [logits for _, logits in _logit_blocks(hidden, head._replace(weight=weight), temperature)]
    return blocks[0] if len(blocks) == 1 else torch.cat(blocks, 1)


def token_logprobs(hidden: Tensor, head: Head, targets: Tensor, temperature: float = 1.0) -> Tensor:
    """Log-probs (tokens) of `targets` (tokens) given `hidden` (tokens, hidden), with no gradient."""
    with torch.no_grad():
        logprobs = hidden.new_empty(len(targets), dtype=torch.float32)
        head = head._replace(weight=working_weight(head.weight))
        for rows in _chunks(hidden, head.weight):
            logprobs[rows] = _softmax(_logit_blocks(hidden[rows], head, temperature), targets[rows])[0]
        return logprobs


def summed_token_loss(
    hidden: Tensor, head: Head, targets: Tensor, temperature: float, loss: TokenLoss, entropy_coef: float = 0.0
) -> tuple[Tensor, Tensor]:
    """The sum over the tokens of `loss` less the entropy bonus, with a gradient, and their log-probs, without.

    A token's loss must depend on no other token's log-prob. Its gradient is then known while the chunk's logits are
    at hand, so nothing of the vocabulary's size is kept for the backward pass.
    """
    working = head._replace(weight=working_weight(head.weight))
    return _SummedTokenLoss.apply(hidden, head.weight, head.bias, working, targets, temperature, loss, entropy_coef)


def summed_sequence_loss(
    hidden: Tensor, head: Head, targets: Tensor, temperature: float, loss: TokenLoss, entropy_coef: float = 0.0
) -> tuple[Tensor, Tensor]:
    """The same for any `loss`, at the price of one more pass: a chunk cuts through rows, so `loss` cannot run on one.

    The log-probs come first, and autograd gives the loss's slope in each. A linear loss with those slopes has the
    same gradient, and can be taken token by token.
    """
    logprobs = token_logprobs(hidden, head, targets, temperature)
    with torch.enable_grad():
        total = loss(leaf := logprobs.clone().requires_grad_(), slice(None)).sum()
        (slope,) = torch.autograd.grad(total, leaf, retain_graph=True)
    linear, _ = summed_token_loss(
        hidden, head, targets, temperature, lambda new, part: slope[part] * (new - logprobs[part]), entropy_coef
    )
    return total + linear, logprobs


class _SummedTokenLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        parameter: Tensor,
        bias: Tensor | None,
        head: Head,
        targets: Tensor,
        temperature: float,
        loss: TokenLoss,
        entropy_coef: float,
    ) -> tuple[Tensor, Tensor]:
        d_hidden, d_weight, d_bias = (
            torch.zeros_like(tensor, dtype=torch.float32) if needed and tensor is not None else None
            for tensor, needed in zip((hidden, parameter, bias), ctx.needs_input_grad, strict=False)
        )
        logprobs = hidden.new_empty(len(targets), dtype=torch.float32)
        total, weight = logprobs.new_zeros(()), head.weight
        with torch.autocast(hidden.device.type, enabled=False):
            for rows in _chunks(hidden, weight):
                kept: list[tuple[slice, Tensor]] = []
                cap_slopes: list[Tensor] = []
                blocks = _logit_blocks(hidden[rows], head, temperature, cap_slopes)
                logprobs[rows], scales = _softmax(blocks, targets[rows], kept)
                with torch.enable_grad():
                    leaf = logprobs[rows].clone().requires_grad_()
                    chunk_loss = loss(leaf, rows).sum()
                    (slope,) = torch.autograd.grad(chunk_loss, leaf)
                total += chunk_loss.detach()

                # d logprob / d logits is (onehot - probs) / temperature. Each block becomes probs - onehot; the other
                # factors are applied to the small matrices, where they cost less and cannot underflow in 16 bits.
                factor = -slope[:, None] / (temperature / head.scale)
                onehot = torch.ones_like(factor)
                if entropy_coef:  # its gradient is no multiple of that, so the slope has to go into the blocks
                    total -= entropy_coef * _mix_in_entropy(kept, scales, -slope[:, None], entropy_coef).sum()
                    onehot, factor = -slope[:, None], onehot / (temperature / head.scale)
                    scales = torch.ones_like(scales)
                scaled_hidden = (factor * hidden[rows]).to(weight.dtype)
                for (vocab_slice, block), scale in zip(kept, scales, strict=True):
                    column, is_here = _find(targets[rows], vocab_slice)
                    block = block.mul_(scale).scatter_add_(1, column, -onehot * is_here)
                    block = (block.mul_(cap_slopes.pop(0)) if head.cap else block).to(weight.dtype)
                    if d_hidden is not None:
                        _add_product(d_hidden[rows], block, weight[vocab_slice])
                    if d_weight is not None:
                        _add_product(d_weight[vocab_slice], block.T, scaled_hidden)
                    if d_bias is not None:
                        _add_product(d_bias[vocab_slice, None], block.T, factor.to(weight.dtype))
                if d_hidden is not None:
                    d_hidden[rows] *= factor
        ctx.gradients = d_hidden, d_weight, d_bias
        ctx.mark_non_differentiable(logprobs)
        return total, logprobs

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        gradients = ctx.gradients
        del ctx.gradients  # they are scaled in place, so a second backward pass must fail
        return *(None if g is None else g.mul_(upstream[0]) for g in gradients), None, None, None, None, None


def _mix_in_entropy(kept: list[tuple[slice, Tensor]], scales: Tensor, factor: Tensor, entropy_coef: float) -> Tensor:
    """Turns each block into `factor` × probs less `entropy_coef` × d entropy / d logits. Returns the entropy."""
    probs = [block.mul_(scale) for (_, block), scale in zip(kept, scales, strict=True)]
    entropy = torch.stack([torch.special.entr(block).sum(1, keepdim=True) for block in probs]).sum(0)
    for block in probs:  # d entropy / d logits is -probs × (log probs + entropy)
        block.mul_(block.log().add_(entropy).mul_(entropy_coef).add_(factor))
    return entropy


def working_weight(weight: Tensor) -> Tensor:
    """The head's weight in the dtype in which it is multiplied."""
    dtype = autocast_dtype(weight.device) or weight.dtype
    return weight.detach().to(head_dtype(weight.device, dtype))


def head_dtype(device: torch.device, dtype: torch.dtype) -> torch.dtype:
    """`dtype` where the device can multiply in it and give a float32 result, and float32 elsewhere.

    Only CUDA has such products, and in bfloat16 only from Ampere on.
    """
    if not torch.empty(0, device=device).is_cuda:
        return torch.float32
    if dtype == torch.bfloat16 and not has_native_bfloat16(device):
        return torch.float32
    return dtype


def logits_in_a_chunk(device: torch.device) -> int:
    return _LOGITS_IN_A_CHUNK["cpu" if device.type == "cpu" else "other"]


def _product(left: Tensor, right: Tensor) -> Tensor:
    # GPT-2's logits lie near -100, where bfloat16 has steps of 0.5: rounding them would swamp PPO's ratio.
    return left @ right if right.dtype == torch.float32 else torch.mm(left, right, out_dtype=torch.float32)


def _add_product(into: Tensor, left: Tensor, right: Tensor) -> None:
    if right.dtype == torch.float32:
        add_product(into, left, right)
    else:
        into += _product(left, right)


def _logit_blocks(
    hidden: Tensor, head: Head, temperature: float, cap_slopes: list[Tensor] | None = None
) -> Iterator[tuple[slice, Tensor]]:
    """Slices of the vocabulary, each with its logits (tokens, slice). `cap_slopes` gains the cap's derivative."""
    weight, bias = head.weight, head.bias
    cap, temperature = head.cap and head.cap / temperature, temperature / head.scale
    # On a CPU, dividing the small matrix is exact enough, and a product is faster with the weight on the left.
    columns = (hidden.float() / temperature).T if hidden.is_cpu else None
    size = _CPU_BLOCK if hidden.is_cpu else len(weight)
    for start in range(0, len(weight), size):
        vocab_slice = slice(start, min(start + size, len(weight)))
        with torch.autocast(hidden.device.type, enabled=False):
            if columns is None:
                logits = _product(hidden.to(weight.dtype), weight.T).div_(temperature)
            else:
                logits = product(weight[vocab_slice], columns).T
        if bias is not None:
            logits.add_(bias.detach()[vocab_slice], alpha=1 / temperature)
        if cap:
            logits.div_(cap).tanh_()
            if cap_slopes is not None:
                cap_slopes.append(1 - logits.square())
            logits.mul_(cap)
        yield vocab_slice, logits


def _softmax(
    blocks: Iterator[tuple[slice, Tensor]], targets: Tensor, kept: list[tuple[slice, Tensor]] | None = None
) -> tuple[Tensor, Tensor]:
    """The targets' log-probs, and scales (blocks, tokens, 1) that turn the blocks put in `kept` into probabilities."""
    peaks, masses, chosen = [], [], torch.zeros_like(targets[:, None], dtype=torch.float32)
    for vocab_slice, logits in blocks:
        column, is_here = _find(targets, vocab_slice)
        chosen = logits.gather(1, column).where(is_here, chosen)
        peaks.append(logits.amax(1, keepdim=True))
        masses.append(_exp_(logits.sub_(peaks[-1])).sum(1, keepdim=True))
        if kept is not None:
            kept.append((vocab_slice, logits))
    peak = torch.stack(peaks).amax(0)
    scales = _exp_(torch.stack(peaks) - peak)
    mass = (scales * torch.stack(masses)).sum(0)
    return (chosen - peak - mass.log())[:, 0], scales / mass


def _exp_(exponents: Tensor) -> Tensor:
    # Below e^-30 nothing changes in float32, and subnormal numbers would slow a CPU's products severalfold.
    return exponents.clamp_(min=-30).exp_()


def _find(targets: Tensor, vocab_slice: slice) -> tuple[Tensor, Tensor]:
    """Each target's column (tokens, 1) in a block of the vocabulary, and whether it is in that block at all."""
    column = targets[:, None] - vocab_slice.start
    inside = column.clamp(0, vocab_slice.stop - vocab_slice.start - 1)
    return inside, inside == column


def _chunks(hidden: Tensor, weight: Tensor) -> Iterator[slice]:
    """Equal slices of the tokens: a small last one would still pay for reading the whole weight."""
    most = max(logits_in_a_chunk(hidden.device) // len(weight), 1)
    count = -(-len(hidden) // most)
    return (slice(i * len(hidden) // count, (i + 1) * len(hidden) // count) for i in range(count))
