"""Read preference pairs: a chosen and a rejected side, two answers with a verdict, or a list of scored answers.

Each `read_...` function is the reader of a format in `formats.py`. It takes a record's fields and yields examples. A
record with a `chosen` side alone is read here too, since SFT can train on it.
"""

import hashlib
from collections.abc import Iterator, Sequence
from itertools import product

from ..records import Content, Message, Row
from .column_names import VerdictFields
from .errors import Dropped, RowError
from .examples import ASSISTANT_CUE, Example, Side, is_rendered, is_transcript, split_pair
from .instructions import add_system_and_history, build_question
from .messages import as_content, as_messages, as_turns, split_last_answer
from .values import as_list, as_number, as_object
from .verdicts import score_answers

SIDES = ("chosen", "rejected")

_ANSWER_LIST_FIELDS = ("responses", "completions", "response")
# The keys of an item in such a list.
_ANSWER_KEYS = ("response", "completion", "answer", "text", "content")
_SCORE_KEYS = ("overall_score", "score", "reward", "rating", "rank")


def sides_start_with_prompt(fields: Row) -> bool:
    """Return whether each side is a whole text that starts with its prompt, as in PFPO's files."""
    for side in SIDES:
        if side in fields:
            text = fields[side]
            prompt = fields.get(f"{side}_prompt") or fields.get("prompt") or None
            if not (isinstance(text, str) and isinstance(prompt, str) and text.startswith(prompt)):
                return False
    return True


def sides_are_dialogues(fields: Row) -> bool:
    """Return whether each side is a list of messages or an HH transcript, and so shows where its answer starts."""
    return all(not isinstance(fields[side], str) or ASSISTANT_CUE in fields[side] for side in SIDES)


def read_whole_texts(fields: Row) -> Iterator[Example]:
    yield _build_example(fields, fields.get("prompt"), is_raw_text=True)


def read_pair(fields: Row) -> Iterator[Example]:
    """Read a record in which each side is one answer, or a list of whole answers."""
    if not any(_is_list_of_answers(fields.get(side)) for side in SIDES):
        yield _read_one_pair(fields)
        return
    if "rejected" not in fields:
        for answer in fields["chosen"]:
            yield _read_one_pair(fields | {"chosen": answer})
        return

    pairs = _pair_up(_list_answers(fields["chosen"]), _list_answers(fields["rejected"]))
    for chosen, rejected in pairs:
        example = _read_one_pair(fields | {"chosen": chosen, "rejected": rejected})
        if len(pairs) > 1 and "split_group" not in fields:
            # The pairs of one prompt share answers, so they must stay in one split.
            example.split_group = hashlib.sha256(ascii(example.prompt).encode()).hexdigest()[:16]
        yield example


def _is_list_of_answers(side: object) -> bool:
    if not (isinstance(side, list) and side):
        return False
    if all(isinstance(answer, str | list) for answer in side):
        return True
    if len(side) == 1 or not all(isinstance(answer, dict) for answer in side):
        return False
    # One answer has several messages only where a tool call or another speaker stands between them.
    messages = as_messages(side, "chosen")
    return all(message.keys() == {"role", "content"} and message["role"] == "assistant" for message in messages)


def _list_answers(side: object) -> list[object]:
    return side if isinstance(side, list) and _is_list_of_answers(side) else [side]


def _pair_up(chosen: list[object], rejected: list[object]) -> list[tuple[object, object]]:
    if len(chosen) > 1 and len(rejected) > 1 and chosen[0] == rejected[0]:
        raise RowError(
            "starts with the same item as the rejected side, so its items may be the turns or the steps of one answer, "
            "and not whole answers. Write each side as text or as messages",
            "chosen",
        )
    # Lists of one length are matched item by item, as RM-Bench matches the answers of one style.
    if len(chosen) == len(rejected):
        return list(zip(chosen, rejected, strict=True))
    return list(product(chosen, rejected))


def _read_one_pair(fields: Row) -> Example:
    prompt = _find_prompt(fields)
    if prompt:
        return _build_example(fields, prompt, is_raw_text=is_transcript(prompt) or is_rendered(prompt))
    if fields.get("prompt") == "" and not ("rejected" in fields and sides_are_dialogues(fields)):
        raise Dropped("the prompt is empty")
    return _build_example(fields, prompt, is_raw_text="chosen_prompt" not in fields)


def _find_prompt(fields: Row) -> Content | None:
    """Return the prompt that both sides answer, or None if the record has that prompt only inside its sides."""
    if "messages" in fields:
        messages = as_messages(fields["messages"], "messages")
        if messages[-1]["role"] != "assistant":
            return add_system_and_history(messages, fields)
        # A chat that ends on an answer is a copy of the chosen side, as in UltraFeedback.
        chosen_is_one_turn = len(as_turns(as_content(fields["chosen"], "chosen"), "assistant")) == 1
        if chosen_is_one_turn and "prompt" not in fields and "question" not in fields:
            return add_system_and_history(messages[:-1], fields) if len(messages) > 1 else None

    if not any(fields.get(field) for field in ("prompt", "question", "input")):
        return None
    if "prompt" in fields and "input" in fields and str(fields["input"]) in str(fields["prompt"]):
        fields = fields | {"input": None}  # the prompt includes the input already
    return build_question(fields)


def _build_example(fields: Row, prompt: Content | None, *, is_raw_text: bool) -> Example:
    """Build the example of one pair.

    Args:
        is_raw_text: Texts are what the model reads and writes, and each side may repeat the prompt. Otherwise they
            are a question and its answers, and become messages.
    """
    pair = fields | {"prompt": prompt}
    has_rejected = "rejected" in fields
    if not has_rejected:  # pair the chosen side with itself, to split it in the same way
        pair |= {"rejected": fields["chosen"], "rejected_prompt": fields.get("chosen_prompt")}
    chosen, rejected = split_pair(pair, may_repeat_prompt=is_raw_text)
    if not prompt and not chosen.prompt:
        raise RowError('there is no prompt, and the two sides share no start; name it with columns={"prompt": ...}')

    if isinstance(chosen.prompt, list) and chosen.prompt and fields.get("system"):
        system = {"system": fields["system"]}
        chosen = Side(add_system_and_history(chosen.prompt, system), chosen.answer)
        rejected = Side(add_system_and_history(rejected.prompt, system), rejected.answer)
    return Example(
        chosen.prompt,
        chosen.answer,
        is_chat=not is_raw_text or isinstance(chosen.answer, list),
        rejected=rejected if has_rejected else None,
    )


def read_rejected_answer(fields: Row) -> Iterator[Example]:
    """Read a chat that ends on the chosen answer, with the rejected answer beside it, as in ms-swift's files."""
    prompt, answer = split_last_answer(as_messages(fields["messages"], "messages"))
    if not answer:
        raise RowError("has no assistant turn to be the chosen side", "messages")
    yield from read_pair(fields | {"messages": prompt, "chosen": answer})


def answers_are_conversations(first: str, second: str, fields: Row) -> bool:
    """Return whether the fields `first` and `second` are whole chats that include their prompt, as in Chatbot Arena."""
    return all(isinstance(as_content(fields[field], field), list) for field in (first, second))


def read_verdict(names: VerdictFields, fields: Row) -> Iterator[Example]:
    """Read two answers and a verdict, from the fields that `names` gives."""
    scores = score_answers(fields[names.verdict], names.verdict, marks=(names.first[-1], names.second[-1]))
    yield from _read_best_and_worst(fields, [fields[names.first], fields[names.second]], scores)


def read_two_scores(first: str, second: str, fields: Row) -> Iterator[Example]:
    """Read the answers in the fields `first` and `second`, each of which has a score."""
    scores = [as_number(fields[field], field) for field in ("first_score", "second_score")]
    yield from _read_best_and_worst(fields, [fields[first], fields[second]], scores)


def has_scored_answers(fields: Row) -> bool:
    """Return whether the record has a list of `scores`, or answers that carry their own scores."""
    if "scores" in fields:
        return True
    # The printed list is searched, so that a table's cell need not be parsed for this.
    printed = str(next(fields[field] for field in _ANSWER_LIST_FIELDS if field in fields))
    return any(f"{key}{quote}:" in printed for key in _SCORE_KEYS for quote in "'\"")


def has_only_scored_answers(fields: Row) -> bool:
    """Return whether the record has scored answers, and no other answer for SFT to train on."""
    return fields.keys().isdisjoint(("response", "completion", "chosen")) and has_scored_answers(fields)


def read_scored_answers(fields: Row) -> Iterator[Example]:
    field = next(field for field in _ANSWER_LIST_FIELDS if field in fields)
    answers = as_list(fields[field], field)
    if "scores" in fields:
        scores = [as_number(score, "scores") for score in as_list(fields["scores"], "scores")]
        if len(scores) != len(answers):
            raise RowError(f"has {len(scores)} items for {len(answers)} answers", "scores")
    else:
        items = [as_object(item, field) for item in answers]
        answer_key = next((key for key in _ANSWER_KEYS if key in items[0]), "")
        score_key = next((key for key in _SCORE_KEYS if key in items[0]), "")
        answers = [item.get(answer_key) for item in items]
        scores = [as_number(item.get(score_key), field) for item in items]
        if score_key == "rank":  # the lowest rank is the best
            scores = [-score for score in scores]
    yield from _read_best_and_worst(fields, answers, scores)


def _read_best_and_worst(fields: Row, answers: Sequence[object], scores: Sequence[float]) -> Iterator[Example]:
    if min(scores) == max(scores):
        raise Dropped("the answers are tied")
    chosen = answers[scores.index(max(scores))]
    rejected = answers[scores.index(min(scores))]
    if chats := _interleave_turns(fields.get("prompt"), chosen, rejected):
        fields = {field: value for field, value in fields.items() if field != "prompt"}
        chosen, rejected = chats
    yield from read_pair(fields | {"chosen": chosen, "rejected": rejected})


def _interleave_turns(prompt: object, *answers: object) -> list[list[Message]]:
    """Return a chat for each answer, if the prompt and the answers are lists of turns, as in Chatbot Arena's tables."""
    try:
        questions = as_list(prompt, "prompt")
        replies_by_model = [as_list(answer, "prompt") for answer in answers]
    except RowError:
        return []
    if not all(isinstance(question, str) for question in questions):
        return []
    if any(len(replies) != len(questions) for replies in replies_by_model):
        return []

    chats = []
    for replies in replies_by_model:
        exchanges = [{"user": question, "assistant": reply} for question, reply in zip(questions, replies, strict=True)]
        chats.append(as_messages(exchanges, "prompt"))
    return chats
