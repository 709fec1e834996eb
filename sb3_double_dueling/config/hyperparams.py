"""Turn the entries of an rl_zoo3-style file into constructor arguments, which ``RULES`` checks."""

from collections.abc import Callable, Mapping
from typing import Any

from gymnasium.envs.registration import EnvSpec, load_env_creator
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import VecNormalize

from sb3_double_dueling.common.rules import count
from sb3_double_dueling.common.suggestions import check_names
from sb3_double_dueling.config.names import import_object, parameters
from sb3_double_dueling.config.parsing import as_meant, evaluate, kinds_of
from sb3_double_dueling.networks import NetworkOptions
from sb3_double_dueling.presets import ALGOS
from sb3_double_dueling.training.settings import RULES

# The keys that are not arguments of the model. All but `recipe` are rl_zoo3's.
COUNT_KEYS = ("n_timesteps", "n_envs", "frame_stack")
CLASS_KEYS = ("env_wrapper", "vec_env_wrapper", "callback")
RECEIVERS = {"normalize": VecNormalize, "monitor_kwargs": Monitor}
RUN_KEYS = {*COUNT_KEYS, *CLASS_KEYS, *RECEIVERS, "env_kwargs", "recipe"}
#: The model's option for each switch of ``VecNormalize``.
NORMALIZE_OPTIONS = {"norm_obs": "normalize_observations", "norm_reward": "normalize_rewards"}


def keyword_arguments(name: str, value: Any) -> dict[str, Any]:
    """A mapping, or text like ``dict(a=1)``, as a new dict."""
    value = evaluate(value) if isinstance(value, str) and not value.isidentifier() else value
    if value is None or (name == "normalize" and isinstance(value, bool)):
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


def merged(entry: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """``entry`` with some keys replaced. A ``normalize`` becomes the model's options if they can say it."""
    entry = dict(entry)
    for name, value in overrides.items():
        outer, dot, inner = str(name).partition(".")
        before = entry.get(outer)
        if outer == "normalize":
            switches = {key: entry.pop(option, False) for key, option in NORMALIZE_OPTIONS.items()}
            before = switches if any(switches.values()) else before
        entry[outer] = merged(keyword_arguments(outer, before), {inner: value}) if dot else value
        if outer == "normalize":
            off = dict.fromkeys(NORMALIZE_OPTIONS.values(), False)  # or the recipe would switch them on
            entry |= _normalization(entry.pop(outer)) or (off if entry.get("recipe") else {})
    return entry


def _normalization(value: Any) -> dict[str, Any]:
    kinds = kinds_of(VecNormalize) if isinstance(value, dict) else {"bool", "str"}
    value = as_meant("normalize", value, kinds)
    if (kwargs := keyword_arguments("normalize", value)).keys() - NORMALIZE_OPTIONS.keys():
        return {"normalize": kwargs}
    options = {option: bool(kwargs.get(key, True)) for key, option in NORMALIZE_OPTIONS.items()}
    return {} if value in (None, False) else options


def read_text(entry: dict[str, Any], algo: str, env: EnvSpec | Callable | None) -> dict[str, Any]:
    """``entry`` with each text read as the type that its parameter takes."""
    make: Any = env.entry_point if isinstance(env, EnvSpec) else env
    model = import_object(ALGOS[algo])
    kinds = kinds_of(model) | {key: {"int"} for key in COUNT_KEYS} | {"recipe": {"bool"}}
    kinds["policy_kwargs"] = kinds_of(model.policy_aliases["MlpPolicy"]) | kinds_of(NetworkOptions)
    kinds["monitor_kwargs"], kinds["replay_buffer_kwargs"] = kinds_of(Monitor), kinds_of(ReplayBuffer)
    if entry.get("env_kwargs"):
        kinds["env_kwargs"] = kinds_of(load_env_creator(make) if isinstance(make, str) else make)
    for key in CLASS_KEYS:
        paths = [path for item in as_list(entry.get(key)) if isinstance(item, dict) for path in item]
        kinds[key] = {path: kinds_of(constructors(key, path)[0][0]) for path in paths if "." in str(path)}
    return as_meant("", entry, kinds)


def argument(name: str, value: Any) -> Any:
    if name.endswith("_kwargs"):
        return {key: argument(str(key), item) for key, item in keyword_arguments(name, value).items()}
    if not isinstance(value, str):  # SB3's own two counts are no settings, so RULES does not have them
        return count(0).check(name, value) if name in ("verbose", "stats_window_size") else value
    if value.startswith("lin_") and name in RULES:
        return evaluate(f"LinearSchedule({value.removeprefix('lin_')}, 0.0, 1.0)")
    is_class = name.endswith(("_class", "_fn")) or (name == "policy" and "." in value)
    return evaluate(value) if is_class or (name in RULES and value.endswith((")", "]"))) else value


def model_arguments(algo: str, hyperparams: Mapping[str, Any]) -> dict[str, Any]:
    """The model's constructor arguments among ``hyperparams``, checked and converted."""
    known = parameters(import_object(ALGOS[algo])).keys() - {"env", "seed", "_init_setup_model"}
    if "seed" in hyperparams:
        raise ValueError("The seed is not a hyperparameter: remove it, and give it to the command instead.")
    check_names(hyperparams, RUN_KEYS | known, "hyperparameter")
    arguments = {key: argument(key, value) for key, value in hyperparams.items() if key in known}
    arguments |= {key: RULES[key].check(key, value) for key, value in arguments.items() if key in RULES}
    policy, aliases = arguments.get("policy", "MlpPolicy"), import_object(ALGOS[algo]).policy_aliases
    if not isinstance(policy, type):
        check_names([policy], aliases, "policy")
    options = parameters(aliases.get(policy, policy)) | parameters(NetworkOptions)
    check_names(arguments.get("policy_kwargs", {}), options, f"key in {algo}'s policy_kwargs")
    return arguments
