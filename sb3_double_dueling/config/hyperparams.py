"""Check the entries of an rl_zoo3-style file and turn them into constructor arguments."""

import numbers
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

from sb3_double_dueling.common.suggestions import check_names
from sb3_double_dueling.config.names import import_object, parameters
from sb3_double_dueling.config.parsing import evaluate
from sb3_double_dueling.schedules import ExponentialSchedule

ALGOS = {
    "dddqn": "sb3_double_dueling.dqn.DoubleDuelingDQN",
    "ddqrdqn": "sb3_double_dueling.qrdqn.DoubleDuelingQRDQN",
}
# rl_zoo3's keys that are not arguments of the model.
RUN_KEYS = frozenset(
    {"n_timesteps", "n_envs", "frame_stack", "normalize", "callback"}
    | {"env_kwargs", "monitor_kwargs", "env_wrapper", "vec_env_wrapper"}
)


@cache
def _model_parameters(algo: str) -> dict[str, Any]:
    found = parameters(import_object(ALGOS[algo]))
    return {
        name: p.annotation for name, p in found.items() if name not in ("env", "seed", "_init_setup_model")
    }


def _is_number(value: Any) -> bool:
    return (
        isinstance(value, numbers.Real) and not isinstance(value, bool) and abs(float(value)) < float("inf")
    )


def count(name: str, value: Any, minimum: int = 1) -> int:
    """``value`` as an int, so that 1e5 is a valid size."""
    if not _is_number(value) or value != int(value) or value < minimum:
        raise ValueError(f"{name} must be a whole number of at least {minimum}, not {value!r}.")
    return int(value)


def keyword_arguments(name: str, value: Any) -> dict[str, Any]:
    """A mapping, or text like ``dict(a=1)``, as a new dict."""
    value = evaluate(value) if isinstance(value, str) else value
    if value is None:
        return {}
    if not isinstance(value, Mapping):
        raise ValueError(f"{name} must be a mapping or text like dict(key=1), not {value!r}.")
    return dict(value)


def constructors(name: str, entries: Any) -> list[tuple[Callable, dict[str, Any]]]:
    """Wrappers or callbacks with their arguments. Each entry is ``path`` or ``{path: arguments}``."""
    found = []
    for entry in as_list(entries):
        if isinstance(entry, Mapping) and len(entry) != 1:
            raise ValueError(f"{name}: indent a class's arguments beneath its name, in {entry!r}.")
        target, kwargs = next(iter(entry.items())) if isinstance(entry, Mapping) else (entry, None)
        target = import_object(target) if isinstance(target, str) else target
        if not callable(target):
            raise ValueError(f"{name} must name classes, not {entry!r}.")
        found.append((target, keyword_arguments(name, kwargs)))
    return found


def as_list(value: Any) -> list:
    return [] if value is None else list(value) if isinstance(value, (list, tuple)) else [value]


def _schedule(name: str, value: Any) -> Any:
    if isinstance(value, str) and value.startswith("lin_"):
        value = f"LinearSchedule({value.removeprefix('lin_')}, 0.0, 1.0)"
    schedule = evaluate(value) if isinstance(value, str) else value
    if name == "exploration_schedule" and isinstance(schedule, ExponentialSchedule):
        return schedule
    if isinstance(schedule, type) or not (callable(schedule) or (_is_number(schedule) and schedule >= 0)):
        raise ValueError(f"{name} must be a number such as 1e-4, lin_1e-4 or a schedule, not {value!r}.")
    return schedule


def _argument(name: str, value: Any, annotation: Any) -> Any:
    if name == "learning_rate" or (name.endswith("_schedule") and value is not None):
        return _schedule(name, value)
    if name.endswith("_kwargs"):
        inner = keyword_arguments(name, value)
        return {key: _argument(str(key), item, None) for key, item in inner.items()}
    if isinstance(value, str) and (name.endswith(("_class", "_fn")) or (name == "policy" and "." in value)):
        return evaluate(value)
    if name == "train_freq":
        value = evaluate(value) if isinstance(value, str) else value
        if isinstance(value, (list, tuple)) and len(value) == 2:
            check_names(value[1:], ("step", "episode"), "unit of train_freq")
            return count(name, value[0]), value[1]
        return count(name, value)
    if annotation is int:
        return count(
            name, value, minimum={"gradient_steps": -1, "learning_starts": 0, "verbose": 0}.get(name, 1)
        )
    if (annotation is float or (annotation == float | None and value is not None)) and not _is_number(value):
        raise ValueError(f"{name} must be a number such as 0.99 or 1e-4, not {value!r}.")
    if annotation is bool and not isinstance(value, bool):
        raise ValueError(f"{name} must be true or false, not {value!r}.")
    return value


def model_arguments(algo: str, hyperparams: Mapping[str, Any]) -> dict[str, Any]:
    """The model's constructor arguments among ``hyperparams``, checked and converted."""
    known = _model_parameters(algo)
    if "seed" in hyperparams:
        raise ValueError("The seed is not a hyperparameter: remove it, and give it to the command instead.")
    check_names(hyperparams, RUN_KEYS | known.keys(), "hyperparameter")
    arguments = {key: _argument(key, value, known[key]) for key, value in hyperparams.items() if key in known}

    policies = import_object(ALGOS[algo]).policy_aliases
    policy = arguments.get("policy", "MlpPolicy")
    if not isinstance(policy, type):
        check_names([policy], policies, "policy")
        policy = policies[policy]
    check_names(arguments.get("policy_kwargs", {}), parameters(policy), f"key in {algo}'s policy_kwargs")
    return arguments
