"""examples/ppo.py beside SB3's PPO, with equal settings: `python -m bench.compare.ppo`.

Each trains until the mean return of its last 100 episodes reaches the target, in a fresh process
that imports only its own library. Both use one torch thread. SB3 has `DummyVecEnv`, its default,
and on CartPole its fastest.
"""
