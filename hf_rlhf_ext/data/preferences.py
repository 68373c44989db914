"""Pairs: TRL's explicit and implicit prompts, HH transcripts, ShareGPT pairs, whole texts, verdicts and scores."""

import hashlib
from collections.abc import Iterator
from itertools import product
from typing import Any

from ..records import Content, Message, Row
from .errors import Dropped, RowError
from .examples import CUE, Example, Side, is_rendered, is_transcript, split_pair
from .instructions import question_of, with_opening
from .messages import as_content, as_messages, as_turns, split_last_answer
from .values import as_list, as_number, as_object
from .verdicts import score_answers

_SIDES = ("chosen", "rejected")
_LISTS = ("responses", "completions", "response")
_ANSWER_KEYS = ("response", "completion", "answer", "text", "content")
_SCORE_KEYS = ("overall_score", "score", "reward", "rating", "rank")


def holds_its_prompt(fields: Row) -> bool:
    """Whether each side is a whole text, which starts with its prompt."""
    sides = [
        (fields[side], fields.get(f"{side}_prompt") or fields.get("prompt") or None)
        for side in _SIDES
        if side in fields
    ]
    return all(isinstance(text, str) and isinstance(start, str) and text.startswith(start) for text, start in sides)


def are_dialogues(fields: Row) -> bool:
    """Whether each side is a list of messages or an HH transcript, and so shows where its answer starts."""
    return all(not isinstance(fields[side], str) or CUE in fields[side] for side in _SIDES)


def are_conversations(first: str, second: str, fields: Row) -> bool:
    """Whether two answers are whole conversations, which hold their prompt, as in Chatbot Arena's files."""
    return all(isinstance(as_content(fields[name], name), list) for name in (first, second))


def read_whole_texts(fields: Row) -> Iterator[Example]:
    yield _example(fields, fields.get("prompt"), whole=True)


def read_pair(fields: Row) -> Iterator[Example]:
    """Each side is one answer, or a list of whole answers."""
    if not any(_is_list_of_answers(fields.get(side)) for side in _SIDES):
        yield _read_one_pair(fields)
        return
    if "rejected" not in fields:
        yield from (_read_one_pair(fields | {"chosen": answer}) for answer in fields["chosen"])
        return
    chosen, rejected = (fields[side] if _is_list_of_answers(fields[side]) else [fields[side]] for side in _SIDES)
    if len(chosen) > 1 and len(rejected) > 1 and chosen[0] == rejected[0]:
        raise RowError(
            "starts with the same item as the rejected side, so its items may be the turns or the steps of one answer, "
            "and not whole answers. Write each side as text or as messages",
            "chosen",
        )
    # Lists of one length are matched item by item, as RM-Bench matches answers of one style.
    pairs = list(zip(chosen, rejected, strict=True) if len(chosen) == len(rejected) else product(chosen, rejected))
    for better, worse in pairs:
        example = _read_one_pair(fields | {"chosen": better, "rejected": worse})
        if len(pairs) > 1 and "split_group" not in fields:  # the pairs of one prompt must not be split apart
            example.group = hashlib.sha256(ascii(example.prompt).encode()).hexdigest()[:16]
        yield example


def _is_list_of_answers(side: object) -> bool:
    if not (isinstance(side, list) and side):
        return False
    if all(isinstance(answer, str | list) for answer in side):
        return True
    # One answer has several messages only where a tool call or another speaker stands between them.
    if len(side) == 1 or not all(isinstance(answer, dict) for answer in side):
        return False
    messages = as_messages(side, "chosen")
    return all(message.keys() == {"role", "content"} and message["role"] == "assistant" for message in messages)


def _read_one_pair(fields: Row) -> Example:
    prompt = _prompt_of(fields)
    if fields.get("prompt") == "" and not prompt and not ("rejected" in fields and are_dialogues(fields)):
        raise Dropped("the prompt is empty")
    whole = is_transcript(prompt) or is_rendered(prompt) if prompt else "chosen_prompt" not in fields
    return _example(fields, prompt, whole=whole)


def read_rejected_answer(fields: Row) -> Iterator[Example]:
    """A conversation that ends on the chosen answer, with the rejected one beside it, as in ms-swift's files."""
    prompt, answer = split_last_answer(as_messages(fields["messages"], "messages"))
    if not answer:
        raise RowError("has no assistant turn to be the chosen side", "messages")
    yield from read_pair(fields | {"messages": prompt, "chosen": answer})


def read_verdict(first: str, second: str, verdict: str, fields: Row) -> Iterator[Example]:
    scores = score_answers(fields[verdict], verdict, (first[-1], second[-1]))
    yield from _best_and_worst(fields, [fields[first], fields[second]], list(scores))


def read_two_scores(first: str, second: str, fields: Row) -> Iterator[Example]:
    scores = [as_number(fields[name], name) for name in ("first_score", "second_score")]
    yield from _best_and_worst(fields, [fields[first], fields[second]], scores)


def has_scored_answers(fields: Row) -> bool:
    items = next(fields[name] for name in _LISTS if name in fields)
    return "scores" in fields or any(f"{key}{quote}:" in str(items) for key in _SCORE_KEYS for quote in "'\"")


def has_only_scored_answers(fields: Row) -> bool:
    """Whether the scored answers are all that there is to imitate."""
    return fields.keys().isdisjoint(("response", "completion", "chosen")) and has_scored_answers(fields)


def read_scored_answers(fields: Row) -> Iterator[Example]:
    field = next(name for name in _LISTS if name in fields)
    answers = as_list(fields[field], field)
    if "scores" in fields:
        scores = [as_number(score, "scores") for score in as_list(fields["scores"], "scores")]
        if len(scores) != len(answers):
            raise RowError(f"has {len(scores)} items for {len(answers)} answers", "scores")
    else:
        items = [as_object(item, field) for item in answers]
        text, score = (next((key for key in keys if key in items[0]), "") for keys in (_ANSWER_KEYS, _SCORE_KEYS))
        answers = [item.get(text) for item in items]
        scores = [as_number(item.get(score), field) * (-1 if score == "rank" else 1) for item in items]
    yield from _best_and_worst(fields, answers, scores)


def _best_and_worst(fields: Row, answers: list[Any], scores: list[Any]) -> Iterator[Example]:
    if min(scores) == max(scores):
        raise Dropped("the answers are tied")
    chosen, rejected = (answers[scores.index(pick(scores))] for pick in (max, min))
    if conversations := _as_conversations(fields.get("prompt"), chosen, rejected):
        fields = {name: value for name, value in fields.items() if name != "prompt"}
        chosen, rejected = conversations
    yield from read_pair(fields | {"chosen": chosen, "rejected": rejected})


def _as_conversations(prompt: object, *answers: object) -> list[list[Message]]:
    """Chatbot Arena's tables give the user's turns as one list, and each model's replies as another."""
    try:
        questions, *replies = (as_list(value, "prompt") for value in (prompt, *answers))
    except RowError:
        return []
    if not all(isinstance(text, str) for text in questions) or any(len(each) != len(questions) for each in replies):
        return []
    return [
        as_messages([{"user": asked, "assistant": said} for asked, said in zip(questions, each, strict=True)], "prompt")
        for each in replies
    ]


def _example(fields: Row, prompt: Content | None, *, whole: bool) -> Example:
    twin = {"rejected": fields["chosen"], "rejected_prompt": fields.get("chosen_prompt")}
    chosen, rejected = split_pair(
        fields | {"prompt": prompt} | ({} if "rejected" in fields else twin), may_repeat=whole
    )
    if not prompt and not chosen.prompt:
        raise RowError('there is no prompt, and the two sides share no start; name it with columns={"prompt": ...}')
    if isinstance(chosen.prompt, list) and chosen.prompt and fields.get("system"):
        system = {"system": fields["system"]}
        chosen, rejected = (Side(with_opening(side.prompt, system), side.answer) for side in (chosen, rejected))
    chat = not whole or isinstance(chosen.answer, list)
    return Example(*chosen, chat=chat, rejected=rejected if "rejected" in fields else None)


def _prompt_of(fields: Row) -> Content | None:
    if "messages" in fields:
        messages = as_messages(fields["messages"], "messages")
        if messages[-1]["role"] != "assistant":
            return with_opening(messages, fields)
        # Otherwise it is a copy of the chosen side, as in UltraFeedback.
        answer_alone = len(as_turns(as_content(fields["chosen"], "chosen"), "assistant")) == 1
        if answer_alone and fields.keys().isdisjoint(("prompt", "question")):
            return with_opening(messages[:-1], fields) if len(messages) > 1 else None
    if any(fields.get(field) for field in ("prompt", "question", "input")):
        repeated = "prompt" in fields and "input" in fields and str(fields["input"]) in str(fields["prompt"])
        return question_of(fields | {"input": None} if repeated else fields)
    return None
