"""Draws the kinds of figure that the papers have."""

import io
import itertools
import textwrap
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from PIL import Image

from querax_experiments.papers.series import Series
from querax_experiments.report import curves, gallery

Panel = Sequence[Series]
Plot = Callable[[Axes], None]

_COLUMNS = 4
_GALLERY_IMAGES = 3


def _styles(lines: Sequence[tuple[Series, str]]) -> Iterator[dict[str, Any]]:
    """Gives each attack a colour, and each other difference between the lines its dashes."""
    facts = [(series.model, f"K={series.outcome.job.k}", note) for series, note in lines]
    varying = [len(set(column)) > 1 for column in zip(*facts, strict=True)]
    variants = [", ".join(filter(None, itertools.compress(row, varying))) for row in facts]
    attacks = [series.attack for series, _ in lines]
    colours = dict(zip(dict.fromkeys(attacks), itertools.cycle(curves.COLOURS)))
    dashes = dict(zip(dict.fromkeys(variants), itertools.cycle(curves.DASHES)))
    for attack, variant in zip(attacks, variants, strict=True):
        label = ", ".join(filter(None, (attack, variant)))
        yield {"color": colours[attack], "linestyle": dashes[variant], "label": label}


def _along_queries(panel: Panel) -> Iterator[tuple[np.ndarray, list[np.ndarray], dict[str, Any]]]:
    """Yields each line's query counts, distances and style. A white-box attack is a level line."""
    budgets = [series.outcome.budget for series in panel if not series.is_white_box]
    largest = max(budgets or [panel[0].outcome.budget])
    queries = np.unique(np.linspace(0, largest, curves.POINTS + 1).astype(int))
    for series, style in zip(panel, _styles([(series, "") for series in panel]), strict=True):
        if series.is_white_box:
            yield queries, [series.at(series.outcome.budget)] * len(queries), style
        else:
            made = queries[queries <= series.outcome.budget]
            yield made, [series.at(count) for count in made], style


def _success_by_queries(panel: Panel) -> Iterator[Plot]:
    for limit in sorted({limit for series in panel for limit in series.thresholds}):

        def plot(axes: Axes, limit: float = limit) -> None:
            lines = _along_queries([series for series in panel if limit in series.thresholds])
            for queries, distances, style in lines:
                curves.plot_rates(axes, queries, [(some, limit) for some in distances], style)
            axes.set(title=f"{panel[0].panel}, within {limit:g}", xlabel="queries")

        yield plot


def _distance_by_queries(panel: Panel) -> Iterator[Plot]:
    def plot(axes: Axes) -> None:
        lines = [curves.plot_medians(axes, *line) for line in _along_queries(panel)]
        if any(np.isfinite(line.get_ydata()).any() for line in lines):
            axes.set_yscale("log")
            curves.label_plainly(axes.yaxis)
        axes.set(title=panel[0].panel, xlabel="queries", ylabel=f"median {panel[0].distance_name}")

    yield plot


def _success_by_threshold(panel: Panel) -> Iterator[Plot]:
    def plot(axes: Axes) -> None:
        cases = [(series, queries) for series in panel for queries in series.budgets]
        reached = np.concatenate([series.at(queries) for series, queries in cases])
        largest = max(panel[0].asked_thresholds or reached[np.isfinite(reached)], default=1)
        limits = np.linspace(0, largest, curves.POINTS)
        lines = [(s, "" if s.is_white_box else f"{queries:,} queries") for s, queries in cases]
        for (series, queries), style in zip(cases, _styles(lines), strict=True):
            distances = series.at(queries)
            curves.plot_rates(axes, limits, [(distances, limit) for limit in limits], style)
        axes.set(title=panel[0].panel, xlabel=f"threshold: {panel[0].distance_name}")

    yield plot


_PLOTS = {
    "success_by_queries": _success_by_queries,
    "distance_by_queries": _distance_by_queries,
    "success_by_threshold": _success_by_threshold,
}
KINDS = (*_PLOTS, "gallery")


def draw_curves(panels: Sequence[tuple[Panel, Sequence[str]]]) -> Figure | None:
    """Draws each panel in each of its kinds, if any of those is a curve."""
    plots = [
        plot
        for panel, kinds in panels
        for kind in kinds
        if kind in _PLOTS
        for plot in _PLOTS[kind](panel)
    ]
    if not plots:
        return None
    rows = -(-len(plots) // _COLUMNS)
    columns = -(-len(plots) // rows)
    figure = Figure(figsize=(max(4 * columns, 7), 3.4 * rows + 0.3))
    for index, plot in enumerate(plots, start=1):
        plot(axes := figure.add_subplot(rows, columns, index))
        axes.legend(fontsize=7)
    return figure


def draw_gallery(panels: Sequence[Panel]) -> Figure | None:
    """Draws a strip for each of a panel's first images."""
    strips = []
    for panel in panels:
        jobs = (itertools.islice(s.outcome.rows.itertuples(), _GALLERY_IMAGES) for s in panel)
        strips += [_strip(panel, rows) for rows in zip(*jobs, strict=False)]
    if not strips:
        return None
    width = max(map(len, strips))
    figure = Figure(figsize=(max(1.7 * width, 7), 2.3 * len(strips) + 0.3))
    grid = figure.subplots(len(strips), width, squeeze=False)
    for axes in grid.flat:
        axes.set_axis_off()
    for row, strip in zip(grid, strips, strict=True):
        for axes, (png, *lines) in zip(row, strip, strict=False):
            axes.imshow(Image.open(io.BytesIO(png)).convert("RGB"), interpolation="nearest")
            axes.set_title("\n".join(textwrap.fill(line, 32) for line in lines), fontsize=7)
    return figure


def _strip(panel: Panel, rows: Sequence[Any]) -> list[tuple[bytes, str, str]]:
    """Returns the source, and then each job's result and difference, with two lines of caption."""
    examples = [gallery.example(s.outcome, row) for s, row in zip(panel, rows, strict=True)]
    strip = [(examples[0].source, panel[0].panel, ", ".join(examples[0].labels_before))]
    for series, shown in zip(panel, examples, strict=True):
        facts = f"{series.attack}, K={series.outcome.job.k}, {series.outcome.budget:,} queries"
        strip.append((shown.result, facts, ", ".join(shown.labels_after)))
        strip.append((shown.difference, shown.distance, shown.difference_caption))
    return strip
