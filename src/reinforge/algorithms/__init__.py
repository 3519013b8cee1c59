"""Each algorithm has one file, with its settings and its objective. Importing this package registers their names."""

from reinforge.algorithms.a2c import A2C
from reinforge.algorithms.alphazero import AlphaZero
from reinforge.algorithms.auto import Auto
from reinforge.algorithms.bc import BC, MARWIL
from reinforge.algorithms.common.base import Algorithm
from reinforge.algorithms.cql import CQL
from reinforge.algorithms.crossq import CrossQ
from reinforge.algorithms.dagger import DAgger
from reinforge.algorithms.dqn import DQN, Rainbow
from reinforge.algorithms.dreamer import Dreamer
from reinforge.algorithms.gail import GAIL
from reinforge.algorithms.impala import APPO, IMPALA
from reinforge.algorithms.iql import IQL
from reinforge.algorithms.mat import MAT
from reinforge.algorithms.ppo import PPO
from reinforge.algorithms.pqn import PQN
from reinforge.algorithms.qmix import QMIX, VDN
from reinforge.algorithms.sac import SAC
from reinforge.algorithms.td3 import DDPG, TD3
from reinforge.algorithms.tqc import TQC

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
    "MAT",
    "PPO",
    "PQN",
    "QMIX",
    "SAC",
    "TD3",
    "TQC",
    "VDN",
    "Algorithm",
    "AlphaZero",
    "Auto",
    "CrossQ",
    "DAgger",
    "Dreamer",
    "Rainbow",
]
