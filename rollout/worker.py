"""The worker's side: builds envs, hands them to the compiled loop, and answers messages."""

import threading
import time
from collections import deque
from typing import Any

from rollout import spaces
from rollout._crowds import AgentsSlot, HostSlot
from rollout._shm import Channel, Doorbell
from rollout._slots import Phase, Role, SingleSlot, Slot
from rollout._stepper import Stepper
from rollout._values import dump, load
from rollout.drivers import AgentsDriver, Driver, HostDriver, driver_for
from rollout.errors import Misfit
from rollout.messages import Answer, Built, Call, EnvPlan, Failed, NewRole, Packed, Plan, Reply
from rollout.seeds import seed_global_generators

MAX_ROLES = 1024
_CLOSE_PATIENCE = 0.5  # seconds that one env's close() may hold up the next


class Worker:
    def __init__(self, channel: Channel, doorbell: Doorbell) -> None:
        self._channel = channel
        self._doorbell = doorbell
        self._stepper = Stepper(channel, doorbell, self.report)
        self._drivers: list[Driver] = []
        self._unclosed: deque[int] = deque()
        self._env_ids: list[int] = []
        self._name_role: Any = None
        self._roles: dict[str | None, tuple[Any, Role]] = {}  # each with its spaces
        self._role_count = 0
        self._vetted: dict[tuple[int, int], tuple[Any, Any, Role]] = {}  # by env and agent slot
        self._replying = threading.RLock()  # SIGTERM's handler may interrupt a reply
        self.interrupt: KeyboardInterrupt | None = None  # one that an env was stopped by

    def build(self, plan: Plan) -> bool:
        """False if that fails, after which there is nothing to serve."""
        seed_global_generators(plan.seed)
        try:
            self._channel.note(0, Phase.BUILD)
            probe, self._name_role = plan.hooks.unpack()
            built: set[int] = set()
            for index, env in enumerate(plan.envs):
                if plan.launch_delay:
                    time.sleep(self._doorbell.claim_launch(plan.launch_delay))
                self._channel.note(index, Phase.BUILD)
                self._add(index, env, plan.autoreset, probe, built)
        except BaseException as error:
            self.report(self._channel.activity[1], error)
            return False
        self._channel.note(0, Phase.IDLE)  # before the parent can hear of it: idle has a timeout
        self._reply(Built([d.size if isinstance(d, HostDriver) else None for d in self._drivers]))
        return True

    def serve(self, forever: bool) -> bool:
        """Obey commands. True once the parent has asked us to close."""
        while (encoded := self._stepper.serve(forever)) is not None:
            message = load(encoded)
            if not isinstance(message, Call):
                return True
            self._answer(message)
        return False

    def report(self, index: int, error: BaseException) -> None:
        if isinstance(error, KeyboardInterrupt):
            self.interrupt = error
        self._reply(Failed.of(index, self._channel.activity[2], error))

    def close_envs(self) -> None:
        """Close each env once. If one blocks, a thread goes on with the others."""
        if not self._unclosed:
            return
        relief = threading.Timer(_CLOSE_PATIENCE, self.close_envs)
        relief.daemon = True
        relief.start()
        while self._unclosed:
            index = self._unclosed.popleft()
            try:
                self._drivers[index].close()
            except BaseException as error:
                self._reply(Failed.of(index, Phase.CLOSE, error))
        relief.cancel()
        relief.join()

    def _add(self, index: int, env: EnvPlan, autoreset: bool, probe: Any, built: set[int]) -> None:
        driver = driver_for(env.factory.unpack()())
        driver.autoreset = autoreset
        innermost = id(getattr(driver.env, "unwrapped", driver.env))
        if innermost in built and driver.env is not None:
            raise ValueError("expected the factory to build a new env, found one that is in use")
        built.add(innermost)
        self._drivers.append(driver)
        self._unclosed.append(index)
        self._env_ids.append(env.env_id)
        kind: type[Slot] = SingleSlot
        if isinstance(driver, AgentsDriver | HostDriver):
            kind = AgentsSlot if isinstance(driver, AgentsDriver) else HostSlot
        slot = kind(driver, index, env.seed, env.first_life, autoreset, probe, self._role_of)
        self._stepper.add(slot)
        if kind is not AgentsSlot and self._name_role is None:
            self._role_of(slot, 0, 0)  # the spaces are known without a reset

    def _role_of(self, slot: Slot, place: int, agent: Any) -> Role:
        name = None
        if self._name_role is not None:
            name = self._name_role(self._env_ids[slot.index], agent)
            if not isinstance(name, str):
                raise TypeError(f"expected roles() to return a str, found {name!r}")
        observations, actions = pair = slot.driver.spaces(agent)
        known, role = self._roles.get(name, (None, None))
        # Comparing spaces is slow, so skip it for the very objects that passed before.
        vetted = self._vetted.get((slot.index, place))
        if vetted and vetted[0] is observations and vetted[1] is actions and vetted[2] is role:
            return vetted[2]
        if role is None or not spaces.same(known, pair):
            if self._role_count == MAX_ROLES:
                raise ValueError(f"a pool may have {MAX_ROLES:,} roles, found more")
            layouts = spaces.layout_of(observations), spaces.layout_of(actions, action=True)
            who = f", agent {agent!r}" if isinstance(slot, AgentsSlot) else ""
            # The parent judges a clash.
            self._reply(NewRole(name, Packed(pair), Packed(layouts), slot.index, who))
            role = Role(self._role_count, *layouts)
            self._role_count += 1
            self._roles[name] = pair, role
        self._vetted[slot.index, place] = observations, actions, role
        return role

    def _answer(self, call: Call) -> None:
        results: list[bytes | Failed] = []
        for index, job in call.jobs:
            self._channel.note(index, Phase.CALL)
            try:
                results.append(dump(job.unpack()(self._drivers[index])))
            except BaseException as error:
                results.append(Failed.of(index, Phase.CALL, error))
        self._channel.note(0, Phase.IDLE)
        try:
            self._reply(Answer(call.number, results))
        except (Misfit, MemoryError) as error:  # together they are too large
            failures = [Failed.of(index, Phase.CALL, error) for index, _ in call.jobs]
            self._reply(Answer(call.number, [*failures]))

    def _reply(self, message: Any) -> None:
        with self._replying:
            self._channel.replies.write(dump(Reply(self._channel.replies.count + 1, message)))
        self._doorbell.ring()
