"""The report's plots. They use no pyplot, so they need no display and leave the user's figures alone."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from sb3_double_dueling.experiments.folder import LABELS
from sb3_double_dueling.experiments.results import Results
from sb3_double_dueling.experiments.statistics import mean_interval
from sb3_double_dueling.gap.plot import draw_calibration

# Okabe and Ito's palette, which colour-blind readers can tell apart.
COLOURS = {"dqn": "#555555", "double": "#0072b2", "dueling": "#e69f00", "both": "#009e73"}


def panels(count: int, columns: int = 2, height: float = 3.2) -> tuple[Figure, list[Axes]]:
    rows = -(-count // columns)
    figure = Figure(figsize=(9.6, height * rows), layout="constrained")
    axes = [figure.add_subplot(rows, columns, index + 1) for index in range(count)]
    for ax in axes:
        ax.spines[["top", "right"]].set_visible(False)
    return figure, axes


def over_seeds(table: pd.DataFrame, by: list[str], column: str) -> pd.DataFrame:
    """A column's ``mean`` in each group, with ``low`` and ``high`` of its 95% t-interval."""
    rows = [(*key, *mean_interval(values)) for key, values in table.groupby(by, sort=False)[column]]
    return pd.DataFrame(rows, columns=[*by, "mean", "low", "high"])


def draw_bands(ax: Axes, bands: pd.DataFrame, x: str, marker: str = "") -> None:
    """Draw the result of :func:`over_seeds`, a line for each variant."""
    for variant, rows in bands.groupby("variant", sort=False):
        colour, label = COLOURS[str(variant)], LABELS[str(variant)]
        ax.plot(rows[x], rows["mean"], color=colour, label=label, marker="o" if len(rows) == 1 else marker)
        ax.fill_between(rows[x], rows["low"], rows["high"], color=colour, alpha=0.15, linewidth=0)


def _over(label: str, plots: list[tuple[str, pd.DataFrame, str]], dot: str = "") -> Figure:
    """A panel for each title, table and column."""
    figure, axes = panels(len(plots))
    for ax, (title, table, column) in zip(axes, plots, strict=True):
        draw_bands(ax, over_seeds(table.sort_values("x", kind="stable"), ["variant", "x"], column), "x", dot)
        ax.set_title(title, parse_math=False)
        ax.set_xlabel(label, parse_math=False)
        ax.locator_params(axis="x", nbins=6)
    axes[0].legend(frameon=False)
    return figure


def curves(results: Results, setting: str) -> Figure:
    """Score and gap over training."""
    table = results.evaluations[results.evaluations["setting"] == setting]
    unit = "episode" if results.definition["episodes"] else "step"
    table = table.assign(x=table.groupby("evaluation")[unit].transform("mean"))
    plots = [("Score", table, "score"), ("Gap: predicted minus realized", table, "gap")]
    figure = _over(f"Training {unit}s", plots)
    figure.axes[1].axhline(0, color="black", linewidth=0.6)
    return figure


def calibration(results: Results, setting: str) -> Figure:
    """Predicted against realized values at the end of training, pooled over seeds."""
    pairs: dict[str, list] = {}
    for record in results.records.values():
        if record["setting"] == setting:
            pairs.setdefault(record["variant"], []).extend(record["calibration"])
    figure, axes = panels(len(pairs), columns=max(len(pairs), 3), height=2.8)
    for ax, (variant, points) in zip(axes, pairs.items(), strict=True):
        ax.sharex(axes[0])
        ax.sharey(axes[0])
        predicted, realized = np.reshape(points, (-1, 2)).T
        draw_calibration(ax, predicted, realized, COLOURS[variant])
        ax.set_title(LABELS[variant])
        ax.label_outer()
    return figure


def sweep(results: Results) -> Figure:
    """Score and gap against the swept setting."""
    table = results.runs.assign(x=results.runs["setting"].map(results.settings.index))
    plots = [("Last-3 score", table, "score"), ("Mean gap", table, "mean_gap")]
    figure = _over(results.definition["sweep"], plots, "o")
    for ax in figure.axes:
        ax.set_xticks(range(len(results.settings)), [s[-20:] for s in results.settings], parse_math=False)
    return figure


def own_metrics(results: Results, setting: str) -> Figure | None:
    """What the study's own ``Metrics`` recorded, if anything."""
    metrics = results.metrics[results.metrics["setting"] == setting].groupby("metric", sort=False)
    return _over("", [(str(name), table, "value") for name, table in metrics]) if len(metrics) else None
