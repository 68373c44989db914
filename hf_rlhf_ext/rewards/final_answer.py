"""Finding the one answer that a maths solution ends on.

The gold answer plays no part in the search, so a policy gains nothing by listing guesses. An answer that is *marked*,
as by a box or "the answer is", comes first. Without one, the answer is the value in the closing sentence.
"""

import re
from collections.abc import Iterator
from typing import NamedTuple

from .sentence_values import (
    NUMBER,
    REASON,
    find_answer_in_words,
    find_result,
    find_values,
    new_numbers,
    split_sentences,
    strip_punctuation,
)

# An answer is short and comes last. These bounds keep every search fast, whatever a policy writes.
_SEARCHED_CHARACTERS = 20_000
_LONGEST_STATEMENT = 1_000
_MOST_BOXES = 50
_MOST_MARKERS = 20
_CLOSING_SENTENCES = 3

# The ways to mark an answer.
_BOX = re.compile(r"\\(?:boxed|fbox|framebox)(?![a-zA-Z])\s*")
_TAGGED = re.compile(r"[<\[]answer[>\]]((?:(?![<\[]answer[>\]]).){0,1000}?)[<\[]/answer[>\]]", re.I | re.S)
_JSON_FIELD = re.compile(r'"(?:final_)?answer"\s*:\s*(?:"([^"\n]{1,200})"|(-?[\d.]+))', re.I)
_HASHES = re.compile(r"(?<!#)####(?!#)")
# "The answer (to this problem) is", "Answer:", a heading "Final answer", "A:" with no "B:" after it, or the Chinese.
_ANSWER_PHRASE = re.compile(
    r"(?i:\banswer(?:\s+to\s+(?:\w+\s+){1,3}?)?[\s*]{0,5}(?:(?:is|(?:would|will|should|must)\s+be)\b[ *]{0,5}:?|[:=：])"
    r"|\bfinal answer[ *]{0,5}$|^[#* ]{0,8}answer[ *]{0,5}$)|^A:(?!.*\n+B:)|答案(?:是|为)?[:：]?",
    re.M,
)

# What looks like a mark, and is none.
_UNCLOSED_TAG = re.compile(r"(?i)[<\[]answer[>\]](?!.{0,1000}?[<\[]/answer[>\]])", re.S)
# After "####", these make it a Markdown heading: "1. Find the total" or "Step 2".
_HEADING = re.compile(r"(?:\d+[.):]\**\s+\**[A-Z]|(?i:step|part|case|example)\s*\d)")
# Before "answer is", these words show that some other answer is meant, or that a remark on one follows.
_OTHER_ANSWER = re.compile(r"(?i)\b(?:(?:each|every|per|an?)(?: (?!the )\w+)?|this|wrong|incorrect|find the) $")
_CONDITION = re.compile(r"(?i)\bif\b[^.\n]*$")

# What may stand between two boxes of one list: spacing, "x =", a comma, "and" or "or".
_BETWEEN_BOXES = re.compile(r"(?:[\s$]|\\[][(),; ]|\\q?quad|\\text|[{}]|[a-zA-Z]\s*=|(,|\band\b|\bor\b))*")
_LONGEST_GAP_BETWEEN_BOXES = 40
_LATEX_LAYOUT = re.compile(r"\\(?:left|right|displaystyle|[,;! ()\[\]])|[\s${}]")
# A sentence that asks a question, sets a task or gives up.
_NO_RESULT = re.compile(
    r"(?i)[?？]\W*$|(?:^\W*|[,:] |then )(?:find|compute|calculate|evaluate|simplify|solve|determine|express|expand"
    r"|factor|convert|write|give|enter|round|what|how)\b|(?:\bnot|n't) (?:know|sure)"
)
_ENDS_IN_EQUATION = re.compile(r"=\W*\d[^?]*$")
_HEDGE = re.compile(r"(?i)\b(?:or|maybe|perhaps|possibly|guess\w*|could be|might be)\b")
_INEQUALITY = re.compile(r"(?i)(?:less|more|greater|fewer|smaller|larger) than\b")
# Signs that a text is more than one bare formula: a word, an aside in brackets, delimiters, a calculator note, Chinese.
_NOT_ONE_FORMULA = re.compile(r"(?<![\\{a-zA-Z])[^\W\d_π]{2}|\d\s\(|\$|\\[(\[]|<<|[\u3000-\u9fff]")
_SPECIAL_TOKEN = re.compile(r"<[|｜][^<>\s]{1,30}[|｜]>|</s>|<(?:eos|pad|end_of_turn)>")
_CONCLUSION = re.compile(r"\\boxed\{[^}]|####\s*\$?-?\d|[Tt]he (?:final )?answer is")
_NEXT_QUESTION = re.compile(r"\n[ *#\[]{0,5}(?:Q|Question|Problem|Human|User)[\]*]{0,2}:")


class _Box(NamedTuple):
    start: int
    end: int
    content: str
    """For the last of several boxes that form a list, the whole list."""


class _Statement(NamedTuple):
    """What follows a marker such as "the answer is"."""

    value: str | None
    is_immediate: bool
    """Whether the value follows the marker at once, with no words between."""


class _Candidate(NamedTuple):
    """An answer that is marked at `position`."""

    position: int
    value: str | None
    is_certain: bool = True
    """An uncertain candidate counts only where the text has no certain one."""


def final_answer(text: str, question: str = "", *, require_marked: bool = False, cut_off: bool = False) -> str | None:
    """The answer that a solution ends on.

    Args:
        text: The solution.
        question: The prompt. It tells the solution's result from the numbers that the solution only repeats.
        require_marked: Accept only a marked answer, and not the value in the closing sentence.
        cut_off: Whether the length limit ended `text`. Then only a marked answer that was complete counts.

    Returns:
        The last marked answer, or else the value in the closing sentence, or else None.

    Example:
        final_answer("She has 9 + 9 = 18 eggs, so the answer is 18.") == "18"
    """
    text = _answering_part(text, question)
    if cut_off:
        text = _drop_unfinished_end(text)
    unclosed = _find_unclosed_mark(text)
    if unclosed is not None or cut_off:
        return marked_answer(text[:unclosed], question)
    if marked := marked_answer(text, question):
        return marked
    return None if require_marked else _closing_value(text, question)


def _answering_part(text: str, question: str) -> str:
    """`text` without its reasoning, special tokens, copies of the question, and any question that it makes up."""
    if question.rstrip().endswith("<think>"):  # the chat template has opened the reasoning
        text = "<think>" + text
    text = text.rpartition("</think>")[2].partition("<think>")[0]
    text = _SPECIAL_TOKEN.sub("\n", text[-_SEARCHED_CHARACTERS:])
    if len(question.split()) > 3:  # a shorter question may occur by chance
        text = text.replace(question.strip(), "\n")
    # Once a base model has answered, it makes up a next question and answers that too.
    if (conclusion := _CONCLUSION.search(text)) and (next_question := _NEXT_QUESTION.search(text, conclusion.end())):
        text = text[: next_question.start()]
    return text


def _drop_unfinished_end(text: str) -> str:
    """A cut-off text up to its last whole line, sentence, tag or box. "#### 12" may have been going on to 125."""
    ends = [match.end() for match in re.finditer(r"\n|[.!?]\s|/answer[>\]]", text)]
    ends += [box.end for box in _find_boxes(text) if box.content and text[box.end - 1] == "}"]
    return text[: max(ends, default=0)]


def is_copied(part: str, question: str) -> bool:
    """Whether `part` occurs in `question`, ignoring case, spacing and LaTeX's layout."""

    def normalise(text: str) -> str:
        return _LATEX_LAYOUT.sub("", text.casefold()).replace("dfrac", "frac")

    return normalise(part).rstrip(".") in normalise(question)


def marked_answer(text: str, question: str = "") -> str | None:
    """The last answer that `text` marks: in a box, tags or a JSON field, or after `####` or "the answer is"."""
    text = text[-_SEARCHED_CHARACTERS:]
    candidates = [_Candidate(box.start, box.content) for box in _find_boxes(text)]
    for tagged in _TAGGED.finditer(text):
        value, is_immediate = _read_statement(tagged[1], question)
        if not is_immediate:  # the tags hold a worked solution
            value = _closing_value(tagged[1], question) or value
        candidates.append(_Candidate(tagged.start(), value))
    for field in _JSON_FIELD.finditer(text):
        candidates.append(_Candidate(field.start(), _read_statement(field[1] or field[2], question).value))
    for pattern in (_HASHES, _ANSWER_PHRASE):
        for marker in list(pattern.finditer(text))[-_MOST_MARKERS:]:
            if candidate := _read_after_marker(marker, text, question):
                candidates.append(candidate)

    with_value = [candidate for candidate in candidates if candidate.value]
    if not with_value:
        return None
    return max(with_value, key=lambda candidate: (candidate.is_certain, candidate.position)).value


def _read_after_marker(marker: re.Match[str], text: str, question: str) -> _Candidate | None:
    """The answer after `####` or a phrase such as "the answer is"; or None if `marker` marks no answer here."""
    is_hashes = marker[0] == "####"
    statement = text[marker.end() : marker.end() + _LONGEST_STATEMENT]
    line, _, later_lines = text[marker.end() :].strip().partition("\n")
    if is_hashes and _HEADING.match(statement.lstrip(" *")):
        return None
    if marker.start() < 3 and marker[0].endswith(":") and len(line.split()) > 4:
        return None  # this "Answer:" opens a whole solution

    value, is_immediate = _read_statement(statement, question)
    uncertain = _Candidate(marker.start(), value, is_certain=False)
    before = text[max(marker.start() - 80, 0) : marker.start()]
    is_hypothetical = "would" in marker[0] and _CONDITION.search(before)  # "if ..., the answer would be"
    if is_hypothetical or (not is_hashes and _OTHER_ANSWER.search(before)):
        return None if re.search(r"\d", later_lines) else uncertain
    if is_immediate:
        return _Candidate(marker.start(), value)
    # Prose follows the marker, as in "the answer is correct". It must not displace a box or a plain value, and counts
    # for nothing if the solution goes on.
    goes_on = bool(later_lines) if is_hashes else "=" in later_lines
    return None if goes_on else uncertain


def _read_statement(text: str, question: str) -> _Statement:
    """The value in the first sentence of `text`, which follows a marker."""
    sentences = split_sentences(text.lstrip(" \t\r\n*:"))
    if not sentences:
        return _Statement(None, is_immediate=False)
    sentence = REASON.split(sentences[0])[0]
    sentence = re.sub(r"^(?:about|approximately|exactly|equal to)\s+", "", sentence)
    sentence = re.sub(r"\s+(?:#+|[-+])$", "", sentence)  # a closing "####", or the + or - that grades a step

    if _INEQUALITY.match(sentence):  # "less than 5" is not 5
        return _Statement(strip_punctuation(sentence), is_immediate=False)
    if re.search(r"[\d\\]", sentence) and not _NOT_ONE_FORMULA.search(sentence):
        return _Statement(strip_punctuation(sentence), is_immediate=True)
    values, opens_sentence = find_values(sentence)
    if opens_sentence and not any("=" in value for value in values[1:]):
        return _Statement(values[0], is_immediate=True)
    return _Statement(find_result(sentence, question) or find_answer_in_words(sentence), opens_sentence)


def _closing_value(text: str, question: str) -> str | None:
    """The result of the last sentence that has one, unless that sentence only sets the task, repeats it or guesses."""
    sentences = split_sentences(text[-2 * _LONGEST_STATEMENT :])
    for index in reversed(range(len(sentences))[-_CLOSING_SENTENCES:]):
        sentence = sentences[index]
        if _NO_RESULT.search(sentence) and not _ENDS_IN_EQUATION.search(sentence):
            return None
        value = find_result(sentence, question)
        if value is None:
            continue
        if len(sentences) == 1 and value == strip_punctuation(sentence):  # the whole text is the answer
            return value

        last_two = " ".join(sentences[max(index - 1, 0) : index + 1])
        is_list_of_guesses = index > 0 and not re.search(r"[^\W\d]|=", last_two)  # bare numbers, one to a line
        is_hedged = _HEDGE.search(last_two) and "=" not in value
        if is_list_of_guesses or is_hedged or is_copied(sentence, question):
            return None
        # A number from the question is a result only where the solution has arrived at it, after "=" or "is".
        is_derived = "=" in value or re.search(rf"(?:=|\bis)[\s\\$*(]*{re.escape(value)}(?![.,]?\d)", text)
        return value if is_derived or new_numbers(value, question) or not NUMBER.search(value) else None

    if not sentences or is_copied(sentences[-1], question):
        return None
    return find_answer_in_words(sentences[-1])


def _find_unclosed_mark(text: str) -> int | None:
    """Where the last box or answer tag opens, if it is never closed."""
    starts = []
    last_tag = max(text.rfind("<answer>"), text.rfind("[answer]"))
    if tag := _UNCLOSED_TAG.match(text, last_tag):
        starts.append(tag.start())
    if boxes := list(_BOX.finditer(text)):
        rest = text[boxes[-1].end() :]
        _, length = _read_argument(rest)
        if rest.startswith("{") and not length:
            starts.append(boxes[-1].start())
    return min(starts, default=None)


def _find_boxes(text: str) -> Iterator[_Box]:
    """The boxes in `text`. Boxes that are joined by a comma, "and" or "or" are one answer: a list."""
    items: list[str] = []
    previous_end = 0
    for box in list(_BOX.finditer(text))[-_MOST_BOXES:]:
        content, length = _read_argument(text[box.end() : box.end() + _LONGEST_STATEMENT])
        gap = text[previous_end : box.start()]
        if len(gap) >= _LONGEST_GAP_BETWEEN_BOXES or not _BETWEEN_BOXES.fullmatch(gap):
            items = []
        if content and content not in items:
            items.append(content)
        previous_end = box.end() + length
        yield _Box(box.start(), previous_end, ", ".join(items))


def _read_argument(text: str) -> tuple[str, int]:
    """The LaTeX argument that `text` starts with, and its length with the braces. An unclosed one gives ("", 0)."""
    if not text.startswith("{"):
        number = re.match(r"-?\d[\d.,/]*", text)  # "\boxed 12"
        return (number[0].rstrip(".,"), number.end()) if number else ("", 0)
    depth = 0
    for token in re.finditer(r"\\.|[{}]", text):  # an escaped brace is matched whole, and so is not counted
        if token[0] == "{":
            depth += 1
        elif token[0] == "}":
            depth -= 1
        if depth == 0:
            return text[1 : token.start()].strip(), token.end()
    return "", 0
