"""`hf-rlhf-ext inspect`: what a source would train. Without `--model` it loads neither torch nor transformers."""

import argparse
import io
import json
import os
import sys
from collections.abc import Iterator
from itertools import groupby

import numpy as np
from datasets import Dataset

import hf_rlhf_ext

from ..data.detection import KINDS
from ..data.errors import counted
from ..data.loading import SourceReport, load_and_report
from ..data.messages import calls_as_text, reasoning_of, trained_turns
from ..data.sources import Source
from ..records import Row
from ..terminal import UNSAFE, printable, without_secrets

Piece = tuple[str, bool]
"""Some text, and whether it is trained on."""

_COLLATORS = {
    "sft": "SFT",
    "preference": "DPO",
    "prompt": "Prompt",
    "value": "Value",
    "stepwise": "Step",
    "spans": "Span",
}
_ANSWERS = ("text", "completion", "chosen", "rejected")
_TEXTS = ("prompt", "messages", "segments", "completions", *_ANSWERS)
_SHOWN_CHARACTERS = 600


def main(argv: list[str] | None = None) -> None:
    args = _parser().parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")
    try:
        source = Source(None, None, args.split, dict(args.columns) or None, 1.0, args.encoding, args.delimiter)
        rows, reports = load_and_report(args.sources, args.kind, source, args.as_chat, 42, args.on_error)
        for line in _json_lines(rows, args.rows) if args.json else _report(rows, reports, args):
            print(line)
        sys.stdout.flush()
    except BrokenPipeError:  # `| head` has seen enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except (ValueError, OSError) as error:
        sys.exit(f"error: {printable(without_secrets(str(error)))}")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="hf-rlhf-ext inspect", description="Show what a source would train.", allow_abbrev=False
    )
    add = parser.add_argument
    add("sources", nargs="+", metavar="SOURCE", help="a file, folder, glob, URL or Hub id, with ::RATIO if wanted")
    add("--kind", required=True, choices=KINDS)
    add("--model", "--model_name_or_path", help="whose tokenizer gives token lengths, cuts and exact targets")
    add("--max_length", "--max-length", type=int, default=1024, help="in tokens (default: 1024)")
    add("--rows", type=_count, help="how many rows to print (default: 3, or all with --json)")
    add("--sample", type=_count, default=2000, help="how many rows to measure; 0 is all (default: 2000)")
    add("--columns", nargs="+", type=_mapping, default=[], metavar="OURS=THEIRS")
    add("--split", default="train")
    add("--encoding", help="of text files, where the guess fails")
    add("--delimiter", help="of tables, where the guess fails")
    add("--as_chat", "--as-chat", action=argparse.BooleanOptionalAction, help="force messages, or raw text")
    add("--on_error", "--on-error", choices=("raise", "skip"), default="raise")
    add("--json", action="store_true", help="print the rows as JSON Lines, and nothing else")
    return parser


def _mapping(text: str) -> tuple[str, str]:
    ours, equals, theirs = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"{text!r} is not like prompt=their_column")
    return ours, theirs


def _count(text: str) -> int:
    if not text.isdigit():
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 0 up")
    return int(text)


def _json_lines(rows: Dataset, limit: int | None) -> Iterator[str]:
    for row in rows if limit is None else rows.take(min(limit, len(rows))):
        present = {key: value for key, value in row.items() if value is not None}
        yield UNSAFE.sub(lambda found: f"\\u{ord(found[0]):04x}", json.dumps(present, ensure_ascii=False, default=str))


def _report(rows: Dataset, reports: list[SourceReport], args: argparse.Namespace) -> Iterator[str]:
    for report in reports:
        formats = ", ".join(f"{name} ({counted(count, 'record')})" for name, count in report.formats.items())
        yield printable(f"{without_secrets(report.name)}: {formats} -> {counted(report.rows)}")
        yield from (printable(f"  {count:,} dropped: {reason}") for reason, count in report.dropped.items())
        yield from (printable(f"  {note}") for note in report.notes)
        if report.skipped:
            yield printable(f"  {report.skipped:,} skipped; the first: {report.first_fault}")
    yield printable(f"{counted(len(rows), args.kind + ' row')}, with the columns {', '.join(rows.column_names)}")

    sample = rows
    if 0 < args.sample < len(rows):
        sample = rows.select(np.sort(np.random.default_rng(0).choice(len(rows), args.sample, replace=False)))
        yield f"Measured on a random {counted(len(sample))}; --sample 0 measures all."
    view = _TokenView(args) if args.model else _TextView()
    yield from view.measures(sample)
    count = min(3 if args.rows is None else args.rows, len(rows))
    colour = sys.stdout.isatty() and not os.environ.get("NO_COLOR")
    if count and args.kind != "prompt":
        yield f"\nTargets are {_highlighted([('shown like this', True)], colour)}."
    for index in np.linspace(0, len(rows) - 1, count).astype(int).tolist():  # spread out, to reach every source
        yield f"\n--- row {index} ---"
        for title, pieces in view.parts(rows[index]):
            yield f"{printable(title)}: {_highlighted(pieces, colour)}"


class _TextView:
    def measures(self, rows: Dataset) -> Iterator[str]:
        texts = ({name: value for name, value in row.items() if name in _TEXTS} for row in rows)
        lengths = [sum(len(text) for _, pieces in self.parts(row) for text, _ in pieces) for row in texts]
        yield f"Characters: {_spread(lengths)}. Add --model for token lengths and what would be cut."

    def parts(self, row: Row) -> Iterator[tuple[str, list[Piece]]]:
        for name, value in row.items():
            if name == "segments" and value:
                yield name, [(segment["text"], bool(segment["mask"])) for segment in value]
            elif name in ("messages", "prompt", *_ANSWERS) and isinstance(value, list):
                for message in calls_as_text(value):
                    target = name != "prompt" and bool(trained_turns([message]))
                    if reasoning := reasoning_of(message):
                        yield f"{name}, reasoning", [(reasoning, target)]
                    yield f"{name}, {message['role']}", [(message["content"], target)]
            elif name == "completions" and value:
                yield from ((f"step {number}", [(step, False)]) for number, step in enumerate(value, 1))
            elif name == "labels" and isinstance(value, list):
                yield name, [(", ".join(map(str, value)), True)]
            elif value is not None:
                yield name, [(str(value), name in (*_ANSWERS, "label", "labels"))]


class _TokenView:
    def __init__(self, args: argparse.Namespace) -> None:
        from transformers import AutoTokenizer

        self.kind, self.tokenizer = args.kind, AutoTokenizer.from_pretrained(args.model)
        self.collator = getattr(hf_rlhf_ext, f"{_COLLATORS[args.kind]}Collator")(self.tokenizer, args.max_length)

    def measures(self, rows: Dataset) -> Iterator[str]:
        limit, self.collator.max_length = self.collator.max_length, None
        whole = self.collator.prepare(rows)
        yield f"Tokens: {_spread([max(map(len, self._sequences(row))) for row in whole])}"
        self.collator.max_length = limit
        self.collator.counts.clear()
        try:
            kept = self.collator.prepare(rows)
        except ValueError:  # no row is left, which the counts say
            kept = []
        yield f"At max_length={limit}: {counted(len(kept))} of {len(rows):,} kept"
        yield from [f"  {count:,} {what}" for what, count in self.collator.counts.items()] or ["  nothing is cut"]
        if self.kind == "sft" and len(kept):
            labels = np.concatenate([row["labels"] for row in kept])
            yield f"Targets: {(labels >= 0).sum():,} of {len(labels):,} tokens"

    def parts(self, row: Row) -> Iterator[tuple[str, list[Piece]]]:
        try:
            batch = self.collator([row])
        except ValueError as error:
            yield "left out", [(str(error), False)]
            return
        for index, ids in enumerate(batch["input_ids"].tolist()):
            marks = [False] * len(ids)
            if self.kind == "preference":
                marks = batch["completion_mask"][index].bool().tolist()
            elif self.kind in ("sft", "stepwise", "spans"):
                marks = (batch["labels"][index] >= (self.kind == "spans")).tolist()
            real = batch["attention_mask"][index].tolist()
            tokens = [(token, mark) for token, mark, keep in zip(ids, marks, real, strict=True) if keep]
            runs = [([token for token, _ in run], mark) for mark, run in groupby(tokens, key=lambda pair: pair[1])]
            title = ("chosen", "rejected")[index] if self.kind == "preference" else "tokens"
            yield title, [(self.tokenizer.decode(run), mark) for run, mark in runs]
        if self.kind in ("value", "stepwise"):
            labels = batch["labels"] if self.kind == "value" else batch["labels"][batch["labels"] >= 0]
            yield "labels", [(", ".join(f"{label:g}" for label in labels.tolist()), True)]

    def _sequences(self, row: Row) -> list[list[int]]:
        if self.kind != "preference":
            return [row["input_ids"]]
        own = row["rejected_prompt_ids"] or row["prompt_ids"]
        return [row["prompt_ids"] + row["chosen_ids"], own + row["rejected_ids"]]


def _spread(lengths: list[int]) -> str:
    least, median, high, most = np.percentile(lengths, [0, 50, 95, 100]).round().astype(int)
    return f"least {least:,}, median {median:,}, 95th percentile {high:,}, most {most:,}"


def _highlighted(pieces: list[Piece], colour: bool) -> str:
    start, end = ("\x1b[1;32m", "\x1b[0m") if colour else ("[[", "]]")
    return "".join(start + _shortened(text) + end if target else _shortened(text) for text, target in pieces)


def _shortened(text: str) -> str:
    half = _SHOWN_CHARACTERS // 2
    hidden = len(text) - 2 * half
    return printable(f"{text[:half]} ... {hidden:,} more characters ... {text[-half:]}" if hidden > 40 else text)
