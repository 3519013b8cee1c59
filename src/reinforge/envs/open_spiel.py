"""OpenSpiel's games as multi-agent envs, in the dict convention: the players that get an observation act next."""

import copy
import math
from typing import Any

import numpy as np
from gymnasium import spaces

from reinforge.core.errors import SettingsError
from reinforge.core.extras import need
from reinforge.core.settings import suggestion

ByPlayer = dict[str, Any]


def _pyspiel(name: str) -> Any:
    return need("pyspiel", "games", f"the env open_spiel:{name}")


def _load(name: str, parameters: dict[str, Any]) -> Any:
    pyspiel = _pyspiel(name)
    kinds = {kind.short_name: kind for kind in pyspiel.registered_games()}
    if name not in kinds:
        raise SettingsError(f"env: OpenSpiel has no game '{name}'. {suggestion(name, kinds)}")
    kind = kinds[name]
    known = kind.parameter_specification
    unknown = next((parameter for parameter in parameters if parameter not in known), None)
    if unknown:
        raise SettingsError(f"env_args: {name} has no parameter '{unknown}'. {suggestion(unknown, known)}")
    if kind.dynamics == pyspiel.GameType.Dynamics.MEAN_FIELD:
        raise SettingsError(f"env: {name} is a mean-field game, whose players are a distribution and not agents")
    try:
        game = pyspiel.load_game(name, parameters)
    except pyspiel.SpielError as error:
        raise SettingsError(f"env: OpenSpiel cannot load {name}: {error}") from None
    if not (game.get_type().provides_observation_tensor or game.get_type().provides_information_state_tensor):
        raise SettingsError(f"env: OpenSpiel's {name} gives its players no tensor to observe")
    return game


def _seed_parameter(game: Any) -> str | None:
    """Returns the parameter that seeds a game which samples its own chance, and None for any other game."""
    kind = game.get_type()
    if kind.chance_mode != type(kind.chance_mode).SAMPLED_STOCHASTIC:
        return None
    for name in ("rng_seed", "seed"):
        if name in kind.parameter_specification:
            return name
    raise SettingsError(f"env: OpenSpiel's {kind.short_name} samples its own chance, and takes no seed for that")


def take_chance_moves(state: Any, generator: np.random.Generator) -> None:
    """Moves a state on until a player must act, or the game is over."""
    while state.is_chance_node():
        outcomes, chances = zip(*state.chance_outcomes(), strict=True)
        ends = np.cumsum(chances)
        state.apply_action(outcomes[np.searchsorted(ends, generator.random() * ends[-1], "right")])


def _obstacle_to_search(kind: Any) -> str | None:
    if kind.dynamics != type(kind.dynamics).SEQUENTIAL:
        return "its players move at once"
    if kind.information != type(kind.information).PERFECT_INFORMATION:
        return "a copy of it would show what is hidden from the player"
    if kind.chance_mode == type(kind.chance_mode).SAMPLED_STOCHASTIC:
        return "it draws its own random numbers, which a copy would foresee"
    return None


class OpenSpielGame:
    """A game of OpenSpiel as an env, which takes the chance moves itself. Keywords are the game's parameters."""

    def __init__(self, name: str, /, **parameters: Any) -> None:
        game = _load(name, parameters)
        self.game = game
        kind = game.get_type()
        # With hidden information, a player must recall all that it has seen, and only the information state has that.
        is_hidden = kind.information != type(kind.information).PERFECT_INFORMATION
        self._recalls = kind.provides_information_state_tensor and (is_hidden or not kind.provides_observation_tensor)
        if self._recalls:
            shape = tuple(game.information_state_tensor_shape())
        else:
            shape = tuple(game.observation_tensor_shape())
        size = math.prod(shape)
        self.board_shape = shape if len(shape) == 3 else None
        self.obstacle_to_search = _obstacle_to_search(kind)
        self._actions = game.num_distinct_actions()
        self.possible_agents = [f"player_{player}" for player in range(game.num_players())]
        self.action_space: spaces.Space[Any] = spaces.Discrete(self._actions)
        self.observation_space = spaces.Dict(
            observation=spaces.Box(-np.inf, np.inf, (size,)),
            player=spaces.Discrete(game.num_players()),
            action_mask=spaces.MultiBinary(self._actions),
        )
        self._random = np.random.default_rng()
        self._seed_parameter = _seed_parameter(game)

    def observe(self, state: Any, player: int) -> ByPlayer:
        """Returns what a player sees in any of the game's states."""
        mask = np.zeros(self._actions, np.int8)
        mask[state.legal_actions(player)] = 1
        if self._recalls:
            seen = state.information_state_tensor(player)
        else:
            seen = state.observation_tensor(player)
        return {"observation": np.array(seen, np.float32), "player": player, "action_mask": mask}

    def clone(self) -> "OpenSpielGame":
        twin = copy.copy(self)
        twin.spiel_state = self.spiel_state.clone()
        return twin

    def text_for(self, agent: str) -> str:
        """Returns what an agent may see of the game, for a human."""
        player = self.possible_agents.index(agent)
        kind = self.game.get_type()
        if kind.provides_observation_string:
            return str(self.spiel_state.observation_string(player))
        if kind.provides_information_state_string:
            return str(self.spiel_state.information_state_string(player))
        return str(self.observe(self.spiel_state, player)["observation"])

    def action_text(self, agent: str, action: int) -> str:
        return str(self.spiel_state.action_to_string(self.possible_agents.index(agent), action))

    def _take_chance_moves(self) -> ByPlayer:
        """Returns the observations of the players that move next."""
        state = self.spiel_state
        take_chance_moves(state, self._random)
        players = enumerate(self.possible_agents)
        return {name: self.observe(state, player) for player, name in players if state.legal_actions(player)}

    def reset(self, seed: int | None = None, options: Any = None) -> tuple[ByPlayer, ByPlayer]:
        """Starts a game, and returns the observations of the players that move first, and no infos."""
        if seed is not None:
            self._random = np.random.default_rng(seed)
        game = self.game
        if self._seed_parameter:
            # Such a game keeps one generator for all its states, and seeds it only when it is loaded.
            name = game.get_type().short_name
            own_seed = {self._seed_parameter: int(self._random.integers(2**31))}
            game = _pyspiel(name).load_game(name, game.get_parameters() | own_seed)
        self.spiel_state = game.new_initial_state()
        self._returns = np.zeros(len(self.possible_agents))
        return self._take_chance_moves(), {}

    def step(self, actions: ByPlayer) -> tuple[ByPlayer, ByPlayer, ByPlayer, ByPlayer, ByPlayer]:
        """Makes the players' moves, and any chance moves that follow them."""
        if self.spiel_state.is_simultaneous_node():
            self.spiel_state.apply_actions([int(actions.get(name, 0)) for name in self.possible_agents])
        else:
            self.spiel_state.apply_action(int(actions[self.possible_agents[self.spiel_state.current_player()]]))
        observations = self._take_chance_moves()
        # Rewards are the change in the returns, so that those of chance moves count once too.
        before = self._returns
        self._returns = np.array(self.spiel_state.returns())
        rewards = dict(zip(self.possible_agents, (self._returns - before).tolist(), strict=True))
        return observations, rewards, {"__all__": self.spiel_state.is_terminal()}, {}, {}
