"""Files of prompts go through the reader of tables."""

from pathlib import Path

import pyarrow as pa
import pyarrow.parquet
import pytest

import reinforge as rf
from reinforge.language.envs.prompt_files import read_rows

ROWS = [{"prompt": "Add 2, 3 and 4.", "answer": "09"}, {"prompt": 'Say "café": ', "answer": ""}]
SEMICOLONS = 'prompt;answer\nAdd 2, 3 and 4.;09\nSay "café": ;\n'
LINES = '{"prompt": "Add 2, 3 and 4.", "answer": "09"}\n\n{"PROMPT": "Say \\"café\\": ", "answer": ""}\n'


def read(name, text, encoding="utf-8"):
    Path(name).write_bytes(text.encode(encoding))
    return read_rows(Path(name), ["prompt"], "prompt_column")


@pytest.mark.parametrize(
    ("name", "text", "encoding"),
    [
        ("a.csv", SEMICOLONS, "cp1252"),
        ("a.CSV", "Week 3\n\n" + SEMICOLONS.replace("prompt", "PROMPT").replace("09\n", "09\n;\n\n"), "utf-8-sig"),
        ("a.csv", 'answer, prompt\n09, "Add 2, 3 and 4."\n, "Say ""café"": "\n', "utf-8"),
        ("a.tsv", SEMICOLONS.replace(";", "\t"), "utf-8"),
        ("a.txt", SEMICOLONS.replace(";", "\t"), "utf-16"),
        ("a.ndjson", LINES, "utf-8"),
        ("a.json", LINES, "utf-8"),
        ("a.jsonl", "[" + LINES.replace("\n\n", ",") + "]", "utf-16"),
    ],
)
def test_every_form_gives_the_text_as_it_is_written(name, text, encoding):
    assert read(name, text, encoding) == ROWS


@pytest.mark.parametrize(
    ("prompt", "encoding"),
    [("Сколько будет два плюс два?", "cp1251"), ("日本の首都はどこですか", "cp932"), ("½ + ¼?", "cp1252")],
)
def test_the_code_page_is_found(prompt, encoding):
    assert read("a.txt", prompt, encoding) == [{"prompt": prompt}]


def test_parquet_may_hold_messages_and_numbers():
    rows = [{"prompt": [{"role": "user", "content": "Add 2, 3 and 4."}], "answer": 9}]
    pyarrow.parquet.write_table(pa.Table.from_pylist(rows), "a.parquet")
    assert read_rows(Path("a.parquet"), ["prompt"], "prompt_column") == rows


def test_a_file_with_one_column_has_no_separator():
    rows = read("a.csv", 'prompt\nAdd 2, 3 and 4.\n"Two\nlines; too"\n')
    assert rows == [{"prompt": "Add 2, 3 and 4."}, {"prompt": "Two\nlines; too"}]


@pytest.mark.parametrize(
    ("name", "text", "encoding", "message"),
    [
        ("a.csv", "prompt,answer\nAdd 2, 3 and 4.,9\n", "utf-8", "row 2: it has 3 cells, but the header has 2"),
        ("a.tsv", 'prompt\tanswer\na\tb\n"Hello" in French?\tSalut\n', "utf-8", "row 3: .* double those within it"),
        ("a.csv", "prompt,answer\n,9\n", "utf-8", "row 2: the prompt is empty"),
        ("a.csv", "id,question\n1,Why?", "utf-8", "a column named prompt. It starts with 'id,question'"),
        ("a.yaml", "- prompt: Why?", "utf-8", r"Save them as \.csv"),
    ],
)
def test_a_file_without_one_sure_reading_is_refused(name, text, encoding, message):
    with pytest.raises(rf.SettingsError, match=message):
        read(name, text, encoding)
