import bz2
import csv
import gzip
import io
import json

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from hf_rlhf_ext import load_rows
from hf_rlhf_ext.data import json_reader
from hf_rlhf_ext.data.errors import MAX_LINE
from tests.support.rows import assistant, user, write_jsonl

ROWS = [
    {"prompt": "Café, or tea?", "completion": ' "Both"; it’s cold.\nVery.'},
    {"prompt": "NA", "completion": "null"},
    {"prompt": "007", "completion": " 1,5"},
]
LINES = [json.dumps(row, ensure_ascii=False) for row in ROWS]
JSONL = "\n".join(LINES) + "\n"


def table(delimiter=",", header=("prompt", "completion"), index=False):
    out = io.StringIO()
    writer = csv.writer(out, delimiter=delimiter, lineterminator="\n")
    writer.writerow([""] * index + list(header))
    writer.writerows([number] * index + list(row.values()) for number, row in enumerate(ROWS))
    return out.getvalue()


SAME_ROWS = {
    "bom.jsonl": JSONL.encode("utf-8-sig"),
    "crlf.jsonl": JSONL.replace("}\n", "}\r\n").encode(),
    "blank.jsonl": ("\n \n" + "\n\n".join(LINES)).encode(),
    "utf16.jsonl": JSONL.encode("utf-16"),
    "utf16-no-bom.jsonl": JSONL.encode("utf-16-be"),
    "joined.jsonl": b"".join((line + "\n").encode("utf-8-sig") for line in LINES),
    "array.jsonl": json.dumps(ROWS).encode(),
    "indented.json": json.dumps(ROWS, indent=2).encode(),
    "objects.jsonl": "\n".join(json.dumps(row, indent=1) for row in ROWS).encode(),
    "wrapped.json": json.dumps({"version": 1, "data": ROWS}, indent=1).encode(),
    "wrapped-lines.json": ('{"data": [\n' + ",\n".join(LINES) + "\n]}").encode(),
    "opened-lines.json": ('{"data": [' + ",\n".join(LINES) + "]}").encode(),
    "lines.json": JSONL.encode(),
    "lines.txt": JSONL.encode(),
    "no-ending": JSONL.encode(),
    "packed.jsonl.gz": gzip.compress(JSONL.encode()),
    "packed.jsonl.bz2": bz2.compress(JSONL.encode()),
    "secretly-packed.jsonl": gzip.compress(JSONL.encode()),
    "unpacked.jsonl.gz": JSONL.encode(),
    "clean.csv": table().encode(),
    "semicolons.csv": table(";").encode(),
    "tabs.csv": table("\t").encode(),
    "tabs.tsv": table("\t").encode(),
    "excel-unicode.txt": table("\t").replace("\n", "\r\n").encode("utf-16"),
    "title.csv": ("My prompts,\n\n" + table()).encode(),
    "title-with-comma.csv": ("Prompts, March\n" + table(";")).encode(),
    "hint.csv": ("sep=;\n" + table(";")).encode(),
    "names.csv": table(header=("Prompt", " completion ")).encode("utf-8-sig"),
    "index.csv": table(index=True).encode(),
    "windows.csv": table().replace("\n", "\r\n").encode("cp1252"),
    "empty-rows.CSV": (table() + ",\n,\n").encode(),
    "fenced.csv": f"```csv\n{table()}```\n".encode(),
    "table.csv.gz": gzip.compress(table().encode()),
}


@pytest.mark.parametrize("name", SAME_ROWS)
def test_a_file_as_people_save_it_gives_the_clean_rows(tmp_path, name):
    (tmp_path / name).write_bytes(SAME_ROWS[name])
    assert list(load_rows(tmp_path / name, "sft")) == ROWS


REFUSED = {
    "broken.jsonl": (f"{LINES[0]}\n\n{LINES[1][:-4]}\n{LINES[2]}", "line 3: not valid JSON"),
    "broken-first.jsonl": (f"{LINES[0][:-1]}\n{LINES[1]}", "line 1: not valid JSON"),
    "cut.json": (json.dumps(ROWS, indent=1)[:-30], r"line 1\d: not valid JSON"),
    "null.jsonl": (LINES[0] + '\n{"prompt": null, "completion": "x"}', 'line 2: "prompt" is missing, null'),
    "only-null.jsonl": ('{"prompt": null, "completion": "x"}', 'line 1: "prompt" is missing, null'),
    "number.jsonl": ('{"Prompt": 5, "completion": "x"}', 'line 1: "Prompt" is a number; expected text'),
    "role.jsonl": ('{"messages": [{"role": "narrator", "content": "x"}]}', "line 1: .*unknown role 'narrator'"),
    "twice.jsonl": ('{"text": "a", "text": "b"}', 'line 1: "text" stands twice'),
    "surrogate.jsonl": ('{"text": "a"}\n{"text": "\\ud83d"}', "line 2: .*surrogate"),
    "scalar.jsonl": ('{"text": "a"}\n5', "line 2: the row is a number"),
    "empty.jsonl": ("", "empty"),
    "header.csv": ("prompt,completion\n", "empty"),
    "unknown.jsonl": ('{"foo": "a", "bar": "b"}', "line 1: .*'foo', 'bar'.*columns="),
    "two-texts.csv": ("review,content\na,b\n", "review, content|content, review"),
    "no-header.csv": ("It was a dark night.\nIt rained.\n", "line 1: .*looks like data"),
    "long-row.csv": ("prompt,completion\na,b\nc, d,e\n", "line 3: the row has 3 cells and the header 2"),
    "open-quote.csv": ('prompt,completion\na,"b\nc,d\n', "line 2: a quote is not closed"),
    "same-name.csv": ("prompt,Prompt\na,b\n", "'prompt' twice"),
    "russian.jsonl": ('{"text": "хороший"}'.encode("cp1251"), "line 1: .*not valid UTF-8.*encoding="),
    "wide.csv": (",".join(["text", *map(str, range(20_000))]) + "\na\n", "line 1: .*limit of 5,000"),
    "deep.csv": ("messages\n" + "[" * 700 + "]" * 700, "line 2: .*limit of 200 levels"),
    "cut.xlsx": (b"PK\x03\x04rest", "damaged"),
    "cut.jsonl.gz": (gzip.compress(JSONL.encode())[:-20], "damaged or cut short"),
    "fake.parquet": ("prompt,completion\n", "damaged"),
    "pointer.jsonl": ("version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
    "book.csv": (b"PK\x03\x04rest", "Excel"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_bad_file_is_refused_with_its_name_line_and_cause(tmp_path, name):
    content, cause = REFUSED[name]
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    with pytest.raises(ValueError, match=cause) as error:
        load_rows(tmp_path / name, "sft")
    assert name in str(error.value)


def test_skipped_rows_are_counted(tmp_path, caplog):
    (tmp_path / "a.jsonl").write_text("\n".join(["{oops", LINES[0], '{"prompt": null, "completion": "x"}', LINES[1]]))
    assert list(load_rows(tmp_path / "a.jsonl", "sft", on_error="skip")) == ROWS[:2]
    assert "skipped 2 bad rows" in caplog.text and "line 1" in caplog.text


def test_quotes_in_an_unquoted_tsv_are_text(tmp_path):
    (tmp_path / "a.tsv").write_text('prompt\tcompletion\n"Go" she said\t "No\nb\t c\n')
    assert load_rows(tmp_path / "a.tsv", "sft")[0] == {"prompt": '"Go" she said', "completion": ' "No'}


def test_a_tsv_may_escape_its_quotes_with_backslashes(tmp_path):
    (tmp_path / "a.tsv").write_text('id\treview\n"1"\t"Dull."\n"2"\t"A \\"classic\\", they say."\n')
    assert list(load_rows(tmp_path / "a.tsv", "sft")["text"]) == ["Dull.", 'A "classic", they say.']


def test_a_text_file_that_looks_like_a_table_gets_a_notice(tmp_path, caplog):
    (tmp_path / "a.txt").write_text("Works well.\t1\nBroke at once.\t0\n")
    assert len(load_rows(tmp_path / "a.txt", "sft")) == 2
    assert "has tabs but no header" in caplog.text


@pytest.mark.parametrize(("last", "told"), [("Total", True), ("GRAND TOTAL:", True), ("Total the bill.", False)])
def test_a_last_row_that_looks_like_a_sum_gets_a_notice(tmp_path, caplog, last, told):
    (tmp_path / "a.csv").write_text(f"prompt,votes\nTotal,2\nWhy?,3\n{last},5\n,\n")
    assert list(load_rows(tmp_path / "a.csv", "prompt")["prompt"]) == ["Total", "Why?", last]
    assert [f"a.csv, line 4 starts with {last!r}" in message for message in caplog.messages] == [True] * told


def test_a_space_after_each_comma_is_not_data(tmp_path):
    (tmp_path / "a.csv").write_text('question, answer\nWhy?, "So, there"\nHow?, NA\n')
    assert list(load_rows(tmp_path / "a.csv", "prompt")["ground_truth"]) == ["So, there", "NA"]


def test_a_space_after_each_comma_is_not_data_where_quoted_cells_have_none(tmp_path):
    (tmp_path / "a.csv").write_text('question, answer, note\nWhy?, So,"a, b"\n')
    assert list(load_rows(tmp_path / "a.csv", "prompt")["ground_truth"]) == ["So"]


def test_a_text_file_gives_a_row_for_each_line_that_is_not_blank(tmp_path):
    (tmp_path / "a.txt").write_bytes("one, two\r\n\r\nthree\u2028four".encode())
    assert list(load_rows(tmp_path / "a.txt", "sft")["text"]) == ["one, two", "three\u2028four"]


def test_lists_that_pandas_wrote_into_a_table_are_read_as_lists(tmp_path):
    chat = [{"role": "user", "content": "It's me"}, {"role": "assistant", "content": "Hi"}]
    (tmp_path / "a.csv").write_text('messages\n"' + str(chat).replace('"', '""') + '"\n')
    assert load_rows(tmp_path / "a.csv", "sft")[0] == {"messages": chat}


def test_lists_that_numpy_printed_without_commas_keep_their_items(tmp_path):
    (tmp_path / "a.csv").write_text("""prompt,steps,labels\nQ,"['a b' ""it's""\n 'c']",[ True False  True]\n""")
    expected = {"prompt": "Q", "completions": ["a b", "it's", "c"], "labels": [True, False, True]}
    assert load_rows(tmp_path / "a.csv", "stepwise")[0] == expected


def test_parquet_gives_the_same_rows(tmp_path):
    pq.write_table(pa.Table.from_pylist(ROWS), tmp_path / "a.parquet")
    assert list(load_rows(tmp_path / "a.parquet", "sft")) == ROWS


@pytest.mark.parametrize("window", [1, 7, 50])
def test_an_array_reads_the_same_wherever_its_chunks_end(tmp_path, monkeypatch, window):
    monkeypatch.setattr(json_reader, "_WINDOW", window)
    (tmp_path / "a.json").write_text(json.dumps([row | {"n": 1.5e3, "ok": True} for row in ROWS * 5], indent=1))
    assert list(load_rows(tmp_path / "a.json", "sft")) == ROWS * 5


def test_a_line_past_the_limit_is_refused_and_can_be_skipped(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [{"text": "a"}, {"text": "x" * MAX_LINE}, {"text": "b"}])
    with pytest.raises(ValueError, match="line 2: .*limit of 64 MiB"):
        load_rows(path, "sft")
    assert list(load_rows(path, "sft", on_error="skip")["text"]) == ["a", "b"]


@pytest.mark.parametrize("depth", [250, 10_000])
@pytest.mark.parametrize("form", ["{}", "[{}]"])
def test_deep_nesting_is_refused(tmp_path, depth, form):
    (tmp_path / "a.json").write_text(form.format('{"prompt": "a", "x": ' + "[" * depth + "]" * depth + "}"))
    with pytest.raises(ValueError, match="line 1.*limit of 200 levels"):
        load_rows(tmp_path / "a.json", "prompt")


def test_nesting_within_the_limit_is_kept(tmp_path):
    row = {"prompt": "a", "x": json.loads("[" * 150 + "1" + "]" * 150)}
    assert load_rows(write_jsonl(tmp_path / "a.jsonl", [row]), "prompt")[0] == row


@pytest.mark.parametrize(
    "encoding, cells",
    [("cp1251", ["Ну да", "Я не рад"]), ("gb18030", ["你好吗", "我很好"]), ("cp932", ["元気ですか", "はい"])],
)
def test_a_table_in_a_windows_encoding_is_read_with_a_notice(tmp_path, caplog, encoding, cells):
    (tmp_path / "a.csv").write_bytes(("prompt,completion\n" + "a, b\n" * 50_000 + ",".join(cells)).encode(encoding))
    assert list(load_rows(tmp_path / "a.csv", "sft")[-1].values()) == cells
    assert "pass encoding=" in caplog.text


def test_an_encoding_and_a_delimiter_can_be_named_for_all_sources_or_one(tmp_path):
    (path := tmp_path / "a.dat").write_bytes("prompt~completion\nZażółć~ gęślą, jaźń\n".encode("cp1250"))
    options, expected = {"encoding": "cp1250", "delimiter": "~"}, [{"prompt": "Zażółć", "completion": " gęślą, jaźń"}]
    assert list(load_rows(path, "sft", **options)) == list(load_rows({"path": path, **options}, "sft")) == expected
    for name in options:
        with pytest.raises(ValueError, match=f"{name}='nonsense'"):
            load_rows(path, "sft", **{name: "nonsense"})


def test_a_sheet_gives_the_rows_of_its_csv(tmp_path, caplog):
    book = openpyxl.Workbook()
    for row in [["My prompts"], [], ["prompt", "answer", "note"], ["Two\nlines, é", 4], ["007", 0.5, "x"]]:
        book.active.append(row)
    book.create_sheet("Notes")
    book.save(tmp_path / "a.xlsx")
    (tmp_path / "a.csv").write_text('prompt,answer,note\n"Two\nlines, é",4,\n007,0.5,x\n', encoding="utf-8")
    assert list(load_rows(tmp_path / "a.xlsx", "prompt")) == list(load_rows(tmp_path / "a.csv", "prompt"))
    assert "has 2 sheets" in caplog.text


def test_an_array_may_hold_what_pythons_json_writes(tmp_path):
    (tmp_path / "a.json").write_text(json.dumps([{"prompt": "Q", "answer": 10**30, "system": float("nan")}]))
    assert load_rows(tmp_path / "a.json", "prompt")[0]["ground_truth"] == 10**30


def test_tool_calls_in_parquet_keep_their_own_keys(tmp_path):
    calls = [{"type": "function", "function": {"name": "f", "arguments": x}} for x in ({"city": "Oslo"}, {"n": 2})]
    rows = [{"messages": [user("Q"), assistant("", tool_calls=[call])]} for call in calls]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "a.parquet")
    assert list(load_rows(tmp_path / "a.parquet", "sft")) == rows


def test_a_parquet_record_past_the_limit_is_refused_and_can_be_skipped(tmp_path):
    pq.write_table(pa.table({"text": ["a", "x" * (MAX_LINE + 1), "b"]}), tmp_path / "a.parquet")
    with pytest.raises(ValueError, match="row 2: .*limit of 64 MiB"):
        load_rows(tmp_path / "a.parquet", "sft")
    assert list(load_rows(tmp_path / "a.parquet", "sft", on_error="skip")["text"]) == ["a", "b"]


def test_endless_repeats_and_new_keys_meet_a_limit(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [{"prompt": "Q", f"key{number}": 1} for number in range(5001)])
    with pytest.raises(ValueError, match="line 5000: .*limit of 5,000"):
        load_rows(path, "prompt")
    with pytest.raises(ValueError, match="limit of 50,000,000 rows"):
        load_rows(write_jsonl(tmp_path / "b.jsonl", ROWS) + "::1e12", "sft")


def test_a_long_cell_is_read_and_the_programs_own_limit_stays(tmp_path, request):
    earlier = csv.field_size_limit(100)
    request.addfinalizer(lambda: csv.field_size_limit(earlier))
    (tmp_path / "a.csv").write_text("text\n" + "a" * 200)
    assert load_rows(tmp_path / "a.csv", "sft")[0] == {"text": "a" * 200} and csv.field_size_limit() == 100
