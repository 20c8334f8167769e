"""One role under a `Collector`: checks what its policy returns, and keeps it once it is sent."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from types import MethodType
from typing import Any

from rollout._codec.layout import Layout
from rollout._collect.kept_states import StateKeeper
from rollout._collect.recorder import Recorder
from rollout._collect.recurrent import States
from rollout._data.batch import Batch
from rollout._data.rows import RowFormat
from rollout._data.snapshots import restored, snapshot
from rollout._os.interrupts import Deferral
from rollout.errors import Misfit, UsageError

Policy = Callable[[Batch], Any]


@dataclass(slots=True)
class Act:
    """What a policy may return instead of bare actions. Everything has one row per row."""

    __module__ = "rollout"  # so that pickles name no private module

    action: Any
    extras: Mapping[str, Any] | None = None  # stored beside each transition
    state: Any = None  # comes back as `batch.state` at the life's next step


class PolicyRunner:
    """It reads a batch's `_rows`, since the policy may edit the batch's own columns."""

    def __init__(
        self, role: str | None, rows: RowFormat, actions: Layout, keeper: StateKeeper | None
    ) -> None:
        self.role = role
        self._keeper = keeper
        self.recorder: Recorder | None = None  # during a call that stores this role
        self._layouts = rows, actions
        self.states = States()
        self._owner: Any = None  # the policy whose states those are

    def record(self, info_keys: Mapping[str, Any], lives: int, expected_steps: int) -> Recorder:
        self.recorder = Recorder(self._layouts, self.states, info_keys, lives, expected_steps)
        return self.recorder

    def policy_in(self, policies: Mapping[Any, Policy]) -> Policy:
        """This role's. If it is a new one, it starts with no state."""
        if (policy := policies.get(self.role)) is None:
            raise UsageError(f"expected a policy for role {self.role!r}, found {list(policies)}")
        if policy is not self._owner:
            # A mapping that makes a function at each lookup is one policy until it is replaced.
            owner = policy if identical(policy, policies[self.role]) else policies
            if not identical(owner, self._owner):
                self.states.forget()
            self._owner = owner
        return policy

    def decide(self, policy: Policy, batch: Batch, deferral: Deferral) -> Act:
        if self.states.arrays is not None:
            batch.state = restored(self.states.containers, self.states.read(batch._rows))
        try:
            deferral.open = True
            deferral.check()
            result = policy(batch)
        finally:
            deferral.open = False
        if isinstance(result, Act):
            return self._checked(batch, result.action, result.extras, result.state)
        return self._checked(batch, result, None, None)

    def keep(self, batch: Batch, act: Act) -> None:
        if act.state is not None:
            self.states.write(batch._rows, act.state)
        if self.recorder is not None:
            self.recorder.add_actions(batch._rows, act.action, act.extras)

    def _checked(self, batch: Batch, action: Any, extras: Any, state: Any) -> Act:
        rows = len(batch._rows)
        try:
            action = self._layouts[1].conform(action, rows)
        except Misfit as misfit:
            path = "actions" if self.role is None else f"actions[{self.role!r}]"
            raise misfit.within(path) from None
        if state is not None:
            returned, state = state, snapshot(state, rows, "state", is_state=True)
            self.states.check(state, returned)
        elif self.states.arrays is not None:
            state = self.states.read(batch._rows)
        if self.recorder is not None:
            if extras is not None and not isinstance(extras, (dict, Mapping)):
                raise TypeError(f"expected extras to be a dict, found {type(extras).__name__}")
            action = snapshot(action, rows, "actions")
            extras = snapshot(extras, rows, "extras") if extras is not None else {}
            if self._keeper is not None:
                depths = self.recorder.store.depths(batch._rows)
                self._keeper.add(extras, batch._rows, depths, self.states, state)
            self.recorder.check(extras)
        return Act(action, extras, state)


def identical(one: Any, other: Any) -> bool:
    """`agent.act` is a new object each time it is written."""
    return one is other or (isinstance(one, MethodType) and one == other)
