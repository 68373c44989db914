"""An error in a user's code saves the last finished update, and the run resumes to the unbroken run's weights."""

import json
import random
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import numpy as np
import pytest
import torch
from transformers import Trainer, TrainerCallback, TrainingArguments
from trl.chat_template_utils import qwen2_5_chat_template

from hf_rlhf_ext import PPOTrainer, SFTCollator
from hf_rlhf_ext.generation.tools import Toolbox
from hf_rlhf_ext.rewards.vllm_client import Server
from hf_rlhf_ext.runtime.checkpoints import checkpoints_in, is_complete
from hf_rlhf_ext.scripting import RecipeArguments, train_and_save
from tests.support.tiny import byte_tokenizer, tiny_model
from tests.support.tiny_ppo import PROMPTS, assert_same_weights, letters, make_trainer, weights

EVENTS = ["on_step_begin", "on_substep_end", "on_pre_optimizer_step", "on_step_end", "on_log", "on_evaluate"]
OVERRIDES = ["compute_rewards", "compute_advantages", "policy_loss"]
NAMED = {"reward": "Reward function reward", "reset": "Game.reset", "get_turn_reward": "Game.get_turn_reward"}
NAMED |= {"get_reward": "function Game", "rollout_func": "rollout_func", "compute_metrics": "compute_metrics"}
PLACES = [*NAMED, *OVERRIDES, *EVENTS, "dataset", "collator", "sft on_substep_end"]


def trainer_for(folder, place, step):
    """Its user's code raises in `place`, from the time when `step` updates are finished."""
    made = []

    def trip(here):
        if here == place.split()[-1] and made and made[0].state.global_step >= step:
            raise ZeroDivisionError("oops")

    def tripping(name, function):
        return lambda *args, **kwargs: (function(*args, **kwargs), trip(name))[0]

    callback = type("Callback", (TrainerCallback,), {name: tripping(name, lambda *_, **__: None) for name in EVENTS})()
    if place == "collator" or place.startswith("sft"):
        collator, model = SFTCollator(byte_tokenizer()), tiny_model("gpt2", byte_tokenizer(), resid_pdrop=0.3)
        settings = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 2, "max_steps": 12}
        args = TrainingArguments(str(folder), use_cpu=True, disable_tqdm=True, save_strategy="no", **settings)
        rows = collator.prepare([{"text": f"row {number}"} for number in range(30)])
        made.append(Trainer(model, args, tripping("collator", collator), rows, callbacks=[callback]))
        return made[0]

    class Game:
        reset, get_turn_reward = tripping("reset", lambda _, **row: None), tripping("get_turn_reward", lambda _: 0.5)
        get_reward = tripping("get_reward", lambda _: 1.0)

    class Rows(list):
        __getitem__ = tripping("dataset", list.__getitem__)

    def reward(completion_texts):
        return trip("reward") or letters(completion_texts)

    def rollout(prompts, trainer):
        return trip("rollout_func") or {"prompt_ids": [[5]] * 8, "completion_ids": np.random.randint(1, 200, (8, 5))}

    own = {"callbacks": [callback], "eval_dataset": PROMPTS[:1]}
    own["compute_metrics"] = lambda prompts: trip("compute_metrics") or {}
    tokenizer, rows = byte_tokenizer(), Rows(PROMPTS)
    if place in ("reset", "get_turn_reward", "get_reward"):
        tokenizer.chat_template, rows = qwen2_5_chat_template, [{"prompt": [{"role": "user", "content": "Go"}]}]
        own |= {"environment_factory": Game, "eval_dataset": rows}
    own |= {"rollout_func": rollout} if place == "rollout_func" else {}
    own |= {"value_model": tiny_model("llama", tokenizer, seed=1)} if place in (*OVERRIDES, *EVENTS) else {}
    kind = type("Own", (PPOTrainer,), {name: tripping(name, getattr(PPOTrainer, name)) for name in OVERRIDES})
    settings = {"max_steps": 12, "scale_rewards": "running", "kl_target": 0.01, "kl_horizon": 16, "num_ppo_epochs": 1}
    settings |= {"gradient_accumulation_steps": 2, "per_device_train_batch_size": 2}
    settings |= {"eval_strategy": "steps", "eval_steps": 2} if place in ("compute_metrics", "on_evaluate") else {}
    made.append(
        make_trainer(folder, "gpt2", reward, tokenizer=tokenizer, prompts=rows, trainer=own, kind=kind, **settings)
    )
    return made[0]


def check_resumes(folder, place, steps):
    train_and_save(unbroken := trainer_for(folder / "unbroken", place, 99), RecipeArguments())
    for step in steps:
        broken = trainer_for(folder / "broken", place, step)
        broken.args.resume_from_checkpoint = True
        with pytest.raises(ValueError if place in NAMED else ZeroDivisionError, match=NAMED.get(place, "oops")):
            train_and_save(broken, RecipeArguments())
        last = checkpoints_in(folder / "broken")[-1]
        assert is_complete(last) and last.name == f"checkpoint-{broken.state.global_step}"
    resumed = trainer_for(folder / "broken", place, 99)
    resumed.args.resume_from_checkpoint = True
    train_and_save(resumed, RecipeArguments())
    assert_same_weights(weights(resumed), weights(unbroken))


@pytest.mark.parametrize("place", ["compute_advantages", "policy_loss", "compute_metrics", "sft on_substep_end"])
def test_an_error_after_the_second_step_loses_nothing(tmp_path, place):
    check_resumes(tmp_path, place, [2])


@pytest.mark.slow
@pytest.mark.parametrize("place", PLACES)
def test_errors_at_random_steps_in_any_place_lose_nothing(tmp_path, place):
    rng = random.Random(place)
    check_resumes(tmp_path, place, [rng.randint(1, 2), rng.randint(5, 6), rng.randint(9, 10)])


def test_a_wrong_result_of_a_users_function_names_it_and_saves(tmp_path):
    def rollout(prompts, trainer):
        return {"prompt_ids": [[5]] * 8, "completion_ids": [[257 if trainer.state.global_step else 7]] * 8}

    with pytest.raises(ValueError, match="rollout_func, row . of the dataset: 257 is no token id from 0 to 256"):
        make_trainer(tmp_path, trainer={"rollout_func": rollout}).train()
    assert is_complete(tmp_path / "checkpoint-4")

    factories = iter([lambda: type("Game", (), {"reset": lambda self, prompt: 5})(), lambda: 1 / 0])
    toolbox = Toolbox([], lambda: next(factories)(), 1)
    with pytest.raises(ValueError, match="Game.reset returned 5; expected text"):
        toolbox.sessions([{}], [0])[0].begin({"prompt": [{"content": ""}]}, None)
    with pytest.raises(ValueError, match="environment_factory raised ZeroDivisionError"):
        toolbox.sessions([{}, {}], [0, 0])


def test_a_run_whose_answers_have_changed_is_not_resumed(tmp_path):
    make_trainer(tmp_path, save_strategy="steps", max_steps=1).train()
    with pytest.raises(ValueError, match="hash of train_dataset's rows"):
        make_trainer(tmp_path, prompts=[*PROMPTS[:4], PROMPTS[4] | {"topic": 9}]).train(True)


@pytest.mark.parametrize("url", ["http://me:PASSWORD@127.0.0.1:1", "http://127.0.0.1:1?api_key=PASSWORD"])
@pytest.mark.parametrize("trains", [False, True])
def test_no_file_holds_a_secret(tmp_path, url, trains):
    settings = {"vllm_server_base_url": url, "hub_token": "hf_PASSWORD", "report_to": "tensorboard", "max_steps": 1}
    trainer = make_trainer(tmp_path, save_strategy="steps", **settings)
    if trains:
        trainer.train()
    trainer.save_model()
    assert [path for path in tmp_path.rglob("*") if path.is_file() and b"PASSWORD" in path.read_bytes()] == []
    saved = torch.load(tmp_path / "training_args.bin", weights_only=False)
    assert saved.hub_token is None and "127.0.0.1" in saved.vllm_server_base_url
    assert trainer.args.vllm_server_base_url == url


def test_a_tools_error_reaches_the_model_without_the_password_in_its_url():
    def fetch() -> str:
        """Fetches."""
        raise OSError("no answer from https://me:PASSWORD@example.org/a?api_key=PASSWORD")

    (session,) = Toolbox([fetch], None, 5).sessions([{}], [0])
    session.begin({"prompt": [{}]}, None)
    (result,) = session.step({}, [{"function": {"name": "fetch", "arguments": {}}}], is_last=False)
    assert "example.org" in result["content"] and "PASSWORD" not in result["content"]


def test_a_servers_login_and_key_are_sent_to_it():
    class Echo(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps([self.path, self.headers["Authorization"]]).encode())

    with HTTPServer(("127.0.0.1", 0), Echo) as server:
        threading.Thread(target=server.handle_request).start()
        answer = Server(f"http://me:pw@127.0.0.1:{server.server_port}/v1?api_key=k", 5).ask("/v1/models")
    assert json.loads(answer) == ["/v1/models?api_key=k", "Basic bWU6cHc="]
