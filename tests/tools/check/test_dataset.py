from pathlib import Path

import numpy as np
import pytest
from gymnasium import spaces

import reinforge as rf
from reinforge.data.datasets.settings import DatasetSettings
from reinforge.spaces import AgentSpec
from reinforge.tools.check.dataset import check_dataset
from reinforge.tools.check.report import Report
from tests.support import ROOT, command

ROW = np.arange(60)
ACTION = ROW * 7 % 11 % 3
SOUND = {
    "episode": ROW // 10,
    "obs_heat": ROW / 2,
    "obs_day": np.array(["Mon", "Tue"])[ROW % 2],
    "action": ACTION,
    "reward": ROW % 5,
    "terminated": ROW % 10 == 9,
}


def checked(changes=None, env=None, rows=ROW, **settings):
    columns, report = {name: it for name, it in (SOUND | (changes or {})).items() if it is not None}, Report()
    lines = [",".join(str(column[row]) for column in columns.values()) for row in rows]
    Path("log.csv").write_text("\n".join([",".join(columns), *lines]))
    settings = {"path": "log.csv"} | ({} if env else {"action_space": {"n": 3}}) | settings
    return check_dataset(DatasetSettings(**settings), env, report), report


def test_a_sound_table_is_described_and_gets_no_note():
    dataset, report = checked()
    assert (dataset.agent.action_space, report.problems, report.notes) == (spaces.Discrete(3), [], [])
    assert report.description == [
        "Dataset log.csv",
        "  'obs_day' holds 2 categories: Mon, Tue",
        "  An observation is these columns, in this order: obs_heat, obs_day",
        "  60 steps in 6 episodes, of which 6 terminated",
        "  episode length: from 10 to 10, mean 10",
        "  return: from 20 to 20, mean 20",
        "  observations:",
        "    obs_heat: from 0 to 29.5, mean 14.75",
        "    obs_day: Mon 50%, Tue 50%",
        "  actions:",
        "    action: 0 38%, 1 37%, 2 25%",
        "  rewards:",
        "    reward: from 0 to 4, mean 2",
    ]


@pytest.mark.parametrize(
    ("arguments", "note"),
    [
        ({"changes": {"obs_site": ROW * 0 + 4}}, "never change, so nothing can be learned from them: obs_site."),
        ({"changes": {"obs_valve": ACTION * 50}}, "'obs_valve' gives away the action of its own step"),
        ({"changes": {"obs_mode": np.array(["off", "low", "max"])[ACTION]}}, "'obs_mode' gives away the action"),
        ({"changes": {"obs_cost": -(ROW % 5)}}, "'obs_cost' gives away the reward"),
        ({"changes": {"humidity": ROW}}, "These columns are not used: humidity."),
        ({"changes": {"action": ACTION % 2}}, "'action' is never 2"),
        ({"changes": {"action": ROW * 0 + 1}}, "'action' is always 1"),
        ({"changes": {"reward": ROW * 0}}, "Every reward is 0"),
        ({"changes": {"episode": ROW, "terminated": ROW >= 0}}, "Every episode has one step."),
        ({"changes": {"episode": ROW * 0, "terminated": ROW < 0}}, "only one episode"),
        ({"changes": {"obs_step": -ROW}}, "'obs_step' goes back 54 time(s)"),
        (
            {"changes": {"obs_step": ROW - 5 * (ROW == 13)}},
            "goes back 1 time(s) within an episode, first in log.csv, row 15",
        ),
        ({"changes": {"obs_heat": np.where(ROW == 7, -9999, ROW)}}, "'obs_heat' reaches -9999"),
        ({"changes": {"obs_day": np.where(ROW == 7, "Teu", SOUND["obs_day"])}}, "may be typos: Teu."),
        ({"rows": [0, 1, 1, *ROW[2:]]}, "1 step(s) repeat the one before"),
        ({"path": ["log.csv", "log.csv"]}, "6 episode(s) are copies of others"),
    ],
)
def test_something_suspicious_gets_its_one_note(arguments, note):
    report = checked(**arguments)[1]
    assert [note in it for it in report.notes] == [True], report.notes
    assert report.problems == []


def test_numbered_states_repeat_by_nature_unless_a_file_was_added_twice():
    numbered = {"obs_heat": ROW * ROW % 7 // 3, "obs_day": None, "action": ACTION % 2, "reward": ROW // 57}
    assert checked(numbered, action_space={"n": 2})[1].notes == []
    (note,) = checked({"obs_heat": ROW}, path=["log.csv", "log.csv"])[1].notes
    assert "6 episode(s) are copies" in note


def test_episodes_with_the_same_steps_in_another_order_are_no_copies():
    order = np.concatenate([np.roll(np.arange(10), shift) for shift in range(6)])
    shuffled = {name: SOUND[name][order] for name in ("obs_heat", "obs_day", "action", "reward")}
    assert not [note for note in checked(shuffled)[1].notes if "copies" in note]


def test_a_table_of_single_decisions_is_told_of_one_step():
    (problem,) = checked({"episode": None, "terminated": None})[1].problems
    assert "dataset.one_step=true" in problem


def test_training_shows_the_notes_on_what_would_spoil_its_result(caplog):
    notes = checked({"obs_heat": np.where(ROW == 7, -9999, ROW), "obs_valve": ACTION, "humidity": ROW})[1].notes
    rf.Trainer({"dataset": "log.csv", "algorithm": "bc", "engine": "eager"}).close()
    warnings = [record.message for record in caplog.records if record.levelname == "WARNING"]
    assert len(warnings) == 2 and warnings == notes[1:]
    with pytest.raises(rf.SettingsError, match="lists a file twice"):
        rf.Trainer({"dataset": ["log.csv", "./log.csv"], "algorithm": "bc"})


def test_the_return_of_a_truncated_episode_has_its_last_reward():
    report = checked({"terminated": None, "truncated": ROW % 10 == 9, "reward": ROW * 0 + 1})[1]
    assert "  return: from 10 to 10, mean 10" in report.description


def test_values_beyond_the_envs_bounds_are_noted():
    env = AgentSpec(observation_space=spaces.Box(0, 1, (1,)), action_space=spaces.Discrete(3))
    assert checked({"obs_day": None}, env)[1].notes == [
        "These observations leave the bounds of their space: obs_heat. Check their order and units."
    ]


def test_a_fault_is_a_problem():
    dataset, report = checked({"reward": np.where(ROW == 3, "x", "1")})
    assert (dataset, report.problems) == (None, ["log.csv, row 5: 'reward' holds 'x', which is not a finite number."])


def test_a_minari_dataset_is_described():
    report = Report()
    check_dataset(DatasetSettings(path=ROOT / "tests/storage/stored/format-1/dataset-v0"), None, report)
    assert report.description[1:3] == [
        "  16 steps in 2 episodes, of which 0 terminated",
        "  episode length: from 8 to 8, mean 8",
    ]
    assert (report.problems, report.notes) == ([], [])


def test_the_command_checks_a_table_without_an_env_or_an_algorithm():
    Path("log.csv").write_text("episode,obs,action,reward,terminated\n0,1.5,0,1,0\n0,2.5,1,2,1\n")
    done = command("check", "log.csv")
    assert done.returncode == 0
    assert all(it in done.stdout for it in ("Dataset log.csv", "Policy 'default'", "No problem found."))
    done = command("check", "CartPole-v1", "dataset=log.csv")
    assert (done.returncode, "problem: dataset.observation" in done.stdout) == (1, True)
