from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest
from gymnasium import spaces

import reinforge as rf
from reinforge.core.contract import AgentSpec
from reinforge.data.datasets.settings import DatasetSettings
from reinforge.training.stages.dataset import read_dataset
from tests.support import command, transitions

CLEAN = """episode,obs,action,reward,terminated,note
a,0.5,1,2.25,false,x
a,1.5,2,3,true,y
b,4,0,5,false,z
b,6,1,7,false,w
"""
STEPS = [(0.5, 2.25, 1.5, False), (1.5, 3, 1.5, True), (4, 5, 6, False)]


def read(text, env=None, path="log.csv", **settings):
    if text is not None:
        Path(path).write_bytes(text if isinstance(text, bytes) else text.encode())
    agent, table = read_dataset(DatasetSettings(path=path, **settings), env)
    table["step"] = np.arange(len(table))
    return agent, table


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        CLEAN.replace(",", ";").replace(".", ","),
        CLEAN.upper().replace(",", "\t"),
        CLEAN.replace(",", ", ").replace("false", "FALSE").replace("true", "1"),
        "\ufeffobservations, May\r\n\r\n" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("b,4", ",,,,,\n\nb,4") + ",,,,,\n \n",
        CLEAN.replace("0.5", '"0,5"').replace("1.5", '"1,5"').replace("2.25", '"2,25"').replace(",x", ',"two\nlines"'),
        CLEAN.replace(",x", ",Köln").encode("latin-1"),
        "\n".join(CLEAN.splitlines()[line] for line in (0, 1, 3, 2, 4)),
    ],
    ids=["clean", "semicolons", "tabs", "spaces", "title", "empty rows", "quotes", "latin", "interleaved"],
)
def test_a_file_as_people_save_it_reads_like_a_clean_one(text):
    agent, table = read(text)
    assert transitions(table) == STEPS
    assert agent.action_space == spaces.Discrete(3)


def test_parquet_with_lists_and_without_an_episode_column():
    columns = {
        "seen": [[1, 2], [3, 4], [5, 6]],
        "u": [0.5, -1.0, 2.0],
        "reward": [1, 2, 3],
        "done": [False, True, True],
    }
    pyarrow.parquet.write_table(pa.table(columns), "log.parquet")
    agent, table = read(None, path="log.parquet", observation="seen", action="u", episode=None, end="done")
    assert agent.action_space == spaces.Box(-1, 2, (1,))
    assert table["observation"][table["next"][:3]].tolist() == [[3, 4], [3, 4], [5, 6]]
    assert table["terminated"][table["next"][:3]].tolist() == [False, True, True]


def test_a_cut_separates_episodes_that_have_no_column_of_their_own():
    text = "obs,action,reward,terminated,truncated\n1,0,5,0,0\n2,0,6,0,1\n3,1,7,1,0\n"
    assert transitions(read(text, episode=None, cut="truncated")[1]) == [(1, 5, 2, False), (3, 7, 3, True)]


def test_without_an_end_column_each_episode_terminates():
    assert transitions(read(CLEAN, end=None)[1])[-1] == (6, 7, 6, True)


@pytest.mark.parametrize(
    ("text", "settings", "message"),
    [
        ("Title\n" + CLEAN.replace("b,4,", "\nb,,"), {}, "row 6: the cell in 'obs' is empty"),
        (CLEAN, {"action_space": {"n": 2}}, r"row 3: the action 2 is outside Discrete\(2\)"),
        (CLEAN.replace("2.25", "n/a"), {}, "row 2: 'reward' holds 'n/a'"),
        (CLEAN.replace("2.25", "nan"), {}, "row 2: 'reward' holds 'nan'"),
        (CLEAN.replace("2.25", '"1,250"'), {}, "row 2: 'reward' holds '1,250'.*dataset.decimal"),
        (CLEAN.replace("2.25", '"2,25"'), {}, "row 2: 'obs' holds '0.5'.*dataset.decimal"),
        (CLEAN.replace("false,x", "true,x"), {}, "row 3: its episode has already ended"),
        (CLEAN.replace("false,x", "2,x"), {}, "row 2: `end` should be true or false"),
        (CLEAN.replace("reward", "rewards"), {}, "dataset.reward: .* no column 'reward'. Did you mean 'rewards'"),
        (CLEAN.replace("note", "reward"), {}, "'reward' is there twice"),
        (CLEAN.replace(",y", ""), {}, "Row #3: Expected 6 columns"),
        (CLEAN.encode("utf-16"), {}, "save the file as UTF-8"),
        (CLEAN.splitlines()[0] + "\n,,,,,\n", {}, "no rows below its header"),
        (CLEAN.replace("b,4", ",,\n\n \nb,x"), {}, "row 7: 'obs' holds 'x'"),
        (CLEAN.replace("b,4", ",,,,,only a note\nb,4"), {}, "row 4: the cell in 'terminated' is empty"),
        (CLEAN.replace("0.5", "1e39"), {}, "row 2: 'obs' holds '1e39'"),
        ("episode;obs;action;reward;terminated\n0;1.050;0;950;1\n", {}, "group thousands"),
        (CLEAN.replace("note", "truncated"), {"episode": None}, "Name it as dataset.cut"),
        (None, {}, "cannot read log.csv"),
    ],
)
def test_a_fault_is_named_with_its_row(text, settings, message):
    with pytest.raises(rf.DatasetError, match=message):
        read(text, **settings)


def test_an_env_says_what_the_columns_mean():
    seen = spaces.Dict(b=spaces.Box(0, 9, (1,)), a=spaces.Discrete(3))
    env = AgentSpec(observation_space=seen, action_space=spaces.Discrete(2, start=1), mask="info")
    text = "episode,obs_a,obs_b,action,reward,terminated,m1,m2\n0,2,0.5,2,1,1,0,1\n"
    table = read(text, env, mask="m?")[1]
    assert (table["observation/a"][0], table["observation/b"][0], table["mask"][0].tolist()) == (2, 0.5, [0, 1])
    with pytest.raises(rf.DatasetError, match="row 2: the action 2 is illegal by its mask"):
        read(text.replace("0,1\n", "1,0\n"), env, mask="m?")
    with pytest.raises(rf.DatasetError, match="gives 0 values a row, but the action mask has 2"):
        read(text, env)


def test_the_command_trains_from_a_log_without_an_env():
    rows = [f"{row};{row % 2 - 0.5};{row % 2 + 3};1".replace(".", ",") for row in range(40)]
    Path("log.csv").write_text("\n".join(["trial;x;action;terminated", *rows]))
    words = "dataset=log.csv", "dataset.episode=trial", "dataset.observation=x", "dataset.reward=null"
    done = command("train", *words, "--algorithm", "bc", "--steps", "500", "--run-dir", "run")
    assert "validation loss" in done.stderr
    assert [rf.load("run").actor().act(np.float32([seen])) for seen in (-0.5, 0.5)] == [3, 4]
