"""Combines a task's black-box attacks into the headline: each image's best result."""

import dataclasses
from collections.abc import Sequence

import numpy as np
import pandas as pd

from querax import History
from querax_experiments.report.outcomes import Group, Outcome, by_task

NAME = "best per image"


def headed_tasks(outcomes: Sequence[Outcome]) -> dict[str, list[Outcome]]:
    """Returns each task's rows: the best of several black-box attacks, they, and the white box."""
    tasks = {}
    for task, group in by_task(outcomes).items():
        black_box = [outcome for outcome in group if not outcome.white_box]
        cases = [case for outcome in black_box for case in set(outcome.cases())]
        # Without a shared image there is no best, only a mixture of budgets.
        headline = [combine(black_box)] if len(set(cases)) < len(cases) else []
        tasks[task] = headline + black_box + [outcome for outcome in group if outcome.white_box]
    return tasks


def combine(members: Group) -> Outcome:
    """Returns the best results on every image that any member has finished.

    At a count of queries, each member has had that many, or else its whole budget.
    """
    results = pd.concat(map(_results, members), ignore_index=True)
    results["place"] = pd.factorize(results.case)[0]  # The image's position in the new outcome.
    results["queries"] = results.groupby("place").queries.transform("sum")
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
    return dataclasses.replace(
        longest,
        method=NAME,
        job=dataclasses.replace(longest.job, images=planned),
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
