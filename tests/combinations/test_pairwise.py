"""Each pair of features trains, resumes exactly and deploys with the same actions, or is refused at the start.

`make test` runs a sample of the cases that work, and `make combinations` all of them.
"""

import shutil
from pathlib import Path

import gymnasium as gym
import pytest
from fastapi.testclient import TestClient

import reinforge as rf
from reinforge.algorithms.common.base import algorithm_class
from reinforge.envs import EnvSource
from reinforge.http.messages import Limits, plain
from reinforge.tools.deploy.server import create_app
from tests.combinations import cases, envs
from tests.simulated_gpu import simulated_gpu
from tests.support import same_weights, stop_halfway

pytestmark = pytest.mark.slow

SAMPLE = 8
SMALL = {"rollout_length": 8, "minibatch_size": 16, "epochs": 1, "warmup_steps": 16, "steps_per_update": 8}
SMALL |= {"replay_capacity": 200, "learning_rate": 0.01}
SMALL |= {"simulations": 4, "sequence_length": 4, "imagined_starts": 2, "horizon": 2}
WRAPPERS = {"none": [], "named": [{"name": "ClipReward", "max_reward": 100.0}], "own": [envs.InDict]}


def pytest_generate_tests(metafunc):
    seed = metafunc.config.getoption("combinations")
    if "working" in metafunc.fixturenames:
        chosen = cases.working_cases(seed or 0)[: SAMPLE if seed is None else None]
        metafunc.parametrize("working", chosen, ids=["-".join(it.values()) for it in chosen])
    if "refused" in metafunc.fixturenames:
        chosen = cases.refused_cases(seed or 0)[:: SAMPLE if seed is None else None]
        metafunc.parametrize(("refused", "words"), chosen, ids=["-".join(it.values()) for it, _ in chosen])


def settings_of(case):
    name = "ppo" if case["algorithm"] == "jrpo" else case["algorithm"]
    kind = algorithm_class(name)
    algorithm = {key: it for key, it in SMALL.items() if key in kind.model_fields}
    algorithm |= {"name": name, "optimizer": case["optimizer"]} | (
        {"joint_ratio": True} if name != case["algorithm"] else {}
    )
    memory = {} if case["memory"] == "none" else {"memory": case["memory"], "memory_size": 8, "window": 3}
    env = {
        "env": cases.KINDS[case["kind"]],
        "env_args": {"observation": case["observation"], "action": case["action"]},
        "wrappers": WRAPPERS[case["wrappers"]],
        "num_envs": 2,
    }
    if case["kind"] in ("parallel", "turns") and case["wrappers"] == "named":
        env["wrappers"] = ["BaseParallelWrapper" if case["kind"] == "parallel" else "OrderEnforcingWrapper"]
    guidance = {}
    if case["guidance"] in ("baseline", "teacher"):
        guidance[case["guidance"]] = envs.RULES[case["action"]]
    if name == "dagger":
        guidance["teacher"] = envs.RULES[case["action"]]
    if case["guidance"] == "constraints":
        env["env_args"]["wears"] = True
        guidance["constraints"] = {"wear": 100}
    if case["guidance"] in ("baseline", "constraints"):
        guidance["evaluation"] = {"episodes": 2, "every": 48}
    agents = {"apart": {"policies": {"player_0": {}, "player_1": {}}}, "self-play": {"self_play": True}}
    return (
        env
        | guidance
        | agents.get(case["agents"], {})
        | {
            "algorithm": algorithm,
            "network": memory if name == "dreamer" else {"hidden": [8]} | memory,
            "workers": "auto" if case["workers"] == "auto" else int(case["workers"]),
            "steps": 32 if kind.offline else 96,
            "checkpoint_every": 10**6,
            "dataset": "data" if kind.reads_dataset or case["guidance"] == "demonstrations" else None,
            "run_dir": "whole",
        }
    )


def record_data(settings):
    env = {name: settings[name] for name in ("env", "env_args", "wrappers", "num_envs")}
    with rf.Trainer(env | {"engine": "eager", "network": {"hidden": [8]}}) as trainer:
        trainer.save()
    rf.Run(trainer.run_dir).record("data", 6, explore=True)


class Served:
    """An actor that asks a server."""

    def __init__(self, policy):
        self.client = TestClient(create_app(policy, Limits(10**6, 4, 60), None), "http://127.0.0.1")
        self.episode, self.space = self.client.post("/episodes").json(), policy.spec.agent.action_space

    def typed(self, action, space):
        if isinstance(space, gym.spaces.Dict):
            return {key: self.typed(action[key], it) for key, it in space.items()}
        return space.from_jsonable([action])[0]

    def act(self, observation, is_team=False):
        answer = self.client.post("/act", json={"observation": as_json(observation), **self.episode})
        assert answer.status_code == 200, answer.text
        action = answer.json()["action"]
        return (
            {agent: self.typed(it, self.space) for agent, it in action.items()}
            if is_team
            else self.typed(action, self.space)
        )


def as_json(observation):
    if isinstance(observation, gym.spaces.GraphInstance):
        return as_json(observation._asdict())
    return (
        {key: as_json(it) for key, it in observation.items()} if isinstance(observation, dict) else plain(observation)
    )


def deployed_return(case, run):
    """Plays the fixed episode as a user's own program would."""
    own = case["wrappers"] == "own"
    arguments, has_one = run.experiment.env_args | {"fixed": True}, case["agents"] == "one"
    env = EnvSource(envs.Single if has_one else envs.Parallel, arguments, wrappers=run.experiment.wrappers * own).make()
    names = {agent: agent if case["agents"] == "apart" else None for agent in envs.Parallel.possible_agents}
    policies = {agent: rf.load(run.path, name, trust_code=True) for agent, name in names.items()}
    actors = {agent: Served(it) if case["deployment"] == "server" else it.actor() for agent, it in policies.items()}
    first, observation, total = actors["player_0"], env.reset()[0], 0
    for _ in range(envs.LENGTH):
        if has_one:
            action = first.act(observation)
        elif case["algorithm"] == "mat":
            action = first.act(observation, True) if case["deployment"] == "server" else first.act(observation)
        else:
            action = {agent: actors[agent].act(it) for agent, it in observation.items()}
        observation, reward, *_ = env.step(action)
        total += reward if has_one else sum(reward.values())
    return total


def test_it_trains_resumes_exactly_and_deploys(working):
    settings = settings_of(working)
    if settings["dataset"]:
        record_data(settings)
    with rf.Trainer(settings) as trainer:
        trainer.train(until=settings["steps"] // 2)
        shutil.copytree("whole", "half")
        halfway = trainer.steps
        trainer.train()
    whole, resumed = rf.Run("whole"), rf.resume("half")
    for name in trainer.policies:
        # With constraints, the default checkpoint is the best, which may be the one from halfway.
        latest = whole.policy(name, "latest")
        assert same_weights(latest, resumed.policy(name, "latest"))
        assert not same_weights(latest, whole.policy(name, halfway))
    assert deployed_return(working, whole) == pytest.approx(
        whole.evaluate(1, env_args={"fixed": True}).mean_return, abs=1e-3
    )
    if working["deployment"] in ("onnx", "c"):
        # The export compares the file with the actor, and raises if they differ.
        file = Path(f"actor.{working['deployment']}")
        rf.export("whole", file, name=name, trust_code=True)
        assert file.stat().st_size


@pytest.mark.parametrize(
    "case",
    [
        "ppo nested masked none tensor one none adam 0 teacher python",
        "tqc text box gru vector one none sgd 0 demonstrations python",
    ],
)
def test_it_trains_and_resumes_on_a_simulated_gpu(case):
    settings = settings_of(dict(zip(cases.FEATURES, case.split(), strict=True)))
    if settings["dataset"]:
        record_data(settings)
    with simulated_gpu():
        folder = stop_halfway(rf.Experiment(**settings, device="cuda"))
        halfway = rf.Run(folder).policy()
        run = rf.resume(folder)
    assert not same_weights(halfway, run.policy())


def test_it_is_refused_at_the_start(refused, words):
    settings = settings_of(refused)
    with pytest.raises(rf.SettingsError, match=words):
        if settings["dataset"]:
            record_data(settings)
        rf.Trainer(settings).close()
    assert not Path("whole").exists()


def test_the_cases_cover_every_pair():
    met = set().union(*map(cases.pairs_in, cases.working_cases(0) + [it for it, _ in cases.refused_cases(0)]))
    assert cases.all_pairs() - met <= cases.IMPOSSIBLE | cases.IMPLIED
