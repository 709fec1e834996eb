"""Telling whether an env and its settings are still those that a study's runs were made with.

A seeded trial shows what the env does. It cannot see a long time limit or the last rows of a table, so
runs are reused unasked only if the contents of the env and of the settings are unchanged too.
"""

import hashlib
import time
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path
from typing import Any, TypedDict

import joblib

from sb3_double_dueling.common.rng import CPU, private_rngs
from sb3_double_dueling.config import Config
from sb3_double_dueling.config.hyperparams import constructors, model_arguments
from sb3_double_dueling.experiments.arms import Arm
from sb3_double_dueling.experiments.contents import Contents
from sb3_double_dueling.gap.trials import random_play

_SHORT_TRIAL, _STEPS, _SECONDS = 16, 1024, 1.0


class Fingerprint(TypedDict):
    #: Digests of all that the env returned up to steps 0, 1, 2, 4, 8 and so on. None if it is not repeatable.
    trial: list[str] | None
    #: A digest of each part of the contents. None for one that changes by itself, like a counter.
    parts: dict[str, str | None]
    unreadable: list[str]


def trial(config: Config, steps: int = _STEPS, contents: Contents | None = None) -> list[str]:
    """Read a new env into ``contents``, and play seeded random actions for a while."""
    digests, running = [], hashlib.sha256()
    with private_rngs(0, CPU), closing(config.make_env(0, n_envs=1)) as env:
        play = (b"".join(part.tobytes() for part in step) for step in random_play(env, 0))
        with suppress(Exception):  # the runs report an env's errors
            running.update(next(play))
        if contents:
            contents.read(env)
        deadline = time.monotonic() + _SECONDS
        with suppress(Exception):
            for step in range(steps + 1):
                if step.bit_count() < 2:
                    digests.append(running.hexdigest()[:12])
                if step >= _SHORT_TRIAL and time.monotonic() > deadline:
                    break
                running.update(next(play))
    return digests


def fingerprint(arm: Arm, metrics: Callable | None) -> Fingerprint:
    config, own = arm.config, arm.arguments | {"algo": arm.cls}
    first, second, measuring = Contents(), Contents(), Contents()
    trials = [trial(config, contents=each) for each in (first, second)]
    for each in (first, second):
        for name, value in (model_arguments(config.algo, config.hyperparams) | own).items():
            each.add(name, value)
        each.add("callback", constructors("callback", config.hyperparams.get("callback")))
    measuring.read(metrics)  # only its code counts: its data is what it records
    steady = {name: _steady(data, second.parts.get(name)) for name, data in first.parts.items()}
    steady |= {f"metrics' {name}": data for name, data in measuring.parts.items() if name.endswith("()")}
    parts = {name: joblib.hash(x)[:12] if x and None not in x else None for name, x in steady.items()}
    repeatable = trials[0] if agree(*trials) else None
    return Fingerprint(trial=repeatable, parts=parts, unreadable=sorted(first.unreadable))


def agree(trial: list[str] | None, other: list[str] | None) -> bool:
    """Whether nothing tells two trials apart, for as long as both went on."""
    return all(one == two for one, two in zip(trial or (), other or (), strict=False))


def _changed(old: Fingerprint, new: Fingerprint) -> str:
    """The first few parts that differ."""
    before, now = old["parts"], new["parts"]
    pairs = {name: {before.get(name, ""), now.get(name, "")} for name in before | now}
    return ", ".join([name for name, pair in pairs.items() if len(pair) > 1 and None not in pair][:4])


def check_unchanged(old: Fingerprint, new: Fingerprint | None, folder: Path, resume: bool) -> None:
    """Refuse to add runs to those that were made with ``old``. ``resume`` overrules all but proof."""
    if new is None:
        doubt = "it shares no arm with this one"
    elif changed := _changed(old, new):
        # With unchanged contents, another trial may mean no more than another machine's rounding.
        if not agree(old["trial"], new["trial"]):
            raise ValueError(f"{folder} holds runs of another env ({changed} changed). Choose a new folder.")
        doubt = f"{changed} changed"
    elif new["unreadable"]:
        doubt = f"{new['unreadable'][0]} is opaque"
    elif not (old["trial"] and new["trial"] and agree(old["trial"], new["trial"])):
        doubt = "the env does not repeat itself with the same seed"
    else:
        return
    if not resume:
        raise ValueError(
            f"{folder} may hold runs of another experiment: {doubt}. Choose another folder, or add "
            "--resume (resume=True) to reuse those runs all the same."
        )


def check_still_same(first: Fingerprint, arm: Arm, metrics: Callable | None) -> None:
    """Refuse to start a run if there is proof that its env is not that of the study's start."""
    if agree(first["trial"], trial(arm.config, _SHORT_TRIAL)):
        return
    if changed := _changed(first, fingerprint(arm, metrics)):
        raise ValueError(
            f"This env is not the one that the study began with: {changed} changed, or differs in this "
            "process. If it follows the order of a set, sort that or set PYTHONHASHSEED=0. If the "
            "difference does not matter, add --resume (resume=True)."
        )


def _steady(one: Any, two: Any) -> Any:
    """What two readings have in common."""
    if isinstance(one, dict) and isinstance(two, dict) and one.keys() == two.keys():
        return {key: _steady(one[key], two[key]) for key in one}
    if isinstance(one, list) and isinstance(two, list) and len(one) == len(two):
        return [*map(_steady, one, two)]
    return one if one == two else None
