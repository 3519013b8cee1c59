"""The public interface. It is these names, with the members and arguments that the manual describes."""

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
    PPO,
    QMIX,
    SAC,
    TD3,
    TQC,
    VDN,
    Algorithm,
    Rainbow,
)
from reinforge.callbacks import Callback
from reinforge.deploy.export import export
from reinforge.errors import (
    CaptureError,
    CheckpointError,
    DatasetError,
    EnvError,
    InputError,
    ReinforgeError,
    SettingsError,
    TrainingError,
)
from reinforge.evaluation import Evaluation
from reinforge.experiment import Experiment
from reinforge.learner import Objective
from reinforge.loading import load
from reinforge.parts import register
from reinforge.policy import Actor, Network, Policy
from reinforge.policy.connectors import Connector
from reinforge.policy.distributions import Distribution
from reinforge.policy.exploration import Exploration
from reinforge.policy.memory import Memory
from reinforge.presets import preset
from reinforge.run import Run, resume, train
from reinforge.schedules import Schedule
from reinforge.spaces import Simplex
from reinforge.training.trainer import Trainer

__all__ = [
    "A2C",
    "APPO",
    "BC",
    "CQL",
    "DDPG",
    "DQN",
    "GAIL",
    "IMPALA",
    "IQL",
    "MARWIL",
    "PPO",
    "QMIX",
    "SAC",
    "TD3",
    "TQC",
    "VDN",
    "Actor",
    "Algorithm",
    "Callback",
    "CaptureError",
    "CheckpointError",
    "Connector",
    "DatasetError",
    "Distribution",
    "EnvError",
    "Evaluation",
    "Experiment",
    "Exploration",
    "InputError",
    "Memory",
    "Network",
    "Objective",
    "Policy",
    "Rainbow",
    "ReinforgeError",
    "Run",
    "Schedule",
    "SettingsError",
    "Simplex",
    "Trainer",
    "TrainingError",
    "export",
    "load",
    "preset",
    "register",
    "resume",
    "train",
]
