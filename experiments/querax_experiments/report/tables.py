"""A report's tables: long ones for programs, and wide ones for people."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import pandas as pd

from querax_experiments.report import statistics
from querax_experiments.report.grid import Grid
from querax_experiments.report.outcomes import Outcome, by_task
from querax_experiments.runs.manifest import Manifest


def describe_run(manifest: Manifest) -> str:
    attacked = [source for source in manifest.sources if source.attacked]
    facts = [f"{manifest.settings.model}: {len(attacked):,} images"]
    correct, labelled = manifest.clean_accuracy()
    if labelled:
        facts.append(f"clean accuracy {correct / labelled:.1%} ({correct:,} of {labelled:,})")
    if guessed := sum(source.model_labelled for source in attacked):
        facts.append(f"{guessed:,} model-labelled")
    if manifest.unreadable:
        facts.append(f"{len(manifest.unreadable):,} unreadable files left out")
    return ", ".join([*facts, f"{manifest.settings.budget:,} queries for each"]) + "."


def summary(outcomes: Sequence[Outcome]) -> pd.DataFrame:
    """Returns a line for each job, at its full budget."""

    def line(outcome: Outcome) -> dict[str, str]:
        middle = statistics.median(outcome.distances_at(outcome.budget))
        statuses = outcome.rows.status.value_counts().sort_index().items()
        return {
            "task": outcome.task,
            "attack": outcome.method,
            "finished": f"{len(outcome.rows)}/{outcome.job.images}",
            "fooled": f"{middle.found}/{middle.images}",
            "median": format_number(middle.median),
            "statuses": ", ".join(f"{n} {status.replace('_', ' ')}" for status, n in statuses),
        }

    return pd.DataFrame([line(o) for group in by_task(outcomes).values() for o in group])


def _cells(
    outcomes: Sequence[Outcome], grid: Grid
) -> Iterator[tuple[Outcome, dict[str, Any], statistics.Distances, list[float]]]:
    for group in by_task(outcomes).values():
        thresholds = [*grid.thresholds_for(group), math.inf]
        for outcome in group:
            for budget in grid.budgets_for(group):
                if budget <= outcome.budget:
                    names = {"task": outcome.task, "attack": outcome.method, "queries": budget}
                    yield outcome, names, outcome.distances_at(budget), thresholds


def success_rates(outcomes: Sequence[Outcome], grid: Grid) -> pd.DataFrame:
    """Returns a row for each job, budget and threshold. A threshold of inf takes any success."""
    return pd.DataFrame(
        names
        | {"threshold": limit}
        | (rate := statistics.success_rate(distances, limit))._asdict()
        | {"accuracy_under_attack": (rate.images - rate.successes) / len(outcome.rows)}
        for outcome, names, distances, thresholds in _cells(outcomes, grid)
        for limit in thresholds
    )


def median_distances(outcomes: Sequence[Outcome], grid: Grid) -> pd.DataFrame:
    """Returns a row for each job and budget."""
    rows = []
    for outcome, names, distances, _ in _cells(outcomes, grid):
        middle, mean = statistics.median(distances), statistics.mean(distances)
        pixels = math.prod(outcome.manifest.settings.image_size)
        shares = {"median_sparsity": middle.median / pixels, "mean_sparsity": mean / pixels}
        rows.append(
            names | middle._asdict() | {"mean": mean} | (shares if outcome.job.norm == "l0" else {})
        )
    return pd.DataFrame(rows)


def per_image(outcomes: Sequence[Outcome]) -> pd.DataFrame:
    """Returns every job's rows in one table."""
    labelled = [o.rows.drop(columns="png").assign(task=o.task, attack=o.method) for o in outcomes]
    rows = pd.concat(labelled, ignore_index=True)
    return rows[["task", "attack", *rows.columns.drop(["task", "attack"])]]


def readable(rates: pd.DataFrame, medians: pd.DataFrame, task: str) -> dict[str, pd.DataFrame]:
    """Returns one task's tables by their captions."""

    def rate(row: Any) -> str:
        if not row.images:
            return "no images"
        interval = f"[{100 * row.rate_low:.0f}, {100 * row.rate_high:.0f}]"
        return f"{100 * row.rate:.1f} {interval} {row.successes}/{row.images}"

    def between(low: str, high: str) -> Callable[[Any], str]:
        return lambda row: f"[{format_number(row[low])}, {format_number(row[high])}]"

    rates, medians = rates[rates.task == task], medians[medians.task == task]
    wide = rates.assign(cell=rates.apply(rate, axis=1)).pivot_table(
        "cell", ["attack", "queries"], "threshold", aggfunc="first", sort=False
    )
    wide = wide.rename(columns=lambda t: f"within {t:g}" if t < math.inf else "any distance")
    distances = medians[["attack", "queries"]].assign(
        **{
            "fooled": medians.apply(lambda row: f"{row.found}/{row.images}", axis=1),
            "median": medians["median"].map(format_number),
            "95% interval": medians.apply(between("median_low", "median_high"), axis=1),
            "quartiles": medians.apply(between("first_quartile", "third_quartile"), axis=1),
            "mean": medians["mean"].map(format_number),
        }
    )
    if "median_sparsity" in medians and medians.median_sparsity.notna().any():
        distances["median sparsity"] = medians.median_sparsity.map(format_number)
    return {
        "Success rate in percent, its 95% interval, and successes/images": (
            wide.rename_axis(columns=None).reset_index()
        ),
        "Distance, with failures counted as inf": distances,
    }


def format_number(value: float) -> str:
    if math.isnan(value):
        return "-"
    return f"{value:,.0f}" if value >= 1000 else f"{value:.3g}"
