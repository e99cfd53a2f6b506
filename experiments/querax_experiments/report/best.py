"""Combines a task's black-box attacks into one row, of each image's best result.

Attacks that had surrogates knew more than the others, so the two are never combined.
"""

import dataclasses
import itertools
from collections.abc import Sequence

import numpy as np
import pandas as pd

from querax import History
from querax_experiments.report import wording
from querax_experiments.report.outcomes import Group, Outcome, grouped

NAME = "best per image"


def headed_tasks(outcomes: Sequence[Outcome]) -> dict[str, list[Outcome]]:
    """Returns each task's rows: for each kind of attacker its best row, if any, and its jobs."""
    tasks: dict[str, list[Outcome]] = {}
    for task, group in grouped(outcomes, "task").items():
        tasks[task] = []
        for jobs in by_attacker(group):
            cases = [case for job in jobs for case in set(job.cases())]
            # Without a shared image there is no best, only a mixture of budgets.
            has_best = len(set(cases)) < len(cases) and not jobs[0].white_box
            tasks[task] += [combine(jobs), *jobs] if has_best else jobs
    return tasks


def by_attacker(jobs: Group) -> list[Group]:
    """Splits jobs into those that only had queries, those with surrogates, and white-box ones."""

    def kind(job: Outcome) -> tuple[bool, bool]:
        return job.white_box, bool(job.job.surrogates)

    return [list(alike) for _, alike in itertools.groupby(sorted(jobs, key=kind), kind)]


def headlines(rows: Group) -> list[Outcome]:
    """Returns the rows to quote: each best row, and each job that is part of none."""
    combined = {(member.task, member.method) for row in rows for member in row.members}
    return [row for row in rows if (row.task, row.method) not in combined]


def combine(members: Group) -> Outcome:
    """Returns the best results on every image that any member has finished.

    At a count of queries, each member has had that many, or else its whole budget.
    """
    results = pd.concat(map(_results, members), ignore_index=True)
    results["place"] = pd.factorize(results.case)[0]  # The image's position in the new outcome.
    counts = ["queries", "confirming_queries"]
    results[counts] = results.groupby("place")[counts].transform("sum")
    # Of equal distances, one that says more about the model wins.
    ranked = results.sort_values(["place", "distance", "is_left_out", "is_stopped"])
    winners = ranked.drop_duplicates("place").reset_index(drop=True)

    histories = []
    for member in members:
        places = results.place[results.best_attack == member.method].to_numpy()
        image, queries, distance = member.history
        within = queries <= member.budget
        histories.append(History(places[image[within]], queries[within], distance[within]))

    longest = max(members, key=lambda member: member.budget)
    planned = max(len(winners), *(member.job.images for member in members))
    surrogates = list(dict.fromkeys(name for member in members for name in member.job.surrogates))
    access = "scores" if any(m.job.access == "scores" for m in members) else longest.job.access
    return dataclasses.replace(
        longest,
        method=wording.with_surrogates(NAME, surrogates),
        job=dataclasses.replace(longest.job, images=planned, surrogates=surrogates, access=access),
        parts=[],
        rows=winners.drop(columns=["case", "place", "is_left_out", "is_stopped", "stop_at"]),
        history=History.join(histories),
        stop_at=max(winners.stop_at[winners.is_stopped], default=0.0),
        members=members,
    )


def _results(member: Outcome) -> pd.DataFrame:
    """Returns a member's rows without its diagnostics, and with what ranks them."""
    distance = member.history.distance_at(member.budget, len(member.rows))
    return member.rows.loc[:, :"png"].assign(
        found=np.isfinite(distance),
        distance=distance.astype(str).astype(float),  # The same digits as in `rows.csv`.
        best_attack=member.method,
        case=member.cases(),
        is_left_out=~member.evaluated,
        is_stopped=member.rows.status == "close_enough",
        stop_at=member.stop_at,
    )
