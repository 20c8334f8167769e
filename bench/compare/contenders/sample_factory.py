"""Sample Factory's own learner, set to the network and update of the others.

It cannot be stepped from outside, so it runs free and a turn waits for its next update to end.
"""

import multiprocessing
import threading
from functools import partial
from typing import Any

import gymnasium as gym
from sample_factory.algo.runners.runner import AlgoObserver, Runner
from sample_factory.algo.utils.multiprocessing_utils import get_mp_ctx
from sample_factory.cfg.arguments import parse_full_cfg, parse_sf_args
from sample_factory.envs.env_utils import register_env
from sample_factory.train import make_runner

from bench import envs
from bench.compare.contenders import Counts
from bench.compare.spec import HIDDEN, Workload

NEVER = 10**6  # seconds
NETWORKS = {
    "mlp": {
        "use_rnn": False,
        "nonlinearity": "tanh",
        "encoder_mlp_layers": [HIDDEN, HIDDEN],
        "actor_critic_share_weights": False,
    },
    # It fails on an LSTM each for actor and critic, so they share one, and the layers after it.
    "lstm": {
        "nonlinearity": "tanh",
        "encoder_mlp_layers": [],
        "rnn_type": "lstm",
        "rnn_size": HIDDEN,
        "decoder_mlp_layers": [HIDDEN, HIDDEN],
    },
    "cnn": {
        "use_rnn": False,
        "nonlinearity": "relu",
        "encoder_conv_architecture": "convnet_atari",
        "obs_scale": 255.0,
    },
}
# All that the others do not do.
NO_EXTRAS = {
    "normalize_input": False,
    "normalize_returns": False,
    "adaptive_stddev": False,
    "decorrelate_envs_on_one_worker": False,
    "log_to_file": False,
    "save_every_sec": NEVER,
    "save_best_every_sec": NEVER,
    "experiment_summaries_interval": NEVER,
    "heartbeat_reporting_interval": NEVER,  # It would take a freeze for a hang.
}


class Updates(AlgoObserver):
    def __init__(self) -> None:
        self.count = 0
        self.ended = threading.Event()

    def on_training_step(self, runner: Runner, training_iteration_since_resume: int) -> None:
        self.count += 1
        self.ended.set()


def ppo(workload: Workload, num_workers: int, **settings: Any) -> Counts:
    """`settings` are Sample Factory's own."""
    register_env(workload.name, partial(_make_env, workload))
    arguments = [f"--env={workload.name}", "--device=cpu", "--seed=0"]
    config = parse_full_cfg(parse_sf_args(arguments)[0], arguments)
    settings = _config(workload, num_workers) | settings
    if unknown := settings.keys() - vars(config).keys():
        raise TypeError(f"Sample Factory has no settings {sorted(unknown)}")
    vars(config).update(settings)

    # For a quick start: under spawn, each of its processes would import torch.
    multiprocessing.set_forkserver_preload([__name__])
    get_mp_ctx.mp_ctx = multiprocessing.get_context("forkserver")
    _, runner = make_runner(config)
    updates = Updates()
    runner.register_observer(updates)
    if runner.init():
        raise RuntimeError("Sample Factory refused its settings")
    thread = threading.Thread(target=runner.run, daemon=True)
    thread.start()
    counted = 0
    while thread.is_alive():
        updates.ended.clear()
        if updates.ended.wait(timeout=10):
            new = updates.count - counted
            counted += new
            yield new * workload.training.steps * workload.num_envs
    raise RuntimeError("Sample Factory stopped")


def _config(workload: Workload, num_workers: int) -> dict[str, Any]:
    training = workload.training
    return {
        **NO_EXTRAS,
        **NETWORKS[training.network],
        "num_workers": num_workers,
        "num_envs_per_worker": workload.num_envs // num_workers,
        "rollout": training.steps,
        "num_epochs": training.epochs,
        "batch_size": training.minibatch,
        "num_batches_per_epoch": training.steps * workload.num_envs // training.minibatch,
        "learning_rate": training.learning_rate,
        "gamma": training.gamma,
        "gae_lambda": training.lam,
        "ppo_clip_ratio": training.clip,
        "value_loss_coeff": training.value_weight,
        "exploration_loss_coeff": training.entropy_weight,
        "max_grad_norm": training.max_grad_norm,
    }


def _make_env(workload: Workload, *_: Any, **__: Any) -> gym.Env:
    """The workload's env, or the nearest that Gymnasium 0.29 has."""
    if workload.make_env is envs.cheetah:
        return gym.make("HalfCheetah-v4")
    if workload.make_env is envs.pong:
        from ale_py.registration import register_v5_envs

        register_v5_envs()  # ale-py does so by itself only under Gymnasium 1.
        stack = gym.wrappers.FrameStack(envs.pong_frames(), 4)
        return gym.wrappers.TransformObservation(stack, lambda frames: frames[:])
    return workload.make_env()
