"""Compares every attack on ResNet-20, by distance and threat model."""

import dataclasses
from collections.abc import Callable

import matplotlib
import numpy as np
from absl import app, flags
from matplotlib.figure import Figure

import comparison
import suites
from querax_experiments.catalog import parse_attack
from querax_experiments.report import curves, statistics
from querax_experiments.report.tables import format_number

IMAGES = flags.DEFINE_integer("images", 16, "How many cases of each suite.")
BUDGETS = flags.DEFINE_list("budgets", "100,250,1000", "The query counts to tabulate.")
FIGURE = flags.DEFINE_string("figure", None, "Where to draw distance against queries.")

# Each entry is one run, or several of which every image takes its best.
_L2 = {
    "AdaptiveGSBAK": ["adaptive_gsbak"],
    "GSBAK": ["gsbak:reduction_factor=1"],
    "Square": [f"square:radius={radius}" for radius in (0.3, 0.6, 1.2, 2.4)],
    "SimBA": [f"simba:step_size={step}:first_band=32" for step in (0.025, 0.05)],
    "PPBA": [f"ppba:step_size={step}" for step in (0.001, 0.003)],
    "CGBA": ["cgba:reduction_factor=1"],
}
_L0 = {
    "AdaptiveSparseEvo": ["adaptive_sparseevo"],
    "SparseEvo": ["sparseevo"],
    "Pointwise": ["pointwise"],
    "PW-4": ["pointwise:group_size=4"],
    "L0HSJA": ["l0_hsja"],
    "PGD0": ["pgd0:resolution=1:margin_loss=True"],
}

Curve = Callable[[int], np.ndarray]  # Each image's distance within so many queries.


def curve(suite: suites.Suite, texts: list[str], budget: int) -> Curve:
    runs = []
    for attack in map(parse_attack, texts):
        given = suite if attack.needs_start else dataclasses.replace(suite, starts=None)
        runs.append(suites.measure(attack, given, 0, budget=budget))
    return lambda queries: comparison.distances_at(runs, queries).min(axis=0)


def sees(text: str) -> str:
    attack = parse_attack(text)
    return "gradients" if attack.needs_gradient else "scores" if attack.needs_scores else "labels"


def cell(distances: np.ndarray) -> str:
    middle = statistics.median(distances)
    return f"{format_number(middle.median)} ({middle.found})"


def main(_: list[str]) -> None:
    budgets = [int(budget) for budget in BUDGETS.value]
    queries = np.unique(np.geomspace(10, budgets[-1], 100).astype(int))
    with matplotlib.rc_context(curves.STYLE):
        figure = Figure(figsize=(10, 6.5))
        for panels, rivals in zip(figure.subplots(2, 2), (_L2, _L0), strict=True):
            rows = {
                name: {"Attack": name, "Sees": sees(texts[0])} for name, texts in rivals.items()
            }
            for axes, goal in zip(panels, ("untargeted", "targeted"), strict=True):
                suite = suites.load_suites(f"sparseevo_resnet20_{goal}")[0].first(IMAGES.value)
                for colour, (name, texts) in zip(curves.COLOURS, rivals.items(), strict=False):
                    at = curve(suite, texts, budgets[-1])
                    rows[name] |= {f"{goal.title()}, {q}": cell(at(q)) for q in budgets}
                    medians = [statistics.median(at(count)).median for count in queries]
                    axes.plot(queries, medians, color=colour, label=name)
                distance = curves.DISTANCE_NAMES[parse_attack(texts[0]).norm]
                axes.set(title=goal, xlabel="queries", ylabel=f"median {distance}")
                axes.set(xscale="log", yscale="log", xlim=(10, budgets[-1]))
                curves.label_plainly(axes.xaxis)
                curves.label_plainly(axes.yaxis)
            axes.legend(loc="upper left", bbox_to_anchor=(1, 1))
            comparison.print_table(list(rows.values()))
        if FIGURE.value:
            figure.savefig(FIGURE.value, dpi=110)


if __name__ == "__main__":
    app.run(main)
