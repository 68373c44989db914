"""`hf-rlhf-ext inspect`: what a source would train. Without `--model` it loads neither torch nor transformers."""

import argparse
import io
import json
import os
import sys
from collections.abc import Iterator

import numpy as np
from datasets import Dataset

from ..data.detection import KINDS
from ..data.errors import counted
from ..data.loading import SourceReport, load_and_report
from ..data.sources import Source
from ..terminal import UNSAFE, printable, without_secrets
from .row_views import Piece, TextView, TokenView

_CHARACTERS_SHOWN = 600
_ROWS_SHOWN = 3


def main(argv: list[str] | None = None) -> None:
    args = _parser().parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")
    try:
        defaults = Source(
            path=None,
            split=args.split,
            columns=dict(args.columns) or None,
            encoding=args.encoding,
            delimiter=args.delimiter,
        )
        rows, reports = load_and_report(
            args.sources, args.kind, defaults, as_chat=args.as_chat, seed=42, on_error=args.on_error
        )
        for line in _json_lines(rows, args.rows) if args.json else _report_lines(rows, reports, args):
            print(line)
        sys.stdout.flush()
    except BrokenPipeError:
        # `| head` has seen enough. Python flushes once more as it exits, and must not fail again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except (ValueError, OSError) as error:
        sys.exit(f"error: {printable(without_secrets(str(error)))}")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="hf-rlhf-ext inspect", description="Show what a source would train.", allow_abbrev=False
    )
    add = parser.add_argument
    add("sources", nargs="+", metavar="SOURCE", help="a file, folder, glob, URL or Hub id, with ::RATIO if wanted")
    add("--kind", required=True, choices=KINDS, help="the kind of row to read the sources as")
    add("--model", "--model_name_or_path", help="a model whose tokenizer gives token lengths, cuts and exact targets")
    add("--max_length", "--max-length", type=int, default=1024, help="tokens in a row (default: 1024)")
    add("--rows", type=_count, help="how many rows to print (default: 3, or all with --json)")
    add("--sample", type=_count, default=2000, help="how many rows to measure; 0 is all (default: 2000)")
    add("--columns", nargs="+", type=_column_mapping, default=[], metavar="OURS=THEIRS", help="columns to rename")
    add("--split", default="train", help="the split of a Hub dataset or a folder (default: train)")
    add("--encoding", help="the encoding of text files, if it is guessed wrongly")
    add("--delimiter", help="the delimiter of tables, if it is guessed wrongly")
    add("--as_chat", "--as-chat", action=argparse.BooleanOptionalAction, help="force messages, or raw text")
    add("--on_error", "--on-error", choices=("raise", "skip"), default="raise", help="what a bad row does")
    add("--json", action="store_true", help="print the rows as JSON Lines, and nothing else")
    return parser


def _column_mapping(text: str) -> tuple[str, str]:
    ours, equals, theirs = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"{text!r} is not like prompt=their_column")
    return ours, theirs


def _count(text: str) -> int:
    if not text.isdigit():
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 0 up")
    return int(text)


def _json_lines(rows: Dataset, limit: int | None) -> Iterator[str]:
    if limit is not None:
        rows = rows.take(min(limit, len(rows)))
    for row in rows:
        present = {key: value for key, value in row.items() if value is not None}
        line = json.dumps(present, ensure_ascii=False, default=str)
        yield UNSAFE.sub(lambda found: f"\\u{ord(found[0]):04x}", line)  # escaped so that the line stays JSON


def _report_lines(rows: Dataset, reports: list[SourceReport], args: argparse.Namespace) -> Iterator[str]:
    """How each source was read, how long the rows are, and a few of the rows."""
    for report in reports:
        yield from map(printable, _source_lines(report))
    yield printable(f"{counted(len(rows), args.kind + ' row')}. Columns: {', '.join(rows.column_names)}")

    measured = rows
    if 0 < args.sample < len(rows):
        measured = rows.select(np.sort(np.random.default_rng(0).choice(len(rows), args.sample, replace=False)))
        yield f"Measured on a random {counted(len(measured))}; --sample 0 measures all."
    view = TokenView(args.model, args.kind, args.max_length) if args.model else TextView()
    yield from view.measure(measured)

    count = min(_ROWS_SHOWN if args.rows is None else args.rows, len(rows))
    in_colour = sys.stdout.isatty() and not os.environ.get("NO_COLOR")
    if count and args.kind != "prompt":
        yield f"\nTargets are {_highlighted([Piece('shown like this', is_target=True)], in_colour=in_colour)}."
    for index in np.linspace(0, len(rows) - 1, count).astype(int).tolist():  # spread out, to reach every source
        yield f"\n--- row {index} ---"
        for title, pieces in view.sections(rows[index]):
            yield f"{printable(title)}: {_highlighted(pieces, in_colour=in_colour)}"


def _source_lines(report: SourceReport) -> Iterator[str]:
    formats = ", ".join(f"{name} ({counted(count, 'record')})" for name, count in report.formats.items())
    yield f"{without_secrets(report.name)}: {formats} -> {counted(report.rows)}"
    yield from (f"  {count:,} dropped: {reason}" for reason, count in report.dropped.items())
    yield from (f"  {note}" for note in report.notes)
    if report.skipped:
        yield f"  {report.skipped:,} skipped; the first: {report.first_fault}"


def _highlighted(pieces: list[Piece], *, in_colour: bool) -> str:
    """The pieces joined, with the targets in green, or else in double brackets."""
    target_form = "\x1b[1;32m{}\x1b[0m" if in_colour else "[[{}]]"
    return "".join(
        target_form.format(_shortened(text)) if is_target else _shortened(text) for text, is_target in pieces
    )


def _shortened(text: str) -> str:
    half = _CHARACTERS_SHOWN // 2
    hidden = len(text) - 2 * half
    if hidden > 40:  # Fewer would take less room than the note about them.
        text = f"{text[:half]} ... {hidden:,} more characters ... {text[-half:]}"
    return printable(text)
