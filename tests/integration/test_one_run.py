"""Held-out rows stay held out, a resumed run is the same run, and each episode has its own environment."""

import asyncio
import itertools
import json
import os
import random
import signal
import threading

import numpy as np
import pytest
import torch
from datasets import Dataset, IterableDataset, interleave_datasets
from trl.chat_template_utils import qwen2_5_chat_template

from hf_rlhf_ext.compat.games import TextArena
from hf_rlhf_ext.generation.environments import Environments
from hf_rlhf_ext.generation.tools import Toolbox
from hf_rlhf_ext.generation.turns import TurnSampler
from hf_rlhf_ext.rl import streams
from hf_rlhf_ext.rl.prompts import PromptEncoder
from hf_rlhf_ext.rl.streams import Stream
from hf_rlhf_ext.rollout import Prompts
from hf_rlhf_ext.runtime.checkpoints import is_complete
from tests.integration.test_text_environments import Letters
from tests.support.rows import assistant, user
from tests.support.tiny import byte_tokenizer
from tests.support.tiny_ppo import make_trainer
from tests.unit.collators.test_every_template import with_template
from tests.unit.generation.test_turns import Script, calling, shout


@pytest.fixture(autouse=True)
def short_blocks(monkeypatch):
    monkeypatch.setattr(streams, "_SHUFFLED_TOGETHER", 6)


def stream_of(numbers, shards=1):
    return Dataset.from_list([{"prompt": "a", "number": number} for number in numbers]).to_iterable_dataset(shards)


def read(stream, batches):
    return [row["number"] for _ in range(batches) for row in stream.take().values()]


def restored(dataset, state, seed):
    stream = Stream(dataset, 4, seed)
    stream.load_state_dict(json.loads(json.dumps(state)))
    return stream


@pytest.mark.parametrize("seed", [None, 0])
@pytest.mark.parametrize("kind", ["shuffled", "mixed", "by position"])
def test_no_epoch_of_a_stream_has_a_held_out_row(kind, seed):
    whole = stream_of(range(24), shards=4)
    if kind == "by position":
        held_out = whole.filter(lambda _, index: index < 8, with_indices=True)
        training = whole.filter(lambda _, index: index >= 8, with_indices=True)
    else:
        mixed = interleave_datasets([stream_of(range(30)), stream_of(range(30, 60))], [0.5, 0.5], seed=1)
        whole = whole.shuffle(seed=1) if kind == "shuffled" else mixed
        held_out, training = whole.take(8), whole.skip(8)
    found = set(read(Stream(training, 4, seed), 40))
    assert found == {row["number"] for row in training} and found.isdisjoint(row["number"] for row in held_out)


@pytest.mark.parametrize("seed", [None, 0])
@pytest.mark.parametrize("draw", [lambda: random.random(), lambda: np.random.rand(), lambda: float(torch.rand(()))])
@pytest.mark.parametrize("where", ["generator", "map"])
def test_a_stream_that_draws_from_the_global_generators_resumes_to_the_same_rows(where, draw, seed):
    def drawn():
        while True:
            yield {"number": draw()}

    mapped = stream_of(range(10), shards=2).map(lambda _: {"number": draw()})
    dataset = IterableDataset.from_generator(drawn) if where == "generator" else mapped
    before = read(first := Stream(dataset, 4, seed), 5)
    resumed = restored(dataset, first.state_dict(), seed)
    after = read(first, 5)
    assert read(resumed, 5) == after and len({*before, *after}) == 40
    assert read(Stream(dataset, 4, seed, data_seed=1), 1) != before[:4]


OTHERS = {
    "other rows": lambda: stream_of(range(100, 140)),
    "another order": lambda: stream_of(range(40)).shuffle(seed=1),
    "another column": lambda: stream_of(range(40)).map(lambda row: {"answer": 1}),
    "fewer rows": lambda: stream_of(range(40)).skip(1),
}


@pytest.mark.parametrize("seed", [None, 0])
@pytest.mark.parametrize("other", OTHERS)
def test_another_stream_is_refused_unless_the_state_cannot_tell(other, seed):
    read(first := Stream(stream_of(range(40)), 4, seed), 5)
    with pytest.raises(ValueError, match="train_dataset is another stream.*its first rows differ"):
        restored(OTHERS[other](), state := first.state_dict(), seed)
    del state["first_hash"]
    assert restored(OTHERS[other](), state, seed).taken == 20
    assert read(restored(stream_of(range(40)), state, seed), 2) == read(first, 2)


def test_a_stream_that_begins_alike_is_refused_where_it_parts():
    read(first := Stream(stream_of(range(40)), 4, 0), 5)
    with pytest.raises(ValueError, match="its rows from number 18 on differ"):
        restored(stream_of([*range(10), *range(110, 140)]), first.state_dict(), 0)


def test_a_steered_stream_and_a_live_one_resume_with_a_notice(caplog):
    level = [0]
    steered = stream_of(range(40)).map(lambda row: {"number": row["number"] + level[0]})
    first = Stream(steered, 4, None)
    level[0] = 100
    read(first, 2)
    level[0] = 0
    resumed = restored(steered, first.state_dict(), None)
    level[0] = 100
    assert read(resumed, 1) == read(first, 1) == [108, 109, 110, 111]

    clock = itertools.count()
    live = stream_of(range(40)).map(lambda _: {"number": next(clock)})
    read(first := Stream(live, 4, 0), 2)
    assert restored(live, first.state_dict(), 0).taken == 8 and caplog.text.count("gives other rows") == 2


def test_a_trainer_does_not_resume_on_another_stream(tmp_path):
    make_trainer(tmp_path, prompts=stream_of(range(40)), max_steps=1, save_strategy="steps").train()
    with pytest.raises(ValueError, match="train_dataset is another stream"):
        make_trainer(tmp_path, prompts=stream_of(range(1, 41))).train(True)


class Wrapper(Letters):
    def __init__(self, inner):
        self.inner = inner


class Tools:
    def reset(self, **row): ...


@pytest.mark.parametrize("kind", ["text", "wrapped", "a small pool", "two names", "tools"])
def test_episodes_that_would_share_an_environment_are_refused(kind):
    shared, pool = Tools() if kind == "tools" else Letters(), itertools.cycle([Letters(), Letters()])
    environments = {
        "text": lambda: Environments(lambda: shared),
        "wrapped": lambda: Environments(lambda: Wrapper(Wrapper(shared))),
        "a small pool": lambda: Environments(lambda: next(pool)),
        "two names": lambda: Environments({"a": lambda: shared, "b": Letters, "c": lambda: shared}),
        "tools": lambda: Toolbox([], lambda: shared, 1),
    }[kind]()
    message = f"{environments.argument_name} gave the same {type(shared).__name__}.*its own"
    with pytest.raises(ValueError, match=message):
        environments.sessions([{"environment": name} for name in "abc"], [0, 0, 0])


def test_a_row_whose_seed_is_none_gets_its_groups_seed():
    class Seeded(Letters):
        def reset(self, seed):
            return str(seed), {}

    rows = Dataset.from_list([{"prompt": "", "seed": 5}, {"prompt": ""}])
    environments = Environments(Seeded)
    sessions, form = environments.sessions(rows, [7, 7]), environments.form(byte_tokenizer())
    begun = [session.begin(row, form) for session, row in zip(sessions, rows, strict=True)]
    assert [row["prompt"][0]["content"] for row in begun] == ["5", "7"]


def test_a_move_on_which_a_game_raises_ends_its_episode_with_no_reward(caplog):
    game = TextArena("GuessTheNumber-v0")
    assert game.step(f"[{'9' * 5000}]")[:4] == ("", None, False, True) and "the game raised ValueError" in caplog.text


@pytest.mark.parametrize("with_tools", [False, True])
def test_every_turn_has_the_first_turns_template_settings(with_tools):
    tokenizer = with_template("qwen3")
    settings = [{"enable_thinking": True}, {"other": 1}, None]
    rows = list(Dataset.from_list([{"prompt": [user("Q")], "chat_template_kwargs": each} for each in settings]))
    turns = [calling("a"), calling("b"), assistant("c")] if with_tools else list(map(assistant, "abc"))
    environments = Toolbox([shout], None, 5) if with_tools else Environments(Letters)
    encoder = PromptEncoder(tokenizer, None, {"enable_thinking": False})
    form, script = environments.form(tokenizer), Script(tokenizer, [turns] * 3)
    sampler = TurnSampler(script, environments, form, encoder.fitted, encoder.template_kwargs, None)
    episodes = sampler.sample(Prompts([0, 1, 2], rows, [[1]] * 3, torch.arange(3), torch.zeros(3, 1500)))
    unsampled = episodes.attention_mask.bool()
    unsampled[:, -1500:] &= ~episodes.loss_mask
    texts = [tokenizer.decode(ids[mask]) for ids, mask in zip(episodes.input_ids, unsampled, strict=True)]
    assert [text.count("<think>\n\n</think>") for text in texts] == [0, 3, 3]


PLACES = ["step", "async step", "reset", "factory", "get_turn_reward", "stream", "dataset", "compute_metrics"]


@pytest.mark.parametrize("place, number", list(zip(PLACES, itertools.cycle([signal.SIGTERM, signal.SIGINT]))))
def test_a_signal_saves_the_last_update_wherever_the_users_code_hangs(tmp_path, place, number):
    made, released, returned, first = [], threading.Event(), [], threading.Lock()

    def hang(here):
        if here == place and made and made[0].state.global_step == 1 and first.acquire(blocking=False):
            os.kill(os.getpid(), number)
            released.wait(20)
            returned.append(not released.is_set())

    class Game:
        def __init__(self):
            hang("factory")

        def reset(self, **row):
            hang("reset")
            return None if place == "get_turn_reward" else ("Go", {})

        def get_turn_reward(self):
            return hang("get_turn_reward") or 1.0

    class Text(Game):
        def step(self, text):
            return hang("step") or ("", 1.0, True, False, {})

    class Awaited(Game):
        async def step(self, text):
            return await asyncio.to_thread(hang, "async step") or ("", 1.0, True, False, {})

    class Rows(list):
        def __getitem__(self, index):
            return hang("dataset") or super().__getitem__(index)

    tokenizer = byte_tokenizer()
    tokenizer.chat_template = qwen2_5_chat_template
    rows = Rows([{"prompt": [user("Q")], "environment": name} for name in "aabb"])
    stream = Dataset.from_list(rows).to_iterable_dataset().map(lambda row: hang("stream") or row)
    factories = dict.fromkeys("ab", {"async step": Awaited, "get_turn_reward": Game}.get(place, Text))
    given = {"environment_factory" if place == "get_turn_reward" else "text_environment": factories}
    settings = {"num_rollouts": 2, "num_ppo_epochs": 1, "shuffle_dataset": False, "max_steps": 3}
    if place == "compute_metrics":
        given |= {"compute_metrics": lambda: hang(place) or {}, "eval_dataset": rows[:1]}
        settings |= {"eval_strategy": "steps", "eval_steps": 1}
    prompts = stream if place == "stream" else rows
    made.append(make_trainer(tmp_path, reward=None, tokenizer=tokenizer, prompts=prompts, trainer=given, **settings))
    with pytest.raises(SystemExit if number == signal.SIGTERM else KeyboardInterrupt):
        made[0].train()
    released.set()
    assert not any(returned) and is_complete(tmp_path / "checkpoint-1")
