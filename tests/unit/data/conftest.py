import pytest

from hf_rlhf_ext import load_rows
from tests.support.rows import FILE_FORMS, present, write_in_form, write_jsonl


@pytest.fixture
def load(tmp_path):
    """Load records from a JSON Lines file, and leave out each row's null columns."""
    return lambda kind, *records, **options: present(
        load_rows(write_jsonl(tmp_path / "a.jsonl", records), kind, **options)
    )


@pytest.fixture(params=FILE_FORMS)
def load_any_form(request, tmp_path):
    """Like `load`, once for each form in which records can be saved."""
    return lambda kind, *records, **options: present(
        load_rows(write_in_form(request.param, tmp_path, list(records)), kind, **options)
    )
