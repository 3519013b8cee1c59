"""The requests and answers with which a client plays episodes, and the rules that both servers apply to them."""

import hashlib
import json
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from fastapi import HTTPException
from pydantic import BaseModel, ConfigDict, Field

from reinforge.core.errors import InputError
from reinforge.spaces import AgentSpec, SpaceViolation
from reinforge.spaces.json_form import space_to_json

LARGEST_BATCH = 1024


@dataclass(frozen=True)
class Limits:
    """The largest body, the most open episodes, and the time after which an idle episode is closed."""

    body_bytes: int
    episodes: int
    idle_seconds: float


class Opened(BaseModel):
    episode: str


class Step(BaseModel):
    model_config = ConfigDict(extra="forbid")

    observation: Any = Field(
        description="Nested as the observation space is: objects, lists, numbers and words. With `terminated`, it may "
        "be null."
    )
    episode: str | None = Field(None, description="From POST /episodes. A policy that remembers needs it.")
    step: int | None = Field(
        None, ge=0, description="The actions taken so far in the episode. A step that is sent again counts only once."
    )
    reward: float | dict[str, float] | None = Field(
        None, description="Since the episode's last action, for training, the log or a policy that sees it."
    )
    action_mask: Any = Field(None, description="For a policy whose mask is not in its observation.")
    temperature: float | None = Field(
        None, ge=0, allow_inf_nan=False, description="For a trained policy: 0 is greedy, and 1 samples as it does."
    )
    terminated: bool = Field(False, description="Whether the episode has ended for good. This closes it.")
    truncated: bool = Field(False, description="Whether the episode is cut off here. This closes it.")

    @property
    def ends(self) -> bool:
        return self.terminated or self.truncated

    @cached_property
    def digest(self) -> bytes:
        """It is the same for a retry, whatever the order of the keys."""
        content = [self.observation, self.reward, self.action_mask, self.temperature]
        return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).digest()

    def is_repeated(self, received: int, latest: bytes) -> bool:
        """Returns whether this is the latest of the episode's steps again. It raises unless it is that or the next.

        `latest` is the digest of that step.
        """
        if self.episode is None and (self.step is not None or self.ends):
            raise InputError("`step`, `terminated` and `truncated` need an `episode`")
        if self.step not in (None, received, received - 1) or (self.step == received - 1 and self.ends):
            raise HTTPException(409, f"`step` is {self.step}, but the episode's next step is {received}")
        if self.ends and not received:
            raise InputError("the episode cannot end before its first action. Close it with DELETE /episodes/ID")
        is_repeated = self.step == received - 1
        if is_repeated and self.digest != latest:
            raise HTTPException(
                409, f"the request differs from the one that came as step {self.step}. The next step is {received}"
            )
        return is_repeated


class Answer(BaseModel):
    action: Any = Field(description="It is null if the step ended the episode.")
    decision: str | None = Field(
        None, description="If the server logs, the id under which POST /rewards takes its reward."
    )


def _with_text_keys(action: Any) -> Any:
    if isinstance(action, dict):
        return {str(key): _with_text_keys(part) for key, part in action.items()}
    if isinstance(action, tuple):
        return list(map(_with_text_keys, action))
    return action


def plain(action: Any) -> Any:
    """Returns the action in JSON's types. It raises a ValueError if the action is not finite."""
    return json.loads(json.dumps(_with_text_keys(action), default=lambda array: array.tolist(), allow_nan=False))


def describe(agent: AgentSpec, limits: Limits, needs_episode: bool, needs_reward: bool) -> dict[str, Any]:
    """Returns the answer to `GET /policy`."""
    return {
        "observation_space": space_to_json(agent.observation_space),
        "action_space": space_to_json(agent.action_space),
        "needs_episode": needs_episode,
        "needs_reward": needs_reward,
        "needs_action_mask": agent.mask in ("info", "method"),
        "limits": {**vars(limits), "batch": LARGEST_BATCH},
    }


def check_batch(steps: Sequence[Step]) -> None:
    """Raises the status 422 if a batch is too large, or has two steps of one episode."""
    named = [step.episode for step in steps if step.episode is not None]
    if len(steps) > LARGEST_BATCH or len(set(named)) < len(named):
        raise HTTPException(422, f"a batch has at most {LARGEST_BATCH} steps, and one for each episode")


@contextmanager
def naming_step(index: int, count: int) -> Iterator[None]:
    """Turns bad input into the status 422. In a batch, any refusal says which step it is about."""
    where = f"step {index}: " if count > 1 else ""
    try:
        yield
    except HTTPException as error:
        raise HTTPException(error.status_code, where + error.detail) from None
    except (InputError, SpaceViolation) as error:
        cause = re.sub(r"Pass info=\{'action_mask': .*?\}", "Send action_mask", str(error))
        raise HTTPException(422, where + cause) from None
