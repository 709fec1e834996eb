"""Errors that suggest what a misspelt name was meant to be."""

import difflib
from collections.abc import Iterable
from typing import Any


def did_you_mean(word: Any, choices: Iterable[str]) -> str:
    """A sentence that suggests the closest choice, or nothing if none is close."""
    by_lower_case = {choice.lower(): choice for choice in choices}
    close = difflib.get_close_matches(str(word).lower(), by_lower_case, n=1)
    return f" Did you mean {by_lower_case[close[0]]!r}?" if close else ""


def check_names(names: Iterable[Any], known: Iterable[str], what: str) -> None:
    """Raise a ValueError for the first of ``names`` that is not ``known``."""
    known = sorted(known)
    for name in names:
        if name not in known:
            hint = did_you_mean(name, known) or f" Choose from: {', '.join(known) or '(none)'}."
            raise ValueError(f"Unknown {what} {name!r}.{hint}")
