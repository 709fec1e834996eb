"""Numbers as people read them."""

import math


def number(value: float, sign: str = "-") -> str:
    """Three significant digits, and no exponent for large values."""
    if not math.isfinite(value):
        return "n/a"
    if abs(value) < 1e-8:
        return "0"
    return f"{value:{sign},.0f}" if abs(value) >= 999.5 else f"{value:{sign}.3g}"


def with_interval(estimate: float, low: float, high: float, sign: str = "-") -> str:
    interval = f" ({number(low, sign)} to {number(high, sign)})" if math.isfinite(low) else ""
    return number(estimate, sign) + interval
