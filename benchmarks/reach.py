"""Counts the queries that attacks need to come within a given distance."""

import itertools
from collections.abc import Iterator

import numpy as np

from benchmarks import problems, runs
from benchmarks.data import Options
from benchmarks.tables import Row


def table(options: Options) -> Iterator[Row]:
    """Gives each attack each bound as `--stop_at`, and in place of any `BOUND` in its text."""
    if not (options.model and options.attack and options.bound):
        raise ValueError("reach needs --model, --attack and --bound")
    cells = itertools.product(problems.load(options), options.bound, options.attack)
    for problem, bound, attack in cells:
        flags = [*problem.flags, f"--stop_at={bound}"]
        best = runs.measure(options, attack.replace("BOUND", str(bound)), flags, problem.cases)
        is_outside = best.to_numpy() > np.float32(bound)  # Distances are float32.
        # An image that never comes within the bound counts as the whole budget.
        queries = is_outside[:, :-1].sum(axis=1)
        yield {
            "Problem": problem.name,
            "Bound": bound,
            "Attack": attack,
            "Cases": len(best),
            "Within it": np.sum(~is_outside[:, -1]),
            "Mean queries": queries.mean(),
            "Median": np.median(queries),
        }
