"""The entries of the scores table that search: board games against a solver and against bots, and tours.

The opponent is OpenSpiel's own tree search, and Connect Four is solved by `bitbully`, so neither shares our code.
"""

import time
from functools import partial
from statistics import fmean

import numpy as np
from studies import train

import reinforge as rf
from reinforge.presets.dots_and_boxes import greedy

SIMULATIONS = 200
TOUR_SIMULATIONS = 800
PLAYOUTS = 1000
POSITIONS = 400
# No evaluation during training uses this seed.
SEED = 1


def trained(name, folder, seed):
    began = time.process_time()
    run = train("run", folder, seed, rf.preset(name))
    return run, {"processor minutes": (time.process_time() - began) / 60}


def after(env, moves):
    """Plays the moves from the start, and returns the next mover's observation, or None if the game is over."""
    observations, _ = env.reset()
    for move in moves:
        observations, *_ = env.step(dict.fromkeys(observations, move))
        if not observations:
            return None
    return next(iter(observations.values()))


def critical_positions(env, count, seed):
    """Yields the moves of random games of 8 to 20 plies where the choice matters, and the right choices."""
    import bitbully

    solver = bitbully.BitBully()
    random = np.random.default_rng(seed)
    while count:
        moves = []
        observation = after(env, moves)
        for _ in range(random.integers(8, 21)):
            if observation is not None:
                moves.append(int(random.choice(np.flatnonzero(observation["action_mask"]))))
                observation = after(env, moves)
        if observation is not None:
            outcomes = {move: np.sign(score) for move, score in solver.score_all_moves(bitbully.Board(moves)).items()}
            if len(set(outcomes.values())) > 1:
                count -= 1
                yield moves, {move for move, outcome in outcomes.items() if outcome == max(outcomes.values())}


def mistakes(run, positions, simulations):
    """Returns the percentage of moves that turn a win into less, or a draw into a loss."""
    env = run.make_env()
    actor = run.policy().actor(simulations=simulations, seed=0)
    return 100 * fmean(actor.act(after(env, moves), env=env) not in right for moves, right in positions)


def against_mcts(run, games, simulations):
    """Returns the score, with half a point for a draw. The sides take turns to begin."""
    import pyspiel

    env = run.make_env()
    actor = run.policy().actor(simulations=simulations, seed=0)
    points = []
    for game in range(games):
        playouts = pyspiel.RandomRolloutEvaluator(n_rollouts=1, seed=game)
        bot = pyspiel.MCTSBot(env.game, playouts, 2.0, PLAYOUTS, 1000, True, game, False)
        own = game % 2
        observations, _ = env.reset()
        while observations:
            ((agent, observation),) = observations.items()
            if env.spiel_state.current_player() == own:
                action = actor.act(observation, env=env)
            else:
                action = bot.step(env.spiel_state)
            observations, *_ = env.step({agent: action})
        points.append((np.sign(env.spiel_state.returns()[own]) + 1) / 2)
    return fmean(points)


def connect_four_figures(run):
    positions = list(critical_positions(run.make_env(), POSITIONS, SEED))
    return {
        "": against_mcts(run, 100, SIMULATIONS),
        "without search": against_mcts(run, 100, 0),
        "% mistakes": mistakes(run, positions, SIMULATIONS),
        "% mistakes without search": mistakes(run, positions, 0),
    }


def connect_four(folder, seed):
    run, cost = trained("alphazero-connect-four", folder, seed)
    return connect_four_figures(run) | cost, None


def othello(folder, seed):
    run, cost = trained("alphazero-othello", folder, seed)
    return {"": against_mcts(run, 30, SIMULATIONS)} | cost, None


def boxes_given_away(env, action):
    """Returns how many boxes the next player can close in a row after this move."""
    twin = env.clone()
    twin.step(action)
    taker = twin.agent_selection
    boxes = 0
    while twin.agent_selection == taker and not twin.terminations[taker]:
        twin.step(greedy(twin.observe(taker)))
        boxes += twin.rewards[taker]
    return boxes


def careful(observation, env):
    """Plays as the greedy bot does, but if it must give boxes away, it gives the fewest."""
    action = greedy(observation)
    twin = env.clone()
    twin.step(action)
    if twin.rewards[env.agent_selection] or not boxes_given_away(env, action):
        return action
    return min(np.flatnonzero(observation["action_mask"]).tolist(), key=partial(boxes_given_away, env))


def wins_against_greedy(env, act, games):
    """Returns the percentage of games in which it has more boxes than each of two bots. It takes each seat in turn."""
    np.random.seed(SEED)
    wins = []
    for game in range(games):
        env.reset()
        own = env.agents[game % len(env.agents)]
        boxes = dict.fromkeys(env.agents, 0.0)
        for agent in env.agent_iter():
            observation, reward, terminated, _, _ = env.last()
            boxes[agent] += reward
            if terminated:
                env.step(None)
            else:
                env.step(act(observation, env=env) if agent == own else greedy(observation))
        wins.append(boxes.pop(own) > max(boxes.values()))
    return 100 * fmean(wins)


def dots_and_boxes(folder, seed):
    run, cost = trained("alphazero-dots-and-boxes", folder, seed)
    env = run.make_env()
    policy = run.policy()
    figures = {
        "": wins_against_greedy(env, policy.actor(simulations=SIMULATIONS, seed=0).act, 90),
        "without search": wins_against_greedy(env, policy.actor(simulations=0, seed=0).act, 300),
        "a careful bot": wins_against_greedy(env, careful, 1500),
    }
    return figures | cost, None


def tours(folder, seed):
    run = train("run", folder, seed, rf.preset("ppo-tours"))
    lengths = {"": TOUR_SIMULATIONS, "without search": 0}
    return {name: run.evaluate(200, seed=SEED, simulations=own).mean_return for name, own in lengths.items()}, None
