"""Protocols that we know and do not run, each with its way out."""

from typing import Any

from rollout.drivers.base import Driver, derives_from

_OWN_DRIVER = "return a rollout.drivers.{} of your own around it"

# By package and class.
_WAYS_OUT = {
    ("brax", "Env"): "wrap it in brax.envs.wrappers.gym.GymWrapper",
    ("deepmind_lab", "Lab"): "wrap it in shimmy.DmLabCompatibilityV0",
    ("envpool", "DMEnvPoolMixin"): "build it with envpool.make_gymnasium",
    ("gymnasium", "FuncEnv"): "wrap it in gymnasium.envs.functional_jax_env.FunctionalJaxEnv",
    ("gymnax", "Environment"): "wrap it in gymnax.wrappers.GymnaxToGymWrapper",
    ("jaxmarl", "MultiAgentEnv"): _OWN_DRIVER.format("AgentsDriver"),
    ("jumanji", "Environment"): "wrap it in jumanji.wrappers.JumanjiToGymWrapper",
    ("mlagents_envs", "BaseEnv"): "wrap it in mlagents_envs' UnityToGymWrapper or UnityParallelEnv",
    ("open_spiel", "Environment"): "return its game, as from pyspiel.load_game",
    ("pgx", "Env"): _OWN_DRIVER.format("TurnsDriver"),
    ("pyspiel", "State"): "return its game, as from pyspiel.load_game",
    ("ray", "BaseEnv"): "return one of the Gymnasium envs or MultiAgentEnvs inside it",
    ("ray", "ExternalEnv"): "give the simulator Gymnasium's reset and step",
    ("ray", "VectorEnv"): "return one of the Gymnasium envs inside it",
    ("ray", "VectorMultiAgentEnv"): "return one of the MultiAgentEnvs inside it",
    ("rlcard", "Env"): "use the same game from pettingzoo.classic",
    ("smac", "MultiAgentEnv"): "use smac.env.pettingzoo.StarCraft2PZEnv",
    ("smacv2", "MultiAgentEnv"): _OWN_DRIVER.format("AgentsDriver"),
    ("tianshou", "BaseVectorEnv"): "pass its env functions to the pool",
    ("tianshou", "PettingZooEnv"): "return the PettingZoo env inside it",
    ("torchrl", "EnvBase"): "return the env inside it, or use its register_gym",
}


def recognise(env: Any) -> Driver | None:
    for (package, name), way_out in _WAYS_OUT.items():
        if derives_from(env, package, name):
            raise TypeError(
                f"rollout does not run {package}'s {name}, found {type(env)}; {way_out}"
            )
    return None
