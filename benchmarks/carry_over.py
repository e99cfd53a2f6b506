"""Measures the adaptive attacks' saving over GSBAK and SparseEvo on another ImageNet model."""

import dataclasses

import numpy as np
from absl import app, flags

import comparison
import querax
import suites
from querax.checks import evaluate
from querax.eight_bit import LEVELS
from querax.models import as_model

MODEL = flags.DEFINE_string("model", "resnet50", "A built-in ImageNet model.")
IMAGES = flags.DEFINE_integer("images", 4, "How many of the untargeted ResNet-18 cases.")
BUDGET = flags.DEFINE_integer("budget", 2000, "The queries of the papers' attacks.")


def main(_: list[str]) -> None:
    rows = []
    for suite in suites.load_suites("resnet18_untargeted"):
        suite = suite.first(IMAGES.value)
        logits = evaluate(as_model(suites.load_model(MODEL.value)), LEVELS[suite.images])
        goal = querax.untargeted(logits.argmax(axis=1))
        suite = dataclasses.replace(suite, model=MODEL.value, goal=goal)
        published = suites.measure(suite.published_attack, suite, 0, budget=BUDGET.value)
        # A share of the budget is enough to show any saving from its reciprocal up.
        least = 2 if suite.paper == "gsbak" else 4
        adaptive = suites.measure(suite.adaptive_attack, suite, 0, budget=BUDGET.value // least)
        needed = comparison.queries_to_match([adaptive], published.distance)
        rows.append(
            {
                "Suite": suite.title,
                "Cases": len(suite.images),
                "Paper's attack: queries": BUDGET.value,
                "Solved": comparison.successes(published.distance),
                "Adaptive: queries to match": f"{needed:.0f}",
                "Saving": f"{BUDGET.value / needed:.1f}x" if np.isfinite(needed) else f"< {least}x",
                "Adaptive: solved": comparison.successes(adaptive.distance),
            }
        )
    comparison.print_table(rows)


if __name__ == "__main__":
    app.run(main)
