"""Render prompts and chats with a tokenizer's chat template, so that no part of a chat is lost in silence.

Many templates pass over tools, tool calls, system messages or reasoning. A chat is first rewritten so that such parts
stand where the template does print them.
"""

from collections.abc import Callable, Collection
from itertools import groupby

from transformers import PreTrainedTokenizerBase

from ..records import Message, TextWithSpans
from .errors import MAX_TURNS, TOO_MANY_TURNS, RowError
from .messages import GAP, calls_as_text, left_out, reasoning_of, tools_as_text, turn
from .template_probe import HIDDEN_THINK_TAG, Options, TemplateProbe
from .tool_results import link_results, one_call_per_turn
from .turn_ranges import RenderedChat


class ChatTemplate:
    """A tokenizer's chat template.

    Args:
        tokenizer: A tokenizer that has a chat template.
        warn: Is called with each notice, and may be called with one notice many times.
    """

    def __init__(self, tokenizer: PreTrainedTokenizerBase, warn: Callable[[str], None]) -> None:
        self._probe = TemplateProbe(tokenizer)
        self._warn = warn

    @property
    def end_of_turn(self) -> str:
        """The token that ends an answer, or an empty text if that token is EOS."""
        return self._probe.end_of_turn

    def prompt(self, messages: list[Message], options: Options) -> str:
        """Render the text that generation starts from. A last turn of the assistant's is left open, to be continued."""
        messages, _ = self._separate_parallel_calls(messages, targets=())
        messages, options = self._adapt(messages, options)
        is_open = messages[-1]["role"] == "assistant" and "tool_calls" not in messages[-1]
        return self._probe.render(messages, options, add_generation_prompt=not is_open, continue_final_message=is_open)

    def chat(self, messages: list[Message], targets: Collection[int], options: Options) -> TextWithSpans:
        """Render a chat, with ranges for the assistant's messages whose indices are in `targets`."""
        if len(messages) > MAX_TURNS and len(targets) > 1:  # each target takes a rendering of all that is before it
            raise RowError(TOO_MANY_TURNS)
        messages, targets = self._separate_parallel_calls(messages, targets)
        adapted, options = self._adapt(messages, options)
        rendered = RenderedChat(self._probe, adapted, options)
        if targets and not self._probe.stop_text:
            name = self._probe.name
            self._warn(f"As {name} writes no token at the end of an answer, the model will not learn to stop.")

        ranges = []
        missing_parts: set[str] = set()
        # Adapting adds and merges other messages, but keeps the assistant's, in their order.
        for index, adapted_index in zip(_answer_indices(messages), _answer_indices(adapted), strict=True):
            if index in targets:
                turn_ranges = rendered.find_ranges(adapted_index)
                written = "".join(rendered.text[start:end] for start, end in turn_ranges)
                ranges += turn_ranges
                missing_parts |= left_out(messages[index], written)
        return TextWithSpans(rendered.text, ranges, templated=True, left_out=frozenset(missing_parts))

    def _separate_parallel_calls(
        self, messages: list[Message], targets: Collection[int]
    ) -> tuple[list[Message], Collection[int]]:
        has_parallel_calls = any(len(message.get("tool_calls") or ()) > 1 for message in messages)
        if not (has_parallel_calls and self._probe.drops_parallel_calls):
            return messages, targets
        name = self._probe.name
        self._warn(f"As {name} writes one tool call in a turn, parallel calls are written one after another.")
        return one_call_per_turn(messages, targets)

    def _adapt(self, messages: list[Message], options: Options) -> tuple[list[Message], Options]:
        """Move each part of the chat that the template would not print to a place where it does print."""
        has_calls = any("tool_calls" in message for message in messages)
        if has_calls:
            messages = link_results(messages, add_ids=self._probe.takes_made_up_ids)
        if options.get("tools") and self._warn_if_not_shown("tools", "into the system message"):
            messages = tools_as_text(messages, options["tools"])
            options = {**options, "tools": None}
        if has_calls and self._warn_if_not_shown("tool calls", "as JSON in the assistant's turn"):
            messages = calls_as_text(messages)
        has_results = any(message["role"] == "tool" for message in messages)
        if has_results and self._warn_if_not_shown("tool results", "as user turns"):
            messages = _results_as_user_turns(messages)

        # Reasoning before the last user turn is left to the template, which drops it when the model is served too.
        last_question = max((index for index, each in enumerate(messages) if each["role"] == "user"), default=-1)
        messages = [
            self._keep_reasoning(message) if index > last_question and message["role"] == "assistant" else message
            for index, message in enumerate(messages)
        ]

        starts_with_system = [message["role"] for message in messages[:2]] == ["system", "user"]
        if starts_with_system and self._warn_if_not_shown("system messages", "into the first user turn"):
            system, question, *rest = messages
            messages = [turn("user", system["content"] + GAP + question["content"]), *rest]
        return messages, options

    def _warn_if_not_shown(self, part: str, where_instead: str) -> bool:
        """Return whether the template passes over `part`, and if so, say where that part is written instead."""
        if part in self._probe.shown_parts:
            return False
        self._warn(f"As {self._probe.name} has no place for {part}, they are written {where_instead}.")
        return True

    def _keep_reasoning(self, message: Message) -> Message:
        """Keep a turn's reasoning under a template for serving, which knows only think tags, and strips them."""
        content = message["content"]
        reasoning = reasoning_of(message).strip()
        if reasoning and "reasoning" not in self._probe.shown_parts and self._probe.mentions_think_tags:
            content = f"<think>\n{reasoning}\n</think>\n\n{content}"
        if "</think>" in content and "think tags" not in self._probe.shown_parts:
            content = content.replace("</think>", HIDDEN_THINK_TAG)
        return message | {"content": content}


def _answer_indices(messages: list[Message]) -> list[int]:
    return [index for index, message in enumerate(messages) if message["role"] == "assistant"]


def _results_as_user_turns(messages: list[Message]) -> list[Message]:
    """Join each run of tool results and user turns into one user turn, as many templates want roles to alternate."""
    rewritten = []
    for _, group in groupby(messages, key=lambda message: message["role"] in ("tool", "user")):
        run = list(group)
        if any(message["role"] == "tool" for message in run):
            rewritten.append(turn("user", GAP.join(message["content"] for message in run)))
        else:
            rewritten += run
    return rewritten
