"""Hyperparameter presets, as YAML that rl_zoo3 reads too."""

from pathlib import Path

#: The class of each algorithm. Its default preset has the algorithm's name.
ALGOS = {"dddqn": "sb3_double_dueling.DoubleDuelingDQN", "ddqrdqn": "sb3_double_dueling.DoubleDuelingQRDQN"}
#: The name that asks for the general recipe, also on an env that has an entry.
RECIPE = "recipe"
#: The file of each other preset.
PRESETS = {path.stem: path for path in sorted(Path(__file__).parent.glob("*.yml"))}
