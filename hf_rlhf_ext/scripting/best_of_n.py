"""Making training rows of one prompt's scored samples: the best one, the best against the worst, and labelled steps."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from operator import itemgetter
from statistics import fmean

from ..data.encoding import SAMPLED_FORMAT
from ..data.messages import as_content, joined, turn
from ..records import Content, Row
from ..rl.prompts import PromptEncoder

_by_reward = itemgetter("reward")


def rows_of(
    row: Row, samples: Sequence[Row], counts: Counter[str], encoder: PromptEncoder
) -> Iterator[tuple[str, Row]]:
    """Make the training rows of one prompt.

    Args:
        row: The prompt's row in the dataset.
        samples: Its lines in `samples.jsonl`.
        counts: If the prompt gives no row for a file, the reason is counted here.

    Yields:
        A file's name ("best", "pairs", "prompts" or "steps"), and a row for that file.
    """
    comparable = _comparable(samples)
    if not comparable:
        counts["with no score, or no majority to stand in for a gold answer"] += 1
        return
    options = {"tools": row.get("tools"), "chat_template_kwargs": encoder.options_of(row)}
    shared = {name: value for name, value in options.items() if value}
    # An environment adds its task to the prompt.
    shared["prompt"] = samples[0]["prompt"] if "turn_rewards" in samples[0] else row["prompt"]

    # A completion that was cut off is never one to imitate.
    acceptable = [sample for sample in comparable if sample["finished"] and sample["right"] is not False]
    if not acceptable:
        counts["with no right and finished sample, so in neither best nor pairs"] += 1
    else:
        best = max(acceptable, key=_by_reward)
        worst = min(comparable, key=_by_reward)
        yield "best", _with_answers(shared, {"completion": best}, encoder)
        if best["reward"] > worst["reward"]:
            yield "pairs", _with_answers(shared, {"chosen": best, "rejected": worst}, encoder)
        else:
            counts["with no sample worse than the best, so not in pairs"] += 1

    if verdicts := [sample["right"] for sample in samples if sample["right"] is not None]:
        majority = samples[0]["stand_in"] | {"by_majority": True} if "stand_in" in samples[0] else {}
        yield "prompts", row | majority | {"pass_rate": fmean(verdicts)}

    distinct = {sample["completion"]: sample for sample in samples if sample.get("steps")}
    for sample in distinct.values():
        labels = [value > 0 for value in sample["step_values"]]
        # `split_group` keeps all solutions to one prompt on the same side of a split.
        yield "steps", shared | {"completions": sample["steps"], "labels": labels, "split_group": str(sample["row"])}


def _comparable(samples: Sequence[Row]) -> list[Row]:
    """A total counts a function's None as 0, so only the scored samples with the fewest Nones can be compared."""
    scored = [sample for sample in samples if sample["reward"] is not None]
    missing = [list(sample.get("rewards", {}).values()).count(None) for sample in scored]
    return [sample for sample, count in zip(scored, missing, strict=True) if count == min(missing)]


def _with_answers(row: Row, samples: dict[str, Row], encoder: PromptEncoder) -> Row:
    """`row` with each of `samples` under its column: as text or messages, and in `sampled` as token ids."""
    (prompt_ids,) = encoder.fitted({0: row})
    prompt = row["prompt"]
    answers: dict[str, Content] = {column: sample["completion"] for column, sample in samples.items()}
    if not isinstance(prompt, str):
        # The turn may have been begun: by the prompt's last message, or by a template that opens the reasoning.
        if prompt[-1]["role"] == "assistant" and not prompt[-1].get("tool_calls"):
            beginning = prompt[-1]["content"]
            prompt = prompt[:-1]
        else:
            opened_reasoning = re.search(r"<think>\s*\Z", encoder.tokenizer.decode(prompt_ids[-16:]))
            beginning = opened_reasoning[0] if opened_reasoning else ""
        answers = {
            column: sample.get("messages") or [turn("assistant", beginning + sample["completion"])]
            for column, sample in samples.items()
        }
    conversations = {column: joined(prompt, as_content(answer, column)) for column, answer in answers.items()}
    if isinstance(prompt, str) and len(samples) == 2:
        answers = conversations  # Whole texts stay raw when they are loaded, where a flat pair would become a chat.

    training_row = row | {"prompt": prompt} | answers
    completion_ids = [sample.get("completion_ids") for sample in samples.values()]
    if all(completion_ids):
        training_row["sampled"] = {
            "format_version": SAMPLED_FORMAT,
            "seal": encoder.encoder.seal(list(conversations.values()), row),
            "prompt_ids": prompt_ids,
            "completion_ids": completion_ids,
        }
    return training_row
