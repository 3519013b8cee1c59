"""What a run asks of a learner besides a high return: to follow a teacher, and to keep costs low."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Lessons:
    """The phases of learning from a teacher, in env steps."""

    imitating: int
    """The steps at the start in which the policy only imitates."""
    fading: int
    """The steps after those, in which it learns from rewards and is pulled ever less toward the teacher."""
    driving: int
    """The steps at the start over which the policy takes over the controls from the teacher."""

    @property
    def end(self) -> int:
        """The step from which the teacher is asked no more."""
        return self.imitating + self.fading

    def pull(self, steps: int) -> float:
        """Returns the strength of the pull after this many steps, from 1 down to 0."""
        if steps >= self.end:
            return 0.0
        return min((self.end - steps) / max(self.fading, 1), 1.0) ** 2


@dataclass(frozen=True)
class Demands:
    """By default there are none."""

    lessons: Lessons | None = None
    costs: tuple[str, ...] = ()
    """The names of the constraints."""
