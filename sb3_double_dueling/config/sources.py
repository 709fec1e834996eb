"""Find an env's entry in a preset, a file or a dict."""

import difflib
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec

from sb3_double_dueling import presets
from sb3_double_dueling.common.suggestions import did_you_mean
from sb3_double_dueling.config.hyperparams import ALGOS, RUN_KEYS
from sb3_double_dueling.config.parsing import read_file

PRESETS = Path(presets.__file__).parent
_SB3_DEFAULTS = "SB3's defaults"


def find_entry(
    source: str | os.PathLike | Mapping[str, Any] | None, spec: EnvSpec | None, default_preset: str
) -> tuple[dict[str, Any], str | None, str]:
    """The entry for an env, the algorithm if the source names one, and where the entry came from.

    :param source: As for ``load_config``.
    :param spec: The env's spec, or None for an env factory.
    :param default_preset: The preset to look in if there is no source.
    """
    if source is None:
        content = read_file(PRESETS / f"{default_preset}.yml")
        key = _find_key(content, spec)
        if key is None:
            return {}, None, _SB3_DEFAULTS
        return dict(content[key]), None, f"preset {default_preset}, entry {key}"

    content, name = (dict(source), "the given settings") if isinstance(source, Mapping) else _read(source)
    algo = content.pop("algo", source if isinstance(source, str) and source in ALGOS else None)
    settings = [key for key, value in content.items() if _is_setting(key, value)]
    if len(settings) == len(content):
        return content, algo, name if content else _SB3_DEFAULTS
    if settings:
        other = next(key for key in content if key not in settings)
        raise ValueError(
            f"In {name}, {settings[0]!r} looks like a setting and {other!r} like an env id. Check the "
            "spelling, and indent every setting beneath its env id."
        )

    key = _find_key(content, spec)
    if spec and key != spec.id:
        # A misspelt or outdated id must not quietly fall through to `default`.
        unregistered = [str(entry) for entry in content if entry not in gym.registry]
        for near in difflib.get_close_matches(spec.id, unregistered, n=1, cutoff=0.88):
            raise ValueError(
                f"Found an entry for {near!r} in {name}, but none for {spec.id!r}. Rename or add it."
            )
    if key is None:
        wanted = spec.id if spec else "an env factory"
        entries = ", ".join(map(str, content))
        raise ValueError(f"There is no entry for {wanted}, and no `default`, in {name}. It has: {entries}.")
    return dict(content[key]), algo, f"{name}, entry {key}"


def shipped_presets() -> dict[str, Path]:
    """The file of each preset, by its name."""
    return {path.stem: path for path in sorted(PRESETS.glob("*.yml"))}


def _read(source: str | os.PathLike) -> tuple[dict[str, Any], str]:
    shipped = shipped_presets()
    if isinstance(source, str) and source in shipped:
        return read_file(shipped[source]), f"preset {source}"
    path = Path(source).expanduser()
    if not path.exists() or path.is_dir():
        hint = did_you_mean(source, shipped) or f" The presets are: {', '.join(shipped)}."
        raise ValueError(f"{str(source)!r} is neither a file nor a preset.{hint}")
    return read_file(path), path.name


def _is_setting(key: Any, value: Any) -> bool:
    return not isinstance(value, Mapping) or key in RUN_KEYS or "kwarg" in str(key)


def _find_key(content: Mapping[str, Any], spec: EnvSpec | None) -> str | None:
    keys = [spec.id] if spec else []
    if spec and "AtariEnv" in str(spec.entry_point):
        keys.append("atari")
    if spec and spec.namespace == "MinAtar":
        keys.append("minatar")
    return next((key for key in [*keys, "default"] if key in content), None)
