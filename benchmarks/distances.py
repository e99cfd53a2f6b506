"""The two tables that set an attack against a baseline: the authors' results, or an attack."""

from collections.abc import Callable, Iterator

import numpy as np

from benchmarks import figure, problems, ratios, runs
from benchmarks.data import Options
from benchmarks.ratios import Curves
from benchmarks.tables import Row


def ratio_table(options: Options) -> Iterator[Row]:
    """Compares distances at equal queries: at the budget, or at the authors' last two."""
    for row, ours, theirs in _pairs(options, default_attack=lambda published: published):
        shared = theirs.columns.intersection(ours.columns)
        if shared.empty:
            raise ValueError(f"the authors' results begin at {theirs.columns[0]} queries")
        for queries in shared[-1 if options.baseline else -2 :]:
            yield row | _compare(ours.loc[:, :queries], theirs.loc[:, :queries])


def saving_table(options: Options) -> Iterator[Row]:
    """Measures how many times fewer queries an attack needs for the baseline's final distance."""
    for row, ours, theirs in _pairs(
        options, lambda published: "adaptive_" + published.split(":")[0]
    ):
        budget, final = theirs.columns[-1], theirs.iloc[:, -1]
        checked = [budget // 4, budget // 2, budget] if options.baseline else theirs.columns
        shortfalls = [
            f"{ratios.solved(ours[queries])} against {ratios.solved(theirs[queries])} at {queries}"
            for queries in ours.columns[budget // 4 :].intersection(checked)
            if (ratios.successes(ours[queries]) < ratios.successes(theirs[queries])).any()
        ]
        logs = ratios.log_ratios(ours.iloc[:, -1], final)
        saving = {
            "Baseline's queries": budget,
            "Baseline's median": np.median(final),
            "Queries to match": ratios.queries_to_match(ours, final)[0](),
            "Saving": ratios.saving(ours, theirs),
            "Worst image": f"{np.exp(logs.max()):.2f}" if len(logs) else "-",
            "Fewer successes": "; ".join(shortfalls) or "never",
        }
        yield row | _compare(ours, theirs) | saving


def _pairs(
    options: Options, default_attack: Callable[[str], str]
) -> Iterator[tuple[Row, Curves, Curves]]:
    if options.model and not (options.attack and options.baseline):
        raise ValueError("--model needs --attack and --baseline")
    panels: figure.Panels = {}
    for problem in problems.load(options):
        theirs = problem.authors
        if options.baseline or theirs is None:
            theirs = runs.measure(options, options.baseline, problem.flags, problem.cases)
        for attack in options.attack or [default_attack(problem.published)]:
            ours = runs.measure(options, attack, problem.flags, problem.cases)
            if ours.columns.name != theirs.columns.name:
                raise ValueError(f"{attack} and the baseline of {problem.name} differ in distance")
            panel = panels.setdefault((ours.columns.name.upper(), problem.name), {})
            panel |= {options.baseline or "the authors' code": theirs, attack: ours}
            yield {"Problem": problem.name, "Attack": attack}, ours, theirs
    if options.figure:
        figure.draw(panels, options.figure)


def _compare(ours: Curves, theirs: Curves) -> Row:
    """Compares each side's last distances."""
    counts = ours.groupby("seed").size()
    return {
        "Images x seeds": f"{counts.max()} x {len(counts)}",
        "Queries": ours.columns[-1],
        "Distance ratio": ratios.ratio(ours.iloc[:, -1], theirs.iloc[:, -1]),
        "Solved": ratios.solved(ours.iloc[:, -1]),
        "Baseline solves": ratios.solved(theirs.iloc[:, -1]),
    }
