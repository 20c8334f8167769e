"""A pool as a `Collector` drives it, by role and with Ctrl-C held back."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from rollout._delivery import Delivery
from rollout.batch import Batch
from rollout.errors import UsageError
from rollout.interrupts import Deferral
from rollout.pool import Pool
from rollout.seeds import Seed

NO_HORIZON = 2**63 - 1
_HEED_SECONDS = 0.1


class Feed:
    def __init__(self, pool: Pool) -> None:
        if not pool._crew.settings.autoreset:
            raise UsageError("a Collector needs a pool with autoreset=True")
        self.exchange = pool._exchange
        self._pool = pool
        self._seeds = pool._crew.settings.seeds
        self.origin = self._seeds.origin

    @property
    def roles(self) -> list[Any]:
        return [None] if self.exchange.roles is None else self.exchange.roles

    @contextmanager
    def held(self) -> Iterator[Deferral]:
        """Have the pool alone, with Ctrl-C held back."""
        with Deferral() as deferral, self._pool._exclusive():
            try:
                yield deferral
            finally:
                self.exchange.horizon = NO_HORIZON

    def start(self) -> None:
        self._pool._roster.start()

    def reset_for_training(self, evaluation_seed: Seed) -> None:
        """Generators that an evaluation has seeded would give the same episodes after each one."""
        self._pool.reset(seed=None if evaluation_seed is None else self._seeds.spawn())

    def waiting(self) -> list[Batch]:
        """The envs that wait for an action: a batch for each role, in the order of `roles`."""
        return self._deliver(self.exchange.peek_waiting())

    def receive(self, deferral: Deferral, heed: Callable[[], object]) -> list[Batch]:
        """The same for the next results. It heeds a held Ctrl-C while it waits."""
        exchange = self.exchange
        deferral.check()
        heed()
        if not exchange.ask(False):
            while not self._pool._crew.wait(exchange.missing, _HEED_SECONDS):
                deferral.check()
                heed()
        return self._deliver(exchange.peek())

    def send(self, answered: Batch, actions: dict[Any, Any]) -> None:
        """Answer, by role, the batches that came with this one."""
        self.exchange.delivered = answered._delivery  # even if a policy has called waiting()
        self.exchange[None] = actions[None] if self.exchange.roles is None else actions

    def _deliver(self, delivery: Delivery) -> list[Batch]:
        batches = [Batch(delivery, role) for role in range(len(delivery.acting))]
        self.exchange.delivered = delivery
        return batches
