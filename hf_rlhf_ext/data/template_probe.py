"""Render chats with a tokenizer's chat template, and find out by trial what that template does.

A chat template is a program, and says nothing about itself. So each fact here comes from rendering a small chat that
holds a marker, and looking at where the marker comes out.
"""

import copy
import json
import re
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property
from typing import Any

from transformers import PreTrainedTokenizerBase

from ..records import Message
from .errors import RowError
from .messages import turn

Options = Mapping[str, Any]
"""Keyword arguments for `apply_chat_template`: a row's `tools`, and its `chat_template_kwargs`."""

MARKER = "ZQX7MARK7XQZ"
"""A text that no template or message holds, and that no template changes."""

HIDDEN_THINK_TAG = "ZQX7TAG7XQZ"
"""Stands for `</think>` in a message, so that the template cannot strip the reasoning. `render` turns it back."""

SPECIAL_TOKEN = re.compile(r"\s*<[^<>\s]+>")

_QUESTION = turn("user", "Q")
_CALL_ID = "a" * 9  # the only length that Mistral's templates accept


class TemplateProbe:
    """A tokenizer's chat template, and the facts about it. Each fact is worked out once, when it is first needed.

    Attributes:
        name: What messages call the template.
    """

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self._tokenizer = tokenizer
        self.name = f"the chat template of {tokenizer.name_or_path or type(tokenizer).__name__}"

    def render(self, messages: list[Message], options: Options, **flags: bool) -> str:
        """Apply the template. `flags` are those of `apply_chat_template`, such as `add_generation_prompt`."""
        try:
            if self._needs_content_parts:
                messages = _with_content_parts(messages)
            if self._needs_arguments_as_text:
                messages = [_with_arguments_as_text(message) for message in messages]
            text = self._tokenizer.apply_chat_template(messages, tokenize=False, **{**options, **flags})
            return text.replace(HIDDEN_THINK_TAG, "</think>")
        except Exception as error:  # a template may raise anything
            raise RowError(f"{self.name} refuses this chat: {error}") from error

    def try_render(self, messages: list[Message], options: Options, **flags: bool) -> str:
        """Render a chat that we made up or cut short. Return an empty text if the template refuses that chat."""
        if not messages:
            return ""
        try:
            return self.render(messages, options, **flags)
        except RowError:
            return ""

    @cached_property
    def text_after_answer(self) -> str:
        """All that the template writes after the content of a chat's last answer, such as `<|im_end|>\\n`."""
        text = self.try_render([_QUESTION, turn("assistant", MARKER)], {})
        if text and MARKER not in text:
            raise RowError(f"{self.name} drops or rewrites what the assistant says")
        return text.partition(MARKER)[2]

    @cached_property
    def stop_text(self) -> str:
        """The part of `text_after_answer` that the model writes. Generation stops at EOS, before any line break."""
        before_eos, eos, _ = self.text_after_answer.partition(self._tokenizer.eos_token or MARKER)
        return before_eos + eos if eos else self.text_after_answer.rstrip()

    @cached_property
    def end_of_turn(self) -> str:
        """The token that ends an answer, or an empty text if that token is EOS."""
        with suppress(RowError):
            tokens = SPECIAL_TOKEN.findall(self.stop_text)
            if tokens and not self.stop_text.endswith(self._tokenizer.eos_token or MARKER):
                return tokens[-1].strip()
        return ""

    @cached_property
    def has_generation_prompt(self) -> bool:
        """False if the template ignores `add_generation_prompt`, but does write a header before each answer."""
        with_prompt = self.try_render([_QUESTION], {}, add_generation_prompt=True)
        if with_prompt != self.try_render([_QUESTION], {}):
            return True
        before_answer = self.try_render([_QUESTION, turn("assistant", MARKER)], {}).partition(MARKER)[0]
        return not before_answer[len(with_prompt) :].strip()

    @cached_property
    def shown_parts(self) -> set[str]:
        """The optional parts of a chat that reach the output. Many templates pass over the others in silence."""
        parameters = {"type": "object", "properties": {"a": {"type": "integer", "description": "A"}}, "required": ["a"]}
        tool = {"type": "function", "function": {"name": MARKER, "description": "D", "parameters": parameters}}
        with_reasoning = turn("assistant", "A") | {"reasoning_content": MARKER}
        with_think_tags = turn("assistant", f"<think>{MARKER}</think>A")
        outputs = {
            "system messages": self.try_render([turn("system", MARKER), _QUESTION], {}),
            "tools": self.try_render([_QUESTION], {"tools": [tool]}),
            "tool calls": self.try_render([_QUESTION, _calling(MARKER)], {}),
            "tool results": self.try_render([_QUESTION, _calling("f"), _result(MARKER)], {}),
            "reasoning": self.try_render([_QUESTION, with_reasoning], {}),
            "think tags": self.try_render([_QUESTION, with_think_tags], {}),
        }
        return {part for part, text in outputs.items() if MARKER in text}

    @cached_property
    def writes_text_after_results(self) -> bool:
        """True if the text beside a tool call is written after that call's result, as Gemma 4's template does."""
        text = self.try_render([_QUESTION, _calling("f") | {"content": MARKER}, _result("R7")], {})
        return MARKER in text.partition("R7")[2]

    @cached_property
    def mentions_think_tags(self) -> bool:
        return bool(re.search("</?think>", str(self._tokenizer.chat_template)))

    @cached_property
    def drops_parallel_calls(self) -> bool:
        """True if only a turn's first call is written, with all results under its name, as GPT-OSS's template does."""
        text = self.try_render([_QUESTION, _calling("f", MARKER)], {})
        return bool(text) and "tool calls" in self.shown_parts and MARKER not in text

    @cached_property
    def takes_made_up_ids(self) -> bool:
        """False if the template works without ids for tool calls and would print ours, which the model would learn."""
        prints_ids = _CALL_ID in self.try_render([_QUESTION, _calling("f"), _result("R")], {})
        call_without_id = _calling("f")
        del call_without_id["tool_calls"][0]["id"]
        result_without_id = turn("tool", "R") | {"name": "f"}
        return not (prints_ids and self.try_render([_QUESTION, call_without_id, result_without_id], {}))

    @cached_property
    def _needs_content_parts(self) -> bool:
        """True for the templates of vision models that print nothing of a content that is a plain string."""
        question = [turn("user", MARKER)]
        with suppress(Exception):
            if MARKER in self._tokenizer.apply_chat_template(question, tokenize=False):
                return False
        with suppress(Exception):
            return MARKER in self._tokenizer.apply_chat_template(_with_content_parts(question), tokenize=False)
        return False

    @cached_property
    def _needs_arguments_as_text(self) -> bool:
        """True for the templates that add a call's arguments to a string, as DeepSeek-V3's do."""
        try:
            self._tokenizer.apply_chat_template([_QUESTION, _calling("f")], tokenize=False)
        except Exception as error:
            return isinstance(error, TypeError)
        return False


def _calling(*names: str) -> Message:
    """Build an assistant turn that calls each of the tools `names`."""
    calls = [{"id": _CALL_ID, "type": "function", "function": {"name": name, "arguments": {"a": 1}}} for name in names]
    return turn("assistant", "") | {"tool_calls": calls}


def _result(content: str) -> Message:
    """Build the result of `_calling("f")`."""
    return turn("tool", content) | {"name": "f", "tool_call_id": _CALL_ID}


def _with_content_parts(messages: list[Message]) -> list[Message]:
    return [message | {"content": [{"type": "text", "text": message["content"]}]} for message in messages]


def _with_arguments_as_text(message: Message) -> Message:
    if not message.get("tool_calls"):
        return message
    calls = copy.deepcopy(message["tool_calls"])
    for call in calls:
        if not isinstance(call["function"]["arguments"], str):
            call["function"]["arguments"] = json.dumps(call["function"]["arguments"], ensure_ascii=False)
    return message | {"tool_calls": calls}
