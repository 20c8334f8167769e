"""A pool's place in a run, as plain data: seeds, counters and kept calls."""

from collections.abc import Iterable, Mapping
from reprlib import repr as brief
from typing import Any

from rollout._codec.pickling import Packed
from rollout._os.interrupts import Deferral
from rollout._pool.calls import Effect, Pending
from rollout._pool.core import Core
from rollout._scheduler.state import EnvState
from rollout._worker.resuming import GoOn, Load, Reseed, Save

VERSION = 1
_JOINING = -1  # in place of an env id: the envs that are added later


def save(core: Core) -> dict[str, Any]:
    numbers: dict[tuple[Effect, Packed], int] = {}  # most calls are the same for all envs
    by_env = {
        env.env_id if env else _JOINING: [
            numbers.setdefault(call, len(numbers)) for call in core.supervisor.calls.kept(env)
        ]
        for env in [None, *core.envs]
    }
    return {
        "version": VERSION,
        "seeds": core.settings.seeds.state_dict(),
        "counters": core.counters(),
        "calls": [[effect.name, effect.overwrites, bytes(job)] for effect, job in numbers],
        "calls_by_env": by_env,
    }


def save_envs(core: Core) -> dict[int, bytes]:
    """Each env's pickle, by its id."""
    pickles = _run(core, dict.fromkeys(core.envs, Save(core.settings.inline)))
    return {env.env_id: pickled for env, pickled in zip(core.envs, pickles, strict=True)}


def check(state: Any) -> None:
    if not isinstance(state, Mapping) or not {"version", "seeds", "calls"} <= state.keys():
        found = list(state) if isinstance(state, Mapping) else type(state).__name__
        raise ValueError(f"expected what a Collector's state_dict() gave, found {found}")
    if state["version"] != VERSION:
        raise ValueError(
            f"expected a state of format version {VERSION}, found {state['version']}: "
            "upgrade rollout to load it"
        )


def restore(core: Core, state: Mapping[str, Any], rows: Mapping[int, Any] | None) -> None:
    """Go on from the `rows` of the saved envs. Without them, every env starts a new episode.

    Either way, later seeds and life ids are ones that the saved run has not used.
    """
    seeds, envs = core.settings.seeds, core.envs
    if rows is not None:
        _load_envs(core, state["envs"])
    _restore_calls(core, state)
    seeds.load_state_dict(state["seeds"])
    _run(core, {env: Reseed.of(seeds, env.env_id, core.settings.inline) for env in envs})
    if rows is None:
        core.start_lives(envs, [(None, None)] * len(envs), from_state=False)
    else:
        seeds.origin = state["seeds"]["origin"]  # so that rows link to those from before
        core.start_lives(envs, [GoOn(rows.get(env.env_id, {})) for env in envs], from_state=True)
    for name, value in core.counters().items():
        core.earlier_counts[name] += state["counters"][name] - value


class MadeAgain:
    """One env's kept calls that the resumed script has made by itself. None may run twice."""

    def __init__(self, kept: Iterable[tuple[Effect, Packed]]) -> None:
        self._jobs = [job for effect, job in kept if not effect.overwrites]

    def covers(self, saved: Packed) -> bool:
        """Ask once for each saved call, in their order."""
        if found := bool(self._jobs) and saved.is_equivalent_to(self._jobs[0]):
            del self._jobs[0]
        return found


def _load_envs(core: Core, pickles: Mapping[int, bytes]) -> None:
    if list(pickles) != (found := [env.env_id for env in core.envs]):
        raise ValueError(
            f"expected a pool of the saved envs {brief(list(pickles))}, found {brief(found)}"
        )
    _run(core, {env: Load(pickles[env.env_id]) for env in core.envs})


def _restore_calls(core: Core, state: Mapping[str, Any]) -> None:
    calls, by_env = core.supervisor.calls, state["calls_by_env"]
    saved = [(Effect(name, True, sets), Packed.of(job)) for name, sets, job in state["calls"]]
    pending = []
    for env in [*core.envs, None]:
        made = MadeAgain(calls.kept(env))
        for number in by_env.get(env.env_id if env else _JOINING, by_env[_JOINING]):
            effect, job = saved[number]
            if made.covers(job):
                continue
            if env is None:
                calls.keep(None, effect, job)
            else:
                pending.append(_send(core, {env: job}, effect))
    for each in pending:
        each.result()


def _run(core: Core, jobs: dict[EnvState, Any]) -> list[Any]:
    return _send(core, {env: Packed(job) for env, job in jobs.items()}, None).result()


def _send(core: Core, jobs: dict[EnvState, Packed], effect: Effect | None) -> Pending:
    with Deferral():
        call = core.supervisor.calls.send(list(jobs.items()), effect)
        return Pending(call, list(jobs), core.supervisor.wait_while)
