"""The text envs of other libraries, as Gymnasium envs."""

import importlib
import json
from functools import partial
from types import ModuleType
from typing import Any

import gymnasium as gym

from reinforge.core.errors import SettingsError
from reinforge.core.settings import suggestion
from reinforge.language.envs.prompts import Step
from reinforge.spaces.json_form import any_text

_TASKS = 2**31


def _library(module: str, package: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise SettingsError(f"env: needs {package} ({error}). Install it: pip install {package}") from None


class _TextEnv(gym.Env[Any, str]):
    def __init__(self) -> None:
        self.observation_space = self.action_space = any_text()

    def _next_seed(self, seed: int | None) -> int:
        super().reset(seed=seed)
        return int(self.np_random.integers(_TASKS))


class ReasoningGym(_TextEnv):
    """One question of a generator, whose settings are the other arguments. Its own verifier gives the reward."""

    def __init__(self, name: str, /, **settings: Any) -> None:
        super().__init__()
        library = _library("reasoning_gym", "reasoning-gym")
        known = library.factory.DATASETS
        if name not in known:
            raise SettingsError(f"env: reasoning-gym has no dataset '{name}'. {suggestion(name, known)}")
        self._is_endless = "size" not in settings
        self._create = partial(library.create_dataset, name, **{"size": 1, "seed": 0} | settings)
        self._tasks = self._create()
        self._extract = _library("reasoning_gym.utils", "reasoning-gym").extract_answer

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[str, dict[str, Any]]:
        number = self._next_seed(seed)
        if self._is_endless:
            # Some generators make all their tasks at once, so a large one cannot stand for all.
            self._tasks = self._create(seed=number)
        self._task = self._tasks[number % len(self._tasks)]
        return self._task["question"], {}

    def step(self, action: str) -> Step:
        answer = self._extract(action) or action.strip()
        try:
            score = float(self._tasks.score_answer(answer, self._task))
        except Exception:  # Some verifiers raise on an answer of the wrong form.
            return "", 0.0, True, False, {"verifier_error": True}
        return "", score, True, False, {}


class TextArena(_TextEnv):
    """A game for one player, which is rewarded at its end."""

    def __init__(self, name: str, /, **settings: Any) -> None:
        super().__init__()
        library = _library("textarena", "textarena")
        known = library.envs.registration.ENV_REGISTRY
        if name not in known:
            raise SettingsError(f"env: TextArena has no game '{name}'. {suggestion(name, known)}")
        self._make = partial(library.make, name, **settings)
        try:
            self._make().reset(num_players=1, seed=0)
        except (AssertionError, ValueError) as error:
            raise SettingsError(f"env: {name} cannot be played alone, as a language model must: {error}") from None

    def _news(self) -> str:
        """Its wrappers would repeat the whole game in each turn, but the model keeps the conversation."""
        player = self._game.state.current_player_id
        messages = self._game.state.get_current_player_observation()
        return "\n".join(text for sender, text, _ in messages if sender != player)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[str, dict[str, Any]]:
        # Some games keep what happened in the one before.
        self._game = self._make()
        self._game.reset(num_players=1, seed=self._next_seed(seed))
        return self._news(), {}

    def step(self, action: str) -> Step:
        is_over, _ = self._game.step(str(action))
        if not is_over:
            return self._news(), 0.0, False, False, {}
        rewards, _ = self._game.close()
        return "", float(rewards[0]), True, False, {}


class OpenEnv(_TextEnv):
    """A session on a server. The action is sent as the field `action_key`.

    The model sees the observation's field `observation_key`, or without one all fields as JSON.
    """

    def __init__(self, address: str, /, action_key: str = "message", observation_key: str | None = None) -> None:
        super().__init__()
        self._client = _library("openenv.core", "openenv-core").GenericEnvClient(base_url=address).sync()
        self._client.connect()
        self._action_key = action_key
        self._observation_key = observation_key

    def _text(self, observation: dict[str, Any]) -> Any:
        if self._observation_key is None:
            return json.dumps(observation, ensure_ascii=False)
        if self._observation_key not in observation:
            raise KeyError(f"observation_key is '{self._observation_key}', but there are {', '.join(observation)}")
        return observation[self._observation_key]

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        try:
            result = self._client.reset(seed=self._next_seed(seed))
        except Exception as error:
            raise ConnectionError(
                f"{error}. The server must allow a session for each env, those of an evaluation too: raise its "
                "max_concurrent_envs."
            ) from error
        return self._text(result.observation), {}

    def step(self, action: str) -> Step:
        result = self._client.step({self._action_key: str(action)})
        return self._text(result.observation), float(result.reward or 0), bool(result.done), False, {}

    def close(self) -> None:
        self._client.close()
