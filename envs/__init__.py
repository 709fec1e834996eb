"""Small Gymnasium environments that know their exact optimal Q-values. Importing registers them."""

import gymnasium as gym

from .adapting import adapted
from .corridor import CorridorEnv
from .drug_dosing import DrugDosingEnv
from .making import find_spec, import_env_module, make_env, register_third_party
from .max_bias import MaxBiasEnv
from .mini_pong import MiniPongEnv

__all__ = [
    "CorridorEnv",
    "DrugDosingEnv",
    "MaxBiasEnv",
    "MiniPongEnv",
    "adapted",
    "find_spec",
    "import_env_module",
    "make_env",
    "register_third_party",
]

gym.register("MaxBiasMDP-v0", f"{__name__}:MaxBiasEnv")
gym.register("MiniPong-v0", f"{__name__}:MiniPongEnv", max_episode_steps=320)
gym.register("Corridor-v0", f"{__name__}:CorridorEnv", max_episode_steps=500)
gym.register("DrugDosing-v0", f"{__name__}:DrugDosingEnv", max_episode_steps=100)
