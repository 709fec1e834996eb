"""The calibration plot. It is drawn without pyplot, so no window opens and nothing needs closing."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from sb3_double_dueling.gap.result import GapResult

_BINS = 10
_MAX_POINTS = 2_000


def draw_calibration(
    axes: Axes, predictions: np.ndarray, returns: np.ndarray, colour: str = "tab:blue"
) -> None:
    """Draw predicted (y) against realized (x). Where the line lies above the diagonal, Q overestimates."""
    axes.set(xlabel="Realized discounted return", ylabel="Predicted max Q")
    pairs = np.column_stack([returns, predictions])
    pairs = pairs[np.isfinite(pairs).all(axis=1)]
    if not len(pairs):
        return
    shown = np.linspace(0, len(pairs) - 1, min(len(pairs), _MAX_POINTS)).astype(int)
    axes.plot(*pairs[shown].T, ".", color=colour, markersize=4, alpha=0.25, label="States")
    # Grouped by prediction: grouping by outcome would bend even an exact Q away from the diagonal.
    bins = np.searchsorted(np.quantile(pairs[:, 1], np.linspace(0, 1, _BINS + 1)[1:-1]), pairs[:, 1])
    means = [pairs[bins == index].mean(axis=0) for index in np.unique(bins)]
    axes.plot(*np.transpose(means), ".-", color="black", label="Mean return, by prediction")
    axes.plot(*[(pairs.min(), pairs.max())] * 2, "--", color="gray", linewidth=1, label="No gap")


def calibration_figure(result: GapResult) -> Figure:
    """The calibration plot of one measurement, for ``savefig``."""
    figure = Figure(figsize=(5, 4.6), dpi=100)
    axes = figure.add_axes((0.15, 0.11, 0.81, 0.77))
    low, high = result.interval
    axes.set_title(f"Verdict: {result.verdict}\ngap {result.gap:+.3g} ({low:+.3g} to {high:+.3g})", y=1.0)
    draw_calibration(axes, result.predictions, result.returns)
    if axes.lines:
        axes.legend(loc="upper left" if result.gap < 0 else "lower right", fontsize="small")
    return figure
