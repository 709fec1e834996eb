"""Find an env's entry in a preset, a file or a dict."""

import difflib
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec

from sb3_double_dueling.common.suggestions import did_you_mean
from sb3_double_dueling.config.hyperparams import RUN_KEYS
from sb3_double_dueling.config.parsing import read_file
from sb3_double_dueling.presets import ALGOS, PRESETS, RECIPE

_SB3_DEFAULTS = "SB3's defaults"
_RECIPE = "the general recipe"


def find_entry(
    source: str | os.PathLike | Mapping[str, Any] | None, spec: EnvSpec | None, algo: str | None
) -> tuple[dict[str, Any], str | None, str]:
    """The entry for an env, the algorithm if the source names one, and where the entry came from.

    :param source: As for ``load_config``.
    :param spec: The env's spec, or None for an env factory.
    :param algo: The algorithm, if the user chose one.
    """
    if source == RECIPE:
        return {"recipe": True}, None, _RECIPE
    named = source if source in [*ALGOS] else None
    source = (algo or "dddqn") if source is None else source
    content, name = (dict(source), "the given settings") if isinstance(source, Mapping) else _content(source)
    # rl_zoo3's files say which algorithm they are for by their name alone.
    named = content.pop("algo", "ddqrdqn" if re.search("qr[-_]?dqn", name.lower()) else named)
    nested = [key for key, value in content.items() if isinstance(value, Mapping)]
    ids = [key for key in nested if key not in RUN_KEYS and "kwarg" not in str(key)]
    if not ids:
        return content, named, name if content else _SB3_DEFAULTS
    if settings := [key for key in content if key not in ids]:
        raise ValueError(
            f"In {name}, {settings[0]!r} looks like a setting and {ids[0]!r} like an env id. Check the "
            "spelling, and indent every setting beneath its env id."
        )

    wanted = [spec.id] if spec else []
    wanted += ["atari"] if spec and "AtariEnv" in str(spec.entry_point) else []
    wanted += ["minatar"] if spec and spec.namespace == "MinAtar" else []
    for key in [*wanted, "default"]:
        if key in content:
            break
        near = [entry for entry in content if _is_near(str(entry), key)]
        if near and source not in [*PRESETS]:
            raise ValueError(f"{name} has an entry for {near[0]!r}, but none for {key!r}. Rename or add it.")
    else:
        if source in [*ALGOS]:
            return {"recipe": True}, named, _RECIPE
        env, entries = spec.id if spec else "an env factory", ", ".join(map(str, content))
        raise ValueError(f"There is no entry for {env}, and no `default`, in {name}. It has: {entries}.")
    quantiles = {"n_quantiles" in str(content[env]) for env in content if env not in ("default", "atari")}
    if quantiles == {True} and "n_quantiles" not in str(content[key]) and not (algo or named):
        raise ValueError(f"{name} seems to be for QR-DQN, but its entry {key} does not say. Give --algo.")
    return dict(content[key]), named, f"{name}, entry {key}"


def _content(source: str | os.PathLike) -> tuple[dict[str, Any], str]:
    if isinstance(source, str) and source in PRESETS:
        return read_file(PRESETS[source]), f"preset {source}"
    path = Path(source).expanduser()
    if not path.exists() or path.is_dir():
        names = [*PRESETS, RECIPE]
        hint = did_you_mean(source, names) or f" The presets are: {', '.join(names)}."
        raise ValueError(f"{str(source)!r} is neither a file nor a preset.{hint}")
    return read_file(path), path.name


def _is_near(entry: str, wanted: str) -> bool:
    """Whether an entry differs from the wanted one only by a typo, or in case, version or namespace."""
    if entry.startswith("MinAtar/") and not wanted.startswith("MinAtar/"):  # named after Atari's games
        return False
    name, other = (re.sub(r".*[/:]|[\W_]v\d+$|[\W_]", "", text.lower()) for text in (entry, wanted))
    likeness = difflib.SequenceMatcher(None, entry.lower(), wanted.lower()).ratio()
    return name == other or (likeness >= 0.88 and entry not in gym.registry)
