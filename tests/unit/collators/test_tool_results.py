"""Each tool result reaches the model as the answer to its own call, however the file links the two."""

import re

import pytest

from hf_rlhf_ext import DPOCollator, PromptCollator, SFTCollator
from tests.support.rows import assistant, user
from tests.unit.collators.test_every_template import NAMES, TOOLS, calling, result, with_template


def without(message, *keys):
    message = {key: value for key, value in message.items() if key not in keys}
    if "tool_calls" in message:
        message["tool_calls"] = [without(call, *keys) for call in message["tool_calls"]]
    return message


CALLS = without(calling(1, 2), "id")
NAMED = [without(result(n), "tool_call_id") for n in (1, 2)]
LINKS = {
    "names": [CALLS, *NAMED],
    "names, reversed": [CALLS, *reversed(NAMED)],
    "names, and calls with ids": [calling(1, 2), *reversed(NAMED)],
    "ids, reversed": [calling(1, 2), without(result(2), "name"), without(result(1), "name")],
    "order": [CALLS, *(without(message, "name") for message in NAMED)],
    "one id for all": [
        CALLS | {"tool_calls": [call | {"id": ""} for call in CALLS["tool_calls"]]},
        *(message | {"tool_call_id": ""} for message in NAMED),
    ],
    "a message for each call": [without(calling(1), "id"), without(calling(2), "id"), *NAMED],
}


def rendered(collator, row):
    text = collator.tokenizer.decode(collator([row | {"tools": TOOLS}])["input_ids"][0])
    return text.replace("call00001", "1" * 9).replace("call00002", "2" * 9)


@pytest.mark.parametrize("name", [name for name in NAMES if not name.startswith("llama3_")])
def test_every_way_to_link_results_gives_the_text_that_ids_and_names_give(name):
    collator = SFTCollator(with_template(name))
    expected = rendered(collator, {"messages": [user("U1"), calling(1, 2), result(1), result(2), assistant("A2")]})
    for link, turns in LINKS.items():
        assert rendered(collator, {"messages": [user("U1"), *turns, assistant("A2")]}) == expected, link


@pytest.mark.parametrize(
    "name, pattern", [("gemma4", r"response:(f\d)\{[^}]*(R\d)"), ("gptoss", r"functions\.(f\d) to=assistant[^R]*(R\d)")]
)
def test_each_result_stands_under_its_own_name_in_every_kind_of_row(name, pattern):
    tokenizer, prompt = with_template(name), [user("U1"), *LINKS["names, reversed"]]
    texts = [
        rendered(SFTCollator(tokenizer), {"messages": [*prompt, assistant("A2")]}),
        rendered(PromptCollator(tokenizer), {"prompt": prompt}),
        rendered(
            DPOCollator(tokenizer), {"prompt": prompt, "chosen": [assistant("A2")], "rejected": [assistant("A3")]}
        ),
    ]
    for text in texts:
        assert re.findall(pattern, text) == [("f1", "R1"), ("f2", "R2")]


def test_made_up_ids_are_not_written_where_a_template_can_do_without():
    tokenizer = with_template("qwen2_5")
    tokenizer.chat_template = tokenizer.chat_template.replace(
        "'\\n<tool_response>\\n'", "'\\n<tool_response>\\n' + message.get('tool_call_id', '')"
    )
    for turns, has_ids in ((LINKS["names"], False), (LINKS["ids, reversed"], True)):
        assert ("1" * 9 in rendered(PromptCollator(tokenizer), {"prompt": [user("U1"), *turns]})) == has_ids
