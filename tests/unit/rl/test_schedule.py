import pytest

from hf_rlhf_ext.rl.prompts import Schedule


def test_every_prompt_is_used_once_before_any_is_used_again():
    schedule = Schedule(0, 0, num_rollouts=4, minibatch_size=4, num_ppo_epochs=1)
    rows = [row for rollout in range(5) for row in schedule.prompt_rows(rollout, 10)]
    assert sorted(rows[:10]) == sorted(rows[10:]) == list(range(10))
    assert rows[:10] != rows[10:]


@pytest.mark.parametrize("num_rollouts, size", [(24, 8), (20, 8), (4, 8)])
def test_each_epoch_covers_the_rollout_once_with_the_same_minibatches_on_any_number_of_processes(num_rollouts, size):
    def minibatch(step, processes):
        ranks = [Schedule(3, 3, num_rollouts, size, 2, rank, processes) for rank in range(processes)]
        return sorted(row * processes + own.rank for own in ranks for row in own.minibatch_rows(step).tolist())

    steps = -(-num_rollouts // size)
    for epoch in range(3):
        batches = [minibatch(epoch * steps + step, 1) for step in range(steps)]
        assert sorted(sum(batches, [])) == list(range(num_rollouts))
        for processes in (2, 4):
            assert [minibatch(epoch * steps + step, processes) for step in range(steps)] == batches
    assert steps == 1 or minibatch(0, 1) != minibatch(steps, 1)
