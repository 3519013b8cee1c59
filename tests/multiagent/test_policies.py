import shutil

import pytest

import reinforge as rf
from reinforge.envs.adapter import NewAgent
from reinforge.multiagent.policy_map import PolicyMap
from tests.games import Chase, Signs, Strangers
from tests.support import command, quick, same_weights, stop_halfway


def policy_map(agents, **policies):
    return PolicyMap(rf.Experiment(env="unused", policies=policies).policies, agents)


def test_agents_share_a_policy_by_name_stem_and_spaces():
    found = policy_map({"player_0": 0, "player_1": 0, "player_2": 1, "ref": 0, "7": 0})
    assert found.known == {
        "player_0": "player",
        "player_1": "player",
        "player_2": "player_2",
        "ref": "ref",
        "7": "agent",
    }
    assert found.name_of(NewAgent(0, 0, "player_99", 0)) == "player"
    with pytest.raises(rf.SettingsError, match="stranger has joined"):
        found.name_of(NewAgent(0, 0, "stranger", 0))


def is_odd(agent):
    return agent.endswith("1")


@pytest.mark.parametrize("agents", ["*_1", ["cat_1"], is_odd, f"{__name__}:is_odd"], ids=range(4))
def test_an_entry_picks_its_agents(agents):
    rf.Experiment(env="unused", policies={"odd": {"agents": is_odd}}).model_dump()
    assert policy_map({"cat_0": 0, "cat_1": 0}, odd={"agents": agents}).known == {"cat_0": "cat", "cat_1": "odd"}


@pytest.mark.slow
def test_ppo_trains_beside_dqn_with_metrics_for_each():
    policies = {
        "cat_*": "ppo",
        "mouse": {"algorithm": {"name": "dqn", "warmup_steps": 100}, "network": {"hidden": [8]}},
    }
    run = rf.train(Chase, policies=policies, steps=6000, engine="captured")
    assert run.evaluate(20).by_agent == {"cat_0": 1, "cat_1": 1, "mouse_0": 1}
    assert {"cat/episode_return", "cat/clip_fraction", "mouse/episode_return", "mouse/q_value"} <= run.metrics[
        -1
    ].keys()
    assert rf.resume(run.path, steps=8000).policy("mouse").spec.network.hidden == (8,)
    with pytest.raises(rf.CheckpointError, match="Name one of: cat, mouse"):
        rf.load(run.path)


def contrary(observation):
    return 1 - observation


@pytest.mark.slow
def test_random_and_scripted_policies_play_in_training_and_evaluation():
    run = rf.train(quick(Chase, policies={"cat_0": "random", "cat_1": {"script": contrary}}, steps=640))
    assert run.metrics[-1]["cat_1/episode_return"] == 0
    by_agent = run.evaluate(200).by_agent
    assert (by_agent["cat_0"], by_agent["cat_1"]) == (pytest.approx(0.5, abs=0.12), 0)
    assert rf.load(run.path).spec.agents == {"mouse_0": 2}


def test_a_script_gets_the_observation_and_mask_as_the_env_gave_them():
    def first_legal(observation, info, *, depth=1):
        assert Signs.observations.contains(observation)
        return info["action_mask"].argmax()

    assert rf.train(quick(Signs, policies={"scout_0": {"script": first_legal}})).metrics[-1]["episode_return"] <= 3
    with pytest.raises(rf.EnvError, match="the script of 'scout_0' gave 9 for action"):
        rf.train(quick(Signs, policies={"scout_0": {"script": lambda observation, *, pick=9: pick}}))


@pytest.mark.slow
def test_a_frozen_policy_stays_as_it_was_and_is_kept_with_the_run():
    teacher = rf.train(quick(Chase)).path
    mouse = rf.load(teacher, "mouse")
    folder = stop_halfway(quick(Chase, policies={"mouse": {"frozen": teacher}}))
    shutil.rmtree(teacher)
    run = rf.resume(folder)
    assert same_weights(run.policy("mouse"), mouse)
    assert "cat_0" in run.policy().spec.agents
    assert len(run.evaluate(2).by_agent) == 3


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"policies": {"cta_0": "ppo"}}, "cta_0: is left with no agent. Did you mean 'cat_0'"),
        ({"policies": {"*": "random"}}, "none of them learns"),
        ({"policies": {"cat": {"random": True, "algorithm": "dqn"}}}, "policies.cat.algorithm: does not apply"),
        ({"policies": {"*": "dqn"}, "algorithm": "a2c"}, "algorithm: is not used"),
        (
            {"policies": {"cat": {"algorithm": {"rollout_length": 3}}}, "algorithm": {"rollout_length": 4}},
            "same rollouts",
        ),
        ({"env": "mpe/simple_speaker_listener-v4", "policies": {"*": {}}}, "listener_0 has other spaces"),
        ({"env": "CartPole-v1", "algorithm": {"central_critic": True}}, "needs several agents"),
        ({"env": "CartPole-v1", "self_play": True}, "at least two agents"),
        ({"self_play": True, "policies": {"mouse": "random"}}, "needs all policies to learn"),
        ({"env": "classic/rps-v2", "algorithm": "vdn", "self_play": True}, "take opponents for one team"),
        ({"env": Strangers, "self_play": True}, "needs fixed names"),
        ({"env": "CartPole-v1", "algorithm": "vdn"}, "VDN needs several agents"),
        ({"env": "classic/tictactoe-v3", "algorithm": "vdn"}, "act in every step"),
        ({"env": "classic/tictacto-v3"}, "The nearest id is 'classic/tictactoe-v3'"),
    ],
)
def test_misfits_are_refused(settings, message):
    with pytest.raises(rf.SettingsError, match=message):
        rf.train(**{"env": Chase} | settings)


def test_check_shows_each_policy():
    done = command("check", "mpe/simple_speaker_listener-v4", "algorithm.central_critic=true", "--steps", "60")
    assert done.returncode == 0, done.stdout + done.stderr
    assert all(text in done.stdout for text in ("Policy 'speaker'", "agents: listener_0", "the critic only"))


def test_one_function_may_name_each_agents_policy():
    run = rf.train(quick(Chase, policies=lambda agent: "first" if agent.endswith("0") else "second"))
    assert list(run.policy("first").spec.agents) == ["cat_0", "mouse_0"]
    assert len(run.evaluate(2).by_agent) == 3


def test_two_lambdas_are_told_apart_in_evaluation():
    scripts = {"cat_0": {"script": lambda seen: seen}, "cat_1": {"script": lambda seen: 1 - seen}}
    by_agent = rf.train(quick(Chase, policies=scripts)).evaluate().by_agent
    assert (by_agent["cat_0"], by_agent["cat_1"]) == (1, 0)
