"""The worker's side: builds envs, hands them to the compiled loop, and answers messages."""

import contextlib
import pickle
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from rollout._codec import spaces
from rollout._codec.pickling import Packed
from rollout._codec.values import dump, load
from rollout._protocol.messages import (
    Answer,
    Built,
    Call,
    Closed,
    EnvPlan,
    Failed,
    Functions,
    NewRole,
    Plan,
    RewardSize,
)
from rollout._protocol.seeds import seed_global_generators
from rollout._shm import Channel, Doorbell
from rollout._worker.multi_slots import AgentsSlot, HostSlot, NamedSlot, TurnsSlot
from rollout._worker.slots import Phase, Role, SingleSlot, Slot
from rollout._worker.stepper import Stepper
from rollout.drivers import AgentsDriver, Driver, HostDriver, TurnsDriver, driver_for
from rollout.drivers.isolation import needs_own_process, refuse_late_simulators
from rollout.drivers.lists import UndecidedDriver
from rollout.drivers.protocols import from_gym
from rollout.errors import Misfit

MAX_ROLES = 1024
HASTY_SECONDS = 0.5  # that one env's close() may hold up the next, when time is short
_RELIEF = "rollout: close the other envs"
_SLOTS = (
    (AgentsDriver, AgentsSlot),
    (TurnsDriver, TurnsSlot),
    (HostDriver, HostSlot),
    (Driver, SingleSlot),
)


class Worker:
    def __init__(self, channel: Channel, doorbell: Doorbell) -> None:
        self._channel = channel
        self._doorbell = doorbell
        self._stepper = Stepper(channel, doorbell, self.report)
        self._drivers: list[Driver] = []
        self._unclosed: deque[int] = deque()
        self._env_ids: list[int] = []
        self._state_spaces: list[Any] = []
        self._name_role: Any = None
        self._roles: dict[str | None, tuple[Any, Role]] = {}  # each with its spaces
        self._role_count = 0
        self._vetted: dict[tuple[int, int], tuple[Any, Any, Role]] = {}  # by env and agent slot
        self._replying = threading.RLock()  # a signal's handler may interrupt a reply
        self.interrupt: KeyboardInterrupt | None = None  # one that an env was stopped by

    def build(self, plan: Plan, functions: Functions) -> bool:
        """False if that fails, after which there is nothing to serve."""
        seed_global_generators(plan.seed)
        self._name_role = functions.roles
        alone = False
        try:
            self._channel.note(0, Phase.BUILD)
            if functions.setup is not None:
                functions.setup()
            built: set[int] = set()
            for index, env in enumerate(plan.envs):
                if plan.launch_delay:
                    time.sleep(self._doorbell.claim_launch(plan.launch_delay))
                self._channel.note(index, Phase.BUILD)
                driver = _new_driver(functions.factories[env.factory], built)
                self._add(driver, index, env, plan, functions.probe)
                if alone := plan.may_split and needs_own_process(driver):
                    break
        except BaseException as error:
            self.report(self._channel.activity[1], error)
            return False
        if plan.may_split and not alone:
            refuse_late_simulators()
        self._channel.note(0, Phase.IDLE)  # before the parent can hear of it: idle has a timeout
        sizes = [d.size if isinstance(d, HostDriver) else None for d in self._drivers]
        self.reply(Built(sizes, alone))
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
        self.reply(Failed.of(index, self._channel.activity[2], error))

    def close_envs(self, patience: float) -> None:
        """Close each env once. If one takes `patience` seconds, a thread goes on with the rest."""
        in_turn = threading.current_thread().name != _RELIEF
        while self._unclosed:
            index = self._unclosed.popleft()
            if in_turn:  # which gives this env its own `close_timeout`
                self._channel.note(index, Phase.CLOSE)
            with self._relieved_after(patience):
                try:
                    self._drivers[index].close()
                except BaseException as error:
                    self.reply(Failed.of(index, Phase.CLOSE, error))
                self.reply(Closed(index))
        if in_turn:
            self._channel.note(len(self._drivers), Phase.CLOSE)

    def drop_envs(self) -> None:
        """So that their finalizers run."""
        del self._stepper, self._drivers[:]

    def reply(self, message: Any) -> None:
        encoded = dump(message)
        with self._replying:  # numbered, so that a stale one cannot pass for new
            self._channel.replies.write(dump((self._channel.replies.count + 1, encoded)))
        self._doorbell.ring()

    @contextlib.contextmanager
    def _relieved_after(self, seconds: float) -> Iterator[None]:
        relief = threading.Timer(seconds, self.close_envs, [HASTY_SECONDS])
        relief.name = _RELIEF
        if waiting := bool(self._unclosed) and seconds < threading.TIMEOUT_MAX:
            relief.start()
        yield
        relief.cancel()
        if waiting:
            relief.join()

    def _add(self, driver: Driver, index: int, env: EnvPlan, plan: Plan, probe: Any) -> None:
        driver.autoreset = plan.autoreset
        self._drivers.append(driver)
        self._unclosed.append(index)
        self._env_ids.append(env.env_id)
        kind = next(slot for shape, slot in _SLOTS if isinstance(driver, shape))
        slot = kind(driver, index, env.seed, env.first_life, plan.autoreset, probe, self._role_of)
        self._state_spaces.append(from_gym(driver.state_space()) if plan.global_state else None)
        if plan.global_state:
            slot.global_state = spaces.layout_of(self._state_spaces[index])
        self._stepper.add(slot)
        has_names = isinstance(slot, NamedSlot) and not isinstance(driver, UndecidedDriver)
        if not has_names and self._name_role is None:
            self._role_of(slot, 0, 0)  # the spaces are known without a reset

    def _role_of(self, slot: Slot, place: int, agent: Any, name: str | None = None) -> Role:
        if name is None and self._name_role is not None:
            name = self._name_role(self._env_ids[slot.index], agent)
            if not isinstance(name, str):
                raise TypeError(f"expected roles() to return a str, found {name!r}")
        observations, actions = slot.driver.spaces(agent)
        known, role = self._roles.get(name, (None, None))
        # Comparing spaces is slow, so skip it for the very objects that passed before.
        vetted = self._vetted.get((slot.index, place))
        if vetted and vetted[0] is observations and vetted[1] is actions and vetted[2] is role:
            return vetted[2]
        declared = observations, actions, self._state_spaces[slot.index]
        if role is None or not spaces.same(known, declared):
            if self._role_count == MAX_ROLES:
                raise ValueError(f"a pool may have {MAX_ROLES:,} roles, found more")
            layouts = spaces.layout_of(observations), spaces.layout_of(actions, action=True)
            who = f", agent {agent!r}" if isinstance(slot, NamedSlot) else ""
            # The parent judges a clash.
            packed = Packed(declared), Packed((*layouts, slot.global_state))
            self.reply(NewRole(name, *packed, slot.index, who))
            role = Role(self._role_count, *layouts, partial(self._tell_reward_size, name))
            self._role_count += 1
            self._roles[name] = declared, role
        self._vetted[slot.index, place] = observations, actions, role
        return role

    def _tell_reward_size(self, name: str | None, env: int, size: int) -> None:
        self.reply(RewardSize(name, size, env))

    def _answer(self, call: Call) -> None:
        results: list[bytes | Failed] = []
        for index, job in call.jobs:
            self._channel.note(index, Phase.CALL)
            try:
                results.append(dump(_run(job.unpack(), self._stepper.slots[index])))
            except BaseException as error:
                results.append(Failed.of(index, Phase.CALL, error))
        self._channel.note(0, Phase.IDLE)
        try:
            self.reply(Answer(call.number, results))
        except (Misfit, MemoryError) as error:  # together they are too large
            failures = [Failed.of(index, Phase.CALL, error) for index, _ in call.jobs]
            self.reply(Answer(call.number, [*failures]))


def _run(job: Any, slot: Slot) -> Any:
    return job.on_slot(slot) if hasattr(job, "on_slot") else job(slot.driver)


def _new_driver(factory: Callable[[], Any], built: set[int]) -> Driver:
    """`built` has the id of each env so far. A factory that holds a finished env is copied."""
    driver = driver_for(factory())
    if _innermost(driver) in built:
        with contextlib.suppress(pickle.PicklingError, TypeError):
            factory = Packed(factory).unpack()
        driver = driver_for(factory())
    if _innermost(driver) in built:
        raise ValueError("expected the factory to build a new env, found one that is in use")
    if driver.env is not None:
        built.add(_innermost(driver))
    return driver


def _innermost(driver: Driver) -> int:
    return id(getattr(driver.env, "unwrapped", driver.env))
