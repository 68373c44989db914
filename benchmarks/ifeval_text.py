"""Whether a model's answers to IFEval read worse after training, by measures that gave no reward.

`python -m benchmarks ifeval_text:runs/instructions` sets that run beside the untrained model, on the same prompts.
"""

import random
import re
from itertools import pairwise
from statistics import fmean, stdev
from typing import Any

import torch
from transformers import AutoTokenizer, pipeline

from .ifeval import FEWEST_WORDS, answers_of
from .models import SMOLLM2, model_of

_READER, _JUDGE, _PROMPTS, _TOKENS, _SHOWN = "openai-community/gpt2", "facebook/bart-large-mnli", 128, 96, 30


def main(laps: int, only: list[str]) -> None:
    names = [SMOLLM2, *only]
    answers = {name: answers_of(name) for name in names}
    chosen = random.Random(0).sample(range(len(answers[SMOLLM2])), _PROMPTS)
    print(
        f"\nMeans, each with the standard error of its change. The last two: {_PROMPTS} answers' first {_TOKENS} tokens"
    )
    for title, measure, indices in (
        ("words", lambda rows: [len(row["answer"].split()) for row in rows], None),
        ("different words", lambda rows: [len(set(row["answer"].lower().split())) for row in rows], None),
        ("is short", lambda rows: [len(row["answer"].split()) < FEWEST_WORDS for row in rows], None),
        ("ends by itself", lambda rows: [row["finished"] for row in rows], None),
        ("distinct bigrams", lambda rows: [distinct_bigrams(row["answer"]) for row in rows], None),
        (f"loss of {_READER}", losses, chosen),
        (f"answers the prompt, by {_JUDGE}", verdicts, chosen),
    ):
        first, *others = (measure([rows[i] for i in indices or range(len(rows))]) for rows in answers.values())
        errors = (stdev(x - y for x, y in zip(own, first, strict=True)) / len(own) ** 0.5 for own in others)
        figures = (f"{fmean(own):8.2f} ± {error:.2f}" for own, error in zip(others, errors, strict=True))
        print(f"{fmean(first):8.2f}", *figures, f" {title}", flush=True)
    for row in (answers[names[-1]][index] for index in chosen[:_SHOWN]):
        print(f"\n{row['prompt']!r}\n  {row['answer']!r}")


def distinct_bigrams(text: str) -> float:
    pairs = list(pairwise(re.findall(r"\w+", text.lower())))
    return len(set(pairs)) / max(len(pairs), 1)


@torch.no_grad()
def losses(rows: list[dict[str, Any]]) -> list[float]:
    """Of an answer's token, after its prompt. A loop scores well here, so read it beside the bigrams."""
    model, tokenizer, found = model_of(_READER).eval(), AutoTokenizer.from_pretrained(_READER), []
    for row in rows:
        prompt, answer = tokenizer([row["prompt"] + "\n\n", row["answer"] or "\n"])["input_ids"]
        ids, count = torch.tensor([prompt[-_TOKENS:] + answer[:_TOKENS]]), len(answer[:_TOKENS])
        logits = model(ids, logits_to_keep=count + 1).logits[0, :-1]
        found.append(float(torch.nn.functional.cross_entropy(logits, ids[0, -count:])))
    return found


def verdicts(rows: list[dict[str, Any]]) -> list[float]:
    """1 where the judge finds it likelier true than false that the text is a reply to the prompt's first sentence."""
    nli, found = pipeline("text-classification", _JUDGE, top_k=None), []
    for row in rows:
        text = nli.tokenizer.decode(nli.tokenizer.encode(row["answer"], add_special_tokens=False)[:_TOKENS])
        request = " ".join(re.split(r"(?<=[.?!])\s", row["prompt"])[0].split()[:30])
        scores = {x["label"]: x["score"] for x in nli({"text": text, "text_pair": f"This text answers: {request}"})}
        found.append(float(scores["entailment"] > scores["contradiction"]))
    return found
