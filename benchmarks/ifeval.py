"""IFEval (Zhou et al., 2023): all 541 prompts, answered greedily, with the verdicts of `if-verifiable`.

`python -m benchmarks ifeval:runs/instructions` scores that run's model. With no folder it scores both untrained ones.
Answers are kept in `runs/ifeval/`, where `ifeval_text` reads them.
"""

import json
import random
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from transformers import AutoTokenizer

from hf_rlhf_ext.generation.decoder import Decoder
from hf_rlhf_ext.generation.stopping import Stopping
from hf_rlhf_ext.models.policy import Policy
from hf_rlhf_ext.models.stop_tokens import eos_ids_of
from hf_rlhf_ext.rollout import Prompts

from .harness import DATA
from .models import SMOLLM2, model_of

TOKENS, FEWEST_WORDS, LARGER = 256, 20, SMOLLM2.replace("135M", "360M")
_ROWS_AT_A_TIME = 96


def main(laps: int, only: list[str]) -> None:
    print(f"\nIFEval, greedy, at most {TOKENS} tokens. Strict and loose, by prompt and by instruction; their mean")
    for name in only or [SMOLLM2, LARGER]:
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
    model, tokenizer = model_of(name).eval(), AutoTokenizer.from_pretrained(name)
    chats = [[{"role": "user", "content": row["prompt"]}] for row in rows]
    ids, numbers = tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"], range(len(rows))
    prompts = Prompts(list(numbers), rows, ids, torch.tensor(numbers), torch.zeros(len(rows), tokens), greedy=True)
    stopping = Stopping(tokenizer, eos_ids_of(model, tokenizer))
    episodes = Decoder(Policy(model, 1.0, tokens, batch_size=2), stopping, batch_size=_ROWS_AT_A_TIME).sample(prompts)
    answers = zip(
        rows, tokenizer.batch_decode(episodes.ids(), skip_special_tokens=True), episodes.finished, strict=True
    )
    return [row | {"answer": text, "finished": bool(finished)} for row, text, finished in answers]
