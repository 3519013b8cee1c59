"""Generates seeded cases in which every value of each feature meets every value of each other feature."""

import itertools
import random

from tests.combinations.envs import ACTIONS, OBSERVATIONS, Parallel, Single, Vector, in_turns
from tests.combinations.tensor_env import OnTensors

KINDS = {"gymnasium": Single, "vector": Vector, "tensor": OnTensors, "parallel": Parallel, "turns": in_turns}
ONLINE = "auto ppo a2c appo impala jrpo mat pqn dqn rainbow vdn qmix sac crossq tqc td3 ddpg dreamer alphazero dagger"
FROM_DATA = "bc marwil iql cql gail"
FEATURES = {
    "algorithm": [*ONLINE.split(), *FROM_DATA.split()],
    "observation": list(OBSERVATIONS),
    "action": list(ACTIONS),
    "memory": ["none", "lstm", "gru", "attention"],
    "kind": list(KINDS),
    "agents": ["one", "shared", "apart", "self-play"],
    "wrappers": ["none", "named", "own"],
    "optimizer": ["adam", "adamw", "rmsprop", "sgd", "Adagrad"],
    "workers": ["0", "2", "auto"],
    "guidance": ["none", "baseline", "teacher", "constraints", "demonstrations"],
    "deployment": ["python", "onnx", "c", "server"],
}


def pairs(first, second):
    """Reads two texts such as `kind: vector tensor`, and returns all pairs of their values."""
    sides = [[(name, it) for it in values.split()] for name, values in (side.split(": ") for side in (first, second))]
    return {frozenset(pair) for pair in itertools.product(*sides)}


# No env has these together.
IMPOSSIBLE = pairs("kind: gymnasium vector tensor", "agents: shared apart self-play")
IMPOSSIBLE |= pairs("kind: parallel turns", "agents: one")
TEAMS = "algorithm: jrpo mat vdn qmix"
# The export to C refuses these once the run has trained, which tests/tools/deploy shows.
IMPOSSIBLE |= pairs("deployment: c", "observation: sequence graph text")
# AlphaZero takes none of the games here. Its own tests have games, and refuse these.
IMPOSSIBLE |= pairs("algorithm: alphazero", "agents: apart self-play")
# This observation is the same at several places. Whether that hides anything from search depends on the mask.
IMPOSSIBLE |= pairs("algorithm: alphazero", "observation: discrete")
# These are met only together with a pair that is refused.
IMPLIED = pairs(TEAMS, "kind: gymnasium vector tensor")
IMPLIED |= pairs("algorithm: alphazero", "agents: shared")
UNGUIDED = "pqn dqn rainbow vdn qmix td3 ddpg dreamer alphazero bc marwil iql cql"
# These pairs must be refused at the start, by an error with these words. All other cases must work.
REFUSED = {
    pair: words
    for first, second, words in [
        ("algorithm: pqn dqn rainbow vdn qmix", "action: box mixed", "needs discrete actions"),
        ("algorithm: crossq tqc td3 ddpg", "action: discrete masked multi mixed", "needs a|cannot mix"),
        ("algorithm: sac iql cql", "action: mixed", "cannot mix"),
        ("algorithm: mat", "memory: lstm gru attention", "MAT takes none"),
        (TEAMS, "agents: one apart", "several agents"),
        (TEAMS, "agents: self-play", "would take opponents for one team"),
        ("algorithm: mat vdn qmix", "kind: turns", "take turns"),
        ("algorithm: bc marwil iql cql", "workers: 2 auto", "does not apply to learning from a dataset"),
        ("algorithm: bc marwil iql cql", "agents: apart self-play", "does not apply to learning from a dataset"),
        ("algorithm: gail", "agents: apart", "trains one policy"),
        ("algorithm: dreamer", "observation: sequence graph text", "takes no sets"),
        ("algorithm: dreamer alphazero", "memory: lstm gru attention", "not apply"),
        ("algorithm: alphazero", "action: multi box mixed", "needs one Discrete action"),
        ("algorithm: alphazero", "kind: parallel", "take turns"),
        ("algorithm: alphazero", "kind: vector", "copy one by one"),
        # The second agent does not see the first one's move.
        ("algorithm: alphazero", "kind: turns", "that the observation lacks"),
        (f"algorithm: {UNGUIDED}", "guidance: teacher", "cannot follow one"),
        ("algorithm: jrpo mat", "guidance: teacher", "teaches each agent alone"),
        (f"algorithm: {UNGUIDED} dagger", "guidance: constraints", "cannot keep any"),
        ("algorithm: auto", "guidance: demonstrations", "needs a named algorithm"),
        ("algorithm: ppo a2c appo impala jrpo mat pqn vdn qmix", "guidance: demonstrations", "reads none"),
        ("algorithm: dreamer alphazero dagger", "guidance: demonstrations", "reads none"),
        ("guidance: demonstrations", "agents: apart", "trains one policy"),
        ("guidance: constraints", "kind: tensor", "info had no number"),
        ("kind: vector tensor", "workers: 2", "steps a whole batch itself"),
        ("kind: tensor", "wrappers: named own", "do not apply to a TensorEnv"),
        ("kind: vector", "wrappers: own", "vector"),
        ("kind: tensor", "observation: sequence graph text", "observation"),
    ]
    for pair in pairs(first, second)
}


def pairs_in(case):
    return {frozenset(pair) for pair in itertools.combinations(case.items(), 2)}


def completed(case, wanted, generator):
    """Fills in the other features, each with the allowed value that meets the most wanted pairs."""
    for _ in range(200):
        filled = dict(case)
        for name in generator.sample(sorted(FEATURES.keys() - case.keys()), len(FEATURES) - len(case)):
            made = {it: {frozenset([(name, it), other]) for other in filled.items()} for it in FEATURES[name]}
            allowed = [it for it, new in made.items() if new.isdisjoint(IMPOSSIBLE) and new.isdisjoint(REFUSED)]
            if not allowed:
                break
            filled[name] = max(generator.sample(allowed, len(allowed)), key=lambda it: len(made[it] & wanted))
        else:
            return {name: filled[name] for name in FEATURES}
    raise AssertionError(f"every case with {case} has another pair that is refused")


def all_pairs():
    values = [[(name, it) for it in own] for name, own in FEATURES.items()]
    return {frozenset(it) for sides in itertools.combinations(values, 2) for it in itertools.product(*sides)}


def working_cases(seed):
    generator, wanted, cases = random.Random(seed), all_pairs() - IMPOSSIBLE - IMPLIED - REFUSED.keys(), []
    while wanted:
        cases.append(completed(dict(min(map(sorted, wanted))), wanted, generator))
        wanted -= pairs_in(cases[-1])
    return generator.sample(cases, len(cases))


def refused_cases(seed):
    """Returns for each refused pair a case with it, and the words of its error."""
    generator = random.Random(seed)
    return [(completed(dict(it), set(), generator), REFUSED[frozenset(it)]) for it in sorted(map(sorted, REFUSED))]
