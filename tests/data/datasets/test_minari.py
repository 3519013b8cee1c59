from pathlib import Path

import minari
import numpy as np
import pytest
from gymnasium import spaces
from minari.data_collector import EpisodeBuffer

import reinforge as rf
from reinforge.data.datasets.disk import earned_rewards
from reinforge.data.datasets.minari_files import read_minari
from tests.games import Comings, Rates
from tests.support import command, quick, transitions
from tests.toys import Anything, Counter, Spot
from tests.training.test_evaluation_episodes import Days

FORMATS = pytest.mark.parametrize("data_format", ["hdf5", "arrow"])
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture(autouse=True)
def _local_datasets(monkeypatch, tmp_path):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "minari"))


def written_by_minari(buffers, data_format="hdf5", observations=None, actions=None):
    observations, actions = observations or spaces.Box(-9, 9, (1,)), actions or spaces.Discrete(2)
    minari.create_dataset_from_buffers(
        "own-v0", buffers, observation_space=observations, action_space=actions, data_format=data_format
    )
    return "own-v0"


def episode(seen, rewards, terminated, actions=None, **more):
    ends = np.arange(len(rewards)) == len(rewards) - 1
    actions = np.zeros(len(rewards), np.int64) if actions is None else np.array(actions)
    flags = {"terminations": ends & terminated, "truncations": ends & (not terminated)}
    return EpisodeBuffer(observations=np.float32(seen)[:, None], actions=actions, rewards=rewards, **flags, **more)


def steps_of(table):
    table["step"] = np.arange(len(table))
    return transitions(table)


class TwoEpisodes(Counter):
    """Of 2 and 3 steps, the second truncated, with a reward that float32 cannot hold."""

    def __init__(self):
        actions = spaces.Dict(go=spaces.Discrete(3, start=-1), far=spaces.Box(5, 6, (2,), np.float64))
        super().__init__(length=1, nested=True, action_space=actions)

    def reset(self, **arguments):
        self.length += 1
        self.truncate = self.length == 3
        return super().reset(**arguments)

    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, 0.1, *rest


@FORMATS
def test_what_is_recorded_reads_back_the_same(data_format):
    made = []
    run = rf.train(quick(lambda: made.append(TwoEpisodes()) or made[-1], num_envs=1, steps=16))
    run.record("recorded-v0", 2, explore=True, format=data_format)
    dataset = minari.MinariDataset("recorded-v0/data")
    first, second = dataset
    assert (dataset.total_episodes, dataset.total_steps, dataset.action_space) == (2, 5, made[0].action_space)
    assert [it.observations["outer"][0].ravel().tolist() for it in dataset] == [[0, 1, 2], [0, 1, 2, 3]]
    assert (first.terminations.tolist(), first.truncations.tolist()) == ([False, True], [False, False])
    assert (second.terminations.tolist(), second.truncations.tolist()) == ([False] * 3, [False, False, True])
    assert second.rewards.tolist() == [0.1] * 3
    assert [it.dtype for it in (first.observations["outer"][0], *map(first.actions.get, ("go", "far")))] == [
        "f4",
        "i8",
        "f8",
    ]
    assert np.array_equal(second.actions["far"], [sent.item()["far"] for sent in made[-1].received[2:5]])

    table = read_minari(["recorded-v0"]).table
    assert (len(table), table.trainable.sum(), table["terminated"].tolist().index(True)) == (7, 5, 2)


def test_images_are_lossless():
    rf.train(quick(Spot, env_args={"shape": (40, 40, 3), "value": 201}, steps=32)).record("pictures", 3)
    assert set(read_minari(["pictures"]).table["observation"].flat) == {0, 201}


def test_several_agents_give_an_episode_for_each_trajectory():
    run = rf.train(quick(Comings, env_args={"again": True}, policies={"unit_*": {}}, steps=32))
    assert command("record", run.path, "--episodes", "1", "--out", "trajectories-v0").stdout == "trajectories-v0\n"
    dataset = minari.MinariDataset("trajectories-v0/data")
    agents = [it["agent"] for it in dataset.storage.get_episode_metadata(range(3))]
    assert list(zip(agents, map(len, dataset), strict=True)) == [("unit_a", 4), ("unit_b", 6), ("unit_a", 2)]
    assert len(rf.train(Comings, "bc", dataset="trajectories-v0", steps=10).evaluate(1).by_agent) == 2
    assert read_minari(["trajectories-v0"], ["*_b"]).table.trainable.sum() == 6
    with pytest.raises(rf.SettingsError, match="not empty"):
        run.record("trajectories-v0")

    assert rf.train(quick(Rates, steps=32)).record("kinds", 2) == [Path("kinds/fast"), Path("kinds/slow")]
    assert minari.MinariDataset("kinds/slow/data").total_steps == 10


NESTED = spaces.Dict(a=spaces.Tuple([spaces.Discrete(3, start=2), spaces.Box(-1, 1, (2,))]), b=spaces.MultiBinary(2))


@FORMATS
@pytest.mark.parametrize("mask", ["observation", "action_mask"])
def test_minaris_own_collector_with_nested_spaces_and_masks(data_format, mask):
    inner = Anything(NESTED, spaces.Dict(x=spaces.Discrete(3, start=-1), y=spaces.Box(0, 4, (1,))), mask)
    env = minari.DataCollector(inner, record_infos=True, data_format=data_format)
    for seed in range(4):
        env.reset(seed=seed)
        while not any(env.step({"x": np.int64(inner.legal[0].argmax() - 1), "y": np.float32([3])})[2:4]):
            pass
    env.create_dataset("nested-v0")
    run = rf.train(
        dataset="nested-v0", algorithm={"name": "bc", "learning_rate": 0.01, "minibatch_size": 32}, steps=300
    )
    observation, info = inner.reset(seed=0)
    action = run.policy().actor().act(observation, info=info)
    assert (action["x"], action["y"]) == (inner.legal[0].argmax() - 1, pytest.approx([3], abs=0.15))
    assert run.metrics[-1]["engine"] == "captured"
    with pytest.raises(rf.SettingsError, match="the run has none"):
        run.evaluate()


def test_episodes_without_their_final_observation():
    name = written_by_minari([episode([0, 1], [5, 6], terminated=True), episode([2, 3], [7, 8], terminated=False)])
    table = read_minari([name]).table
    assert steps_of(table) == [(0, 5, 1, False), (1, 6, 1, True), (2, 7, 3, False)]
    assert np.nansum(earned_rewards(table)) == 5 + 6 + 7 + 8


@pytest.mark.slow
def test_an_arrow_episode_that_is_longer_than_a_batch_of_rows_is_read_whole():
    lengths = [40_000, 40_000, 10, 10]
    episodes = [episode(np.arange(steps + 1) % 7, np.arange(steps), terminated=False) for steps in lengths]
    table = read_minari([written_by_minari(episodes, "arrow")]).table
    assert np.bincount(table["stream"][table.trainable]).tolist() == lengths
    assert table["reward"][1:40_001].tolist() == list(range(40_000))


def test_an_episode_that_minari_would_misread_is_not_recorded(monkeypatch):
    monkeypatch.setattr("reinforge.data.datasets.minari_files._ARROW_BATCH_ROWS", 4)
    with pytest.raises(rf.SettingsError, match="Record it as hdf5"):
        rf.train(quick(Counter, env_args={"length": 4}, steps=32)).record("long-v0", 1, format="arrow")


def test_datasets_that_are_recorded_among_minaris_own_are_in_its_listing(monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", "listed")
    run = rf.train(quick(Rates, steps=32))
    run.record("listed/plant/line", 1)
    assert list(minari.list_local_datasets()) == ["plant/line/fast-v0", "plant/line/slow-v0"]
    run = rf.train(quick(Counter, steps=32))
    run.record("listed/plant/expert-v1", 1)
    assert minari.list_local_datasets()["plant/expert-v1"]["total_episodes"] == 1
    assert "plant" in minari.namespace.list_local_namespaces()
    with pytest.raises(rf.SettingsError, match="needs a name like"):
        run.record("listed/plant/expert", 1)


@pytest.mark.parametrize(
    ("faulty", "message"),
    [
        (episode([0, np.nan, 2], [1, 1], True), r"episode 1, step 1: observation\[0\] is nan"),
        (episode([0, 1, 2], [1, np.inf], True), "episode 1, step 1: the reward is not finite"),
        (episode([0, 1, 2], [1, 1], True, actions=[0, 2]), r"episode 1, step 1: the action 2 is outside Discrete\(2\)"),
        (episode([0, 1, 2, 3, 4], [1, 1], True), "episode 1: it has 5 observations for 2 steps"),
    ],
)
def test_a_fault_is_named_with_its_place(faulty, message):
    with pytest.raises(rf.DatasetError, match=message):
        read_minari([written_by_minari([episode([0, 1], [1], True), faulty])])


def test_a_missing_a_damaged_and_a_misfitting_dataset():
    with pytest.raises(rf.DatasetError, match="minari download nowhere-v0"):
        rf.train(dataset="nowhere-v0", algorithm="bc")
    name = written_by_minari([episode([0, 1], [1], True)])
    with pytest.raises(rf.SettingsError, match="does not fit the dataset"):
        rf.train("CartPole-v1", "bc", dataset=name)
    Path("minari", name, "data/main_data.hdf5").write_bytes(b"half")
    with pytest.raises(rf.DatasetError, match="Minari cannot read"):
        rf.train(dataset=name, algorithm="bc")


@FORMATS
@pytest.mark.parametrize("player", ["random", lambda observation: 0])
def test_a_recording_of_an_env_that_walks_through_its_data_has_each_day_once(player, data_format):
    rf.record(player, "days", Days, 16, format=data_format)
    table = read_minari(["days"]).table
    assert earned_rewards(table)[table.trainable].tolist() == list(range(16))
