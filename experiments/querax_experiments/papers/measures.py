"""The measures in the papers' tables, each with its 95% interval."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd

from querax_experiments.report import curves, tables
from querax_experiments.report.outcomes import Outcome
from querax_experiments.report.statistics import Distances, Estimate, mean, median, percent

RATES = ("success", "accuracy")
MEASURES = (*RATES, "median", "mean", "iterate_mean", "first_boundary")


def rows(outcome: Outcome, measures: Sequence[str]) -> Iterator[dict[str, Any]]:
    """Yields a row for each measure, threshold and budget."""
    names = {"panel": outcome.task, "model": outcome.model, "k": outcome.job.k}
    names |= {"attack": outcome.method, "images": outcome.attacked.sum()}
    for measure in measures:
        thresholds = outcome.thresholds if measure in RATES else [math.nan]
        budgets = [outcome.budget] if measure == "first_boundary" else outcome.budgets
        for threshold, queries in itertools.product(thresholds, budgets):
            for name, estimate in _estimates(measure, outcome, queries, threshold):
                place = {"measure": name, "threshold": threshold, "queries": queries}
                yield names | place | estimate._asdict()


def readable(table: pd.DataFrame) -> Iterator[tuple[str, pd.DataFrame]]:
    """Yields a caption and a table for each panel and measure, with the budgets across."""
    table = table.assign(cell=tables.fill("{value} [{low}, {high}]", table))
    for (panel, measure), cells in table.groupby(["panel", "measure"], sort=False):
        order = ["model", "k"] + ["threshold"] * bool(cells.threshold.notna().all())
        cells = cells.sort_values(order, kind="stable")
        wide = tables.widen(cells, [*order, "attack", "images"], "queries", "{:,} queries")
        yield f"{panel}: {measure}", wide


def _estimates(
    measure: str, outcome: Outcome, queries: int, threshold: float
) -> Iterator[tuple[str, Estimate]]:
    distances, name = outcome.measured_distances(queries), curves.distance_name(outcome)
    match measure:
        case "success":
            yield "success rate (%)", percent(outcome.fooled(queries, threshold))
        case "accuracy":
            yield "accuracy (%)", percent(outcome.withstood(queries, threshold))
        case "median":
            yield f"median {name}", median(distances)
        case "mean":
            yield f"mean {name}", mean(distances)
        case "iterate_mean":  # L0-HSJA's current iterate where it is noted, or the best result.
            column = "iterate_pixels" + f"_at_{queries}" * (queries < outcome.budget)
            if column in outcome.rows and not outcome.stop_at:
                distances = _diagnostic(outcome, column) / outcome.unit
            yield f"mean {name} of the iterate", mean(distances)
        case "first_boundary" if "first_boundary_queries" in outcome.rows:
            for quantity in ("distance", "queries"):
                values = _diagnostic(outcome, f"first_boundary_{quantity}")
                yield f"median {quantity} to the boundary", median(values)
                yield f"mean {quantity} to the boundary", mean(values)


def _diagnostic(outcome: Outcome, column: str) -> Distances:
    """Returns a column of the attack's own, with inf for its -1."""
    values = outcome.rows[column].to_numpy(float)[outcome.attacked]
    return np.where(values < 0, np.inf, values)
