"""TRL's `RLOOTrainer` on our loop (Ahmadian et al., 2024)."""

import torch
import trl
from torch import Tensor

from ..rollout import Episodes, Rewards
from ..runtime.processes import all_reduce_sum
from ..statistics import masked_sum
from .advantages import group_scale, total_rewards
from .baselines import total_advantages
from .rloo_config import RLOOConfig
from .trl_trainer import TRLTrainer


class RLOOTrainer(TRLTrainer):
    """Takes the arguments of `trl.RLOOTrainer`, in their order, and makes its updates. Rewards may also be dense.

    `TRLTrainer` and `PPOTrainer` describe the arguments, and docs/grpo.md the settings.

    Example:
        def brevity(completions, **columns):
            return [-len(completion) for completion in completions]

        RLOOTrainer("distilbert/distilgpt2", brevity, train_dataset=[{"prompt": "The film was"}]).train()
    """

    args: RLOOConfig
    _config_class = RLOOConfig
    _trl_class = trl.RLOOTrainer

    def compute_advantages(self, episodes: Episodes, rewards: Rewards, kl: Tensor) -> tuple[Tensor, Tensor]:
        """The loop's own "rloo" for the scores. As in TRL, the KL penalty and the clip act on whole completions."""
        advantages, returns = super().compute_advantages(episodes, rewards, torch.zeros_like(kl))
        mask = episodes.loss_mask & rewards.scored[:, None]

        # One more score for each completion: -beta × its summed KL, plus whatever brings its reward within the clip.
        score = -self.estimator.kl_coef * masked_sum(kl, self.estimator.loss_mask(episodes, rewards))
        if self.args.reward_clip_range:
            totals = total_rewards(rewards.scores, rewards, episodes.group)
            score = score + totals.clamp(*self.args.reward_clip_range) - totals
        advantages = advantages + total_advantages(score, mask, episodes.group, all_reduce_sum).to_others

        if self.args.normalize_advantages:
            # Each group's advantages already have mean 0, so only the division by their deviation is left to do.
            row_means = masked_sum(advantages, mask) / mask.sum(1).clamp(min=1)
            one_group = torch.zeros_like(episodes.group)
            advantages = advantages / group_scale(row_means, advantages, mask, one_group, all_reduce_sum)
        return advantages, returns
