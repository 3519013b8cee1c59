from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest
from gymnasium import spaces

import reinforge as rf
from reinforge.data.datasets.settings import DatasetSettings
from reinforge.spaces import AgentSpec
from reinforge.training.dataset import read_dataset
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


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-8-sig"])
@pytest.mark.parametrize("delimiter", [";", "\t", ", "])
def test_a_file_in_one_of_excels_encodings_reads_like_utf_8(encoding, delimiter):
    text = 'episode,obs_höhe,obs_city,action,reward,terminated\n0,1,"Köln",0,2,0\n0,3,Tromsø,1,4,1\n'
    agent, table = read(text.replace(",", delimiter).encode(encoding))
    assert [column.name for column in agent.columns.observation] == ["obs_höhe", "obs_city"]
    assert (agent.columns.words, table["reward"].tolist()) == ({"obs_city": ("Köln", "Tromsø")}, [0, 2, 4])


@pytest.mark.parametrize(
    ("words", "encoding"),
    [
        ("grzać wyłącz", "cp1250"),
        ("čtvrtek neděle středa", "cp1250"),
        ("grzać", "cp1250"),
        ("hűtés fűtés", "cp1250"),
        ("Δευτέρα Τρίτη", "cp1253"),
        ("giovedì lunedì martedì mercoledì venerdì Zürich", "cp1252"),
        *((word, "cp1252") for word in ("château", "kühlen", "arrêt", "lunedì", "três", "Tromsø", "m³ °C µg")),
    ],
)
def test_a_few_words_among_numbers_are_read_in_their_own_code_page(words, encoding):
    rows = [f"{row};{row / 7:.3f};{word};{row % 2};1;1" for row, word in enumerate(words.split() * 50)]
    agent, _ = read("\n".join(["episode;obs_x;obs_word;action;reward;terminated", *rows]).encode(encoding))
    assert set(agent.columns.words["obs_word"]) == set(words.split())


@pytest.mark.parametrize(
    ("word", "encoding"),
    [("hétfő", "cp1250"), ("salı çarşamba ısıtma soğutma", "cp1254"), ("开 关", "gb18030")],  # noqa: RUF001
)
def test_words_that_leave_their_code_page_in_doubt_are_refused_where_they_are_used(word, encoding):
    def log(name="obs", label="go", remark=""):
        return f"episode;{name};action;reward;terminated;remark\n0;{label};0;1;0;{remark}\n0;stop;1;2;1;\n"

    for text in (log(label=word), log(name=f"obs_{word}")):
        with pytest.raises(rf.DatasetError, match="Save the file as UTF-8"):
            read(text.encode(encoding))
    assert read(log(remark=word).encode(encoding))[1]["reward"].tolist() == [0, 1, 2]


@pytest.mark.parametrize(("word", "encoding"), [("año", "cp1252"), ("hátt", "cp1252"), ("wyłącz", "cp1250")])
def test_an_accent_and_the_letter_after_it_are_not_taken_for_one_asian_character(word, encoding):
    rows = [f"{row};{row / 7:.3f};{own};{row % 2};1;1" for row, own in enumerate([word, "stop"] * 5)]
    agent, _ = read("\n".join(["episode;obs_x;obs_word;action;reward;terminated", *rows]).encode(encoding))
    assert set(agent.columns.words["obs_word"]) == {word, "stop"}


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


@pytest.mark.parametrize(
    ("flags", "settings"),
    [
        ({"truncated": 1}, {}),
        ({"truncated": 1}, {"end": None}),
        ({"TimeLimit.truncated": 1}, {"episode": None}),
        ({"done": 1, "truncated": 1}, {"end": "done"}),
        ({"note": 0}, {"end": False}),
    ],
)
def test_episodes_that_a_time_limit_cuts_off_never_terminate(flags, settings):
    rows = [
        ",".join(map(str, [row // 2, row, 0, 1, *(flag * (row % 2) for flag in flags.values())])) for row in range(4)
    ]
    table = read("\n".join([f"episode,obs,action,reward,{','.join(flags)}", *rows]), **settings)[1]
    assert transitions(table) == [(0, 1, 1, False), (2, 1, 3, False)]
    assert table["last_reward"][[1, 3]].tolist() == [1, 1]


@pytest.mark.slow
def test_a_table_with_only_truncations_has_the_value_of_an_endless_task():
    rows = [f"{row // 8},1,{row // 3 % 2},1,{row % 8 == 7}" for row in range(160)]
    Path("log.csv").write_text("\n".join(["episode,obs,action,reward,truncated", *rows]))
    algorithm = {"name": "iql", "gamma": 0.9, "tau": 0.5, "minibatch_size": 32, "learning_rate": 0.01}
    run = rf.train(dataset="log.csv", algorithm=algorithm, network={"hidden": [8]}, steps=500)
    assert run.policy().actor().decide([1]).value == pytest.approx(10, abs=0.5)


def test_marwil_counts_the_reward_of_a_last_step_that_was_cut_off():
    """Only the first day's action decides what the second and last day pays."""
    days = [[f"{week},0,{week % 2},0,0", f"{week},1,0,{week % 2},1"] for week in range(40)]
    Path("log.csv").write_text("\n".join(["episode,obs,action,reward,truncated", *np.ravel(days)]))
    algorithm = {"name": "marwil", "learning_rate": 0.02}
    run = rf.train(dataset="log.csv", algorithm=algorithm, network={"hidden": [8]}, steps=60, engine="eager")
    assert run.policy().actor().decide([0]).probabilities["action"][1] > 0.75


@pytest.mark.parametrize("network", [{}, {"memory": "gru", "window": 4}])
def test_a_clone_learns_the_last_step_before_a_time_limit(network):
    rows = [f"{row // 3},{row % 3},{int(row % 3 == 2)},{row % 3 == 2}" for row in range(30)]
    Path("log.csv").write_text("\n".join(["episode,obs,action,truncated", *rows]))
    settings = {"network": {"hidden": [8]} | network, "steps": 40, "engine": "eager"}
    algorithm = {"name": "bc", "learning_rate": 0.05, "minibatch_size": 32}
    actor = rf.train(dataset={"path": "log.csv", "reward": None}, algorithm=algorithm, **settings).policy().actor()
    assert [actor.act([day]) for day in range(3)] == [0, 0, 1]


@pytest.mark.parametrize("more", ["", ",episode"])
def test_with_one_step_each_row_is_a_decision_of_its_own(more):
    rows = [f"{row},{row % 2},{10 * row}{more and ',7'}" for row in range(3)]
    table = read("\n".join([f"obs,action,reward{more}", *rows]), one_step=True)[1]
    assert transitions(table) == [(0, 0, 0, True), (1, 10, 1, True), (2, 20, 2, True)]


@pytest.mark.parametrize("levels", [(100, 5000), (0, 50, 100), (9.99, 19.99)])
def test_a_few_scattered_actions_need_to_be_declared_as_choices_or_as_a_range(levels):
    text = "obs,action,reward\n" + "".join(f"{row},{level},1\n" for row, level in enumerate(levels * 2))
    with pytest.raises(rf.DatasetError, match=r"set dataset\.categories=action.* set dataset\.action_space"):
        read(text, one_step=True)
    assert read(text, one_step=True, action_space={"low": 0, "high": 5000})[0].action_space.shape == (1,)
    assert sorted(read(text, one_step=True, categories="action")[0].columns.action[0].labels) == list(levels)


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
        ("", {}, "no line near the top has a column named .* It is empty"),
        (CLEAN.splitlines()[0] + "\n,,,,,\n", {}, "no rows below its header"),
        (CLEAN.replace("b,4", ",,\n\n \nb,x"), {}, "row 7: 'obs' holds 'x'"),
        (CLEAN.replace("b,4", ",,,,,only a note\nb,4"), {}, "row 4: the cell in 'terminated' is empty"),
        (CLEAN.replace("0.5", "1e39"), {}, "row 2: 'obs' holds '1e39'"),
        ("episode;obs;action;reward;terminated\n0;1.050;0;950;1\n", {}, "group thousands"),
        (CLEAN.replace("note", "timeouts"), {"episode": None}, "Name it as dataset.cut"),
        (CLEAN.replace("terminated", "over"), {}, "null where episodes end for good, or to false if a time limit"),
        (CLEAN.replace("episode", "user"), {}, "set dataset.one_step=true"),
        (CLEAN.replace("terminated", "truncated"), {"end": "truncated"}, "Leave dataset.end out"),
        (CLEAN, {"episode": None, "end": None}, "nothing separates the episodes .* dataset.one_step=true"),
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
