"""The terms of DPO's loss that take a number for each pair. TRL computes all the others."""

from collections.abc import Collection

import trl
from torch import Tensor
from torch.nn.functional import logsigmoid


def dpo_loss(
    chosen: Tensor,
    rejected: Tensor,
    ref_chosen: Tensor,
    ref_rejected: Tensor,
    beta: float,
    weight: Tensor | float = 1.0,
    margin: Tensor | float = 0.0,
) -> Tensor:
    """The "sigmoid" loss of DPO (Rafailov et al., 2023), with a weight and a margin for each pair.

    Args:
        chosen, rejected: (pairs,) the policy's log-probability of each whole answer.
        ref_chosen, ref_rejected: (pairs,) the reference's.
        beta: The strength of the implicit KL penalty.
        weight, margin: (pairs,) or one number for all pairs.

    Returns:
        The mean over pairs of `weight * -log sigmoid(beta * delta - margin)`.
    """
    # delta = log(pi(chosen) / ref(chosen)) - log(pi(rejected) / ref(rejected))
    delta = (chosen - ref_chosen) - (rejected - ref_rejected)
    return (weight * -logsigmoid(beta * delta - margin)).mean()


def sft_loss(token_logps: Tensor, mask: Tensor, weight: Tensor) -> Tensor:
    """The "sft" loss: the mean negative log-probability of the chosen answers' tokens, scaled by each pair's weight.

    Args:
        token_logps: (pairs, tokens) the policy's log-probability of each token on the chosen side.
        mask: (pairs, tokens) True on the answer's tokens.
        weight: (pairs,)
    """
    answer_logps = token_logps.where(mask, 0).sum(1)
    # Divided by the count of tokens and not by their weights, or a weight would mean nothing in a batch of one.
    return -(weight * answer_logps).sum() / mask.sum().clamp(min=1)


def term_for_column(column: str) -> str:
    """The loss type on which one of the columns `weight`, `margin` and `sft_weight` acts."""
    return "sft" if column == "sft_weight" else "sigmoid"


def check_loss_takes(columns: Collection[str], args: trl.DPOConfig) -> None:
    """Raise if the loss that `args` describes has no place for one of `columns`."""
    for column in columns:
        term = term_for_column(column)
        if obstacle := _setting_in_the_way(term, args):
            raise ValueError(
                f'The column "{column}" belongs to the plain "{term}" loss, and cannot be used with {obstacle}. '
                f'Change that setting, or drop the column: rows.remove_columns("{column}").'
            )


def _setting_in_the_way(term: str, args: trl.DPOConfig) -> str | None:
    """A setting under which the loss has no plain `term`, as text."""
    if term not in args.loss_type:
        return f'loss_type={args.loss_type}, which lacks "{term}"'
    if args.use_weighting:
        return "use_weighting=True"
    if term == "sigmoid":
        if set(args.loss_type) - {"sigmoid", "sft"}:
            return f"loss_type={args.loss_type}"
        if args.f_divergence_type != "reverse_kl":
            return f"f_divergence_type={args.f_divergence_type!r}"
        if args.ld_alpha is not None:
            return f"ld_alpha={args.ld_alpha}"
    return None
