"""The interface below both `Pool` and `Collector`: a batch for each role in, actions out."""

import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any

from rollout._data.batch import Batch
from rollout._os.interrupts import Deferral
from rollout._pool.arguments import EnvIds, id_list
from rollout._pool.env_table import EnvTable
from rollout._pool.settings import Settings
from rollout._pool.supervisor import Supervisor
from rollout._scheduler.delivery import Delivery
from rollout._scheduler.state import EnvState, State


class Core:
    def __init__(self, settings: Settings, first_env_id: int) -> None:
        self.settings = settings
        self.supervisor = Supervisor(settings)
        self.scheduler = self.supervisor.scheduler
        self.env_table = EnvTable(self.supervisor, first_env_id)
        self.built_at = time.monotonic()
        self.earlier_counts: dict[str, Any] = defaultdict(int)  # of the run that this one resumes

    @property
    def envs(self) -> list[EnvState]:
        """A host stands here once."""
        return list(dict.fromkeys(self.scheduler.envs.values()))

    @property
    def roles(self) -> list[Any]:
        """Their names, by number. A pool without roles has one, named None."""
        return [None] if self.scheduler.roles is None else self.scheduler.roles

    def check_spaces(self, policies: Mapping[Any, Any]) -> None:
        """Let each policy that can tell, such as an exported one, refuse its role's spaces."""
        for name, role in self.supervisor.roles.declared.items():
            if hasattr(type(policies.get(name)), "check_spaces"):
                policies[name].check_spaces(*role.spaces[:2])

    def counters(self) -> dict[str, Any]:
        sizer = self.scheduler.sizer
        counts = {
            "seconds": time.monotonic() - self.built_at,
            "waiting_seconds": sizer.waiting_ns / 1e9,
            "caller_seconds": sizer.caller_ns / 1e9,
            "batches": sizer.batches,
            "rows": sizer.rows,
            "restarts": self.supervisor.restarts,
            "recycles": self.supervisor.recycles,
        }
        return {name: self.earlier_counts[name] + count for name, count in counts.items()}

    def by_role(self, values: dict[Any, Any]) -> Any:
        """As users get them: without roles, the one value alone."""
        return values[None] if self.scheduler.roles is None else values

    def ids(self, env_ids: EnvIds) -> list[int]:
        return list(self.scheduler.envs) if env_ids is None else id_list(env_ids)

    def exclusive(self) -> AbstractContextManager[None]:
        """Refuses a second thread, and a pool that has failed or is closed."""
        return self.scheduler

    def gather(
        self, wait_all: bool, timeout: float | None, heed: Callable[[], object] | None = None
    ) -> bool:
        """Wait for the next batch, which `scheduler.peek()` then has.

        False after `timeout`. With `heed`, it calls that instead, and goes on waiting.
        """
        scheduler = self.scheduler
        if scheduler.unstarted:
            self.env_table.start()
        if not scheduler.ask(wait_all, timeout):
            while not self.supervisor.wait(scheduler.missing, timeout):
                if heed is None:
                    return False
                heed()
        return True

    def deliver(self, delivery: Delivery) -> list[Batch]:
        """A batch for each of `roles`. `send` then answers these."""
        batches = [Batch(delivery, role) for role in range(len(delivery.acting))]
        self.scheduler.delivered = delivery
        return batches

    def waiting(self) -> list[Batch]:
        return self.deliver(self.scheduler.peek_waiting())

    def start_lives(self, envs: list[EnvState], payloads: list[Any], from_state: bool) -> None:
        with Deferral():
            self.supervisor.hand_over([env for env in envs if env.state != State.IN_FLIGHT])
            self.scheduler.start_lives(envs, payloads, from_state)
