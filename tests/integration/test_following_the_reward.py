"""Whatever reads an evaluation's metric takes the reward, and more of it as better."""

import pytest
from transformers import EarlyStoppingCallback

from hf_rlhf_ext import GRPOConfig, GRPOTrainer, PPOConfig, PPOTrainer
from tests.support.tiny import byte_tokenizer, tiny_model
from tests.support.tiny_ppo import PROMPTS

HELD_OUT = [{"prompt": "held out"}]


def trained(folder, kind, direction, eval_dataset=HELD_OUT, callbacks=(), **settings):
    """The held-out reward after step n is `direction` × n."""

    def reward(prompts, trainer_state, **_):
        if prompts[0] == "held out":
            return [float(direction * trainer_state.global_step)] * len(prompts)
        return list(range(len(prompts)))

    settings |= {"max_steps": 4, "eval_strategy": "steps", "eval_steps": 1, "max_completion_length": 2}
    settings |= {"save_strategy": "no", "disable_tqdm": True, "learning_rate": 1e-3, "num_generations": 2}
    trainer_class, config_class = {"ppo": (PPOTrainer, PPOConfig), "grpo": (GRPOTrainer, GRPOConfig)}[kind]
    args = config_class(str(folder), per_device_eval_batch_size=8, **settings)
    model = tiny_model("gpt2", byte_tokenizer())
    trainer = trainer_class(model, reward, args, PROMPTS, eval_dataset, byte_tokenizer(), callbacks=list(callbacks))
    trainer.train()
    return trainer


@pytest.mark.parametrize("eval_dataset", [HELD_OUT, {"one": HELD_OUT, "other": HELD_OUT}], ids=["one set", "two sets"])
@pytest.mark.parametrize("kind", ["ppo", "grpo"])
def test_a_plateau_scheduler_lowers_the_rate_only_when_the_reward_stops_rising(tmp_path, kind, eval_dataset):
    def last_rate(direction):
        plateau = {"lr_scheduler_type": "reduce_lr_on_plateau", "lr_scheduler_kwargs": {"patience": 0}}
        return trained(tmp_path, kind, direction, eval_dataset, **plateau).optimizer.param_groups[0]["lr"]

    assert last_rate(+1) == 1e-3 and last_rate(-1) == pytest.approx(1e-6)


@pytest.mark.parametrize("kind", ["ppo", "grpo"])
def test_early_stopping_ends_a_run_whose_reward_falls(tmp_path, kind):
    steps = [trained(tmp_path, kind, sign, callbacks=[EarlyStoppingCallback()]).state.global_step for sign in (1, -1)]
    assert steps == [4, 2]
