"""The errors that adapters raise, worded so that they name the env and the step."""

import re
from collections.abc import Sequence

from reinforge.core.errors import BrokenContract, EnvError, SettingsError
from reinforge.envs.info import ONLY_AGENT
from reinforge.spaces import SpaceViolation

OLD_API = (
    "That is the old Gym API. In Gymnasium's, `reset(self, *, seed=None, options=None)` returns (observation, info), "
    "and `step` returns (observation, reward, terminated, truncated, info). Change those two methods"
)
_ONLY_ONE = (
    "An earlier copy of the env did start. If there can be only one, set num_envs=1. If only one in each process, set "
    "`workers` to `num_envs`. If each needs a port or a file of its own, give its constructor the argument `env_index`."
)
# Python's error messages when this library, or a wrapper in between, calls an env written for the old Gym API.
_OLD_API_SIGNS = re.compile(r"reset\(\) got an unexpected keyword argument '(seed|options)'|\(expected 5, got 4\)")


class NeedsThisProcess(SettingsError):
    """The env cannot be stepped in worker processes, so it has to run in this one."""


class Interrupted(EnvError):
    """Ctrl-C or SIGTERM came during a rollout that might never end."""


def env_error(error: Exception, env_index: int | str | None, step: int, agent: str = ONLY_AGENT) -> EnvError:
    """Returns the error to raise for a failure in an env, naming the env, the agent and the step.

    If a whole batch has failed, `env_index` is what to call it, or None for a vector env.
    """
    if env_index is None:
        where = "the vector env"
    elif isinstance(env_index, str):
        where = env_index
    else:
        where = f"env {env_index}"
    if agent != ONLY_AGENT:
        where += f", agent {agent}"
    if isinstance(error, SpaceViolation):
        cause = str(error)
    else:
        cause = f"{type(error).__name__}: {error}"
    old = _OLD_API_SIGNS.search(cause)
    if old:
        cause += f". {OLD_API}"
    message = f"{where}, step {step}: {cause.rstrip('.')}."
    if old or isinstance(error, SpaceViolation):
        return BrokenContract(message)
    return EnvError(message)


def another_copy(error: Exception | str) -> EnvError:
    """Returns the error to raise when one copy of an env has started but a further copy fails to."""
    return EnvError(f"{str(error).rstrip().rstrip('.')}. {_ONLY_ONE}")


def start_error(failures: Sequence[str], processes: int) -> EnvError:
    """Returns the error to raise when some of the processes that made their envs at the same time have failed.

    They race for whatever exists only once, so any of them may be the one that saw a first copy start.
    """
    for failure in failures:
        if _ONLY_ONE in failure:
            return EnvError(failure)
    if len(failures) < processes:
        return another_copy(failures[0])
    return EnvError(failures[0])
