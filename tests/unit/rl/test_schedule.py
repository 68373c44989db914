import numpy as np
import pytest

from hf_rlhf_ext.rl.schedule import Schedule


def test_every_prompt_is_used_once_before_any_is_used_again():
    schedule = Schedule(seed=0, data_seed=0, num_rollouts=4, minibatch_size=4, num_ppo_epochs=1)
    rows = [row for rollout in range(5) for row in schedule.prompt_rows(rollout, 10)]
    assert sorted(rows[:10]) == sorted(rows[10:]) == list(range(10))
    assert rows[:10] != rows[10:]


@pytest.mark.parametrize("group", [1, 2, 4])
@pytest.mark.parametrize("num_rollouts, size", [(24, 8), (20, 8), (4, 8), (24, 12), (48, 16)])
def test_each_epoch_covers_the_rollout_once_with_the_same_minibatches_on_any_number_of_processes(
    num_rollouts, size, group
):
    def minibatch(step, processes):
        sizes = {"num_rollouts": num_rollouts, "minibatch_size": size, "num_ppo_epochs": 2, "num_generations": group}
        ranks = [Schedule(seed=3, data_seed=3, rank=rank, processes=processes, **sizes) for rank in range(processes)]
        parts = [np.flatnonzero(own.owners() == own.rank)[own.minibatch_rows(step).tolist()].tolist() for own in ranks]
        assert len(set(map(len, parts))) == 1 or num_rollouts % size
        return sorted(sum(parts, []))

    steps = -(-num_rollouts // size)
    for epoch in range(3):
        batches = [minibatch(epoch * steps + step, 1) for step in range(steps)]
        assert sorted(sum(batches, [])) == list(range(num_rollouts))
        for processes in (2, 4):
            assert [minibatch(epoch * steps + step, processes) for step in range(steps)] == batches
    assert steps == 1 or any(minibatch(0, 1) != minibatch(epoch * steps, 1) for epoch in range(9))


@pytest.mark.parametrize("processes, per_process, together", [(8, 8, 8), (1, 8, 8), (2, 16, 8), (8, 4, 4), (2, 6, 2)])
def test_a_process_has_as_much_of_a_group_in_a_minibatch_as_the_counts_allow(processes, per_process, together):
    for rank in range(processes):
        sizes = {"num_rollouts": 384, "minibatch_size": processes * per_process, "num_ppo_epochs": 1}
        schedule = Schedule(seed=0, data_seed=0, rank=rank, processes=processes, num_generations=8, **sizes)
        for step in range(schedule.minibatches):
            counts = schedule.groups()[schedule.minibatch_rows(step)].unique(return_counts=True)[1]
            assert counts.sum() == per_process and not (counts % together).any()
