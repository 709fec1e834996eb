"""Keeps the observations, rewards and episode ends of an evaluation env those that Q is trained on."""

import inspect
from copy import deepcopy
from typing import Any

import gymnasium as gym
from gymnasium import wrappers
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import VecEnv, VecNormalize, VecTransposeImage, unwrap_vec_normalize

from sb3_double_dueling.common.wrappers import is_time_limit, layers
from sb3_double_dueling.gap.copying import RENDERERS, WHAT_TO_PASS
from sb3_double_dueling.sb3.patches import call_on_env
from sb3_double_dueling.training.preprocessing import NEUTRAL, Preprocessing, has_statistics, unprocessed

_PASSIVE = (Monitor, wrappers.OrderEnforcing, wrappers.PassiveEnvChecker, wrappers.RecordEpisodeStatistics)


def _comparable(value: Any) -> Any:
    """What can be compared of a wrapper's argument: a plain value, or a function's numbers and names."""
    if inspect.isfunction(value):
        code = value.__code__
        captured = [cell.cell_contents for cell in value.__closure__ or ()]
        constants = [*code.co_consts, *captured, *(value.__defaults__ or ())]
        return [constant for constant in constants if isinstance(constant, int | float)], code.co_names
    return value if isinstance(value, int | float | str) else None


def _active_wrappers(env: gym.Env) -> list[tuple[str, dict[str, Any]]]:
    """The name and the arguments of each wrapper that could change what a step returns."""
    found = []
    for layer in layers(env)[:-1]:
        is_passive = isinstance(layer, _PASSIVE + RENDERERS) or type(layer).step is gym.Wrapper.step
        if is_passive or is_time_limit(layer):
            continue
        stored = {name.lstrip("_"): value for name, value in vars(layer).items()}
        stored.update(stored.get("saved_kwargs", {}))
        names = [name for name in inspect.signature(type(layer).__init__).parameters if name in stored]
        arguments = {name: _comparable(stored[name]) for name in names if name not in ("env", "rank", "seed")}
        found.append((type(layer).__name__, arguments))
    return found


def check_same_wrappers(venv: VecEnv, training_env: VecEnv) -> None:
    """Refuse an env whose Gymnasium wrappers differ from the training env's in a way that could matter."""
    ours, theirs = (call_on_env(env, 0, _active_wrappers) or [] for env in (venv, training_env))
    if ours == theirs:
        return
    our_names, their_names = ([name for name, _ in found] for found in (ours, theirs))
    if our_names == their_names:
        name = next(mine[0] for mine, other in zip(ours, theirs, strict=True) if mine != other)
        cause = f"The evaluation env's {name} has other arguments than the training env's"
    else:
        cause = f"The evaluation env has the wrappers {our_names} and the training env {their_names}"
    raise ValueError(
        f"{cause}, so its returns may not be in the units that Q is trained in. Wrap both alike, or pass no "
        "env to measure on a copy of the training env. If the difference is harmless, pass "
        "check_wrappers=False."
    )


def _vec_wrappers(venv: VecEnv) -> list[str]:
    kinds = map(type, layers(venv)[:-1])
    return [kind.__name__ for kind in kinds if kind not in (*NEUTRAL, VecTransposeImage)]


def preprocessing_for(model: Any, venv: VecEnv) -> Preprocessing:
    """The model's preprocessing, completed from ``venv`` if it has no training env to say better."""
    if (training_env := getattr(model, "env", None)) is not None:
        ours, theirs = _vec_wrappers(venv), _vec_wrappers(training_env)
        # The agent makes up for stock wrappers that are missing, but not for those beneath a custom one.
        fixed, expected = (_vec_wrappers(unprocessed(env)) for env in (venv, training_env))
        if set(ours) - set(theirs) or fixed != expected:
            raise ValueError(
                f"The evaluation env has the Vec wrappers {ours} and the training env {theirs}, so its "
                "returns may not be in the units that Q is trained in. Wrap both alike."
            )
        return Preprocessing.of_model(model)
    normalizer = unwrap_vec_normalize(venv)
    try:
        steps = Preprocessing.of_model(model)
    except ValueError:  # its file lacks the statistics
        if normalizer is None:
            raise
        steps = Preprocessing()
    if steps.statistics is None and normalizer is not None and not has_statistics(normalizer):
        raise ValueError(
            "The evaluation env's VecNormalize has no statistics, and neither has the model. Load those of "
            "training with VecNormalize.load(path, venv)."
        )
    steps = steps.completed_by(Preprocessing.of(venv))
    return steps.scaling_rewards(getattr(model, "learns_scaled_rewards", None))


def rewrap(base: VecEnv, template: VecEnv, steps: Preprocessing, is_in_use: bool) -> VecEnv:
    """
    Wrap ``base`` in twins of the Vec wrappers of ``template``, with frozen statistics from ``steps``.

    :param is_in_use: Whether training steps the template, whose state the twins must then not share
    """
    for layer in reversed(layers(template)[:-1]):
        if isinstance(layer, VecNormalize) and (twin := steps.normalizer()) is not None:
            twin.set_venv(base)
            base, twin.training = twin, False
        elif type(layer) not in NEUTRAL:
            shared = {id(layer.venv): base, id(layer.class_attributes): layer.class_attributes}
            try:
                state = deepcopy(vars(layer), shared) if is_in_use else vars(layer) | {"venv": base}
            except Exception as error:
                raise ValueError(
                    f"The env's {type(layer).__name__} cannot be copied. {WHAT_TO_PASS}"
                ) from error
            base = object.__new__(type(layer))
            vars(base).update(state)
    return base
