"""The multi-agent transformer (Wen et al. 2022): PPO for a team whose members choose their actions in turn."""

from typing import ClassVar, Self

from pydantic import model_validator

from reinforge.algorithms.ppo import PPO
from reinforge.core.errors import SettingsError
from reinforge.core.registry import register
from reinforge.core.schedules import Rate, Schedule
from reinforge.core.settings import Count
from reinforge.policy import Network
from reinforge.spaces import AgentSpec


@register("algorithm", "mat")
class MAT(PPO):
    """The agents of one policy act together. Each sees all their observations, and the actions of those before it."""

    has_critic: ClassVar[bool] = False
    needs_simultaneous_moves: ClassVar[bool] = True

    learning_rate: Rate = Schedule(start=5e-4, end=0)
    normalize_values: bool | None = True
    team_layers: Count = 1
    """The number of attention layers in the encoder, and in the decoder."""

    @model_validator(mode="after")
    def _values_come_from_the_encoder(self) -> Self:
        self.refuse_changed(
            ["central_critic", "shared_critic"], "does not apply to MAT, whose encoder gives the values"
        )
        return self

    @property
    def trains_agents_as_team(self) -> bool:
        return True

    @property
    def layer_design(self) -> dict[str, int]:
        return {"team_layers": self.team_layers}

    def check_network(self, network: Network) -> None:
        super().check_network(network)
        if network.memory:
            raise SettingsError(
                "network.memory: MAT takes none. Use the connector frame_stack, or PPO with joint_ratio."
            )

    def has_critic_body(self, agent: AgentSpec, network: Network) -> bool:
        private = network.critic_leaves(agent)
        if private:
            raise SettingsError(f"algorithm: MAT's critic shares the actor's inputs, and cannot see {private[0].name}")
        return False
