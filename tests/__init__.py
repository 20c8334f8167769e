"""A folder for each package of `rollout`, and these, which cut across them:

failures: what a caller sees when envs, workers or the caller itself go wrong
stress: the soak, the fuzzer and the hand-off stress, as commands and as short tests
docs: the manual's programs and the examples
numpy1: libraries that need NumPy 1, in an environment of their own
portable: builds the portable back end, and runs other folders' tests on it
support: envs, oracles and helpers that several folders use
"""

from pathlib import Path

ROOT = Path(__file__).parents[1]
