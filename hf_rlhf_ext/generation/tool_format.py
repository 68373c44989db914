"""A chat template's part in an episode with tools: parsing the model's calls, and encoding their results."""

import copy
import re
from collections.abc import Mapping
from os.path import commonprefix
from typing import Any

from transformers import PreTrainedTokenizerBase
from trl.chat_template_utils import (
    add_response_schema,
    get_training_chat_template,
    is_chat_template_prefix_preserving,
    supports_tool_calling,
)

from ..data.messages import reasoning_of, turn
from ..errors import RewardError
from ..records import Message
from .replies import ChatFormat, ToolSchema, parsed

_MALFORMED_CALL = {"type": "function", "function": {"name": "unknown", "arguments": None}}
_ANY_CALL_MARKER = r"<[^<>\s]*(?:tool.call|python_tag)[^<>\s]*>|<\|call\|>"
"""The tokens around a call in the common templates. A model may use another family's than its template does."""
_MOST_UNREAD_CALLS = 64
"""If none of so many first calls can be parsed, the model and the template disagree on the syntax."""


class ToolFormat(ChatFormat):
    """Reads and writes the turns of an episode in which tools answer the model.

    TRL's parser reads the calls. It is lenient with a call that breaks off, so this class also checks that each call
    is complete, with the patterns of the tokenizer's `response_template`.
    """

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        if not tokenizer.chat_template or not supports_tool_calling(tokenizer):
            raise ValueError(
                f"The chat template of {tokenizer.name_or_path or 'the tokenizer'} has no tool calls. Set "
                "tokenizer.chat_template to one that has, and teach the model its form by SFT."
            )
        super().__init__(tokenizer if tokenizer.response_template else add_response_schema(copy.copy(tokenizer)))
        # Some templates render a turn differently once another follows it. TRL has variants of them that do not.
        is_prefix_preserving = is_chat_template_prefix_preserving(tokenizer)
        self._template = None if is_prefix_preserving else get_training_chat_template(tokenizer)

        syntax = self.tokenizer.response_template["fields"].get("tool_calls", {})
        opening = syntax.get("open_pattern") or re.escape(syntax.get("open", ""))
        self._closing_pattern = syntax.get("close_pattern") or re.escape(syntax.get("close", ""))
        self._attempt_pattern = f"{opening}|{_ANY_CALL_MARKER}" if opening else _ANY_CALL_MARKER
        self._call_pattern = f"(?s)(?:{opening})(?P<inside>.*?)(?:{self._closing_pattern})"
        # Only templates that write each argument as an XML element, such as <parameter=a>1</parameter>, have this.
        argument = syntax.get("content_args", {}).get("tag_pattern", "")
        self._argument_pattern = argument if argument.startswith("<") else None

        self._has_read_a_call = False
        self._unread_calls = 0

    def parse(self, context_ids: list[int], ids: list[int], schemas: list[ToolSchema]) -> tuple[Message, list[Message]]:
        """The model's turn `ids` as a message, and the tool calls to run.

        If any call in the turn is malformed, none is run: the result is then one call with None for its arguments.
        With no `schemas`, as for a turn that was cut off, a malformed call is ignored.
        """
        message = parsed(self.tokenizer, ids, context_ids, schemas)
        calls = message.get("tool_calls") or []
        text = self.tokenizer.decode(ids).replace(reasoning_of(message), "", 1)  # a call in the reasoning is no call
        # The parser leaves a call that it cannot read in the message's content.
        has_unparsed_call = re.search(self._attempt_pattern, message["content"].replace("<|python_tag|>", ""))
        if calls and self._are_complete(calls, text) and not has_unparsed_call:
            self._has_read_a_call = True
            return message, calls

        has_tried = calls or re.search(self._attempt_pattern, text.rpartition("</think>")[2])
        if not (schemas and has_tried):
            return message, []
        self._unread_calls += 1
        if self._unread_calls >= _MOST_UNREAD_CALLS and not self._has_read_a_call:
            raise RewardError(
                f"None of the model's first {self._unread_calls} tool calls could be read; the last is "
                f"{text[-200:]!r}. Teach it the template's form by SFT, or set a tokenizer.response_template that "
                "reads its own."
            )
        return message, [_MALFORMED_CALL]

    def _are_complete(self, calls: list[Message], text: str) -> bool:
        """The parser accepts a call that was never closed, and skips an argument that was not."""
        functions = [call["function"] for call in calls]
        if not all(isinstance(each["name"], str) and isinstance(each["arguments"], dict) for each in functions):
            return False
        if self._argument_pattern is None:
            return len(re.findall(self._closing_pattern, text)) >= len(calls)

        bodies = [match["inside"] for match in re.finditer(self._call_pattern, text)]
        argument_opening = self._argument_pattern.partition("(")[0]  # the literal text before the first group
        arguments_opened = sum(body.count(argument_opening) for body in bodies)
        arguments_parsed = sum(len(function["arguments"]) for function in functions)
        # A call's body may hold only whole arguments, closing tags and white space.
        has_stray_text = any(re.sub(rf"(?s){self._argument_pattern}|</\w+>|\s", "", body) for body in bodies)
        return len(bodies) == len(calls) and arguments_opened == arguments_parsed and not has_stray_text

    def results(self, results: list[Message], last_id: int, settings: Mapping[str, Any]) -> list[int]:
        """The tokens between the model's turn and its next. `results` has a message for each call."""
        # A template may look up a result's name by the id of its call, so the stand-in chat has matching calls.
        calls = []
        answers = []
        for index, result in enumerate(results):
            call_id = f"{index:09}"  # Mistral's templates demand nine characters
            name = self.escape(result["name"])
            calls.append({"id": call_id, "type": "function", "function": {"name": name, "arguments": {}}})
            answers.append(result | {"name": name, "content": self.escape(result["content"]), "tool_call_id": call_id})
        question = turn("user", "Q")
        calling_turn = turn("assistant", "") | {"tool_calls": calls}

        options = {"tokenize": False, "chat_template": self._template, **settings}
        through_question = self.tokenizer.apply_chat_template([question], **options).rstrip()
        through_calls = self.tokenizer.apply_chat_template([question, calling_turn], **options).rstrip()
        whole = self.tokenizer.apply_chat_template(
            [question, calling_turn, *answers], add_generation_prompt=True, **options
        )
        if not whole.startswith(through_calls):
            raise ValueError("The chat template rewrites a tool call once its result follows, so none can be added.")

        rendered_turn = through_calls[len(commonprefix([through_question, through_calls])) :]
        text = self._rest_of_turn(rendered_turn, last_id) + whole[len(through_calls) :]
        ids = self.tokenizer(text, add_special_tokens=False)["input_ids"]
        return ids[1:] if ids[:1] == [last_id] else ids  # some models end a turn with the token that opens the next

    def _rest_of_turn(self, rendered_turn: str, last_id: int) -> str:
        """What the template writes at the end of a calling turn, and the model has not, as after a stop string."""
        last_token = self.tokenizer.decode([last_id])
        if last_token in self._control_tokens and last_token in rendered_turn:
            return rendered_turn.rpartition(last_token)[2]
        if last_token in self._special_tokens:
            return ""
        return next((token for token in self._special_tokens if rendered_turn.endswith(token)), "")
