"""IFEval (Zhou et al., 2023): all 541 prompts, answered greedily, with the verdicts of `if-verifiable`.

`python -m benchmarks ifeval:runs/instructions` scores that run's model. With no folder it scores the untrained one.
Answers are kept in `runs/ifeval/`, where `ifeval_text` reads them.
"""

import json
import random
from pathlib import Path
from statistics import fmean
from typing import Any

from transformers import AutoTokenizer

from .data import DATA
from .greedy import Greedy
from .models import SMOLLM2, model_of

TOKENS, FEWEST_WORDS = 256, 20


def main(laps: int, only: list[str]) -> None:
    import nltk

    nltk.data.find("tokenizers/punkt_tab/english/")  # the checkers need it, so fail before the long sampling
    print(f"\nIFEval, greedy, at most {TOKENS} tokens. Strict and loose, by prompt and by instruction; their mean")
    for name in only or [SMOLLM2]:
        rows = answers_of(name)
        full = [row if len(row["answer"].split()) >= FEWEST_WORDS else row | {"answer": ""} for row in rows]
        print(*(f"{level:6.1f}" for level in levels(rows)), f" {name}")
        print(
            *(f"{level:6.1f}" for level in levels(full)), f"   if under {FEWEST_WORDS} words keep no rule", flush=True
        )


def levels(rows: list[dict[str, Any]]) -> list[float]:
    results, found = verdicts(rows), []
    for kind in ("strict_pass", "loose_pass"):
        kept = [[getattr(rule, kind) for rule in row] for row in results]
        found += [100 * fmean(map(all, kept)), 100 * fmean(rule for row in kept for rule in row)]
    return [*found, fmean(found)]


def verdicts(rows: list[dict[str, Any]]) -> list[list[Any]]:
    """For each row's `answer`, an `InstructionResult` for each rule. The library gives none for an empty answer."""
    from if_verifiable import IFEvalSample, InstructionResult, evaluate_output_for_sample
    from langdetect import DetectorFactory

    DetectorFactory.seed = 0
    random.seed(0)  # where a row counts a character that is no letter, the checker draws one
    results = []
    for row in rows:
        sample = IFEvalSample(0, row["prompt"], row["instruction_id_list"], row["kwargs"])
        own, _ = evaluate_output_for_sample("ifeval", sample, row["answer"])
        results.append(own or [InstructionResult(rule, False, False) for rule in sample.instruction_id_list])
    return results


def answers_of(name: str) -> list[dict[str, Any]]:
    """IFEval's rows, each with an `answer` and whether it `finished`. A folder saved since then is asked again."""
    kept, config = Path("runs", "ifeval", name.strip("/").replace("/", "--") + ".json"), Path(name, "config.json")
    if not kept.exists() or config.exists() and config.stat().st_mtime > kept.stat().st_mtime:
        rows = [json.loads(line) for line in (DATA / "ifeval_prompts.jsonl").read_text().splitlines()]
        rows = answered(name, rows, TOKENS)
        kept.parent.mkdir(parents=True, exist_ok=True)
        kept.write_text(json.dumps(rows))
    return json.loads(kept.read_text())


def answered(name: str, rows: list[dict[str, Any]], tokens: int) -> list[dict[str, Any]]:
    answer = Greedy(model_of(name).eval(), AutoTokenizer.from_pretrained(name), tokens)
    texts, finished = answer([[{"role": "user", "content": row["prompt"]}] for row in rows])
    answers = zip(rows, texts, finished, strict=True)
    return [row | {"answer": text, "finished": has_ended} for row, text, has_ended in answers]
