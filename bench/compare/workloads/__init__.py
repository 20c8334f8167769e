"""The tables of workloads, one module per group, and the contenders that groups share.

A table has the envs, rollout's targets, and each contender with its settings. Peers' settings are
the fastest that were found on two cores. rollout runs on its defaults.
"""

from gymnasium.spaces import Discrete

from bench.compare.spec import Contender

LIMIT = Contender("limit", "limit:gymnasium", role="limit")
ROLLOUT = Contender("rollout", "pool:plain", role="rollout")
COLLECTOR = Contender("rollout", "pool:collector", role="rollout")
GYM_SYNC = Contender("gymnasium-sync", "gymnasium:serial", {"copy": False})
STORED = Contender("gymnasium-stored", "gymnasium:stored")
GYM_ASYNC = Contender("gymnasium-async", "gymnasium:subprocess", {"copy": False})
SB3_DUMMY = Contender("sb3-dummy", "sb3:serial")
SB3_SUBPROC = Contender("sb3-subproc", "sb3:subprocess")

BINARY = Discrete(2)
