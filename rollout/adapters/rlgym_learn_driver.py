"""What a worker runs for the rlgym-learn adapter. It does not import rlgym-learn."""

from collections.abc import Callable
from typing import Any

from rollout._protocol.seeds import seed_global_generators
from rollout.adapters.rlgym_learn_match import Match
from rollout.adapters.rlgym_learn_serdes import Serdes
from rollout.drivers import Driver


class MatchDriver(Driver):
    """A whole match as one endless life: its actions are commands, its observations replies.

    rlgym-learn leaves episodes to the controller. An agent that is done may act again, ids may
    change with every step, and any command may carry shared info.
    """

    _fixed_spaces = None, None

    def __init__(
        self,
        build_env: Callable[[], Any],
        serdes: Serdes,
        ids_change: bool,
        seed: int,
        render_delay: float | None,
    ) -> None:
        seed_global_generators(seed)
        super().__init__(Match(build_env, serdes, ids_change, render_delay))
        self.step = self.env.step  # type: ignore[method-assign]  # saves a Python call

    def reset(self, seed: int | None, options: Any) -> Any:
        return self.env.launch(), None
