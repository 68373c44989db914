"""The points in which one trainer's update differs from another's. Each config returns its own `UpdateRules`."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class UpdateRules:
    """The defaults are `PPOTrainer`'s. `GRPOConfig` changes them to make TRL's update."""

    kl_loss_coef: float = 0.0
    """The weight of a KL term in the loss, which is TRL's `beta`. `kl_coef` is a penalty in the rewards instead."""
    corrects_kl_bias: bool = False
    """Whether that term is weighted by the probability ratio."""
    divides_by_rollout_mean: bool = False
    """Divide a step's loss by the mean number of tokens in the rollout's steps, and not by the step's own."""
    entropy_by_micro_batch: bool = False
    """Average the entropy bonus within each micro-batch first, and not over the step's tokens."""
    reshuffles: bool = True
    """Whether each pass over a rollout has other minibatches."""
    completes_last_rollout: bool = True
    """Whether an epoch ends with a rollout that the next epoch's prompts fill up. If not, leftovers begin the next."""
    trl_metrics: bool = False
    """Whether the logs have the names and meanings that TRL's have."""
