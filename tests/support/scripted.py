"""Trainers whose episodes are written out, so that their advantages can be worked out by hand."""

import re

from tests.support.tiny import byte_tokenizer
from tests.support.tiny_ppo import make_trainer

TOKENIZER = byte_tokenizer()


def scripted(folder, texts, rewards, **settings):
    """A character is a token. What stands in (brackets) is an environment's, and each turn ends with an EOS."""

    def rollout(prompts, trainer):
        ids, masks = [], []
        for text in (texts * len(prompts))[: len(prompts)]:
            parts = [TOKENIZER(part)["input_ids"] for part in re.split("[()]", text)]
            parts = [part if index % 2 else [*part, 0] for index, part in enumerate(parts)]
            ids.append([token for part in parts for token in part])
            masks.append([1 - index % 2 for index, part in enumerate(parts) for _ in part])
        return {"prompt_ids": [[1]] * len(ids), "completion_ids": ids, "logprobs": None, "env_mask": masks}

    defaults = {"num_rollouts": len(texts), "max_completion_length": 48, "max_steps": 1, "kl_coef": 0}
    defaults |= {"scale_rewards": "none", "whiten_advantages": False}
    trainer = {"rollout_func": rollout} | settings.pop("trainer", {})
    return make_trainer(folder, "gpt2", rewards, trainer=trainer, **defaults | settings)


def advantages_of(trainer):
    trainer.train()
    return trainer.rollout.lists(trainer.rollout.advantages)
