"""Two processes with a part of one group each. This file is also the program that they run."""

import json
import os
import random
import sys
from pathlib import Path

import pytest
from datasets import Dataset, IterableDataset

from tests.support.launching import launch
from tests.support.tiny_ppo import make_trainer

ONE_GROUP = {"advantage_estimator": "grpo", "num_generations": 8, "per_device_train_batch_size": 4, "max_steps": 3}
ONE_GROUP |= {"num_ppo_epochs": 1, "max_completion_length": 2}


def from_the_global_generator():
    while True:
        yield {"prompt": str(random.random())}


def from_the_system():
    while True:
        yield {"prompt": os.urandom(4).hex()}


def numbers():
    return Dataset.from_dict({"prompt": list(map(str, range(50)))})


DATASETS = {
    "global generator": lambda: IterableDataset.from_generator(from_the_global_generator),
    "system": lambda: IterableDataset.from_generator(from_the_system),
    "unseeded shuffle": lambda: numbers().to_iterable_dataset().shuffle(),
    "transform": lambda: numbers().with_transform(
        lambda rows: {"prompt": [str(random.random()) for _ in rows["prompt"]]}
    ),
}


def main(folder):
    results = {}
    for name, make in DATASETS.items():
        seen = results[name] = []

        def reward(prompts, seen=seen):
            seen.append(sorted(set(prompts)))
            return [1.0] * len(prompts)

        trainer = make_trainer(folder / name, reward=reward, prompts=make(), **ONE_GROUP)
        trainer.train()
        trainer.sample(make().take(1))

    rank = trainer.args.process_index
    for name, score in (("scored on one process", [None, 1.0][rank]), ("scored on none", None)):
        try:
            make_trainer(folder / name, reward=lambda prompts, x=score: [x] * len(prompts), **ONE_GROUP).train()
            results[name] = "ended"
        except ValueError as error:
            results[name] = str(error)
    (folder / f"{rank}.json").write_text(json.dumps(results))


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shared_rows")
    launch("cpu", __file__, folder)
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(2)]


@pytest.mark.parametrize("name", DATASETS)
def test_a_group_across_two_processes_holds_one_prompt_in_training_and_evaluation(results, name):
    first, second = (each[name] for each in results)
    assert first == second and [len(prompts) for prompts in first] == [1] * 4
    assert len({prompt for (prompt,) in first[:3]}) == 3


def test_both_processes_stop_only_if_neither_scores_anything(results):
    assert all(each["scored on one process"] == "ended" for each in results)
    assert all("No completion was scored" in each["scored on none"] for each in results)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
