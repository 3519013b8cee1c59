"""The adapter for Gymnasium envs whose actions are text. They play their episodes in rounds."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from reinforge.core.errors import EnvError, SettingsError
from reinforge.core.seeding import derive_seed
from reinforge.envs.adapter import Adapter, NewAgent, Rows, StepResult
from reinforge.envs.attributes import set_attributes
from reinforge.envs.episodes import Episode, EpisodeLedger
from reinforge.envs.errors import env_error
from reinforge.envs.gym.single import Env, check_step, reset_env
from reinforge.envs.info import ONLY_AGENT, EnvInfo
from reinforge.envs.infos import Numbers, final_numbers
from reinforge.envs.lasting import LastingState
from reinforge.envs.opening import EnvOptions
from reinforge.envs.seeded import SeededWhole
from reinforge.language.envs.prompts import Prompts
from reinforge.language.messages import Conversation, Prompt
from reinforge.spaces import AgentSpec, ObservationReader, SpaceViolation
from reinforge.spaces.collections import text_from
from reinforge.spaces.leaves import Array, Arrays, concatenate, is_text
from reinforge.spaces.observations import is_omitted
from reinforge.spaces.ragged import ragged
from reinforge.spaces.values import read_flag, read_reward

NO_ROOM = np.array([255], np.uint8)
"""The action by which a model whose context is full truncates the episode. No text has this byte."""
OBSERVED = "observation/bytes"
# An observation that is a list of messages is stored as JSON behind this byte, which no text has.
_MESSAGES = b"\xfe"


def observed(cell: Array) -> Prompt:
    """Returns the text or the messages that a row's observation holds."""
    content = cell.tobytes()
    if not content.startswith(_MESSAGES):
        return text_from(cell)
    messages: Prompt = json.loads(content[1:])
    return messages


class TextEnvs(Adapter):
    """In a round, every env plays one episode, and those that have finished wait for the others.

    Each `group_size` envs in a row are reset with the same seed, which their rows hold in the column `group`. With a
    `stride`, the episodes are numbered instead, and each has the seed plus its number.
    """

    def __init__(self, envs: Sequence[Env], seed: int, first_env: int, options: EnvOptions) -> None:
        space = envs[0].observation_space
        if not is_text(space):
            raise SettingsError(f"env: its actions are text, so its observations should be a Text too, not {space}")
        # Many envs draw their task from a generator that `reset(seed=...)` does not reach.
        self._envs = [env if type(env) is Prompts else SeededWhole(env) for env in envs]
        self.first_seeded = getattr(self._envs[0], "calls", None)
        self._seed = seed
        self._first_env = first_env
        self._group_size = options.group_size
        self._stride = options.stride
        self._wanted = options.info_columns
        self._lasting = LastingState([env for env in self._envs if type(env) is not Prompts])
        self._reader = ObservationReader(AgentSpec(observation_space=space, action_space=envs[0].action_space))
        self.readers = [self._reader]
        self.info = EnvInfo(
            len(envs),
            [self._reader.spec],
            plays_in_rounds=True,
            data_checksum=getattr(envs[0].unwrapped, "file_checksum", None),
        )
        # These are kept by slot, for the envs whose episodes go on.
        self._latest: dict[int, Arrays] = {}
        self._ledgers: dict[int, EpisodeLedger] = {}
        self._finals: dict[int, Numbers] = {}
        self._texts: dict[int, list[str]] = {}

    def _seed_of(self, env_index: int, round_number: int) -> int:
        if self._stride:
            return self._seed + env_index + round_number * self._stride
        return derive_seed(self._seed, env_index // self._group_size, round_number)

    def start(self) -> StepResult:
        return StepResult([None])

    def next_round(self, number: int) -> StepResult:
        joined = [NewAgent(slot, self._first_env + slot, ONLY_AGENT, 0) for slot in range(self.num_envs)]
        for slot, env_index, _, _ in joined:
            seed = self._seed_of(env_index, number)
            self._ledgers[slot] = EpisodeLedger()
            self._finals[slot] = {}
            self._texts[slot] = []
            try:
                observation, info = reset_env(self._envs[slot], seed)
                self._observe(slot, observation, info, 0.0, np.array([seed]))
            except Exception as error:
                raise self._error(error, slot) from error
        self._refuse_unequal_starts()
        return StepResult([self._rows(self._latest)], joined=joined)

    def _refuse_unequal_starts(self) -> None:
        starts: dict[int, Array] = {}
        for slot, row in self._latest.items():
            start = row[OBSERVED][0]
            first = starts.setdefault((self._first_env + slot) // self._group_size, start)
            if not np.array_equal(first, start):
                raise EnvError(
                    f"envs that were reset with the same seed gave different observations, {observed(first)!r:.60} and "
                    f"{observed(start)!r:.60}, so GRPO would compare episodes of different tasks. Call "
                    "super().reset(seed=seed) in reset and draw from self.np_random, or use PPO."
                )

    def _observe(self, slot: int, observation: Any, info: Any, reward: float, group: Array) -> None:
        self._latest[slot] = self._reader.read(observation, None) | {"reward": np.array([reward]), "group": group}
        self._texts[slot].append(text_from(self._latest[slot][OBSERVED][0]))
        self._latest[slot] |= self._wanted.given([info])
        # Only a language model reads the messages. The user's own code gets their text.
        if isinstance(observation, Conversation) and not self._wanted.for_players:
            content = _MESSAGES + json.dumps(observation.messages, default=str).encode()
            self._latest[slot][OBSERVED] = ragged([np.frombuffer(content, np.uint8)])

    @staticmethod
    def _rows(rows: Mapping[int, Arrays]) -> Rows | None:
        if rows:
            return Rows(np.array(list(rows)), concatenate(list(rows.values())))
        return None

    def _error(self, error: Exception, slot: int) -> Exception:
        return env_error(error, self._first_env + slot, self._ledgers[slot].length)

    def _step_envs(self, texts: Mapping[int, str]) -> list[Any]:
        envs = [self._envs[slot] for slot in texts]
        results = []
        slot = next(iter(texts), 0)
        try:
            prompts = [env for env in envs if type(env) is Prompts]
            if prompts:
                return Prompts.step_all(prompts, list(texts.values()))
            for slot, text in texts.items():
                results.append(check_step(self._envs[slot].step(text)))
        except EnvError:
            raise
        except Exception as error:
            raise self._error(error, slot) from error
        return results

    def _take(self, slot: int, text: str, result: Any) -> tuple[bool, bool]:
        """Records the result of an env's step, and returns whether it terminated and whether it was truncated."""
        observation, reward, terminated, truncated, info = result
        reward = read_reward(reward)
        terminated = read_flag(terminated)
        truncated = read_flag(truncated)
        self._ledgers[slot].add(reward, info)
        self._finals[slot] = final_numbers(info)
        self._texts[slot].append(text)
        if (terminated or truncated) and is_omitted(observation, terminated):
            observation = ""
        self._observe(slot, observation, info, reward, self._latest[slot]["group"])
        return terminated, truncated

    def step(self, actions: Sequence[Sequence[Array]]) -> StepResult:
        cells: dict[int, Array] = {}
        if self._latest:
            cells = dict(zip(self._latest, actions[0][0], strict=True))
        texts = {slot: text_from(cell) for slot, cell in cells.items() if not np.array_equal(cell, NO_ROOM)}
        ended = {slot: False for slot in cells if slot not in texts}
        for (slot, text), result in zip(texts.items(), self._step_envs(texts), strict=True):
            try:
                terminated, truncated = self._take(slot, text, result)
            except SpaceViolation as error:
                raise self._error(error, slot) from None
            if terminated or truncated:
                ended[slot] = terminated
        ended = dict(sorted(ended.items()))
        final = self._rows({slot: self._latest.pop(slot) | {"terminated": np.array([ended[slot]])} for slot in ended})
        episodes = [self._episode(slot, context_full=slot not in texts) for slot in ended]
        return StepResult([self._rows(self._latest)], len(texts), [(0, final)] if final else [], episodes)

    def _episode(self, slot: int, context_full: bool) -> Episode:
        finals = self._finals.pop(slot) | {"context_full": float(context_full)}
        episode = self._ledgers.pop(slot).episode(self._first_env + slot, finals)
        episode.conversation = self._texts.pop(slot)
        return episode

    def configure(self, attributes: Mapping[str, Any]) -> None:
        for env in self._envs:
            set_attributes(env, attributes)

    def state_dict(self) -> dict[str, Any]:
        """No episode lasts from one round to the next, but an env's attributes do."""
        return {"lasting": self.lasting_state()}

    def load_state_dict(self, state: Mapping[str, Any]) -> StepResult:
        self.restore_lasting_state(state["lasting"])
        return self.start()

    def close(self) -> None:
        for env in self._envs:
            env.close()
