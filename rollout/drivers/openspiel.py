"""OpenSpiel's games, as `pyspiel.load_game` returns them."""

import string
from typing import Any

import numpy as np
from gymnasium import spaces

from rollout.drivers.base import Driver, TurnsDriver, derives_from
from rollout.drivers.resets import refuse_options


def recognise(env: Any) -> Driver | None:
    return OpenSpielDriver(env) if derives_from(env, "pyspiel", "Game") else None


class OpenSpielDriver(TurnsDriver):
    """Plays the chance nodes. A player sees its information state, or else its observation."""

    def __init__(self, env: Any) -> None:
        super().__init__(env)
        if env.get_type().dynamics.name == "MEAN_FIELD":
            raise TypeError(f"expected a game of separate players, found the mean-field game {env}")
        self._view, space = _view_of(env)
        self._shape, self._actions = space.shape, env.num_distinct_actions()
        masks = spaces.Box(0, 1, (self._actions,), np.int8)
        observations = spaces.Dict({"observation": space, "action_mask": masks})
        self._fixed_spaces = observations, spaces.Discrete(self._actions)
        self._names = [f"player_{player}" for player in range(env.num_players())]
        self._rng = np.random.default_rng()
        self._legal: dict[int, list[int]] = {}  # by player who is to act

    def reset(self, seed: int | None, options: Any) -> Any:
        refuse_options(options)
        if seed is not None:
            self._rng = np.random.default_rng(seed)
        return self._begin(self.env.new_initial_state())

    def check_set_state(self) -> None:
        pass

    def set_state(self, state: Any) -> Any:
        return self._begin(state)

    def step(self, action: Any) -> Any:
        moves = [0] * len(self._names)  # what OpenSpiel takes for a player who has no move
        for player, legal in self._legal.items():
            moves[player] = move = int(action[self._names[player]])
            if move not in legal:  # OpenSpiel does not check, and may crash
                name = self._names[player]
                raise ValueError(f"expected a legal move of {name}, one of {legal}, found {move}")
        if self._state.is_simultaneous_node():
            self._state.apply_actions(moves)
        else:
            self._state.apply_action(move)
        return self._next_turn()

    def render(self) -> str:
        return str(self._state)

    def _begin(self, state: Any) -> Any:
        self._state, self._paid = state, [0.0] * len(self._names)
        return self._next_turn()

    def _next_turn(self) -> Any:
        state, names = self._state, self._names
        while state.is_chance_node():
            outcomes, chances = zip(*state.chance_outcomes(), strict=True)
            place = np.cumsum(chances[:-1]).searchsorted(self._rng.random(), "right")
            state.apply_action(outcomes[place])
        paid, self._paid = self._paid, state.returns()
        rewards = {name: self._paid[player] - paid[player] for player, name in enumerate(names)}
        if state.is_terminal():
            finals = {name: self._observe(player, []) for player, name in enumerate(names)}
            return finals, rewards, dict.fromkeys(names, True), {}, None
        players = range(len(names)) if state.is_simultaneous_node() else [state.current_player()]
        self._legal = {p: legal for p in players if (legal := state.legal_actions(p))}
        if not self._legal:
            raise ValueError(f"expected a legal move, since the game goes on, found none:\n{state}")
        observations = {names[p]: self._observe(p, legal) for p, legal in self._legal.items()}
        return observations, rewards, {}, {}, None

    def _observe(self, player: int, legal: list[int]) -> dict[str, Any]:
        view = getattr(self._state, self._view)(player)
        if self._shape is not None:
            view = np.array(view, np.float32).reshape(self._shape)
        mask = np.zeros(self._actions, np.int8)
        mask[legal] = 1
        return {"observation": view, "action_mask": mask}


def _view_of(game: Any) -> tuple[str, spaces.Space]:
    """The method of a state that shows it to a player, and its space."""
    kind = game.get_type()
    for name in ("information_state_tensor", "observation_tensor"):
        if getattr(kind, f"provides_{name}"):
            return name, spaces.Box(-np.inf, np.inf, getattr(game, f"{name}_shape")(), np.float32)
    for name in ("information_state_string", "observation_string"):
        if getattr(kind, f"provides_{name}"):
            return name, spaces.Text(2**16, min_length=0, charset=string.printable)
    raise TypeError(f"expected a game that its players can observe, found {game}")
