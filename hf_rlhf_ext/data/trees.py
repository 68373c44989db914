"""Read OpenAssistant's conversation trees, given as one record for each message or one record for each tree."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import combinations

from ..records import Message, Row
from .errors import MAX_TURNS, TOO_MANY_TURNS, RowError
from .examples import Example, Side
from .messages import as_role, turn
from .values import as_number, as_object, as_text

_LOST_PARENT = ""  # stands for the parent of an answer that names none


def is_tree(fields: Row) -> bool:
    """Return whether the record's `prompt` is the root message of a tree."""
    prompt = fields["prompt"]
    return isinstance(prompt, dict) and "text" in prompt and "role" in prompt


@dataclass(slots=True)
class _Node:
    where: str
    parent_id: str | None
    message: Message
    rank: float | None  # among the replies to one message; 0 is the best
    is_deleted: bool

    @property
    def is_answer(self) -> bool:
        return self.message["role"] == "assistant"


class Forest:
    """Gathers the messages of a source, and gives examples once it has them all.

    A reply may stand before the message that it answers, or in another file, so no example can be made earlier.

    Attributes:
        dropped: The number of messages that are in no example, by the reason.
    """

    def __init__(self) -> None:
        self.dropped: Counter[str] = Counter()
        self._nodes: dict[str, _Node] = {}
        # The ids of the replies to each message. The roots of the trees are the replies to None.
        self._replies: defaultdict[str | None, list[str]] = defaultdict(list)

    def add(self, fields: Row, where: str) -> None:
        """Add a record that is one message or one whole tree. `where` names the record in errors."""
        if "message_id" in fields and "text" in fields:
            self._add_message(fields, _as_id(fields["message_id"]), _as_id(fields.get("parent_id")) or None, where)
            return
        stack: list[tuple[Row, str | None]] = [(fields["prompt"], None)]
        while stack:
            item, parent_id = stack.pop()
            message_id = _as_id(item.get("message_id")) or f"{where}, message {len(self._nodes)}"
            self._add_message(item, message_id, parent_id, where)
            stack += [(as_object(reply, "replies"), message_id) for reply in reversed(item.get("replies") or [])]

    def _add_message(self, item: Row, message_id: str, parent_id: str | None, where: str) -> None:
        message = turn(as_role(item.get("role"), "role"), as_text(item.get("text"), "text"))
        rank = None if item.get("rank") is None else as_number(item["rank"], "rank")
        is_deleted = bool(as_number(item.get("deleted") or False, "deleted"))

        if earlier := self._nodes.get(message_id):
            if earlier.parent_id != parent_id or earlier.message != message:
                raise RowError(f"is also the id of another message, at {earlier.where}", "message_id")
            self.dropped["a message given twice"] += 1
            return
        node = _Node(where, parent_id, message, rank, is_deleted)
        self._nodes[message_id] = node
        # An answer with no parent is no root: it has lost its question, like one whose parent is not in the data.
        self._replies[_LOST_PARENT if parent_id is None and node.is_answer else parent_id].append(message_id)

    def examples(self, kind: str) -> Iterator[tuple[str, Example | RowError]]:
        """Yield each example for rows of `kind`, and each fault, with where its last message stands."""
        yield from self._find_unreachable()
        for root_id in self._replies[None]:
            stack: list[tuple[str, list[Message]]] = [(root_id, [])]
            while stack:
                message_id, ancestors = stack.pop()
                node = self._nodes[message_id]
                if node.is_deleted:
                    self.dropped["deleted, or below a deleted message"] += len(self._with_descendants([message_id]))
                elif len(ancestors) >= MAX_TURNS:
                    yield node.where, RowError(TOO_MANY_TURNS)
                else:
                    chat = [*ancestors, node.message]
                    stack += [(reply_id, chat) for reply_id in reversed(self._replies[message_id])]
                    for example in self._examples_at(message_id, chat, kind):
                        example.is_chat = True
                        example.split_group = root_id  # the branches of one tree share their first turns
                        yield node.where, example

    def _examples_at(self, message_id: str, chat: list[Message], kind: str) -> Iterator[Example]:
        """Yield the examples for one message. `chat` leads from the root to that message."""
        node = self._nodes[message_id]
        replies = [self._nodes[reply_id] for reply_id in self._replies[message_id]]
        replies = [reply for reply in replies if not reply.is_deleted]

        if kind == "prompt" and node.message["role"] == "user":
            yield Example(chat)
        elif kind == "sft" and node.is_answer and not self._has_answer_below(message_id):
            yield Example(chat[:-1], chat[-1:])  # a branch, up to its last answer
        elif kind == "sft" and not node.is_answer and not replies:
            self.dropped["a message with no answer"] += 1
        elif kind == "preference":
            ranked = [(reply.rank, reply.message) for reply in replies if reply.is_answer and reply.rank is not None]
            ranked.sort(key=lambda pair: pair[0])
            for (better_rank, better), (worse_rank, worse) in combinations(ranked, 2):
                if better_rank < worse_rank:
                    yield Example(chat, [better], rejected=Side(chat, [worse]))

    def _has_answer_below(self, message_id: str) -> bool:
        stack = list(self._replies[message_id])
        while stack:
            descendant_id = stack.pop()
            descendant = self._nodes[descendant_id]
            if descendant.is_deleted:
                continue
            if descendant.is_answer:
                return True
            stack += self._replies[descendant_id]
        return False

    def _find_unreachable(self) -> Iterator[tuple[str, RowError]]:
        """Count the messages that descend from a missing one, and yield an error for each that is in a cycle."""
        missing_ids = [each for each in self._replies if each is not None and each not in self._nodes]
        orphans = self._with_descendants([reply for each in missing_ids for reply in self._replies[each]])
        if orphans:
            self.dropped["an orphan, whose conversation's start is not in the data"] += len(orphans)
        accounted_for = {*orphans, *self._with_descendants(self._replies[None])}
        for message_id, node in self._nodes.items():
            if message_id not in accounted_for:
                yield node.where, RowError("leads into a cycle: a message is its own ancestor", "parent_id")

    def _with_descendants(self, message_ids: list[str]) -> list[str]:
        found = list(message_ids)
        for message_id in found:  # the list grows as it is walked, breadth first
            found += self._replies[message_id]
        return found


def _as_id(value: object) -> str:
    """Return an id as text. pandas saves a whole number as `7.0` in a column that has gaps."""
    return "" if value is None else str(value).removesuffix(".0")
