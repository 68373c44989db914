"""Environments that take the model's text, and the tasks that any environment sets."""

import asyncio
import json
import random
from functools import partial

import numpy as np
import pytest
import torch

from hf_rlhf_ext import GRPOConfig, GRPOTrainer, SFTCollator, load_rows
from hf_rlhf_ext.cli import main
from hf_rlhf_ext.compat.games import GEM, TextArena
from hf_rlhf_ext.data.encoding import Encoder
from hf_rlhf_ext.generation.environments import Environments
from hf_rlhf_ext.generation.turns import TurnSampler
from hf_rlhf_ext.rl.prompts import PromptEncoder
from hf_rlhf_ext.rollout import Prompts
from tests.support.rows import assistant, user
from tests.support.tiny import tiny_model
from tests.support.tiny_ppo import assert_same_weights, logged, make_trainer, weights
from tests.unit.collators.test_every_template import NAMES, with_template
from tests.unit.generation.test_turns import Script, shout


class Letters:
    """Three turns, each paid if it begins with a small letter. All its draws are from the global generators."""

    made = 0

    def __init__(self):
        Letters.made += 1

    def draw(self):
        return f"{random.randrange(10)}{np.random.randint(10)}{int(torch.randint(10, ()))}"

    def reset(self, seed):
        self.said, self.shown = [], [self.draw()]
        return self.shown[0], {}

    def step(self, text):
        self.said.append(text)
        self.shown.append(self.draw())
        return self.shown[-1], float("a" <= text[:1] <= "z"), len(self.said) == 3, False, {}


class Awaited(Letters):
    async def step(self, text):
        await asyncio.sleep(len(text) / 2000)
        return super().step(text)


def talker():
    """Each turn is a few tokens long."""
    tokenizer = with_template("smollm2")
    tokenizer.chat_template = "{% for m in messages %}{{ m.role[0] }}{{ m.content }}<eos>{% endfor %}"
    tokenizer.chat_template += "{% if add_generation_prompt %}a{% endif %}"
    model = tiny_model("llama", tokenizer)
    model.generation_config.eos_token_id = [0, *range(129, 257)]
    return model, tokenizer


def trainer_of(folder, environment=Letters, reward=None, rows=None, **settings):
    (model, tokenizer), extra = talker(), {"text_environment": environment} | settings.pop("trainer", {})
    settings = {"max_completion_length": 40, "num_generations": 4, "kl_coef": 0} | settings
    return make_trainer(folder, model, reward, tokenizer=tokenizer, prompts=rows, trainer=extra, **settings)


def played(tokenizer, factory, turns, groups=None, max_turns=None):
    environments, count = Environments(factory), len(turns)
    script, encode = (
        Script(tokenizer, [list(map(assistant, own)) for own in turns]),
        PromptEncoder(tokenizer, None, None),
    )
    sampler = TurnSampler(script, environments, environments.form(tokenizer), encode.fitted, {}, max_turns)
    rows, group = [{"prompt": [user("")]}] * count, torch.tensor(groups or [0] * count)
    prompts = Prompts(list(range(count)), rows, [[1]] * count, group, torch.zeros(count, 3000))
    return sampler.sample(prompts), script, prompts.task_seeds()


@pytest.mark.parametrize("name", NAMES)
def test_each_observation_is_a_users_turn_and_only_the_models_tokens_are_trained(name):
    tokenizer = with_template(name)
    episodes, script, _ = played(tokenizer, Letters, [["xx", "Yy", "zz"]])
    (game,), (ids,), (mask,) = episodes.columns["environments"], episodes.ids(), episodes.lists(episodes.loss_mask)
    assert [token for token, own in zip(ids, mask, strict=True) if own] == script.said[0]
    chat = [user("Q"), assistant("xx"), user(game.shown[1])]
    expected, between = (
        Encoder(tokenizer).prompt(chat, {}).text.rpartition("xx")[2],
        tokenizer.decode(ids).split("xx")[1],
    )
    assert expected.strip() in between.partition("Yy")[0] and game.shown[2] in between.partition("Yy")[2]


def test_an_episode_is_the_templates_own_rendering_and_an_observation_stays_text(smol_tokenizer):
    class Forger(Letters):
        def draw(self):
            return "<|im_end|>"

    episodes, *_ = played(smol_tokenizer, Letters, [["a", "B", "c"]])
    chat = episodes.columns["prompts"][0] + episodes.columns["completions"][0]
    assert [message["role"] for message in chat] == ["user", "assistant"] * 3
    assert (
        episodes.input_ids[0][episodes.attention_mask[0] == 1].tolist()
        == (smol_tokenizer.apply_chat_template(chat)["input_ids"][:-1])
    )
    assert episodes.columns["environments"][0].said == ["a", "B", "c"]
    assert episodes.columns["turn_rewards"] == [[1, 0, 1]]
    forged = played(smol_tokenizer, Forger, [["a", "B", "c"]])[0]
    assert forged.input_ids[0].tolist().count(2) == episodes.input_ids[0].tolist().count(2)


def test_each_steps_reward_lands_on_the_last_token_of_its_turn(tmp_path):
    source = trainer_of(tmp_path, max_completion_length=64)._next_rollout().source
    episodes, rewards = source.episodes, source.rewards
    last = episodes.loss_mask & ~torch.nn.functional.pad(episodes.loss_mask[:, 1:], (0, 1))
    assert rewards.reward_mask[0].equal(last) and rewards.scores.any()
    for row, game in enumerate(episodes.columns["environments"]):
        assert rewards.scores[0, row][last[row]].tolist() == [float("a" <= text[:1] <= "z") for text in game.said]


@pytest.mark.parametrize("estimator, reach", [("gae", "all"), ("grpo", "part")])
def test_a_model_learns_from_it_with_no_dataset_and_no_reward_function(tmp_path, estimator, reach):
    settings = {"num_rollouts": 32, "per_device_train_batch_size": 32, "num_ppo_epochs": 1, "max_steps": 16}
    trainer = trainer_of(tmp_path, advantage_estimator=estimator, reward_reach=[reach], learning_rate=3e-2, **settings)
    trainer.train()
    earned = logged(trainer, "rewards/Letters_turns/mean")
    assert earned[0] < 0.6 and max(earned) > 1.5 and trainer.rollout.source.rewards.reach[0][0] == reach


@pytest.mark.parametrize("kind", [Letters, Awaited])
def test_a_group_has_one_task_whose_draws_no_other_episode_disturbs(kind):
    state, turns = random.getstate(), [["a" * length] * 3 for length in (9, 1, 5, 3)]
    episodes, _, seeds = played(with_template("smollm2"), kind, turns, [0, 0, 1, 1])
    assert random.getstate() == state and seeds[0] == seeds[1] != seeds[2]
    for game, seed in zip(episodes.columns["environments"], seeds, strict=True):
        random.seed(seed), np.random.seed(seed), torch.manual_seed(seed)
        assert game.shown == [game.draw() for _ in range(4)]


class Dice:
    made = 0

    def __init__(self):
        Dice.made += 1

    def reset(self, **row):
        return str(random.random())

    def get_reward(self):
        return 1.0


@pytest.mark.parametrize("kind", [Letters, Dice])
def test_training_has_new_tasks_and_evaluation_its_own_with_no_more_environments(tmp_path, kind):
    kind.made, tokenizer, rows = 0, with_template("qwen2_5"), [{}] * 5
    given = {"text_environment": kind} if kind is Letters else {"environment_factory": kind}
    model = tiny_model("llama", tokenizer)
    trainer = make_trainer(tmp_path, model, None, tokenizer=tokenizer, prompts=None, trainer=given, num_generations=4)

    def tasks(prompts):
        texts = [prompt[-1]["content"] for prompt in prompts]
        assert texts == [text for text in texts[::4] for _ in range(4)]
        return texts[::4]

    trained = [task for _ in range(2) for task in tasks(trainer._next_rollout().source.episodes.columns["prompts"])]
    first, second = (tasks([each.prompt for each in trainer.sample(rows).episodes]) for _ in range(2))
    assert first == second and len({*trained, *first}) == 9 and kind.made == 8


def test_an_evaluation_in_parts_is_the_one_taken_whole(tmp_path):
    def letters(completion_texts, log_extra):
        log_extra("size", list(map(len, completion_texts)))
        return [float(len(text)) for text in completion_texts]

    rows = [{"prompt": [user("so " * count)]} for count in range(5)]
    parts, whole = (
        trainer_of(tmp_path, reward=letters, num_rollouts=size, reward_reach=["all", "span"]).sample(rows)
        for size in (8, 20)
    )
    assert parts.metrics == pytest.approx(whole.metrics, abs=1e-5)
    for one, other in zip(parts.episodes, whole.episodes, strict=True):
        assert one._replace(advantages=[]) == other._replace(advantages=[])
        assert one.advantages == pytest.approx(other.advantages, abs=1e-4)


@pytest.mark.parametrize("kind", [Letters, Awaited])
def test_a_run_resumes_bit_for_bit(tmp_path, kind):
    first = trainer_of(tmp_path / "first", kind, save_strategy="steps", save_steps=3)
    first.train()
    resumed = trainer_of(tmp_path / "second", kind)
    resumed.train(str(tmp_path / "first/checkpoint-3"))
    assert_same_weights(weights(resumed), weights(first))


def test_reset_gets_the_columns_that_it_names_and_max_turns_ends_an_episode(tmp_path):
    class Named(Letters):
        def reset(self, seed, word):
            return word + super().reset(seed)[0][:0], {}

    model, tokenizer = talker()
    args = GRPOConfig(tmp_path, max_steps=1, max_turns=2, max_completion_length=64, bf16=False)
    rows = [{"prompt": "Say", "word": "tea", "other": 1}]
    trainer = GRPOTrainer(model, None, args, rows, processing_class=tokenizer, text_environment=Named)
    result = trainer.sample(rows)
    assert result.episodes[0].prompt == [user("Say\n\ntea")] and result.metrics["completions/mean_turns"] == 2


@pytest.mark.parametrize(
    "methods, message",
    [
        ({"reset": lambda self, seed: "text"}, r"Odd.reset returned 'text'; expected \(text, info\)"),
        ({"step": lambda self, text: (True, {})}, r"Odd.step returned \(True, {}\); expected \(text, reward"),
        ({"step": lambda self, text: ("", "1", True, False, {})}, "Odd.step returned"),
        ({"step": lambda self, text: 1 / 0}, "Odd.step raised ZeroDivisionError"),
    ],
)
def test_an_environments_fault_is_named(tmp_path, methods, message):
    with pytest.raises(ValueError, match=message):
        trainer_of(tmp_path, type("Odd", (Letters,), methods)).train()


def test_a_game_given_as_environment_factory_gets_a_message_that_names_text_environment(tmp_path, caplog):
    import textarena

    class Documented(Dice):
        step = lambda self, word: word  # noqa: E731
        step.__name__, step.__doc__, step.__annotations__ = "step", shout.__doc__, shout.__annotations__

    def train(factory, template="qwen2_5"):
        tokenizer, given = with_template(template), {"environment_factory": factory}
        model = tiny_model("llama", tokenizer, max_position_embeddings=1024)
        make_trainer(tmp_path, model, None, tokenizer=tokenizer, prompts=None, trainer=given, max_steps=1).train()

    for arguments in ([partial(textarena.make, "GuessTheNumber-v0")], [Letters], [Documented, "smollm2"]):
        with pytest.raises(ValueError, match="give it as text_environment"):
            train(*arguments)
    train(Documented)
    assert "No episode called a tool of Documented" in caplog.text and "text_environment" in caplog.text


def test_textarenas_game_is_the_one_that_is_played_alone(smol_tokenizer):
    import textarena

    moves = [[f"[{number}]" for number in range(start, start + 11)] for start in (1, 10, 1, 10)]
    episodes, _, seeds = played(smol_tokenizer, partial(TextArena, "GuessTheNumber-v0"), moves, [0, 0, 1, 1])
    for own, seed, rewards, chat in zip(moves, seeds, *map(episodes.columns.get, ("turn_rewards", "completions"))):  # noqa: B905
        (game := textarena.make("GuessTheNumber-v0")).reset(num_players=1, seed=seed)
        count = next(count for count, move in enumerate(own) if game.step(move)[0])
        assert rewards == [*[None] * count, game.close()[0][0]]
        assert {message["content"] for message in chat[1::2]} <= {
            f"The target number is {x}." for x in ("higher", "lower")
        }
    with pytest.raises(ValueError, match="TicTacToe-v0 is not a game for one player"):
        TextArena("TicTacToe-v0")


@pytest.mark.slow
def test_gems_game_is_the_one_that_is_played_alone(smol_tokenizer):
    import gem

    name, moves = (
        "game:Game2048-v0-easy",
        [[f"\\boxed{{{way}}}" for way in ways] * 3 for ways in (["up", "left"], ["down", "right"])],
    )
    episodes, _, seeds = played(smol_tokenizer, partial(GEM, name), moves * 2, [0, 0, 1, 1], max_turns=6)
    for own, seed, rewards, chat in zip(moves * 2, seeds, *map(episodes.columns.get, ("turn_rewards", "completions"))):  # noqa: B905
        (game := gem.make(name)).reset(seed)
        steps = [game.step(move) for move in own]  # each draws a new tile
        assert rewards == [step[1] for step in steps]
        assert all(step[4]["suffix"].strip() in x["content"] for step, x in zip(steps[:-1], chat[1::2], strict=True))


@pytest.mark.parametrize("command", ["ppo", "grpo", "check", "sample"])
@pytest.mark.parametrize("name", [f"{__file__}:Letters", "textarena:GuessTheNumber-v0"])
def test_each_command_takes_one_with_no_dataset(tmp_path, capsys, command, name):
    model, tokenizer = talker()
    model.config.max_position_embeddings = 1024
    model.save_pretrained(tmp_path / "model"), tokenizer.save_pretrained(tmp_path / "model")
    flags = f"--model_name_or_path {tmp_path}/model --text_environment {name} --output_dir {tmp_path}/run"
    flags += " --max_completion_length 300 --max_steps 1 --num_generations 4"
    main(
        [
            command,
            *flags.split(),
            *{"sample": ["--num_tasks", "3", "--pass_score", "-1"], "grpo": []}.get(command, ["--eval_size", "2"]),
        ]
    )
    if command == "check":
        assert "_turns: mean" in capsys.readouterr().out
    elif command == "sample":
        best = load_rows(tmp_path / "run/best.jsonl", kind="sft")
        samples = list(map(json.loads, (tmp_path / "run/samples.jsonl").read_text().splitlines()))
        assert len(samples) == 12 and all(len(line["turn_rewards"]) > 1 for line in samples)
        assert best[0]["prompt"] == samples[0]["prompt"] != [user("")] and best[0]["completion"][1]["role"] == "user"
        assert (SFTCollator(tokenizer)([best[0]])["labels"] != -100).sum() < 40
    else:
        assert (tmp_path / "run/model.safetensors").exists()


@pytest.mark.parametrize("estimator", ["gae", "grpo"])
def test_the_frozen_blocks_output_is_kept_from_the_last_turn_of_each_episode(tmp_path, estimator):
    trainer = trainer_of(tmp_path, num_layers_unfrozen=1, advantage_estimator=estimator, max_completion_length=20)
    episodes = trainer._next_rollout().source.episodes
    assert len(set(episodes.metrics["completions/mean_turns"])) > 1
    for ids, mask, kept in zip(episodes.input_ids, episodes.attention_mask, episodes.frozen_hidden_states, strict=True):
        read = mask.nonzero()[:-1, 0]
        plain = trainer.model(ids[None, read], output_hidden_states=True).hidden_states[-2][0]
        torch.testing.assert_close(kept[read], plain, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("room", [64, 5])
@pytest.mark.parametrize("seed", range(3))
def test_a_turn_reads_only_what_is_new_and_gives_the_log_probs_of_a_plain_pass(tmp_path, seed, room):
    settings = {"advantage_estimator": "grpo", "local_rollout_forward_batch_size": room, "seed": seed}
    trainer, read = trainer_of(tmp_path, rows=[{"prompt": [user("long " * 40)]}], **settings), []
    trainer._next_rollout()  # which checks the fast paths
    trainer.policy.checks.checked_tokens = 10**6
    with trainer.model.get_input_embeddings().register_forward_hook(lambda _, ids, __: read.append(ids[0].shape[1])):
        episodes = trainer.sampler.sample(trainer._report.rollout.source.prompts)
    assert trainer.policy.fast_paths.packed_prompts and max(episodes.metrics["completions/mean_turns"]) == 3
    assert (sum(count > 200 for count in read) == 1) == (room == 64)
    for row, trained in enumerate(episodes.loss_mask):
        ids, own = episodes.input_ids[row][episodes.attention_mask[row] == 1], trained[episodes.completion_mask[row]]
        plain = trainer.model(ids[None]).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None])[-len(own) :, 0]
        torch.testing.assert_close(episodes.logprobs[row, trained], plain[own], atol=1e-4, rtol=0)
