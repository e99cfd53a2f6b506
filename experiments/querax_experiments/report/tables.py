"""A report's tables: long ones for programs, and wide ones for people."""

import itertools
import math
from collections.abc import Sequence

import pandas as pd

from querax_experiments.report import best, statistics
from querax_experiments.report.outcomes import Group, Outcome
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
    if manifest.unanswered:
        facts.append(f"{len(manifest.unanswered):,} left out for lack of a usable answer")
    return ", ".join([*facts, f"{manifest.settings.budget:,} queries for each"]) + "."


def summary(outcomes: Sequence[Outcome]) -> pd.DataFrame:
    """Returns a line for each headline and job, at its full budget."""

    def line(outcome: Outcome) -> dict[str, str]:
        statuses = outcome.rows.status.value_counts().sort_index().items()
        median = statistics.quartiles(outcome.measured_distances(outcome.budget)).value
        return {
            "task": outcome.task,
            "attack": outcome.method,
            "finished": f"{len(outcome.rows)}/{outcome.job.images}",
            "fooled": f"{outcome.fooled(outcome.budget).sum()}/{outcome.attacked.sum()}",
            "median": format_number(median),
            "statuses": ", ".join(f"{n} {status.replace('_', ' ')}" for status, n in statuses),
        }

    return pd.DataFrame([line(o) for group in best.headed_tasks(outcomes).values() for o in group])


def success_rates(group: Group) -> pd.DataFrame:
    """Returns a row for each job, budget and threshold. A threshold of inf takes any success."""
    return pd.DataFrame(
        {"task": outcome.task, "attack": outcome.method, "queries": queries, "threshold": limit}
        | {"successes": (fooled := outcome.fooled(queries, limit)).sum(), "images": len(fooled)}
        | statistics.rate(fooled).as_columns("rate")
        | {"accuracy_under_attack": statistics.rate(outcome.withstood(queries, limit)).value}
        for outcome in group
        for queries, limit in itertools.product(outcome.budgets, [*outcome.thresholds, math.inf])
    )


def median_distances(group: Group) -> pd.DataFrame:
    """Returns a row for each job and budget."""
    rows = []
    for outcome in group:
        for queries in outcome.budgets:
            distances, pixels = outcome.measured_distances(queries), outcome.pixels
            median, first, third = statistics.quartiles(distances)
            mean = statistics.mean(distances).value
            sparsities = {"median_sparsity": median / pixels, "mean_sparsity": mean / pixels}
            rows.append(
                {"task": outcome.task, "attack": outcome.method, "queries": queries}
                | {"found": outcome.fooled(queries).sum(), "images": outcome.attacked.sum()}
                | statistics.median(distances).as_columns("median")
                | {"first_quartile": first, "third_quartile": third, "mean": mean}
                | (sparsities if outcome.job.norm == "l0" else {})
            )
    return pd.DataFrame(rows)


def per_image(outcomes: Sequence[Outcome]) -> pd.DataFrame:
    """Returns the rows of all outcomes in one table."""
    labelled = [o.rows.drop(columns="png").assign(task=o.task, attack=o.method) for o in outcomes]
    rows = pd.concat(labelled, ignore_index=True)
    first, last = ["task", "attack"], ["best_attack"] * ("best_attack" in rows)
    return rows[[*first, *rows.columns.drop(first + last), *last]]


def readable(rates: pd.DataFrame, distances: pd.DataFrame) -> dict[str, pd.DataFrame]:
    """Returns one task's tables by their captions."""
    lines, rate = ["attack", "queries"], "{rate:.1%} [{rate_low:.0%}, {rate_high:.0%}]"
    cells = rates.apply(rate.format_map, axis=1).str.replace("%", "")
    cells = (cells + fill(" {successes}/{images}", rates)).where(rates.images > 0, "no images")
    rates = widen(rates.assign(cell=cells), lines, "threshold", "within {:g}")
    rates = rates.rename(columns={"within inf": "any distance"})
    templates = {
        "fooled": "{found}/{images}",
        "median": "{median}",
        "95% interval": "[{median_low}, {median_high}]",
        "quartiles": "[{first_quartile}, {third_quartile}]",
        "mean": "{mean}",
    } | ({"median sparsity": "{median_sparsity}"} if "median_sparsity" in distances else {})
    columns = {heading: fill(template, distances) for heading, template in templates.items()}
    return {
        "Success rate in percent, its 95% interval, and successes/images": rates,
        "Distance, with failures counted as inf": distances[lines].assign(**columns),
    }


def fill(template: str, table: pd.DataFrame) -> pd.Series:
    """Fills in a template for each row, with its floats rounded for reading."""
    floats = table.select_dtypes("floating").map(format_number)
    return table.assign(**floats).apply(template.format_map, axis=1)


def widen(table: pd.DataFrame, lines: list[str], across: str, heading: str) -> pd.DataFrame:
    """Lays out the column `cell`, under a `heading` that is filled in for each of `across`."""
    wide = table.pivot_table("cell", lines, across, aggfunc="first", sort=False).sort_index(axis=1)
    return wide.rename(columns=heading.format).fillna("-").rename_axis(columns=None).reset_index()


def format_number(value: float) -> str:
    if math.isnan(value):
        return "-"
    return f"{value:,.0f}" if value >= 1000 else f"{value:.3g}"
