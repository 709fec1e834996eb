"""What a value may be. Python arguments, YAML files and command lines are all checked with these."""

import math
from collections.abc import Callable
from numbers import Real
from typing import Any, NamedTuple

import numpy as np


class Rule(NamedTuple):
    """A test, what it expects in words, and the form that a value takes once it has passed."""

    accepts: Callable[[Any], bool]
    expected: str
    convert: Callable[[Any], Any] = lambda value: value

    def check(self, name: str, value: Any) -> Any:
        """``value`` in its proper form, or a ValueError that names the setting."""
        if not self.accepts(value):
            raise ValueError(f"{name} must be {self.expected}, not {value!r}.")
        return self.convert(value)

    def or_else(self, other: Callable[[Any], bool], expected: str) -> "Rule":
        """This rule, which also lets through what ``other`` accepts."""
        return Rule(
            lambda value: other(value) or self.accepts(value),
            f"{self.expected}, {expected}",
            lambda value: value if other(value) else self.convert(value),
        )


def real(low: float, high: float = math.inf) -> Rule:
    """A finite number within limits."""

    def accepts(value: Any) -> bool:
        is_number = isinstance(value, Real) and not isinstance(value, bool)
        return is_number and low <= value <= high and value != math.inf

    limits = f"from {low} to {high:,}" if high < math.inf else f"of at least {low}"
    return Rule(accepts, f"a number {limits}")


def count(low: int, high: float = math.inf) -> Rule:
    """A whole number within limits, which may be written like 1e5."""
    within = real(low, high)
    expected = within.expected.replace("a number", "a whole number")
    return Rule(lambda value: within.accepts(value) and value == int(value), expected, int)


SWITCH = Rule(lambda value: isinstance(value, bool | np.bool_), "True or False", bool)
FRACTION = real(0, 1)


def as_flags(masks: Any, n_actions: int) -> np.ndarray:
    """Action masks as booleans, with the actions on the last axis."""
    array = np.asarray(masks)
    if array.shape[-1:] != (n_actions,):
        raise ValueError(
            f"An action mask of shape {array.shape} does not fit {n_actions} actions. "
            "Give one True or False per action."
        )
    flags = array.astype(bool, copy=False)
    if flags is not array and not (flags == array).all():
        raise ValueError(
            f"An action mask holds {array[flags != array].tolist()[0]!r}. Give True or 1 for each legal "
            "action, and False or 0 for the others: not values to add to Q, and not a list of actions."
        )
    return flags
