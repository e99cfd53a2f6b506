"""Plots distance and success against queries, and success against the threshold."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import matplotlib
import numpy as np
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from querax_experiments.report.outcomes import Group, Outcome
from querax_experiments.report.statistics import Estimate, percent, quartiles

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
DISTANCE_NAMES = {"l2": "L2 distance", "l0": "changed pixels", "linf": "L-infinity distance"}

_DASHES = ("-", "--", "-.", ":")
_HEADLINE: dict[str, Any] = {"color": "#444444", "linewidth": 3}
_POINTS = 120
_COLUMNS = 4
_RATE_AXIS = {"ylabel": "success rate (%)", "ylim": (-2, 102)}

Plot = Callable[[Axes], None]


@matplotlib.rc_context(STYLE)
def draw(title: str, plots: Sequence[Plot]) -> Figure:
    """Draws plots in a grid, with one legend below them if all have the same lines."""
    rows = -(-len(plots) // _COLUMNS)
    columns = -(-len(plots) // rows)
    figure = Figure(figsize=(max(3.8 * columns, 7), 3.4 * rows + 0.3))
    figure.suptitle(title)
    for index, plot in enumerate(plots, start=1):
        plot(figure.add_subplot(rows, columns, index))
    legends = [axes.get_legend_handles_labels() for axes in figure.axes]
    if all(labels == legends[0][1] for _, labels in legends):
        figure.legend(*legends[0], loc="outside lower center", ncols=min(columns, 3))
    else:
        for axes in figure.axes:
            axes.legend(fontsize=7)
    return figure


def overview(group: Group) -> Figure:
    """Draws each kind of plot once: at the middle threshold, and at a budget that all reach."""
    shared = min((outcome.thresholds for outcome in group), key=len)
    threshold = shared[len(shared) // 2]
    budget = min((o.budget for o in group if not o.white_box), default=group[0].budget)
    at_budget = [
        dataclasses.replace(o, budgets=[o.budget if o.white_box else budget]) for o in group
    ]
    plots: list[Plot] = [
        partial(distance_by_queries, "Median distance and quartiles", group),
        partial(success_by_queries, "Success and its 95% interval", group, threshold),
        partial(success_by_threshold, f"Success at {budget:,} queries", at_budget, brief=True),
    ]
    return draw(group[0].task, plots)


def plots_of(group: Group, kinds: Sequence[str]) -> Iterator[Plot]:
    """Yields the plots of these kinds. Success against queries has one for each threshold."""
    for kind in kinds:
        if kind == "distance_by_queries":
            yield partial(distance_by_queries, group[0].task, group)
        elif kind == "success_by_threshold":
            yield partial(success_by_threshold, group[0].task, group)
        elif kind == "success_by_queries":
            for limit in sorted({limit for outcome in group for limit in outcome.thresholds}):
                yield partial(success_by_queries, group[0].task, group, limit)


def distance_by_queries(title: str, group: Group, axes: Axes) -> None:
    _along_queries(axes, group, lambda o, queries: quartiles(o.measured_distances(queries)))
    if any(np.isfinite(line.get_ydata()).any() for line in axes.lines):
        axes.set_yscale("log")
        label_plainly(axes.yaxis)
    else:
        axes.text(0.5, 0.5, "no median to show", ha="center", transform=axes.transAxes)
        axes.set_yticks([])
    axes.set(title=title, ylabel=f"median {distance_name(group[0])}")


def success_by_queries(title: str, group: Group, threshold: float, axes: Axes) -> None:
    group = [outcome for outcome in group if threshold in outcome.thresholds]
    _along_queries(axes, group, lambda o, queries: percent(o.fooled(queries, threshold)))
    axes.set(title=f"{title}, within {threshold:g}", **_RATE_AXIS)


def success_by_threshold(title: str, group: Group, axes: Axes, brief: bool = False) -> None:
    """Draws a line for each budget, on a linear axis that ends at the largest threshold.

    The `brief` form has a logarithmic axis over all distances, and names no budgets.
    """
    lines = [(outcome, queries) for outcome in group for queries in outcome.budgets]
    asked = [threshold for outcome in group for threshold in outcome.thresholds]
    reached = [d for o, queries in lines for d in o.distances_at(queries) if 0 < d < np.inf]
    if brief:
        limits = np.geomspace(min(asked + reached) / 1.5, max(asked + reached) * 1.5, _POINTS)
        axes.set(xscale="log", xlim=(limits[0], limits[-1]))
        label_plainly(axes.xaxis)
    else:
        limits = np.linspace(0, max(asked or reached, default=1), _POINTS)
    notes = [(o, "" if brief or o.white_box else f"{q:,} queries") for o, q in lines]
    for (outcome, queries), style in zip(lines, _styles(notes), strict=True):
        shown = list(filter(outcome.is_measured_at, limits))
        _band(axes, shown, [percent(outcome.fooled(queries, limit)) for limit in shown], style)
    axes.set(title=title, xlabel=f"threshold: {distance_name(group[0])}", **_RATE_AXIS)


def distance_name(outcome: Outcome) -> str:
    return DISTANCE_NAMES[outcome.job.norm] if outcome.unit == 1 else "sparsity"


def label_plainly(axis: Any) -> None:
    """Labels a logarithmic axis with plain numbers, more of them the shorter it is."""
    low, high = axis.get_view_interval()
    digits = (1,) if high > 300 * low else (1, 2, 5) if high > 8 * low else (1, 1.5, 2, 3, 5, 7)
    axis.set_major_locator(ticker.LogLocator(subs=digits))
    axis.set_major_formatter(ticker.StrMethodFormatter("{x:,g}"))
    axis.set_minor_formatter(ticker.NullFormatter())


def _along_queries(axes: Axes, group: Group, measure: Callable[[Outcome, int], Estimate]) -> None:
    largest = max((o.budget for o in group if not o.white_box), default=group[0].budget)
    for outcome, style in zip(group, _styles([(o, "") for o in group]), strict=True):
        if outcome.white_box:
            _band(axes, [0, largest], [measure(outcome, outcome.budget)] * 2, style)
        else:
            queries = np.unique(np.linspace(0, outcome.budget, _POINTS + 1).astype(int))
            _band(axes, queries, [measure(outcome, count) for count in queries], style)
    axes.set(xlabel="queries", xlim=(0, max(largest, 1)))


def _styles(lines: Sequence[tuple[Outcome, str]]) -> Iterator[dict[str, Any]]:
    """Gives each attack a colour. Dashes show how else the lines differ: by model, K or note."""
    facts = [(outcome.model, f"K={outcome.job.k}", note) for outcome, note in lines]
    varying = [len(set(column)) > 1 for column in zip(*facts, strict=True)]
    variants = [", ".join(filter(None, itertools.compress(row, varying))) for row in facts]
    methods = [outcome.method for outcome, _ in lines]
    patterns = variants if any(varying) else methods
    attacks = dict.fromkeys(outcome.method for outcome, _ in lines if not outcome.members)
    colours = dict(zip(attacks, itertools.cycle(COLOURS)))
    dashes = dict(zip(dict.fromkeys(patterns), itertools.cycle(_DASHES)))
    for (outcome, _), variant, pattern in zip(lines, variants, patterns, strict=True):
        label = ", ".join(filter(None, [outcome.method, variant, f"n = {outcome.attacked.sum()}"]))
        look = _HEADLINE if outcome.members else {"color": colours[outcome.method]}
        yield look | {"linestyle": dashes[pattern], "label": label}


def _band(axes: Axes, x: Any, y: Sequence[Estimate], style: dict[str, Any]) -> None:
    """Draws a line within its range. Infinite values leave gaps."""
    value, low, high = np.where(np.isfinite(y), y, np.nan).reshape(-1, 3).T
    axes.fill_between(x, low, high, color=style["color"], alpha=0.15, linewidth=0)
    axes.plot(x, value, **style)
