"""What the rest of the library may know of a batch of envs."""

from dataclasses import dataclass, field
from typing import Literal

from reinforge.spaces import AgentSpec

ONLY_AGENT = "agent"
"""The name of the agent in an env that has just one."""


@dataclass(frozen=True)
class EnvInfo:
    """The agents, spaces and traits of a batch of envs. It is plain data, which a worker can send."""

    num_envs: int
    groups: list[AgentSpec]
    """The spaces of each agent group. Agents with the same spaces form one."""
    agents: dict[str, int] = field(default_factory=lambda: {ONLY_AGENT: 0})
    """The agent group of each agent that is known in advance."""
    sets_num_envs: bool = False
    """Whether the env is a batch that chooses the number of envs itself."""
    steps_itself: bool = False
    """Whether the env steps its whole batch at once."""
    has_own_starts: bool = False
    """Whether someone else starts the episodes, so that equal starts in all envs are no fault."""
    plays_in_rounds: bool = False
    """Whether an env whose episode has ended waits for `next_round`."""
    takes_turns: bool = False
    """Whether the env's API lets only one agent act in each step."""
    unrolls_on: Literal["tape", "tensors"] | None = None
    """The fast path on which it can take many steps at once, if each env has one agent that acts at every step."""
    board_shape: tuple[int, ...] | None = None
    """The shape of a board that the observation holds as one flat vector."""
    critic_keys: tuple[str, ...] = ()
    """The keys of the observation that the env's API reserves for the critic."""
    hindsight_columns: tuple[str, ...] = ()
    """The further columns that its rows have for hindsight replay."""
    device: str = "cpu"
    """Where the env keeps its tensors, if that is the env's own choice."""
    may_share_state: bool = False
    """Whether the env's code reaches something that another copy in this process could reach too."""
    max_steps: int | None = None
    """The step at which the adapter truncates episodes, if it does."""
    time_limit: int | None = None
    """The steps after which a Gymnasium env's own wrappers truncate an episode, as far as that can be seen."""
    tasks: int = 0
    """The number of tasks, such as prompts, after which an evaluation's episodes repeat them, or 0."""
    data_checksum: str | None = None
    """The checksum of a file of tasks that the env has read, which must be the same when the run resumes."""

    @property
    def is_one_batch(self) -> bool:
        """Whether the envs are a whole that workers cannot split."""
        return self.sets_num_envs or self.steps_itself
