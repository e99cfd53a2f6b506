"""Draws one task's curves."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from querax_experiments.report import statistics
from querax_experiments.report.outcomes import Outcome

STYLE: dict[Any, Any] = {
    "axes.grid": True,
    "axes.spines.right": False,
    "axes.spines.top": False,
    "axes.titlesize": 10,
    "figure.constrained_layout.use": True,
    "font.size": 9,
    "grid.alpha": 0.25,
    "legend.frameon": False,
    "pdf.fonttype": 42,  # Publishers refuse Type 3 fonts.
    "savefig.dpi": 200,
    "text.parse_math": False,
}
# Okabe and Ito's colours, which colour-blind readers can tell apart.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
DISTANCE_NAMES = {"l2": "L2 distance", "l0": "changed pixels"}

DASHES = ("-", "--", "-.", ":")
POINTS = 120


def draw(group: Sequence[Outcome], threshold: float) -> Figure:
    """Plots distance and success rate against queries, and success rate against threshold."""
    figure = Figure(figsize=(10.5, 3.4))
    by_queries, rate_by_queries, rate_by_threshold = figure.subplots(1, 3)
    shared_budget = min(outcome.budget for outcome in group)
    reached = np.concatenate([outcome.distances_at(shared_budget) for outcome in group])
    reached = np.append(reached[np.isfinite(reached) & (reached > 0)], threshold)
    thresholds = np.geomspace(reached.min() / 1.5, reached.max() * 1.5, POINTS)

    lines = []
    styles = zip(itertools.cycle(COLOURS), itertools.cycle(DASHES))
    for outcome, (colour, dashes) in zip(group, styles, strict=False):
        style = {"color": colour, "linestyle": dashes}
        queries = np.unique(np.linspace(0, outcome.budget, POINTS + 1).astype(int))
        distances = [outcome.distances_at(count) for count in queries]
        lines.append(plot_medians(by_queries, queries, distances, style))
        plot_rates(rate_by_queries, queries, [(d, threshold) for d in distances], style)
        last = outcome.distances_at(shared_budget)
        plot_rates(rate_by_threshold, thresholds, [(last, t) for t in thresholds], style)

    name = DISTANCE_NAMES[group[0].job.norm]
    by_queries.set(title="Median distance and quartiles", xlabel="queries", ylabel=name)
    rate_by_queries.set(title=f"Success within {threshold:g}, and 95% interval", xlabel="queries")
    rate_by_threshold.set(
        title=f"Success at {shared_budget:,} queries", xlabel=f"threshold: {name}"
    )
    rate_by_threshold.set(xscale="log", xlim=(thresholds[0], thresholds[-1]))
    label_plainly(rate_by_threshold.xaxis)
    if any(np.isfinite(line.get_ydata()).any() for line in lines):
        by_queries.set_yscale("log")
        label_plainly(by_queries.yaxis)
    by_queries.set_xlim(rate_by_queries.get_xlim())
    labels = [f"{outcome.method} (n = {outcome.attacked.sum()})" for outcome in group]
    figure.legend(lines, labels, loc="outside lower center", ncols=min(len(lines), 4))
    figure.suptitle(group[0].task)
    return figure


def label_plainly(axis: Any) -> None:
    """Labels a logarithmic axis with plain numbers, more of them the shorter it is."""
    low, high = axis.get_view_interval()
    digits = (1,) if high > 300 * low else (1, 2, 5) if high > 8 * low else (1, 1.5, 2, 3, 5, 7)
    axis.set_major_locator(ticker.LogLocator(subs=digits))
    axis.set_major_formatter(ticker.StrMethodFormatter("{x:,g}"))
    axis.set_minor_formatter(ticker.NullFormatter())


def plot_medians(
    axes: Axes, x: np.ndarray, distances: list[np.ndarray], style: dict[str, Any]
) -> Any:
    medians = map(statistics.median, distances)
    bands = [(m.median, m.first_quartile, m.third_quartile) for m in medians]
    return _plot_band(axes, x, np.array(bands), style)


def plot_rates(
    axes: Axes, x: np.ndarray, cases: list[tuple[np.ndarray, float]], style: dict[str, Any]
) -> None:
    rates = itertools.starmap(statistics.success_rate, cases)
    _plot_band(axes, x, 100 * np.array([(r.rate, r.rate_low, r.rate_high) for r in rates]), style)
    axes.set(ylabel="success rate (%)", ylim=(-2, 102))


def _plot_band(axes: Axes, x: np.ndarray, rows: np.ndarray, style: dict[str, Any]) -> Any:
    """Draws a line between two edges. Infinite values leave gaps."""
    middle, low, high = np.where(np.isfinite(rows), rows, np.nan).T
    axes.fill_between(x, low, high, color=style["color"], alpha=0.15, linewidth=0)
    return axes.plot(x, middle, **style)[0]
