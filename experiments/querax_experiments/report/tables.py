"""A report's tables: long ones for programs, and wide ones for people."""

import itertools
import math
import textwrap
from collections.abc import Sequence
from typing import NamedTuple

import pandas as pd

from querax_experiments.report import statistics, wording
from querax_experiments.report.outcomes import Group, Outcome
from querax_experiments.runs.manifest import Manifest

LINE_LENGTH = 100


class Table(NamedTuple):
    """A table for people. Its first `keys` columns say what each row is about."""

    caption: str
    cells: pd.DataFrame
    keys: int

    def to_text(self) -> str:
        return f"{textwrap.fill(self.caption, LINE_LENGTH)}\n{self.cells.to_string(index=False)}"


def describe_run(manifest: Manifest) -> str:
    attacked = [source for source in manifest.sources if source.attacked]
    facts = [f"{manifest.model_name}: {len(attacked):,} images"]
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


def provenance(jobs: Group) -> tuple[str, str]:
    """Returns what a run attacked, and what it would take to repeat it."""
    manifest, settings = jobs[0].manifest, jobs[0].manifest.settings
    facts = [
        "Images at {}x{} pixels ({})".format(*settings.image_size, settings.resize),
        f"precision {settings.precision}",
        f"seed {settings.seed}",
        f"weights {(manifest.weights_sha256 or 'not hashed')[:12]}",
        f"{wording.queries(sum(job.job.check_queries for job in jobs))} to check the model",
        ", ".join(f"{library} {version}" for library, version in manifest.versions.items()),
    ]
    attacks = wording.listing(job.method for job in jobs)
    return f"{describe_run(manifest)} Attacked by {attacks}.", "; ".join(filter(None, facts)) + "."


def summary(rows: Sequence[Outcome]) -> Table:
    """Returns a line for each row, at its full budget."""

    def line(row: Outcome) -> dict[str, str]:
        statuses = row.rows.status.value_counts().sort_index().items()
        median = statistics.quartiles(row.measured_distances(row.budget)).value
        return {
            "task": row.task,
            "attack": row.method,
            "finished": f"{len(row.rows)}/{row.job.images}",
            "fooled": _fooled(row, row.budget),
            "median": wording.distance(row.job.norm, median),
            "statuses": ", ".join(f"{n} {status.replace('_', ' ')}" for status, n in statuses),
        }

    return Table("Each attack at its full budget.", pd.DataFrame(map(line, rows)), keys=2)


def side_by_side(headlines: Group) -> Table:
    """Returns a column for each headline of a threat, at its full budget."""
    first, norm = headlines[0], headlines[0].job.norm
    measure = wording.withstanding(first.job, first.manifest.settings)
    thresholds = sorted({limit for row in headlines for limit in row.thresholds})

    def column(row: Outcome) -> dict[str, str]:
        def withstood(limit: float) -> str:
            if not row.is_measured_at(limit):
                return wording.NOT_SHOWN
            return wording.rate(statistics.rate(row.withstood(row.budget, limit)))

        median = statistics.median(row.measured_distances(row.budget))
        return {
            "attack": row.method,
            "the attacker saw": wording.ACCESS_NAMES[row.job.access],
            "queries for each image": f"{row.total_budget:,}",
            "images": f"{row.evaluated.sum():,}" + ", all classified correctly" * row.only_correct,
            f"{measure} unchanged": wording.rate(statistics.rate(row.attacked[row.evaluated])),
            **{f"{measure} within {wording.threshold(norm, t)}": withstood(t) for t in thresholds},
            f"median {wording.DISTANCE_NAMES[norm]}": wording.with_interval(norm, median),
        }

    cells = pd.DataFrame(map(column, headlines), [row.model for row in headlines]).T
    caption = f"Robustness against {first.threat_title}. Brackets are 95% intervals."
    return Table(caption, cells.reset_index(names="model", allow_duplicates=True), keys=1)


def of_task(group: Group) -> list[Table]:
    """Returns a task's success rates and distances, for each attack and budget."""
    lines = [(outcome, queries) for outcome in group for queries in outcome.budgets]
    thresholds = sorted({limit for outcome in group for limit in outcome.thresholds})
    rates = pd.DataFrame(_rate_cells(*line, thresholds) for line in lines)
    distances = pd.DataFrame(_distance_cells(*line) for line in lines)
    says_nothing = distances.isin([wording.NOT_SHOWN, wording.TOO_FEW]).all()
    about_rates = "Images fooled within each distance, with 95% intervals."
    about_distances = (
        "Size of the smallest change found, with the median's 95% interval. A dash means that too "
        "few images were fooled, or that searches were ended early."
    )
    note = " Queries are those of each attack." * any(outcome.members for outcome in group)
    return [
        Table(f"{group[0].title}. {about_rates}{note}", rates, keys=2),
        Table(
            f"{group[0].title}. {about_distances}{note}", distances.loc[:, ~says_nothing], keys=2
        ),
    ]


def _rate_cells(outcome: Outcome, queries: int, thresholds: Sequence[float]) -> dict[str, str]:
    def cell(limit: float) -> str:
        if not outcome.is_measured_at(limit):
            return wording.NOT_SHOWN
        rate = wording.rate(statistics.rate(outcome.fooled(queries, limit)))
        return rate + _damage_note(outcome.damaged(queries, limit))

    return (
        {"attack": outcome.method, "queries": f"{queries:,}"}
        | {"images": f"{outcome.attacked.sum():,}"}
        | {f"within {wording.threshold(outcome.job.norm, t)}": cell(t) for t in thresholds}
        | {"any distance": cell(math.inf)}
    )


def _distance_cells(outcome: Outcome, queries: int) -> dict[str, str]:
    norm, distances = outcome.job.norm, outcome.measured_distances(queries)
    median, first, third = statistics.quartiles(distances)
    mean = statistics.mean(distances).value
    cells = {
        "attack": outcome.method,
        "queries": f"{queries:,}",
        "fooled": _fooled(outcome, queries),
        "median": wording.with_interval(norm, statistics.median(distances)),
        "quartiles": (
            f"{wording.distance(norm, first)} to {wording.distance(norm, third)}"
            if third < math.inf
            else wording.NOT_SHOWN
        ),
        "mean": wording.distance(norm, mean) if mean < math.inf else wording.NOT_SHOWN,
    }
    if norm == "l0":
        cells["median share of pixels"] = wording.distance(norm, median / outcome.pixels)
    return cells


def _fooled(outcome: Outcome, queries: int) -> str:
    fooled = outcome.fooled(queries)
    return f"{fooled.sum()}/{len(fooled)}{_damage_note(outcome.damaged(queries))}"


def _damage_note(damaged: int) -> str:
    return f" ({damaged:,} damaged)" if damaged else ""


def success_rates(group: Group) -> pd.DataFrame:
    """Returns a row for each job, budget and threshold. A threshold of inf takes any success."""
    return pd.DataFrame(
        {"task": outcome.task, "attack": outcome.method, "queries": queries, "threshold": limit}
        | {"successes": (fooled := outcome.fooled(queries, limit)).sum(), "images": len(fooled)}
        | statistics.rate(fooled).as_columns("rate")
        | {"accuracy_under_attack": statistics.rate(outcome.withstood(queries, limit)).value}
        | {"damaged": outcome.damaged(queries, limit)}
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
