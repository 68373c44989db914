"""The subclasses in docs/algorithm.md against plain Python, and the other parts that a user may override."""

import copy
import functools

import pytest
import torch

from hf_rlhf_ext import PPOTrainer
from hf_rlhf_ext.models import lm_head
from hf_rlhf_ext.rewards import Router, from_trlx, from_verl
from tests.support.manual import GSPOTrainer, RankTrainer, plain_gspo_loss, subclass_examples
from tests.support.tiny_ppo import assert_same_weights, letters, logged, make_trainer, weights, with_early_ends

GROUPS = {"advantage_estimator": "grpo", "num_generations": 4}
SGD = {"optim": "sgd", "learning_rate": 0.3, "max_grad_norm": 0, "lr_scheduler_type": "constant"}


def test_each_subclass_in_the_manual_has_under_20_lines():
    assert [len(example.splitlines()) < 20 for example in subclass_examples()] == [True, True]


def test_own_advantages_are_the_ones_that_are_trained_on_and_shown(tmp_path):
    scores = [3.0, 1.0, 2.0, None, 5.0, 5.0, 0.0, 9.0]
    trainer = make_trainer(tmp_path, reward=lambda **_: scores, kind=RankTrainer, kl_coef=0, max_steps=1, **GROUPS)
    trainer.train()
    expected = pytest.approx([1, -1, 0, 0, 0, 0, -1, 1])
    assert trainer.rollout.advantages[:, 0].tolist() == expected
    assert [one.advantages[-1] for one in trainer.sample([{"prompt": "a"}, {"prompt": "b"}]).episodes] == expected


@pytest.mark.parametrize("chunked, entropy_coef", [(True, 0.0), (True, 0.1), (False, 0.0)])
def test_a_loss_over_sequences_makes_a_plain_loops_updates_on_ragged_rows_off_policy(
    tmp_path, monkeypatch, chunked, entropy_coef
):
    monkeypatch.setitem(lm_head._LOGITS_IN_A_CHUNK, "cpu", 5 * 257)  # so that chunks cut through rows
    settings = {"num_ppo_epochs": 4, "max_steps": 4, "gradient_accumulation_steps": 2, "max_completion_length": 12}
    settings |= {"cliprange": 0.1, "entropy_coef": entropy_coef}
    trainer = make_trainer(tmp_path, with_early_ends("llama"), kind=GSPOTrainer, **settings | GROUPS | SGD)
    model, trainer.policy.fast_paths.chunked_head = copy.deepcopy(trainer.model), chunked
    trainer.train()
    assert len(set(trainer.rollout.loss_mask.sum(1).tolist())) > 3 and logged(trainer, "approx_kl")[-1] > 1e-3

    optimizer = torch.optim.SGD(model.parameters(), lr=0.3)
    for logged_loss in logged(trainer, "loss"):
        loss = plain_gspo_loss(model, trainer.rollout, 0.1, entropy_coef) / trainer.rollout.loss_mask.sum()
        assert logged_loss == pytest.approx(loss.item(), abs=1e-5)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    assert trainer.policy.fast_paths.chunked_head == chunked
    assert_same_weights(weights(trainer), model.state_dict(), atol=2e-6)


def test_changed_rewards_reach_the_logs_and_the_returns(tmp_path):
    class Doubled(PPOTrainer):
        def compute_rewards(self, prompts, episodes):
            rewards = super().compute_rewards(prompts, episodes)
            rewards.scores *= 2
            return rewards

    doubled, weighted = make_trainer(tmp_path, kind=Doubled), make_trainer(tmp_path, reward_weights=[2.0])
    doubled.train()
    weighted.train()
    assert logged(doubled, "reward") == logged(weighted, "reward")
    assert_same_weights(weights(doubled), weights(weighted))


def test_own_advantages_get_the_kl_of_every_rollout_even_with_no_penalty(tmp_path):
    seen = []

    class Watching(PPOTrainer):
        def compute_advantages(self, episodes, rewards, kl):
            seen.append(bool(kl.any()))
            return super().compute_advantages(episodes, rewards, kl)

    make_trainer(tmp_path, kind=Watching, kl_coef=0, max_steps=12).train()
    assert seen[1:] == [True, True]


def test_evaluation_changes_no_later_update(tmp_path):
    settings = {"scale_rewards": "running", "kl_target": 0.01, "kl_horizon": 16}
    plain = make_trainer(tmp_path, **settings)
    evaluation = {"trainer": {"eval_dataset": [{"prompt": "x"}, {"prompt": "yz"}]}, "eval_strategy": "steps"}
    evaluated = make_trainer(tmp_path, **settings | evaluation)
    plain.train()
    evaluated.train()
    assert len(logged(evaluated, "eval_reward")) == 8
    assert_same_weights(weights(evaluated), weights(plain))


@pytest.mark.parametrize(
    "method, override",
    [
        ("policy_loss", lambda self, logprobs, batch: logprobs.sum(1)),
        ("compute_advantages", lambda self, episodes, rewards, kl: (rewards.totals, kl)),
    ],
)
def test_a_result_of_another_shape_is_refused_even_where_it_would_broadcast(tmp_path, method, override):
    kind, square = (
        type("Wrong", (PPOTrainer,), {method: override}),
        {"num_rollouts": 6, "per_device_train_batch_size": 6},
    )
    with pytest.raises(ValueError, match=rf"{method} gave the shape \(6,\); expected a number for each token"):
        make_trainer(tmp_path, kind=kind, **square).train()


class Bound:
    def __init__(self):
        self.seen = []

    def bind(self, run):
        self.seen.append((len(run.tokenizer), run.temperature))

    def check_dataset(self, dataset):
        self.seen.append(len(dataset))

    def __call__(self, solution_str=None, samples=None, completion_texts=None, **_):
        return 1.0 if solution_str is not None else letters(samples or completion_texts)


def decorated(function):
    return functools.wraps(function)(lambda **arguments: function(**arguments))


WRAPPERS = [lambda x: x, functools.partial, decorated, from_trlx, from_verl, lambda x: Router({}, default=x)]


@pytest.mark.parametrize("wrap", [*WRAPPERS, lambda x: Router({}, default=functools.partial(x)).scalar()])
def test_bind_and_check_dataset_reach_a_reward_through_any_wrapper(tmp_path, wrap):
    make_trainer(tmp_path, reward=wrap(reward := Bound()), temperature=0.7, max_steps=1).train()
    assert set(reward.seen) == {5, (257, 0.7)}
