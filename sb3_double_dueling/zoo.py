"""Our algorithms in rl_zoo3. It is an optional dependency: ``pip install "sb3-double-dueling[zoo]"``."""

from importlib import import_module
from importlib.util import find_spec
from typing import Any

from rl_zoo3 import ALGOS
from rl_zoo3.exp_manager import ExperimentManager
from rl_zoo3.hyperparams_opt import HYPERPARAMS_CONVERTER, HYPERPARAMS_SAMPLER

from sb3_double_dueling.common.suggestions import did_you_mean
from sb3_double_dueling.config.parsing import read_file
from sb3_double_dueling.config.sources import shipped_presets
from sb3_double_dueling.dqn import DoubleDuelingDQN
from sb3_double_dueling.envs import register_third_party
from sb3_double_dueling.qrdqn import DoubleDuelingQRDQN

# Each of our classes, and the stock algorithm whose search space it shares.
_ALGOS = {"dddqn": (DoubleDuelingDQN, "dqn"), "ddqrdqn": (DoubleDuelingQRDQN, "qrdqn")}


class PresetManager(ExperimentManager):
    """rl_zoo3's ``ExperimentManager``, which reads our presets for our algorithms.

    ``config`` (``--conf-file``) may also be the name of a preset. Other algorithms are left as they are.
    """

    def __init__(self, *args: Any, config: str | None = None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs, config=config)  # type: ignore[misc]
        preset = shipped_presets().get(config or self.algo)
        if self.algo in _ALGOS and preset:
            # As in our own commands, a preset names its algorithm or is named after it.
            algo = read_file(preset).get("algo", preset.stem)
            if algo != self.algo:
                raise ValueError(f"The preset {preset.stem} is not for {self.algo}. Add --algo {algo}.")
            self.config: str = str(preset)

    def read_hyperparameters(self) -> tuple[dict[str, Any], dict[str, Any]]:
        try:
            hyperparams, saved = super().read_hyperparameters()
        except ModuleNotFoundError as error:  # rl_zoo3 takes any name without a suffix for a module
            hint = did_you_mean(self.config, shipped_presets())
            raise ValueError(f"Cannot read --conf-file {self.config}: {error}.{hint}") from error
        if self.algo in _ALGOS:
            # Our `default` entries leave the policy open, and rl_zoo3 needs one. Its own take this.
            saved["policy"] = hyperparams.setdefault("policy", "MlpPolicy")
        return hyperparams, saved


def register() -> None:
    """Make ``--algo dddqn`` and ``--algo ddqrdqn``, their presets and our envs known to rl_zoo3.

    Call it before rl_zoo3's ``train()`` or ``enjoy()``. It also registers MinAtar, if that is installed.
    """
    for name, (model_class, stock_name) in _ALGOS.items():
        ALGOS[name] = model_class
        HYPERPARAMS_SAMPLER[name] = HYPERPARAMS_SAMPLER[stock_name]
        HYPERPARAMS_CONVERTER[name] = HYPERPARAMS_CONVERTER[stock_name]
    # rl_zoo3 has no hook for this: it looks for an algorithm's presets only in its own folder.
    import_module("rl_zoo3.train").ExperimentManager = PresetManager  # type: ignore[attr-defined]
    if find_spec("minatar"):
        register_third_party("MinAtar/Breakout-v1")
