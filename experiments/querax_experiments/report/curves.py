"""Plots accuracy, success and distance against the queries and the threshold."""

import dataclasses
import itertools
import math
import textwrap
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import matplotlib
import numpy as np
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from querax_experiments.report import wording
from querax_experiments.report.outcomes import Group, Outcome, grouped
from querax_experiments.report.statistics import Estimate, Marks, percent, quartiles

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

_DASHES = ("-", "--", "-.", ":")
_MARKERS = "os^DvP<X>*"
_MARKERS_ON_A_LINE = 5
_POINTS = 120
_COLUMNS = 4
_PLOT_INCHES = (3.8, 3.3)
_LINE_INCHES = 0.19  # The height of a line of a legend.
_LETTERS_PER_INCH = 13
_RATE_RANGE = (-2, 102)
_RATE_AXIS = {"ylabel": "success rate (%), with 95% interval", "ylim": _RATE_RANGE}

Plot = Callable[[Axes], None]
Style = dict[str, Any]


@matplotlib.rc_context(STYLE)
def draw(title: str, plots: Sequence[Plot], least_inches: float = 7) -> Figure:
    """Draws plots in a grid. Legends go below them, where they cover no curve."""
    rows = math.ceil(len(plots) / _COLUMNS)
    columns = math.ceil(len(plots) / rows)
    width, figure = max(_PLOT_INCHES[0] * columns, least_inches), Figure()
    figure.suptitle(_wrapped(title, 0.85 * width))
    for index, plot in enumerate(plots, start=1):
        plot(axes := figure.add_subplot(rows, columns, index))
        axes.set_title(_wrapped(axes.get_title(), 0.85 * width / columns))

    legends = [axes.get_legend_handles_labels() for axes in figure.axes]
    if all(labels == legends[0][1] for _, labels in legends):
        place = partial(figure.legend, loc="outside lower center")
        lines = _legend(place, *legends[0], width)
    else:
        places = [
            partial(a.legend, loc="upper center", bbox_to_anchor=(0.5, -0.2)) for a in figure.axes
        ]
        lines = rows * max(
            _legend(place, *legend, width / columns)
            for place, legend in zip(places, legends, strict=True)
        )
    figure.set_size_inches(width, _PLOT_INCHES[1] * rows + 0.4 + _LINE_INCHES * lines)
    return figure


def accuracy(headlines: Group) -> Figure:
    """Draws accuracy against distance for the headlines of a threat, with a colour per model."""
    first = headlines[0]
    measure = wording.withstanding(first.job, first.manifest.settings)

    def plot(axes: Axes) -> None:
        limits = _logarithmic_thresholds(axes, [(row, row.budget) for row in headlines])
        for index, (row, look) in enumerate(_looks_by_model(headlines)):
            facts = f"{wording.queries(row.total_budget)}, {_sample(row.evaluated)}"
            shown = list(filter(row.is_measured_at, limits))
            rates = [percent(row.withstood(row.budget, limit)) for limit in shown]
            style = look | {"label": f"{row.model}: {row.method}, {facts}"}
            _band(axes, _scale(row) * np.array(shown), rates, style, index / len(headlines))
        for limit in {limit for row in headlines for limit in row.thresholds}:
            axes.axvline(_scale(first) * limit, color="#777777", linestyle=":", linewidth=0.8)
        axes.set(xlabel=f"largest change allowed: {distance_name(first)}", ylim=_RATE_RANGE)
        axes.set_ylabel(f"{measure} (%),\nwith 95% interval")

    return draw(f"Robustness against {first.threat_title}", [plot], least_inches=4.8)


def overview(group: Group) -> Figure:
    """Draws each kind of plot once, at a threshold and a budget that all rows have."""
    budget = min((o.budget for o in group if not o.white_box), default=group[0].budget)
    at_budget = [
        dataclasses.replace(o, budgets=[o.budget if o.white_box else budget]) for o in group
    ]
    # The most telling threshold is the one that splits the images most evenly.
    shared = min(group, key=lambda outcome: len(outcome.thresholds)).thresholds
    threshold = min(
        shared,
        key=lambda limit: abs(np.sum(2 * group[0].fooled(budget, limit) - 1)),
    )
    plots: list[Plot] = [
        partial(distance_by_queries, "Distance", group),
        partial(success_by_queries, "Success", group, threshold),
        partial(
            success_by_threshold, f"Success at {wording.queries(budget)}", at_budget, brief=True
        ),
    ]
    return draw(group[0].title, plots)


def plots_of(group: Group, kinds: Sequence[str]) -> Iterator[Plot]:
    """Yields the plots of these kinds. Success against queries has one for each threshold."""
    title = f"{group[0].task}: {wording.listing(outcome.model for outcome in group)}"
    for kind in kinds:
        if kind == "distance_by_queries":
            yield partial(distance_by_queries, title, group)
        elif kind == "success_by_threshold":
            yield partial(success_by_threshold, title, group)
        elif kind == "success_by_queries":
            for limit in sorted({limit for outcome in group for limit in outcome.thresholds}):
                yield partial(success_by_queries, title, group, limit)


def distance_by_queries(title: str, group: Group, axes: Axes) -> None:
    first = group[0]
    _along_queries(axes, group, lambda o, q: quartiles(_scale(o) * o.measured_distances(q)))
    if any(np.isfinite(np.asarray(line.get_ydata())).any() for line in axes.lines):
        axes.set_yscale("log")
        _label_distances(axes.yaxis, first)
    else:
        axes.text(0.5, 0.5, "no median to show", ha="center", transform=axes.transAxes)
        axes.set_yticks([])
    among = "\nof the successes" * first.drops_failures
    axes.set(title=title, ylabel=f"median {distance_name(first)}{among}, with quartiles")


def success_by_queries(title: str, group: Group, threshold: float, axes: Axes) -> None:
    group = [outcome for outcome in group if threshold in outcome.thresholds]
    _along_queries(axes, group, lambda o, queries: percent(o.fooled(queries, threshold)))
    within = wording.threshold(group[0].job.norm, threshold)
    axes.set(title=f"{title}, within {within}", **_RATE_AXIS)


def success_by_threshold(title: str, group: Group, axes: Axes, brief: bool = False) -> None:
    """Draws a line for each budget, on a linear axis that ends at the largest threshold.

    The `brief` form has a logarithmic axis over all distances, and names no budgets.
    """
    lines = [(outcome, queries) for outcome in group for queries in outcome.budgets]
    if brief:
        limits = _logarithmic_thresholds(axes, lines)
    else:
        asked = [threshold for outcome in group for threshold in outcome.thresholds]
        limits = np.linspace(0, max(asked or _reached(lines), default=1), _POINTS)
        axes.xaxis.set_major_formatter(_distance_format(group[0]))
    notes = [(o, "" if brief or o.white_box else wording.queries(q)) for o, q in lines]
    for index, ((outcome, queries), style) in enumerate(zip(lines, _styles(notes), strict=True)):
        shown = list(filter(outcome.is_measured_at, limits))
        rates = [percent(outcome.fooled(queries, limit)) for limit in shown]
        _band(axes, _scale(outcome) * np.array(shown), rates, style, index / len(lines))
    axes.set(title=title, xlabel=f"threshold: {distance_name(group[0])}", **_RATE_AXIS)


def distance_name(outcome: Outcome) -> str:
    return wording.DISTANCE_NAMES[outcome.job.norm] if outcome.unit == 1 else "sparsity"


def label_plainly(axis: Any) -> None:
    """Labels a logarithmic axis with plain numbers, more of them the shorter it is."""
    low, high = axis.get_view_interval()
    digits = (1,) if high > 300 * low else (1, 2, 5) if high > 8 * low else (1, 1.5, 2, 3, 5, 7)
    axis.set_major_locator(ticker.LogLocator(subs=digits))
    axis.set_major_formatter(ticker.StrMethodFormatter("{x:,g}"))
    axis.set_minor_formatter(ticker.NullFormatter())


def _scale(outcome: Outcome) -> int:
    """L-infinity is plotted in grey levels, so that its ticks fall on round numbers of them."""
    return wording.GREY_LEVELS if outcome.job.norm == "linf" else 1


def _distance_format(outcome: Outcome) -> str:
    return "{x:,g}" + f"/{wording.GREY_LEVELS}" * (outcome.job.norm == "linf")


def _label_distances(axis: Any, outcome: Outcome) -> None:
    label_plainly(axis)
    axis.set_major_formatter(_distance_format(outcome))


def _reached(lines: Sequence[tuple[Outcome, int]]) -> list[float]:
    return [
        d for outcome, queries in lines for d in outcome.distances_at(queries) if 0 < d < np.inf
    ]


def _logarithmic_thresholds(axes: Axes, lines: Sequence[tuple[Outcome, int]]) -> np.ndarray:
    """Spreads the x axis over all thresholds and distances, and returns points along it."""
    first = lines[0][0]
    asked = [threshold for outcome, _ in lines for threshold in outcome.thresholds]
    spanned = asked + _reached(lines)
    limits = np.geomspace(min(spanned) / 1.5, max(spanned) * 1.5, _POINTS)
    axes.set(xscale="log", xlim=_scale(first) * limits[[0, -1]])
    _label_distances(axes.xaxis, first)
    axes.tick_params("x", labelrotation=45 * (first.job.norm == "linf"))
    return np.union1d(limits, asked)  # A curve passes through the figures in the tables.


def _along_queries(axes: Axes, group: Group, measure: Callable[[Outcome, int], Estimate]) -> None:
    largest = max((o.budget for o in group if not o.white_box), default=group[0].budget)
    styles = _styles([(outcome, "") for outcome in group])
    for index, (outcome, style) in enumerate(zip(group, styles, strict=True)):
        end = largest if outcome.white_box else outcome.budget
        queries = np.unique(np.linspace(0, end, _POINTS + 1).astype(int))
        if outcome.white_box:
            values = [measure(outcome, outcome.budget)] * len(queries)
        else:
            values = [measure(outcome, count) for count in queries]
        _band(axes, queries, values, style, index / len(group))
    each = " of each attack" * any(outcome.members for outcome in group)
    axes.set(xlabel=f"queries{each}", xlim=(0, max(largest, 1)))


def _styles(lines: Sequence[tuple[Outcome, str]]) -> Iterator[Style]:
    """Gives each attack a colour. Dashes show how else the lines differ: by model, K or note."""
    facts = [(outcome.model, f"K={outcome.job.k}", note) for outcome, note in lines]
    varying = [len(set(column)) > 1 for column in zip(*facts, strict=True)]
    variants = [", ".join(filter(None, itertools.compress(row, varying))) for row in facts]
    methods = [outcome.method for outcome, _ in lines]
    patterns = variants if any(varying) else methods
    colours = dict(zip(dict.fromkeys(methods), itertools.cycle(COLOURS)))
    dashes = dict(zip(dict.fromkeys(patterns), itertools.cycle(_DASHES)))
    for (outcome, _), variant, pattern in zip(lines, variants, patterns, strict=True):
        label = ", ".join(filter(None, [outcome.method, variant, _sample(outcome.attacked)]))
        look: Style = {"color": colours[outcome.method], "linestyle": dashes[pattern]}
        if outcome.members:  # It often runs along one of them, which must show through.
            look |= {"linestyle": "-", "linewidth": 7, "alpha": 0.4, "marker": "", "zorder": 1.5}
        yield look | {"label": label}


def _looks_by_model(rows: Group) -> Iterator[tuple[Outcome, Style]]:
    for its_rows, colour in zip(grouped(rows, "model").values(), itertools.cycle(COLOURS)):
        for row, dash in zip(its_rows, itertools.cycle(_DASHES)):
            yield row, {"color": colour, "linestyle": dash}


def _sample(images: Marks) -> str:
    return wording.count(int(images.sum()), "image")


def _band(axes: Axes, x: Any, y: Sequence[Estimate], style: Style, phase: float) -> None:
    """Draws a line within its range. Infinite values leave gaps.

    Each line has its own marker, at its own `phase` in [0, 1), so that it shows under another.
    """
    value, low, high = np.where(np.isfinite(y), y, np.nan).reshape(-1, 3).T
    axes.fill_between(x, low, high, color=style["color"], alpha=0.1, linewidth=0)
    step = max(len(x) // _MARKERS_ON_A_LINE, 1)
    marks: Style = {"marker": _MARKERS[len(axes.lines) % len(_MARKERS)], "markersize": 4.5}
    axes.plot(x, value, markevery=(int(phase * step), step), **(marks | style))


def _legend(place: Callable[..., Any], lines: list[Any], labels: list[str], inches: float) -> int:
    """Places a legend of at most this width, and returns its height in lines of text."""
    labels = [_wrapped(label, inches - 0.6) for label in labels]
    longest = max(len(line) for label in labels for line in label.splitlines())
    columns = max(int(inches // (longest / _LETTERS_PER_INCH + 0.8)), 1)
    place(lines, labels, ncols=columns, handlelength=3)
    return math.ceil(sum(len(label.splitlines()) for label in labels) / columns)


def _wrapped(text: str, inches: float) -> str:
    return textwrap.fill(text, int(inches * _LETTERS_PER_INCH))
