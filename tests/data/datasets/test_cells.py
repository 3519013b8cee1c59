"""Files and cells as people and their programs write them."""

import gzip
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest

import reinforge as rf
from tests.data.datasets.test_logs import CLEAN, STEPS, read
from tests.support import transitions

NAMES = ["obs_0", "obs_1", "action", "reward", "terminated", "episode"]
VALUES = np.array([[0.5, -2, 1, 3, 0, 7], [1.5, 100, 0, 4, 1, 7]])


def with_cells(*cells, delimiter=",", **settings):
    """The observations of one episode whose `obs` column holds these cells."""
    rows = [f'0,"{cell}",0,1,0' if delimiter == "," else f"0;{cell};0;1;0" for cell in cells]
    header = "episode,obs,action,reward,terminated".replace(",", delimiter)
    return read("\n".join([header, *rows]), **settings)[1]["observation"].tolist()


@pytest.mark.parametrize(
    "options",
    [
        {"delimiter": ",", "header": ",".join(NAMES)},
        {"header": " ".join(NAMES)},
        {"header": ",".join(NAMES)},
        {"header": ", ".join(NAMES), "delimiter": "\t"},
        {"header": " ".join(NAMES), "delimiter": ","},
        {"header": "  ".join(NAMES), "fmt": "%9.3f", "comments": ""},
        {"header": "the observation and action of each step\n" + " ".join(NAMES), "footer": "the end"},
    ],
    ids=["commas", "spaces", "commas above spaces", "tabs", "spaces above commas", "aligned", "title and footer"],
)
@pytest.mark.parametrize("path", ["log.txt", "log.txt.gz"])
def test_numpys_text_files_keep_their_first_column(options, path):
    np.savetxt(path, VALUES, **options)
    table = read(None, path=path)[1]
    assert table["observation"][:2].tolist() == [[0.5, -2], [1.5, 100]]
    assert (table["action"][:2].tolist(), table["reward"].tolist()) == ([1, 0], [0, 3, 4])


def test_numpys_mark_is_dropped_after_a_conversion_unless_a_setting_spells_it():
    pyarrow.parquet.write_table(pa.table(dict(zip(["# obs_0", *NAMES[1:]], VALUES.T, strict=True))), "log.parquet")
    assert read(None, path="log.parquet")[1]["observation"][0].tolist() == [0.5, -2]
    np.savetxt("log.csv", VALUES, delimiter=",", header=",".join(NAMES))
    assert read(None, observation=["obs_1", "# obs_0"])[1]["observation"][0].tolist() == [-2, 0.5]


def test_a_fault_among_spaces_is_named_with_its_row():
    with pytest.raises(rf.DatasetError, match="row 5: 'obs_1' holds '1O0'"):
        read(f"# title\n# {' '.join(NAMES)}\n 0.5  -2 1 3 0 7\n\n 1.5 1O0 0 4 1 7\n")


@pytest.mark.parametrize(("suffix", "codec"), [("gz", "gzip"), ("bz2", "bz2"), ("zst", "zstd"), ("lz4", "lz4")])
def test_a_compressed_file_reads_like_a_plain_one(suffix, codec):
    with pa.output_stream(f"log.csv.{suffix}", compression=codec) as file:
        file.write(("A title\n" + CLEAN).encode())
    assert transitions(read(None, path=f"log.csv.{suffix}")[1]) == STEPS


def test_a_damaged_or_unknown_archive_is_refused():
    with pytest.raises(rf.DatasetError, match=r"cannot read log\.csv\.gz"):
        read(gzip.compress(CLEAN.encode())[:-20], path="log.csv.gz")
    with pytest.raises(rf.SettingsError, match=r"cannot read log\.xlsx\. Save it as \.csv"):
        read(None, path="log.xlsx")
    Path("log.csv").write_text(CLEAN)
    with pytest.raises(rf.SettingsError, match="pole-v0 is none"):
        read(None, path=["log.csv", "pole-v0"])


@pytest.mark.parametrize(
    "cell",
    [
        "[0.25 -0.5]",
        "[ 0.25 -0.5 ]",
        "[0.25,-0.5]",
        "[2.5e-01, \u22120.5]",
        "(0.25, -0.5)",
        "[[ 0.25]\n [-0.5 ]]",
        "array([ 0.25, -0.5 ], dtype=float32)",
        "tensor([ 0.2500, -0.5000], device='cuda:0')",
        "[np.float64(0.25), np.float32(-0.5)]",
    ],
)
def test_a_cell_may_hold_a_printed_list(cell):
    assert with_cells(cell, "[1. 2.]") == [[0.25, -0.5], [1, 2]]


@pytest.mark.parametrize(
    ("cells", "settings", "values"),
    [
        (["1,234.5", "2,000", "\u22120.5"], {}, [1234.5, 2000, -0.5]),
        (["2,000", "-1,234,567"], {}, [2000, -1234567]),
        (["2,000", "5"], {"decimal": "."}, [2000, 5]),
        (["2,000", "5"], {"decimal": ","}, [2, 5]),
        (["1.234,5", "2.000", "\u22120,5"], {"delimiter": ";"}, [1234.5, 2000, -0.5]),
        (["1\u202f234,5", "2 000"], {"delimiter": ";"}, [1234.5, 2000]),
        (["1'234.5", "5e\u22121"], {}, [1234.5, 0.5]),
    ],
)
def test_numbers_may_have_thousands_marks_and_typographic_signs(cells, settings, values):
    assert with_cells(*cells, **settings) == [[value] for value in values]


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["[1 2]", "[1 2 3]"], "row 3: the list in 'obs' has another length"),
        (["[1 2]", "[1 x]"], "row 3: 'obs' holds 'x'"),
        (["[1 2]", "[1 2"], "row 3: .* no list"),
        (["[1 2]", "[1,,2]"], "row 3: .* no list"),
        (["[0,5 1,5]", "[0,5 1,5]"], "row 2: .* no list"),
        (["[1 ... 9]", "[1 ... 9]"], r"row 2: .* array\.tolist\(\)"),
        (["[]", "[]"], "row 2: the list in 'obs' is empty"),
        (["(5)", "(6)"], r"row 2: 'obs' holds '\(5\)'"),
        (["1,234.5", "1,23.5"], "row 3: 'obs' holds '1,23.5'"),
        (["100 200", "300 400"], "row 2: 'obs' holds '100 200'"),
    ],
)
def test_a_cell_without_one_sure_reading_is_refused(cells, message):
    with pytest.raises(rf.DatasetError, match=message):
        with_cells(*cells)


def test_a_very_long_row_does_not_disturb_the_search_for_the_header():
    rows = f"# episode,obs,action,reward,terminated\n0,[{' '.join(['0.125'] * 20_000)}],0,1,1,{'x' * 20_000}"
    table = read(rows.replace("terminated", "terminated,note"))[1]
    assert (table["observation"].shape, table["observation"][0, -1]) == ((2, 20_000), 0.125)
