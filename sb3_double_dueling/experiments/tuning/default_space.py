"""The default space: values around the recipe's for this env and length, and the start's own.

A few dozen noisy trials cannot search a wide space, so this one holds only values that often work.
"""

from dataclasses import replace
from typing import Any

from sb3_double_dueling.config import Config
from sb3_double_dueling.config.hyperparams import keyword_arguments
from sb3_double_dueling.experiments.tuning.space import LINEAR, Choices, Space, magnitude, refusals, values_of

_NET = "policy_kwargs.net_arch"
_OPTIMIZER = ("policy_kwargs.optimizer_class", "policy_kwargs.optimizer_kwargs")
#: Multiples of the recipe's value.
_MULTIPLES = {
    "learning_rate": (0.25, 0.5, 1, 2),
    "target_update_interval": (0.25, 0.5, 1, 2, 4),
    "learning_starts": (1, 3),
}
_VALUES: dict[str, tuple[Any, ...]] = {
    "gamma": (0.9, 0.95, 0.98, 0.99, 0.995),
    "n_steps": (1, 3, 5, 10),
    "cut_returns": (),
    "exploration_fraction": (0.1, 0.25, 0.5),
    "exploration_final_eps": (0.02, 0.05, 0.1),
    "exploration_repeat": (1, 10, 40),
    "normalize_observations": (False,),
    "normalize_rewards": (),
    "layer_norm": (),
    "loss": ("huber", "mse"),
    "batch_size": (32, 64),
    _NET: ([64, 64], [256, 256]),
}


def default_space(start: Config) -> Space:
    """What would not work with the start, or would have no effect on it, is left out."""
    own = values_of(start)
    recipe = values_of(_recipe(start, own.get("n_envs") or 1))
    values = {key: [*_multiples(recipe[key], factors)] for key, factors in _MULTIPLES.items()}
    values |= {key: [*others, recipe[key]] for key, others in _VALUES.items()}
    if (steps := own["gradient_steps"]) > 0:
        values["gradient_steps"] = [max(steps // 2, 1), 2 * steps]
    if not recipe[_NET]:  # a CNN, or the user's own policy
        del values[_NET]
    if own["exploration_schedule"] or own["noisy"]:
        del values["exploration_fraction"], values["exploration_final_eps"]
    for key, value, _ in [*refusals(start, values)]:
        values[key].remove(value)
    for key in values.keys() - (_MULTIPLES.keys() - start.hyperparams.keys()):
        values[key].insert(0, own[key])  # but not SB3's defaults for those, which suit millions of steps
    axes = {key: Choices(key, others) for key, others in values.items()}
    axes = {key: axis for key, axis in axes.items() if len(axis.values) > 1}
    # These two are not varied, as a weight decay that suits one optimizer ruins another.
    if not own.keys() & _OPTIMIZER:
        axes |= {key: Choices(key, [recipe[key]]) for key in _OPTIMIZER if key in recipe}
    # Most of the recipe's cost is its size, and much of its gain is not.
    recipe["gradient_steps"] = steps
    small = recipe | {key: own[key] for key in ("batch_size", _NET)}
    return Space(start, axes, [small, recipe])


def _recipe(start: Config, n_envs: int) -> Config:
    """The start, with the recipe's choice for each setting that is to be tuned."""
    kept = {key: value for key, value in start.hyperparams.items() if key not in _MULTIPLES | _VALUES}
    kept["policy_kwargs"] = keyword_arguments("policy_kwargs", kept.get("policy_kwargs"))
    kept["policy_kwargs"].pop("net_arch", None)
    return replace(start, hyperparams=kept | {"recipe": True, "n_envs": n_envs}).resolved()


def _multiples(value: int | str, factors: tuple[float, ...]) -> list[int | str]:
    numbers = [(magnitude(value) or 0) * factor for factor in factors]
    return [f"{LINEAR}{number:g}" if isinstance(value, str) else max(round(number), 1) for number in numbers]
