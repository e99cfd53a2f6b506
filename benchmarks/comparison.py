"""Paired comparisons of distances, and the tables that show them."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

import querax

Distances = Float[np.ndarray, "seeds cases"]

_RESAMPLES = 2000


class Ratio(NamedTuple):
    """A geometric mean of paired ratios, its 95% interval, and the worst case's ratio."""

    mean: float
    low: float
    high: float
    worst: float

    def __str__(self) -> str:
        return "-" if np.isnan(self.mean) else f"{self.mean:.2f} [{self.low:.2f}, {self.high:.2f}]"


def distances_at(runs: Sequence[querax.Result], queries: int) -> Distances:
    return np.stack([run.distance_at(queries) for run in runs])


def paired_ratio(ours: Distances, theirs: Float[np.ndarray, " cases"]) -> Ratio:
    """Compares the cases that both sides solved. The bootstrap resamples cases, not seeds."""
    solved = np.isfinite(ours) & np.isfinite(theirs) & (theirs > 0)
    if not solved.any():
        return Ratio(*4 * [np.nan])
    logs = np.ma.log(np.ma.masked_array(ours, ~solved) / theirs).mean(axis=0).compressed()
    means = np.random.default_rng(0).choice(logs, (_RESAMPLES, len(logs))).mean(axis=1)
    return Ratio(*np.exp([logs.mean(), *np.quantile(means, [0.025, 0.975]), logs.max()]))


def queries_to_match(runs: Sequence[querax.Result], theirs: Float[np.ndarray, " cases"]) -> float:
    """Returns the first count at which our geometric mean is at most theirs, or inf.

    Both are over the cases that they solved, so each of our seeds must solve all of those.
    """
    solved = np.isfinite(theirs) & (theirs > 0)
    counts = np.unique(np.concatenate([run.history.queries for run in runs]))
    goal = np.log(theirs[solved]).mean()
    matched = (c for c in counts if np.log(distances_at(runs, c)[:, solved]).mean() <= goal)
    return float(next(matched, np.inf))


def successes(distances: Distances) -> str:
    """Returns the count for each seed, or one count if they agree."""
    counts = np.isfinite(np.atleast_2d(distances)).sum(axis=1).tolist()
    return ", ".join(map(str, counts if len(set(counts)) > 1 else counts[:1]))


def print_table(rows: Iterable[Mapping[str, Any]]) -> None:
    """Prints a Markdown table, a row at a time."""
    for index, row in enumerate(rows):
        for line in [row, ["---"] * len(row)] * (index == 0) + [row.values()]:
            print(f"| {' | '.join(map(str, line))} |", flush=True)
    print()
