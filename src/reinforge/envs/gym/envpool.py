"""Support for EnvPool, whose envs take their seed when they are made and ignore the one given to `reset`."""

import importlib
from dataclasses import dataclass
from typing import Any

from gymnasium.vector import VectorEnv, VectorWrapper

_DEFAULT_SEED = 42


@dataclass(frozen=True)
class PoolTask:
    """The constructor of the env `envpool:ID`.

    Unlike other vector envs, it takes its size from the run's `num_envs`.
    """

    task: str
    takes_num_envs = True

    def __call__(self, **arguments: Any) -> Any:
        return importlib.import_module("envpool").make_gymnasium(self.task, **arguments)


class _Reseeding(VectorWrapper):
    """A wrapper that rebuilds the EnvPool on each seeded reset. If the user gave the pool a seed, that seed is kept."""

    env: Any

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> Any:
        if seed is not None:
            old = self.env
            config = dict(self.env.config)
            self._own_seed: bool = vars(self).get("_own_seed", config["seed"] != _DEFAULT_SEED)
            if not self._own_seed:
                config["seed"] = seed
            spec_class = type(old.spec)
            self.env = type(old)(spec_class(spec_class.gen_config(**config)))
            # EnvPool stores its render settings as attributes after it has made the pool, so they must be copied.
            vars(self.env).update({name: value for name, value in vars(old).items() if name.startswith("_render_")})
            old.close()
        return self.env.reset(options=options)


def is_pool(env: Any) -> bool:
    """Returns whether the env is an EnvPool, without importing that package."""
    return any(base.__name__ == "EnvPoolMixin" for base in type(env).__mro__)


def following_seeds(env: VectorEnv[Any, Any, Any]) -> VectorEnv[Any, Any, Any]:
    """Returns the vector env, wrapped so that an EnvPool inside it respects `reset(seed=...)`."""
    if isinstance(env, VectorWrapper):
        env.env = following_seeds(env.env)
    elif is_pool(env):
        return _Reseeding(env)
    return env
