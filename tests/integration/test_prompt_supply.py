"""Streams, and groups that teach nothing: which prompts a run trains on, and that it resumes to the same."""

import itertools

import pytest
import torch
from datasets import Dataset, IterableDataset

from hf_rlhf_ext import PPOTrainer
from hf_rlhf_ext.rl import streams
from tests.support.plain import plain_logprobs
from tests.support.tiny_ppo import (
    AtStep,
    assert_same_weights,
    letters,
    logged,
    make_trainer,
    numbered,
    one_in_three,
    weights,
)

GROUPS = {"advantage_estimator": "grpo", "num_generations": 2, "kl_coef": 0}
ROWS = list(itertools.islice(numbered(), 10))
STREAMS = {
    "endless": lambda: IterableDataset.from_generator(numbered),
    "short": lambda: Dataset.from_list(ROWS).to_iterable_dataset(2).map(lambda batch: batch, batched=True),
    "shuffled by its owner": lambda: IterableDataset.from_generator(numbered).shuffle(seed=0, buffer_size=7),
}


@pytest.fixture(autouse=True)
def short_blocks(monkeypatch):
    monkeypatch.setattr(streams, "_SHUFFLED_TOGETHER", 6)


def recording(seen):
    def reward(number, completion_ids):
        seen.append((number, scores := one_in_three(number, completion_ids)))
        return scores

    return reward


@pytest.mark.parametrize("refill_groups", [0, 2])
@pytest.mark.parametrize("shuffle_dataset", [True, False])
@pytest.mark.parametrize("stream", STREAMS)
def test_a_streamed_run_resumes_bit_for_bit_from_any_step(tmp_path, stream, shuffle_dataset, refill_groups):
    settings = GROUPS | {"shuffle_dataset": shuffle_dataset, "refill_groups": refill_groups, "max_steps": 10}
    settings |= {"num_ppo_epochs": 1, "reward": one_in_three}
    whole = make_trainer(tmp_path / "whole", prompts=STREAMS[stream](), save_strategy="steps", save_steps=1, **settings)
    whole.train()
    for step in (3, 6):
        resumed = make_trainer(tmp_path / str(step), prompts=STREAMS[stream](), **settings)
        resumed.train(str(tmp_path / f"whole/checkpoint-{step}"))
        assert_same_weights(weights(resumed), weights(whole))
        assert logged(resumed, "episodes")[-1] == logged(whole, "episodes")[-1]


@pytest.mark.parametrize("shuffle_dataset", [True, False])
def test_a_stream_that_ends_gives_each_row_once_an_epoch(tmp_path, shuffle_dataset):
    settings = GROUPS | {"shuffle_dataset": shuffle_dataset, "max_steps": 20}
    make_trainer(tmp_path, reward=recording(seen := []), prompts=STREAMS["short"](), **settings).train()
    order = [number for numbers, _ in seen for number in numbers[::2]]
    assert sorted(order[:10]) == sorted(order[10:]) == list(range(10))
    assert (order[:10] != sorted(order[:10])) == shuffle_dataset


def test_resuming_does_not_read_a_stream_from_its_start(tmp_path):
    read, rows = [], Dataset.from_list(list(itertools.islice(numbered(), 99))).to_iterable_dataset(99)
    stream = rows.map(lambda row: read.append(row["number"]) or row)
    settings = GROUPS | {"shuffle_dataset": False, "max_steps": 24, "save_strategy": "steps", "save_steps": 20}
    make_trainer(tmp_path / "first", prompts=stream, **settings).train()
    read.clear()
    make_trainer(tmp_path / "second", prompts=stream, **settings).train(str(tmp_path / "first/checkpoint-20"))
    assert 23 in read and not set(read) & set(range(5, 15))


class Level:
    now = 0


def test_a_callback_can_steer_a_stream(tmp_path):
    def problems():
        while True:
            yield {"prompt": "a", "number": Level.now}

    Level.now, callbacks = 0, [AtStep(4, lambda _: setattr(Level, "now", 3))]
    stream, settings = IterableDataset.from_generator(problems), GROUPS | {"shuffle_dataset": False}
    make_trainer(
        tmp_path, reward=recording(seen := []), prompts=stream, trainer={"callbacks": callbacks}, **settings
    ).train()
    assert [set(numbers) for numbers, _ in seen] == [{0}, {3}]


def test_a_stream_needs_a_length_of_run_and_rows_with_prompts(tmp_path):
    with pytest.raises(ValueError, match="Set max_steps or total_episodes"):
        make_trainer(tmp_path, prompts=STREAMS["endless"](), max_steps=-1)
    with pytest.raises(ValueError, match="gives no rows"):
        make_trainer(tmp_path, prompts=STREAMS["short"]().filter(lambda row: False))
    late = STREAMS["endless"]().map(lambda row: row | {"prompt": None if row["number"] == 9 else "a"})
    with pytest.raises(ValueError, match='row 9: "prompt" is None'):
        make_trainer(tmp_path, prompts=late, shuffle_dataset=False).train()
    assert (tmp_path / "checkpoint-4").is_dir()
    assert len(make_trainer(tmp_path).sample(STREAMS["short"]()).episodes) == 10


@pytest.mark.parametrize("loss_type", ["dapo", "grpo", "dr_grpo", "cispo"])
@pytest.mark.parametrize("top", [None, 1])
def test_leaving_out_rows_that_teach_nothing_changes_no_update(tmp_path, loss_type, top):
    class TrainsEveryRow(PPOTrainer):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)
            self._minibatches.may_skip_rows = lambda: False

    settings = GROUPS | {"loss_type": loss_type, "per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
    settings |= {"reward": one_in_three, "prompts": ROWS, "max_steps": 12, "adam_epsilon": 1e-3}
    found, tokens = [], []
    for kind in (PPOTrainer, TrainsEveryRow):
        trainer, own = make_trainer(tmp_path, kind=kind, num_layers_unfrozen=top, **settings), []
        trainer.model.transformer.ln_f.register_forward_hook(
            lambda _, __, x, own=own: own.append(x.shape[:-1].numel() * torch.is_grad_enabled())
        )
        trainer.train()
        found.append(weights(trainer)), tokens.append(sum(own))
    assert_same_weights(*found, atol=1e-6)
    assert tokens[0] < 0.6 * tokens[1] and 0 in logged(trainer, "grad_norm")


@pytest.mark.parametrize("settings", [{}, {"kl_coef": 0.1, "num_layers_unfrozen": 1}, {"advantage_estimator": "rloo"}])
def test_refilling_trains_whole_groups_that_teach_and_logs_the_reward_of_all_that_was_sampled(tmp_path, settings):
    settings = GROUPS | {"refill_groups": 9, "max_steps": 2, "learning_rate": 0} | settings
    (trainer := make_trainer(tmp_path, reward=recording(seen := []), prompts=STREAMS["endless"](), **settings)).train()
    rollout, scores = trainer.rollout, [score for _, own in seen for score in own]
    assert logged(trainer, "refill/rounds")[0] == len(seen) - 1 > 0 == logged(trainer, "refill/idle_groups")[0]
    assert logged(trainer, "reward") == pytest.approx([sum(scores) / len(scores)] * 2)
    assert logged(trainer, "episodes")[0] == len(scores)
    totals = torch.tensor(one_in_three([0] * 8, rollout.ids())).view(4, 2)
    assert (
        torch.equal((totals - totals.flip(1)).sign().flatten(), rollout.advantages[:, 0].sign()) and totals.std(1).all()
    )
    for logprobs in (rollout.logprobs, trainer.policy.logprobs(rollout)):
        torch.testing.assert_close(logprobs[rollout.loss_mask], plain_logprobs(trainer.model.eval(), rollout))


def test_refilling_stops_at_its_limit_and_is_refused_with_a_critic(tmp_path):
    reward = lambda completion_texts: [1.0] * len(letters(completion_texts))  # noqa: E731
    (trainer := make_trainer(tmp_path, reward=reward, refill_groups=2, max_steps=1, **GROUPS)).train()
    assert [logged(trainer, name)[0] for name in ("refill/rounds", "refill/idle_groups", "episodes")] == [2, 4, 24]
    with pytest.raises(ValueError, match="refill_groups needs grpo or rloo"):
        make_trainer(tmp_path, refill_groups=1)
