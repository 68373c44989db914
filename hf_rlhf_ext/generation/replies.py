"""A chat template's part in an episode: parsing the model's turn, and encoding the environment's reply to it.

Rendering the whole chat again after each turn would re-encode what the model sampled, and many templates rewrite
earlier turns. So a reply's tokens are cut out of the rendering of a small stand-in chat, and appended to the episode.
"""

import copy
import re
from collections.abc import Mapping
from typing import Any

from transformers import PreTrainedTokenizerBase
from trl.chat_template_utils import add_response_schema, parse_response

from ..data.encoding import Encoder
from ..data.messages import turn
from ..records import Message, Row
from ..rewards.alignment import decode

ToolSchema = dict[str, Any]
"""A tool's JSON schema, as `transformers.utils.get_json_schema` gives it."""

# Contents for the stand-in chat, which no template writes by itself.
_ANSWER = "ZQX7ANSWER7XQZ"
_REPLY = "ZQX7REPLY7XQZ"


def template_settings(run_settings: Mapping[str, Any], row: Row) -> dict[str, Any]:
    """The chat template's keyword arguments for every turn of a row: the run's, overridden by the row's.

    A None is no setting. Arrow gives each row the keys of all other rows, with None for their values.
    """
    row_settings = row.get("chat_template_kwargs") or {}
    return {**run_settings, **{key: value for key, value in row_settings.items() if value is not None}}


def response_parser(tokenizer: PreTrainedTokenizerBase) -> PreTrainedTokenizerBase | None:
    """A tokenizer that can parse the model's turns into messages; or None if a turn's text will do as its content.

    As under TRL, a tokenizer with a `response_template` parses. One without gets TRL's template if special tokens mark
    its reasoning: decoded text has no special tokens, so the reasoning and the answer would run together.
    """
    if getattr(tokenizer, "response_template", None) is not None:
        return tokenizer
    try:
        parser = add_response_schema(copy.copy(tokenizer))
    except ValueError:  # TRL does not know this chat template
        return None
    fields = parser.response_template["fields"]
    reasoning_opening = "".join(fields.get(name, {}).get("open", "") for name in ("thinking", "reasoning_content"))
    special_tokens = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
    return parser if any(token in reasoning_opening for token in special_tokens) else None


def parsed(
    parser: PreTrainedTokenizerBase, ids: list[int], context_ids: list[int], schemas: list[ToolSchema] | None = None
) -> Message:
    """The model's turn `ids`, which followed `context_ids`, as a message. A turn that nests too deeply stays text."""
    try:
        return parse_response(parser, ids, prefix=context_ids, tools=schemas)
    except RecursionError:
        return turn("assistant", decode(parser, ids))


class ChatFormat:
    """Reads and writes the turns of an episode in which the environment speaks as the user.

    Attributes:
        longest_token: The most characters in a token. It shows that a huge reply cannot fit, before any encoding.
    """

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self.tokenizer = tokenizer
        self.longest_token = max(map(len, tokenizer.get_vocab()))
        self._parser = response_parser(tokenizer)
        self._encoder = Encoder(tokenizer)
        added = tokenizer.added_tokens_decoder.values()
        self._special_tokens = [token.content for token in added if token.special]
        # Some tokens that structure a chat, such as </tool_response>, are not flagged as special.
        self._control_tokens = [x.content for x in added if x.special or re.fullmatch(r"<.+>|\[.+\]", x.content)]

    def parse(self, context_ids: list[int], ids: list[int], schemas: list[ToolSchema]) -> tuple[Message, list[Message]]:
        """The model's turn `ids` as a message, and the tool calls to run. In this format there are no calls."""
        if self._parser is None:
            return turn("assistant", decode(self.tokenizer, ids)), []
        return parsed(self._parser, ids, context_ids), []

    def results(self, results: list[Message], last_id: int, settings: Mapping[str, Any]) -> list[int]:
        """The tokens between the model's turn and its next.

        Args:
            results: The environment's reply.
            last_id: The token with which the model ended its turn.
            settings: Keyword arguments for the chat template.
        """

        def text_after_answer(reply: str) -> str:
            chat = [turn("user", "Q"), turn("assistant", _ANSWER), turn("user", reply)]
            return self._encoder.prompt(chat, {"chat_template_kwargs": settings}).text.partition(_ANSWER)[2]

        between_turns, found, _ = text_after_answer(_REPLY).partition(_REPLY)
        if not found:
            raise ValueError("The chat template drops an earlier answer, so an episode cannot have several turns.")
        text = text_after_answer(self.escape(results[0]["content"]))

        # The text starts with the template's end-of-turn token. Leave that out if the model has sampled it, or has
        # ended its turn with another special token.
        if end_of_turn := re.match(r"\s*(<[^<>\s]+>)", between_turns):
            last_token = self.tokenizer.decode([last_id])
            are_both_special = last_token in self._special_tokens and end_of_turn[1] in self._special_tokens
            if last_token == end_of_turn[1] or are_both_special:
                text = text[end_of_turn.end() :]
        return self.tokenizer(text, add_special_tokens=False)["input_ids"]

    def escape(self, content: str) -> str:
        """Put a space into each control token in `content`, so a reply cannot end its turn and pose as another."""
        for token in self._control_tokens:
            content = content.replace(token, f"{token[0]} {token[1:]}")
        return content.encode(errors="replace").decode()  # a tokenizer refuses a lone surrogate
