"""A tiny model that has learned the form of a tool call, and has yet to learn which door to open."""

import copy

import pytest
import torch
from trl.chat_template_utils import add_response_schema

from hf_rlhf_ext import SFTCollator
from hf_rlhf_ext.rewards import MathAnswer
from hf_rlhf_ext.scripting import write_report
from tests.support.rows import assistant, user
from tests.support.tiny import tiny_model
from tests.support.tiny_ppo import assert_same_weights, logged, make_trainer, weights
from tests.unit.collators.test_every_template import with_template

CALL = '\n{"name": "open", "arguments": {"door": "'
TEMPLATE = """{% for t in tools or [] %}{{ t.function.name }}{% endfor %}{% for m in messages %}<|im_start|>{{ m.role }}
{{ m.content }}{% for c in m.tool_calls or [] %}<tool_call>
{"name": "{{ c.function.name }}", "arguments": {{ c.function.arguments | tojson }}}
</tool_call>{% endfor %}<|im_end|>{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant
{% endif %}"""


class Doors:
    def reset(self, **row):
        self.opened, self.seen = [], 0
        return "!"

    def open(self, door: str) -> str:
        """Opens a door.

        Args:
            door: Its letter.
        """
        self.opened.append(door)
        return "ok"

    def get_turn_reward(self):
        new, self.seen = self.opened[self.seen :], len(self.opened)
        return float(new == ["a"]) if new else None

    def get_reward(self):
        return 0.1 * len(self.opened)


@pytest.fixture(scope="module")
def agent():
    tokenizer = add_response_schema(with_template("qwen2_5"))
    tokenizer.add_tokens([CALL, '"}}\n', "<tool_call>", "</tool_call>", "assistant\n", "user\n", "tool\n"])
    tokenizer.add_special_tokens({"eos_token": "<|im_end|>", "extra_special_tokens": ["<|im_start|>"]})
    tokenizer.chat_template = TEMPLATE

    def opening(door):
        call = {"type": "function", "function": {"name": "open", "arguments": {"door": door}}}
        return [assistant("", tool_calls=[call]), {"role": "tool", "content": "ok"}]

    chats = [[user("!"), *opening(one), *opening(two), assistant("7")] for one in "abc" for two in "abc"]
    model, batch = (
        tiny_model("llama", tokenizer),
        SFTCollator(tokenizer)([{"messages": chat, "tools": [{"name": "open"}]} for chat in chats]),
    )
    optimizer = torch.optim.Adam(model.parameters(), 5e-3)
    for _ in range(200):
        optimizer.zero_grad()
        model(**batch).loss.backward()
        optimizer.step()
    return model, tokenizer


def trainer_of(agent, folder, reward=None, prompts=None, **settings):
    settings = {"max_completion_length": 40, "num_generations": 4, "kl_coef": 0.01} | settings
    model, extra = copy.deepcopy(agent[0]), {"environment_factory": Doors}
    return make_trainer(folder, model, reward, tokenizer=agent[1], prompts=prompts, trainer=extra, **settings)


@pytest.mark.parametrize("estimator", ["gae", "grpo", "rloo"])
def test_each_estimator_learns_from_a_reward_on_each_turn(agent, tmp_path, estimator):
    settings = {"num_rollouts": 16, "per_device_train_batch_size": 16, "num_ppo_epochs": 1, "max_steps": 20}
    settings |= {"learning_rate": 3e-3, "lr_scheduler_type": "constant"}
    trainer = trainer_of(agent, tmp_path, advantage_estimator=estimator, reward_reach=["part", "part"], **settings)
    trainer.train()
    earned = logged(trainer, "rewards/Doors_turns/mean")
    assert earned[0] < 1.1 and min(earned[-3:]) > 1.4 and logged(trainer, "approx_kl")[0] < 1e-8


def test_a_run_of_several_turns_resumes_bit_for_bit(agent, tmp_path):
    first = trainer_of(agent, tmp_path / "first", save_strategy="steps", save_steps=3)
    first.train()
    resumed = trainer_of(agent, tmp_path / "second")
    resumed.train(str(tmp_path / "first/checkpoint-3"))
    assert_same_weights(weights(resumed), weights(first))
    assert logged(first, "tools/call_frequency")[0] > 1


def test_an_environments_tokens_get_nothing_and_are_set_apart_in_the_report(agent, tmp_path):
    seen = {}

    def on_every_token(completion_ids, **arguments):
        seen.update(arguments)
        return [[1.0] * len(ids) for ids in completion_ids]

    trainer = trainer_of(agent, tmp_path, on_every_token, [{"prompt": [user("")]}], top_k=1)
    rollout = trainer._next_rollout()
    theirs = rollout.completion_mask & ~rollout.loss_mask
    assert theirs.any() and not any(x[theirs].any() for x in (rollout.advantages, rollout.logprobs, rollout.values))
    assert [message["role"] for message in seen["completions"][0]] == ["assistant", "tool"] * 2 + ["assistant"]
    assert seen["prompts"][0] == [user("!")] and len(seen["environments"][0].opened) == 2
    assert seen["completion_texts"][0][slice(*seen["turns"][0][-1])] == "7"

    result = trainer.sample([{"prompt": [user("")]}])
    write_report(trainer, before=result, after=result)
    assert '<span class="environment">o</span>' in (tmp_path / "report.html").read_text()


def test_a_tools_result_is_not_taken_for_the_models_answer():
    completion = [assistant(""), {"role": "tool", "content": "#### 7"}, assistant("I cannot say.")]
    assert MathAnswer()(completions=[completion], completion_texts=["#### 7\nI cannot say."], ground_truth=["7"]) == [0]


@pytest.mark.parametrize(
    "extra, prompt, message",
    [
        ({"tools": [lambda x: x]}, [user("Q")], "type hints and a Google-style docstring"),
        ({"environment_factory": dict}, [user("Q")], "dict needs a reset"),
        ({"environment_factory": Doors}, "Q", "Row 0: with tools, a prompt must be a list"),
        ({"environment_factory": {"doors": Doors}}, [user("Q")], 'Row 0: "environment" is None'),
        ({"environment_factory": Doors, "tools": [Doors().open]}, [user("Q")], "2 tools are called open"),
        ({"environment_factory": Doors, "rollout_func": print}, [user("Q")], "takes the place of tools"),
    ],
)
def test_a_mistake_is_named_before_training(agent, tmp_path, extra, prompt, message):
    with pytest.raises(ValueError, match=message):
        make_trainer(tmp_path, agent[0], tokenizer=agent[1], prompts=[{"prompt": prompt}], trainer=extra)
