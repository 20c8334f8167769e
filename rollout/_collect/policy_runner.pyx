"""One role under a `Collector`: checks what its policy returns, and keeps it once it is sent."""

cimport cython
from cpython.object cimport PyObject_TypeCheck, PyTypeObject

from collections.abc import Mapping

from rollout._collect.act import Act, identical
from rollout._collect.recurrent import States
from rollout._data.snapshots import restored, snapshot
from rollout.errors import Misfit, UsageError


@cython.final
cdef class PolicyRunner:
    """It reads a batch's `Rows`, since the policy may edit the batch's own columns."""

    def __cinit__(self, role, RowFormat format not None, Layout action_layout not None, keeper):
        self.role, self.format, self.action_layout = role, format, action_layout
        self.states, self.keeper = States(), keeper

    cdef policy_in(self, policies):
        """This role's. If it is a new one, it starts with no state."""
        policy = policies.get(self.role)
        if policy is None:
            raise UsageError(f"expected a policy for role {self.role!r}, found {list(policies)}")
        if policy is not self.owner:
            # A mapping that makes a function at each lookup is one policy until it is replaced.
            owner = policy if identical(policy, policies[self.role]) else policies
            if not identical(owner, self.owner):
                self.states.forget()
            self.owner = owner
        return policy

    cdef tuple decide(self, policy, batch, Rows rows, Deferral deferral):
        """The actions, extras and state, checked and copied."""
        if self.states.arrays is not None:
            batch.state = restored(self.states.containers, self.states.read(rows))
        try:
            deferral.open = True
            deferral.check()
            result = policy(batch)
        finally:
            deferral.open = False
        if PyObject_TypeCheck(result, <PyTypeObject*>Act):
            return self.checked(rows, result.action, result.extras, result.state)
        return self.checked(rows, result, None, None)

    cdef int keep(self, Rows rows, tuple decision) except -1:
        action, extras, state = decision
        if state is not None:
            self.states.write(rows, state)
        if self.recorder is not None:
            self.recorder.add_actions(rows, action, extras)
        return 0

    cdef tuple checked(self, Rows rows, action, extras, state):
        try:
            action = self.action_layout.conform(action, rows.count)
        except Misfit as misfit:
            path = "actions" if self.role is None else f"actions[{self.role!r}]"
            raise misfit.within(path) from None
        if state is not None:
            returned, state = state, snapshot(state, rows.count, "state", True)
            self.states.check(state, returned)
        elif self.states.arrays is not None:
            state = self.states.read(rows)
        if self.recorder is not None:
            if extras is not None and not isinstance(extras, (dict, Mapping)):
                raise TypeError(f"expected extras to be a dict, found {type(extras).__name__}")
            action = snapshot(action, rows.count, "actions")
            extras = snapshot(extras, rows.count, "extras") if extras is not None else {}
            if self.keeper is not None:
                self.keeper.add(extras, rows, self.recorder.store.depths(rows), self.states, state)
            self.recorder.check(extras)
        return action, extras, state
