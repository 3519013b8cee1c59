import gymnasium as gym
import numpy as np
import pytest

from reinforge.training.estimation.fitted_q import fitted_q, value_bounds
from reinforge.training.estimation.steps import LoggedSteps

UP, RIGHT, DOWN = 0, 1, 2


def along_the_cliff(state):
    """Reaches the goal in 15 steps, one row away from the edge."""
    if state % 12 == 11:
        return DOWN
    return UP if state >= 24 else RIGHT


def logged_walks(episodes):
    """Three in ten actions are random, and some of those cost 100."""
    env = gym.make("CliffWalking-v1", max_episode_steps=100)
    random = np.random.default_rng(0)
    env.reset(seed=0)
    rows = []
    for episode in range(episodes):
        state, _ = env.reset()
        for time in range(100):
            own = along_the_cliff(state)
            action = own if random.random() > 0.3 else int(random.integers(4))
            following, reward, terminated, _, _ = env.step(action)
            rows.append((episode, time, reward, state, action, own))
            state = following
            if terminated:
                break
    episode, time, reward, state, action, own = np.array(rows).T
    return LoggedSteps(
        row=np.arange(len(rows)),
        episode=episode,
        time=time,
        reward=reward.astype(np.float32),
        state=np.eye(48, dtype=np.float32)[state],
        action=np.eye(4, dtype=np.float32)[action],
        proposed=np.eye(4, dtype=np.float32)[own[:, None]],
        log_prob=np.where(action == own, 0, -np.inf),
    )


@pytest.mark.parametrize("gamma", [1, 0.95])
def test_the_logs_falls_from_the_cliff_do_not_count_against_a_policy_that_never_falls(gamma):
    steps = logged_walks(500)
    fitted = fitted_q(steps, gamma, steps.time.max() + 1, np.random.default_rng(0))
    assert fitted.value[:, steps.time == 0].mean() == pytest.approx(-(gamma ** np.arange(15)).sum(), abs=0.7)


@pytest.mark.parametrize(("on_the_way", "bounds"), [(0, (0, 1)), (-1, (-1.75, 1)), (2, (0, 3.5))])
def test_a_reward_that_only_ends_episodes_counts_once_in_the_bounds(on_the_way, bounds):
    reward = np.array([on_the_way, on_the_way, 1.0, 0])
    steps = LoggedSteps(None, np.array([0, 0, 0, 1]), np.array([0, 1, 2, 0]), reward, None, None, None, None)
    low, high = value_bounds(steps, gamma=0.5)
    assert (low[0], high[0]) == bounds
