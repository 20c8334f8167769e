"""`Collector`: runs a policy on a pool, and stores what happens."""

import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Generic, overload

from rollout._collect.act import Policy
from rollout._collect.evaluation import Evaluation, reset_after_evaluation
from rollout._collect.kept_states import StateKeeper
from rollout._collect.loop import NO_HORIZON, Loop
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
from rollout.errors import UsageError


class Collector(Generic[RolloutT, EpisodesT]):
    """Runs a policy on a pool, and stores what happens as a `Rollout`.

    Envs advance at their own pace inside a call, and nothing is in flight when it returns.
    Meanwhile torch, OpenMP and BLAS keep to the cores that the workers leave. If batches take over
    a millisecond and the pool is not `ordered`, it tries more threads, and keeps them if they gain
    10%.

    Args:
        pool: It must have `autoreset`.
        policy: `policy(batch)` returns actions or an `Act`, and never gets zero rows. With roles, a
            dict of policies, and every result is a dict by role.
        info_keys: Keys of each step's info to store, or paths such as "episode.r". For keys that
            come and go, a dict from keys to their defaults.
        record: With roles, those to store and count. By default all.
        state_every: Keep the policy's state, for `sequences`, at each life's first row in a call
            and every so many from there. It is in `extras["policy_state"]`.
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
        self._record = None if record is None else list(record)
        threads, keeper = ThreadLimit.beside(pool), None
        if state_every is not None:
            keeper = StateKeeper(count("state_every", state_every), self._scheduler.turn_clocks)
        self._loop = Loop(pool.core, threads, key_defaults(info_keys), self._record, keeper)
        self.policy = policy
        if self._record is not None and not (
            self._record and set(self._record) <= set(self._loop.policies)
        ):
            roles = [role for role in self._loop.policies if role is not None]
            raise ValueError(f"expected record to name some of the roles {roles}, found {record}")

    @property
    def policy(self) -> Any:
        """Assign another between calls, also for one role. A new one has no recurrent state."""
        return self._loop.policies.get(None, self._loop.policies)

    @policy.setter
    def policy(self, policy: Any) -> None:
        by_role = policies(policy, self._scheduler.roles is not None)
        self._core.check_spaces(by_role)
        self._loop.policies = by_role

    @property
    def heed(self) -> Callable[[], object]:
        """Called before each batch and while waiting. If it raises, the call stops as on Ctrl-C.

        Set it to stop a call off the main thread, where Ctrl-C does not reach.
        """
        return self._loop.heed

    @heed.setter
    def heed(self, heed: Callable[[], object]) -> None:
        self._loop.heed = heed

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
        horizon = NO_HORIZON if steps is None else count("steps", steps)
        rows = None if total is None else count("total", total)
        loop = self._loop
        if rows and not any(map(loop.records, self._core.roles)):
            raise UsageError(f"no agent has any of the roles {self._record}, so none would count")
        if loop.finished is None:
            loop.run(loop.collect, horizon, rows)
        finished, loop.finished = loop.finished, None
        return finished

    def flush(self) -> RolloutT:
        """The rows of an interrupted call, with the steps in flight unless the pool has failed."""
        loop = self._loop
        if loop.finished is None and self._scheduler.refusal is not None:
            loop.finish()
        elif loop.finished is None:
            loop.run(self._flush)
        finished, loop.finished = loop.finished, None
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

        The resets cut the episodes under way; use a second pool to leave those alone. Each env has
        a quota, so that short episodes do not crowd out long ones. Under a monitor, an entry is a
        whole game, however many lives a wrapper makes of it.
        """
        episodes = count("episodes", episodes)
        self._loop.need_no_rows()
        return self._episodes(self._loop.run(self._evaluate, episodes, seed, watch))

    def state_dict(self, *, envs: bool = False) -> dict[str, Any]:
        """The run's seeds, counters and kept calls, as plain data for a checkpoint.

        With `envs`, also the episodes under way: the envs, pickled, and the policy's state.

        Classic control, MuJoCo and PettingZoo's board games can be pickled. Atari, Box2D, PyBullet,
        mpe2 and envs that hold a window, socket or lock cannot. The policy's weights and generators
        are not saved.

        Raises:
            EnvError: An env cannot be pickled with its state. The pool stays usable.
        """
        self._scheduler.check_thread()
        if not envs:
            return resuming.save(self._core)
        self._loop.need_no_rows()
        return self._loop.run(self._save)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on with that run: its episodes if it has them, or else ones that it has not played.

        For the former, the pool must have the same env ids; otherwise it may have any size. Kept
        calls run again, unless the script has made ones with the same code and values. A state
        holds pickles, so load only your own.

        Raises:
            ValueError: It is no such state, or has other envs than the pool.
            EnvError: A kept call has failed, or an env cannot be unpickled.
        """
        resuming.check(state)
        self._loop.need_no_rows()
        under_way = UnderWay(state["under_way"]) if "envs" in state else None
        self._loop.run(self._restore, state, under_way)

    def _flush(self, deferral: Deferral) -> None:
        self._loop.drain(deferral)
        self._loop.finish()

    def _save(self, deferral: Deferral) -> dict[str, Any]:
        core, loop = self._core, self._loop
        loop.drain(deferral)
        return resuming.save(core) | {
            "envs": resuming.save_envs(core),
            "under_way": UnderWay.save(core, loop.current_runners(), loop.open_moves),
        }

    def _restore(
        self, deferral: Deferral, state: Mapping[str, Any], under_way: UnderWay | None
    ) -> None:
        loop = self._loop
        loop.need_envs()
        if self._scheduler.in_flight:
            loop.drain(deferral)
        resuming.restore(self._core, state, under_way.rows if under_way else None)
        if under_way:
            loop.drain(deferral)
            loop.open_moves = under_way.restore(self._core, loop.current_runners())

    def _evaluate(self, deferral: Deferral, episodes: int, seed: Seed, watch: Any) -> Evaluation:
        self._loop.need_envs()
        self.pool.reset(seed=seed)
        evaluation = Evaluation(self._scheduler.envs, episodes)
        try:
            self._play(deferral, evaluation, watch)
        except BaseException:
            if watch is not None:
                watch(self._episodes(evaluation))
            raise
        finally:
            evaluation.release()
            if self._scheduler.refusal is None:
                reset_after_evaluation(self.pool, seed)
        self._loop.drain(deferral)
        return evaluation

    def _play(self, deferral: Deferral, evaluation: Evaluation, watch: Any) -> None:
        loop, scheduler = self._loop, self._scheduler
        loop.drain(deferral)
        scheduler.horizon = NO_HORIZON
        batches, shown_at = self._core.waiting(), time.monotonic()
        while loop.act(deferral, batches) or scheduler.in_flight:
            batches = loop.receive(deferral)
            if evaluation.add(dict(zip(self._core.roles, batches, strict=False))):
                batches = self._core.waiting()
            if watch is not None and time.monotonic() - shown_at > 0.5:
                watch(self._episodes(evaluation))
                shown_at = time.monotonic()

    def _episodes(self, evaluation: Evaluation) -> Any:
        roles = filter(self._loop.records, self._core.roles)
        return self._core.by_role({role: evaluation.episodes(role) for role in roles})
