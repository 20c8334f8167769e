"""`Collector`: runs a policy on a pool, and stores what happens."""

import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from rollout.arguments import count, policies
from rollout.batch import Batch, key_defaults
from rollout.errors import CorruptRecord, UsageError
from rollout.evaluation import Evaluation
from rollout.feed import NO_HORIZON, Feed
from rollout.interrupts import Deferral
from rollout.player import Player, Policy
from rollout.pool import Pool
from rollout.seeds import Seed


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
        if isinstance(record, str):
            raise TypeError("expected record to be a list of roles, found a str")
        self.pool = pool
        self._feed = Feed(pool)
        self._exchange = self._feed.exchange
        self.policy = policy
        self.heed: Callable[[], object] = lambda: None
        self._record = None if record is None else list(record)
        if self._record is not None and not (
            self._record and set(self._record) <= set(self._policies)
        ):
            roles = [role for role in self._policies if role is not None]
            raise ValueError(f"expected record to name some of the roles {roles}, found {record}")
        self._info_keys = key_defaults(info_keys)
        self._players: list[Player] = []  # by the number of the role
        self._recording = False  # a call is unfinished
        self._expected_steps = 0
        self._lost = 0  # rows that got an action, and will get no outcome
        self._finished: Any = None  # a result that Ctrl-C kept from being returned

    @property
    def policy(self) -> Any:
        return self._policies.get(None, self._policies)

    @policy.setter
    def policy(self, policy: Any) -> None:
        self._policies: Mapping[Any, Policy] = policies(policy, self._exchange.roles is not None)

    def collect(self, *, steps: int | None = None, total: int | None = None) -> Any:
        """A `Rollout` of `steps` steps of every env, or of at least `total` rows from the fastest.

        If it is interrupted, it keeps its rows: `flush` returns them, and `collect` goes on.
        """
        if (steps is None) == (total is None):
            raise TypeError("expected either steps or total")
        horizon = NO_HORIZON if steps is None else count("steps", steps)
        rows = None if total is None else count("total", total)
        if rows and not any(map(self._records, self._feed.roles)):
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
        self._stop_recording()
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
                    self._feed.reset_for_training(seed)
            self._settle(deferral)
        return self._episodes(evaluation)

    def _skip_evaluation(self, seed: Seed) -> None:
        """Leave the envs as `evaluate` leaves those that get none of its episodes."""
        self.pool.reset(seed=seed)
        self._feed.reset_for_training(seed)

    def _evaluate(self, deferral: Deferral, evaluation: Evaluation, watch: Any) -> None:
        self._settle(deferral)
        self._exchange.horizon = NO_HORIZON
        batches, shown_at = self._feed.waiting(), time.monotonic()
        while self._act(batches, deferral) or self._exchange.in_flight:
            batches = self._receive(deferral)
            if evaluation.add(dict(zip(self._feed.roles, batches, strict=False))):
                batches = self._feed.waiting()
            if watch is not None and time.monotonic() - shown_at > 0.5:
                watch(self._episodes(evaluation))
                shown_at = time.monotonic()

    def _episodes(self, evaluation: Evaluation) -> Any:
        roles = filter(self._records, self._feed.roles)
        return self._result({role: evaluation.episodes(role) for role in roles})

    def _collect(self, deferral: Deferral, horizon: int, rows: int | None) -> None:
        exchange = self._exchange
        self._need_envs()
        if not self._recording:
            self._settle(deferral)
            exchange.restart_clocks()
            self._recording = True
            self._expected_steps = 2 + rows // self._count_living() if rows else horizon
        elif exchange.unstarted:
            self._settle(deferral)
        while True:
            exchange.horizon = horizon
            batches = self._feed.waiting()
            while self._act(batches, deferral) or exchange.in_flight:
                if rows and self._count("opened") - self._lost >= rows:
                    break
                batches = self._receive(deferral)
            self._settle(deferral)
            if not rows or self._count("settled") >= rows:  # else a restart has lost some
                return self._finish()

    @contextmanager
    def _session(self) -> Iterator[Deferral]:
        with self._feed.held() as deferral:
            try:
                yield deferral
            except CorruptRecord:
                self._stop_recording()  # the columns may be half filled, or hold the damage
                raise

    def _settle(self, deferral: Deferral) -> None:
        """Take in all that is in flight, and act on none of it."""
        self._exchange.horizon = 0
        self._feed.start()
        while self._exchange.in_flight:
            self._receive(deferral)
        self._lost = self._count("opened") - self._count("settled")

    def _receive(self, deferral: Deferral) -> list[Batch]:
        batches = self._feed.receive(deferral, self.heed)
        trouble = None
        for number, player in enumerate(self._players):
            if player.recorder is not None:
                trouble = player.recorder.add_outcomes(batches[number]) or trouble
        if trouble:
            raise trouble
        return batches

    def _act(self, batches: list[Batch], deferral: Deferral) -> bool:
        """Answer the batches, if they have rows. Nothing is kept unless the actions were sent."""
        decided, actions = [], {}
        for number, batch in enumerate(batches):
            if not (rows := len(batch._rows)):
                continue
            player = self._player(number)
            policy = player.policy_in(self._policies)
            if self._recording and player.recorder is None and self._records(player.role):
                player.record(self._info_keys, rows, self._expected_steps)
            act = player.decide(policy, batch, deferral)
            actions[player.role] = act.action
            decided.append((player, batch, act))
        if decided:
            self._feed.send(batches[0], actions)
            for player, batch, act in decided:
                player.keep(batch, act)
        return bool(decided)

    def _finish(self) -> None:
        rollouts = {}
        try:
            for number, living in enumerate(self._exchange.peek_living().acting):
                player = self._player(number)
                if self._records(player.role):
                    recorder = player.recorder or player.record(self._info_keys, 0, 0)
                    rollouts[player.role] = recorder.finish(living, self._feed.origin)
        finally:
            self._stop_recording()
        self._finished = self._result(rollouts)

    def _stop_recording(self) -> None:
        self._recording = False
        for player in self._players:
            player.recorder = None

    def _player(self, number: int) -> Player:
        """Made when first needed, since any new life can bring a new role."""
        while number >= (known := len(self._players)):
            layouts = self._exchange.observations[known], self._exchange.actions[known]
            self._players.append(Player(self._feed.roles[known], *layouts))
        return self._players[number]

    def _records(self, role: Any) -> bool:
        return self._record is None or role in self._record

    def _count(self, what: str) -> int:
        return sum(getattr(each.recorder.store, what) for each in self._players if each.recorder)

    def _count_living(self) -> int:
        return max(1, sum(map(len, self._exchange.peek_living().acting)))

    def _result(self, by_role: dict[Any, Any]) -> Any:
        return by_role[None] if self._exchange.roles is None else by_role

    def _need_envs(self) -> None:
        if not self._exchange.books:
            raise UsageError("the pool has no envs left")
