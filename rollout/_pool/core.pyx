"""The interface below both `Pool` and `Collector`: a batch for each role in, actions out."""

cimport cython

from rollout._data.rows cimport Rows

import time
from collections import defaultdict

from rollout._data.batch import Batch
from rollout._os.interrupts import Deferral
from rollout._pool.arguments import id_list, seconds
from rollout._pool.env_table import EnvTable
from rollout._pool.supervisor import Supervisor
from rollout._scheduler.state import State


@cython.final
cdef class Core:
    def __init__(self, settings, first_env_id):
        self.settings = settings
        self.supervisor = Supervisor(settings)
        self.scheduler = self.supervisor.scheduler
        self.env_table = EnvTable(self.supervisor, first_env_id)
        self.built_at = time.monotonic()
        self.earlier_counts = defaultdict(int)

    @property
    def envs(self):
        """A host stands here once."""
        return list(dict.fromkeys(self.scheduler.envs.values()))

    @property
    def roles(self):
        """Their names, by number. A pool without roles has one, named None."""
        return [None] if self.scheduler.roles is None else self.scheduler.roles

    def check_spaces(self, policies):
        """Let each policy that can tell, such as an exported one, refuse its role's spaces."""
        for name, role in self.supervisor.roles.declared.items():
            if hasattr(type(policies.get(name)), "check_spaces"):
                policies[name].check_spaces(*role.spaces[:2])

    def counters(self):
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

    cpdef by_role(self, dict values):
        """As users get them: without roles, the one value alone."""
        return values[None] if self.scheduler.roles is None else values

    def ids(self, env_ids):
        return list(self.scheduler.envs) if env_ids is None else id_list(env_ids)

    def exclusive(self):
        """Refuses a second thread, and a pool that has failed or is closed."""
        return self.scheduler

    cpdef bint gather(self, bint wait_all, timeout) except -1:
        """Wait for the next batch, which `scheduler.peek()` then has. False after `timeout`."""
        if self.scheduler.unstarted:
            self.env_table.start()
        return self.scheduler.ask(wait_all, timeout) or self.gather_on(timeout)

    cdef bint gather_on(self, timeout) except -1:
        """Go on waiting for the same batch."""
        return self.supervisor.wait((<object>self.scheduler).missing, timeout)

    def receive_step(self, timeout=None):
        """All that is in flight, for a pool without roles: observations, their rows, and outcomes.

        Reading a `Batch` takes longer than a step of a few quick envs. Raises `TimeoutError`.
        """
        with self.scheduler:
            if not self.gather(True, None if timeout is None else seconds("timeout", timeout)):
                raise TimeoutError
            delivery = self.scheduler.peek()
            observations = (<Rows>delivery.acting[0]).observations()
            self.scheduler.delivered = delivery
        return observations, delivery.acting[0], delivery.outcomes[0]

    cdef list deliver(self, Delivery delivery):
        """A batch for each of `roles`. `send` then answers these."""
        cdef Py_ssize_t role
        batches = [Batch(delivery, role) for role in range(len(delivery.acting))]
        self.scheduler.delivered = delivery
        return batches

    cpdef list waiting(self):
        return self.deliver(self.scheduler.peek_waiting())

    def start_lives(self, envs, payloads, from_state):
        with Deferral():
            self.supervisor.hand_over([env for env in envs if env.state != State.IN_FLIGHT])
            self.scheduler.start_lives(envs, payloads, from_state)
