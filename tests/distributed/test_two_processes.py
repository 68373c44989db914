import functools
import importlib.util
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from hf_rlhf_ext import PPOConfig
from hf_rlhf_ext.rl.trainer import _StepCallback
from hf_rlhf_ext.runtime.checkpoints import is_complete
from tests.distributed import ppo_worker
from tests.support.launching import launch
from tests.support.tiny_ppo import assert_same_weights

PPO = ["whole", "top", "lora", "groups", "value_model", "own_advantages", "steered"]
PPO += ["reach_under_gae", "reach_under_grpo", "reach_under_rloo", "refilled_stream"]
needs_deepspeed = pytest.mark.skipif(not importlib.util.find_spec("deepspeed"), reason="DeepSpeed is not installed")


def results(folder, scenario):
    return [torch.load(folder / f"{scenario}-{rank}.pt") for rank in range(2)]


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    return functools.cache(lambda scenario: getattr(ppo_worker, scenario)(tmp_path_factory.mktemp(scenario)))


@pytest.fixture(scope="module")
def ddp(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ddp")
    launch(
        "cpu",
        ppo_worker.__file__,
        folder,
        *PPO,
        "in_bf16",
        "refilled_unevenly",
        "reward_raises_on_one",
        "signal_reaches_one",
        "sft",
        "fsdp2",
        "sequence_loss",
    )
    return folder


def assert_like_one_process(found, expected):
    assert_same_weights(found["weights"], expected["weights"], atol=2e-5)
    for name, values in expected["logs"].items():
        assert found["logs"][name] == pytest.approx(values, abs=1e-4), name
    for ours, theirs in zip(found["evaluations"], expected["evaluations"], strict=True):
        assert ours["samples"] == theirs["samples"]
        assert {**ours, "samples": 0} == pytest.approx({**theirs, "samples": 0}, abs=1e-3)


@pytest.mark.parametrize("scenario", PPO)
def test_two_processes_make_the_updates_logs_and_evaluations_of_one(ddp, alone, scenario):
    first, second = results(ddp, scenario)
    assert first["engine"] == "MULTI_CPU"
    assert_same_weights(first["weights"], second["weights"])
    for found in (first, second):
        assert_like_one_process(found, alone(scenario))


@pytest.mark.parametrize("scenario", [*PPO, "in_bf16", "refilled_unevenly"])
def test_two_processes_resume_bit_for_bit(ddp, scenario):
    assert_same_weights(*(found["weights"] for found in results(ddp, scenario)))
    for found in results(ddp, scenario):
        assert_same_weights(found["resumed"]["weights"], found["weights"])


def test_one_process_does_not_resume_a_checkpoint_of_two(ddp, tmp_path):
    with pytest.raises(ValueError, match="number of processes was 2 and is 1"):
        ppo_worker.trainer_for(tmp_path).train(str(ddp / "whole/first/checkpoint-5"))


def test_a_reward_that_raises_on_one_process_stops_both_after_a_save(ddp):
    assert all("brittle raised ZeroDivisionError" in message for message in results(ddp, "reward_raises_on_one"))
    assert is_complete(ddp / "reward_raises_on_one/checkpoint-4")


def test_a_signal_to_one_process_stops_both_and_nothing_is_lost(ddp):
    for found in results(ddp, "signal_reaches_one"):
        assert_same_weights(found, results(ddp, "whole")[0]["weights"])


def test_sft_on_two_processes_makes_the_update_of_one(ddp, alone):
    first, second = results(ddp, "sft")
    assert_same_weights(first, second)
    assert_same_weights(first, alone("sft"), atol=1e-6)


def test_a_loss_over_sequences_has_a_plain_loops_gradient_when_sharded_ragged_and_off_policy(ddp):
    for steps, lengths in results(ddp, "sequence_loss"):
        assert len(set(lengths)) > 2 and steps[-1][2] > 0.02
        for ours, plain, _ in steps:
            torch.testing.assert_close(ours, plain, atol=1e-4, rtol=1e-4)


def test_fsdp2_gathers_each_unit_once_a_rollout_and_makes_the_unsharded_update(ddp):
    for found in results(ddp, "fsdp2"):
        assert_same_weights(found[True], found[False], atol=1e-5)
        assert found["gathers"] == [6, 6]  # three blocks, the embeddings, the head and the root


@pytest.mark.parametrize(
    "variables, settings, named",
    [
        ({"WORLD_SIZE": "2"}, {"use_cpu": False}, "not connected"),
        ({"ACCELERATE_USE_FSDP": "true"}, {"use_cpu": True}, "FSDP needs GPUs"),
    ],
)
def test_a_launch_that_would_go_wrong_in_silence_is_refused(monkeypatch, variables, settings, named):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(ValueError, match=named):
        PPOConfig(**settings)


@pytest.mark.slow
@needs_deepspeed
@pytest.mark.parametrize("stage", [2, 3])
def test_deepspeed_trains_saves_and_resumes_like_one_process(tmp_path, monkeypatch, stage):
    # DeepSpeed has stepped before any callback is asked.
    monkeypatch.delattr(_StepCallback, "on_pre_optimizer_step")
    launch(f"deepspeed_zero{stage}", ppo_worker.__file__, tmp_path, *PPO, "tied", "reward_raises_on_one")
    for scenario in [*PPO, "tied"]:
        expected = getattr(ppo_worker, scenario)(tmp_path / "alone" / scenario)
        for found in results(tmp_path, scenario):
            assert found["engine"] == "DEEPSPEED"
            assert_like_one_process(found, expected)
            assert_same_weights(found["resumed"]["weights"], found["weights"])
    saved = AutoModelForCausalLM.from_pretrained(tmp_path / "whole/first").state_dict()
    assert_same_weights(saved, {name: results(tmp_path, "whole")[0]["weights"][name] for name in saved})
    assert is_complete(tmp_path / "reward_raises_on_one/checkpoint-4")


@pytest.mark.slow
@needs_deepspeed
@pytest.mark.parametrize("stage", [2, 3])
def test_a_deepspeed_checkpoint_of_format_2_goes_on_to_the_weights_of_its_release(tmp_path, stage):
    saved = Path(__file__).parents[1] / f"saved/format_2/zero{stage}"
    launch(f"deepspeed_zero{stage}", Path(__file__).with_name("format_2_worker.py"), tmp_path, saved / "checkpoint-5")
    for name in ("model.safetensors", "value_head.safetensors"):
        expected = load_file(saved / name)
        torch.testing.assert_close(load_file(tmp_path / name), expected, atol=2e-5, rtol=0)
        assert any(
            (x - expected[key]).abs().max() > 1e-3 for key, x in load_file(saved / "checkpoint-5" / name).items()
        )
    assert not list(tmp_path.glob("_migrated*"))


@pytest.mark.slow
def test_fsdp2_trains_saves_and_resumes_like_one_process(tmp_path, alone):
    launch("fsdp2", Path(__file__).with_name("fsdp_on_cpu.py"), tmp_path, *PPO, "tied", "large_logits_in_bf16")
    for scenario in [*PPO, "tied"]:
        for found in results(tmp_path, scenario):
            assert found["engine"] == "FSDP"
            assert_like_one_process(found, alone(scenario))
            assert_same_weights(found["resumed"]["weights"], found["weights"])
    saved = AutoModelForCausalLM.from_pretrained(tmp_path / "whole/first").state_dict()
    assert_same_weights(saved, {name: results(tmp_path, "whole")[0]["weights"][name] for name in saved})
    assert max(results(tmp_path, "large_logits_in_bf16")) < 0.01


@pytest.mark.slow
@needs_deepspeed
def test_zero3_keeps_logits_in_float32_and_lets_the_collator_check_its_model(tmp_path):
    launch("deepspeed_zero3", ppo_worker.__file__, tmp_path, "checked_collator", "large_logits_in_bf16")
    assert all(results(tmp_path, "checked_collator")) and max(results(tmp_path, "large_logits_in_bf16")) < 0.01
