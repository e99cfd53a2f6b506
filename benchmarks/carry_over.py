"""Measures the adaptive attacks' saving over GSBAK and SparseEvo on another model."""

import dataclasses
import functools

import numpy as np
from absl import app, flags

import comparison
import querax
import querax_models
import suites
from querax.checks import evaluate
from querax.eight_bit import LEVELS
from querax.models import as_model

MODEL = flags.DEFINE_string("model", "resnet50", "A built-in model.")
WEIGHTS = flags.DEFINE_string("weights", None, "A file of other weights for it.")
IMAGES = flags.DEFINE_integer("images", 4, "How many of the untargeted cases.")
BUDGET = flags.DEFINE_integer("budget", 2000, "The queries of the papers' attacks.")
NORMS = flags.DEFINE_list("norms", "l2,l0", "Which attacks to compare.")


def main(_: list[str]) -> None:
    rows = []
    is_small = querax_models.card(MODEL.value).image_size == 32
    model = suites.load_model(MODEL.value, WEIGHTS.value)
    for suite in suites.load_suites(
        "resnet20_untargeted_k1(_f1)?$" if is_small else "resnet18_untargeted"
    ):
        if suite.adaptive_attack.norm not in NORMS.value:
            continue
        suite = suite.first(IMAGES.value)
        goal = querax.untargeted(evaluate(as_model(model), LEVELS[suite.images]).argmax(axis=1))
        suite = dataclasses.replace(suite, model=MODEL.value, goal=goal)
        measure = functools.partial(
            suites.measure, suite=suite, seed=0, model=model, tag=WEIGHTS.value or ""
        )
        published = measure(suite.published_attack, budget=BUDGET.value)
        # A share of the budget is enough to show any saving from its reciprocal up.
        least = 2 if suite.paper == "gsbak" else 4
        adaptive = measure(suite.adaptive_attack, budget=BUDGET.value // least)
        needed = comparison.queries_to_match([adaptive], published.distance)
        ratio = comparison.paired_ratio(adaptive.distance[None], published.distance)
        rows.append(
            {
                "Suite": suite.title,
                "Cases": len(suite.images),
                "Paper's attack: queries": BUDGET.value,
                "Solved": comparison.successes(published.distance),
                "Median distance": f"{np.median(published.distance):.3g}",
                "Adaptive: queries to match": f"{needed:.0f}",
                "Saving": f"{BUDGET.value / needed:.1f}x" if np.isfinite(needed) else f"< {least}x",
                "Adaptive: queries": BUDGET.value // least,
                "Its distance / the paper's": ratio,
                "Adaptive: solved": comparison.successes(adaptive.distance),
            }
        )
    comparison.print_table(rows)


if __name__ == "__main__":
    app.run(main)
