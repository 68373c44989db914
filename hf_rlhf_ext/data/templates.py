"""Where the assistant's turns lie in a chat template's output.

Searching the output for a turn's text fails when the user said the same, or the template trims it. So the template is
asked instead: a turn starts where the generation prompt before it ends, and ends where the chat cut after it ends.
Where a template rewrites earlier turns those renderings are no prefixes of the whole; then a message is swapped for a
marker, and the text around the marker shows where it lay.
"""

import copy
import json
import re
from collections.abc import Callable, Collection
from contextlib import suppress
from functools import cached_property
from itertools import groupby
from os.path import commonprefix
from typing import Any

from transformers import PreTrainedTokenizerBase

from ..records import Message, TextWithSpans
from .errors import MAX_TURNS, TOO_MANY_TURNS, RowError
from .messages import GAP, calls_as_text, left_out, reasoning_of, tools_as_text, turn
from .tool_results import link_results, one_call_per_turn

_MARKER, _HIDDEN_TAG = "ZQX7MARK7XQZ", "ZQX7TAG7XQZ"
_END_TOKEN = re.compile(r"\s*<[^<>\s]+>")
_QUESTION = turn("user", "Q")


class ChatTemplate:
    """A tokenizer's chat template. `tell` is given each notice, and may be given it many times."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, tell: Callable[[str], None]) -> None:
        self.tokenizer, self.tell = tokenizer, tell
        self.name = f"the chat template of {tokenizer.name_or_path or type(tokenizer).__name__}"

    def prompt(self, messages: list[Message], options: dict[str, Any]) -> str:
        """A last turn of the assistant's is left open, for the model to go on with."""
        messages, _ = self._with_calls_apart(messages, ())
        messages, options = self._adapted(messages, options)
        is_open = messages[-1]["role"] == "assistant" and "tool_calls" not in messages[-1]
        return self._render(messages, options, add_generation_prompt=not is_open, continue_final_message=is_open)

    def chat(self, messages: list[Message], targets: Collection[int], options: dict[str, Any]) -> TextWithSpans:
        """The rendered chat, with the turns at `targets` marked, each through its end-of-turn token."""
        if len(messages) > MAX_TURNS and len(targets) > 1:  # each target takes a rendering of all before it
            raise RowError(TOO_MANY_TURNS)
        messages, targets = self._with_calls_apart(messages, targets)
        adapted, options = self._adapted(messages, options)
        text, ranges, lost = self._render(adapted, options), [], set()
        if targets and not self._closer:
            self.tell(f"As {self.name} writes no token at the end of an answer, the model will not learn to stop.")
        answers = ([i for i, m in enumerate(each) if m["role"] == "assistant"] for each in (messages, adapted))
        for given, index in zip(*answers, strict=True):
            if given in targets:
                ranges += (own := self._ranges(adapted, index, text, options))
                lost |= left_out(messages[given], "".join(text[start:end] for start, end in own))
        return TextWithSpans(text, ranges, True, frozenset(lost))

    @cached_property
    def end_of_turn(self) -> str:
        """The token that ends an answer, if that is not EOS."""
        with suppress(RowError):
            if not self._closer.endswith(self.tokenizer.eos_token or _MARKER):
                return "".join(_END_TOKEN.findall(self._closer)[-1:]).strip()
        return ""

    def _ranges(self, messages: list[Message], index: int, text: str, options: dict[str, Any]) -> list[tuple[int, int]]:
        message, (start, end) = messages[index], self._locate(messages, index, text, options)
        is_answered = "tool_calls" in message and any(m["role"] == "tool" for m in messages[index + 1 : index + 2])
        if not (is_answered and (content := message["content"].strip()) and "text after results" in self._shown):
            return [(start, end)]
        silent = [*messages[:index], message | {"content": ""}, *messages[index + 1 :]]
        calls_end = self._locate(silent, index, self._render(silent, options), options)[1]
        resumes = text.rfind(content, calls_end, end)
        return [(start, calls_end), (resumes, end)] if resumes >= 0 else [(start, calls_end)]

    def _locate(self, messages: list[Message], index: int, text: str, options: dict[str, Any]) -> tuple[int, int]:
        before = self._attempt(messages[:index], options, add_generation_prompt=True) if self._cues_answers else ""
        through = text if index == len(messages) - 1 else self._attempt(messages[: index + 1], options)
        start = len(before) if before and text.startswith(before) else None
        end = self._end_of(through) if through and text.startswith(through) else None
        if start is None or end is None:
            swapped = [*messages[:index], turn("assistant", _MARKER), *messages[index + 1 :]]
            head, *tails = self._attempt(swapped, options).split(_MARKER)
            if start is None:
                cued, is_complete = self._after_cue(messages, index, text, options) if before else (None, False)
                start = len(head) if len(tails) == 1 and text.startswith(head) and not is_complete else cued
            if start is not None and end is None and through and (calls := messages[index].get("tool_calls")):
                # Later turns may have cost this one its reasoning. What is left is an end of what it was.
                own = through[len(commonprefix([before, through])) : self._end_of(through)]
                cuts = range(own.rfind(calls[-1]["function"]["name"]) + 1)
                end = next((start + len(own) - cut for cut in cuts if text.startswith(own[cut:], start)), None)
            if len(tails) == 1 and end is None and text.endswith(tails[0]):
                end = len(text) - len(tails[0]) + len(self._closer_in(tails[0]))
        if start is not None and end is not None and start <= end:
            written = text[start:end].removesuffix(self._closer).strip()
            if written or not messages[index]["content"].rpartition("</think>")[2].strip():
                return start, end
        raise RowError(f"{self.name} drops or rewrites message {index + 1}, so that its tokens cannot be told apart")

    def _after_cue(
        self, messages: list[Message], index: int, text: str, options: dict[str, Any]
    ) -> tuple[int | None, bool]:
        """Where `text` stops following the generation prompt before turn `index`, and whether it has all of that."""
        swapped = [*messages[: index - 1], messages[index - 1] | {"content": _MARKER}, *messages[index:]]
        _, found, tail = self._attempt(swapped, options).rpartition(_MARKER)
        _, is_cued, cue = self._attempt(swapped[:index], options, add_generation_prompt=True).rpartition(_MARKER)
        if not (found and is_cued and text.endswith(tail)):
            return None, False
        return len(text) - len(tail) + len(commonprefix([cue, tail])), tail.startswith(cue)

    def _end_of(self, through: str) -> int:
        if self._ending and through.endswith(self._ending):
            return len(through) - len(self._ending) + len(self._closer)
        return len(through.rstrip() if self._ending else through)

    def _closer_in(self, tail: str) -> str:
        if tail.startswith(self._closer):
            return self._closer
        token = _END_TOKEN.match(tail)  # some templates close the last turn with another token than the earlier ones
        return token.group() if token else ""

    @cached_property
    def _wants_parts(self) -> bool:
        """True for the templates of vision models that print nothing of content that is a plain string."""
        asked = [turn("user", _MARKER)]
        with suppress(Exception):
            if _MARKER in self.tokenizer.apply_chat_template(asked, tokenize=False):
                return False
        with suppress(Exception):
            return _MARKER in self.tokenizer.apply_chat_template(_in_parts(asked), tokenize=False)
        return False

    @cached_property
    def _wants_json_arguments(self) -> bool:
        """True for the templates that take a call's arguments only as text, as DeepSeek-V3's do."""
        try:
            self.tokenizer.apply_chat_template([_QUESTION, _call("f")], tokenize=False)
        except Exception as error:
            return isinstance(error, TypeError)
        return False

    @cached_property
    def _ending(self) -> str:
        """All that follows the last answer."""
        trial = self._attempt([_QUESTION, turn("assistant", _MARKER)], {})
        if trial and _MARKER not in trial:
            raise RowError(f"{self.name} drops or rewrites what the assistant says")
        return trial.partition(_MARKER)[2]

    @cached_property
    def _closer(self) -> str:
        """The part of `_ending` that the model writes: generation stops at EOS, before any newline."""
        head, eos, _ = self._ending.partition(self.tokenizer.eos_token or _MARKER)
        return head + eos if eos else self._ending.rstrip()

    @cached_property
    def _cues_answers(self) -> bool:
        """False where `add_generation_prompt` is ignored, so that the role's name would count as part of the answer."""
        cued = self._attempt([_QUESTION], {}, add_generation_prompt=True)
        head = self._attempt([_QUESTION, turn("assistant", _MARKER)], {}).partition(_MARKER)[0]
        return cued != self._attempt([_QUESTION], {}) or not head[len(cued) :].strip()

    @cached_property
    def _shown(self) -> set[str]:
        """Which optional parts of a chat reach the output. Many templates pass over the others in silence."""
        parameters = {"type": "object", "properties": {"a": {"type": "integer", "description": "A"}}, "required": ["a"]}
        tool = {"type": "function", "function": {"name": _MARKER, "description": "D", "parameters": parameters}}
        result = turn("tool", _MARKER) | {"name": "f", "tool_call_id": "a" * 9}
        trials = {
            "system messages": self._attempt([turn("system", _MARKER), _QUESTION], {}),
            "tools": self._attempt([_QUESTION], {"tools": [tool]}),
            "tool calls": self._attempt([_QUESTION, _call(_MARKER)], {}),
            "tool results": self._attempt([_QUESTION, _call("f"), result], {}),
            "text after results": self._attempt(
                [_QUESTION, _call("f") | {"content": _MARKER}, result | {"content": "R7"}], {}
            ).partition("R7")[2],
            "reasoning": self._attempt([_QUESTION, turn("assistant", "A") | {"reasoning_content": _MARKER}], {}),
            "think tags": self._attempt([_QUESTION, turn("assistant", f"<think>{_MARKER}</think>A")], {}),
        }
        return {part for part, text in trials.items() if _MARKER in text}

    def _lacks(self, part: str, remedy: str) -> bool:
        if part not in self._shown:
            self.tell(f"As {self.name} has no place for {part}, they are written {remedy}.")
        return part not in self._shown

    @cached_property
    def _drops_parallel_calls(self) -> bool:
        """True for the templates that write only a turn's first call, and all results under its name, as GPT-OSS's."""
        both = turn("assistant", "") | {"tool_calls": _call("f")["tool_calls"] + _call(_MARKER)["tool_calls"]}
        text = self._attempt([_QUESTION, both], {})
        return bool(text) and "tool calls" in self._shown and _MARKER not in text

    @cached_property
    def _takes_made_up_ids(self) -> bool:
        """False where the template works without ids and would print ours, which the model would then learn."""
        call = _call("f")
        without_id = call | {"tool_calls": [{"type": "function", "function": call["tool_calls"][0]["function"]}]}
        result = turn("tool", "R") | {"name": "f"}
        prints_ids = "a" * 9 in self._attempt([_QUESTION, call, result | {"tool_call_id": "a" * 9}], {})
        return not (prints_ids and self._attempt([_QUESTION, without_id, result], {}))

    def _with_calls_apart(
        self, messages: list[Message], targets: Collection[int]
    ) -> tuple[list[Message], Collection[int]]:
        if any(len(m.get("tool_calls") or ()) > 1 for m in messages) and self._drops_parallel_calls:
            self.tell(f"As {self.name} writes one tool call in a turn, parallel calls are written one after another.")
            return one_call_per_turn(messages, targets)
        return messages, targets

    def _adapted(self, messages: list[Message], options: dict[str, Any]) -> tuple[list[Message], dict[str, Any]]:
        if any("tool_calls" in m for m in messages):
            messages = link_results(messages, add_ids=self._takes_made_up_ids)
        if options.get("tools") and self._lacks("tools", "into the system message"):
            messages, options = tools_as_text(messages, options["tools"]), options | {"tools": None}
        if any("tool_calls" in m for m in messages) and self._lacks("tool calls", "as JSON in the assistant's turn"):
            messages = calls_as_text(messages)
        if any(m["role"] == "tool" for m in messages) and self._lacks("tool results", "as user turns"):
            messages = _results_as_user_turns(messages)
        asked = max((index for index, message in enumerate(messages) if message["role"] == "user"), default=-1)
        messages = [
            self._with_reasoning(m) if i > asked and m["role"] == "assistant" else m for i, m in enumerate(messages)
        ]
        opening = [message["role"] for message in messages[:2]]
        if opening == ["system", "user"] and self._lacks("system messages", "into the first user turn"):
            messages = [turn("user", messages[0]["content"] + GAP + messages[1]["content"]), *messages[2:]]
        return messages, options

    def _with_reasoning(self, message: Message) -> Message:
        """Some templates are written for serving alone: they know reasoning only in think tags, and strip it."""
        content, reasoning = message["content"], reasoning_of(message).strip()
        if reasoning and "reasoning" not in self._shown and re.search("</?think>", str(self.tokenizer.chat_template)):
            content = f"<think>\n{reasoning}\n</think>\n\n{content}"
        if "</think>" in content and "think tags" not in self._shown:
            content = content.replace("</think>", _HIDDEN_TAG)
        return message | {"content": content}

    def _render(self, messages: list[Message], options: dict[str, Any], **flags: bool) -> str:
        try:
            messages = _in_parts(messages) if self._wants_parts else messages
            messages = list(map(_with_json_arguments, messages)) if self._wants_json_arguments else messages
            text = self.tokenizer.apply_chat_template(messages, tokenize=False, **options | flags)
            return text.replace(_HIDDEN_TAG, "</think>")
        except Exception as error:  # a template is a program, and may raise anything
            raise RowError(f"{self.name} refuses this chat: {error}") from error

    def _attempt(self, messages: list[Message], options: dict[str, Any], **flags: bool) -> str:
        """The rendering, or nothing where the template refuses a chat that we made up or cut short."""
        try:
            return self._render(messages, options, **flags) if messages else ""
        except RowError:
            return ""


def _call(name: str) -> Message:
    function = {"name": name, "arguments": {"a": 1}}
    return turn("assistant", "") | {"tool_calls": [{"id": "a" * 9, "type": "function", "function": function}]}


def _with_json_arguments(message: Message) -> Message:
    calls = copy.deepcopy(message.get("tool_calls", []))
    for function in (call["function"] for call in calls if not isinstance(call["function"]["arguments"], str)):
        function["arguments"] = json.dumps(function["arguments"], ensure_ascii=False)
    return message | {"tool_calls": calls} if calls else message


def _results_as_user_turns(messages: list[Message]) -> list[Message]:
    """Results that stand together make one turn, as many templates want the roles to alternate."""
    runs = groupby(messages, key=lambda message: message["role"] in ("tool", "user"))
    turns: list[Message] = []
    for run in (list(run) for _, run in runs):
        has_result = any(message["role"] == "tool" for message in run)
        turns += [turn("user", GAP.join(message["content"] for message in run))] if has_result else run
    return turns


def _in_parts(messages: list[Message]) -> list[Message]:
    return [message | {"content": [{"type": "text", "text": message["content"]}]} for message in messages]
