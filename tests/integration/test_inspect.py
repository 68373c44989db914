import io
import json
import subprocess
import sys

import pytest

from hf_rlhf_ext.reports.inspection import main
from tests.support.rows import assistant, user, write_jsonl


@pytest.fixture
def path(tmp_path):
    rows = [{"question": "Why?", "answer": "So."}, {"question": "How?", "answer": "very " * 30}]
    return write_jsonl(tmp_path / "a.jsonl", [*rows, {"question": "Who?", "answer": ""}])


def test_the_report_shows_format_counts_cuts_and_targets(path, capsys):
    main([path, "--kind", "sft", "--model", "distilbert/distilgpt2", "--max_length", "16"])
    output = capsys.readouterr().out
    for fact in ("question and answer (3 records) -> 2 rows", "1 dropped: the answer is empty", "Tokens: least 7,"):
        assert fact in output
    assert "1 cut at the end" in output and "Why?\n\n[[So.<|endoftext|>]]" in output


@pytest.mark.parametrize(
    "kind, row, shown",
    [
        ("preference", {"prompt": "Q", "chosen": "A", "rejected": "B"}, "[[B"),
        ("prompt", {"prompt": "Some prompt"}, "Some prompt"),
        ("value", {"prompt": "Q", "completion": " A", "label": 0.5}, "[[0.5]]"),
        ("stepwise", {"prompt": "Q", "completions": ["a", "b"], "labels": [1, 0]}, "labels: [[1, 0]]"),
    ],
)
@pytest.mark.parametrize("model", [[], ["--model", "distilbert/distilgpt2"]])
def test_every_kind_shows_its_targets(tmp_path, capsys, kind, row, shown, model):
    main([write_jsonl(tmp_path / "a.jsonl", [row]), "--kind", kind, *model])
    assert shown in capsys.readouterr().out


def test_characters_are_those_of_the_text_and_not_of_other_columns(tmp_path, capsys):
    main([write_jsonl(tmp_path / "a.jsonl", [{"prompt": "12345", "words": "red green"}]), "--kind", "prompt"])
    assert "Characters: least 5," in capsys.readouterr().out


def test_json_prints_the_rows_alone_and_loads_no_torch(path):
    code = "import sys; from hf_rlhf_ext.cli import main; main(sys.argv[1:]); assert 'torch' not in sys.modules"
    command = [sys.executable, "-c", code, "inspect", path, "--kind", "sft", "--json"]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
    assert len(lines) == 2 and json.loads(lines[0]) == {"messages": [user("Why?"), assistant("So.")]}


def test_json_is_utf_8_whatever_the_locale(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(written := io.BytesIO(), "ascii"))
    main([write_jsonl(tmp_path / "a.jsonl", [{"text": "Grüße"}]), "--kind", "sft", "--json"])
    assert json.loads(written.getvalue()) == {"text": "Grüße"}


@pytest.mark.parametrize("flags", [[], ["--json"]])
def test_control_characters_in_data_reach_the_terminal_as_text(tmp_path, capsys, flags):
    main([write_jsonl(tmp_path / "a.jsonl", [{"text": "a\x1b[2J\x9b\rb"}]), "--kind", "sft", *flags])
    output = capsys.readouterr().out
    assert "[2J" in output and not set(output) & set("\x1b\x9b\r")


def test_a_bad_source_ends_with_a_message(path):
    with pytest.raises(SystemExit, match="a.jsonl, line 1: cannot tell which columns"):
        main([path, "--kind", "stepwise"])
