"""The bytes that a run holds, what it announces, and what it advises when they do not fit."""

import re
from dataclasses import replace

import pytest
import torch

from benchmarks import launches, memory, models
from tests.support.simulator import A100, meter, using
from tests.support.tiny_ppo import make_trainer

ON_THE_DEVICE = {"use_cpu": False, "max_steps": 1}


def bytes_for_each_added_weight(case):
    """The growth of the peak between two depths, which leaves out what is there for one block at a time."""
    small, large = (launches.count_step("ours", replace(case, layers=layers)) for layers in (1, 3))
    return (large["peak"] - small["peak"]) / (large["weights"] - small["weights"])


def test_a_frozen_weight_takes_little_over_two_bytes():
    assert 2 < bytes_for_each_added_weight(replace(launches.CASES["wide-lora"], lora="default")) < 2.6


def test_with_no_kl_penalty_a_trained_weight_takes_16_bytes():
    assert bytes_for_each_added_weight(launches.CASES["wide-full"]) < 16.05


def test_a_reference_that_waits_on_the_host_gives_the_same_kl(tmp_path):
    found = []
    for waits_on_the_host in (True, False):
        trainer = make_trainer(tmp_path, "llama", **ON_THE_DEVICE, kl_coef=0, learning_rate=1e-2)
        trainer.reference.stays_on_device = not waits_on_the_host
        trainer.train()
        found.append(trainer.sample([{"prompt": "so"}]).metrics["kl"])
        assert all(weight.is_cpu == waits_on_the_host for weight in trainer.reference.weights.values())
    assert found[0] == found[1] != 0


@pytest.mark.parametrize("name", ["0.5B-lora", "0.5B-full", "0.5B-lora-sft"])
def test_the_announced_peak_is_near_the_counted_one(monkeypatch, name):
    monkeypatch.setitem(models.SHAPES, "0.5B", models.SHAPES["0.5B"] | {"num_hidden_layers": 2})
    with using(replace(A100, computes=False)):
        expected, counted = memory.expected_and_counted(memory.CASES[name])
    assert counted > 1.5e9 and expected == pytest.approx(counted, rel=0.15)


def test_a_runs_first_lines_give_the_device_the_precision_and_the_peak(tmp_path, card, capsys, caplog):
    make_trainer(tmp_path, **ON_THE_DEVICE).train()
    line = r"float32 weights, b?float16 mixed precision: expected peak memory 0\.0 GB of (\d+)\.0 GB"
    assert int(re.search(line, capsys.readouterr().err)[1]) == card.memory / 1e9
    assert "may not fit" not in caplog.text


def test_a_run_that_cannot_fit_says_so_before_it_trains_and_again_when_it_fails(tmp_path, card, caplog):
    def reward(prompts):
        assert "may not fit" in caplog.text
        return list(range(len(prompts)))

    sizes = {"num_rollouts": 64, "per_device_train_batch_size": 64, "activation_checkpointing": False}
    prompts = [{"prompt": letter * 100} for letter in map(chr, range(33, 97))]
    trainer = make_trainer(tmp_path, reward=reward, prompts=prompts, **ON_THE_DEVICE, **sizes)
    with using(replace(card, memory=meter.in_use() + 2 * 10**7)), pytest.raises(torch.OutOfMemoryError) as error:
        trainer.train()
    assert trainer.rollout is not None
    for text in (caplog.text, str(error.value)):
        flags = ["--per_device_train_batch_size", "--activation_checkpointing", "--use_peft", "--max_completion_length"]
        assert all(flag in text for flag in flags)


def test_a_model_that_does_not_fit_at_all_names_the_flags(tmp_path, card):
    with using(replace(card, memory=meter.in_use() + 10**4)), pytest.raises(torch.OutOfMemoryError, match="use_peft"):
        make_trainer(tmp_path, **ON_THE_DEVICE)
