"""Reading a completion's JSON, with the place in the text of each key, value and fault.

The standard library's parser says where the text stops being JSON, and decodes each key and value. This file only
follows the brackets of the part that the parser has accepted.
"""

import json
import re
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ..records import Content
from .protocol import model_texts

MAX_DEPTH = 64
"""The most objects and lists inside each other. Deeper JSON would exhaust the stack of a recursive validator."""

_SYNTAX_ONLY = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=str)
_DECODER = json.JSONDecoder()
_SPACE = re.compile(r"\s*")
_SEPARATORS = re.compile(r"[\s,:]*")
_OPENING_FENCE = re.compile(r"\s*```(?:[A-Za-z][\w+-]*)?")
_LIKELY_START = re.compile(r"```|[{\[]")
_END_OF_REASONING = "</think>"


class Place(NamedTuple):
    """The characters `text[start:end]`. An empty place at the text's end is the completion's ending."""

    start: int
    end: int


@dataclass
class Node:
    """A JSON value and its place. An object or a list is incomplete if the JSON broke off inside it."""

    value: Any
    start: int
    end: int
    is_complete: bool = True
    key_place: Place | None = None
    """Where its key stands, if the value is a member of an object."""
    children: dict[Any, "Node"] = field(default_factory=dict)
    """An object's members by key, or a list's items by index. Of a repeated key, it holds the first."""

    @property
    def place(self) -> Place:
        return Place(self.start, self.end)

    @property
    def place_with_key(self) -> Place:
        return Place(self.key_place.start if self.key_place else self.start, self.end)


@dataclass
class JsonAnswer:
    """What a completion holds of JSON, and what is wrong with its form."""

    text: str
    root: Node | None = None
    """What was read before the JSON broke off; or None if that is nothing."""
    broke_at: Place | None = None
    """The syntax error inside the JSON, if it has one. Nothing after it is read."""
    outside: list[Place] = field(default_factory=list)
    """Text before or after the JSON, and the ending if a code fence was left open."""
    repeated: list[Node] = field(default_factory=list)
    """The members whose key their object already had."""
    is_truncated: bool = False

    @property
    def syntax_errors(self) -> list[Place]:
        return self.outside + ([self.broke_at] if self.broke_at else [])

    @property
    def parses(self) -> bool:
        """Whether the answer is one JSON value, alone or in a code fence."""
        return not self.syntax_errors

    @property
    def faults_of_form(self) -> list[Place]:
        """What a parser would let pass: repeated keys, and a completion that did not end after its JSON."""
        places = [member.place_with_key for member in self.repeated]
        if self.is_truncated and self.parses:
            places.append(Place(len(self.text), len(self.text)))
        return places


def read_answers(
    completions: Sequence[Content] | None, completion_texts: Sequence[str] | None, finished: Sequence[bool] | None
) -> Iterator[JsonAnswer]:
    """The JSON of each completion, from a reward function's arguments of these names."""
    for row, text in enumerate(model_texts(completions, completion_texts)):
        answer = read_json(text, _answer_start(text, completions[row] if completions else text))
        answer.is_truncated = finished is not None and not finished[row]
        yield answer


def _answer_start(text: str, completion: Content) -> int:
    """Where the answer begins in `text`: after any reasoning, and after the earlier turns of a chat."""
    start = 0
    if not isinstance(completion, str) and completion:
        content = completion[-1].get("content")
        if isinstance(content, str) and text.rstrip().endswith(content.strip()):
            start = len(text.rstrip()) - len(content.strip())
    # Where the answer starts with JSON, a closing tag is a string's text, or stray text.
    if _END_OF_REASONING in text[start:] and not _LIKELY_START.match(text, _after_space(text, start)):
        start = text.index(_END_OF_REASONING, start) + len(_END_OF_REASONING)
    return start


def read_json(text: str, start: int = 0) -> JsonAnswer:
    """Read the JSON in `text[start:]`, which may stand in a code fence and among other text."""
    start = _after_space(text, start)
    answer = _read_from(text, start)
    likely = _LIKELY_START.search(text, start)
    if answer.parses or likely is None or likely.start() == start:
        return answer
    answer = _read_from(text, likely.start())
    answer.outside.insert(0, Place(start, len(text[: likely.start()].rstrip())))
    return answer


def _read_from(text: str, start: int) -> JsonAnswer:
    answer = JsonAnswer(text)
    fence = _OPENING_FENCE.match(text, start)
    _read_value(answer, _after_space(text, fence.end() if fence else start))
    if answer.root is None or answer.broke_at:
        return answer

    rest = _after_space(text, answer.root.end)
    if fence and text.startswith("```", rest):
        rest = _after_space(text, rest + len("```"))
    elif fence and rest == len(text):
        answer.outside.append(Place(rest, rest))
    if rest < len(text):
        answer.outside.append(Place(rest, len(text.rstrip())))
    return answer


def _read_value(answer: JsonAnswer, position: int) -> None:
    """Fill in `root`, `repeated` and `broke_at` from the JSON value that starts at `position`."""
    text = answer.text
    valid_end = _valid_end(text, position)
    broke_at = valid_end
    open_nodes: list[Node] = []
    key: Node | None = None  # a key that awaits its value

    while (position := _skip(_SEPARATORS, text, position)) < valid_end:
        if text[position] in "}]":
            node = open_nodes.pop()
            node.end = position + 1
            node.is_complete = True
        else:
            try:
                node = _start_node(text, position, depth=len(open_nodes))
            except json.JSONDecodeError:  # the parser's error lies inside this string
                break
            except ValueError:
                broke_at = position
                break
            if not open_nodes:
                answer.root = node
            elif isinstance(open_nodes[-1].value, dict) and key is None:
                key = node
            else:
                _attach(answer, open_nodes[-1], key, node)
                key = None
            if not node.is_complete:
                open_nodes.append(node)
        position = node.end
        if not open_nodes:
            return

    answer.broke_at = Place(broke_at, min(broke_at + 1, len(text)))
    for node in open_nodes:
        node.end = broke_at


def _valid_end(text: str, start: int) -> int:
    """Where the JSON value at `start` ends, or has its first syntax error."""
    try:
        return _SYNTAX_ONLY.raw_decode(text, start)[1]
    except json.JSONDecodeError as error:
        # The parser reports an unterminated string at its start, but it is the ending that came too soon.
        return len(text) if error.msg.startswith("Unterminated") else error.pos
    except RecursionError:  # the text is valid until past `MAX_DEPTH`, where reading stops
        return len(text)


def _start_node(text: str, position: int, depth: int) -> Node:
    """A whole string, number, boolean or null; or an object or list that is still open and empty.

    Raises:
        ValueError: For NaN, a number that a float cannot hold, and a bracket past `MAX_DEPTH`.
    """
    if text[position] in "{[":
        if depth == MAX_DEPTH:
            raise ValueError("too deep")
        return Node({} if text[position] == "{" else [], position, position + 1, is_complete=False)
    value, end = _DECODER.raw_decode(text, position)
    if isinstance(value, int | float) and not abs(value) <= sys.float_info.max:
        raise ValueError("not a finite number")
    return Node(value, position, end)


def _attach(answer: JsonAnswer, parent: Node, key: Node | None, node: Node) -> None:
    """Add `node` to a list, or under `key` to an object."""
    if key is None:
        parent.children[len(parent.value)] = node
        parent.value.append(node.value)
        return
    node.key_place = key.place
    if key.value in parent.children:
        answer.repeated.append(node)
    else:
        parent.children[key.value] = node
        parent.value[key.value] = node.value


def _after_space(text: str, position: int) -> int:
    return _skip(_SPACE, text, position)


def _skip(pattern: re.Pattern[str], text: str, position: int) -> int:
    match = pattern.match(text, position)
    return match.end() if match else position
