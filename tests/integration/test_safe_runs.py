"""No run loses its work: the same faults under every trainer, through its recipe."""

import errno
import json
import os
import random
import shutil
import signal
import subprocess
import sys
from importlib import import_module

import numpy as np
import pytest
import torch
from datasets import Dataset
from safetensors.torch import load_file
from transformers import Trainer, TrainerCallback, TrainingArguments

from hf_rlhf_ext.runtime.checkpoints import checkpoints_in, is_complete, locked
from hf_rlhf_ext.scripting import RecipeArguments, run, train_and_save
from tests.support.launching import ROOT, environment
from tests.support.tiny import byte_tokenizer, tiny_model
from tests.support.tiny_ppo import AtStep, assert_same_weights

RESUME = ("--resume_from_checkpoint", "true")


@pytest.fixture(params=["ppo", "sft", "dpo", "value_model"])
def recipe(request):
    return request.param


@pytest.fixture
def train(recipe, flags_of, tmp_path, monkeypatch):
    """Runs the recipe in this process, as its command does, into `tmp_path`/run."""

    def start(*flags, callback=None):
        plain = Trainer.train
        with monkeypatch.context() as patch:
            if callback is not None:
                patch.setattr(Trainer, "train", lambda self, *args: self.add_callback(callback) or plain(self, *args))
            words = [*flags_of(recipe, tmp_path / "run"), *map(str, flags)]
            run(lambda: import_module(f"recipes.{recipe}").main(words))

    return start


@pytest.fixture
def refused(train, capsys):
    def message(*flags, **options):
        with pytest.raises(SystemExit, match="2"):
            train(*flags, **options)
        errors = capsys.readouterr().err
        assert "Traceback" not in errors
        return errors.split("error: ")[1]

    return message


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def whole(folder):
    return [path.name for path in checkpoints_in(folder) if is_complete(path)]


def test_a_run_that_diverges_stops_and_keeps_its_good_checkpoint(refused, tmp_path):
    message = refused(
        *[
            "--learning_rate",
            "1e6",
            "--weight_decay",
            "0.1",
            "--max_steps",
            "60",
            "--save_steps",
            "1",
            "--save_total_limit",
            "1",
        ]
    )
    assert "diverged" in message and not (tmp_path / "run/model.safetensors").exists()
    (kept,) = whole(tmp_path / "run")
    assert all(x.isfinite().all() for x in load_file(tmp_path / "run" / kept / "model.safetensors").values())


@pytest.mark.parametrize("kind", ["loss", "gradient", "weight"])
def test_one_number_that_is_not_finite_is_enough(refused, tmp_path, monkeypatch, kind):
    plain = Trainer.training_step

    def step(trainer, *args):
        return plain(trainer, *args) * (torch.nan if trainer.state.global_step == 3 and kind == "loss" else 1)

    monkeypatch.setattr(Trainer, "training_step", step)

    class Spoil(TrainerCallback):
        def on_step_begin(self, args, state, control, model, optimizer, **_):
            weight = [weight for weight in model.parameters() if weight.requires_grad][-1]
            if state.global_step == 3 and kind == "gradient":
                weight.register_hook(lambda gradient: gradient * torch.nan)
            elif state.global_step == 3 and kind == "weight":
                optimizer.state[weight]["exp_avg"].view(-1)[0] = torch.inf

    assert f"step 4: a {kind} is NaN or infinite" in refused("--save_total_limit", 1, callback=Spoil())
    assert whole(tmp_path / "run") == ["checkpoint-2"]


def test_new_optimiser_settings_are_applied_on_resume(train, tmp_path):
    train("--max_steps", 2)
    new = {"learning_rate": 0.0123, "weight_decay": 0.25, "adam_beta1": 0.5, "adam_beta2": 0.75}
    flags = [word for name, value in new.items() for word in (f"--{name}", value)]
    train(*RESUME, *flags, "--lr_scheduler_type", "constant")
    group = torch.load(tmp_path / "run/checkpoint-4/optimizer.pt")["param_groups"][0]
    assert (group["lr"], group["weight_decay"], *group["betas"]) == tuple(new.values())
    assert json.loads((tmp_path / "run/summary.json").read_text())["settings"].items() >= new.items()


@pytest.mark.parametrize("change", ["model", "dataset", "seed", "lora_alpha"])
def test_a_resume_with_another_start_is_refused_by_name(recipe, train, refused, tmp_path, change):
    for saved in (tiny_model("llama", byte_tokenizer(), hidden_size=64, seed=1), byte_tokenizer()):
        saved.save_pretrained(tmp_path / "other")
    rows = {"ppo": ("--eval_size", 3), "sft": ("--train_size", 15)}.get(recipe, ("--eval_share", 0.2))
    flags = {"model": ("--model_name_or_path", tmp_path / "other"), "dataset": rows}.get(change, (f"--{change}", 7))
    train("--max_steps", 2, "--use_peft")
    files = files_in(tmp_path / "run")
    message = refused(*RESUME, "--use_peft", *flags)
    assert "Cannot resume" in message and change in message and files_in(tmp_path / "run") == files


def test_a_second_run_in_the_folder_is_refused_while_the_first_lasts(train, refused, tmp_path):
    def try_the_lock(_):
        with pytest.raises(FileExistsError) as error, locked(tmp_path / "run"):
            pass
        errors.append(error)

    errors = []
    train(callback=AtStep(3, try_the_lock))
    assert errors and whole(tmp_path / "run") == ["checkpoint-2", "checkpoint-4"]
    with locked(tmp_path / "run"):
        assert "Another run is using" in refused(*RESUME)


def test_a_killed_run_holds_no_lock(tmp_path):
    script = "import os, sys, pathlib\nfrom hf_rlhf_ext.runtime.checkpoints import locked\n"
    script += "with locked(pathlib.Path(sys.argv[1])): os.kill(os.getpid(), 9)"
    assert subprocess.run([sys.executable, "-c", script, tmp_path], cwd=ROOT).returncode == -9
    with locked(tmp_path):
        pass
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize("file", ["rng_state.pth", "trainer_state.json"])
def test_damage_to_the_only_checkpoint_is_named_and_nothing_is_deleted(train, refused, tmp_path, file):
    train("--max_steps", 2)
    path = tmp_path / "run/checkpoint-2" / file
    os.truncate(path, 40) if file.endswith(".json") else path.unlink()
    files = files_in(tmp_path / "run")
    assert str(path) in refused(*RESUME) and files_in(tmp_path / "run") == files


@pytest.mark.slow
def test_sigterm_to_the_process_group_is_saved_though_it_ends_the_loaders_workers(recipe, flags_of, tmp_path):
    flags = [*flags_of(recipe, tmp_path), "--dataloader_num_workers", "2", "--max_steps", "100000"]
    command = [sys.executable, "-u", ROOT / f"recipes/{recipe}.py", *flags, "--save_steps=100000", "--logging_steps=2"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=environment(), start_new_session=True, **pipes) as process:
        next(line for line in process.stdout if "'loss'" in line or line.startswith("step "))
        os.killpg(process.pid, signal.SIGTERM)
        errors = process.communicate()[1]
    assert process.returncode == 128 + signal.SIGTERM and len(whole(tmp_path)) == 1, errors


def test_a_full_disk_is_named_and_leaves_no_part_of_a_save(train, refused, tmp_path, monkeypatch):
    def full(*_args, **_kwargs):
        raise OSError(errno.ENOSPC, "No space left on device")

    message = refused(callback=AtStep(3, lambda _: monkeypatch.setattr(torch, "save", full)))
    assert f"{tmp_path}/run/checkpoint-4: the disk is full" in message
    assert [path.name for path in (tmp_path / "run").iterdir() if path.suffix not in (".md", ".html", ".json")] == [
        "checkpoint-2"
    ]


def test_a_token_is_in_no_message_and_no_file(recipe, train, tmp_path, capsys, caplog, monkeypatch):
    token = "hf_" + "s3cret" * 5
    monkeypatch.setattr("psutil.Process.cmdline", lambda _: [recipe, "--hub_token", token, f"--hub_token={token}"])
    with pytest.raises(SystemExit, match="130"):
        train("--hub_token", token, callback=AtStep(2, lambda _: os.kill(os.getpid(), signal.SIGINT)))
    train("--hub_token", token, *RESUME)
    shown = "".join(capsys.readouterr()) + caplog.text
    assert "To resume: " in shown and token not in shown
    assert not [path for path, content in files_in(tmp_path).items() if token.encode() in content]


def test_training_leaves_the_process_as_it_was(recipe, train, monkeypatch):
    def state():
        generators = random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()
        return *generators, signal.getsignal(signal.SIGTERM), signal.getsignal(signal.SIGINT)

    module, states = import_module(f"recipes.{recipe}"), []
    plain = module.train_and_save
    monkeypatch.setattr(module, "train_and_save", lambda *args: states.extend([state(), plain(*args), state()]))
    train(callback=AtStep(1, lambda _: (random.random(), np.random.rand(1000), torch.rand(1))))
    assert states[0] == states[2]


def test_a_stopped_run_resumes_to_the_unbroken_runs_weights(train, tmp_path):
    train()
    unbroken = {name: x.clone() for name, x in load_file(tmp_path / "run/model.safetensors").items()}
    shutil.rmtree(tmp_path / "run")
    with pytest.raises(SystemExit, match="143"):
        train(callback=AtStep(2, lambda _: os.kill(os.getpid(), signal.SIGTERM)))
    assert whole(tmp_path / "run") == ["checkpoint-2", "checkpoint-3"]
    train(*RESUME)
    assert_same_weights(load_file(tmp_path / "run/model.safetensors"), unbroken)


def test_no_epoch_trains_on_the_rows_that_a_shuffled_stream_holds_out(tmp_path):
    rows = Dataset.from_dict({"input_ids": [[n, n] for n in range(16)]})
    stream, seen = rows.to_iterable_dataset(num_shards=4).shuffle(seed=0), set()

    def collate(batch):
        seen.update(row["input_ids"][0] for row in batch)
        return dict.fromkeys(["input_ids", "labels"], torch.tensor([row["input_ids"] for row in batch]))

    held_out = {row["input_ids"][0] for row in stream.take(8)}
    args = TrainingArguments(str(tmp_path), max_steps=4, use_cpu=True, save_strategy="no", disable_tqdm=True)
    train_and_save(Trainer(tiny_model(), args, collate, stream.skip(8)), RecipeArguments())
    assert seen == set(range(16)) - held_out
