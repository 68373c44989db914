"""Finds the one answer that a solution ends on. The gold answer plays no part, so listing guesses gains nothing."""

import re
from collections.abc import Iterator

# An answer is short and comes last. The bounds keep every search here fast, whatever a policy writes.
_SEARCHED = 20_000
_STATEMENT = 1_000

SCALES = {"dozen": 12, "thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}

_BOX = re.compile(r"\\(?:boxed|fbox|framebox)(?![a-zA-Z])\s*")
_BETWEEN_BOXES = re.compile(r"(?:[\s$]|\\[][(),; ]|\\q?quad|\\text|[{}]|[a-zA-Z]\s*=|(,|\band\b|\bor\b))*")
_TAG = re.compile(r"[<\[]answer[>\]]((?:(?![<\[]answer[>\]]).){0,1000}?)[<\[]/answer[>\]]", re.I | re.S)
_OPEN_TAG = re.compile(r"(?i)[<\[]answer[>\]](?!.{0,1000}?[<\[]/answer[>\]])", re.S)
_LAYOUT = re.compile(r"\\(?:left|right|displaystyle|[,;! ()\[\]])|[\s${}]")
_TASK = re.compile(
    r"(?i)[?？]\W*$|(?:^\W*|[,:] |then )(?:find|compute|calculate|evaluate|simplify|solve|determine|express|expand"
    r"|factor|convert|write|give|enter|round|what|how)\b|(?:\bnot|n't) (?:know|sure)"
)
_HEDGE = re.compile(r"(?i)\b(?:or|maybe|perhaps|possibly|guess\w*|could be|might be)\b")
_HASHES = re.compile(r"(?<!#)####(?!#)")
_PHRASE = re.compile(
    r"(?i:\banswer(?:\s+to\s+(?:\w+\s+){1,3}?)?[\s*]{0,5}(?:(?:is|(?:would|will|should|must)\s+be)\b[ *]{0,5}:?|[:=：])"
    r"|\bfinal answer[ *]{0,5}$|^[#* ]{0,8}answer[ *]{0,5}$)|^A:(?!.*\n+B:)|答案(?:是|为)?[:：]?",
    re.M,
)
_FIELD = re.compile(r'"(?:final_)?answer"\s*:\s*(?:"([^"\n]{1,200})"|(-?[\d.]+))', re.I)
# What stands before an "answer is" that speaks of some other answer, or passes a remark on one.
_ASIDE = re.compile(r"(?i)\b(?:(?:each|every|per|an?)(?: (?!the )\w+)?|this|wrong|incorrect|find the) $")
_SPECIAL_TOKEN = re.compile(r"<[|｜][^<>\s]{1,30}[|｜]>|</s>|<(?:eos|pad|end_of_turn)>")
_NEXT_QUESTION = re.compile(r"\n[ *#\[]{0,5}(?:Q|Question|Problem|Human|User)[\]*]{0,2}:")
_CONCLUSION = re.compile(r"\\boxed\{[^}]|####\s*\$?-?\d|[Tt]he (?:final )?answer is")
_IN_BRACKETS = re.compile(r"(?<=\s)\((?=[^()]*(?<![\\{a-zA-Z])[a-z]{3})[^()\\$]*\)")
_PREMISE = re.compile(r"^.*,\s(?:and )?so\s")
_BOUND = re.compile(r"(?i)(?:less|more|greater|fewer|smaller|larger) than\b")
_HEADING = re.compile(r"(?:\d+[.):]\**\s+\**[A-Z]|(?i:step|part|case|example)\s*\d)")
_MATHS = re.compile(
    r"\$\$(.+?)\$\$|\\\[(.+?)\\\]|\\\((.+?)\\\)|(?<![\\\d])\$(?![\d,.]+\s+[a-z]{2})((?:\\.|[^$\\\n])+)\$(?!\d)", re.S
)
_IGNORED = re.compile(r"<<[^<>]*>>|[\0`]|(?:\bnot|n't)(?: be)?\s+\S*\d\S*")
_REMARK = re.compile(r"(?i)correct|right|wrong|reasonable|valid|consistent|verified|confirmed|follows|below|\bnot\b")
_NOT_ONE_FORMULA = re.compile(r"(?<![\\{a-zA-Z])[^\W\d_π]{2}|\d\s\(|\$|\\[(\[]|<<|[\u3000-\u9fff]")
_REASON = re.compile(r"\s(?:because|since)\s")
_BOLD = re.compile(r"(?<![\d)])\*\*([^*\n]+)\*\*")
_TOKEN = re.compile(r"\n|(?:\\(?:text|mbox|mathrm)\w*\{[^{}]*\}|[^\s\0\u3000-\u9fff，：])+|\0|[\u3000-\u9fff，：]+")
_SCALE = re.compile(rf"(?:{'|'.join(SCALES)})s?\W*|(?i:[ap]\.?m)\W*")
_OPERATOR = re.compile(r"[-+*/^=<>×÷−≤≥≈±·]+")
_NUMBER = re.compile(r"\d+(?:,\d{3})*(?:\.\d+)?")
_UNITS = "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen"
_TENS = "twenty thirty forty fifty sixty seventy eighty ninety"
_COUNTS = {word: count for count, word in enumerate(f"{_UNITS} seventeen eighteen nineteen".split())}
_COUNTS |= {word: 10 * count for count, word in enumerate(_TENS.split(), 2)}


def final_answer(text: str, question: str = "", *, require_marked: bool = False, cut_off: bool = False) -> str | None:
    """The last marked answer in `text`, or else the value in its closing sentence.

    `question` tells the result in that sentence from the numbers that it only repeats. Of a text that was `cut_off`,
    only a mark that had ended counts.
    """
    opened = "<think>" if question.rstrip().endswith("<think>") else ""
    text = (opened + text).rpartition("</think>")[2].partition("<think>")[0]
    text = _SPECIAL_TOKEN.sub("\n", text[-_SEARCHED:])
    if len(question.split()) > 3:
        text = text.replace(question.strip(), "\n")
    # A base model goes on to make up a next question, and answers that too.
    if (concluded := _CONCLUSION.search(text)) and (next_question := _NEXT_QUESTION.search(text, concluded.end())):
        text = text[: next_question.start()]
    if cut_off:  # "#### 12" may have been on its way to 125.
        ends = [end.end() for end in re.finditer(r"\n|[.!?]\s|/answer[>\]]", text)]
        ends += [end for _, end, content in _boxes(text) if content and text[end - 1] == "}"]
        text = text[: max(ends, default=0)]
    if (cut := _unclosed_mark(text)) is not None or cut_off:
        return marked_answer(text[:cut], question)
    return marked_answer(text, question) or (None if require_marked else _closing(text, question))


def is_copied(part: str, question: str) -> bool:
    """Whether `part` stands in `question`, spacing and LaTeX's sizes aside."""
    part, question = (_LAYOUT.sub("", text.casefold()).replace("dfrac", "frac") for text in (part, question))
    return part.rstrip(".") in question


def marked_answer(text: str, question: str = "") -> str | None:
    """The last answer that `text` marks as such: in a box or tags, after `####`, or after "the answer is"."""
    text = text[-_SEARCHED:]
    sure: list[tuple[int, str | None]] = [(start, content) for start, _, content in _boxes(text)]
    for tag in _TAG.finditer(text):
        value, at_once = _stated(tag[1], question)
        sure.append((tag.start(), value if at_once else _closing(tag[1], question) or value))
    sure += [(field.start(), _stated(field[1] or field[2], question)[0]) for field in _FIELD.finditer(text)]
    loose = []
    for marker in [*_HASHES.finditer(text)][-20:] + [*_PHRASE.finditer(text)][-20:]:
        rest = text[marker.end() : marker.end() + _STATEMENT]
        if marker[0] == "####" and _HEADING.match(rest.lstrip(" *")):
            continue
        value, at_once = _stated(rest, question)
        line, _, later = text[marker.end() :].strip().partition("\n")
        if marker.start() < 3 and marker[0].endswith(":") and len(line.split()) > 4:
            continue  # "Answer:" may open a whole solution.
        before = text[max(marker.start() - 80, 0) : marker.start()]
        supposed = "would" in marker[0] and re.search(r"(?i)\bif\b[^.\n]*$", before)
        if supposed or (marker[0] != "####" and _ASIDE.search(before)):
            if not re.search(r"\d", later):
                loose.append((marker.start(), value))
        elif at_once:
            sure.append((marker.start(), value))
        elif not (later if marker[0] == "####" else "=" in later):
            # Prose after the marker, as in "this answer is correct", must not displace a box or a plain value.
            loose.append((marker.start(), value))
    found = [mark for mark in sure if mark[1]] or [mark for mark in loose if mark[1]]
    return max(found, key=lambda mark: mark[0])[1] if found else None


def _unclosed_mark(text: str) -> int | None:
    """Where the last box or tag opens, if it is never closed."""
    starts = [tag.start() for tag in [_OPEN_TAG.match(text, max(map(text.rfind, ("<answer>", "[answer]"))))] if tag]
    for box in [*_BOX.finditer(text)][-1:]:
        if text.startswith("{", box.end()) and not _argument(text[box.end() :])[1]:
            starts.append(box.start())
    return min(starts, default=None)


def _closing(text: str, question: str) -> str | None:
    """The value in the last sentence that has one, unless that sentence only sets or repeats the task."""
    sentences = _sentences(text[-2 * _STATEMENT :])
    for index in reversed(range(len(sentences))[-3:]):
        sentence = sentences[index]
        if _TASK.search(sentence) and not re.search(r"=\W*\d[^?]*$", sentence):
            return None
        if (value := _result_in(sentence, question)) is None:
            continue
        if len(sentences) == 1 and value == _trimmed(sentence):
            return value
        if index and not re.search(r"[^\W\d]|=", sentences[index - 1] + sentence):
            return None  # One guess to a line.
        if _HEDGE.search(" ".join(sentences[max(index - 1, 0) : index + 1])) and "=" not in value:
            return None
        reached = re.search(rf"(?:=|\bis)[\s\\$*(]*{re.escape(value)}(?![.,]?\d)", text)
        is_new = "=" in value or reached or _new_numbers(value, question) or not _NUMBER.search(value)
        return value if is_new and not is_copied(sentence, question) else None
    return _in_words(sentences[-1]) if sentences and not is_copied(sentences[-1], question) else None


def _boxes(text: str) -> Iterator[tuple[int, int, str]]:
    """The start, end and content of each box. Boxes joined by a comma, "and" or "or" are one answer: a list."""
    listed: list[str] = []
    previous_end = 0
    for box in [*_BOX.finditer(text)][-50:]:
        content, length = _argument(text[box.end() : box.end() + _STATEMENT])
        gap = _BETWEEN_BOXES.fullmatch(text[previous_end : box.start()]) if box.start() - previous_end < 40 else None
        if not gap:
            listed = []
        if content and content not in listed:
            listed.append(content)
        previous_end = box.end() + length
        yield box.start(), previous_end, ", ".join(listed)


def _argument(text: str) -> tuple[str, int]:
    """The LaTeX argument that `text` starts with, and its length. One that is never closed is empty."""
    if not text.startswith("{"):
        bare = re.match(r"-?\d[\d.,/]*", text)
        return (bare[0].rstrip(".,"), bare.end()) if bare else ("", 0)
    depth = 0
    for brace in re.finditer(r"\\.|[{}]", text):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if depth == 0:
            return text[1 : brace.start()].strip(), brace.end()
    return "", 0


def _stated(rest: str, question: str) -> tuple[str | None, bool]:
    """The value in the sentence that follows a marker, and whether it follows at once."""
    sentences = _sentences(rest.lstrip(" \t\r\n*:"))
    if not sentences:
        return None, False
    sentence = re.sub(r"^(?:about|approximately|exactly|equal to)\s+", "", _REASON.split(sentences[0])[0])
    sentence = re.sub(r"\s+(?:#+|[-+])$", "", sentence)  # A closing "####", or a step's grade.
    if _BOUND.match(sentence):
        return _trimmed(sentence), False
    if re.search(r"[\d\\]", sentence) and not _NOT_ONE_FORMULA.search(sentence):
        return _trimmed(sentence), True
    values, opens = _values(sentence)
    if opens and "=" not in "".join(values[1:]):
        return values[0], True
    return _result_in(sentence, question) or _in_words(sentence), opens


def _sentences(text: str) -> list[str]:
    """Sentences and lines. Displayed maths stays whole."""
    text = _MATHS.sub(lambda maths: " ".join(maths[0].split()).replace(". ", ".\\ "), text)
    parts = re.split(r"\n|(?<=[.!?。])(?<!\\!)(?<!\bRs\.)(?<!\bM[rs]\.)(?<!\bMrs\.)(?<!\bDr\.)\s+", text)
    return [part.strip() for part in parts if re.search(r"\w", part)]


def _result_in(sentence: str, question: str) -> str | None:
    """The value that a sentence arrives at: the one in bold, else after the last `=`, else the one that is new."""
    sentence = re.sub(r"^\W*(?:Step \d+[.:]|\d+[.)]\s)", "", sentence)
    claim = _REASON.split(sentence)[0]
    sentence = claim if re.search(r"\d", claim) and not re.search(r"\b(?:so|then)\b", sentence) else sentence
    for passed_over in (_IN_BRACKETS, _PREMISE):
        shorter = passed_over.sub("", sentence)
        sentence = shorter if _new_numbers(shorter, question) else sentence
    bold = [value for text in _BOLD.findall(sentence) for value in _values(text)[0]]
    values = bold or _values(sentence)[0]
    worked_out = [value for value in values if "=" in value]
    new = [value for value in values if _new_numbers(value, question)]
    if worked_out:
        return worked_out[-1]
    stated = [value for value in values if f" is {value}" in sentence]
    return (new or stated or values[:1])[-1] if values else None


def _new_numbers(text: str, question: str) -> set[str]:
    found, given = ({number.replace(",", "") for number in _NUMBER.findall(part)} for part in (text, question))
    return found - given


def _values(sentence: str) -> tuple[list[str], bool]:
    """The runs of maths between the words of a sentence, and whether it opens with one. "3 or 4" is one run."""
    sentence = _BOLD.sub(r"\1", _IGNORED.sub("", sentence)).strip("*_ ")
    sentence = re.sub(r"(?<=\d) and a half\b", ".5", re.sub(r"\bnegative (?=\d)", "-", sentence))
    sentence = re.sub(r"(?<!from )(?<![\d.,$])(\$?\d[\d.,]*) to (?=\$?\d[\d.,]*\W*$)", r"\1 or ", sentence)
    formulas = iter([maths[maths.lastindex or 0].strip() for maths in _MATHS.finditer(sentence)])
    tokens = _TOKEN.findall(_MATHS.sub("\0", sentence))
    runs: list[list[str]] = [[]]
    for before, token, after in zip(["", *tokens], tokens, [*tokens[1:], ""], strict=False):
        beside_operator = _OPERATOR.fullmatch(before) or _OPERATOR.fullmatch(after)
        if token == "\0":
            runs[-1].append(next(formulas))
        elif token.startswith("(") and before[-1:].isdigit():
            runs += [[], [token] if _is_maths(token) else []]  # An aside, as in "18 (9 + 9)".
        elif token == "x" and before[-1:].isdigit() and _is_maths(after):
            runs[-1].append("*")
        elif _SCALE.fullmatch(token) and runs[-1]:
            runs[-1].append(token)
        elif _is_maths(token) or (len(token.rstrip(".,")) == 1 and beside_operator):
            runs[-1].append(re.sub(r"(?<=\d)(?:/[a-z]{2,}|-[a-z]{3,}|st|nd|rd|th)\b[-a-z]*", "", token))
        elif token in (",", "and", "or") and runs[-1] and (after in ("\0", "and", "or") or _is_maths(after)):
            runs[-1][-1] = runs[-1][-1].rstrip(",") + ","
        else:
            runs.append([])
    texts = [_trimmed(" ".join(run)) for run in runs]
    opens = bool(re.search(r"\w", texts[0]))
    return [text for text in texts if re.search(r"\w", text)], opens


def _is_maths(token: str) -> bool:
    return bool(_OPERATOR.fullmatch(token) or re.search(r"[\d\\π∞√½¼¾]|^(?:pi|sqrt)\b|^\(?[a-z][-+*/^][a-z]\b", token))


def _trimmed(run: str) -> str:
    """A run without the punctuation of the sentence around it."""
    run = run.rstrip(" .,;:!?*\"'").lstrip(" *\"':").removeprefix("- ")
    opened, closed = len(re.findall(r"[(\[]", run)), len(re.findall(r"[)\]]", run))
    return run.removeprefix("(") if opened > closed else run.removesuffix(")") if closed > opened else run


def _in_words(sentence: str) -> str | None:
    """An answer with no digits: a small number spelled out, or a few words such as a name or a choice."""
    words = sentence.strip(" .!*\"'").split()
    spelled = re.findall(r"[a-z]+", re.sub(r"\b(?:no|each|this|that|which|the) one\b|\bone of\b", "", sentence.lower()))
    counts = [_COUNTS[word] for word in spelled if word in _COUNTS]
    if re.search(r"(?i)ty[- ](?:one|two|three|four|five|six|seven|eight|nine)\b", sentence) and len(counts) == 2:
        counts = [sum(counts)]
    if len(counts) == 1 and not re.search(
        r"(?i)hundred|thousand|illion|dozen|hal[fv]|third|quarter|(?:four|fif|six|seven|eigh|nin|ten)th", sentence
    ):
        return str(counts[0])
    return " ".join(words) if 0 < len(words) <= 3 and not _REMARK.search(sentence) else None
