"""Reading a model's tool calls from its tokens, and writing their results as tokens."""

import copy
import re
from collections.abc import Mapping
from typing import Any

from transformers import PreTrainedTokenizerBase
from trl.chat_template_utils import (
    add_response_schema,
    get_training_chat_template,
    is_chat_template_prefix_preserving,
    parse_response,
    supports_tool_calling,
)

from ..records import Message

_MALFORMED = {"type": "function", "function": {"name": "unknown", "arguments": None}}


class ToolFormat:
    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        if not tokenizer.chat_template or not supports_tool_calling(tokenizer):
            raise ValueError(
                f"The chat template of {tokenizer.name_or_path or 'the tokenizer'} has no tool calls. Set "
                "tokenizer.chat_template to one that has, and teach the model its form by SFT."
            )
        self.tokenizer = tokenizer if tokenizer.response_template else add_response_schema(copy.copy(tokenizer))
        is_stable = is_chat_template_prefix_preserving(tokenizer)
        self.template = None if is_stable else get_training_chat_template(tokenizer)
        marks = self.tokenizer.response_template["fields"].get("tool_calls", {})
        self._opening = marks.get("open_pattern") or re.escape(marks.get("open", ""))
        self._special = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]

    def parse(self, before: list[int], ids: list[int], schemas: list[dict[str, Any]]) -> tuple[Message, list[Message]]:
        """A turn as a message, and the calls to answer. A call that cannot be read has None for its arguments."""
        message = parse_response(self.tokenizer, ids, prefix=before, tools=schemas)
        if calls := message.get("tool_calls"):
            return message, calls
        was_meant = self._opening and re.search(self._opening, self.tokenizer.decode(ids))
        return message, [_MALFORMED] if was_meant else []

    def results(self, results: list[Message], last_id: int, options: Mapping[str, Any]) -> list[int]:
        """The tokens between a turn that ended in `last_id` and the next. Nothing that was sampled is encoded again."""
        calls = [{"type": "function", "function": {"name": results[0]["name"], "arguments": {}}}]
        asked = [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "", "tool_calls": calls}]
        answered = [*asked, *(result | {"content": self._as_text(result["content"])} for result in results)]
        settings = {"tokenize": False, "chat_template": self.template, **options}
        before = self.tokenizer.apply_chat_template(asked, **settings).rstrip()
        whole = self.tokenizer.apply_chat_template(answered, add_generation_prompt=True, **settings)
        if not whole.startswith(before):
            raise ValueError("The chat template rewrites a tool call once its result follows, so none can be added.")
        # A turn that ended on a stop string has yet to be closed.
        is_open = self.tokenizer.decode([last_id]) not in self._special
        closing = next((token for token in self._special if is_open and before.endswith(token)), "")
        ids = self.tokenizer(closing + whole[len(before) :], add_special_tokens=False)["input_ids"]
        return ids[1:] if ids[:1] == [last_id] else ids  # some models end a turn with the token that opens the next

    def _as_text(self, content: str) -> str:
        """A result must not be able to end its turn and speak as the user."""
        for token in self._special:
            content = content.replace(token, f"{token[0]} {token[1:]}")
        return content.encode(errors="replace").decode()
