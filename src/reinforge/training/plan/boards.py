"""The defaults for games and boards: one policy for an algorithm that searches, and the network that suits a board."""

from reinforge.algorithms import Algorithm
from reinforge.core.errors import SettingsError
from reinforge.core.parts import Part
from reinforge.envs import EnvInfo
from reinforge.multiagent.policy_map import PolicyMap, PolicySettings
from reinforge.policy import Network
from reinforge.policy.networks.board import board_in
from reinforge.policy.networks.spec import DEFAULT_POLICY
from reinforge.spaces import AgentSpec
from reinforge.training.experiment import Experiment

_BOARD = "board"


def with_one_policy(experiment: Experiment, env: EnvInfo) -> Experiment:
    """Gives all agents one policy if it searches, since it must then also judge the positions of the others."""
    if not any(algorithm.searches for algorithm in experiment.algorithms):
        return experiment
    if len(env.groups) > 1:
        raise SettingsError(
            "algorithm: AlphaZero plays all seats with one policy, but these agents have different spaces. "
            "PPO with `self_play` can learn that."
        )
    if len(PolicyMap(experiment.policies, env.agents).settings) == 1:
        return experiment
    if experiment.policies:
        raise SettingsError("policies: AlphaZero plays all seats itself. To be judged against a bot, set `baseline`.")
    return experiment.changed(policies={DEFAULT_POLICY: PolicySettings(agents="*")})


def _shows_board(agent: AgentSpec, network: Network, env: EnvInfo) -> bool:
    layout = board_in(network.actor_leaves(agent), env.board_shape)
    if layout is None or min(layout.sides) < 3:
        return False
    # Outside a game, an array with two axes is more likely a list of items.
    return len(env.agents) > 1 or len(layout.leaf.shape) == 3


def for_board(algorithm: Algorithm, agent: AgentSpec, network: Network, env: EnvInfo) -> tuple[Algorithm, Network]:
    """Gives a search the `board` encoder unless the user has chosen layers. A flat board's shape is filled in."""
    has_own_body = network.hidden is not None or network.body.name != "mlp"
    has_own_layers = has_own_body or network.encoder or network.cnn != "auto"
    has_items = network.sets or network.pointers or any(leaf.whole for leaf in agent.observation_leaves)
    if algorithm.searches and not has_own_layers and not has_items and _shows_board(agent, network, env):
        network = network.changed(encoder=Part("encoder", _BOARD))
    if network.encoder is None or network.encoder.name != _BOARD:
        return algorithm, network
    if env.board_shape:
        settings = {"shape": list(env.board_shape), "planes_last": False, **network.encoder.settings}
        network = network.changed(encoder=Part("encoder", _BOARD, settings))
    # Statistics of each cell would make one pattern look different in each place.
    return algorithm.with_defaults(normalize_observations=False), network
