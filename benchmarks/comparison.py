"""Compares every attack on ResNet-20, in a table and a figure."""

import functools
from collections.abc import Iterator

import numpy as np

from benchmarks import figure, problems, ratios, runs
from benchmarks.data import Options
from benchmarks.ratios import Curves
from benchmarks.tables import Row, cell

# Where an attack has several runs, each image takes its best.
_ATTACKS = {
    "AdaptiveGSBAK": ["adaptive_gsbak"],
    "GSBAK": ["gsbak:reduction_factor=1"],
    "Square": [f"square:radius={radius}" for radius in (0.3, 0.6, 1.2, 2.4)],
    "SimBA": [f"simba:step_size={step}:first_band=32" for step in (0.025, 0.05)],
    "PPBA": [f"ppba:step_size={step}" for step in (0.001, 0.003)],
    "CGBA": ["cgba:reduction_factor=1"],
    "AdaptiveSparseEvo": ["adaptive_sparseevo"],
    "SparseEvo": ["sparseevo"],
    "Pointwise": ["pointwise"],
    "PW-4": ["pointwise:group_size=4"],
    "L0HSJA": ["l0_hsja"],
    "PGD0": ["pgd0:resolution=1:margin_loss=True"],
}


def table(options: Options) -> Iterator[Row]:
    """Gives medians at a tenth, a quarter and all of the budget, with the images solved."""
    chosen = problems.load(options)
    goals = {"Targeted" if "--goal=targeted" in p.flags else "Untargeted": p for p in chosen[::-1]}
    if len(goals) < len(chosen):
        raise ValueError("comparison takes one suite of each goal: try --suites=sparseevo_resnet20")
    panels: figure.Panels = {}
    for name, attacks in ({a: [a] for a in options.attack} if options.attack else _ATTACKS).items():
        row = {}
        for goal, problem in goals.items():
            results = [runs.measure(options, a, problem.flags, problem.cases) for a in attacks]
            best: Curves = functools.reduce(np.minimum, results)
            distance = best.columns.name.upper()
            panels.setdefault((distance, goal), {})[name] = best
            for queries in best.columns[-1] // np.array([10, 4, 1]):
                median, solved = np.median(best[queries]), ratios.solved(best[queries])
                row[f"{goal}, {queries}"] = f"{cell(float(median))} ({solved})"
        yield {"Attack": name, "Distance": distance} | row
    if options.figure:
        figure.draw(panels, options.figure)
