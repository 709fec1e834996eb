"""Hyperparameter presets, as YAML that rl_zoo3 reads too."""
