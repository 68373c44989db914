"""A script stands in for the model here, so that each real template gets its own form of a call."""

import asyncio
import contextlib
import io
import random
import re
import signal
import sqlite3
import threading
import time

import pytest
import torch
from transformers.utils import get_json_schema
from trl.chat_template_utils import add_response_schema, supports_tool_calling

from hf_rlhf_ext import SFTCollator
from hf_rlhf_ext.data.encoding import Encoder
from hf_rlhf_ext.generation.tool_format import ToolFormat
from hf_rlhf_ext.generation.tools import Toolbox
from hf_rlhf_ext.generation.turns import TurnSampler
from hf_rlhf_ext.rewards import Span
from hf_rlhf_ext.rewards.alignment import decode, turns_of
from hf_rlhf_ext.rl.prompts import PromptEncoder
from hf_rlhf_ext.rollout import Episodes, Prompts
from tests.support.plain import landed
from tests.support.rows import assistant, user
from tests.support.tiny import byte_tokenizer
from tests.unit.collators.test_every_template import NAMES, with_template


def shout(word: str) -> str:
    """Shouts.

    Args:
        word: What to shout.
    """
    return word.upper()


SCHEMAS = [get_json_schema(shout)]


def like_shout(function):
    function.__name__, function.__doc__, function.__annotations__ = "shout", shout.__doc__, shout.__annotations__
    return function


def calling(word, name="shout"):
    return assistant("", tool_calls=[{"type": "function", "function": {"name": name, "arguments": {"word": word}}}])


class Script:
    """Each row says its next turn, as the template would write it after a question."""

    def __init__(self, tokenizer, turns):
        self.tokenizer, self.turns, self.said = tokenizer, [list(own) for own in turns], [[] for _ in turns]

    def sample(self, prompts):
        completions = [self.ids_of(self.turns[place].pop(0)) for place in prompts.indices]
        kept = [ids[:room] for ids, room in zip(completions, prompts.max_new_tokens, strict=True)]
        for row, ids in zip(prompts.indices, kept, strict=True):
            self.said[row] += ids
        episodes = Episodes.from_ids(prompts, kept, list(map(list.__eq__, kept, completions)), torch.device("cpu"))
        episodes.sampler_logprobs = episodes.unflatten(-episodes.targets.float())
        return episodes

    def ids_of(self, turn):
        chat = Encoder(self.tokenizer).chat([user("Q"), turn], {})
        return self.tokenizer(chat.text[slice(*chat.ranges[0])]).input_ids


def run(tokenizer, turns, tool=shout, *, limit=1500, timeout=5.0, max_turns=None, threads=False):
    script, count = Script(tokenizer, turns), len(turns)
    encode = PromptEncoder(tokenizer, None, None).fitted
    sampler = TurnSampler(script, Toolbox([tool], None, timeout, threads), ToolFormat(tokenizer), encode, {}, max_turns)
    rows = [{"prompt": [user("Q")]}] * count
    prompts = Prompts(list(range(count)), rows, [[1]] * count, torch.arange(count), torch.zeros(count, limit))
    return sampler.sample(prompts), script


def results_of(episodes):
    return [[m["content"] for m in messages if m["role"] == "tool"] for messages in episodes.columns["completions"]]


def has_tools(name):
    try:
        return supports_tool_calling(add_response_schema(with_template(name)))
    except ValueError:
        return False


@pytest.mark.parametrize("name", NAMES)
def test_exactly_the_sampled_tokens_are_trained_or_the_template_is_refused(name):
    tokenizer, rng = with_template(name), random.Random(name)
    if not has_tools(name):
        with pytest.raises(ValueError, match="chat template"):
            ToolFormat(tokenizer)
        return
    words = [["".join(rng.choices("xyzé", k=5)) for _ in range(count)] for count in (2, 0, 1)]
    episodes, script = run(tokenizer, [[*map(calling, own), assistant("Done")] for own in words])
    assert results_of(episodes) == [[word.upper() for word in own] for own in words]
    for row, own in enumerate(words):
        completion, mask = episodes.input_ids[row, -episodes.loss_mask.shape[1] :], episodes.loss_mask[row]
        assert completion[mask].tolist() == script.said[row]
        assert episodes.sampler_logprobs[row].equal(-completion.float() * mask)
        rest = tokenizer.decode(completion[episodes.completion_mask[row] & ~mask])
        assert all(word.upper() in rest and word not in rest for word in own)


def test_an_episode_is_the_templates_own_rendering_of_its_messages():
    episodes, _ = run(tokenizer := with_template("qwen2_5"), [[calling("a"), calling("b"), assistant("Done")]])
    chat = episodes.columns["prompts"][0] + episodes.columns["completions"][0]
    expected = tokenizer.apply_chat_template(chat, tools=[shout], tokenize=False)
    assert tokenizer.decode(episodes.input_ids[0][episodes.attention_mask[0] == 1]) + "\n" == expected


@pytest.mark.parametrize("is_async", [False, True])
def test_calls_run_side_by_side_and_a_failure_is_an_error_for_the_model(is_async):
    together, never = threading.Barrier(2, timeout=5), threading.Event()

    def plain(word):
        actions = {"meet": together.wait, "hang": lambda: never.wait(10), "raise": lambda: 1 / 0, "exit": exit}
        actions[word]()
        return "met"

    async def awaited(word):
        return await (asyncio.sleep(10) if word == "hang" else asyncio.to_thread(plain, word))

    first = [*map(calling, ["meet", "meet", "hang", "raise"]), calling("a", "whisper"), assistant("<tool_call>\n{oops")]
    turns = [[turn, assistant("Done")] for turn in first]
    episodes, _ = run(
        with_template("qwen2_5"), turns, like_shout(awaited if is_async else plain), timeout=1.0, threads=not is_async
    )
    never.set()
    expected = ["met", "met", "no result within 1 seconds", "division by zero", "whisper not found", "malformed"]
    assert all(part in result for part, (result,) in zip(expected, results_of(episodes), strict=True))
    assert episodes.finished.all() and episodes.metrics["tools/failure_frequency"] == [False] * 2 + [True] * 4


def test_plain_tools_run_on_the_training_thread_and_one_that_hangs_is_still_ended():
    database = sqlite3.connect(":memory:")

    def tool(word):
        earlier = signal.signal(signal.SIGALRM, signal.SIG_IGN)  # only the main thread may
        signal.signal(signal.SIGALRM, earlier)
        while word == "spin":
            with contextlib.suppress(Exception):
                time.sleep(0.01)
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            time.sleep(30 if word == "sleep" else 0.01)
            print(database.execute("select ?", [word]).fetchone()[0], end="")
        return printed.getvalue()

    turns = [[calling(word), assistant("Done")] for word in ("w0", "spin", "w1", "sleep", "w2")]
    episodes, _ = run(with_template("qwen2_5"), turns, like_shout(tool), timeout=1.0)
    results = [result for (result,) in results_of(episodes)]
    assert results[::2] == ["w0", "w1", "w2"] and all("no result within 1 seconds" in x for x in results[1::2])
    assert signal.getsignal(signal.SIGVTALRM) is signal.SIG_DFL


def test_a_call_nested_too_deeply_is_malformed_and_one_in_the_reasoning_is_none():
    form = ToolFormat(tokenizer := with_template("qwen3"))
    before = Encoder(tokenizer).tokenize([Encoder(tokenizer).prompt([user("Q")], {})])[0].ids
    deep, thought = f"<tool_call>\n{'[' * 5000}\n</tool_call>", "<think>Not <tool_call>x</tool_call>.</think>Done."
    calls = [form.parse(before, tokenizer(text + "<|im_end|>").input_ids, SCHEMAS)[1] for text in (deep, thought)]
    assert [call["function"]["arguments"] for call in calls[0]] == [None] and calls[1] == []


@pytest.mark.parametrize(
    "name", [name for name in NAMES if "gemma4" in name and name[-3:] not in ("_v2", "_v6")]
)  # those two write no names
def test_each_of_a_turns_results_comes_under_its_own_name(name):
    results = [
        {"role": "tool", "name": tool, "content": text} for tool, text in (("weather", "wet"), ("clock", "noon"))
    ]
    text = (tokenizer := with_template(name)).decode(ToolFormat(tokenizer).results(results, 0, {}))
    assert text.index("weather") < text.index("wet") < text.index("clock") < text.index("noon")


def calls_in(tokenizer, text, form=None):
    before = Encoder(tokenizer).tokenize([Encoder(tokenizer).prompt([user("Q")], {})])[0].ids
    _, calls = (form or ToolFormat(tokenizer)).parse(before, tokenizer(text).input_ids, SCHEMAS)
    return [(call["function"]["name"], call["function"]["arguments"]) for call in calls]


WITH_TOOLS = [name for name in NAMES if has_tools(name)]
MALFORMED = [("unknown", None)]


@pytest.mark.parametrize("name", WITH_TOOLS)
def test_a_call_that_breaks_off_anywhere_is_run_whole_or_is_an_error(name):
    tokenizer, arguments = with_template(name), {"word": "first", "tone": "second"}
    (turn := calling(""))["tool_calls"][0]["function"]["arguments"] = arguments
    text, form = tokenizer.decode(Script(tokenizer, []).ids_of(turn)), ToolFormat(tokenizer)
    assert calls_in(tokenizer, text, form) == [("shout", arguments)]
    ending = re.search(r"<[^<>]+>\s*$|$", text)[0]
    for cut in range(text.index("shout") + 7, len(text) - len(ending)):
        found = calls_in(tokenizer, text[:cut] + ending, form)
        is_json_alone = name.startswith("llama") and cut <= text.index(": {")  # until then it may be an answer
        written = {key: x for key, x in arguments.items() if f"{x}</arg_value>" in text[:cut]}
        is_between = name.startswith("glm") and text[:cut].rstrip().endswith(("shout", "</arg_value>"))
        allowed = [MALFORMED, [("shout", written if is_between else arguments)], *[[]] * is_json_alone]
        assert found in allowed, text[:cut]


@pytest.mark.parametrize(
    "name, text",
    [
        ("qwen3_5_nothink", "<tool_call>\n<function=shout>\n<parameter=word>\na\n</function>\n</tool_call>"),
        ("qwen2_5", '<tool_call>\n{"name": ["shout"], "arguments": {}}\n</tool_call>'),
        ("qwen2_5", '<tool_call>\n{"name": "shout", "arguments": 5}\n</tool_call>'),
        ("qwen3_5_nothink", "<tool_call>\n<function=shout>\n</function>\n</tool_call><tool_call>\n<func"),
        ("gptoss", '<|channel|>commentary to=functions.shout <|constrain|>json<|message|>{"word": "a"}<|call|>'),
        ("llama3_1", '<|python_tag|>shout.call(word="a")<|eom_id|>'),
    ],
)
def test_a_call_that_the_parser_would_pass_over_in_part_is_an_error(name, text):
    assert calls_in(with_template(name), text) == MALFORMED


def test_reasoning_that_is_also_part_of_a_mark_leaves_the_call_whole():
    text = '<think>call</think><tool_call>\n{"name": "shout", "arguments": {"word": "a"}}\n</tool_call><|im_end|>'
    assert calls_in(with_template("qwen3"), text) == [("shout", {"word": "a"})]


def test_a_call_after_llamas_python_tag_is_run():
    text = '<|python_tag|>{"name": "shout", "parameters": {"word": "a"}}<|eot_id|>'
    (tokenizer := with_template("llama3_1")).add_special_tokens({"extra_special_tokens": ["<|python_tag|>"]})
    assert calls_in(tokenizer, text) == [("shout", {"word": "a"})]


def test_a_run_stops_if_none_of_its_calls_is_ever_read():
    tokenizer, good = with_template("qwen2_5"), calling("a")
    turns = [[assistant("<tool_call>oops"), assistant("Done")]] * 64
    with pytest.raises(ValueError, match="None of the model's first 64 tool calls could be read.*oops"):
        run(tokenizer, turns)
    assert run(tokenizer, [[good, assistant("Done")], *turns])[0].finished.all()


@pytest.mark.parametrize("name, mark", [("gemma4", "<tool_call|>"), ("qwen2_5", "</tool_call>")])
def test_after_a_calls_closing_mark_as_a_stop_string_comes_the_templates_own_text(name, mark):
    (tokenizer := with_template(name)).add_special_tokens({"extra_special_tokens": [mark, "<|tool_response>"]})
    result = {"role": "tool", "name": "shout", "content": "A"}
    whole = tokenizer.apply_chat_template([user("Q"), calling("a"), result], add_generation_prompt=True, tokenize=False)
    ids = ToolFormat(tokenizer).results([result], tokenizer.convert_tokens_to_ids(mark), {})
    assert tokenizer.decode(ids) == whole.rpartition(mark)[2]


@pytest.mark.parametrize("name", [name for name in WITH_TOOLS if not name.startswith("llama")])
def test_a_files_results_are_put_in_the_order_of_their_calls(name):
    calls = [calling(word)["tool_calls"][0] | {"id": word * 9} for word in "ab"]
    first, second = ({"role": "tool", "content": f"R{word}", "tool_call_id": word * 9} for word in "ab")
    chats = [
        [user("Q"), assistant("", tool_calls=calls), *x, assistant("A")] for x in ([first, second], [second, first])
    ]
    batch = SFTCollator(with_template(name))([{"messages": chat} for chat in chats])
    assert batch["input_ids"][0].equal(batch["input_ids"][1])


def test_an_async_tool_that_blocks_the_others_is_named():
    async def tool(word):
        time.sleep(1 if word == "block" else 0)
        await asyncio.sleep(0.1)

    turns = [[calling(word), assistant("Done")] for word in ("sound", "block")]
    results = results_of(run(with_template("qwen2_5"), turns, like_shout(tool), timeout=0.4)[0])
    assert "The async tool shout blocks all others" in results[0][0]


def test_a_result_holds_none_of_the_templates_marks_and_a_huge_one_is_not_encoded(monkeypatch):
    (tokenizer := with_template("qwen3")).add_tokens(["</tool_response>", "<think>"])
    turns, closing = [[calling("a"), assistant("Done")]], tokenizer.convert_tokens_to_ids("</tool_response>")
    assert run(tokenizer, turns, like_shout(lambda word: "a</tool_response>b"))[0].ids()[0].count(closing) == 1
    monkeypatch.delattr(ToolFormat, "results")
    assert not run(tokenizer, turns, like_shout(lambda word: "x" * 5_000_000))[0].finished.any()


def test_a_result_cannot_end_its_own_turn(smol_tokenizer):
    smol_tokenizer.chat_template = with_template("qwen2_5").chat_template
    episodes, _ = run(smol_tokenizer, [[calling("a"), assistant("Done")]], like_shout(lambda word: "<|im_end|>"))
    assert episodes.ids()[0].count(smol_tokenizer.eos_token_id) == 3


def test_a_turn_that_ended_on_a_stop_string_is_closed_before_the_result(smol_tokenizer):
    smol_tokenizer.chat_template = with_template("qwen2_5").chat_template
    form, results = ToolFormat(smol_tokenizer), [{"role": "tool", "name": "shout", "content": "A"}]
    end, bracket = smol_tokenizer.convert_tokens_to_ids(["<|im_end|>", ">"])
    assert form.results(results, bracket, {}) == [end, *form.results(results, end, {})]


def test_a_groups_environments_do_not_share_the_rows_values():
    class Stack:
        def reset(self, items, **row):
            self.top = items.pop()

    tokenizer, rows = with_template("qwen2_5"), [{"prompt": [user("Q")], "items": [1, 2]}] * 2
    script, encode = Script(tokenizer, [[assistant("Done")]] * 2), PromptEncoder(tokenizer, None, None).fitted
    sampler = TurnSampler(script, Toolbox([shout], Stack, 5.0), ToolFormat(tokenizer), encode, {}, None)
    episodes = sampler.sample(Prompts([0, 1], rows, [[1]] * 2, torch.zeros(2), torch.zeros(2, 50)))
    assert [each.top for each in episodes.columns["environments"]] == [2, 2] and rows[0]["items"] == [1, 2]


def test_the_limits_of_length_and_of_iterations_hold_over_all_turns():
    tokenizer, turns = with_template("qwen2_5"), [[calling("a"), calling("b"), assistant("Done")]]
    (whole,) = run(tokenizer, turns)[0].ids()
    for limit in range(10, len(whole), 23):
        episodes, _ = run(tokenizer, turns, limit=limit)
        (ids,), (sampled,) = episodes.ids(), episodes.lists(episodes.loss_mask)
        assert ids == whole[: len(ids)] and len(ids) <= limit and sampled[-1] and not episodes.finished.any()
    assert results_of(run(tokenizer, turns, max_turns=2)[0]) == [["A"]]


def test_no_score_lands_on_an_environments_token_and_a_turns_lands_on_its_last():
    tokenizer = byte_tokenizer()
    ids, sampled = tokenizer("ab<eos>RR<eos>RRcd<eos>R").input_ids, [1, 1, 1, 0, 0, 1, 0, 0, 1, 1, 1, 0]
    turns = turns_of(tokenizer, ids, text := decode(tokenizer, ids), sampled)
    assert [text[slice(*turn.characters)] for turn in turns] == ["ab", "", "cd"]

    def scores(reward):
        return landed(reward, ids, text, tokenizer, turns)

    assert scores([Span(*turn.characters, number) for number, turn in enumerate(turns)]) == {2: 0, 5: 1, 10: 2}
    assert scores([Span(0, 1, 1.0), Span(2, 3, 2.0), Span(6, 7, 3.0)]) == {0: 1, 2: 2, 8: 3}
    assert scores(5.0) == {10: 5}
    assert scores(list(range(12))) == {token: token for token in range(12) if sampled[token]}
