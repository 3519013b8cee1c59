"""Words in a table are categories, from the file to the deployed actor."""

import json
from pathlib import Path

import numpy as np
import onnxruntime
import pyarrow as pa
import pyarrow.parquet
import pytest
from fastapi.testclient import TestClient
from gymnasium import spaces

import reinforge as rf
from reinforge.http.messages import Limits
from reinforge.spaces import AgentSpec
from reinforge.tools.deploy.server import create_app
from tests.data.datasets.test_cells import with_cells
from tests.data.datasets.test_logs import read
from tests.data.datasets.test_names import clone
from tests.toys import Anything

DAYS = ["Mon", "Tue", "Wed", "Thu", "Fri", "Sat", "Sun"]
SORTED = ["Fri", "Mon", "Sat", "Sun", "Thu", "Tue", "Wed"]
COLUMNS = {"observation": ["weekday", "outside"], "reward": None, "end": None}


def write(path, days=DAYS):
    """The heating runs on cold working days."""
    cases = [(day, cold) for _ in range(4) for day in days for cold in (0, 1)]
    rows = [
        f"{row // 14},{day},{20 - 15 * cold},{'heat' if cold and day[0] != 'S' else 'idle'},{0.5 + cold}"
        for row, (day, cold) in enumerate(cases)
    ]
    Path(path).write_text("\n".join(["episode,weekday,outside,action,fan", *rows]))
    return {"path": str(path), **COLUMNS}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("words")
    return clone(write(folder / "log.csv"), run_dir=folder / "run").path


def test_the_actor_takes_and_returns_the_words(run):
    actor = rf.load(run).actor()
    assert [actor.act({"outside": 5, "weekday": day}) for day in DAYS] == ["heat"] * 5 + ["idle"] * 2
    rows = ["Mon", 5], ("Mon", 20.0), np.array(["Sun", 5], object), np.array(["Tue", 5])
    assert [actor.act(row) for row in rows] == ["heat", "idle", "idle", "heat"]


@pytest.mark.parametrize(
    ("observation", "message"),
    [
        (["Monday", 5], "'weekday' holds 'Monday', which is not a word .* Did you mean 'Mon'\\?$"),
        ([0, 5], "'weekday' holds 0, .* Choose from: Fri, Mon"),
        (["Mon", "cold"], "'outside' should hold a number, but is the text 'cold'"),
        (["Mon", "3.600"], "'outside' should hold a number, but is the text '3.600'"),
        (["Mon"], "one value for each of the columns weekday, outside"),
        ({"weekday": "Mon"}, "lacks the entry 'outside'"),
    ],
)
def test_the_actor_names_what_it_does_not_know(run, observation, message):
    with pytest.raises(rf.InputError, match=message):
        rf.load(run).actor().act(observation)


def test_the_server_speaks_in_words(run):
    client = TestClient(create_app(rf.load(run), Limits(4000, 1, 60)), "http://127.0.0.1")
    assert client.post("/act", json={"observation": {"weekday": "Mon", "outside": 5}}).json() == {"action": "heat"}
    refused = client.post("/act", json={"observation": ["Lundi", 5]})
    assert (refused.status_code, "'Lundi'" in refused.json()["detail"]) == (422, True)
    assert client.get("/policy").json()["columns"]["action"] == [
        {"name": "action", "size": 1, "words": ["heat", "idle"], "unit": ""}
    ]


@pytest.mark.slow
def test_an_onnx_file_lists_the_words(run):
    rf.export(run, "heating.onnx")
    session = onnxruntime.InferenceSession("heating.onnx")
    described = json.loads(session.get_modelmeta().custom_metadata_map["reinforge"])
    assert described["inputs"]["observation/weekday"]["words"] == SORTED
    assert described["outputs"]["action"]["words"] == ["heat", "idle"]
    feed = {"observation/weekday": np.array([1, 2]), "observation/outside": np.float32([[5], [5]])}
    assert session.run(["action"], feed)[0].tolist() == [0, 1]


def test_a_second_log_keeps_the_numbers_of_the_words(run):
    actor = clone(write("weekend.csv", ["Sun", "Sat"]), steps=1, init_from=run).policy().actor()
    assert [actor.act([day, 5]) for day in ("Mon", "Sun")] == ["heat", "idle"]
    with pytest.raises(rf.DatasetError, match="row 4: 'weekday' holds 'Holiday', which is not a word"):
        clone(write("new.csv", ["Sun", "Holiday"]), init_from=run)


def test_several_action_columns_give_a_dict_by_name():
    columns = {"action": ["fan", "action"], "action_space": {"low": 0.5, "high": 1.5}}
    action = clone(write("log.csv") | columns).policy().actor().act(["Mon", 5])
    assert action == {"fan": pytest.approx(1.5, abs=0.2), "action": "heat"}


def test_numbers_that_are_declared_as_categories_are_taken_and_returned_as_numbers():
    Path("log.csv").write_text("obs_shop,action\n" + "17,100\n4.0,5000\n4,5000\n" * 10)
    actor = (
        clone({"path": "log.csv", "one_step": True, "reward": None, "categories": ["obs_*", "action"]}).policy().actor()
    )
    assert [actor.act([shop]) for shop in (17, 4, 4.0, "17")] == [100, 5000, 5000, 100]
    with pytest.raises(rf.InputError, match="'obs_shop' holds 5"):
        actor.act([5])


def test_any_column_can_be_declared_as_categories():
    text = "obs,action,reward\n01234,0,1\n2024-01-01,0,1\na,0,1\nA,0,1\n"
    assert read(text, one_step=True, categories="obs")[0].columns.words == {"obs": ("01234", "2024-01-01", "A", "a")}
    with pytest.raises(rf.DatasetError, match="'reward' is no observation or action column"):
        read(text, one_step=True, categories="reward")


def test_no_env_gets_a_word_as_a_guessed_number(run):
    seen = spaces.Dict(weekday=spaces.Discrete(7), outside=spaces.Box(-50, 50, (1,)))
    with pytest.raises(rf.DatasetError, match=r"'weekday' holds words, such as 'Mon', .* Write those numbers"):
        read(None, AgentSpec(observation_space=seen, action_space=spaces.Discrete(2)), **write("log.csv"))
    with pytest.raises(rf.SettingsError, match="it learned from words in the column 'weekday'"):
        rf.train(lambda: Anything(seen, spaces.Discrete(2)), init_from=run)


def test_the_words_of_all_files_count_and_parquet_may_store_them_as_categories():
    days = pa.array(["Tue", "Fri"]).dictionary_encode()
    columns = {"episode": [9, 9], "weekday": days, "outside": [1, 2], "action": ["cool", "idle"]}
    pyarrow.parquet.write_table(pa.table(columns), "more.parquet")
    agent, table = read(None, **write("log.csv", ["Mon"]) | {"path": ["log.csv", "more.parquet"]})
    assert agent.columns.words == {"weekday": ("Fri", "Mon", "Tue"), "action": ("cool", "heat", "idle")}
    assert (table["observation/weekday"][7:10].tolist(), table["action"][7:10].tolist()) == ([1, 2, 0], [1, 0, 2])


def test_the_columns_of_a_mask_are_matched_to_the_words():
    text = "episode,obs,action,reward,terminated,can_idle,can_heat\n0,1,idle,0,0,1,0\n0,2,heat,0,1,1,1\n"
    assert read(text, mask="can_*")[1]["mask"][0].tolist() == [False, True]
    with pytest.raises(rf.DatasetError, match="one column named after each of the actions heat, idle"):
        read(text.replace("can_heat", "can_2"), mask="can_*")


def test_an_accent_may_be_stored_in_either_way():
    agent, table = read("episode,obs,action,reward,terminated\n0,Ko\u0308ln,0,0,0\n0,K\u00f6ln,0,0,0\n")
    assert (agent.columns.words, table["observation/obs"].tolist()) == ({"obs": ("K\u00f6ln",)}, [0, 0])


@pytest.mark.parametrize(
    ("cells", "values"),
    [(["yes", "no", "yes"], [1, 0, 1]), (["TRUE", "false"], [1, 0])],
)
def test_yes_and_no_stay_numbers(cells, values):
    assert with_cells(*cells) == [[value] for value in values]


@pytest.mark.parametrize(
    "cells",
    [
        ["yes", "no", "unknown"],
        ["fwd", "4wd", "rwd"],
        ["none", "NA", "EU"],
        ["3fa9c1", "7b20de", "123456", "12e345", "0c11aa"],
        ["3fa9c1d2-77b0", "9e107d9d-372b"],
    ],
)
def test_categories_may_resemble_other_things(cells):
    rows = "".join(f"0,{cell},0,1,0\n" for cell in cells)
    assert read(f"episode,obs,action,reward,terminated\n{rows}")[0].columns.words == {"obs": tuple(sorted(cells))}


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["O.5", "1.5", "2"], "row 2: 'obs' holds 'O.5'"),
        (["100000", "2000a0", "300000"], "row 3: 'obs' holds '2000a0'.*dataset.categories"),
        (["1", "l"], "row 3: 'obs' holds 'l'"),
        (["n/a", "NA", "null", "3"], "row 2: 'obs' holds 'n/a'"),
        (["broken", "broken", "3"], "row 4: 'obs' holds the number 3, but mostly words"),
        (["true", "ture", "false"], "row 3: 'obs' holds 'ture'"),
        (["12 kg", "13 g"], "row 3: 'obs' holds '13 g'"),
        (["5", "$6"], r"row 3: 'obs' holds '\$6'"),
        (["EUR 5.25", "EUR 6.50"], "row 2: 'obs' holds 'EUR 5.25'"),
        (["2024-01-01", "2024-01-02"], "row 2: 'obs' holds '2024-01-01'"),
        (["Mon", "Tue", "mon."], "row 4: 'obs' holds 'mon.', and elsewhere 'Mon'"),
        (["Mon", "", "Tue"], "row 3: the cell in 'obs' is empty"),
        ([f"user{number}" for number in range(1001)], "over 1,000 different words"),
    ],
)
def test_a_fault_never_turns_a_column_into_categories(cells, message):
    with pytest.raises(rf.DatasetError, match=message):
        with_cells(*cells)
