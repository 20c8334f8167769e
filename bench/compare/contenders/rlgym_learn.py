"""rlgym-learn's env processes and rollout's stand-in, driven as its coordinator drives them."""

import multiprocessing
import os
from itertools import cycle
from pathlib import Path
from typing import Any

import numpy as np
from rlgym_learn import EnvAction, SerdeTypesModel
from rlgym_learn.env_processing import EnvProcessInterface
from rlgym_learn.pyany_serde import NumpySerdeConfig
from rlgym_learn.pyany_serde import PyAnySerdeType as Serde

from bench.compare.contenders import Counts
from bench.compare.spec import Workload
from bench.policies import draw_actions

LINKS = "shmem_flinks"  # in the contender's own folder


def stock(workload: Workload, processes: int, min_fraction: float) -> Counts:
    multiprocessing.set_forkserver_preload(["bench.envs", "rlgym_learn"])  # For a quick start.
    try:
        envs = _start(workload, EnvProcessInterface, processes, min_fraction)
    finally:
        _unlink_segments()
    # A worker that preempts its parent can have its reply thrown away, and is then out for 5 s.
    # Batch scheduling makes that rare, and gives rlgym-learn its best rate between stalls too.
    for process, _ in envs.processes:
        os.sched_setscheduler(process.pid, os.SCHED_BATCH, os.sched_param(0))
    return _step(workload, envs)


def adapter(workload: Workload, processes: int, min_fraction: float) -> Counts:
    from rollout.adapters.rlgym_learn import EnvProcessInterface

    return _step(workload, _start(workload, EnvProcessInterface, processes, min_fraction))


def _unlink_segments() -> None:
    """rlgym-learn would leave them in /dev/shm. Each link names one, which is mapped by now."""
    for link in Path(LINKS).glob("*"):
        Path("/dev/shm", link.read_text().lstrip("/")).unlink(missing_ok=True)


def _serde_types(workload: Workload) -> SerdeTypesModel:
    """Fixed shapes, which are its fastest arrays."""
    env = workload.make_env()
    obs = next(iter(env.reset().values()))
    env.close()
    space = Serde.TUPLE([Serde.STRING(), Serde.INT()])
    return SerdeTypesModel(
        agent_id_serde_type=Serde.STRING(),
        obs_serde_type=Serde.NUMPY(obs.dtype.type, NumpySerdeConfig.STATIC(obs.shape)),
        action_serde_type=Serde.NUMPY(np.int64, NumpySerdeConfig.STATIC((1,))),
        reward_serde_type=Serde.FLOAT(),
        obs_space_serde_type=space,
        action_space_serde_type=space,
    )


def _start(workload: Workload, interface: type, processes: int, min_fraction: float) -> Any:
    envs = interface(
        workload.make_env, _serde_types(workload), min_fraction, LINKS, 16384, 0, False
    )
    envs.init_processes(processes)
    return envs


def _step(workload: Workload, envs: Any) -> Counts:
    actions = cycle([list(draw) for draw in draw_actions(workload.action_space, workload.agents)])
    obs: dict = {}
    states: dict = {}
    try:
        while True:
            steps, closed, obs, _, states, _ = envs.collect_env_responses(obs, states)
            if closed:
                raise RuntimeError(f"envs closed: {closed}")
            envs.send_env_actions(
                {
                    env_id: EnvAction.RESET()
                    if terminated and (all(terminated.values()) or all(truncated.values()))
                    else EnvAction.STEP(next(actions))
                    for env_id, (_, _, terminated, truncated) in states.items()
                }
            )
            yield steps
    finally:
        envs.cleanup()
