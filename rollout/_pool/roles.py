"""The spaces of each role. A pool without roles has one, named None."""

from typing import Any

from rollout._codec.fit import numbers
from rollout._codec.pickling import Packed
from rollout._data.rows import RowFormat
from rollout._data.table import lazy
from rollout._pool.worker_handle import WorkerHandle, envs_in_words
from rollout._protocol.messages import NewRole, RewardSize
from rollout._scheduler.scheduler import Scheduler
from rollout.errors import EnvError, SpacesDiffer


class Declaration:
    """The spaces that one env gave. Unpickling them imports Gymnasium, which can often be saved."""

    def __init__(self, worker: WorkerHandle, role: NewRole) -> None:
        self.env_ids = worker.shard.env_ids(role.env)
        self.who = envs_in_words(self.env_ids) + role.agent
        self.role = role

    @lazy
    def spaces(self) -> tuple[Any, Any, Any]:
        return self.unpack(self.role.spaces)

    def unpack(self, packed: Packed) -> Any:
        try:
            return packed.unpack()
        except Exception as error:
            message = f"the spaces of {self.who} cannot be unpickled: {error}"
            raise EnvError(message, self.env_ids, "build") from error

    def check(self, other: "Declaration") -> None:
        if other.role.spaces.is_copy_of(self.role.spaces):
            return
        from rollout._codec.spaces import same

        fix = "give them different roles" if self.role.name else "serve both with Pool(roles=...)"
        sides = zip(("observation", "action", "state"), self.spaces, other.spaces, strict=True)
        for side, known, found in sides:
            if not same(known, found):
                clash = f"{side} spaces differ: {self.who} has {known}, but {other.who} has {found}"
                error = SpacesDiffer(f"{clash}; {fix}", other.env_ids, "build")
                error.clash = clash
                raise error


class Roles:
    def __init__(self, scheduler: Scheduler) -> None:
        self.declared: dict[Any, Declaration] = {}  # by name, in order of number
        self._scheduler = scheduler

    def admit(self, worker: WorkerHandle, role: NewRole) -> None:
        """Give a worker's new role the pool's number for it. Its spaces must agree."""
        declaration = Declaration(worker, role)
        if role.name in self.declared:
            self.declared[role.name].check(declaration)
        else:
            observations, actions, global_state = declaration.unpack(role.layouts)
            self.declared[role.name] = declaration
            self._scheduler.observations.append(observations)
            self._scheduler.actions.append(actions)
            self._scheduler.formats.append(RowFormat(observations, global_state))
            if self._scheduler.roles is not None:
                self._scheduler.roles.append(role.name)
        worker.link.add_role(list(self.declared).index(role.name))

    def set_reward_size(self, worker: WorkerHandle, found: RewardSize) -> None:
        """It must agree with what other workers have found."""
        if found.name not in self.declared:  # its spaces were refused
            return
        rows = self._scheduler.formats[list(self.declared).index(found.name)]
        if rows.reward_size not in (0, found.size):
            env_ids = worker.shard.env_ids(found.env)
            problem = f"expected {numbers(rows.reward_size)} as before, found {numbers(found.size)}"
            raise EnvError(f"{envs_in_words(env_ids)}: reward: {problem}", env_ids, "step")
        rows.reward_size = found.size
