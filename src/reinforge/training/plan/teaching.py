"""The defaults of a run that has a teacher or demonstrations."""

import sys

from reinforge.algorithms import SAC, Algorithm
from reinforge.algorithms.common.imitation import LOG_STD
from reinforge.algorithms.common.off_policy import OffPolicy
from reinforge.algorithms.dagger import DAgger
from reinforge.core.parts import Part
from reinforge.learner.demands import Lessons
from reinforge.policy import Network
from reinforge.policy.networks.continuous import Gaussian
from reinforge.spaces import AgentSpec
from reinforge.training.experiment import Experiment
from reinforge.training.settings import Imitation

_LONGEST_IMITATION = 100_000
_LONGEST_HORIZON = 100
_STUDENTS_TEMPERATURE = 0.1
# DAgger needs only enough noise to meet the states beside its path, and more would cut its episodes short.
_DAGGER_LOG_STD = -2.5


def _only_imitates(experiment: Experiment) -> bool:
    return all(isinstance(algorithm, DAgger) for algorithm in experiment.algorithms)


def _shortest_fade(algorithm: Algorithm) -> int:
    """Returns the env steps that target networks need to carry values across the discount's horizon.

    An actor that is let go sooner follows its critics' errors, and falls below its teacher.
    """
    if not isinstance(algorithm, OffPolicy):
        return 0
    horizon = 1 / max(1 - algorithm.gamma, 1 / _LONGEST_HORIZON)
    return round(1.5 * horizon * algorithm.steps_per_update * algorithm.target_update_every / algorithm.tau)


def with_imitation(experiment: Experiment) -> Experiment:
    """Returns the experiment with the lengths filled in, so that a new total of steps does not move them."""
    if experiment.dataset and experiment.algorithm.takes_demonstrations:
        # Demonstrations are few, and the env shows how well they have been learned.
        experiment = experiment.changed(dataset=experiment.dataset.with_defaults(validation=0))
    if experiment.teacher is None:
        return experiment
    given = experiment.imitation
    steps = given.steps or min(max(experiment.steps // 10, 1), _LONGEST_IMITATION)
    fade = given.fade
    if fade is None and not _only_imitates(experiment):
        fade = max(experiment.steps // 3, *map(_shortest_fade, experiment.algorithms))
    return experiment.changed(imitation=Imitation(steps=steps, fade=fade))


def lessons_of(experiment: Experiment) -> Lessons | None:
    """Returns the phases of a run with a teacher. The policy takes over in the first half of `imitation.steps`."""
    if experiment.teacher is None:
        return None
    imitation = with_imitation(experiment).imitation
    assert imitation.steps is not None
    driving = max(imitation.steps // 2, 1)
    if _only_imitates(experiment):
        return Lessons(sys.maxsize, 0, driving)
    return Lessons(imitation.steps, imitation.fade or 0, driving)


def for_student(algorithm: Algorithm) -> Algorithm:
    """Turns off a random warm-up, whose place the teacher takes, and lowers SAC's first urge to act at random."""
    if isinstance(algorithm, SAC) and algorithm.entropy_coef is None:
        lower = min(algorithm.initial_temperature, _STUDENTS_TEMPERATURE)
        algorithm = algorithm.with_defaults(initial_temperature=lower)
    if isinstance(algorithm, OffPolicy):
        return algorithm.with_defaults(random_warmup=False)
    return algorithm


def network_for_student(algorithm: Algorithm, agent: AgentSpec, network: Network) -> Network:
    """Returns the network with a Gaussian that explores near the teacher's actions, unless the user has chosen."""
    is_free = not (algorithm.fixes_distribution or network.head or network.distribution)
    if is_free and any(Gaussian.fits(leaf.space) for leaf in agent.action_leaves):
        log_std = _DAGGER_LOG_STD if isinstance(algorithm, DAgger) else LOG_STD
        return network.changed(distribution=Part("distribution", "gaussian", {"log_std": log_std}))
    return network
