"""The LM head in chunks: the logits of a whole batch never exist at once, and are never computed twice.

The tokens are cut into *chunks*, and on a CPU the vocabulary is also cut into *blocks*. A chunk's gradient is worked
out by hand while its logits are at hand, so nothing of the vocabulary's size is kept for the backward pass.
"""

import math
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
EntropyCoef = float | Tensor
"""The weight of the entropy bonus: one for all tokens, or (tokens, 1)."""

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
    blocks = [block.values for block in _logit_blocks(hidden, head._replace(weight=weight), temperature)]
    return blocks[0] if len(blocks) == 1 else torch.cat(blocks, 1)


def token_logprobs(hidden: Tensor, head: Head, targets: Tensor, temperature: float = 1.0) -> Tensor:
    """Log-probs (tokens) of `targets` (tokens) given `hidden` (tokens, hidden), with no gradient."""
    with torch.no_grad():
        logprobs = hidden.new_empty(len(targets), dtype=torch.float32)
        head = head._replace(weight=working_weight(head.weight))
        for rows in _chunks(hidden, head.weight):
            logprobs[rows] = _softmax(_logit_blocks(hidden[rows], head, temperature), targets[rows]).logprobs
        return logprobs


def token_entropy(hidden: Tensor, head: Head, temperature: float) -> Tensor:
    """The entropy (tokens) of the distribution that each of `hidden` (tokens, hidden) gives, with no gradient."""
    with torch.no_grad():
        entropy = hidden.new_empty(len(hidden), dtype=torch.float32)
        weight = working_weight(head.weight)
        for rows in _chunks(hidden, weight):
            entropy[rows] = torch.special.entr(logits_of(hidden[rows], head, temperature, weight).softmax(1)).sum(1)
        return entropy


def has_bonus(entropy_coef: EntropyCoef) -> bool:
    return isinstance(entropy_coef, Tensor) or entropy_coef != 0


def summed_token_loss(
    hidden: Tensor, head: Head, targets: Tensor, temperature: float, loss: TokenLoss, entropy_coef: EntropyCoef = 0.0
) -> tuple[Tensor, Tensor]:
    """The sum over the tokens of `loss` less the entropy bonus, with a gradient, and their log-probs, without.

    A token's loss must depend on no other token's log-prob. Its gradient is then known while the chunk's logits are
    at hand, so nothing of the vocabulary's size is kept for the backward pass.
    """
    working = head._replace(weight=working_weight(head.weight))
    return _SummedTokenLoss.apply(hidden, head.weight, head.bias, working, targets, temperature, loss, entropy_coef)


def summed_sequence_loss(
    hidden: Tensor, head: Head, targets: Tensor, temperature: float, loss: TokenLoss, entropy_coef: EntropyCoef = 0.0
) -> tuple[Tensor, Tensor]:
    """The same for any `loss`, at the price of one more pass: a chunk cuts through rows, so `loss` cannot run on one.

    The log-probs come first, and autograd gives the loss's slope in each. A linear loss with those slopes has the
    same gradient, and can be taken token by token.
    """
    logprobs = token_logprobs(hidden, head, targets, temperature)
    with torch.enable_grad():
        leaf = logprobs.clone().requires_grad_()
        total = loss(leaf, slice(None)).sum()
        (slope,) = torch.autograd.grad(total, leaf, retain_graph=True)

    def linear_loss(new: Tensor, part: slice) -> Tensor:
        return slope[part] * (new - logprobs[part])  # its value is 0, so only its gradient is added

    linear, _ = summed_token_loss(hidden, head, targets, temperature, linear_loss, entropy_coef)
    return total + linear, logprobs


class _Block(NamedTuple):
    """A chunk's numbers for one slice of the vocabulary."""

    vocabulary: slice
    values: Tensor
    """(tokens, slice). They start as logits, and are changed in place from there."""
    cap_slope: Tensor | None = None
    """The derivative of the soft cap at each logit, if the head has a cap and a gradient is needed."""


class _Gradients(NamedTuple):
    """Float32 sums over the chunks. One that autograd does not need is None."""

    hidden: Tensor | None
    weight: Tensor | None
    bias: Tensor | None


class _SummedTokenLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        head: Head,
        targets: Tensor,
        temperature: float,
        loss: TokenLoss,
        entropy_coef: EntropyCoef,
    ) -> tuple[Tensor, Tensor]:
        """`weight` and `bias` are the parameters that get the gradients. `head` has the copies that are multiplied."""

        def zeros_if_needed(position: int, tensor: Tensor | None) -> Tensor | None:
            if tensor is None or not ctx.needs_input_grad[position]:
                return None
            return torch.zeros_like(tensor, dtype=torch.float32)

        gradients = _Gradients(zeros_if_needed(0, hidden), zeros_if_needed(1, weight), zeros_if_needed(2, bias))
        logprobs = hidden.new_empty(len(targets), dtype=torch.float32)
        total = logprobs.new_zeros(())
        with torch.autocast(hidden.device.type, enabled=False):
            for rows in _chunks(hidden, head.weight):
                blocks = _logit_blocks(hidden[rows], head, temperature, with_cap_slopes=True)
                softmax = _softmax(blocks, targets[rows], keep_blocks=True)
                logprobs[rows] = softmax.logprobs

                # slope = d loss / d logprob, for each token. Autograd finds it from the small loss function alone.
                with torch.enable_grad():
                    leaf = softmax.logprobs.clone().requires_grad_()
                    chunk_loss = loss(leaf, rows).sum()
                    (slope,) = torch.autograd.grad(chunk_loss, leaf)
                total += chunk_loss.detach()

                coef = entropy_coef[rows] if isinstance(entropy_coef, Tensor) else entropy_coef
                entropy = _add_chunk_gradients(
                    gradients, rows, hidden[rows], head, targets[rows], temperature, softmax, slope, coef
                )
                if entropy is not None:
                    total -= (coef * entropy).sum()
                del softmax  # frees this chunk's logits before the next chunk's are made
        ctx.gradients = gradients
        ctx.mark_non_differentiable(logprobs)
        return total, logprobs

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        gradients = ctx.gradients
        del ctx.gradients  # they are scaled in place, so a second backward pass must fail
        scaled = (None if gradient is None else gradient.mul_(upstream[0]) for gradient in gradients)
        return *scaled, None, None, None, None, None


def _add_chunk_gradients(
    gradients: _Gradients,
    rows: slice,
    hidden: Tensor,
    head: Head,
    targets: Tensor,
    temperature: float,
    softmax: "_Softmax",
    slope: Tensor,
    entropy_coef: EntropyCoef,
) -> Tensor | None:
    """Add one chunk's part to `gradients`. Uses up `softmax`. Returns the tokens' entropy if there is a bonus for it.

    With z the head's output, d logprob / d z = (onehot - probs) × scale / temperature. So

        d loss / d z = (probs - onehot) × factor,    where factor = -slope × scale / temperature.

    Each block becomes probs - onehot. The factor is applied to the small matrices instead, where it costs less and
    cannot underflow in 16 bits.
    """
    dtype = head.weight.dtype
    factor = -slope[:, None] / (temperature / head.scale)
    onehot = torch.ones_like(factor)
    scales = softmax.scales
    entropy = None
    if has_bonus(entropy_coef):
        # The bonus's gradient is no multiple of probs - onehot, so the slope must go into the blocks.
        entropy = _mix_in_entropy(softmax, -slope[:, None], entropy_coef)
        factor = onehot / (temperature / head.scale)
        onehot = -slope[:, None]
        scales = torch.ones_like(scales)

    scaled_hidden = (factor * hidden).to(dtype)
    for block, scale in zip(softmax.blocks, scales, strict=True):
        column, is_here = _find(targets, block.vocabulary)
        d_logits = block.values.mul_(scale).scatter_add_(1, column, -onehot * is_here)
        if block.cap_slope is not None:
            d_logits.mul_(block.cap_slope)
        d_logits = d_logits.to(dtype)
        # z = hidden @ Wᵀ + b, so d hidden = dz @ W, dW = dzᵀ @ hidden, and db is dz summed over the tokens.
        if gradients.hidden is not None:
            _add_product(gradients.hidden[rows], d_logits, head.weight[block.vocabulary])
        if gradients.weight is not None:
            _add_product(gradients.weight[block.vocabulary], d_logits.T, scaled_hidden)
        if gradients.bias is not None:
            _add_product(gradients.bias[block.vocabulary, None], d_logits.T, factor.to(dtype))
    if gradients.hidden is not None:
        gradients.hidden[rows] *= factor
    return entropy


def _mix_in_entropy(softmax: "_Softmax", factor: Tensor, entropy_coef: EntropyCoef) -> Tensor:
    """Turn each block into `factor` × probs - `entropy_coef` × d entropy / d logits. Returns the entropy."""
    probs = [block.values.mul_(scale) for block, scale in zip(softmax.blocks, softmax.scales, strict=True)]
    entropy = torch.stack([torch.special.entr(block).sum(1, keepdim=True) for block in probs]).sum(0)
    for block in probs:  # d entropy / d logits = -probs × (log probs + entropy)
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
    """`left @ right` with a float32 result."""
    # GPT-2's logits lie near -100, where bfloat16 has steps of 0.5: rounding them would swamp PPO's ratio.
    return left @ right if right.dtype == torch.float32 else torch.mm(left, right, out_dtype=torch.float32)


def _add_product(into: Tensor, left: Tensor, right: Tensor) -> None:
    if right.dtype == torch.float32:
        add_product(into, left, right)
    else:
        into += _product(left, right)


def _logit_blocks(hidden: Tensor, head: Head, temperature: float, *, with_cap_slopes: bool = False) -> Iterator[_Block]:
    """The float32 logits of `hidden`, after temperature, one slice of the vocabulary at a time."""
    # cap × tanh(scale × z / cap) / temperature = cap' × tanh((z / divisor) / cap'), with these two:
    cap = None if not head.cap else head.cap / temperature
    divisor = temperature / head.scale
    # On a CPU, dividing the small matrix is exact enough, and a product is faster with the weight on the left.
    columns = (hidden.float() / divisor).T if hidden.is_cpu else None
    size = _CPU_BLOCK if hidden.is_cpu else len(head.weight)
    for start in range(0, len(head.weight), size):
        vocabulary = slice(start, min(start + size, len(head.weight)))
        with torch.autocast(hidden.device.type, enabled=False):
            if columns is None:
                logits = _product(hidden.to(head.weight.dtype), head.weight.T).div_(divisor)
            else:
                logits = product(head.weight[vocabulary], columns).T
        if head.bias is not None:
            logits.add_(head.bias.detach()[vocabulary], alpha=1 / divisor)
        cap_slope = None
        if cap:
            logits.div_(cap).tanh_()
            if with_cap_slopes:
                cap_slope = 1 - logits.square()  # tanh' = 1 - tanh²
            logits.mul_(cap)
        yield _Block(vocabulary, logits, cap_slope)


class _Softmax(NamedTuple):
    logprobs: Tensor
    """(tokens): of the targets."""
    blocks: list[_Block]
    """Each holds exp(logits - the block's largest logit). Empty unless they were asked for."""
    scales: Tensor
    """(blocks, tokens, 1): a block's values times its scale are probabilities."""


def _softmax(blocks: Iterator[_Block], targets: Tensor, *, keep_blocks: bool = False) -> _Softmax:
    """A softmax over all blocks, which sees each block once (Milakov and Gimelshein, 2018)."""
    kept = []
    peaks = []
    masses = []
    target_logits = torch.zeros_like(targets[:, None], dtype=torch.float32)
    for block in blocks:
        column, is_here = _find(targets, block.vocabulary)
        target_logits = block.values.gather(1, column).where(is_here, target_logits)
        # Each block is exponentiated against its own largest logit, in place.
        peaks.append(block.values.amax(1, keepdim=True))
        masses.append(_exp_(block.values.sub_(peaks[-1])).sum(1, keepdim=True))
        if keep_blocks:
            kept.append(block)
    # Bring all blocks to the largest logit of all: sum of exp(z - peak) = sum of exp(block's peak - peak) × its mass.
    peak = torch.stack(peaks).amax(0)
    scales = _exp_(torch.stack(peaks) - peak)
    mass = (scales * torch.stack(masses)).sum(0)
    return _Softmax((target_logits - peak - mass.log())[:, 0], kept, scales / mass)


def _exp_(exponents: Tensor) -> Tensor:
    # Below e^-30 nothing changes in float32, and subnormal numbers would slow a CPU's products severalfold.
    return exponents.clamp_(min=-30).exp_()


def _find(targets: Tensor, vocabulary: slice) -> tuple[Tensor, Tensor]:
    """Each target's column (tokens, 1) in a block of the vocabulary, and whether it is in that block at all."""
    column = targets[:, None] - vocabulary.start
    inside = column.clamp(0, vocabulary.stop - vocabulary.start - 1)
    return inside, inside == column


def _chunks(hidden: Tensor, weight: Tensor) -> Iterator[slice]:
    """Equal slices of the tokens: a small last one would still pay for reading the whole weight."""
    most = max(logits_in_a_chunk(hidden.device) // len(weight), 1)
    count = math.ceil(len(hidden) / most)
    return (slice(i * len(hidden) // count, (i + 1) * len(hidden) // count) for i in range(count))
