"""The measures in the papers' tables, each with its 95% interval."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd

from querax_experiments.report import curves, wording
from querax_experiments.report.outcomes import Outcome
from querax_experiments.report.statistics import Distances, Estimate, mean, median, percent
from querax_experiments.report.tables import Table

RATES = ("success", "accuracy")
MEASURES = (*RATES, "median", "mean", "iterate_mean", "first_boundary")

_OF_SUCCESSES = " of the successes"


def rows(outcome: Outcome, measures: Sequence[str]) -> Iterator[dict[str, Any]]:
    """Yields a row for each measure, threshold and budget.

    `counted` is how many of the `images` the value is over.
    """
    names = {"panel": outcome.task, "model": outcome.model, "k": outcome.job.k}
    names |= {"attack": outcome.method, "images": outcome.attacked.sum()}
    for measure in measures:
        thresholds = outcome.thresholds if measure in RATES else [math.nan]
        budgets = [outcome.budget] if measure == "first_boundary" else outcome.budgets
        for threshold, queries in itertools.product(thresholds, budgets):
            for name, estimator, values in _samples(measure, outcome, queries, threshold):
                place = {"measure": name, "threshold": threshold, "queries": queries}
                more = {"counted": len(values), "norm": outcome.job.norm}
                yield names | place | estimator(values)._asdict() | more


def readable(title: str, table: pd.DataFrame) -> Iterator[Table]:
    """Yields a table for each panel and measure, with the budgets across.

    What all of its rows share goes into its caption, which leaves room for more budgets.
    """
    for (panel, measure), rows in table.groupby(["panel", "measure"], sort=False):
        rows = rows.sort_values(["model", "k", "threshold"], kind="stable")
        cells = pd.DataFrame(map(_cells, rows.itertuples()))
        keys = cells.columns.drop(["queries", "cell"])
        shared = [key for key in keys.drop("attack") if cells[key].nunique() == 1]
        lines = list(keys.drop(shared))
        wide = cells.pivot_table("cell", lines, "queries", aggfunc="first", sort=False)
        wide = wide.sort_index(axis=1).rename(columns=wording.queries).fillna(wording.NOT_SHOWN)
        facts = ", ".join(f"{key} = {cells[key][0]}" for key in shared)
        caption = f"{title} {panel}: {measure}, with 95% intervals" + f" ({facts})" * bool(facts)
        yield Table(f"{caption}.", wide.rename_axis(columns=None).reset_index(), len(lines))


def _cells(row: Any) -> dict[str, Any]:
    """Returns one of `rows` as text."""
    keys = {"model": row.model, "K": row.k}
    is_distance = math.isnan(row.threshold) and "queries" not in row.measure
    cell = wording.with_interval(row.norm * is_distance, Estimate(row.value, row.low, row.high))
    if not math.isnan(row.threshold):
        keys["threshold"] = wording.threshold(row.norm, row.threshold)
    elif row.measure.endswith(_OF_SUCCESSES):
        cell = f"{cell} (of {row.counted:,})" if row.counted else "none fooled"
    return keys | {"attack": row.attack, "images": row.images, "queries": row.queries, "cell": cell}


def _samples(
    measure: str, outcome: Outcome, queries: int, threshold: float
) -> Iterator[tuple[str, Callable[[Any], Estimate], np.ndarray]]:
    """Yields the name of each of a measure's figures, its estimator, and what that is given."""
    distances, name = outcome.measured_distances(queries), curves.distance_name(outcome)
    among = _OF_SUCCESSES * outcome.drops_failures
    match measure:
        case "success":
            yield "success rate (%)", percent, outcome.fooled(queries, threshold)
        case "accuracy":
            yield "accuracy (%)", percent, outcome.withstood(queries, threshold)
        case "median":
            yield f"median {name}{among}", median, distances
        case "mean":
            yield f"mean {name}{among}", mean, distances
        case "iterate_mean":  # L0-HSJA's current iterate where it is noted, or the best result.
            column = "iterate_pixels" + f"_at_{queries}" * (queries < outcome.budget)
            if column in outcome.rows and not outcome.stop_at:
                distances = _diagnostic(outcome, column) / outcome.unit
            yield f"mean {name} of the iterate{among}", mean, distances
        case "first_boundary" if "first_boundary_queries" in outcome.rows:
            for quantity in ("distance", "queries"):
                values = _diagnostic(outcome, f"first_boundary_{quantity}")
                yield f"median {quantity} to the boundary{among}", median, values
                yield f"mean {quantity} to the boundary{among}", mean, values


def _diagnostic(outcome: Outcome, column: str) -> Distances:
    """Returns a column of the attack's own, whose -1 is a failure."""
    values = outcome.rows[column].to_numpy(float)[outcome.attacked]
    return outcome.summarised(np.where(values < 0, np.inf, values))
