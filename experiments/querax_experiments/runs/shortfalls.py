"""Says where a job's stored results show less than they seem to."""

from collections.abc import Iterator
from typing import Any

import pandas as pd

from querax import Status
from querax.status import NOT_EVALUATED
from querax_experiments.runs.manifest import Job
from querax_experiments.runs.store import parse_labels


def evaluated(rows: pd.DataFrame) -> pd.Series:
    return rows.found | ~rows.status.isin([status.name.lower() for status in NOT_EVALUATED])


def unevaluated(rows: pd.DataFrame) -> Iterator[str]:
    """Yields a sentence for each reason that kept the attack from trying some images."""
    for name, count in rows.status[~evaluated(rows)].value_counts().items():
        status = Status[name.upper()]
        retry = " The same command tries them again." * (status == Status.INVALID_SCORES)
        yield (
            f"{count} of {len(rows)} images were not evaluated ({name}). "
            f"{status.explanation}{retry}"
        )


def unrepeatable(job: Job, rows: pd.DataFrame) -> Iterator[str]:
    """Results lie at the boundary, so their `top_after` shows noise that nothing else did."""
    successes = rows[rows.found & (rows.status != "already_adversarial")]
    lost = sum(not _meets_goal(job, row) for row in successes.itertuples())
    if lost and not job.is_random:
        yield (
            f"{lost} of {len(successes)} successes did not hold when the model was asked again, "
            "so it may be random and these results are unreliable"
            + ("." if job.checked else ". Give another --out, and leave out --nocheck.")
        )


def _meets_goal(job: Job, row: Any) -> bool:
    top = set(parse_labels(row.top_after)[: job.k])
    if job.goal == "targeted":
        return top == set(parse_labels(row.targets))
    return bool(top) and top.isdisjoint(parse_labels(row.labels))
