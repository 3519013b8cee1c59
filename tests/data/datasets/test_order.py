"""The order of rows in time, and episodes in several files."""

from datetime import datetime
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet
import pytest

import reinforge as rf
from tests.data.datasets.test_logs import CLEAN, STEPS, read
from tests.support import transitions

FORWARDS = [(1, 10, 2, False), (2, 20, 3, False), (3, 30, 3, True)]
HEADER, *ROWS = CLEAN.splitlines()


def newest_first(*times, name="when", ends=1):
    rows = [f'a,"{time}",{step},0,{10 * step},{ends * (step == 3)}' for step, time in enumerate(times, 1)]
    return "\n".join([f"episode,{name},obs,action,reward,terminated", *reversed(rows)])


def files(*parts):
    for index, rows in enumerate(parts):
        Path(f"{index}.csv").write_text("\n".join([HEADER, *rows]))
    return [f"{index}.csv" for index in range(len(parts))]


@pytest.mark.parametrize(
    "times",
    [
        ("9", "10", "11.5"),
        ("2023-12-31", "2024-01-02", "2024-02-01"),
        ("2024-01-01T09:00:00.25", "2024-01-01 09:00:00.5", "2024-01-01T10:00"),
        ("2024-10-27T02:30+02:00", "2024-10-27T02:10+01:00", "2024-10-27T01:20Z"),
        ("2024/1/9", "2024/1/10", "2024/10/1"),
        ("31/12/2023", "02/01/2024", "01/02/2024"),
        ("12/31/2023", "1/2/2024", "2/1/2024"),
        ("12/31/23 9:00 AM", "12/31/23 1:00 PM", "1/1/24 12:30 AM"),
        ("02.01.2024", "01.02.2024", "03.02.2024"),
        ("01/02/2024", "01/03/2024", "01/04/2024"),
        ("31 Dec 2023", "Jan 2, 2024", "1-Feb-24"),
        ("9:05", "10:00", "10:00:30"),
    ],
    ids=lambda times: times[0],
)
@pytest.mark.parametrize("episode", ["episode", None])
def test_time_orders_the_rows(times, episode):
    table = read(newest_first(*times), time="when", episode=episode)[1]
    assert transitions(table) == FORWARDS
    # Returns are summed in one pass, which needs each successor after its row.
    assert table["next"].tolist() == [1, 2, 3, -1]


def test_parquets_own_dates_order_the_rows_and_a_time_may_be_observed():
    when = [datetime(2024, 1, day) for day in (3, 1, 2)]
    columns = {"episode": [0] * 3, "when": when, "obs": [3, 1, 2], "action": [0] * 3, "reward": [30, 10, 20]}
    pyarrow.parquet.write_table(pa.table(columns), "log.parquet")
    for time in ("when", "obs"):
        assert transitions(read(None, path="log.parquet", time=time, end=None)[1]) == FORWARDS


@pytest.mark.parametrize(
    ("times", "message"),
    [
        (("01/02/2024", "02/01/2024", "03/01/2024"), "row .: .* the day or the month first.* 2024-01-31"),
        (("13/01/2024", "01/14/2024", "01/15/2024"), "row 4: 'when' has day and month in another order"),
        (("2024-01-01", "2024-02-30", "2024-03-01"), "row 3: 'when' holds '2024-02-30'"),
        (("1", "2x", "3"), "row 3: 'when' holds '2x'"),
        (("Mon", "Tue", "Wed"), "row 2: 'when' holds 'Wed'"),
        (("9:00 CET", "9:30 CET", "9:10 CEST"), "row 2: 'when' holds '9:10 CEST'"),
        (("1", "", "3"), "row 3: the cell in 'when' is empty"),
        (("1", "1", "2"), r"row 4: 'when' is the same as in log\.csv, row 3"),
    ],
)
def test_an_order_is_never_guessed(times, message):
    with pytest.raises(rf.DatasetError, match=message):
        read(newest_first(*times), time="when")


def test_equal_times_keep_the_order_of_a_file_that_runs_forwards():
    text = "episode,day,obs,action,reward,terminated\na,1,1,0,10,0\na,1,2,0,20,0\na,2,3,0,30,1\n"
    assert transitions(read(text, time="day")[1]) == FORWARDS


def test_a_fault_keeps_its_row_after_sorting():
    with pytest.raises(rf.DatasetError, match="row 4: the action 5 is outside"):
        read(newest_first(1, 2, 3).replace("1,0,10", "1,5,10"), time="when", action_space={"n": 2})


@pytest.mark.parametrize(
    ("name", "times", "warns"),
    [
        ("step", (0, 1, 2), True),
        ("when", ("2024-01-01", "2024-01-02", "2024-01-03"), True),
        ("Datum", ("30.01.2024", "31.01.2024", "01.02.2024"), True),
        ("when", ("01/02/2024", "02/02/2024", "03/02/2024"), True),
        ("step", (2, 1, 0), False),
        ("steps_left", (0, 1, 2), False),
        ("battery", (0, 1, 2), False),
        ("date", ("unknown", "", "x"), False),
    ],
)
def test_without_time_a_falling_date_or_step_gives_a_warning(name, times, warns, caplog):
    read(newest_first(*times, name=name, ends=0))
    assert (f"seem to run backwards in time. If it is the time, set dataset.time={name}." in caplog.text) == warns


def test_an_end_that_comes_first_points_to_time():
    with pytest.raises(rf.DatasetError, match=r"row 3: its episode has already ended.*dataset\.time"):
        read(newest_first(1, 2, 3))


@pytest.mark.parametrize("cut", [2, 3], ids=["between episodes", "within one"])
def test_the_pieces_of_a_log_read_like_the_whole(cut):
    assert transitions(read(None, path=files(ROWS[:cut], ROWS[cut:]))[1]) == STEPS


def test_files_may_differ_in_format_and_in_the_order_of_their_columns():
    Path("a.csv").write_text("episode;obs_b;obs_a;action;reward;terminated\n0;1,5;2;0;1;1\n")
    columns = {"obs_a": [4], "obs_b": [3.5], "terminated": [True], "reward": [1], "action": [1], "episode": [1]}
    pyarrow.parquet.write_table(pa.table(columns), "b.parquet")
    assert read(None, path=["a.csv", "b.parquet"])[1]["observation"][:2].tolist() == [[1.5, 2], [3.5, 4]]
    Path("c.csv").write_text("episode,obs_b,obs_c,action,reward,terminated\n2,1,2,0,1,1\n")
    with pytest.raises(rf.DatasetError, match=r"c\.csv has no column 'obs_a', which a\.csv has"):
        read(None, path=["a.csv", "c.csv"])


def test_files_that_each_count_their_episodes_from_the_start_stay_apart(caplog):
    assert transitions(read(None, path=files(ROWS, ROWS))[1]) == STEPS * 2
    assert "join the files" not in caplog.text
    assert transitions(read(None, path=files(ROWS[2:], ROWS[2:]))[1]) == STEPS[2:] * 2
    assert "1.csv repeats episode labels of an earlier file" in caplog.text


def test_without_labels_no_episode_spans_two_files(caplog):
    assert transitions(read(None, path=files(ROWS[2:], ROWS[:2]), episode=None)[1]) == [STEPS[2], *STEPS[:2]]
    assert "0.csv stops within an episode" in caplog.text


def test_without_labels_or_ends_each_file_is_one_episode():
    table = read(None, path=files(ROWS[:2], ROWS[2:]), episode=None, end=None)[1]
    assert transitions(table) == [*STEPS, (6, 7, 6, True)]


def test_a_fault_is_named_with_its_file():
    with pytest.raises(rf.DatasetError, match=r"1\.csv, row 3: the action 2 is outside"):
        read(None, path=files(ROWS[2:], ROWS[:2]), action_space={"n": 2})


@pytest.mark.parametrize(
    ("times", "warns"),
    [
        (("23:00", "23:30", "00:00", "00:30"), True),
        (("1", "0", "23", "22"), True),
        (("1", "3", "2", "4", "5"), False),
        (("2024-01-08", "2024-01-09", "2024-01-01", "2024-01-02"), False),
    ],
)
def test_a_time_that_starts_anew_within_an_episode_gets_a_warning(times, warns, caplog):
    read(newest_first(*times, ends=0), time="when")
    assert ("row 4: 'when' seems to start anew" in caplog.text) == warns
