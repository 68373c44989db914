import errno
import json
import os
import random
import shutil
import signal

import pytest
import torch
from peft import LoraConfig

from hf_rlhf_ext.runtime.checkpoints import MARKER, checkpoints_in, is_complete
from tests.support.tiny import byte_tokenizer, tiny_model
from tests.support.tiny_ppo import PROMPTS, AtStep, assert_same_weights, letters, logged, make_trainer, weights

STATEFUL = {"max_steps": 12, "kl_target": 0.01, "kl_horizon": 16, "scale_rewards": "running", "save_strategy": "steps"}


def noisy(completion_texts, **_):
    return [score + random.random() for score in letters(completion_texts)]


def run(folder, resume=None, reward=noisy, **settings):
    trainer = make_trainer(folder, reward=reward, **STATEFUL | settings)
    trainer.train(resume_from_checkpoint=resume)
    return trainer


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return weights(run(tmp_path_factory.mktemp("unbroken")))


def whole(folder):
    return [path.name for path in checkpoints_in(folder) if is_complete(path)]


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"num_layers_unfrozen": 1},
        {"gradient_accumulation_steps": 2, "per_device_train_batch_size": 2},
        {"trainer": {"peft_config": LoraConfig(lora_dropout=0.1)}},
        {"model": "gpt_neox"},  # its head has another name in a saved model
        {"model": "mixtral", "num_layers_unfrozen": 1},  # and its experts another shape
        {"model": "bloom", "num_layers_unfrozen": 1},  # its blocks return tuples
    ],
    ids=["whole", "top", "accumulation", "lora", "gpt_neox", "mixtral", "bloom"],
)
def test_a_resumed_run_ends_on_the_same_weights_bit_for_bit(tmp_path, settings):
    first = run(tmp_path / "first", save_steps=1, **settings)
    for step in (4, 5, 7):  # between rollouts, within an epoch, and before the last minibatch
        resumed = run(tmp_path / str(step), str(tmp_path / "first" / f"checkpoint-{step}"), **settings)
        assert_same_weights(weights(resumed), weights(first))
        for name in ("reward", "kl_coef", "loss"):
            assert logged(resumed, name) == logged(first, name)


@pytest.mark.parametrize("number, raised", [(signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, SystemExit)])
@pytest.mark.parametrize("strategy", ["no", "epoch"])
def test_a_signal_finishes_the_step_and_saves(tmp_path, unbroken, number, raised, strategy):
    handler, stop = signal.getsignal(number), AtStep(3, lambda _: os.kill(os.getpid(), number))
    with pytest.raises(raised):
        run(tmp_path, save_strategy=strategy, trainer={"callbacks": [stop]})
    assert whole(tmp_path) == ["checkpoint-3"] and signal.getsignal(number) == handler
    assert_same_weights(weights(run(tmp_path, True)), unbroken)


def test_after_a_reward_fails_the_run_resumes_from_its_last_update(tmp_path, unbroken):
    def failing(completion_texts, trainer_state, **_):
        return noisy(completion_texts) if trainer_state.global_step < 8 else [float("nan")] * 8

    with pytest.raises(ValueError, match="failing, row"):
        run(tmp_path, reward=failing, save_strategy="no")
    assert whole(tmp_path) == ["checkpoint-8"]
    assert_same_weights(weights(run(tmp_path, True)), unbroken)


def test_a_full_disk_during_a_save_leaves_the_last_whole_checkpoint(tmp_path, unbroken, monkeypatch):
    def full(*_args, **_kwargs):
        raise OSError(errno.ENOSPC, "No space left on device")

    fill = AtStep(6, lambda _: monkeypatch.setattr(torch, "save", full))
    with pytest.raises(OSError, match="checkpoint-6: the disk is full"):
        run(tmp_path, save_steps=3, save_total_limit=1, trainer={"callbacks": [fill]})
    monkeypatch.undo()
    assert (
        whole(tmp_path)
        == sorted({path.name for path in tmp_path.iterdir()} - {"report.html", "report.json"})
        == ["checkpoint-3"]
    )
    with pytest.raises(ValueError, match="not a whole checkpoint"):
        run(tmp_path, str(tmp_path / "checkpoint-6"))

    assert_same_weights(weights(run(tmp_path, True, save_steps=3, save_total_limit=2)), unbroken)
    assert [path.name for path in checkpoints_in(tmp_path)] == whole(tmp_path) == ["checkpoint-9", "checkpoint-12"]


def test_a_checkpoint_with_a_cut_file_is_passed_over(tmp_path, unbroken):
    run(tmp_path, save_steps=5)
    shutil.rmtree(tmp_path / "checkpoint-12")
    os.truncate(tmp_path / "checkpoint-10" / "optimizer.pt", 100)
    (tmp_path / "checkpoint-5" / "training_args.bin").unlink()
    assert whole(tmp_path) == ["checkpoint-5"]
    assert_same_weights(weights(run(tmp_path, True)), unbroken)


@pytest.mark.parametrize(
    "change, named",
    [
        ({"prompts": PROMPTS[::-1]}, "train_dataset was 5 prompts"),
        ({"trainer": {"peft_config": LoraConfig()}}, "what is trained was 42 weights .* and is an adapter"),
        ({"num_rollouts": 16}, "num_rollouts was 8 and is 16"),
        ({"per_device_train_batch_size": 8}, "minibatch size was 4 and is 8"),
        ({"model": tiny_model("gpt2", byte_tokenizer(), seed=1)}, "not the one that this run started from"),
    ],
)
def test_resuming_with_a_change_that_would_spoil_the_run_is_refused_by_name(tmp_path, change, named):
    run(tmp_path, max_steps=2)
    with pytest.raises(ValueError, match=named):
        run(tmp_path, True, **change)


@pytest.mark.parametrize(
    "file, change, named",
    [
        (MARKER, {"processes": 2}, "number of processes was 2 and is 1"),
        (MARKER, {"only_model": True}, "save_only_model"),
        (MARKER, {"format_version": 99}, "upgrade"),
        ("ppo_state.json", {"format_version": 99}, "upgrade"),
    ],
)
def test_another_process_count_or_a_later_format_is_refused(tmp_path, file, change, named):
    run(tmp_path, max_steps=2)
    path = tmp_path / "checkpoint-2" / file
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(ValueError, match=named):
        run(tmp_path, True)


def test_a_folder_that_holds_a_run_is_left_alone(tmp_path):
    run(tmp_path / "checkpoints", max_steps=1)
    run(tmp_path / "model", max_steps=1, save_strategy="no").save_model()
    files = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    for folder, resume in [
        ("checkpoints", None),
        ("model", None),
        ("model", str(tmp_path / "checkpoints/checkpoint-1")),
    ]:
        with pytest.raises(FileExistsError, match="already holds a run"):
            run(tmp_path / folder, resume)
    with pytest.raises(ValueError, match="no whole checkpoint"):
        run(tmp_path / "model", True)
    assert {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()} == files


def test_going_back_to_an_early_checkpoint_sets_the_later_ones_aside(tmp_path):
    run(tmp_path, save_steps=4)
    run(tmp_path, str(tmp_path / "checkpoint-4"), max_steps=6)
    assert whole(tmp_path) == ["checkpoint-4", "checkpoint-6"]
    assert whole(next(tmp_path.glob("_set-aside-*"))) == ["checkpoint-8", "checkpoint-12"]


def test_resuming_before_the_first_save_starts_afresh_and_says_so(tmp_path, unbroken, caplog):
    (tmp_path / "checkpoint-12").mkdir()
    assert_same_weights(weights(run(tmp_path, True)), unbroken)
    assert "No checkpoint" in caplog.text


def test_resuming_a_finished_run_trains_no_further(tmp_path):
    finished = weights(run(tmp_path, max_steps=10))
    again = run(tmp_path, True, max_steps=10)
    assert again.state.global_step == 10
    assert_same_weights(weights(again), finished)
