"""A recipe in a process of its own, stopped from outside."""

import os
import random
import shlex
import signal
import subprocess
import sys
import time

import pytest
from safetensors.torch import load_file
from transformers import AutoModelForSequenceClassification

from hf_rlhf_ext.runtime.checkpoints import checkpoints_in, is_complete, step_of
from tests.support.launching import ROOT, environment
from tests.support.tiny import byte_tokenizer, tiny_model
from tests.support.tiny_ppo import assert_same_weights

pytestmark = pytest.mark.slow


KINDS = {
    "head": "--advantage_estimator gae --num_generations 1",
    "groups": "--advantage_estimator grpo --num_generations 4",
    "value_model": "--advantage_estimator gae --num_generations 2 --value_model_name_or_path {}/judge",
}


@pytest.fixture(scope="module", params=KINDS)
def start(tmp_path_factory, request):
    folder, tokenizer = tmp_path_factory.mktemp("models"), byte_tokenizer()
    judge = tiny_model("gpt2", tokenizer, auto=AutoModelForSequenceClassification, num_labels=1)
    for name, model in [("policy", tiny_model("gpt2", tokenizer)), ("judge", judge)]:
        model.save_pretrained(folder / name)
        tokenizer.save_pretrained(folder / name)
    flags = f"""--model_name_or_path {folder}/policy --reward_model_name_or_path {folder}/judge --max_steps 120
        --save_steps 3 --save_total_limit 1 --num_rollouts 8 --per_device_train_batch_size 4 --num_ppo_epochs 2
        --num_layers_unfrozen 2 --kl_target 0.1 --max_completion_length 8 --eval_size 4 --disable_tqdm true
        {KINDS[request.param].format(folder)}"""
    command = [sys.executable, str(ROOT / "recipes/ppo.py"), *flags.split()]
    pipes = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE, "text": True}
    return lambda *more, words=command, cwd=None: subprocess.Popen(
        [*words, *map(str, more)], env=environment(), cwd=cwd, **pipes
    )


def finish(process, folder):
    errors = process.communicate()[1]
    assert process.returncode == 0, errors
    saved = [path for path in folder.rglob("*.safetensors") if not path.parent.name.startswith(("checkpoint", "set-"))]
    assert folder / "model.safetensors" in saved
    return {str(path.relative_to(folder)): load_file(path) for path in saved}


@pytest.fixture(scope="module")
def unbroken(start, tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    return finish(start("--output_dir", folder), folder)


def wait_for_a_new_save(process, folder):
    newest = max(map(step_of, checkpoints_in(folder)), default=0)
    while max(map(step_of, checkpoints_in(folder)), default=0) <= newest:
        assert process.poll() is None, process.communicate()[1]
        time.sleep(0.001)


def test_ten_kills_each_followed_by_a_resume_end_on_the_unbroken_runs_weights(start, unbroken, tmp_path):
    rng, during_a_save = random.Random(0), 0
    for kill in range(10):
        process = start("--output_dir", tmp_path, "--resume_from_checkpoint", "true")
        wait_for_a_new_save(process, tmp_path)
        time.sleep(rng.uniform(0, 0.3 if kill % 2 else 0.01))
        process.kill()
        process.communicate()
        during_a_save += not is_complete(checkpoints_in(tmp_path)[-1])
    assert 0 < during_a_save < 10
    assert_same_weights(finish(start("--output_dir", tmp_path, "--resume_from_checkpoint", "true"), tmp_path), unbroken)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_the_command_that_a_stopped_run_prints_resumes_it(start, unbroken, tmp_path, number):
    process, folder = start(cwd=tmp_path), tmp_path / "runs/ppo"
    wait_for_a_new_save(process, folder)
    os.kill(process.pid, number)
    errors = process.communicate()[1]
    assert process.returncode == 128 + number and "Traceback" not in errors
    command = shlex.split(errors.split("To resume: ")[1].splitlines()[0])
    assert_same_weights(finish(start(words=command, cwd=tmp_path), folder), unbroken)
