from contextlib import closing

import numpy as np
import pytest
import torch
import vmas

import reinforge as rf
from reinforge.envs import EnvSource
from tests.support import quick, replayed, same_weights, stop_halfway, watch_tables

pytestmark = pytest.mark.slow


def test_rows_hold_what_vmas_gives_each_agent_and_each_agent_gets_its_action():
    arguments = {"max_steps": 2, "n_agents": 2}
    with closing(EnvSource("vmas:balance", arguments).with_options(with_state=True).open(3, 0)) as adapter:
        twin = vmas.make_env("balance", 3, **arguments)
        twin.reset(seed=adapter._seed)
        actions = np.random.default_rng(0).uniform(-1, 1, (2, 3, 2, 2)).astype(np.float32)
        for action in actions:
            result = adapter.step([[action.reshape(6, 2)]])
            observations, rewards, *_ = twin.step(list(torch.tensor(action).unbind(1)))
    ((_, final),) = result.finished
    assert np.array_equal(final.columns["observation"], torch.stack(observations, 1).flatten(0, 1))
    assert np.array_equal(final.columns["reward"], torch.stack(rewards, 1).flatten())
    assert np.array_equal(final.columns["state/agent_1:observation"], observations[1].repeat_interleave(2, 0))
    assert (final.slot.tolist(), final.columns["terminated"].any()) == ([0, 3, 1, 4, 2, 5], False)
    assert [(it.world, it.length) for it in result.episodes] == [(0, 2), (1, 2), (2, 2)]
    assert result.ready[0].columns["tick"].tolist() == result.ready[0].columns["reward"].tolist() == [0] * 6


def test_an_env_that_terminates_is_reset_alone():
    def make():
        env = vmas.make_env("balance", 2, dict_spaces=True, n_agents=2)
        env.scenario.done = lambda: (env.steps == 3) & torch.tensor([False, True])
        return env

    with rf.Trainer(quick(make, {"rollout_length": 4})) as trainer:
        tables = watch_tables(trainer)
        metrics = trainer.iterate()
    assert (metrics["episodes"], metrics["episode_length"]) == (1, 3)
    assert tables[0]["world"][tables[0]["terminated"]].tolist() == [1, 1]
    assert tables[0]["step"].max() == 4


@pytest.mark.parametrize(
    ("experiment", "scenario", "env_args"),
    [
        (lambda *it, **more: quick(*it, {"central_critic": True}, steps=64, **more), "simple_speaker_listener", {}),
        (lambda *it, **more: replayed(*it, "qmix", steps=96, **more), "navigation", {"continuous_actions": False}),
    ],
    ids=["mappo with two kinds of agent", "qmix"],
)
def test_teams_train_resume_and_are_not_disturbed_by_evaluation(experiment, scenario, env_args):
    plain, evaluated = (
        rf.resume(stop_halfway(experiment(f"vmas:{scenario}", env_args=env_args | {"max_steps": 5}, evaluation=it)))
        for it in (None, {"every": 32, "episodes": 2})
    )
    name = next(iter(plain.evaluate(episodes=2).by_agent)).rpartition("_")[0]
    assert same_weights(plain.policy(name), evaluated.policy(name))
    assert evaluated.metrics[-1]["evaluation_length"] == 5


def test_an_unknown_scenario_is_named():
    with pytest.raises(rf.SettingsError, match="Did you mean 'balance'"):
        rf.train("vmas:balanse")
