"""The report's plots. They use no pyplot, so they need no display and leave the user's figures alone."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from scipy import stats

from sb3_double_dueling.experiments.folder import LABELS
from sb3_double_dueling.experiments.results import Results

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
    groups = table.groupby(by, sort=False)[column].agg(["mean", "sem", "count"]).reset_index()
    half = stats.t.ppf(0.975, groups["count"] - 1) * groups["sem"]
    return groups.assign(low=groups["mean"] - half, high=groups["mean"] + half).drop(columns=["sem", "count"])


def draw_bands(ax: Axes, bands: pd.DataFrame, x: str, marker: str = "") -> None:
    """Draw the result of :func:`over_seeds`, a line for each variant."""
    for variant, rows in bands.groupby("variant", sort=False):
        colour = COLOURS[str(variant)]
        single = len(rows) == 1
        ax.plot(
            rows[x], rows["mean"], color=colour, label=LABELS[str(variant)], marker="o" if single else marker
        )
        ax.fill_between(rows[x], rows["low"], rows["high"], color=colour, alpha=0.15, linewidth=0)


def curves(results: Results, setting: str) -> Figure:
    """Score and gap over training."""
    table = results.evaluations[results.evaluations["setting"] == setting]
    unit = "episode" if results.definition["episodes"] else "step"
    table = table.assign(x=table.groupby("evaluation")[unit].transform("mean"))
    figure, axes = panels(2)
    for ax, column, title in zip(
        axes, ("score", "gap"), ("Score", "Gap: predicted minus realized"), strict=True
    ):
        draw_bands(ax, over_seeds(table, ["variant", "x"], column), "x")
        ax.set(title=title, xlabel=f"Training {unit}s")
        ax.locator_params(axis="x", nbins=6)
    axes[1].axhline(0, color="black", linewidth=0.6)
    axes[0].legend(frameon=False)
    return figure


def calibration(results: Results, setting: str) -> Figure:
    """Realized against predicted values at the end of training, pooled over seeds."""
    pairs: dict[str, list] = {}
    for record in results.records.values():
        if record["setting"] == setting:
            pairs.setdefault(record["variant"], []).extend(
                pair for pair in record["calibration"] if np.isfinite(pair).all()
            )
    figure, axes = panels(len(pairs), columns=max(len(pairs), 3), height=2.8)
    for ax, (variant, points) in zip(axes, pairs.items(), strict=True):
        predicted, realized = np.array(sorted(points), float).reshape(-1, 2).T
        ax.sharex(axes[0])
        ax.sharey(axes[0])
        ax.set(title=LABELS[variant], xlabel="Predicted value")
        if not points:  # every run diverged
            continue
        ax.scatter(predicted, realized, s=5, alpha=0.2, color=COLOURS[variant], linewidths=0)
        tenths = np.array_split(np.arange(len(predicted)), min(10, len(predicted)))
        ax.plot(*([values[tenth].mean() for tenth in tenths] for values in (predicted, realized)), ".-k")
        ax.axline((predicted.mean(),) * 2, slope=1, color="grey", linestyle="--", linewidth=0.8)
    axes[0].set(ylabel="Realized return")
    return figure


def sweep(results: Results) -> Figure:
    """Score and gap against the swept setting."""
    figure, axes = panels(2)
    table = results.runs.assign(x=results.runs["setting"].map(results.settings.index))
    for ax, column, title in zip(axes, ("score", "mean_gap"), ("Last-3 score", "Mean gap"), strict=True):
        draw_bands(ax, over_seeds(table, ["variant", "x"], column), "x", marker="o")
        ax.set_title(title)
        ax.set_xticks(range(len(results.settings)), [s[:20] for s in results.settings], parse_math=False)
        ax.set_xlabel(results.definition["sweep"], parse_math=False)
    axes[0].legend(frameon=False)
    return figure


def own_metrics(results: Results, setting: str) -> Figure | None:
    """What the study's own ``Metrics`` recorded, if anything."""
    metrics = results.metrics[results.metrics["setting"] == setting].groupby("metric", sort=False)
    if not len(metrics):
        return None
    figure, axes = panels(len(metrics))
    for ax, (name, table) in zip(axes, metrics, strict=True):
        draw_bands(ax, over_seeds(table, ["variant", "x"], "value").sort_values("x", kind="stable"), "x")
        ax.set_title(str(name), parse_math=False)
    axes[0].legend(frameon=False)
    return figure
