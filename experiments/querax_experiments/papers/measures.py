"""The measures in the papers' tables, each with its 95% interval."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from querax_experiments.papers.series import Series
from querax_experiments.report import statistics
from querax_experiments.report.tables import format_number


class Cell(NamedTuple):
    measure: str
    threshold: float  # NaN for a measure without one.
    queries: int
    value: float
    low: float
    high: float


def _success(series: Series) -> Iterator[Cell]:
    for limit in series.thresholds:
        for queries in series.budgets:
            rate = statistics.success_rate(series.at(queries), limit)
            percent = (100 * share for share in (rate.rate, rate.rate_low, rate.rate_high))
            yield Cell("success rate (%)", limit, queries, *percent)


def _accuracy(series: Series) -> Iterator[Cell]:
    """An image that met the goal before any change counts as an error."""
    already = np.zeros((~series.outcome.attacked).sum())
    for limit in series.thresholds:
        for queries in series.budgets:
            rate = statistics.success_rate(np.append(series.at(queries), already), limit)
            percent = (100 - 100 * share for share in (rate.rate, rate.rate_high, rate.rate_low))
            yield Cell("accuracy (%)", limit, queries, *percent)


def _median_cell(name: str, queries: int, values: np.ndarray) -> Cell:
    middle = statistics.median(values)
    interval = middle.median_low, middle.median_high
    return Cell(f"median {name}", math.nan, queries, middle.median, *interval)


def _mean_cell(name: str, queries: int, values: np.ndarray) -> Cell:
    interval = statistics.mean_interval(values)
    return Cell(f"mean {name}", math.nan, queries, statistics.mean(values), *interval)


def _median(series: Series) -> Iterator[Cell]:
    return (_median_cell(series.distance_name, q, series.at(q)) for q in series.budgets)


def _mean(series: Series) -> Iterator[Cell]:
    return (_mean_cell(series.distance_name, q, series.at(q)) for q in series.budgets)


def _diagnostic(series: Series, name: str) -> np.ndarray | None:
    """Returns a column of the attack's own, with inf for its -1, if it has that column."""
    if name not in series.outcome.rows:
        return None
    values = series.outcome.rows[name].to_numpy(float)[series.outcome.attacked]
    return np.where(values < 0, np.inf, values)


def _iterate_mean(series: Series) -> Iterator[Cell]:
    """Reads L0-HSJA's current iterate where it is noted, and else the best result."""
    for queries in series.budgets:
        is_last = queries == series.outcome.budget
        pixels = _diagnostic(series, "iterate_pixels" + f"_at_{queries}" * (not is_last))
        values = series.at(queries) if pixels is None else series.scaled(pixels)
        yield _mean_cell(f"{series.distance_name} of the iterate", queries, values)


def _first_boundary(series: Series) -> Iterator[Cell]:
    for column in ("distance", "queries"):
        if (values := _diagnostic(series, f"first_boundary_{column}")) is not None:
            for cell in (_median_cell, _mean_cell):
                yield cell(f"{column} to the boundary", series.outcome.budget, values)


MEASURES: dict[str, Callable[[Series], Iterator[Cell]]] = {
    "success": _success,
    "accuracy": _accuracy,
    "median": _median,
    "mean": _mean,
    "iterate_mean": _iterate_mean,
    "first_boundary": _first_boundary,
}


def rows(series: Series, measures: Sequence[str]) -> list[dict[str, Any]]:
    """Returns a row for each measure, threshold and budget."""
    names = {
        "panel": series.panel,
        "model": series.model,
        "k": series.outcome.job.k,
        "attack": series.attack,
        "images": int(series.outcome.attacked.sum()),
    }
    return [names | cell._asdict() for measure in measures for cell in MEASURES[measure](series)]


def readable(table: pd.DataFrame) -> dict[str, pd.DataFrame]:
    """Returns a table for each panel and measure, with budgets across, by its caption."""
    value, low, high = (table[name].map(format_number) for name in ("value", "low", "high"))
    table = table.assign(cell=value + " [" + low + ", " + high + "]")
    tables = {}
    for (panel, measure), cells in table.groupby(["panel", "measure"], sort=False):
        limits = ["threshold"] * bool(cells.threshold.notna().all())
        cells = cells.sort_values(["model", "k", *limits], kind="stable")
        index = ["model", "k", *limits, "attack", "images"]
        wide = cells.pivot_table("cell", index, "queries", aggfunc="first", sort=False)
        wide = wide.sort_index(axis=1).rename(columns=lambda queries: f"{queries:,} queries")
        tables[f"{panel}: {measure}"] = wide.fillna("-").rename_axis(columns=None).reset_index()
    return tables
