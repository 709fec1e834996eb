"""The calibration plot. It is drawn without pyplot, so no window opens and nothing needs closing."""

import numpy as np
from matplotlib.figure import Figure

from sb3_double_dueling.gap.result import GapResult

_BINS = 10
_MAX_POINTS = 2_000


def calibration_figure(result: GapResult) -> Figure:
    """
    Draw predicted against realized. Where the line lies above the diagonal, Q overestimates.

    :param result: A measurement
    :return: A figure, for ``savefig``
    """
    finite = np.isfinite(result.predictions) & np.isfinite(result.returns)
    predictions, returns = result.predictions[finite], result.returns[finite]
    figure = Figure(figsize=(5, 4.6), dpi=100)
    axes = figure.add_axes((0.15, 0.11, 0.81, 0.77))
    low, high = result.interval
    axes.set_title(f"Verdict: {result.verdict}\ngap {result.gap:+.3g} ({low:+.3g} to {high:+.3g})", y=1.0)
    axes.set(xlabel="Realized discounted return", ylabel="Predicted max Q")
    if not finite.any():
        return figure

    shown = np.linspace(0, len(returns) - 1, min(len(returns), _MAX_POINTS)).astype(int)
    axes.plot(returns[shown], predictions[shown], ".", markersize=4, alpha=0.25, label="States")
    # Grouped by prediction: grouping by outcome would bend even an exact Q away from the diagonal.
    edges = np.quantile(predictions, np.linspace(0, 1, _BINS + 1)[1:-1])
    bins = np.searchsorted(edges, predictions)
    means = [(returns[bins == index].mean(), predictions[bins == index].mean()) for index in np.unique(bins)]
    axes.plot(*np.transpose(means), "o-", color="tab:orange", label="Mean return, by prediction")
    (left, right), (bottom, top) = axes.get_xlim(), axes.get_ylim()
    limits = min(left, bottom), max(right, top)
    axes.plot(limits, limits, "--", color="gray", linewidth=1, label="No gap")
    axes.set(xlim=limits, ylim=limits)
    axes.legend(loc="upper left" if result.gap < 0 else "lower right", fontsize="small")
    return figure
