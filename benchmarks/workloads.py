"""The reference workloads. The project and its peers read the same sizes from here."""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Workload:
    algorithm: str
    env: str
    envs: int
    minibatch: int
    hidden: tuple[int, ...] = ()
    rollout: int = 0
    """The steps of each env between updates. Peers that can group their gradient steps use it too."""
    epochs: int = 0
    lstm: int = 0
    steps_per_update: int = 0
    peers: tuple[str, ...] = ("sb3", "sbx", "rllib")
    fastest: str = "sbx"
    """The peer and setting that won the last trial."""
    tensor_env: str = ""
    """What Reinforge steps in place of `env`, where the peer also has the env compiled."""

    @property
    def atari(self) -> bool:
        return self.env.startswith("ALE/")


WORKLOADS = {
    "ppo-cartpole": Workload("ppo", "CartPole-v1", 8, 256, (64, 64), rollout=128, epochs=4),
    "ppo-cheetah": Workload(
        "ppo",
        "HalfCheetah-v5",
        8,
        64,
        (64, 64),
        rollout=256,
        epochs=10,
        peers=("sb3", "sbx", "rllib", "rltools"),
        fastest="rltools --threads=1",
    ),
    "ppo-lstm": Workload(
        "ppo",
        "CartPole-v1",
        16,
        256,
        (64,),
        rollout=64,
        epochs=4,
        lstm=64,
        peers=("sb3", "rllib"),
        fastest="rllib --threads=1 --workers=2",
    ),
    "ppo-wide": Workload(
        "ppo", "CartPole-v1", 256, 2048, (64, 64), rollout=32, epochs=2, peers=("rejax", "sb3", "sbx"), fastest="rejax"
    ),
    "dqn-cartpole": Workload(
        "dqn",
        "CartPole-v1",
        1,
        64,
        (128, 128),
        rollout=32,
        steps_per_update=4,
        peers=("sb3", "sbx"),
        fastest="sbx --grouped",
    ),
    "sac-cheetah": Workload(
        "sac",
        "HalfCheetah-v5",
        1,
        256,
        (256, 256),
        rollout=256,
        steps_per_update=1,
        peers=("sb3", "sbx", "rltools"),
        fastest="sbx --grouped",
    ),
    "sac-pendulum": Workload(
        "sac",
        "Pendulum-v1",
        1,
        100,
        (64, 64),
        rollout=16,
        steps_per_update=1,
        peers=("sb3", "sbx", "rltools"),
        fastest="rltools --threads=1",
    ),
    "ppo-pong": Workload(
        "ppo", "ALE/Pong-v5", 8, 256, rollout=128, epochs=4, peers=("sb3",), fastest="sb3 --threads=2"
    ),
}
WORKLOADS |= {
    name: replace(
        WORKLOADS[sizes], tensor_env="reinforge.presets.tensor_envs:CartPole", peers=("rejax",), fastest="rejax"
    )
    for name, sizes in (("ppo-tensor", "ppo-cartpole"), ("ppo-tensor-wide", "ppo-wide"))
}
