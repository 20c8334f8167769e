import numpy as np

from rollout._data.episodes import Episodes
from rollout._data.transitions import Rollout

def match_episodes(data: Rollout, episodes: Episodes) -> tuple[np.ndarray, np.ndarray]: ...
