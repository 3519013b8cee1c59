"""Columns are found by their names: in an env's spaces, and wherever a policy is used again."""

from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

import reinforge as rf
from reinforge.spaces import AgentSpec, SpaceViolation
from reinforge.spaces.named import observation_in_space
from tests.data.datasets.test_logs import read
from tests.support import same_weights

SEEN = spaces.Dict(pos=spaces.Box(-9, 9, (2,)), goal_pos=spaces.Box(-9, 9, (1,)), gear=spaces.Discrete(9))
ENV = AgentSpec(observation_space=SEEN, action_space=spaces.Discrete(2))


class Cue(gym.Env):
    """Pays 1 where the action tells the sign of `cue`."""

    observation_space = spaces.Dict(cue=spaces.Box(-1, 1, (1,)), noise=spaces.Box(-1, 1, (1,)))
    action_space = spaces.Discrete(2)

    def _observe(self):
        self.cue, noise = self.np_random.choice(np.float32([-0.5, 0.5]), (2, 1))
        return {"cue": self.cue, "noise": noise}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self._observe(), {}

    def step(self, action):
        reward, self.steps = float(action == (self.cue[0] > 0)), self.steps + 1
        return self._observe(), reward, self.steps == 10, False, {}


def write(path, *names):
    """A log in which the action follows the first value's sign, with its columns in this order."""
    rows = []
    for row in range(80):
        cue, noise = row % 2 - 0.5, row // 2 % 2 - 0.5
        rows.append(
            [row // 10, *(cue if "cue" in it.lower() else noise for it in names), row % 2, 1, int(row % 10 == 9)]
        )
    header = ["episode", *names, "action", "reward", "terminated"]
    Path(path).write_text("\n".join(",".join(map(str, row)) for row in [header, *rows]))
    return path


def clone(dataset, steps=100, **settings):
    algorithm = {"name": "bc", "learning_rate": 0.01, "rollout_length": 50}
    return rf.train(dataset=dataset, algorithm=algorithm, steps=steps, engine="eager", **settings)


def one_row(names, env=ENV, **settings):
    values = ",".join(str(at + 1) for at in range(names.count(",") + 1))
    agent, table = read(f"episode,reward,terminated,action,{names}\n0,0,1,0,{values}\n", env, **settings)
    return {leaf.name.partition("/")[2]: table[leaf.name][0].tolist() for leaf in agent.observation_leaves}


@pytest.mark.parametrize(
    ("names", "settings"),
    [
        ("pos_1,pos_0,goal_pos,gear", {}),
        ("pos_1,pos_0,goal_pos,gear", {"observation": ["pos*", "gear", "goal_pos"]}),
        ("obs_pos_y,obs_pos_x,obs_goal_pos,obs_gear", {}),
        ("observation.pos[1],observation.pos[0],observation.goalPos,observation.Gear", {}),
        ("s_pos1,s_pos0,s_goal_pos,s_gear", {"observation": "s_*"}),
    ],
)
def test_columns_fill_the_keys_that_they_are_named_after(names, settings):
    assert one_row(names, **settings) == {"pos": [2, 1], "goal_pos": [3], "gear": 4}


def test_nested_keys_and_a_dict_action_are_matched_too():
    arm = spaces.Dict(angle=spaces.Box(0, 9, (1,)))
    actions = spaces.Dict([("pick", spaces.Discrete(9)), ("push", spaces.Box(0, 9, (2,)))])
    env = AgentSpec(observation_space=spaces.Dict(left=arm, right=arm), action_space=actions)
    text = "episode,reward,terminated,right/angle,left/angle,action_push,action_pick\n0,0,1,1,2,[3 4],5\n"
    table = read(text, env)[1]
    names = "observation/right/angle", "observation/left/angle", "action/push", "action/pick"
    assert [table[name][0].tolist() for name in names] == [[1], [2], [3, 4], 5]


@pytest.mark.parametrize("names", ["obs_0,obs_1,obs_2,obs_3", "obs_a,obs_b,obs_c,obs_gear"])
def test_other_names_than_the_keys_are_refused(names):
    with pytest.raises(rf.DatasetError, match=r"Name them after the keys, .* gear \(1\), goal_pos \(1\), pos \(2\)"):
        one_row(names)


def test_numbered_columns_are_filled_by_number_unless_they_are_listed():
    assert one_row("obs_1,obs_10,obs_2", None) == {"": [1, 3, 2]}
    assert one_row("obs_v10,obs_heat,obs_v2", None) == {"": [3, 2, 1]}
    assert one_row("obs_10,obs_2", None, observation=["obs_10", "obs_2"]) == {"": [1, 2]}


@pytest.mark.parametrize(
    ("names", "settings", "values"),
    [
        ("obs_0,obs_next_0,obs_1,obs_next_1", {}, [1, 3]),
        ("obs,obsNext", {}, [1]),
        ("s_x,s_x_after", {"observation": "s_*"}, [1]),
        ("obs_day,obs_next_holiday", {}, [1, 2]),
        ("obs_piece,obs_next_piece", {"observation": ["obs_piece", "obs_next_piece"]}, [1, 2]),
    ],
)
def test_a_pattern_does_not_show_the_policy_the_next_observation(names, settings, values):
    assert one_row(names, None, **settings) == {"": values}


def test_a_column_that_only_may_be_from_the_future_is_refused():
    with pytest.raises(rf.DatasetError, match="'obs_next_piece' may be known only after the action"):
        one_row("obs_height,obs_piece,obs_next_piece", None)


def test_a_clone_acts_in_the_env_whatever_the_order_of_the_columns():
    run = clone({"path": write("log.csv", "noise", "cue"), "observation": ["noise", "cue"]}, env=Cue)
    assert run.evaluate(episodes=2).mean_return == 10


@pytest.fixture
def first():
    return clone(write("first.csv", "obs_cue", "obs_noise"), run_dir="first")


def test_the_actor_takes_a_row_by_name_or_in_order(first):
    actor = first.policy().actor()
    assert [actor.act({"obs_noise": -cue, "obs_cue": cue, "other": "x"}) for cue in (-0.5, 0.5)] == [0, 1]
    assert [actor.act([cue, -cue]) for cue in (-0.5, 0.5)] == [0, 1]
    with pytest.raises(rf.InputError, match="lacks 'obs_noise'"):
        actor.act({"obs_cue": 1})


@pytest.mark.slow
def test_a_second_log_is_read_in_the_order_of_the_first(first, caplog):
    wanted = clone("first.csv", init_from="first").policy()
    write("swapped.csv", "obs_noise", "obs_cue")
    for dataset in (
        "swapped.csv",
        {"path": "swapped.csv", "observation": ["*noise", "*cue"]},
        write("wider.csv", "obs_new", "OBS_NOISE", "Obs Cue"),
    ):
        assert same_weights(clone(dataset, init_from="first").policy(), wanted)
    assert "no place for obs_new" in caplog.text
    for names in (["obs_other", "obs_cue"], ["obs_cue", "obs_other"], ["obs_a", "obs_b"]):
        with pytest.raises(rf.DatasetError, match="Rename the columns to obs_cue, obs_noise"):
            clone(write("other.csv", *names), init_from="first")


def test_a_resumed_run_finds_its_columns_in_a_file_that_was_saved_again(first):
    wanted = clone("first.csv", steps=200).policy()
    write("first.csv", "obs_noise", "obs_cue")
    assert same_weights(rf.resume("first", steps=200).policy(), wanted)


def test_the_names_outlast_fine_tuning_in_an_env():
    clone(write("log.csv", "noise", "cue"), env=Cue, run_dir="clone")
    tuned = rf.train(Cue, init_from="clone", algorithm={"rollout_length": 8}, steps=64, engine="eager", run_dir="tuned")
    assert [it.name for it in tuned.policy().spec.agent.columns.observation] == ["cue", "noise"]
    assert clone("log.csv", init_from="tuned").evaluate(episodes=2, env=Cue).mean_return == 10


def test_gail_keeps_the_names_of_its_demonstrations():
    algorithm = {"name": "gail", "rollout_length": 8}
    run = rf.train(Cue, dataset=write("log.csv", "noise", "cue"), algorithm=algorithm, steps=64, engine="eager")
    assert [it.name for it in run.policy().spec.agent.columns.observation] == ["cue", "noise"]


@pytest.mark.parametrize(
    "design", [{}, {"connectors": [{"name": "frame_stack", "frames": 2}], "network": {"memory": "gru", "window": 2}}]
)
@pytest.mark.slow
def test_a_clone_that_never_saw_the_env_is_matched_to_its_keys(design):
    run = clone(write("log.csv", "obs_noise", "obs_cue"), run_dir="clone", **design)
    seen = [{"cue": np.float32([cue]), "noise": np.float32([0.5])} for cue in (-0.5, 0.5, 0.5, -0.5)]
    actor = run.policy().actor()
    wanted = [actor.act([0.5, it["cue"][0]]) for it in seen]
    algorithm = {"rollout_length": 8, "learning_rate": 1e-9}
    rf.train(Cue, init_from="clone", algorithm=algorithm, steps=64, run_dir="tuned")
    actor = rf.resume("tuned", steps=128).policy().actor()
    assert [actor.act(it) for it in seen] == wanted
    if not design:
        assert (wanted, run.evaluate(episodes=2, env=Cue).mean_return) == ([0, 1, 1, 0], 10)
        assert clone("log.csv", init_from="tuned").evaluate(episodes=2, env=Cue).mean_return == 10


def test_a_clone_with_other_names_is_never_matched_to_keys_by_position():
    first = clone(write("log.csv", "obs_0", "obs_1"), steps=1)
    with pytest.raises(rf.SettingsError, match="Name the table's columns after the env's keys"):
        first.evaluate(env=Cue)


def test_the_actor_reads_a_row_as_the_table_was_read():
    pandas = pytest.importorskip("pandas")
    agent = read("episode,obs_rain,obs_heat,action,reward,terminated\na,yes,3,0,1,0\na,no,4,1,1,1")[0]
    assert observation_in_space(agent, {"obs_heat": 3, "obs_rain": "Yes"}).tolist() == [1, 3]
    assert observation_in_space(agent, pandas.Series([1, 3])).tolist() == [1, 3]
    with pytest.raises(SpaceViolation, match="lacks 'obs_heat'"):
        observation_in_space(agent, pandas.Series({"obs_rain": 1, "warmth": 3}))
    with pytest.raises(SpaceViolation, match="lacks 'obs_rain'"):
        observation_in_space(agent, pandas.Series({"obs_heat": 3, "rain": 1}))


@pytest.mark.slow
def test_a_second_log_that_lacks_an_action_keeps_the_first_policys_choices(first):
    header, *rows = Path("first.csv").read_text().splitlines()
    at = header.split(",").index("action")
    Path("narrow.csv").write_text("\n".join([header, *(it for it in rows if it.split(",")[at] == "1")]))
    assert clone("narrow.csv", init_from="first").policy().spec.agent.action_space == spaces.Discrete(2)
