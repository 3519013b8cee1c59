"""The public interface. It is these names, with the members and arguments that the manual describes."""

from typing import TYPE_CHECKING

from reinforge.algorithms import (
    A2C,
    APPO,
    BC,
    CQL,
    DDPG,
    DQN,
    GAIL,
    IMPALA,
    IQL,
    MARWIL,
    MAT,
    PPO,
    PQN,
    QMIX,
    SAC,
    TD3,
    TQC,
    VDN,
    Algorithm,
    AlphaZero,
    CrossQ,
    DAgger,
    Dreamer,
    Rainbow,
)
from reinforge.api import fork, resume, train
from reinforge.core.errors import (
    CaptureError,
    CheckpointError,
    DatasetError,
    EnvError,
    InputError,
    ReinforgeError,
    SettingsError,
    TrainingError,
)
from reinforge.core.registry import register
from reinforge.core.schedules import Schedule
from reinforge.envs.tensor.env import TensorEnv
from reinforge.language.envs.prompts import Prompts
from reinforge.language.grpo import GRPO
from reinforge.learner import Objective
from reinforge.learner.batch import Batch
from reinforge.learner.losses import Loss
from reinforge.policy import Actor, Network, NetworkPolicy, Policy
from reinforge.policy.connectors import Connector
from reinforge.policy.decision import Decision
from reinforge.policy.exploration import Exploration
from reinforge.policy.networks.distributions import Distribution
from reinforge.policy.networks.joint import JointDistribution
from reinforge.policy.networks.memory import Memory
from reinforge.spaces.leaves import Simplex
from reinforge.storage.loading import load
from reinforge.tools.run import Run
from reinforge.training.callbacks import Callback
from reinforge.training.experiment import Experiment
from reinforge.training.results import Evaluation
from reinforge.training.trainer import Trainer

if TYPE_CHECKING:
    from reinforge.presets import preset
    from reinforge.tools.check import check
    from reinforge.tools.compare.command import compare
    from reinforge.tools.compare.comparison import Comparison
    from reinforge.tools.deploy.export import export
    from reinforge.tools.estimate import estimate
    from reinforge.tools.playing import evaluate, play, record
    from reinforge.tools.report.command import report
    from reinforge.tools.sweep.command import sweep
    from reinforge.training.estimation.estimate import Estimate

ON_DEMAND = {
    "preset": "reinforge.presets",
    "check": "reinforge.tools.check",
    "compare": "reinforge.tools.compare.command",
    "Comparison": "reinforge.tools.compare.comparison",
    "export": "reinforge.tools.deploy.export",
    "estimate": "reinforge.tools.estimate",
    "evaluate": "reinforge.tools.playing",
    "play": "reinforge.tools.playing",
    "record": "reinforge.tools.playing",
    "report": "reinforge.tools.report.command",
    "sweep": "reinforge.tools.sweep.command",
    "Estimate": "reinforge.training.estimation.estimate",
}
"""The modules of the names that a training run does not need. Each is imported at its first use."""

__all__ = [
    "A2C",
    "APPO",
    "BC",
    "CQL",
    "DDPG",
    "DQN",
    "GAIL",
    "GRPO",
    "IMPALA",
    "IQL",
    "MARWIL",
    "MAT",
    "PPO",
    "PQN",
    "QMIX",
    "SAC",
    "TD3",
    "TQC",
    "VDN",
    "Actor",
    "Algorithm",
    "AlphaZero",
    "Batch",
    "Callback",
    "CaptureError",
    "CheckpointError",
    "Comparison",
    "Connector",
    "CrossQ",
    "DAgger",
    "DatasetError",
    "Decision",
    "Distribution",
    "Dreamer",
    "EnvError",
    "Estimate",
    "Evaluation",
    "Experiment",
    "Exploration",
    "InputError",
    "JointDistribution",
    "Loss",
    "Memory",
    "Network",
    "NetworkPolicy",
    "Objective",
    "Policy",
    "Prompts",
    "Rainbow",
    "ReinforgeError",
    "Run",
    "Schedule",
    "SettingsError",
    "Simplex",
    "TensorEnv",
    "Trainer",
    "TrainingError",
    "check",
    "compare",
    "estimate",
    "evaluate",
    "export",
    "fork",
    "load",
    "play",
    "preset",
    "record",
    "register",
    "report",
    "resume",
    "sweep",
    "train",
]
