"""`Collector`: runs a policy on a pool, and stores what happens."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from rollout.arguments import count
from rollout.batch import REQUIRED, Batch
from rollout.columns import snapshot
from rollout.errors import CorruptRecord, Misfit, UsageError
from rollout.evaluation import Evaluation
from rollout.interrupts import Deferral
from rollout.pool import Pool
from rollout.recorder import Recorder
from rollout.recurrent import States
from rollout.seeds import Seed

_NO_HORIZON = 2**63 - 1


@dataclass(slots=True)
class Act:
    """What a policy may return instead of bare actions. Everything has one row per row."""

    action: Any
    extras: Mapping[str, Any] | None = None  # stored beside each transition
    state: Any = None  # comes back as `batch.state` at the life's next step


Policy = Callable[[Batch], Any]


class Collector:
    """Envs advance at their own pace inside a call, and nothing is in flight when it returns.

    Args:
        pool: It must have `autoreset`.
        policy: `policy(batch)` returns actions or an `Act`. With roles, a dict of policies.
        info_keys: Keys of each step's info to store, or a dict from keys to their defaults.
        record: With roles, those to store and count. By default all.

    Attributes:
        heed: Called before each batch and while waiting. If it raises, the call stops as on Ctrl-C.
    """

    def __init__(
        self,
        pool: Pool,
        policy: Policy | Mapping[str, Policy],
        *,
        info_keys: Iterable[str] | Mapping[str, Any] = (),
        record: Iterable[str] | None = None,
    ) -> None:
        if not pool._crew.settings.autoreset:
            raise UsageError("a Collector needs a pool with autoreset=True")
        if isinstance(info_keys, str) or isinstance(record, str):
            raise TypeError("expected info_keys and record to be lists of names, found a str")
        self.pool = pool
        self._exchange = pool._exchange
        self.policy = policy
        self.heed: Callable[[], object] = lambda: None
        self._record = None if record is None else list(record)
        if self._record is not None and not (
            self._record and set(self._record) <= set(self._policies)
        ):
            roles = [role for role in self._policies if role is not None]
            raise ValueError(f"expected record to name some of the roles {roles}, found {record}")
        self._info_keys = (
            dict(info_keys)
            if isinstance(info_keys, Mapping)
            else dict.fromkeys(info_keys, REQUIRED)
        )
        self._states: dict[Any, States] = defaultdict(States)
        self._recorders: dict[Any, Recorder] | None = None  # while a call is unfinished
        self._expected_steps = 0
        self._lost = 0  # rows that got an action, and will get no outcome
        self._finished: Any = None  # a result that Ctrl-C kept from being returned

    @property
    def policy(self) -> Any:
        return self._policies.get(None, self._policies)

    @policy.setter
    def policy(self, policy: Any) -> None:
        by_role = self._exchange.roles is not None
        policies = policy if isinstance(policy, Mapping) else {None: policy}
        if isinstance(policy, Mapping) != by_role or not all(map(callable, policies.values())):
            expected = "a dict of functions by role" if by_role else "a function of a batch"
            raise TypeError(f"expected the policy to be {expected}, found {policy!r}")
        self._policies: Mapping[Any, Policy] = policies

    def collect(self, *, steps: int | None = None, total: int | None = None) -> Any:
        """A `Rollout` of `steps` steps of every env, or of at least `total` rows from the fastest.

        If it is interrupted, it keeps its rows: `flush` returns them, and `collect` goes on.
        """
        if (steps is None) == (total is None):
            raise TypeError("expected either steps or total")
        horizon = _NO_HORIZON if steps is None else count("steps", steps)
        rows = None if total is None else count("total", total)
        if rows and not any(map(self._records, self._roles)):
            raise UsageError(f"no agent has any of the roles {self._record}, so none would count")
        if self._finished is None:
            with self._session() as deferral:
                self._collect(deferral, horizon, rows)
        finished, self._finished = self._finished, None
        return finished

    def flush(self) -> Any:
        """The rows of an interrupted call, with the steps in flight unless the pool has failed."""
        if self._finished is None and self._exchange.refusal is not None:
            self._finish()
        elif self._finished is None:
            with self._session() as deferral:
                self._settle(deferral)
                self._finish()
        finished, self._finished = self._finished, None
        return finished

    def evaluate(
        self, episodes: int, seed: Seed = None, *, watch: Callable[[Any], object] | None = None
    ) -> Any:
        """`Episodes` for that many whole env episodes. Every env is reset before and after.

        `watch` is given the result so far twice a second, and once more if the call is interrupted.
        """
        episodes = count("episodes", episodes)
        if self._finished is not None or self._count("opened"):
            raise UsageError("an interrupted collect() still holds rows: flush() them first")
        self._recorders = None
        with self._session() as deferral:
            self._need_envs()
            self.pool.reset(seed=seed)
            evaluation = Evaluation(self._exchange.books, episodes)
            try:
                self._evaluate(deferral, evaluation, watch)
            except BaseException:
                if watch is not None:
                    watch(self._episodes(evaluation))
                raise
            finally:
                evaluation.release()
                if self._exchange.refusal is None:
                    self.pool.reset()
            self._settle(deferral)
        return self._episodes(evaluation)

    def _evaluate(self, deferral: Deferral, evaluation: Evaluation, watch: Any) -> None:
        self._settle(deferral)
        self._exchange.horizon = _NO_HORIZON
        batches, shown_at = self._waiting(), time.monotonic()
        while self._act(batches, deferral) or self._exchange.in_flight:
            batches = self._receive(deferral)
            if evaluation.add(batches):
                batches = self._waiting()
            if watch is not None and time.monotonic() - shown_at > 0.5:
                watch(self._episodes(evaluation))
                shown_at = time.monotonic()

    def _episodes(self, evaluation: Evaluation) -> Any:
        return self._result({r: evaluation.episodes(r) for r in self._roles if self._records(r)})

    def _collect(self, deferral: Deferral, horizon: int, rows: int | None) -> None:
        exchange = self._exchange
        self._need_envs()
        if self._recorders is None:
            self._settle(deferral)
            exchange.restart_clocks()
            self._recorders = {}
            self._expected_steps = 2 + rows // self._count_living() if rows else horizon
        elif exchange.unstarted:
            self._settle(deferral)
        while True:
            exchange.horizon = horizon
            batches = self._waiting()
            while self._act(batches, deferral) or exchange.in_flight:
                if rows and self._count("opened") - self._lost >= rows:
                    break
                batches = self._receive(deferral)
            self._settle(deferral)
            if not rows or self._count("settled") >= rows:  # else a restart has lost some
                return self._finish()

    @contextmanager
    def _session(self) -> Iterator[Deferral]:
        with Deferral() as deferral, self.pool._exclusive():
            try:
                yield deferral
            except CorruptRecord:
                self._recorders = None  # their columns may be half filled, or hold the damage
                raise
            finally:
                self._exchange.horizon = _NO_HORIZON

    def _settle(self, deferral: Deferral) -> None:
        """Take in all that is in flight, and act on none of it."""
        self._exchange.horizon = 0
        self.pool._roster.start()
        while self._exchange.in_flight:
            self._receive(deferral)
        self._lost = self._count("opened") - self._count("settled")

    def _waiting(self) -> dict[Any, Batch]:
        batches = self.pool.waiting()
        return batches if self._exchange.roles is not None else {None: batches}

    def _receive(self, deferral: Deferral) -> dict[Any, Batch]:
        """As `Pool.recv`, but it heeds a held Ctrl-C while it waits."""
        exchange = self._exchange
        deferral.check()
        self.heed()
        complete = exchange.ask(False)
        while not (complete or self.pool._crew.wait(exchange.missing, 0.1)):
            deferral.check()
            self.heed()
        delivery = exchange.peek()
        batches = {role: Batch(delivery, number) for number, role in enumerate(self._roles)}
        exchange.delivered = delivery
        trouble = None
        for role, recorder in self._recorders.items() if self._recorders else ():
            number = batches[role]._role
            cut = delivery.cut(number) if delivery.has_cuts else None
            recorder.add_outcomes(delivery.outcomes[number], cut)
            trouble, recorder.trouble = trouble or recorder.trouble, None
        if trouble:
            raise trouble
        return batches

    def _act(self, batches: dict[Any, Batch], deferral: Deferral) -> bool:
        """Answer the batches, if they have rows. Nothing is kept unless the actions were sent."""
        decided = [
            (role, batch, self._decide(role, batch, deferral))
            for role, batch in batches.items()
            if batch._rows
        ]
        if not decided:
            return False
        self._exchange.delivered = decided[0][1]._delivery  # even if the policy called waiting()
        if self._exchange.roles is None:
            self._exchange[None] = decided[0][2].action
        else:
            self._exchange[None] = {role: act.action for role, _, act in decided}
        for role, batch, act in decided:
            if act.state is not None:
                self._states[role].write(*_lives(batch), act.state)
            if self._recorders and role in self._recorders:
                self._recorders[role].add_actions(batch._rows, act.action, act.extras)
        return True

    def _decide(self, role: Any, batch: Batch, deferral: Deferral) -> Act:
        if role not in self._policies:
            raise UsageError(f"expected a policy for role {role!r}, found {list(self._policies)}")
        states, rows = self._states[role], len(batch._rows)
        if states.arrays is not None:
            batch.state = states.read(*_lives(batch))
        try:
            deferral.open = True
            deferral.check()
            result = self._policies[role](batch)
        finally:
            deferral.open = False
        act = (
            Act(result.action, result.extras, result.state)
            if isinstance(result, Act)
            else Act(result)
        )
        try:
            act.action = self._exchange.actions[batch._role].conform(act.action, rows)
        except Misfit as misfit:
            raise misfit.within("actions" if role is None else f"actions[{role!r}]") from None
        if act.state is not None:
            act.state = snapshot(act.state, rows, "state")
            states.check(act.state)
        elif states.arrays is not None:
            act.state = states.read(*_lives(batch))
        if self._recorders is not None and self._records(role):
            if act.extras is not None and not isinstance(act.extras, Mapping):
                raise TypeError(f"expected extras to be a dict, found {type(act.extras).__name__}")
            act.action = snapshot(act.action, rows, "actions")
            act.extras = snapshot(act.extras, rows, "extras") if act.extras else {}
            self._recorder(role, rows).check(act.extras)
        return act

    def _recorder(self, role: Any, rows: int) -> Recorder:
        assert self._recorders is not None
        if role not in self._recorders:
            number = self._roles.index(role)
            layouts = self._exchange.observations[number], self._exchange.actions[number]
            self._recorders[role] = Recorder(
                layouts, self._states[role], self._info_keys, rows, self._expected_steps
            )
        return self._recorders[role]

    def _finish(self) -> None:
        living = self._exchange.peek_living().acting
        self._recorders = self._recorders or {}
        try:
            rollouts = {
                role: self._recorder(role, 0).finish(living[number])
                for number, role in enumerate(self._roles)
                if self._records(role)
            }
        finally:
            self._recorders = None
        self._finished = self._result(rollouts)

    @property
    def _roles(self) -> list[Any]:
        return [None] if self._exchange.roles is None else self._exchange.roles

    def _records(self, role: Any) -> bool:
        return self._record is None or role in self._record

    def _count(self, what: str) -> int:
        return sum(getattr(recorder.store, what) for recorder in (self._recorders or {}).values())

    def _count_living(self) -> int:
        return max(1, sum(map(len, self._exchange.peek_living().acting)))

    def _result(self, by_role: dict[Any, Any]) -> Any:
        return by_role[None] if self._exchange.roles is None else by_role

    def _need_envs(self) -> None:
        if not self._exchange.books:
            raise UsageError("the pool has no envs left")


def _lives(batch: Batch) -> tuple[Any, Any, Any]:
    # From the records, since the policy may have edited the batch's own columns.
    return batch._rows.column("seat"), batch._rows.column("life"), batch._rows.column("step")
