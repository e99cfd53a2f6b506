"""Turns off one part of an adaptive attack at a time, on ResNet-20."""

import dataclasses

from absl import app, flags

import comparison
import suites

IMAGES = flags.DEFINE_integer("images", 16, "How many cases of each suite.")

VARIANTS = {
    "gsbak_resnet20_(untargeted_k1_f1|targeted_k3)": [
        {"learn_energy": False},
        {"staleness": False},
        {"low_pass": 0},
        {"momentum": 0},
    ],
    "sparseevo_resnet20": [
        {"plateau_rate": 0},
        {"size_weight": 0},
        {"blame_weight": 0},
        {"patches": False},
        {"sharpen_rate": 0},
        {"contrast": 0.5},
    ],
}


def main(_: list[str]) -> None:
    for pattern, variants in VARIANTS.items():
        rows = [{"Setting": f"`{name}={value}`"} for v in variants for name, value in v.items()]
        for suite in suites.load_suites(pattern):
            suite, budget = suite.first(IMAGES.value), suite.budgets[-1] // 4
            whole = suites.measure(suite.adaptive_attack, suite, 0, budget=budget)
            for row, settings in zip(rows, variants, strict=True):
                attack = dataclasses.replace(suite.adaptive_attack, **settings)
                distances = suites.measure(attack, suite, 0, budget=budget).distance
                ratio = comparison.paired_ratio(distances[None], whole.distance)
                heading = f"{suite.title}, {budget} queries ({whole.found.sum()} solved)"
                row[heading] = f"{ratio} ({comparison.successes(distances)})"
        comparison.print_table(rows)


if __name__ == "__main__":
    app.run(main)
