"""Measures how many fewer queries the adaptive attacks need than the authors' code."""

from collections.abc import Sequence
from typing import Any

import matplotlib
import numpy as np
from absl import app, flags
from matplotlib.axes import Axes
from matplotlib.figure import Figure

import comparison
import querax
import suites
from querax_experiments.report import curves

# The reduction factor that serves the authors best is 1 on ResNet-20 and 4 on ResNet-18.
PATTERN = flags.DEFINE_string("suites", "_f1|resnet18|sparseevo", "Which reference files.")
FIGURE = flags.DEFINE_string("figure", None, "Where to draw distance against queries.")


def summarise(suite: suites.Suite, runs: Sequence[querax.Result]) -> dict[str, Any]:
    budget, theirs = suite.budgets[-1], suite.distances[:, -1]
    needed = comparison.queries_to_match(runs, theirs)
    ratio = comparison.paired_ratio(comparison.distances_at(runs, budget), theirs)
    shortfalls = [
        f"{comparison.successes(ours)} against {comparison.successes(column)} at {queries}"
        for queries, column in zip(suite.budgets, suite.distances.T, strict=True)
        for ours in [comparison.distances_at(runs, queries)]
        if 4 * queries >= budget and np.isfinite(ours).sum(axis=1).min() < np.isfinite(column).sum()
    ]
    return {
        "Suite": suite.title,
        "Cases x seeds": f"{len(theirs)} x {len(runs)}",
        "Their queries": budget,
        "Ours": f"{needed:.0f}",
        "Saving": f"{budget / needed:.1f}x",
        "Distance / theirs": ratio,
        "Worst image": f"{ratio.worst:.2f}",
        "Fewer successes": "; ".join(shortfalls) or "never",
    }


def plot(axes: Axes, suite: suites.Suite, runs: Sequence[querax.Result]) -> None:
    """Draws medians, which unlike geometric means exist before every case is solved."""
    queries = np.linspace(0, suite.budgets[-1], 201).astype(int)
    ours = [np.median(comparison.distances_at(runs, count)) for count in queries]
    axes.plot(queries, ours, color=curves.COLOURS[0], label="querax, adaptive")
    theirs = np.median(suite.distances, axis=0)
    axes.plot(suite.budgets, theirs, "o--", color=curves.COLOURS[1], label="the authors' code")
    name = curves.DISTANCE_NAMES[suite.adaptive_attack.norm]
    axes.set(title=suite.title, xlabel="queries", ylabel=f"median {name}", yscale="log")
    axes.set_xlim(left=0)
    axes.title.set_fontsize(9)
    curves.label_plainly(axes.yaxis)


def main(_: list[str]) -> None:
    measured = [
        (suite, suites.measure_seeds(suite.adaptive_attack, suite))
        for suite in suites.load_suites(PATTERN.value)
    ]
    comparison.print_table([summarise(*pair) for pair in measured])
    if FIGURE.value:
        with matplotlib.rc_context(curves.STYLE):
            rows = -(-len(measured) // 4)
            figure = Figure(figsize=(12.5, 2.7 * rows))
            for index, pair in enumerate(measured, start=1):
                plot(figure.add_subplot(rows, 4, index), *pair)
            figure.axes[0].legend()
            figure.savefig(FIGURE.value, dpi=110)


if __name__ == "__main__":
    app.run(main)
