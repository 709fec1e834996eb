"""The settings that a search varies, and the values that each may take."""

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing, suppress
from dataclasses import dataclass
from itertools import islice
from numbers import Real
from pathlib import Path
from typing import Any

from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution

from sb3_double_dueling.common.rules import SWITCH, real
from sb3_double_dueling.common.suggestions import check_names
from sb3_double_dueling.config import Config
from sb3_double_dueling.config.describe import describe
from sb3_double_dueling.config.hyperparams import RUN_KEYS, argument, keyword_arguments
from sb3_double_dueling.config.names import parameters
from sb3_double_dueling.config.parsing import as_meant, kinds_of, read_file
from sb3_double_dueling.experiments.arms import IGNORED, MAX_LEVELS, Arm
from sb3_double_dueling.training.population import SCALARS

#: What was drawn for each setting: a place in its list, or a number in its range.
Draw = dict[str, Any]
LINEAR = "lin_"
_FORMS = "a list such as [0.9, 0.99], or a range such as {low: 1e-4, high: 1e-2, log: true}"
#: The kinds of a key whose type is unknown, so that text like "1e-3" is read as a number.
_ANY = {"int", "float", "str"}
_FIXED = {
    **dict.fromkeys(("n_timesteps", "env_kwargs"), "it changes the task, so scores could not be compared"),
    **dict.fromkeys(("algo", "preset", "recipe"), "it selects the starting settings. Use compare for that"),
    **dict.fromkeys((*IGNORED, "device"), "it changes no result"),
}


def magnitude(value: object) -> float | None:
    """The number in a value like 64 or "lin_1e-3", if it is of that kind."""
    with suppress(ValueError):
        if isinstance(value, str) and value.startswith(LINEAR):
            return float(value.removeprefix(LINEAR))
    return float(value) if isinstance(value, Real) and not isinstance(value, bool) else None


def is_same(key: str, one: object, other: object) -> bool:
    """Whether two values of a setting mean the same, as "lin_1e-3" and "lin_0.001" do."""
    first, second = (argument(key.rpartition(".")[2], value) for value in (one, other))
    return first is second or (describe(first) == describe(second) and "<lambda>" not in str(describe(first)))


class Choices:
    """Distinct values. Numbers are put in order, so that a trial also tells about its neighbours."""

    def __init__(self, key: str, values: Iterable[object]) -> None:
        self.key = key
        self.values: list[Any] = []
        for value in values:
            if self.find(value) is None:
                self.values.append(value)
        places = range(len(self.values))
        self.distribution: BaseDistribution = CategoricalDistribution(places)
        if None not in map(magnitude, self.values):
            self.values.sort(key=magnitude)  # type: ignore[arg-type]
            self.distribution = IntDistribution(0, places[-1])

    def value(self, drawn: int) -> Any:
        return self.values[drawn]

    def find(self, value: object) -> int | None:
        return next((place for place, own in enumerate(self.values) if is_same(self.key, own, value)), None)

    def rounded(self, drawn: int) -> int:
        return drawn

    def to_record(self) -> Any:
        return describe(self.values)


@dataclass(frozen=True)
class Range:
    """Numbers, or with ``is_linear`` the first values of schedules that fall to 0."""

    distribution: IntDistribution | FloatDistribution
    is_linear: bool

    @property
    def values(self) -> list[Any]:
        """The ends."""
        return [self.value(self.distribution.low), self.value(self.distribution.high)]

    def value(self, drawn: float) -> Any:
        return f"{LINEAR}{drawn}" if self.is_linear else drawn

    def find(self, value: object) -> float | None:
        number, kind = magnitude(value), type(self.distribution.low)
        if number is None or isinstance(value, str) != self.is_linear or kind(number) != number:
            return None
        return kind(number) if self.distribution.low <= number <= self.distribution.high else None

    def rounded(self, drawn: float) -> float:
        """Four digits are easier to read, and no search can tell more apart."""
        short = drawn if isinstance(drawn, int) else float(f"{drawn:.4g}")
        return min(max(short, self.distribution.low), self.distribution.high)

    def to_record(self) -> Any:
        return "{} to {}".format(*self.values) + " (log)" * self.distribution.log


class Space:
    """
    :param start: The settings that each trial's go over, with the recipe's written out.
    :param guesses: Values that are worth trying first.
    """

    def __init__(
        self, start: Config, axes: Mapping[str, Choices | Range], guesses: Iterable[Mapping[str, Any]] = ()
    ) -> None:
        self.start, self.axes, self.start_values = start, axes, values_of(start)
        #: The start's lacks each setting whose value lies outside the space.
        self.guesses = [self._find(self.start_values), *map(self._find, guesses)]

    def _find(self, values: Mapping[str, Any]) -> Draw:
        found = {key: axis.find(values[key]) for key, axis in self.axes.items() if key in values}
        return {key: drawn for key, drawn in found.items() if drawn is not None}

    def settings(self, draw: Draw) -> dict[str, Any]:
        return {key: self.axes[key].value(drawn) for key, drawn in draw.items()}

    def changes(self, draw: Draw) -> dict[str, Any]:
        """The settings in which a draw differs from the start."""
        return self.settings({key: drawn for key, drawn in draw.items() if self.guesses[0].get(key) != drawn})

    def config(self, draw: Draw) -> Config:
        return self.start.updated(self.settings(draw))


def shapes(draw: Draw) -> Draw:
    """The part of a draw that the members of one population share."""
    return {key: draw[key] for key in sorted(draw.keys() - SCALARS)}


def values_of(config: Config) -> dict[str, Any]:
    """Each setting as a space would name it, with the defaults of those that the config leaves open."""
    values = {name: each.default for name, each in parameters(config.model_class).items()}
    with closing(config.make_env(0)) as env:
        network = {"net_arch": getattr(Arm(config).make_model(env, 0).policy, "net_arch", None)}
    network |= keyword_arguments("policy_kwargs", config.hyperparams.get("policy_kwargs"))
    return values | config.hyperparams | _dotted(network, "policy_kwargs.", with_dicts=True)


def _dotted(settings: Mapping[str, Any], prefix: str = "", with_dicts: bool = False) -> dict[str, Any]:
    """What lies in dicts of arguments, under keys like ``policy_kwargs.net_arch``."""
    found: dict[str, Any] = {}
    for key, value in settings.items():
        name = f"{prefix}{key}"
        is_dict = name.endswith("_kwargs") and isinstance(value, Mapping) and bool(value)
        found |= _dotted(value, f"{name}.", with_dicts) if is_dict else {}
        found |= {name: value} if with_dicts or not is_dict else {}
    return found


def refusals(start: Config, values: Mapping[str, Iterable[Any]]) -> Iterator[tuple[str, Any, ValueError]]:
    """Each value with which the start's model cannot be built, and why."""
    pairs = [(key, value) for key, own in values.items() for value in own]
    of_env = [pair for pair in pairs if pair[0].partition(".")[0] in RUN_KEYS]
    for key, value in of_env:
        try:
            with closing((config := start.updated({key: value})).make_env(0)) as env:
                Arm(config).make_model(env, 0)
        except ValueError as error:
            yield key, value, error
    with closing(start.make_env(0)) as env:  # once, as an env may be slow to make
        for key, value in (pair for pair in pairs if pair[0].partition(".")[0] not in RUN_KEYS):
            try:
                Arm(start.updated({key: value})).make_model(env, 0)
            except ValueError as error:
                yield key, value, error


def read_space(start: Config, source: Mapping[str, Any] | str | os.PathLike) -> Space:
    """A user's space, from a dict or a YAML file. Bad input raises a ValueError."""
    if isinstance(source, str | os.PathLike):
        if not (path := Path(source).expanduser()).is_file():
            raise ValueError(f"The space {source} is not a file.")
        source = read_file(path)
    if not isinstance(source, Mapping) or not source:
        raise ValueError(f"A space is a dict or a YAML file that gives each setting {_FORMS}.")
    # Of an inner key, like an optimizer's weight_decay, only the starting value tells the type.
    axes, floats = {}, {key: {"float"} for key, value in values_of(start).items() if type(value) is float}
    kinds = floats | kinds_of(start.model_class)
    for key, given in _dotted(source).items():
        if reason := _FIXED.get(key.partition(".")[0]):
            raise ValueError(f"{key} cannot be tuned: {reason}.")
        axes[key] = _axis(key, given, set(kinds.get(key, ())))
    for key, value, error in refusals(start, {key: axis.values for key, axis in axes.items()}):
        raise ValueError(f"The space's {key}={describe(value)} cannot be used. {error}") from error
    space = Space(start, axes)
    if all(len(axis.values) == 1 and key in space.guesses[0] for key, axis in axes.items()):
        raise ValueError("The search space holds only the starting values. Add others.")
    return space


def _axis(key: str, given: Any, kinds: set[str]) -> Choices | Range:
    if isinstance(given, Mapping):
        return _range(key, given, kinds)
    is_pair = isinstance(given, tuple) and len(given) == 2  # it could mean either form
    if is_pair or isinstance(given, str) or not isinstance(given, Iterable):
        raise ValueError(f"In the space, {key} needs {_FORMS}, not {given!r:.100}.")
    if not 0 < len(values := [*islice(given, MAX_LEVELS + 1)]) <= MAX_LEVELS:
        raise ValueError(f"In the space, {key} needs 1 to {MAX_LEVELS} values, or a range.")
    return Choices(key, as_meant(key, values, kinds or _ANY))


def _range(key: str, given: Mapping[str, Any], kinds: set[str]) -> Range:
    check_names(given, ("low", "high", "log"), f"key in the range of {key}")
    ends = as_meant(key, [given.get("low"), given.get("high")], kinds or _ANY)
    is_log = SWITCH.check(f"log in the range of {key}", as_meant("log", given.get("log", False), {"bool"}))
    low, high = map(magnitude, ends)
    if low is not None and low == high:
        raise ValueError(f"The range of {key} holds one value. Widen it, or write {key}: [{ends[0]}].")
    if low is None or high is None or not real(0).accepts(high - low):
        raise ValueError(f"The range of {key} needs numbers low and high, with low the smaller, not {ends}.")
    if (is_linear := isinstance(ends[0], str)) != isinstance(ends[1], str):
        raise ValueError(f"In the range of {key}, begin both ends with {LINEAR} or neither, not {ends}.")
    if is_log and low <= 0:
        raise ValueError(f"With log, the range of {key} must begin above 0.")
    is_whole = "float" not in kinds if kinds else all(isinstance(end, int) for end in ends)
    if is_whole and low.is_integer() and high.is_integer():
        return Range(IntDistribution(int(low), int(high), is_log), is_linear)
    return Range(FloatDistribution(low, high, is_log), is_linear)
