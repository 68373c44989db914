"""The LM head in chunks: the logits of a whole batch never exist at once, and are never computed twice."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

TokenLoss = Callable[[Tensor, slice], Tensor]
"""Takes the log-probs of a slice of the tokens, and that slice; returns a loss for each of them."""

_LOGITS_IN_A_CHUNK = {"cpu": 2**24, "other": 2**28}


def logits_of(hidden: Tensor, head: nn.Linear, temperature: float) -> Tensor:
    """Float32 logits (tokens, vocabulary) of `hidden` (tokens, hidden), after temperature."""
    return _logits(hidden, _working_weight(head), head.bias, temperature)


def token_logprobs(hidden: Tensor, head: nn.Linear, targets: Tensor, temperature: float = 1.0) -> Tensor:
    """Log-probs (tokens) of `targets` (tokens) given `hidden` (tokens, hidden), with no gradient."""
    with torch.no_grad():
        logprobs, weight = hidden.new_empty(len(targets), dtype=torch.float32), _working_weight(head)
        for rows in _chunks(hidden, weight):
            logprobs[rows] = _exponentiate(_logits(hidden[rows], weight, head.bias, temperature), targets[rows])[0]
        return logprobs


def summed_token_loss(
    hidden: Tensor, head: nn.Linear, targets: Tensor, temperature: float, loss: TokenLoss
) -> tuple[Tensor, Tensor]:
    """The sum of `loss` over the tokens, with a gradient, and the tokens' log-probs, without.

    A token's loss must depend on no other token's log-prob. Its gradient is then known while the chunk's logits are
    at hand, so nothing of the vocabulary's size is kept for the backward pass.
    """
    return _SummedTokenLoss.apply(hidden, head.weight, head.bias, _working_weight(head), targets, temperature, loss)


class _SummedTokenLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        parameter: Tensor,
        bias: Tensor | None,
        weight: Tensor,
        targets: Tensor,
        temperature: float,
        loss: TokenLoss,
    ) -> tuple[Tensor, Tensor]:
        d_hidden, d_weight, d_bias = (
            torch.zeros_like(tensor, dtype=torch.float32) if needed and tensor is not None else None
            for tensor, needed in zip((hidden, parameter, bias), ctx.needs_input_grad, strict=False)
        )
        logprobs = hidden.new_empty(len(targets), dtype=torch.float32)
        total = logprobs.new_zeros(())
        with torch.autocast(hidden.device.type, enabled=False):
            for rows in _chunks(hidden, weight):
                buffer = _logits(hidden[rows], weight, bias, temperature)
                logprobs[rows], mass = _exponentiate(buffer, targets[rows])
                with torch.enable_grad():
                    leaf = logprobs[rows].clone().requires_grad_()
                    chunk_loss = loss(leaf, rows).sum()
                    (slope,) = torch.autograd.grad(chunk_loss, leaf)
                total += chunk_loss.detach()

                # d logprob / d logits is (onehot - probs) / temperature. `buffer` becomes probs - onehot; the other
                # factors are applied to the small matrices, where they cost less and cannot underflow in 16 bits.
                buffer.div_(mass).scatter_add_(1, targets[rows, None], -torch.ones_like(mass))
                buffer, factor = buffer.to(weight.dtype), -slope[:, None] / temperature
                if d_hidden is not None:
                    d_hidden[rows] = factor * _product(buffer, weight)
                if d_weight is not None:
                    _add_product(d_weight, buffer.T, (factor * hidden[rows]).to(weight.dtype))
                if d_bias is not None:
                    _add_product(d_bias[:, None], buffer.T, factor.to(weight.dtype))
        ctx.gradients = d_hidden, d_weight, d_bias
        ctx.mark_non_differentiable(logprobs)
        return total, logprobs

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        gradients = ctx.gradients
        del ctx.gradients  # they are scaled in place, so a second backward pass must fail
        return *(None if g is None else g.mul_(upstream[0]) for g in gradients), None, None, None, None


def _working_weight(head: nn.Linear) -> Tensor:
    """The head's weight in the precision of its products: 16 bits only where they can still give float32."""
    weight = head.weight.detach()
    if not weight.is_cuda:
        return weight.float()
    return weight.to(torch.get_autocast_dtype("cuda")) if torch.is_autocast_enabled("cuda") else weight


def _product(left: Tensor, right: Tensor) -> Tensor:
    # GPT-2's logits lie near -100, where bfloat16 has steps of 0.5: rounding them would swamp PPO's ratio.
    return left @ right if right.dtype == torch.float32 else torch.mm(left, right, out_dtype=torch.float32)


def _add_product(into: Tensor, left: Tensor, right: Tensor) -> None:
    if right.dtype == torch.float32:
        into.addmm_(left, right)
    else:
        into += _product(left, right)


def _logits(hidden: Tensor, weight: Tensor, bias: Tensor | None, temperature: float) -> Tensor:
    with torch.autocast(hidden.device.type, enabled=False):
        logits = _product(hidden.to(weight.dtype), weight.T)
    if bias is not None:
        logits += bias.detach()
    return logits if temperature == 1 else logits.div_(temperature)


def _exponentiate(logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """The targets' log-probs. Overwrites `logits` with unnormalised probabilities, and also gives their row sums."""
    logits -= logits.amax(1, keepdim=True)
    chosen = logits.gather(1, targets[:, None])
    # Below e^-50 nothing changes in float32, and the subnormal numbers further down slow a CPU's products severalfold.
    mass = logits.clamp_(min=-50).exp_().sum(1, keepdim=True)
    return (chosen - mass.log())[:, 0], mass


def _chunks(hidden: Tensor, weight: Tensor) -> Iterator[slice]:
    """Equal slices of the tokens: a small last one would still pay for reading the whole weight."""
    most = max(_LOGITS_IN_A_CHUNK["cpu" if hidden.is_cpu else "other"] // len(weight), 1)
    count = -(-len(hidden) // most)
    return (slice(i * len(hidden) // count, (i + 1) * len(hidden) // count) for i in range(count))
