"""The entries of the scores table that take more than one run. Each gives figures by name, and a run to draw."""

import time

import gymnasium as gym
import numpy as np
from open_spiel.python.algorithms import exploitability as spiel_exploitability
from open_spiel.python.policy import TabularPolicy

import reinforge as rf
from reinforge.data.datasets.minari_files import read_minari
from reinforge.presets import PRESETS
from reinforge.storage.yaml_form import read_settings
from reinforge.tools.tournament import round_robin

EPISODES = 50


def train(name, folder, seed, source, **settings):
    settings |= {"seed": seed, "run_dir": folder / name, "log_level": "warning"}
    return rf.train(source, **settings)


def score(run):
    return run.evaluate(EPISODES).mean_return


def expert_data(folder, seed):
    train("expert", folder, seed, rf.preset("ppo-cartpole")).record(folder / "data", 10)
    return folder / "data"


def cloning(folder, seed):
    """BC from 10 expert episodes, then PPO from it, evaluated ten times on the way."""
    clone = train("bc", folder, seed, rf.preset("bc-cartpole", dataset=expert_data(folder, seed)))
    start = {"path": clone.path, "critic_warmup": 10_000}
    tuned = train("ppo", folder, seed, rf.preset("ppo-cartpole"), init_from=start, evaluation={"episodes": 20})
    lowest = min(row["evaluation_return"] for row in tuned.metrics if "evaluation_return" in row)
    return {"": score(clone), "then PPO, lowest evaluation": lowest}, None


def gail(folder, seed):
    run = train("gail", folder, seed, "CartPole-v1", algorithm="gail", dataset=expert_data(folder, seed), steps=100_000)
    return {"": score(run)}, run


def mixed_data(folder, seed):
    """100 episodes each of an untrained policy, and of PPO stopped at a return of -600."""
    with rf.Trainer(rf.preset("ppo-pendulum", seed=seed, run_dir=folder / "source", log_level="warning")) as trainer:
        trainer.save()
        parts = rf.Run(trainer.run_dir).record(folder / "random", 100, explore=True)
        while (trainer.iterate()["episode_return"] or -np.inf) < -600:
            pass
    parts += rf.Run(trainer.run_dir).record(folder / "half", 100, explore=True)
    return parts


def marwil(folder, seed):
    return {
        "": score(train("marwil", folder, seed, rf.preset("marwil-pendulum", dataset=mixed_data(folder, seed))))
    }, None


def successes(folder, seed):
    """The percentage of episodes that reach their goal."""
    return {"": 100 * train("run", folder, seed, rf.preset("dqn-her-bits")).evaluate(EPISODES).info["is_success"]}, None


def doors(folder, seed):
    """The percentage of episodes that end at the right door, which are the only ones that pay."""
    returns = train("run", folder, seed, rf.preset("ppo-minigrid-door")).evaluate(EPISODES).returns
    return {"": 100 * float(np.mean(np.array(returns) > 0))}, None


def parking(folder, seed):
    """It is evaluated with the env's own time limit, and not the preset's shorter one."""
    run = train("run", folder, seed, rf.preset("sac-her-parking"))
    result = run.evaluate(EPISODES, env=lambda **_: gym.make("highway_env:parking-v0"))
    return {"": result.mean_return, "% parked": 100 * result.info["is_success"]}, run


def rainbow_and_dqn(folder, seed):
    """DQN gets all the settings that the preset gives Rainbow."""
    preset = read_settings(PRESETS["rainbow-breakout"])
    figures = {}
    for name in ("rainbow", "dqn"):
        experiment = rf.Experiment(**preset | {"algorithm": preset["algorithm"] | {"name": name}})
        figures[name] = score(train(name, folder, seed, experiment))
    return figures, None


def mixed_pendulum(folder, seed):
    parts = mixed_data(folder, seed)
    figures = {"the data": float(read_minari(list(map(str, parts))).table["reward"].sum()) / 200}
    settings = {"bc": {}, "iql": {"gamma": 0.98, "scale_rewards": True}, "cql": {"gamma": 0.98}}
    for name, own in settings.items():
        algorithm, network = {"name": name, "minibatch_size": 128, **own}, {"hidden": [64, 64]}
        run = train(
            name, folder, seed, "Pendulum-v1", algorithm=algorithm, network=network, dataset=parts, steps=15_000
        )
        figures[name] = score(run)
    return figures, None


def against(preset, yardstick, outcome):
    """The percentage of games from each seat that had this outcome: 1,000 against random play, and 100 against more."""

    def study(folder, seed):
        run = train("run", folder, seed, rf.preset(preset))
        figures = {}
        for opponent, games in {"random": 1000, yardstick: 100}.items():
            for it in round_robin(run.experiment.source(), [str(run.path), opponent], games, False, seed).pairings:
                share = getattr(it.record, outcome) / it.record.games
                figures[f"% {outcome} as {it.seat} against {opponent}"] = 100 * share
        return figures | {
            "training seconds": run.metrics[-1]["collect_seconds"] + run.metrics[-1]["update_seconds"]
        }, None

    return study


def exploitability(run):
    """The chips that a best response wins from the sampled policy in each hand, averaged over the two seats."""
    env, actor = run.make_env(), run.policy().actor()
    table = TabularPolicy(env.game)
    for state, row in zip(table.states, table.action_probability_array, strict=True):
        row[:] = actor.decide(env.observe(state, state.current_player())).probabilities["action"]
    return spiel_exploitability.exploitability(env.game, table)


def poker(folder, seed):
    return {"": exploitability(train("run", folder, seed, rf.preset("self-play-kuhn")))}, None


def plain(source, **settings):
    def study(folder, seed):
        run = train("run", folder, seed, rf.preset(source) if source in PRESETS else source, **settings)
        return {"": score(run)}, run

    return study


def dreaming(name):
    """Scores the deployed policy and the last training episodes, as the published figures are those of training."""

    def study(folder, seed):
        began = time.process_time()
        run = train("run", folder, seed, rf.preset(name))
        minutes = (time.process_time() - began) / 60
        figures = {"": score(run), "in training": run.metrics[-1]["episode_return"], "processor minutes": minutes}
        return figures, run

    return study


def rainbow_briefly(folder, seed):
    """Rainbow with the steps of `dreamer-breakout`, and with the gradient steps of its own preset."""
    changes = {"steps": 200_000, "algorithm": {"steps_per_update": 6}}
    return {"": score(train("run", folder, seed, rf.preset("rainbow-breakout", **changes)))}, None
