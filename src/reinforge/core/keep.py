"""Says which of a checkpoint's state a run goes on with."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Keep:
    """What `load_state_dict` takes over. A resumed run keeps everything, and a fork whatever fits its new settings."""

    settings: bool = True
    """Whether the settings are those of the checkpoint, so that all that follows from them still holds."""
    episodes: bool = True
    """The episodes in progress, and the returns of the latest ones."""
    generators: bool = True
    """The states of the random generators."""
    optimizers: bool = True
    replay: bool = True
    scores: bool = True
    """The scores of earlier evaluations."""
