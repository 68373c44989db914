"""Texts, prompts with answers, conversations, multiple-choice questions and OpenAssistant's trees."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import combinations, product
from string import ascii_uppercase as LETTERS
from typing import Any

from ..records import Content, Message, Row
from .errors import MAX_TURNS, TOO_MANY_TURNS, AmbiguityError, Dropped, RowError
from .examples import Example, Side, is_rendered
from .messages import GAP, as_content, as_messages, as_role, as_turns, split_last_answer, turn
from .truth import Candidate, disagreement
from .values import as_list, as_number, as_object, as_segments, as_text, parse_cell

_NO_INPUT = re.compile(r"\s*<no[ _]?input>\s*", re.IGNORECASE)  # left in by the prompt that generated Alpaca
_LABELS = (r"\({}\)", r"(?<![A-Za-z]){} ?\)", r"(?<![A-Za-z]){} ?[.．:：、]")
"""Ways to write an option's letter. One text keeps to one."""


def read_text(fields: Row) -> Iterator[Example]:
    text = as_content(fields["text"], "text")
    if isinstance(text, list):
        yield from read_conversation(fields | {"messages": text})
    elif text.strip():
        yield Example(text=text)
    else:
        raise Dropped("the text is empty")


def read_segments(fields: Row) -> Iterator[Example]:
    yield Example(segments=[{"text": text, "mask": int(mask)} for text, mask in as_segments(fields["segments"])])


def read_conversation(fields: Row) -> Iterator[Example]:
    messages = _conversation(fields)
    if messages[-1]["role"] != "assistant":
        field = "completion" if "completion" in fields else "response"
        yield Example(messages, answer_of(fields[field], field) if field in fields else None, chat=True)
    else:
        yield Example(*split_last_answer(messages), chat=True)


def read_conversation_prompt(fields: Row) -> Iterator[Example]:
    messages = _conversation(fields)
    while messages and messages[-1]["role"] == "assistant":
        messages.pop()
    yield Example(messages)


def read_completion(fields: Row) -> Iterator[Example]:
    if "prompt" not in fields or fields.get("context") or fields.get("input"):
        yield Example(question_of(fields), answer_of(fields["completion"], "completion"), chat=True)
    else:
        prompt = with_opening(as_content(fields["prompt"], "prompt"), fields)
        yield Example(prompt, as_content(fields["completion"], "completion"))


def read_response(fields: Row) -> Iterator[Example]:
    question = question_of(fields)
    yield Example(question, answer_of(fields["response"], "response"), chat=not is_rendered(question))


def read_instances(fields: Row) -> Iterator[Example]:
    for item in as_list(fields["instances"], "instances"):
        instance = as_object(item, "instances")
        if instance.get("output") is None:
            raise RowError("has an item with no `output`", "instances")
        question = question_of(fields | {"input": instance.get("input")})
        yield Example(question, answer_of(instance["output"], "instances"), chat=True)


def read_prompt(fields: Row) -> Iterator[Example]:
    yield Example(with_opening(as_content(fields["prompt"], "prompt"), fields))


def read_question(fields: Row) -> Iterator[Example]:
    question = question_of(fields)
    yield Example(question, chat=not is_rendered(question))


def read_whole_text(fields: Row) -> Iterator[Example]:
    prompt, whole = as_text(fields["prompt"], "prompt"), as_text(fields["input"], "input")
    yield Example(prompt, whole.removeprefix(prompt), chat=not whole.startswith(prompt))


def question_of(fields: Row) -> Content:
    """What the user asks: any context, the question, and any input, with blank lines between."""
    field = next(field for field in ("prompt", "question", "input", "messages") if field in fields)
    question = as_content(fields[field], field)
    if isinstance(question, str):
        passages = [text for text in passages_of(fields.get("context") or "") if len(text) < 20 or text not in question]
        extra = "" if field == "input" or fields.get("input") is None else as_text(_spelled(fields["input"]), "input")
        if _NO_INPUT.fullmatch(extra) or (is_rendered(extra) and question in extra):
            extra = ""
        question = GAP.join(part for part in (*passages, question, extra) if part.strip())
        if not question:
            raise Dropped("the prompt is empty")
    return with_opening(question, fields)


def passages_of(context: Any) -> list[str]:
    """One text, or a list that a table may spell out. A passage may be a list of sentences, or a title and a text."""
    with suppress(RowError):
        spelled = parse_cell(context, "context")
        context = (
            spelled if isinstance(spelled, list) and all(isinstance(x, str | list | dict) for x in spelled) else context
        )
    passages = []
    for item in context if isinstance(context, list) else [context]:
        if isinstance(item, dict) and item.keys() & {"text", "content"}:
            item = [item[key] for key in ("title", "text", "content") if item.get(key)]
        passages.append("\n".join(map(_as_written, item if isinstance(item, list) else [item])))
    return passages


def _as_written(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def with_opening(prompt: Content, fields: Row) -> Content:
    """`prompt` after the row's `system` and `history` columns, where it has them."""
    opening = _history(fields["history"]) if fields.get("history") else []
    first = (opening or as_turns(prompt, "user"))[0]
    if fields.get("system") and first["role"] != "system":
        opening.insert(0, turn("system", as_text(fields["system"], "system")))
    return opening + as_turns(prompt, "user") if opening else prompt


def _conversation(fields: Row) -> list[Message]:
    items = parse_cell(fields["messages"], "messages")
    if items == []:
        raise Dropped("the conversation is empty")
    if isinstance(items, list) and all(isinstance(item, str) for item in items):  # LIMA: the two speak in turn
        items = [turn(("user", "assistant")[index % 2], text) for index, text in enumerate(items)]
    return as_turns(with_opening(as_messages(items, "messages"), fields), "user")


def _history(value: object) -> list[Message]:
    pairs = parse_cell(value, "history")
    if isinstance(pairs, list) and all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in pairs):
        roles = ("user", "assistant")
        return [turn(role, as_text(text, "history")) for pair in pairs for role, text in zip(roles, pair, strict=True)]
    return as_messages(pairs, "history")


def answer_of(value: object, field: str) -> Content:
    if isinstance(value, dict) and "text" in value and "role" not in value:  # SQuAD
        value = value["text"]
    if isinstance(value, list) and all(isinstance(item, str) for item in value):  # several accepted answers
        value = value[0] if value else ""
    answer = as_content(_spelled(value), field)
    if isinstance(answer, str) and not answer.strip():
        raise Dropped("the answer is empty")
    return answer


def _spelled(value: object) -> Any:
    return str(value) if type(value) in (int, float) else value


def has_options(fields: Row) -> bool:
    return (
        isinstance(fields.get("prompt", fields.get("question")), str) and 1 < len(_options(fields.get("choices"))) <= 26
    )


def with_options(fields: Row) -> Row:
    """A question gets its options, under letters. A text of options that can't be split is added as it is."""
    field, given = "prompt" if "prompt" in fields else "question", fields.get("choices")
    if given is None or not isinstance(question := fields.get(field), str):
        return fields
    if not has_options(fields):
        return fields | {field: f"{question}\n{given}"} if isinstance(given, str) and given not in question else fields
    lettered = list(zip(LETTERS, map(str, _options(given).values()), strict=False))
    if all(re.search(rf"\b{letter}\W+{re.escape(text)}", question) for letter, text in lettered):
        return fields
    return fields | {field: "\n".join([question, *(f"{letter}. {text}" for letter, text in lettered)])}


def read_multiple_choice(fields: Row, *, chat: bool = False) -> Iterator[Example]:
    options, field = _options(fields["choices"]), "prompt" if "prompt" in fields else "question"
    letter = _right_letters(fields, options)
    worded = fields.get("response") if isinstance(fields.get("response"), str) else None
    answer = answer_of(worded, "response") if worded and not _letters(worded, options, "response") else letter
    yield Example(question_of(fields), answer, chat=chat or field == "question", ground_truth=letter)


def _right_letters(fields: Row, options: dict[str, Any]) -> str | None:
    """The letters of the right options. Columns that name different options are an error."""
    truths: list[Candidate] = fields.get("truths", [])
    keys = [key for key in ("right_choice", "ground_truth", "response", "label") if key in fields]
    sources = [truth for truth in truths if truth.is_named]
    sources += [Candidate(key, fields[key]) for key in keys] + truths
    for source in sources:
        if letters := _letters(source.value, options, source.column):
            break
    else:
        return None
    right_text = dict(zip(LETTERS, map(str, options.values()), strict=False)).get(letters)
    for rival in truths:
        try:
            rival_letters = _letters(rival.value, options, rival.column)
        except RowError:
            continue
        if rival_letters not in (None, letters) and str(rival.value) != right_text:
            column = fields["column_names"].get(source.column, source.column)
            raise disagreement(source._replace(column=column), rival, "ground_truth")
    return letters


def _options(value: object) -> dict[str, Any]:
    """Each option under its own label, or else its letter. Empty for a value that holds no options."""
    with suppress(RowError):
        value = parse_cell(value, "choices")
    if isinstance(value, list) and all(isinstance(item, dict) and {"label", "text"} <= item.keys() for item in value):
        value = {item["label"]: item["text"] for item in value}
    elif isinstance(value, dict) and all(isinstance(value.get(key), list) for key in ("label", "text")):
        value = dict(zip(value["label"], value["text"], strict=False))
    elif isinstance(value, str | list):
        items = value.splitlines() if isinstance(value, str) else value
        labelled = _split_at_letters("\n".join(map(str, items)))
        fits = labelled and (isinstance(value, str) or len(labelled) == len(items))
        value = dict(zip(LETTERS + "?", labelled if fits else items, strict=False))
    if not isinstance(value, dict) or any(len(str(key)) > 1 or isinstance(x, list | dict) for key, x in value.items()):
        return {}
    return {str(label).upper(): option for label, option in value.items() if option is not None}


def _split_at_letters(text: str) -> list[str]:
    """The options of a text that starts with A's. Only the next letter is looked for, as "F." may be in a name."""
    for label, letters in product(_LABELS, (LETTERS, LETTERS.lower())):
        if first := re.match(r"\s*" + label.format(letters[0]), text):
            options, rest = list[str](), text[first.end() :]
            for letter in letters[1:]:
                marks = list(re.finditer(label.format(letter), rest))
                marks = [mark for mark in marks if rest[: mark.start()].rstrip(" ").endswith("\n")] or marks
                if len(marks) != 1:  # with two, it is not known where the option ends
                    return [*options, rest.strip()] if options and not marks else []
                options.append(rest[: marks[0].start()].strip().rstrip(",;").rstrip())
                rest = rest[marks[0].end() :]
            return [*options, rest.strip()]
    return []


def _letters(answer: object, options: dict[str, Any], field: str) -> str | None:
    """Of the one option that `answer` names, or of several, as in "AD", "A, D" or a list."""
    if not isinstance(answer, list) and (letter := _letter(answer, options, field)):
        return letter
    is_letters = isinstance(answer, str) and re.fullmatch(r"[A-Z\s,;/、'\"\[\]()]+", answer)
    named = answer if isinstance(answer, list) else re.findall("[A-Z]", str(answer)) if is_letters else []
    letters = [_letter(each, options, field) for each in named]
    return "".join(sorted(map(str, letters))) if all(letters) and 0 < len(letters) == len(set(letters)) else None


def _letter(answer: object, options: dict[str, Any], field: str) -> str | None:
    """Of the option that `answer` names by its label, its text, or its index counted from 0."""
    if (word := str(answer).strip("(). ").upper()) in options:
        return LETTERS[list(options).index(word)]
    indices = {index for index, option in enumerate(options.values()) if option == answer}
    if re.fullmatch("[0-9]{1,2}", word) and (int(word) < len(options) or not indices):
        indices = {int(word)} if int(word) in indices else indices | {int(word)}
        if len(indices) > 1 or int(word) >= len(options):
            kind = AmbiguityError if int(word) == len(options) else RowError
            raise kind(f"is {answer!r}, which does not name one option, counting from 0; give its letter", field)
    return LETTERS[min(indices)] if indices else None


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
