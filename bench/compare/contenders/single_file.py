"""PPO as most single files write it: a loop over one of Gymnasium's vector envs."""

from contextlib import closing

import numpy as np
import torch
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

from bench.compare.contenders import Counts
from bench.compare.spec import Workload
from bench.learner.ppo import Experience, Learner


def ppo(workload: Workload, subprocesses: bool = False, autoreset: str = "SameStep") -> Counts:
    learner, steps, num_envs = Learner(workload), workload.training.steps, workload.num_envs
    agent = learner.agent
    build = AsyncVectorEnv if subprocesses else SyncVectorEnv
    envs = build([workload.make_env] * num_envs, copy=False, autoreset_mode=autoreset)
    with closing(envs):
        obs, _ = envs.reset(seed=0)
        state = torch.zeros(num_envs, agent.state_size) if agent.state_size else None
        dtype = np.float32 if obs.dtype == np.float64 else obs.dtype
        all_obs = np.empty((steps, *obs.shape), dtype)
        actions = np.empty((steps, *envs.action_space.shape), envs.action_space.dtype)
        log_probs, values, rewards = np.empty((3, steps, num_envs), np.float32)
        dones = np.empty((steps, num_envs), bool)
        stored = [torch.from_numpy(each) for each in (all_obs, actions, log_probs, dones)]
        while True:
            first_state = state
            with torch.inference_mode():
                for t in range(steps):
                    all_obs[t] = obs
                    *outputs, state = agent(torch.from_numpy(all_obs[t]), state)
                    actions[t], log_probs[t], values[t] = (each.numpy() for each in outputs)
                    obs, rewards[t], terminated, truncated, _ = envs.step(actions[t])
                    dones[t] = terminated | truncated
                    if state is not None:
                        state[dones[t]] = 0
                last_value = agent.value(torch.from_numpy(obs), state)
            estimates = learner.gae(*map(torch.from_numpy, (rewards, dones, values)), last_value)
            learner.update(Experience(*stored, *estimates), first_state)
            filler = np.count_nonzero(dones) if autoreset == "NextStep" else 0
            yield dones.size - int(filler)
