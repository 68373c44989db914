"""The subclasses that docs/algorithm.md shows, and the second one's loss as a plain loop."""

import re
from pathlib import Path

import torch


def subclass_examples():
    page = (Path(__file__).parents[2] / "docs/algorithm.md").read_text()
    return [code for code in re.findall(r"^```python\n(.*?)^```", page, re.DOTALL | re.MULTILINE) if "class " in code]


exec("\n".join(subclass_examples()), _shown := {})
RankTrainer, GSPOTrainer = _shown["RankTrainer"], _shown["GSPOTrainer"]


def plain_gspo_loss(model, rollout, limit, entropy_coef=0.0):
    """Summed over the tokens, a row at a time."""
    loss = 0
    for row, length in enumerate(rollout.loss_mask.sum(1).tolist()):
        ids = rollout.input_ids[row][rollout.attention_mask[row].bool()]
        distribution = torch.distributions.Categorical(logits=model(ids[None]).logits[0, -length - 1 : -1])
        ratio = (distribution.log_prob(ids[-length:]) - rollout.logprobs[row, :length]).mean().exp()
        for advantage in rollout.advantages[row, :length]:
            loss -= min(ratio * advantage, ratio.clamp(1 - limit, 1 + limit) * advantage)
        loss -= entropy_coef * distribution.entropy().sum()
    return loss
