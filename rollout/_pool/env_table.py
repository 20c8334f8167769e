"""Which envs a pool has: adding and removing workers, and giving out env ids."""

from rollout._os.interrupts import Deferral
from rollout._pool.arguments import count
from rollout._pool.launcher import Factory, Launcher
from rollout._pool.settings import MAX_WORKERS
from rollout._pool.shard import Shard
from rollout._pool.supervisor import Supervisor
from rollout._pool.worker_handle import combined
from rollout._scheduler.state import EnvState, State
from rollout.errors import UsageError


class EnvTable:
    def __init__(self, supervisor: Supervisor, first_env_id: int) -> None:
        self._supervisor = supervisor
        self._scheduler = supervisor.scheduler
        self._next_env_id = first_env_id

    def add(
        self, shares: list[list[Factory]], launcher: Launcher | None = None, may_split: bool = False
    ) -> list[int]:
        """Start a worker for each list of factories, and wait until all have built their envs.

        With `may_split`, envs that turn out to need a process of their own get one.
        """
        supervisor, env_id = self._supervisor, self._next_env_id
        keys = [list(map(id, share)) for share in shares]
        shards: list[Shard] = []
        try:
            launcher = launcher or self._new_launcher(shares, keys)
            for factories in keys:
                shards.append(Shard(launcher, factories, env_id, may_split))
                env_id += len(factories)
            while unlaunched := [shard for shard in shards if not shard.launches]:
                for shard in unlaunched:
                    supervisor.shards.append(shard)
                    supervisor.launch(shard)
                supervisor.wait_while(lambda: not all(shard.workers[-1].ready for shard in shards))
                shards[:] = [part for shard in shards for part in self._split(shard)]
                count("the number of envs that need a process each", len(shards), 1, MAX_WORKERS)
            self._check_hosts(shards)
            supervisor.wait_while(supervisor.calls.may_yet_keep)
            with Deferral():
                supervisor.shards.sort(key=lambda shard: shard.first_env_id)
                for shard in shards:
                    self._register(shard)
                self._count()
        except BaseException as error:
            self._abandon(
                [shard for shard in shards if not shard.envs], isinstance(error, Exception)
            )
            raise
        return [env_id for shard in shards for env_id in shard.env_ids()]

    def remove(self, shards: list[Shard]) -> list[int]:
        supervisor = self._supervisor
        supervisor.wait_while(
            lambda: any(
                worker.link.in_flight or worker.replace or supervisor.calls.awaits(worker)
                for shard in shards
                for worker in shard.workers
            )
        )
        with Deferral():
            self._scheduler.remove([env for shard in shards for env in shard.envs])
            supervisor.ask_to_leave(shards)
            supervisor.calls.forget([env for shard in shards for env in shard.envs])
            self._count()
        if errors := supervisor.stop(shards):
            raise combined(errors)
        return [env_id for shard in shards for env_id in shard.env_ids()]

    def start(self) -> None:
        """Reset the envs that never were, the first group of every worker first."""
        if not self._scheduler.unstarted:
            return
        fresh = [
            (shard.group_of(env.index), env)
            for shard in self._supervisor.shards
            for env in shard.envs
            if env.state == State.FRESH
        ]
        envs = [env for _, env in sorted(fresh, key=lambda pair: pair[0])]
        self._scheduler.start_lives(envs, [(None, None)] * len(envs))
        self._scheduler.unstarted = False

    def _new_launcher(self, shares: list[list[Factory]], keys: list[list[int]]) -> Launcher:
        launcher = Launcher([each for share in shares for each in share], self._supervisor.settings)
        self._supervisor.launchers.append(launcher)  # first, so that it is closed come what may
        launcher.open(keys)
        return launcher

    def _split(self, shard: Shard) -> list[Shard]:
        """The shard, or if its worker has stopped at an env that needs a process, its parts."""
        worker, keys = shard.workers[-1], shard.factories
        splits, shard.may_split = shard.may_split and worker.last_needs_process, False
        if not splits:
            return [shard]
        shared = len(worker.sizes or ()) - 1
        first, launcher = shard.first_env_id, shard.launcher
        alone = [Shard(launcher, [key], first + at, False) for at, key in enumerate(keys)][shared:]
        if not shared:  # it has a process of its own already
            shard.factories = keys[:1]
            return [shard, *alone[1:]]
        self._supervisor.stop([shard])
        return [Shard(launcher, keys[:shared], first, False), *alone]

    def _abandon(self, shards: list[Shard], wait: bool) -> None:
        with Deferral():
            self._supervisor.ask_to_leave(shards, hastily=True)
            # A factory that never works must not use up the restarts of the envs that do.
            self._supervisor.restarts -= sum(shard.restarts for shard in shards)
        if wait:
            self._supervisor.stop(shards)

    def _check_hosts(self, shards: list[Shard]) -> None:
        settings = self._supervisor.settings
        hosted = any(size is not None for shard in shards for size in shard.workers[-1].sizes or ())
        if hosted and not settings.autoreset:
            raise UsageError("a hosted vector env resets itself, so it needs autoreset=True")
        if hosted and settings.has_roles:
            raise UsageError("the envs of a hosted vector env cannot have roles")

    def _register(self, shard: Shard) -> None:
        worker = shard.workers[-1]
        for index, size in enumerate(worker.sizes or ()):
            env = EnvState(self._next_env_id, size or 1, size is not None, index)
            worker.link.adopt(env, shard.group_of(index))
            shard.envs.append(env)
            self._scheduler.envs.update(dict.fromkeys(env.env_ids, env))
            self._next_env_id += env.size
            self._supervisor.calls.replay_for_new(env)
        self._scheduler.unstarted = True

    def _count(self) -> None:
        self._scheduler.sizer.workers = len(self._supervisor.shards)
        self._scheduler.sizer.groups = sum(shard.groups for shard in self._supervisor.shards)
