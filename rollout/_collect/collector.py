"""`Collector`: runs a policy on a pool, and stores what happens."""

import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Generic, overload

from rollout._collect.evaluation import Evaluation, reset_after_evaluation
from rollout._collect.kept_states import StateKeeper
from rollout._collect.policy_runner import Policy, PolicyRunner
from rollout._collect.recorder import OpenMoves, Recorder
from rollout._collect.resuming import UnderWay
from rollout._collect.thread_pools import ThreadLimit
from rollout._data.batch import Batch, InfoKeys, key_defaults
from rollout._data.episodes import Episodes
from rollout._data.transitions import Rollout
from rollout._os.interrupts import Deferral
from rollout._pool import resuming
from rollout._pool.annotations import EpisodesT, RolloutT
from rollout._pool.arguments import count, policies
from rollout._pool.pool import Pool
from rollout._protocol.seeds import Seed
from rollout.errors import CorruptRecord, UsageError

_NO_HORIZON = 2**63 - 1
_HEED_SECONDS = 0.1


class Collector(Generic[RolloutT, EpisodesT]):
    """Envs advance at their own pace inside a call, and nothing is in flight when it returns.

    Args:
        pool: It must have `autoreset`.
        policy: `policy(batch)` returns actions or an `Act`. With roles, a dict of policies,
            and every result is a dict by role.
        info_keys: Keys of each step's info to store, or a dict from keys to their defaults.
        record: With roles, those to store and count. By default all.
        state_every: Keep the policy's state on every so many rows of a life, for `sequences`.

    Attributes:
        heed: Called before each batch and while waiting. If it raises, the call stops as on Ctrl-C.
    """

    @overload
    def __init__(
        self: "Collector[Rollout, Episodes]",
        pool: Pool[Batch],
        policy: Policy,
        *,
        info_keys: InfoKeys = (),
        record: Iterable[str] | None = None,
        state_every: int | None = None,
    ) -> None: ...
    @overload
    def __init__(
        self: "Collector[dict[str, Rollout], dict[str, Episodes]]",
        pool: Pool[dict[str, Batch]],
        policy: Mapping[str, Policy],
        *,
        info_keys: InfoKeys = (),
        record: Iterable[str] | None = None,
        state_every: int | None = None,
    ) -> None: ...
    def __init__(
        self,
        pool: Pool,
        policy: Policy | Mapping[str, Policy],
        *,
        info_keys: InfoKeys = (),
        record: Iterable[str] | None = None,
        state_every: int | None = None,
    ) -> None:
        if isinstance(record, str):
            raise TypeError("expected record to be a list of roles, found a str")
        if not pool.core.settings.autoreset:
            raise UsageError("a Collector needs a pool with autoreset=True")
        self.pool = pool
        self._core, self._scheduler = pool.core, pool.core.scheduler
        self.policy = policy
        self.heed: Callable[[], object] = lambda: None
        self._record = None if record is None else list(record)
        if self._record is not None and not (
            self._record and set(self._record) <= set(self._policies)
        ):
            roles = [role for role in self._policies if role is not None]
            raise ValueError(f"expected record to name some of the roles {roles}, found {record}")
        self._info_keys = key_defaults(info_keys)
        self._threads = ThreadLimit.beside(pool)
        self._keeper = None
        if state_every is not None:
            every = count("state_every", state_every)
            self._keeper = StateKeeper(every, self._scheduler.turn_clocks)
        self._runners: list[PolicyRunner] = []  # by the number of the role
        self._recording = False  # a call is unfinished
        self._expected_steps = 0
        self._lost = 0  # rows that got an action, and had no outcome once nothing was in flight
        self._open_moves: dict[int, OpenMoves] = {}  # by the number of the role
        self._finished: Any = None  # a result that Ctrl-C kept from being returned

    @property
    def policy(self) -> Any:
        """Assign another between calls. It starts with no recurrent state."""
        return self._policies.get(None, self._policies)

    @policy.setter
    def policy(self, policy: Any) -> None:
        by_role = policies(policy, self._scheduler.roles is not None)
        self._core.check_spaces(by_role)
        self._policies: Mapping[Any, Policy] = by_role

    def collect(self, *, steps: int | None = None, total: int | None = None) -> RolloutT:
        """A `Rollout` of `steps` steps of every env, or of at least `total` rows from the fastest.

        If it is interrupted, it keeps its rows: `flush` returns them, and `collect` goes on.

        Raises:
            Misfit: The policy's actions, extras or state do not fit.
            KeyError: An info lacks one of the `info_keys` that have no default.
            EnvError, WorkerDied: As in `Pool.recv`.
        """
        if (steps is None) == (total is None):
            raise TypeError("expected either steps or total")
        horizon = _NO_HORIZON if steps is None else count("steps", steps)
        rows = None if total is None else count("total", total)
        if rows and not any(map(self._records, self._core.roles)):
            raise UsageError(f"no agent has any of the roles {self._record}, so none would count")
        if self._finished is None:
            with self._exclusive() as deferral:
                self._collect(deferral, horizon, rows)
        finished, self._finished = self._finished, None
        return finished

    def flush(self) -> RolloutT:
        """The rows of an interrupted call, with the steps in flight unless the pool has failed."""
        if self._finished is None and self._scheduler.refusal is not None:
            self._finish()
        elif self._finished is None:
            with self._exclusive() as deferral:
                self._drain(deferral)
                self._finish()
        finished, self._finished = self._finished, None
        return finished

    def evaluate(
        self,
        episodes: int,
        seed: Seed = None,
        *,
        watch: Callable[[EpisodesT], object] | None = None,
    ) -> EpisodesT:
        """`Episodes` for that many whole env episodes. Every env is reset before and after.

        `seed` is for these episodes only. `watch` is given the result so far twice a second, and
        once more if the call is interrupted. It raises as `collect` does, and `UsageError` while
        there are rows to `flush`.
        """
        episodes = count("episodes", episodes)
        self._need_no_rows()
        with self._exclusive() as deferral:
            self._need_envs()
            self.pool.reset(seed=seed)
            evaluation = Evaluation(self._scheduler.envs, episodes)
            try:
                self._evaluate(deferral, evaluation, watch)
            except BaseException:
                if watch is not None:
                    watch(self._episodes(evaluation))
                raise
            finally:
                evaluation.release()
                if self._scheduler.refusal is None:
                    reset_after_evaluation(self.pool, seed)
            self._drain(deferral)
        return self._episodes(evaluation)

    def state_dict(self, *, envs: bool = False) -> dict[str, Any]:
        """The run's seeds, counters and kept calls, as plain data for a checkpoint.

        With `envs`, also the episodes under way: the envs, pickled, and the policy's state.

        Raises:
            EnvError: An env cannot be pickled with its state. The pool stays usable.
        """
        self._scheduler.check_thread()
        if not envs:
            return resuming.save(self._core)
        self._need_no_rows()
        with self._exclusive() as deferral:
            self._drain(deferral)
            return resuming.save(self._core) | {
                "envs": resuming.save_envs(self._core),
                "under_way": UnderWay.save(self._core, self._current_runners(), self._open_moves),
            }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on with that run: its episodes if it has them, or else ones that it has not played.

        Raises:
            ValueError: It is no such state, or has other envs than the pool.
            EnvError: A kept call has failed, or an env cannot be unpickled.
        """
        resuming.check(state)
        self._need_no_rows()
        under_way = UnderWay(state["under_way"]) if "envs" in state else None
        with self._exclusive() as deferral:
            self._need_envs()
            if self._scheduler.in_flight:
                self._drain(deferral)
            resuming.restore(self._core, state, under_way and under_way.rows)
            if under_way:
                self._drain(deferral)
                self._open_moves = under_way.restore(self._core, self._current_runners())

    def _current_runners(self) -> list[PolicyRunner]:
        """With no state of a policy that has been replaced."""
        runners = list(map(self._runner, range(len(self._core.roles))))
        for runner in runners:
            runner.policy_in(self._policies)
        return runners

    def _evaluate(self, deferral: Deferral, evaluation: Evaluation, watch: Any) -> None:
        self._drain(deferral)
        self._scheduler.horizon = _NO_HORIZON
        batches, shown_at = self._core.waiting(), time.monotonic()
        while self._act(batches, deferral) or self._scheduler.in_flight:
            batches = self._receive(deferral)
            if evaluation.add(dict(zip(self._core.roles, batches, strict=False))):
                batches = self._core.waiting()
            if watch is not None and time.monotonic() - shown_at > 0.5:
                watch(self._episodes(evaluation))
                shown_at = time.monotonic()

    def _episodes(self, evaluation: Evaluation) -> Any:
        roles = filter(self._records, self._core.roles)
        return self._core.by_role({role: evaluation.episodes(role) for role in roles})

    def _collect(self, deferral: Deferral, horizon: int, rows: int | None) -> None:
        scheduler = self._scheduler
        self._need_envs()
        if not self._recording:
            self._drain(deferral)
            scheduler.restart_clocks()
            self._recording = True
            self._expected_steps = 2 + rows // self._count_living() if rows else horizon
            self._reopen_moves()
        elif scheduler.unstarted:
            self._drain(deferral)
        while True:
            scheduler.horizon = horizon
            batches = self._core.waiting()
            while self._act(batches, deferral) or scheduler.in_flight:
                if rows and self._count("opened") - self._lost >= rows:
                    break
                batches = self._receive(deferral)
            self._drain(deferral)
            if not rows or self._count("settled") >= rows:  # else a restart has lost some
                return self._finish()

    def _reopen_moves(self) -> None:
        if self._open_moves:
            idle = self._scheduler.peek_idle().acting
            for number, moves in self._open_moves.items():
                movers = min(len(idle[number]), len(self._scheduler.envs))  # expected in each step
                self._recorder(number, movers).reopen(idle[number], moves)
            self._open_moves = {}

    @contextmanager
    def _exclusive(self) -> Iterator[Deferral]:
        """Exclusive use of the pool, with Ctrl-C deferred."""
        with Deferral() as deferral, self._core.exclusive(), self._threads:
            try:
                yield deferral
            except CorruptRecord:
                self._stop_recording()  # the columns may be half filled, or hold the damage
                raise
            finally:
                self._scheduler.horizon = _NO_HORIZON

    def _drain(self, deferral: Deferral) -> None:
        """Receive all that is in flight, and act on none of it."""
        self._scheduler.horizon = 0
        self._core.env_table.start()
        while self._scheduler.in_flight:
            self._receive(deferral)
        self._lost = self._count("opened") - self._count("settled")

    def _receive(self, deferral: Deferral) -> list[Batch]:
        def heed() -> None:
            deferral.check()
            self.heed()

        heed()
        self._core.gather(False, _HEED_SECONDS, heed)
        batches = self._core.deliver(delivery := self._scheduler.peek())
        error = None
        if delivery.has_unplayed and self._recording:  # perhaps of a role that has not acted yet
            for number, role in enumerate(self._core.roles):
                if self._records(role) and len(delivery.unplayed(number)):
                    self._recorder(number, 1)
        for number, runner in enumerate(self._runners):
            if runner.recorder is not None:
                error = runner.recorder.add_outcomes(batches[number]) or error
        if error:
            raise error
        return batches

    def _act(self, batches: list[Batch], deferral: Deferral) -> bool:
        """Answer the batches, if they have rows. Nothing is kept unless the actions were sent."""
        decided = []
        checked: list[Any] = [None] * len(batches)
        for number, batch in enumerate(batches):
            if not (rows := len(batch._rows)):
                continue
            runner = self._runner(number)
            policy = runner.policy_in(self._policies)
            if self._recording and runner.recorder is None and self._records(runner.role):
                self._recorder(number, rows)
            act = runner.decide(policy, batch, deferral)
            self._threads.count(rows)
            checked[number] = act.action, rows
            decided.append((runner, batch, act))
        if decided:
            # Again, since a policy may have called waiting().
            self._scheduler.delivered = batches[0]._delivery  # type: ignore[assignment]
            self._scheduler.send_checked(checked)
            for runner, batch, act in decided:
                runner.keep(batch, act)
        return bool(decided)

    def _finish(self) -> None:
        rollouts, scheduler, origin = {}, self._scheduler, self._core.settings.seeds.origin
        try:
            living, idle = scheduler.peek_living().acting, scheduler.peek_idle().acting
            for number, role in enumerate(self._core.roles):
                if self._records(role):
                    moves = scheduler.turn_clocks() if self._recording else {}
                    recorder = self._recorder(number, 0)
                    rollouts[role], still_open = recorder.finish(
                        living[number], idle[number], origin, moves
                    )
                    if self._keeper is not None:
                        self._keeper.trim(rollouts[role])
                    if still_open:
                        self._open_moves[number] = still_open
        finally:
            self._stop_recording()
        self._finished = self._core.by_role(rollouts)

    def _stop_recording(self) -> None:
        self._recording = False
        for runner in self._runners:
            runner.recorder = None

    def _runner(self, number: int) -> PolicyRunner:
        """Made when first needed, since any new life can bring a new role."""
        while number >= (known := len(self._runners)):
            layouts = self._scheduler.formats[known], self._scheduler.actions[known]
            self._runners.append(PolicyRunner(self._core.roles[known], *layouts, self._keeper))
        return self._runners[number]

    def _recorder(self, number: int, lives: int) -> Recorder:
        runner = self._runner(number)
        return runner.recorder or runner.record(self._info_keys, lives, self._expected_steps)

    def _records(self, role: Any) -> bool:
        return self._record is None or role in self._record

    def _count(self, what: str) -> int:
        return sum(getattr(each.recorder.store, what) for each in self._runners if each.recorder)

    def _count_living(self) -> int:
        return max(1, sum(map(len, self._scheduler.peek_living().acting)))

    def _need_no_rows(self) -> None:
        if self._finished is not None or self._count("opened"):
            raise UsageError("an interrupted collect() still holds rows: flush() them first")
        self._stop_recording()

    def _need_envs(self) -> None:
        if not self._scheduler.envs:
            raise UsageError("the pool has no envs left")
