"""OpenAssistant's conversations: one message a row, or one nested tree a row."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import combinations

from ...records import Message, Row
from ..errors import MAX_TURNS, TOO_MANY_TURNS, RowError
from ..messages import as_role, turn
from ..pairs import Side
from ..values import as_number, as_object, as_text
from .example import Example


def is_tree(fields: Row) -> bool:
    return isinstance(fields["prompt"], dict) and "text" in fields["prompt"] and "role" in fields["prompt"]


@dataclass(slots=True)
class _Node:
    where: str
    parent: str | None
    message: Message
    rank: float | None
    deleted: bool


class Forest:
    """Gathers a source's messages, since a reply may stand before what it answers."""

    def __init__(self) -> None:
        self._nodes: dict[str, _Node] = {}
        self.dropped: Counter[str] = Counter()

    def add(self, fields: Row, where: str) -> None:
        if "message_id" in fields and "text" in fields:
            self._add(fields, _identity(fields["message_id"]), _identity(fields.get("parent_id")) or None, where)
            return
        waiting: list[tuple[Row, str | None]] = [(fields["prompt"], None)]
        while waiting:
            item, parent = waiting.pop()
            identity = _identity(item.get("message_id")) or f"{where}, message {len(self._nodes)}"
            self._add(item, identity, parent, where)
            waiting += [(as_object(reply, "replies"), identity) for reply in reversed(item.get("replies") or [])]

    def examples(self, kind: str) -> Iterator[tuple[str, Example | RowError]]:
        """Each example or fault, with where it stands."""
        replies: defaultdict[str | None, list[str]] = defaultdict(list)
        for identity, node in self._nodes.items():
            # An answer with no parent has lost its question, like one whose parent is not there.
            replies["" if node.parent is None and node.message["role"] == "assistant" else node.parent].append(identity)
        yield from self._faults(replies)
        for root in replies[None]:
            waiting: list[tuple[str, list[Message]]] = [(root, [])]
            while waiting:
                identity, before = waiting.pop()
                node = self._nodes[identity]
                if node.deleted:
                    self.dropped["deleted, or below a deleted message"] += len(_below([identity], replies))
                elif len(before) >= MAX_TURNS:
                    yield node.where, RowError(TOO_MANY_TURNS)
                else:
                    path = [*before, node.message]
                    waiting += [(reply, path) for reply in reversed(replies[identity])]
                    for example in self._at(identity, path, replies, kind):
                        example.chat, example.group = True, root
                        yield node.where, example

    def _add(self, item: Row, identity: str, parent: str | None, where: str) -> None:
        message = turn(as_role(item.get("role"), "role"), as_text(item.get("text"), "text"))
        rank = None if item.get("rank") is None else as_number(item["rank"], "rank")
        node = _Node(where, parent, message, rank, bool(as_number(item.get("deleted") or False, "deleted")))
        first = self._nodes.setdefault(identity, node)
        if (first.parent, first.message) != (parent, message):
            raise RowError(f"is also the id of another message, at {first.where}", "message_id")
        if first is not node:
            self.dropped["a message given twice"] += 1

    def _at(self, identity: str, path: list[Message], replies: dict, kind: str) -> Iterator[Example]:
        living = [self._nodes[reply] for reply in replies[identity] if not self._nodes[reply].deleted]
        if kind == "prompt" and path[-1]["role"] == "user":
            yield Example(path)
        elif kind == "sft" and path[-1]["role"] == "assistant" and not self._answered_below(identity, replies):
            yield Example(path[:-1], path[-1:])
        elif kind == "sft" and path[-1]["role"] != "assistant" and not living:
            self.dropped["a message with no answer"] += 1
        elif kind == "preference":
            ranked = [(n.rank, [n.message]) for n in living if n.rank is not None and n.message["role"] == "assistant"]
            for (high, better), (low, worse) in combinations(sorted(ranked, key=lambda item: item[0]), 2):
                if high < low:
                    yield Example(path, better, rejected=Side(path, worse))

    def _answered_below(self, identity: str, replies: dict) -> bool:
        waiting = list(replies[identity])
        while waiting:
            node = self._nodes[below := waiting.pop()]
            if not node.deleted:
                if node.message["role"] == "assistant":
                    return True
                waiting += replies[below]
        return False

    def _faults(self, replies: dict) -> Iterator[tuple[str, RowError]]:
        missing = [parent for parent in replies if parent is not None and parent not in self._nodes]
        strays = [identity for parent in missing for identity in replies[parent]]
        orphans = _below(strays, replies)
        if orphans:
            self.dropped["an orphan, whose conversation's start is not in the data"] += len(orphans)
        placed = {*orphans, *_below(replies[None], replies)}
        for identity, node in self._nodes.items():
            if identity not in placed:
                yield node.where, RowError("leads into a cycle: a message is its own ancestor", "parent_id")


def _below(starts: list[str], replies: dict) -> list[str]:
    """`starts` and all their descendants."""
    found = list(starts)
    for identity in found:
        found += replies[identity]
    return found


def _identity(value: object) -> str:
    """An id as text. pandas saves whole numbers as `7.0` in a column that has gaps."""
    return "" if value is None else str(value).removesuffix(".0")
