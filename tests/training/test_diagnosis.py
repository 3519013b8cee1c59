import numpy as np
import pytest

import reinforge as rf
from reinforge.storage.folder import RunFolder
from reinforge.training.diagnosis import diagnose

ROWS = 30
RISING = np.linspace(20, 500, ROWS)
FLAT = 20 + np.arange(ROWS) % 2
EXPLODING = np.logspace(0, 8, ROWS)
LOG = {"dataset": "log.csv", "env": None}


def findings(curves, **settings):
    """Diagnoses made-up curves, in which a number stands for a constant."""
    curves = {"steps": 1000 * np.arange(1, ROWS + 1), "episodes": 9, "episode_return": RISING} | curves
    columns = {name: np.broadcast_to(curve, ROWS).tolist() for name, curve in curves.items()}
    rows = [{name: column[at] for name, column in columns.items()} for at in range(ROWS)]
    return diagnose(rows, rf.Experiment(**{"env": "CartPole-v1"} | settings).as_config())


@pytest.mark.parametrize(
    ("curves", "settings", "start", "remedy"),
    [
        ({"kl": 50, "clip_fraction": 0.9}, {}, "kl is 50,", "setting algorithm.target_kl"),
        ({"kl": [90, 70, *[0] * 28]}, {}, "kl is 90,", "lower algorithm.learning_rate"),
        ({"kl": 0.02, "clip_fraction": 0.5}, {}, "clip_fraction is 0.5,", "fewer algorithm.epochs"),
        ({"entropy": 0.001, "episode_return": FLAT}, {}, "entropy is 0.001,", "algorithm.entropy_coef"),
        ({"entropy": [1.4, *[-4] * 29], "episode_return": FLAT}, {}, "entropy is -4,", "algorithm.entropy_coef"),
        ({"explained_variance": 0.01, "episode_return": FLAT}, {}, "explained_variance is 0.01,", "network.memory"),
        ({"value_loss": EXPLODING}, {}, "value_loss is", "algorithm.normalize_values"),
        ({"grad_norm": [1e6, *[1] * 29]}, {}, "grad_norm is 1e+06,", "reinforge check"),
        ({"q_value": 1e7, "episode_length": 99}, {"algorithm": "dqn"}, "q_value is 1e+07,", "target_update_every"),
        ({"q_value": EXPLODING, "episode_return": None}, {"algorithm": "iql"} | LOG, "q_value is", "expectile"),
        ({"temperature": EXPLODING}, {"algorithm": "sac"}, "temperature is", "algorithm.target_entropy"),
        ({"actor_grad_norm": 0, "episode_return": FLAT}, {"algorithm": "td3"}, "actor_grad_norm is 0,", "rate"),
        ({"validation_loss": [0.5] * 15 + [2] * 15}, {"algorithm": "bc"} | LOG, "validation_loss is 2,", "fewer steps"),
        (
            {"discriminator_loss": 0.01},
            {"algorithm": "gail", "dataset": "log.csv"},
            "discriminator_loss is 0.01,",
            "algorithm.discriminator_learning_rate",
        ),
        ({"equal_groups": 1}, {"algorithm": "grpo"}, "equal_groups is 1,", "algorithm.group_size"),
        ({"completion_tokens": [20, *[1] * 29]}, {"algorithm": "grpo"}, "completion_tokens is 1,", "reward"),
        ({"kl_from_start": RISING}, {"algorithm": "grpo"}, "kl_from_start is", "algorithm.kl_coef"),
        (
            {"lag": 8},
            {"algorithm": "appo", "cluster": {"runners": 2, "asynchronous": True}},
            "lag is 8,",
            "cluster.runners",
        ),
        ({"episode_return": -200}, {}, "episode_return is -200, and has never", "algorithm.curiosity"),
        ({"episode_return": -200, "team/episode_return": -100}, {}, "episode_return is -200, and has never", "steps"),
        ({"episode_return": [20] * 5 + [500] * 15 + [9] * 10}, {}, "episode_return is 9, after", "learning_rate"),
        ({"episode_return": None, "episodes": 0}, {}, "episode_return is null", "TimeLimit"),
        ({"evaluation_return": 30}, {"evaluation": {}}, "evaluation_return is 30,", "evaluation.explore"),
    ],
)
def test_a_symptom_is_named_with_its_value_and_a_remedy(curves, settings, start, remedy):
    (found,) = findings(curves, **settings)
    assert found.startswith(start)
    assert remedy in found.partition(" Try ")[2]


@pytest.mark.parametrize(
    ("curves", "settings"),
    [
        ({"entropy": 0.001, "explained_variance": -1, "kl": [2, *[0.01] * 29]}, {}),
        ({"entropy": 0.001, "episode_return": 500}, {"init_from": "expert"}),
        ({"entropy": 0.001, "episode_return": 0, "default/episode_return": 0}, {}),
        ({"episode_return": 16, "player/episode_return": 8}, {"algorithm": "alphazero"}),
        ({"episode_return": 500, "red/episode_return": RISING, "blue/episode_return": 500 - RISING}, {}),
        ({"entropy": np.linspace(1.4, -0.5, ROWS), "episode_return": FLAT}, {}),
        ({"episode_return": [0] * 10 + [0.05] * 3 + [0] * 17}, {}),
        ({"episode_return": 0, "steps": np.arange(ROWS)}, {}),
        ({"q_value": 50_000, "episode_length": 5}, {"algorithm": "dqn"}),
        ({"evaluation_return": 30}, {"evaluation": {"max_steps": 30}}),
        ({"info/kl": 50, "info/grad_norm": 1}, {}),
    ],
)
def test_what_only_looks_like_a_symptom_is_none(curves, settings):
    assert findings(curves, **settings) == []


def test_each_policy_is_judged_by_its_own_metrics_and_settings():
    curves = {"scout/kl": 3, "scout/grad_norm": 1, "base/kl": 0.01, "base/grad_norm": 1}
    assert findings(curves, policies={"scout_*": {"algorithm": "a2c"}, "base": {}}) == [
        "scout/kl is 3, while about 0.01 is typical: updates move the policy too far. "
        "Try a lower policies.scout_*.algorithm.learning_rate."
    ]


@pytest.mark.slow
@pytest.mark.parametrize(("algorithm", "metrics"), [({}, set()), ({"learning_rate": 0.3}, {"kl"})])
def test_a_real_run_is_found_wrong_only_if_it_is(algorithm, metrics):
    run = rf.train("CartPole-v1", algorithm, steps=30_000)
    found = {text.split()[0] for text in diagnose(run.metrics, RunFolder(run.path).read_config())}
    assert (found >= metrics, bool(found)) == (True, bool(metrics))
