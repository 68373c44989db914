"""The names under which files keep each part of an example.

A *column* is a name in the user's file. A *field* is our name for a part of an example. Names are compared in the form
that `column_key` gives them. `columns.py` uses these tables to match the columns of a record with fields.
"""

import re
from functools import lru_cache
from typing import NamedTuple

ALIASES = {
    "messages": ("conversations", "conversation", "message_data", "dialog", "dialogue", "chat", "context_messages"),
    "question": ("instruction", "query", "problem"),
    "response": ("output", "solution", "answer", "answers", "target"),
    "text": ("sentence", "content", "review", "review_text", "reviewtext", "review_body"),
    "system": ("system_prompt", "system_message", "system_instruction", "systeminstruction"),
    "tools": ("functions",),
    "chosen": ("chosen_response", "response_chosen", "text_chosen", "chosen_text", "preferred", "response_j"),
    "rejected": ("reject", "rejected_response", "response_rejected", "text_rejected", "rejected_text", "response_k"),
    "chosen_answers": ("chosen_responses",),
    "rejected_answers": ("rejected_responses",),
    "rejected_prompt": ("reject_prompt",),
    "sft_weight": ("weights",),
    "label": ("value", "score", "reward", "kto_tag"),
    "completions": ("steps",),
    "ground_truth": ("gold_answer", "answer"),
}
"""Fields with their other names. A column with the field's own name wins. Two of the other names are ambiguous."""

UNALIASED_FIELDS = (
    # Parts of an example.
    *("prompt", "completion", "input", "context", "history", "instances", "segments", "chosen_prompt"),
    # Labels of steps, and numbers of a pair.
    *("labels", "mistake_index", "mistake_number", "weight", "margin"),
    # For reward functions, splits and chat templates.
    *("pass_rate", "data_source", "extra_info", "reward_model", "metadata", "split_group", "chat_template_kwargs"),
    # OpenAssistant's messages.
    *("message_id", "parent_id", "role", "rank", "deleted"),
)
"""Fields that are read only from a column of the same name."""

MESSAGE_COLUMNS = ("messages", *ALIASES["messages"])

QUESTION_AND_RESPONSE_COLUMNS = (
    ("inputs", "targets"),
    ("user", "assistant"),
    ("human", "assistant"),
    ("context", "response"),
    ("input_text", "output_text"),
    ("text_input", "output"),
)
"""Names that are too common to be aliases. They are read only together, and only if no other column is a prompt."""

CHOSEN_AND_REJECTED_COLUMNS = (("preferred_output", "non_preferred_output"), ("chosen_messages", "rejected_messages"))
"""Names for the two sides of a pair that are read only together."""


class VerdictFields(NamedTuple):
    """The fields of two answers, and the field that says which answer is better."""

    first: str
    second: str
    verdict: str


VERDICT_FIELDS = (
    VerdictFields("response_0", "response_1", "better_response_id"),
    VerdictFields("response_1", "response_2", "better_response_id"),
    VerdictFields("response_1", "response_2", "overall_preference"),
    VerdictFields("response_a", "response_b", "winner"),
    VerdictFields("human_ref_a", "human_ref_b", "labels"),
    VerdictFields("response_0", "response_1", "winner"),
    VerdictFields("response_1", "response_2", "winner"),
)

ANSWER_MARKS = (("a", "b", "c"), ("0", "1", "2"), ("1", "2", "3"))
"""The endings that tell the columns of two answers apart, and the ending of a third, with which they are no pair."""

ANSWER_STEMS = ("response", "answer", "output", "completion", "conversation", "generation", "candidate", "summary")
SCORE_STEMS = ("score", "rating", "reward", "winner_model")
VERDICT_COLUMNS = (
    *("winner", "verdict", "preference", "preferred", "label", "human_label", "human_preference", "choice", "chosen"),
    *("better", "judgment", "judgement", "decision"),
)

FIRST_MATCH_FIELDS = {
    "spans": ("spans", "errors", "entities", "feedback"),
    "prediction": ("prediction", "prediction_1"),
    "outcome": ("success", "is_success", "resolved", "solved", "passed", "is_correct", "correctness", "reward"),
    "sampled": ("sampled",),
    "choices": ("choices", "options"),
    "right_choice": ("answerkey", "answer_key", "answer_idx", "answer_index", "correct", "correct_option"),
    "reasoning": ("reasoning", "reasoning_content", "thinking", "complex_cot", "cot", "chain_of_thought"),
    "responses": ("responses",),
    "scores": ("scores",),
    **{field: (field,) for fields in VERDICT_FIELDS for field in fields},
    "overall_preference": ("overall_preference", "preference_strength"),
    # The columns of two answers' scores are found by `SCORE_STEMS`.
    "first_score": (),
    "second_score": (),
}
"""Fields that take the first of their columns that a record has. A prompt row keeps such a column as it is named."""

TRUTH_COLUMNS = (
    *("answer", "final_answer", "expected_answer", "gt_answer", "ground_truth_answer", "solution"),
    *("reference_answer", "correct_answer", "reference", "gold", "target", "true_answer", "right_answer"),
    *("target_answer", "golden_answer", "golden_answers", "gold_answers", "gold_label", "expected_output"),
    *("expected", "gt", "truth"),
)
"""Columns that may hold a prompt's right answer, beside `ground_truth` and `gold_answer`."""

TRUTH_LIKE_COLUMN = re.compile(
    "label|answers|"
    "(correct|true|gold|golden|right|actual|real|ideal|standard|expected|reference|target|gt|ground_truth)"
    "(_(answer|label|output|result|solution|value))?s?"
)
"""A column whose name suggests a right answer. If it differs from the answer that was found, the loader asks."""

CONTEXT_COLUMNS = (
    *("context", "contexts", "passage", "passages", "document", "documents", "article", "paragraph", "story", "body"),
    *("post", "table", "premise", "hypothesis", "hint"),
)
"""Columns that are part of a question, in every kind of row. They stand before the question, in the file's order."""

OPTION_COLUMN = re.compile(r"[a-j]|(?:choice|option|ending|op)_?(?:[a-j]|\d)")
"""A column that holds one option of a multiple-choice question."""

IDENTIFIER_COLUMN = re.compile(r"(.*_)?(id|idx|uid|uuid|index|url|date|timestamp)")
"""A column that identifies its row, and is no part of the example."""

FIELDS = frozenset([*ALIASES, *UNALIASED_FIELDS, *FIRST_MATCH_FIELDS])
KNOWN_COLUMNS = FIELDS.union(*ALIASES.values())

_PANDAS_INDEX = re.compile(r"|unnamed:_\d+|__index_level_\d+__")


@lru_cache(maxsize=4096, typed=True)
def column_key(name: object) -> str:
    """Return a name in lower case with underscores, so that `Chosen Prompt` and ` chosen_prompt ` are one name."""
    return re.sub(r"[\s-]+", "_", str(name).strip(" \t\n\xa0\ufeff\u200b").lower())


def is_index(name: object) -> bool:
    """Return whether `name` is what pandas calls a saved index."""
    return bool(_PANDAS_INDEX.fullmatch(column_key(name)))
