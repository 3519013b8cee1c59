"""The order of rows in time, and episodes in several files."""

from datetime import datetime
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest

import reinforge as rf
from reinforge.data.datasets.disk import earned_rewards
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


def test_a_clock_that_is_coarser_than_the_steps_needs_the_word_that_the_file_is_in_order():
    text = "episode,day,obs,action,reward,terminated\na,1,1,0,10,0\na,1,2,0,20,0\na,2,3,0,30,1\n"
    with pytest.raises(rf.DatasetError, match=r"row 3: 'day' is the same as in log\.csv, row 2.*dataset\.time=false"):
        read(text, time="day")
    assert transitions(read(text, time=False)[1]) == FORWARDS


@pytest.mark.parametrize("clock", ["2024-01-0{}", "0{}:00"])
def test_two_sources_with_one_label_are_not_merged(clock):
    rows = [f"{clock.format(day)},0,{shop},{day},0,1" for day in range(1, 8) for shop in ("north", "south")]
    text = "\n".join(["when,week,shop,obs,action,reward", *rows])
    with pytest.raises(rf.DatasetError, match=r"row 3: 'when' is the same.*dataset\.episode"):
        read(text, episode="week", time="when", end=None)
    table = read(text, episode=["week", "shop"], time="when", end=None)[1]
    assert np.bincount(table["stream"], table["reward"]).tolist() == [7, 7]


def test_an_episode_may_start_at_the_time_at_which_the_last_one_ended():
    text = "day,obs,action,reward,terminated\n1,1,0,1,0\n2,2,0,2,1\n2,3,0,4,1\n"
    table = read(text, episode=None, time="day")[1]
    assert np.bincount(table["stream"], table["reward"]).tolist() == [3, 4]


def test_a_fault_keeps_its_row_after_sorting():
    with pytest.raises(rf.DatasetError, match="row 4: the action 5 is outside"):
        read(newest_first(1, 2, 3).replace("1,0,10", "1,5,10"), time="when", action_space={"n": 2})


@pytest.mark.parametrize(
    ("name", "times", "is_refused"),
    [
        ("step", (0, 1, 2), True),
        ("when", ("2024-01-01", "2024-01-02", "2024-01-03"), True),
        ("Datum", ("30.01.2024", "31.01.2024", "01.02.2024"), True),
        ("when", ("01/02/2024", "02/02/2024", "03/02/2024"), True),
        ("when", ("2024-01-03", "2024-01-01", "2024-01-02"), True),
        ("clock", ("23:30", "00:00", "00:30"), True),
        ("clock", ("00:30", "00:00", "23:30"), False),
        ("hour", (1, 0, 23), False),
        ("step", (2, 1, 0), False),
        ("steps_left", (0, 1, 2), False),
        ("battery", (0, 1, 2), False),
        ("date", ("unknown", "", "x"), False),
    ],
)
def test_without_time_a_date_or_step_that_goes_back_is_refused(name, times, is_refused):
    text = newest_first(*times, name=name, ends=0)
    if is_refused:
        with pytest.raises(rf.DatasetError, match=rf"goes back .* set dataset\.time={name}\..* dataset\.time=false"):
            read(text)
    table = read(text, time=False if is_refused else None)[1]
    assert table["observation"][:, 0].tolist() == [3, 2, 1]


def test_a_date_that_is_not_the_rows_own_may_fall_where_the_order_is_certain():
    text = "episode,step,due,obs,action,reward,terminated\na,0,2024-03-01,1,0,10,0\na,1,2024-02-01,2,0,20,0\n"
    assert transitions(read(text)[1]) == FORWARDS[:1]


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


def test_files_that_each_count_their_episodes_from_the_start_stay_apart():
    assert transitions(read(None, path=files(ROWS, ROWS))[1]) == STEPS * 2
    paths = files(ROWS[2:], ROWS[2:])
    with pytest.raises(rf.DatasetError, match=r"1\.csv repeats the labels .* Set dataset\.continued"):
        read(None, path=paths)
    assert transitions(read(None, path=paths, continued=False)[1]) == STEPS[2:] * 2
    assert transitions(read(None, path=paths, time="obs")[1]) == STEPS[2:] * 2


def by_day(*days, labels="ab", last=4):
    """Writes a file for each group of days. Each label earns 1 a day, and terminates on the `last`."""
    for index, own in enumerate(days):
        rows = [f"{label},2024-01-0{day},{day},0,1,{day == last}" for day in own for label in labels]
        Path(f"{index}.csv").write_text("\n".join(["episode,date,obs,action,reward,terminated", *rows]))
    return [f"{index}.csv" for index in range(len(days))]


def returns(table):
    return np.bincount(table["stream"], np.nan_to_num(earned_rewards(table))).tolist()


@pytest.mark.parametrize("days", [[(1, 2), (3, 4)], [(4, 3), (2, 1)], [(1,), (2, 3), (4,)]])
@pytest.mark.parametrize("last", [4, None])
def test_interleaved_episodes_go_on_in_the_file_of_the_next_day(days, last):
    assert returns(read(None, path=by_day(*days, last=last), time="date")[1]) == [4, 4]


def test_episodes_that_followed_one_another_are_not_joined_by_their_labels_alone():
    weeks = [[f"{step // 2},{start + step},0,1,0,x" for step in range(4)] for start in (0, 10)]
    with pytest.raises(rf.DatasetError, match=r"Set dataset\.continued"):
        read(None, path=files(*weeks), time="obs")


def test_an_episode_without_a_label_may_be_cut_by_the_end_of_a_file():
    paths = by_day((1, 2), (3, 4), labels="a")
    with pytest.raises(rf.DatasetError, match=r"0\.csv stops within an episode\. Set dataset\.continued"):
        read(None, path=paths, episode=None)
    assert returns(read(None, path=paths, episode=None, continued=True)[1]) == [4]
    assert returns(read(None, path=paths, episode=None, continued=False)[1]) == [2, 2]
    assert returns(read(None, path=paths[::-1], episode=None, time="date")[1]) == [4]


def test_without_labels_or_ends_each_file_is_one_episode():
    table = read(None, path=files(ROWS[:2], ROWS[2:]), episode=None, end=None)[1]
    assert transitions(table) == [*STEPS, (6, 7, 6, True)]


def test_a_fault_is_named_with_its_file():
    with pytest.raises(rf.DatasetError, match=r"1\.csv, row 3: the action 2 is outside"):
        read(None, path=files(ROWS[2:], ROWS[:2]), action_space={"n": 2})


@pytest.mark.parametrize(
    ("name", "times"),
    [("when", ("23:00", "23:30", "00:30")), ("when", ("6:00 PM", "2:00 AM", "10:00 AM")), ("hour", (22, 23, 0))],
)
@pytest.mark.parametrize("direction", [1, -1])
def test_times_of_day_may_pass_midnight(name, times, direction):
    header, *rows = newest_first(*times, name=name).splitlines()
    assert transitions(read("\n".join([header, *rows[::direction]]), time=name)[1]) == FORWARDS


@pytest.mark.parametrize(
    ("times", "message"),
    [
        (("1", "0", "6", "5"), "row 4: 'when' seems to start anew"),
        (("2:00", "23:00", "1:00", "22:00"), "has no date"),
        (("15:40", "9:30", "15:20", "9:10"), "has no date"),
    ],
)
def test_a_time_that_may_have_started_anew_is_refused(times, message):
    with pytest.raises(rf.DatasetError, match=message):
        read(newest_first(*times, ends=0), time="when")


@pytest.mark.parametrize("times", [("1", "3", "2", "4", "5"), ("9:00", "11:00", "10:00", "12:00", "13:00")])
def test_shuffled_rows_are_sorted(times):
    assert read(newest_first(*times, ends=0), time="when")[1]["observation"][:, 0].tolist() == [1, 3, 2, 4, 5]
