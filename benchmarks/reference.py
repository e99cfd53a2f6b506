"""Compares GSBAK and SparseEvo with their authors' code, at the last two budgets."""

from absl import app, flags

import comparison
import suites

PATTERN = flags.DEFINE_string("suites", "resnet20|resnet18_untargeted", "Which reference files.")


def main(_: list[str]) -> None:
    rows = []
    for suite in suites.load_suites(PATTERN.value):
        runs = suites.measure_seeds(suite.published_attack, suite)
        for budget, theirs in list(zip(suite.budgets, suite.distances.T, strict=True))[-2:]:
            ours = comparison.distances_at(runs, budget)
            rows.append(
                {
                    "Suite": suite.title,
                    "Cases x seeds": f"{len(theirs)} x {len(runs)}",
                    "Queries": budget,
                    "Our distance / theirs": comparison.paired_ratio(ours, theirs),
                    "We solve": comparison.successes(ours),
                    "They solve": comparison.successes(theirs),
                }
            )
    comparison.print_table(rows)


if __name__ == "__main__":
    app.run(main)
