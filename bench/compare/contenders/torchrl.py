"""TorchRL's collectors. The shared update does less work than its own GAE and loss modules."""

from functools import partial
from itertools import islice

import torch
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModule
from torchrl.collectors import Collector, MultiAsyncCollector, MultiSyncCollector
from torchrl.data import Unbounded
from torchrl.envs import EnvBase, GymWrapper, TensorDictPrimer

from bench.compare.contenders import Counts
from bench.compare.spec import Workload
from bench.learner.ppo import Experience, Learner


def ppo(
    workload: Workload, processes: int = 0, ahead: bool = False, subprocesses: bool = False
) -> Counts:
    """Collect here or in `processes`, which may work `ahead` during the update.

    With `subprocesses`, each env has a process.
    """
    learner, steps = Learner(workload), workload.training.steps
    state_size = learner.agent.state_size
    policy = TensorDictModule(
        learner.agent,
        in_keys=["observation", "state"] if state_size else ["observation"],
        out_keys=["action", "log_prob", "value", ("next", "state") if state_size else "_"],
    )
    share = workload.num_envs // max(1, processes)
    make_envs = partial(_make_envs, workload, share, state_size, subprocesses)
    parts = processes if ahead else 1  # Those that work ahead each deliver their own.
    settings = {"frames_per_batch": steps * workload.num_envs // parts, "trust_policy": True}
    if not processes:
        collector = Collector(
            make_envs, policy, return_same_td=True, track_traj_ids=False, **settings
        )
    elif ahead:
        collector = MultiAsyncCollector([make_envs] * processes, policy, num_threads=1, **settings)
    else:
        collector = MultiSyncCollector(
            [make_envs] * processes, policy, num_threads=1, cat_results=0, **settings
        )
    try:
        batches = iter(collector)
        while True:
            data = torch.cat(list(islice(batches, parts))) if parts > 1 else next(batches)
            _learn(learner, data.transpose(0, 1))
            if processes and learner.training.epochs:
                collector.update_policy_weights_()
            yield data.numel()
    finally:
        collector.shutdown()


def _make_envs(workload: Workload, num_envs: int, state_size: int, subprocesses: bool) -> EnvBase:
    build = AsyncVectorEnv if subprocesses else SyncVectorEnv
    vector = build([workload.make_env] * num_envs, autoreset_mode="SameStep")
    envs = GymWrapper(vector, categorical_action_encoding=True)
    if state_size:
        state = Unbounded((state_size,))
        envs = envs.append_transform(TensorDictPrimer(state=state, expand_specs=True))
    return envs


def _learn(learner: Learner, data: TensorDictBase) -> None:
    last = data["next"][-1]
    with torch.inference_mode():
        last_value = learner.agent.value(last["observation"], last.get("state", None))
    done = data["next", "done"][..., 0]
    estimates = learner.gae(data["next", "reward"][..., 0], done, data["value"], last_value)
    columns = data["observation"], data["action"], data["log_prob"], done
    learner.update(Experience(*columns, *estimates), data[0].get("state", None))
