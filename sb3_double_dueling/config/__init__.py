"""From a hyperparameter file in rl_zoo3's format to a model's settings and its env."""

from sb3_double_dueling.config.config import Config, load_config

__all__ = ["Config", "load_config"]
