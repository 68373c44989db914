"""A chat template's part in an episode: reading the model's turn, and writing what follows it."""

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
    parse_response,
    supports_tool_calling,
)

from ..data.encoding import Encoder
from ..data.messages import reasoning_of, turn
from ..records import Message, Row
from ..rewards.protocol import RewardError, decode

_MALFORMED = {"type": "function", "function": {"name": "unknown", "arguments": None}}
_MARK_OF_A_CALL = r"<[^<>\s]*(?:tool.call|python_tag)[^<>\s]*>|<\|call\|>"
_MOST_UNREAD_CALLS = 64
_ANSWER, _REPLY = "ZQX7ANSWER7XQZ", "ZQX7REPLY7XQZ"


def template_settings(run_settings: Mapping[str, Any], row: Row) -> dict[str, Any]:
    """The chat template's keyword arguments for every turn of a row: the run's, overridden by the row's.

    A None is no setting. Arrow gives each row the keys of all other rows, with None for their values.
    """
    row_settings = row.get("chat_template_kwargs") or {}
    return {**run_settings, **{key: value for key, value in row_settings.items() if value is not None}}


def response_parser(tokenizer: PreTrainedTokenizerBase) -> Any:
    """A tokenizer that parses a reply into a message, or None where the reply's text is the message's content.

    As under TRL, that is one with a `response_template`. It gets TRL's where special tokens mark its reasoning: the
    text has none of those, so reasoning and answer would run together.
    """
    if getattr(tokenizer, "response_template", None) is not None:
        return tokenizer
    try:
        parser = add_response_schema(copy.copy(tokenizer))
    except ValueError:  # a template that TRL does not know
        return None
    fields = parser.response_template["fields"]
    opening = "".join(fields.get(name, {}).get("open", "") for name in ("thinking", "reasoning_content"))
    special = (token.content for token in tokenizer.added_tokens_decoder.values() if token.special)
    return parser if any(token in opening for token in special) else None


def parsed(tokenizer: Any, ids: list[int], before: list[int], schemas: list[dict[str, Any]] | None = None) -> Message:
    """A turn as a message. One that is nested too deeply to read is plain text."""
    try:
        return parse_response(tokenizer, ids, prefix=before, tools=schemas)
    except RecursionError:
        return turn("assistant", decode(tokenizer, ids))


class ChatFormat:
    """For an environment that speaks as the user."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self.tokenizer, self._parser, self._encoder = tokenizer, response_parser(tokenizer), Encoder(tokenizer)
        added = tokenizer.added_tokens_decoder.values()
        self._special = [token.content for token in added if token.special]
        self._marks = [x.content for x in added if x.special or re.fullmatch(r"<.+>|\[.+\]", x.content)]
        self.longest_token = max(map(len, tokenizer.get_vocab()))

    def parse(self, before: list[int], ids: list[int], schemas: list[dict[str, Any]]) -> tuple[Message, list[Message]]:
        """A turn as a message, and the calls to answer."""
        if self._parser is None:
            return turn("assistant", decode(self.tokenizer, ids)), []
        return parsed(self._parser, ids, before), []

    def results(self, results: list[Message], last_id: int, options: Mapping[str, Any]) -> list[int]:
        """The tokens between a turn that ended in `last_id` and the next. Nothing that was sampled is encoded again."""

        def after_an_answer(reply: str) -> str:
            chat = [turn("user", "Q"), turn("assistant", _ANSWER), turn("user", reply)]
            return self._encoder.prompt(chat, {"chat_template_kwargs": options}).text.partition(_ANSWER)[2]

        between, found, _ = after_an_answer(_REPLY).partition(_REPLY)
        if not found:
            raise ValueError("The chat template drops an earlier answer, so an episode cannot have several turns.")
        last, text = self.tokenizer.decode([last_id]), after_an_answer(self.as_text(results[0]["content"]))
        end = re.match(r"\s*(<[^<>\s]+>)", between)
        is_closed = end and (last == end[1] or last in self._special and end[1] in self._special)
        return self.tokenizer(text[end.end() if end and is_closed else 0 :], add_special_tokens=False)["input_ids"]

    def as_text(self, content: str) -> str:
        """A reply must not be able to end its turn and speak as another."""
        for token in self._marks:
            content = content.replace(token, f"{token[0]} {token[1:]}")
        return content.encode(errors="replace").decode()


class ToolFormat(ChatFormat):
    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        if not tokenizer.chat_template or not supports_tool_calling(tokenizer):
            raise ValueError(
                f"The chat template of {tokenizer.name_or_path or 'the tokenizer'} has no tool calls. Set "
                "tokenizer.chat_template to one that has, and teach the model its form by SFT."
            )
        super().__init__(tokenizer if tokenizer.response_template else add_response_schema(copy.copy(tokenizer)))
        is_stable = is_chat_template_prefix_preserving(tokenizer)
        self.template = None if is_stable else get_training_chat_template(tokenizer)
        marks = self.tokenizer.response_template["fields"].get("tool_calls", {})
        opening, self._closing = (marks.get(f"{x}_pattern") or re.escape(marks.get(x, "")) for x in ("open", "close"))
        self._attempt = "|".join(filter(None, [opening, _MARK_OF_A_CALL]))
        argument = marks.get("content_args", {}).get("tag_pattern", "")
        self._call = f"(?s)(?:{opening})(?P<inside>.*?)(?:{self._closing})"
        self._argument = argument * (argument[:1] == "<")
        self._read = self._unread = 0

    def parse(self, before: list[int], ids: list[int], schemas: list[dict[str, Any]]) -> tuple[Message, list[Message]]:
        """If any of a turn's calls cannot be read whole, it has one call, with None for its arguments.

        Without `schemas`, as for a turn that was cut off, no call is held against the model.
        """
        message, text = parsed(self.tokenizer, ids, before, schemas), self.tokenizer.decode(ids)
        calls, said = message.get("tool_calls") or [], text.replace(reasoning_of(message), "", 1)
        beside = message["content"].replace("<|python_tag|>", "")
        if calls and self._are_whole(calls, said) and not re.search(self._attempt, beside):
            self._read += 1
            return message, calls
        if not (schemas and (calls or re.search(self._attempt, said.rpartition("</think>")[2]))):
            return message, []
        self._unread += 1
        if self._unread >= _MOST_UNREAD_CALLS and not self._read:
            raise RewardError(
                f"None of the model's first {self._unread} tool calls could be read; the last is {said[-200:]!r}. "
                "Teach it the template's form by SFT, or set a tokenizer.response_template that reads its own."
            )
        return message, [_MALFORMED]

    def _are_whole(self, calls: list[Message], said: str) -> bool:
        """The parser takes a call that was never closed, and passes over an argument that was not."""
        functions = [call["function"] for call in calls]
        if not all(isinstance(each["name"], str) and isinstance(each["arguments"], dict) for each in functions):
            return False
        if not self._argument:
            return len(re.findall(self._closing, said)) >= len(calls)
        insides = [match["inside"] for match in re.finditer(self._call, said)]
        begun = sum(inside.count(self._argument.partition("(")[0]) for inside in insides)
        has_strays = any(re.sub(rf"(?s){self._argument}|</\w+>|\s", "", inside) for inside in insides)
        return (
            len(insides) == len(calls) and begun == sum(len(each["arguments"]) for each in functions) and not has_strays
        )

    def results(self, results: list[Message], last_id: int, options: Mapping[str, Any]) -> list[int]:
        # A template may look a result's name up by its call's id.
        results = [
            x | {"name": self.as_text(x["name"]), "content": self.as_text(x["content"]), "tool_call_id": f"{i:09}"}
            for i, x in enumerate(results)
        ]
        calls = [
            {"id": x["tool_call_id"], "type": "function", "function": {"name": x["name"], "arguments": {}}}
            for x in results
        ]
        chat = [turn("user", "Q"), turn("assistant", "") | {"tool_calls": calls}]
        settings = {"tokenize": False, "chat_template": self.template, **options}
        asked, before = (self.tokenizer.apply_chat_template(part, **settings).rstrip() for part in (chat[:1], chat))
        whole = self.tokenizer.apply_chat_template([*chat, *results], add_generation_prompt=True, **settings)
        if not whole.startswith(before):
            raise ValueError("The chat template rewrites a tool call once its result follows, so none can be added.")
        # A turn that ended on a stop string has yet to be closed.
        last, own = self.tokenizer.decode([last_id]), before[len(commonprefix([asked, before])) :]
        closing = next((token for token in self._special if last not in self._special and own.endswith(token)), "")
        closing = own.rpartition(last)[2] if last in self._marks and last in own else closing
        ids = self.tokenizer(closing + whole[len(before) :], add_special_tokens=False)["input_ids"]
        return ids[1:] if ids[:1] == [last_id] else ids  # some models end a turn with the token that opens the next
