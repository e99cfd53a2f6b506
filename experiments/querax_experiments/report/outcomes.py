"""Gathers what the jobs of some runs have finished."""

import collections
import dataclasses
import itertools
from collections.abc import Sequence

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float

from querax import History
from querax_experiments.runs.manifest import Job, Manifest
from querax_experiments.runs.store import Part, RunFolder


@dataclasses.dataclass(frozen=True)
class Outcome:
    """The finished images of one job.

    Attributes:
        run: The name of its run.
        method: A name that sets it apart from the other jobs of its task.
        manifest: Its run.
        job: The job.
        parts: Its finished batches.
        rows: Their rows, indexed by batch and by row within the batch.
        history: Their histories, by position in `rows`.
    """

    run: str
    method: str
    manifest: Manifest
    job: Job
    parts: list[Part]
    rows: pd.DataFrame
    history: History

    @property
    def task(self) -> str:
        """What jobs must share to be compared in one table."""
        job, settings = self.job, self.manifest.settings
        goal = job.goal + " from the top K" * (settings.source_set == "top_k")
        if job.goal == "targeted" and settings.target_choice != "image":
            goal += f" at {settings.target_choice} classes"
        return f"{settings.model}, {goal}, K={job.k}, {job.norm.upper()}"

    @property
    def budget(self) -> int:
        return self.manifest.settings.budget

    @property
    def attacked(self) -> Bool[np.ndarray, " images"]:
        """The images that did not meet the goal already. Every statistic is over these."""
        return (self.rows.status != "already_adversarial").to_numpy()

    def distances_at(self, queries: int) -> Float[np.ndarray, " attacked"]:
        return self.history.distance_at(queries, len(self.rows))[self.attacked]


def read_runs(folders: Sequence[RunFolder]) -> list[Outcome]:
    """Returns each job that has finished a batch. Folders with shards of one run are joined."""
    shards = collections.defaultdict[str, list[tuple[RunFolder, Manifest]]](list)
    for folder in folders:
        manifest = folder.manifest()
        sharded = manifest.settings.shard_count > 1
        name = manifest.identity() if sharded else str(folder.path.resolve())
        shards[name].append((folder, manifest))

    outcomes = []
    for copies in shards.values():
        first, manifest = copies[0]
        for job in manifest.jobs:
            if parts := _each_shard_once(job, [folder for folder, _ in copies]):
                outcomes.append(_read_job(str(first.path), manifest, job, parts))

    names = collections.Counter((outcome.task, outcome.method) for outcome in outcomes)
    return [
        dataclasses.replace(outcome, method=f"{outcome.method} ({outcome.run})")
        if names[outcome.task, outcome.method] > 1
        else outcome
        for outcome in outcomes
    ]


def _each_shard_once(job: Job, folders: Sequence[RunFolder]) -> list[Part]:
    """Takes each shard's batches from the folder that has the most of them."""
    fullest: dict[str, list[Part]] = {}
    for folder in folders:
        for shard, parts in itertools.groupby(folder.finished_parts(job), lambda part: part.shard):
            fullest[shard] = max(fullest.get(shard, []), list(parts), key=len)
    return [part for shard in sorted(fullest) for part in fullest[shard]]


def _read_job(run: str, manifest: Manifest, job: Job, parts: list[Part]) -> Outcome:
    tables, histories, first_row = [], [], 0
    for part in parts:
        rows, history = part.rows(), part.history()
        columns = history.row, history.queries, history.distance
        histories.append(History(*(column.to_numpy() for column in columns)).after(first_row))
        tables.append(rows)
        first_row += len(rows)
    rows = pd.concat(tables, keys=range(len(parts)))
    method = job.attack + ", 8-bit" * manifest.settings.quantize
    return Outcome(run, method, manifest, job, parts, rows, History.join(histories))


def by_task(outcomes: Sequence[Outcome]) -> dict[str, list[Outcome]]:
    groups = collections.defaultdict(list)
    for outcome in outcomes:
        groups[outcome.task].append(outcome)
    return groups
