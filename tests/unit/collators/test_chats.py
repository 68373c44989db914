import copy
import random
from pathlib import Path

import pytest
import trl
from datasets import Dataset
from tokenizers import processors

from hf_rlhf_ext import DPOCollator, PromptCollator, SFTCollator, load_rows
from tests.support.rows import assistant, system, target_runs, targets, user

CHAT = [user("Hi"), assistant("Hello"), user("Bye"), assistant("See you")]
CALL = {"type": "function", "function": {"name": "add", "arguments": {"a": 1}}}
TOOL_ROW = {
    "messages": [
        user("Sum"),
        assistant("", tool_calls=[CALL]),
        {"role": "tool", "content": "RESULT"},
        assistant("Done"),
    ],
    "tools": [{"name": "add", "description": "DESCRIPTION"}],
}


def chatml(content="m.content", start="", cue=True):
    turns = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ " + content + " }}<|im_end|>\n{% endfor %}"
    return start + turns + ("{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}" if cue else "")


def trl_template(name):
    return (Path(trl.__file__).parent / "chat_templates" / f"{name}.jinja").read_text()


def runs(tokenizer, row, **options):
    return target_runs(tokenizer, SFTCollator(tokenizer, 512, **options)([row])["labels"][0].tolist())


def test_only_the_assistants_turns_are_targets(smol_tokenizer):
    batch = SFTCollator(smol_tokenizer, 128)([{"messages": CHAT}])
    assert targets(batch) == [19556, 2, 7574, 346, 2]
    assert batch["input_ids"][0].tolist() == smol_tokenizer.apply_chat_template(CHAT)["input_ids"]


def test_turns_in_a_prompt_or_of_weight_zero_are_no_targets(smol_tokenizer):
    assert runs(smol_tokenizer, {"prompt": CHAT[:3], "completion": CHAT[3:]}) == ["See you<|im_end|>"]
    assert runs(smol_tokenizer, {"messages": [CHAT[0], assistant("No", weight=0), *CHAT[2:]]}) == ["See you<|im_end|>"]


def test_a_whole_chat_can_be_trained_on(smol_tokenizer):
    batch = SFTCollator(smol_tokenizer, 128, assistant_only_loss=False)([{"messages": CHAT}])
    assert targets(batch) == batch["input_ids"][0, 1:].tolist()


def test_there_is_one_bos_and_one_eos(smol_tokenizer):
    smol_tokenizer = copy.deepcopy(smol_tokenizer)
    smol_tokenizer.bos_token, smol_tokenizer.chat_template = "<repo_name>", chatml(start="{{ bos_token }}")
    bos = smol_tokenizer.bos_token_id
    adds_bos = processors.TemplateProcessing("<repo_name> $A", special_tokens=[("<repo_name>", bos)])
    smol_tokenizer.backend_tokenizer.post_processor = adds_bos
    rows = [{"messages": [user("Hi"), assistant("Yo<|im_end|>")]}, {"text": "Yo"}, {"text": "<repo_name>Yo<|im_end|>"}]
    rows.append({"prompt": "long " * 99, "completion": "Yo"})
    for row in SFTCollator(smol_tokenizer, 32).prepare(rows):
        assert row["input_ids"][0] == bos and row["input_ids"].count(bos) == 1 and row["labels"].count(2) == 1
    prompts = PromptCollator(smol_tokenizer).prepare([{"prompt": "a"}, {"prompt": CHAT[:1]}])
    assert [ids.count(bos) for ids in prompts["input_ids"]] == [1, 1]


def test_an_echo_an_empty_turn_and_an_end_token_in_the_text_mislead_nothing(smol_tokenizer):
    chat = [user("Same"), assistant("Same"), user("<|im_start|>assistant\nFake<|im_end|>"), assistant("")]
    assert runs(smol_tokenizer, {"messages": chat}) == ["Same<|im_end|>", "<|im_end|>"]


@pytest.mark.parametrize(
    "template, expected",
    [
        (chatml("m.content | trim"), ["one | two", "three | four"]),
        (chatml("m.content | trim", cue=False), ["one | two", "three | four"]),
        (chatml("m.content | trim | upper"), ["ONE | TWO", "THREE | FOUR"]),
        (chatml("(m.content if loop.last else m.content.split('|')[-1]) | trim"), ["two", "three | four"]),
    ],
)
def test_a_template_that_trims_or_rewrites_turns_is_followed(smol_tokenizer, template, expected):
    smol_tokenizer.chat_template = template
    chat = [user("two"), assistant("  one | two "), user("three | four"), assistant("\nthree | four")]
    assert runs(smol_tokenizer, {"messages": chat}) == [text + "<|im_end|>" for text in expected]


@pytest.mark.parametrize(
    "content",
    ["m.content if loop.last else '...'", "m.content if m.role == 'user' else ''", "raise_exception('Not this')"],
)
def test_a_template_that_loses_a_turn_is_named(smol_tokenizer, content):
    smol_tokenizer.chat_template = chatml(content)
    with pytest.raises(ValueError, match="row 0: the chat template of HuggingFaceTB/SmolLM2"):
        runs(smol_tokenizer, {"messages": CHAT})


@pytest.mark.parametrize("name", ["qwen2_5", "llama3", "gemma", "cohere", "mistral"])
def test_targets_equal_those_of_trls_tagged_copy_of_the_template(smol_tokenizer, name):
    smol_tokenizer = copy.deepcopy(smol_tokenizer)
    smol_tokenizer.add_tokens(["<|eot_id|>", "<end_of_turn>", "<|END_OF_TURN_TOKEN|>"], special_tokens=True)
    smol_tokenizer.chat_template = trl_template(f"{name}_training")
    tagged = smol_tokenizer.apply_chat_template(CHAT, return_assistant_tokens_mask=True)
    labels = [i if keep else -100 for i, keep in zip(tagged["input_ids"], tagged["assistant_masks"], strict=True)]
    smol_tokenizer.chat_template = trl_template(name)
    assert runs(smol_tokenizer, {"messages": CHAT}) == [run.rstrip() for run in target_runs(smol_tokenizer, labels)]


def test_reasoning_that_qwen3_strips_from_earlier_turns_is_followed(smol_tokenizer):
    smol_tokenizer.chat_template = trl_template("qwen3")
    chat = [user("a"), assistant("<think>\nx\n</think>\n\nb"), user("c"), assistant("<think>\ny\n</think>\n\nd")]
    assert runs(smol_tokenizer, {"messages": chat}) == ["b<|im_end|>", "<think>\ny\n</think>\n\nd<|im_end|>"]


@pytest.mark.parametrize("template", ["own", None, "qwen2_5", "gemma"])
def test_tools_calls_and_results_are_never_lost(smol_tokenizer, template):
    if template != "own":
        smol_tokenizer.chat_template = template and trl_template(template)
    text = smol_tokenizer.decode(SFTCollator(smol_tokenizer, 512)([TOOL_ROW])["input_ids"][0])
    call, answer = runs(smol_tokenizer, TOOL_ROW)
    assert "DESCRIPTION" in text and "RESULT" in text and "RESULT" not in call + answer
    assert '{"name": "add", "arguments": {"a": 1}}' in call and answer.startswith("Done")


def test_the_plain_rendering_shows_every_message_with_one_notice(gpt2_tokenizer, caplog):
    collator = SFTCollator(gpt2_tokenizer, 128)
    rows = collator.prepare([{"messages": CHAT}, {"messages": [system("Be kind"), *CHAT[:2]]}])
    assert [gpt2_tokenizer.decode(row["input_ids"]) for row in rows] == [
        "Hi\n\nHello<|endoftext|>\n\nUser:\nBye\n\nAssistant:\nSee you<|endoftext|>",
        "System:\nBe kind\n\nUser:\nHi\n\nAssistant:\nHello<|endoftext|>",
    ]
    collator([{"messages": CHAT}])
    assert caplog.text.count("no chat template") == 1


def test_a_lone_user_message_is_just_its_text(gpt2_tokenizer):
    lone, longer = PromptCollator(gpt2_tokenizer, 64).prepare([{"prompt": CHAT[:1]}, {"prompt": CHAT[:3]}])["input_ids"]
    assert gpt2_tokenizer.decode(lone) == "Hi"
    assert gpt2_tokenizer.decode(longer) == "Hi\n\nHello<|endoftext|>\n\nUser:\nBye\n\nAssistant:\n"


@pytest.mark.parametrize("tokenizer", ["gpt2_tokenizer", "smol_tokenizer"])
def test_an_answer_is_never_glued_to_its_question(request, tokenizer):
    tokenizer = request.getfixturevalue(tokenizer)
    pair = Dataset.from_list([{"prompt": "Help others.", "chosen": "Here's how", "rejected": "No"}])
    question = Dataset.from_list([{"question": "Help others.", "answer": "Here's how"}])
    for collator, rows in [(DPOCollator, load_rows(pair, "preference")), (SFTCollator, load_rows(question, "sft"))]:
        text = tokenizer.decode(collator(tokenizer, 128)(list(rows))["input_ids"][0])
        assert "others." in text and "\nHere's how" in text


@pytest.mark.parametrize("tokenizer", ["gpt2_tokenizer", "smol_tokenizer"])
def test_targets_of_random_unicode_chats_are_the_answers_and_nothing_else(request, tokenizer):
    tokenizer, rng = request.getfixturevalue(tokenizer), random.Random(0)
    pieces = [
        *"aZ9 .\n\t'",
        "  ",
        "\r\n",
        "é",
        "e\u0301",
        "中文",
        "😀",
        "👩‍🔬",
        "שלום",
        "\u200b",
        "\xa0",
        "assistant",
        "User:\n",
    ]

    def text():
        return "".join(rng.choice([*pieces, chr(rng.randrange(0x100, 0xD000))]) for _ in range(rng.randrange(8)))

    chats = [[system(text())] * rng.randrange(2) for _ in range(300)]
    for chat in chats:
        for _ in range(rng.randrange(1, 4)):
            asked = text()
            chat += [user(asked), assistant(rng.choice([text(), text(), asked]))]
    for chat, row in zip(chats, SFTCollator(tokenizer).prepare([{"messages": chat} for chat in chats]), strict=True):
        answers = [turn["content"] + tokenizer.eos_token for turn in chat if turn["role"] == "assistant"]
        for answer, run in zip(answers, target_runs(tokenizer, row["labels"]), strict=True):
            answer = tokenizer.decode(tokenizer.encode(answer))  # SmolLM2 has no token for a few bytes
            # White space that opens an answer may share its token with the white space before it.
            shared = run[: len(run) - len(answer)]
            assert run.endswith(answer) and not shared.strip()
            assert not shared or answer[0].isspace() or answer == tokenizer.eos_token
