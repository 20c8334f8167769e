"""The envs that one worker serves, and the totals that outlast its restarts."""

from typing import TYPE_CHECKING, Any

from rollout._pool.launcher import Launcher
from rollout._pool.settings import Settings
from rollout._protocol.messages import EnvPlan, Plan
from rollout._scheduler.state import EnvState

if TYPE_CHECKING:
    from rollout._pool.worker_handle import WorkerHandle

GROUPS = 2  # a worker steps one while the policy works on the other


class Shard:
    def __init__(
        self, launcher: Launcher, factories: list[int], first_env_id: int, may_split: bool
    ) -> None:
        self.launcher = launcher
        self.factories = factories  # their keys
        self.first_env_id = first_env_id  # but for hosts, whose sizes show only once built
        self.may_split = may_split  # until it is known whether its envs can share a process
        self.envs: list[EnvState] = []  # empty until its envs are built
        self.workers: list[WorkerHandle] = []  # newest last; two while one hands over to the other
        self.launches = self.restarts = self.earlier_steps = self.earlier_busy_ns = 0
        self.earlier_cpu_seconds = 0.0

    @property
    def groups(self) -> int:
        return 1 if self.launcher.inline else min(GROUPS, len(self.factories))

    def group_of(self, index: int) -> int:
        return index * self.groups // len(self.factories)

    def env_ids(self, index: int | None = None) -> list[int]:
        """The ids of one env or host, or of all."""
        indices = range(len(self.factories)) if index is None else [index]
        if not self.envs:
            return [self.first_env_id + i for i in indices]
        return [env_id for i in indices for env_id in self.envs[i].env_ids]

    def stats(self) -> dict[str, Any]:
        links = [worker.link for worker in self.workers]
        usages = [worker.process.usage() for worker in self.workers if not worker.ended]
        return {
            "pid": self.workers[-1].process.pid,
            "env_ids": self.env_ids(),
            "restarts": self.restarts,
            "process_steps": self.earlier_steps + sum(link.process_steps for link in links),
            "busy_seconds": (self.earlier_busy_ns + sum(link.busy_ns for link in links)) / 1e9,
            "cpu_seconds": self.earlier_cpu_seconds + sum(usage.cpu_seconds for usage in usages),
            "memory_bytes": sum(usage.resident_bytes for usage in usages),
        }

    def drop(self, worker: "WorkerHandle") -> None:
        self.workers.remove(worker)
        self.earlier_steps += worker.link.process_steps
        self.earlier_busy_ns += worker.link.busy_ns

    def next_plan(self, settings: Settings) -> Plan:
        seeds, restarts = settings.seeds, self.launches
        self.launches += 1
        envs = [
            EnvPlan(factory, i, seeds.for_env(i, restarts), seeds.first_life(i, restarts))
            for i, factory in enumerate(self.factories, self.first_env_id)
        ]
        seed = seeds.for_worker(self.first_env_id, restarts)
        return Plan(
            envs,
            seed,
            autoreset=settings.autoreset,
            global_state=settings.global_state,
            launch_delay=settings.launch_delay,
            close_timeout=settings.close_timeout,
            may_split=self.may_split and len(envs) > 1,
        )
