"""The adapter for Gymnasium envs whose actions are text. They play their episodes in rounds."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from reinforge.core.errors import EnvError, SettingsError
from reinforge.core.seeding import derive_seed
from reinforge.envs.adapter import ROUNDS_APART, Adapter, NewAgent, Rows, StepResult
from reinforge.envs.attributes import set_attributes
from reinforge.envs.episodes import Episode, EpisodeLedger
from reinforge.envs.errors import env_error
from reinforge.envs.gym.single import Env, check_step, reset_env
from reinforge.envs.info import ONLY_AGENT, EnvInfo
from reinforge.envs.infos import Numbers, final_numbers
from reinforge.envs.lasting import LastingState
from reinforge.envs.opening import EnvOptions
from reinforge.envs.seeded import SeededWhole
from reinforge.language.cells import NO_ROOM, OBSERVED, UNSCORED, content_of, json_cell, replied
from reinforge.language.envs.prompts import AroundPrompts, Prompts
from reinforge.language.envs.tools import ToolResults, Tools, ToolUse
from reinforge.language.messages import (
    Conversation,
    Message,
    Reply,
    as_given,
    as_messages,
    checked_prompt,
    plain_text,
    user,
)
from reinforge.language.passes import in_shuffled_passes
from reinforge.spaces import AgentSpec, ObservationReader, SpaceViolation
from reinforge.spaces.collections import text_from
from reinforge.spaces.leaves import Array, Arrays, concatenate, is_text
from reinforge.spaces.observations import is_omitted
from reinforge.spaces.ragged import ragged
from reinforge.spaces.values import read_flag, read_reward


@dataclass(slots=True)
class _Play:
    """An episode that goes on."""

    group: Array
    row: Arrays = field(default_factory=dict)
    """The latest observation, as a table's row."""
    ledger: EpisodeLedger = field(default_factory=EpisodeLedger)
    finals: Numbers = field(default_factory=dict)
    messages: list[Message] = field(default_factory=list)
    tokens: int = 0
    tool_counts: Counter[str] = field(default_factory=Counter)
    is_calling: bool = False
    """Whether the latest observation has the results of tools, so that the env still waits for its action."""


def _with_tools(env: Any) -> tuple[Any, Tools | None]:
    if isinstance(env.unwrapped, Prompts) and env is not env.unwrapped:
        env = AroundPrompts(env)
    tools = Tools.of(env)
    return ToolUse(env, tools) if tools else env, tools


class TextEnvs(Adapter):
    """In a round, every env plays one episode, and those that have finished wait for the others.

    Each `group_size` envs in a row are reset with the same seed, which their rows hold in the column `group`. With a
    `stride`, the episodes are numbered instead, and each has the seed plus its number.

    A turn that only calls tools is a row, but no step.
    """

    def __init__(self, envs: Sequence[Env], seed: int, first_env: int, options: EnvOptions) -> None:
        space = envs[0].observation_space
        if not is_text(space):
            raise SettingsError(f"env: its actions are text, so its observations should be a Text too, not {space}")
        self._envs, tools = map(list, zip(*map(_with_tools, envs), strict=True))
        self._has_tools = tools[0] is not None
        self._prompts = [env for env in envs if type(env) is Prompts]
        if not self._prompts:
            # Many envs draw their task from a generator that `reset(seed=...)` does not reach.
            self._envs = list(map(SeededWhole, self._envs))
        self.first_seeded = getattr(self._envs[0], "calls", None)
        self._seed = seed
        self._first_env = first_env
        self._options = options
        self._tasks = getattr(envs[0].unwrapped, "episode_count", 0)
        self._lasting = LastingState([] if self._prompts else self._envs)
        schemas = tools[0].schemas if tools[0] else ()
        agent = AgentSpec(observation_space=space, action_space=envs[0].action_space, tools=schemas)
        self._reader = ObservationReader(agent)
        self.readers = [self._reader]
        self.info = EnvInfo(
            len(envs),
            [self._reader.spec],
            plays_in_rounds=True,
            tasks=self._tasks,
            data_checksum=getattr(envs[0].unwrapped, "file_checksum", None),
        )
        self._plays: dict[int, _Play] = {}

    def _seeds(self, round_number: int) -> list[int]:
        options = self._options
        indices = self._first_env + np.arange(self.num_envs)
        if options.stride:
            return [self._seed + index + round_number * options.stride for index in indices.tolist()]
        groups = indices // options.group_size
        if not (self._tasks and options.groups):
            return [derive_seed(self._seed, group, round_number) for group in groups.tolist()]
        iteration, within = divmod(round_number, ROUNDS_APART)
        places = (iteration * options.rounds + within) * options.groups + groups
        # A task that comes again in the next pass has another seed, and so is another group.
        seeds = places - places % self._tasks + in_shuffled_passes(places, self._tasks, self._seed)
        return list(map(int, seeds))

    def start(self) -> StepResult:
        return StepResult([None])

    def next_round(self, number: int) -> StepResult:
        joined = [NewAgent(slot, self._first_env + slot, ONLY_AGENT, 0) for slot in range(self.num_envs)]
        for slot, seed in enumerate(self._seeds(number)):
            self._plays[slot] = _Play(np.array([seed]))
            try:
                observation, info = reset_env(self._envs[slot], seed)
                self._observe(self._plays[slot], observation, info, 0.0)
            except Exception as error:
                raise self._error(error, slot) from error
        self._refuse_unequal_starts()
        return StepResult([self._ready()], joined=joined)

    def _refuse_unequal_starts(self) -> None:
        starts: dict[int, Array] = {}
        for slot, play in self._plays.items():
            start = play.row[OBSERVED][0]
            first = starts.setdefault((self._first_env + slot) // self._options.group_size, start)
            if not np.array_equal(first, start):
                raise EnvError(
                    f"envs that were reset with the same seed gave different observations, {content_of(first)!r:.60} "
                    f"and {content_of(start)!r:.60}, so GRPO would compare episodes of different tasks. Call "
                    "super().reset(seed=seed) in reset and draw from self.np_random, or use PPO."
                )

    def _observe(self, play: _Play, observation: Any, info: Any, reward: float) -> None:
        messages = None
        if isinstance(observation, Conversation | list | tuple):
            try:
                messages = as_messages(checked_prompt(observation))
            except ValueError as error:
                raise SpaceViolation(f"observation {error}") from None
            observation = plain_text(messages)
        wanted = self._options.info_columns
        play.row = self._reader.read(observation, None) | {"reward": np.array([reward]), "group": play.group}
        play.row |= wanted.given([info]) | {UNSCORED: np.array([bool(play.finals.get(UNSCORED))])}
        play.messages += as_given(messages or [user(text_from(play.row[OBSERVED][0]))])
        # Only a language model reads the messages. The user's own code gets their text.
        if messages and not wanted.for_players:
            play.row[OBSERVED] = ragged([json_cell(messages)])

    @staticmethod
    def _rows(rows: Mapping[int, Arrays]) -> Rows | None:
        if rows:
            return Rows(np.array(list(rows)), concatenate(list(rows.values())))
        return None

    def _ready(self) -> Rows | None:
        return self._rows({slot: play.row for slot, play in self._plays.items()})

    def _error(self, error: Exception, slot: int) -> Exception:
        return env_error(error, self._first_env + slot, self._plays[slot].ledger.length)

    def _step_prompts(self, replies: Mapping[int, Reply]) -> dict[int, Any]:
        """Async tools of all envs run side by side, and each reward is called once for all answers."""
        answers = dict(replies)
        calling = {}
        if self._has_tools:
            started = {slot: self._envs[slot].start(reply) for slot, reply in replies.items()}
            calling = {slot: finish() for slot, finish in started.items() if finish}
            answers = {slot: self._envs[slot].whole(reply) for slot, reply in replies.items() if slot not in calling}
        if not answers:
            return calling
        stepped = Prompts.step_all([self._prompts[slot] for slot in answers], list(answers.values()))
        return calling | dict(zip(answers, stepped, strict=True))

    def _step_envs(self, replies: Mapping[int, Reply]) -> dict[int, Any]:
        results = {}
        slot = next(iter(replies), 0)
        try:
            if self._prompts:
                return self._step_prompts(replies)
            for slot, reply in replies.items():
                results[slot] = check_step(self._envs[slot].step(reply))
        except EnvError:
            raise
        except Exception as error:
            raise self._error(error, slot) from error
        return results

    def _take(self, play: _Play, reply: Reply, result: Any) -> tuple[bool, bool]:
        """Records the result of a turn, and returns whether the episode terminated and whether it was truncated."""
        observation, reward, terminated, truncated, info = result
        reward = read_reward(reward)
        terminated = read_flag(terminated)
        truncated = read_flag(truncated)
        play.messages += [message | {"is_cut": True} if reply.is_cut else message for message in reply.messages]
        play.tokens += len(reply.tokens or ())
        play.is_calling = isinstance(observation, ToolResults)
        if play.is_calling:
            play.tool_counts.update(tool_calls=len(observation.messages), tool_errors=observation.errors)
        else:
            play.ledger.add(reward, info)
            play.finals = final_numbers(info)
        if (terminated or truncated) and is_omitted(observation, terminated):
            observation = ""
        self._observe(play, observation, info, reward)
        return terminated, truncated

    def step(self, actions: Sequence[Sequence[Array]]) -> StepResult:
        cells: dict[int, Array] = {}
        if self._plays:
            cells = dict(zip(self._plays, actions[0][0], strict=True))
        full = {slot for slot, cell in cells.items() if np.array_equal(cell, NO_ROOM)}
        replies = {slot: replied(cell) for slot, cell in cells.items() if slot not in full}
        # A model that has filled its context with calls must not get past the env's reward.
        replies |= {slot: Reply.of("", tokens=[], is_cut=True) for slot in sorted(full) if self._plays[slot].is_calling}
        ended = dict.fromkeys(full, False)
        for slot, result in self._step_envs(replies).items():
            try:
                terminated, truncated = self._take(self._plays[slot], replies[slot], result)
            except SpaceViolation as error:
                raise self._error(error, slot) from None
            if terminated or truncated:
                ended[slot] = terminated
        steps = sum(not self._plays[slot].is_calling for slot in replies)
        ended = dict(sorted(ended.items()))
        final = self._rows({slot: self._plays[slot].row | {"terminated": np.array([ended[slot]])} for slot in ended})
        episodes = [self._episode(slot, context_full=slot in full) for slot in ended]
        return StepResult([self._ready()], steps, [(0, final)] if final else [], episodes)

    def _episode(self, slot: int, context_full: bool) -> Episode:
        play = self._plays.pop(slot)
        finals = play.finals | {"context_full": float(context_full)}
        if self._has_tools:
            finals |= {name: float(play.tool_counts[name]) for name in ("tool_calls", "tool_errors")}
        episode = play.ledger.episode(self._first_env + slot, finals)
        has_blank_end = episode.length and play.messages[-1] == user("")
        episode.conversation = play.messages[:-1] if has_blank_end else play.messages
        episode.tokens = play.tokens
        return episode

    def _configure(self, attributes: Mapping[str, Any]) -> None:
        for env in self._envs:
            set_attributes(env, attributes)

    def state_dict(self) -> dict[str, Any]:
        """No episode lasts from one round to the next, but an env's attributes do."""
        return {"lasting": self.lasting_state()}

    def load_state_dict(self, state: Mapping[str, Any]) -> StepResult:
        self._lasting.restore(state["lasting"])
        return self.start()

    def close(self) -> None:
        for env in self._envs:
            env.close()
