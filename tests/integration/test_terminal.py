"""Users' text stays text in a terminal."""

import json

import pytest

from hf_rlhf_ext import cli
from hf_rlhf_ext.scripting import run
from hf_rlhf_ext.terminal import get_logger
from tests.support.tiny import byte_tokenizer

CODES = "\x1b[2J\x9b31m\u202e"


def assert_shown_as_text(shown):
    assert "[2J" in shown and not any(code in shown for code in ("\x1b[2J", "\x9b", "\u202e"))


@pytest.mark.parametrize("flags", [[], ["--json"], ["--model"]])
def test_inspect(tmp_path, capsys, flags):
    byte_tokenizer().save_pretrained(tmp_path / "model")
    (tmp_path / "rows.jsonl").write_text(json.dumps({"prompt": f"a{CODES}", "completion": f"b{CODES}", CODES: 1}))
    cli.main(["inspect", f"{tmp_path}/rows.jsonl", "--kind=sft", *flags, *[f"{tmp_path}/model"] * ("--model" in flags)])
    assert_shown_as_text("".join(capsys.readouterr()))


def test_an_error(capsys):
    def fail():
        raise ValueError(f"Row 3: {CODES}")

    with pytest.raises(SystemExit):
        run(fail)
    assert_shown_as_text(capsys.readouterr().err)


def test_a_log_which_also_hides_a_urls_secrets(caplog):
    get_logger("hf_rlhf_ext.any").warning("%s in https://me:pass@example.org/a?token=abc&n=1", CODES)
    assert_shown_as_text(caplog.messages[0])
    assert caplog.messages[0].endswith("https://***@example.org/a?token=***&n=1")
