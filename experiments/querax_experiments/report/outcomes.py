"""Gathers what the jobs of some runs have finished."""

import collections
import dataclasses
import itertools
import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from querax import History
from querax.status import NOT_EVALUATED
from querax_experiments.report import wording
from querax_experiments.report.same_model import model_names
from querax_experiments.report.statistics import Distances, Marks
from querax_experiments.runs.manifest import Job, Manifest
from querax_experiments.runs.store import Part, RunFolder, parse_labels

# A result is damaged beyond this share of the distance from a black image to a white one.
_DAMAGE_SHARE = 0.1
# The difference of two 8-bit values in float32 can exceed their n/255 by this much.
_LINF_ROUNDING = 2e-7


@dataclasses.dataclass(frozen=True)
class Outcome:
    """The finished images of one job: a line in a table or figure.

    Attributes:
        run: The name of its run.
        threat: Its goal, K, distance and mask. Models under one threat stand side by side.
        task: Its model and threat. The attacks of one task share their tables and plots.
        method: A name that sets it apart from the other jobs of its task, and that names
            its surrogates.
        model: What to call its model.
        manifest: Its run.
        job: The job.
        parts: Its finished batches.
        rows: Their rows, indexed by batch and by row within the batch.
        history: Their histories, by position in `rows`.
        budgets: The query counts at which tables read it.
        thresholds: The distances within which a result is a success.
        unit: What its distances are divided by. `pixels` turns changed pixels into a sparsity.
        white_box: Whether it used gradients. Curves show its final result as a level line.
        stop_at: The distance within which its searches were ended early, or 0 if none was.
            Below that, its results say nothing about robustness.
        drops_failures: Whether medians and means are over the fooled images alone.
        members: The jobs whose best results it holds, if it is not a job itself.
    """

    run: str
    threat: str
    task: str
    method: str
    model: str
    manifest: Manifest
    job: Job
    parts: list[Part]
    rows: pd.DataFrame
    history: History
    budgets: Sequence[int] = ()
    thresholds: Sequence[float] = ()
    unit: int = 1
    white_box: bool = False
    stop_at: float = 0.0
    drops_failures: bool = False
    members: Sequence["Outcome"] = ()

    @property
    def budget(self) -> int:
        return self.manifest.settings.budget

    @property
    def jobs(self) -> Sequence["Outcome"]:
        return self.members or [self]

    @property
    def total_budget(self) -> int:
        return sum(job.budget for job in self.jobs)

    @property
    def only_correct(self) -> bool:
        """Whether its images were chosen among those that the model classifies correctly."""
        return all(job.manifest.settings.sample != "all" for job in self.jobs)

    @property
    def threat_title(self) -> str:
        """Its threat in plain words."""
        goal = wording.goal(self.job, self.manifest.settings)
        return f"{goal} ({wording.DISTANCE_NAMES[self.job.norm]})"

    @property
    def title(self) -> str:
        """Its task in plain words."""
        return f"{self.model}: {self.threat_title}"

    @property
    def pixels(self) -> int:
        return math.prod(self.manifest.settings.image_size)

    @property
    def damage_limit(self) -> float:
        """The distance beyond which a picture may no longer show its subject."""
        values = math.prod(self.manifest.settings.image_shape)
        black_to_white = {"l2": math.sqrt(values), "l0": self.pixels, "linf": 1}[self.job.norm]
        return _DAMAGE_SHARE * black_to_white

    @property
    def evaluated(self) -> Marks:
        """False where a bad image, start or answer kept the attack from trying."""
        prevented = self.rows.status.isin([status.name.lower() for status in NOT_EVALUATED])
        return (self.rows.found | ~prevented).to_numpy()

    @property
    def attacked(self) -> Marks:
        """The evaluated images that did not meet the goal already. Statistics are over these."""
        return self.evaluated & (self.rows.status != "already_adversarial").to_numpy()

    def cases(self) -> np.ndarray:
        """Returns a text for each row that is equal, in any run, for the same image and goal."""
        if self.members:
            return pd.unique(np.concatenate([member.cases() for member in self.members]))
        hashes = {
            f"./{source.file}".encode(errors="backslashreplace").decode(): source.sha256
            for source in self.manifest.sources
        }
        cases = pd.Series(
            f"{hashes[row.image]} {sorted(parse_labels(row.labels))} "
            f"{sorted(parse_labels(row.targets))}"
            for row in self.rows.itertuples()
        )
        # Copies of a file stay apart, as they do in the job's own figures.
        return (cases + cases.groupby(cases).cumcount().astype(str)).to_numpy(object)

    def measured_distances(self, queries: int) -> Distances:
        """Returns the distances to summarise: none, if searches were ended early."""
        return np.empty(0) if self.stop_at else self.summarised(self.distances_at(queries))

    def summarised(self, values: Distances) -> Distances:
        """Returns those of the values that enter a median or mean."""
        return values[np.isfinite(values)] if self.drops_failures else values

    def is_measured_at(self, threshold: float) -> bool:
        """Whether its searches went on until they were within this threshold."""
        return threshold >= self.stop_at / self.unit

    def distances_at(self, queries: int) -> Distances:
        return self.history.distance_at(queries, len(self.rows))[self.attacked] / self.unit

    def fooled(self, queries: int, threshold: float = math.inf) -> Marks:
        distances = self.distances_at(queries)
        # Distances are float32, in which 0.1 lies above the float64 0.1.
        limit = np.float32(threshold + _LINF_ROUNDING * (self.job.norm == "linf"))
        return np.isfinite(distances) & (distances <= limit)

    def damaged(self, queries: int, threshold: float = math.inf) -> int:
        """Counts the successes that lie beyond `damage_limit`."""
        is_intact = self.fooled(queries, self.damage_limit / self.unit)
        return int(np.sum(self.fooled(queries, threshold) & ~is_intact))

    def withstood(self, queries: int, threshold: float) -> Marks:
        """For accuracy under attack, where an image that met the goal already is an error."""
        errors = np.sum(self.evaluated & ~self.attacked)
        return np.pad(~self.fooled(queries, threshold), (0, errors))


Group = Sequence[Outcome]  # The rows of one task or threat.


def find_runs(path: Path) -> list[RunFolder]:
    """Returns the run at `path`, or those directly inside it, or those of an experiment."""
    for pattern in ("run.json", "*/run.json", "runs/*/run.json"):
        if manifests := sorted(path.glob(pattern)):
            return [RunFolder(manifest.parent) for manifest in manifests]
    raise ValueError(f"{path} is not a run, and holds none: there is no run.json")


def read_runs(folders: Sequence[RunFolder]) -> list[Outcome]:
    """Returns each job that has finished a batch. Folders with shards of one run are joined."""
    shards = collections.defaultdict[str, list[tuple[RunFolder, Manifest]]](list)
    for folder in folders:
        manifest = folder.manifest()
        sharded = manifest.settings.shard_count > 1
        name = manifest.identity() if sharded else str(folder.path.resolve())
        shards[name].append((folder, manifest))

    outcomes = []
    models = model_names([copies[0][1] for copies in shards.values()])
    for model, copies in zip(models, shards.values(), strict=True):
        first, manifest = copies[0]
        for job in manifest.jobs:
            if parts := _each_shard_once(job, [folder for folder, _ in copies]):
                outcomes.append(_read_job(str(first.path), model, manifest, job, parts))

    return [_named_apart(outcome, outcomes) for outcome in outcomes]


def _named_apart(outcome: Outcome, outcomes: Sequence[Outcome]) -> Outcome:
    """Adds its run to the name of a job whose attack has run more than once on its task."""
    runs = [o.run for o in outcomes if (o.task, o.method) == (outcome.task, outcome.method)]
    if len(runs) == 1:
        return outcome
    is_name_enough = len({Path(run).name for run in runs}) == len(runs)
    run = Path(outcome.run).name if is_name_enough else outcome.run
    return dataclasses.replace(outcome, method=f"{outcome.method} ({run})")


def _each_shard_once(job: Job, folders: Sequence[RunFolder]) -> list[Part]:
    """Takes each shard's batches from the folder that has the most of them."""
    fullest: dict[str, list[Part]] = {}
    for folder in folders:
        for shard, parts in itertools.groupby(folder.finished_parts(job), lambda part: part.shard):
            fullest[shard] = max(fullest.get(shard, []), list(parts), key=len)
    return [part for shard in sorted(fullest) for part in fullest[shard]]


def _read_job(run: str, model: str, manifest: Manifest, job: Job, parts: list[Part]) -> Outcome:
    tables, histories, settings = [part.rows() for part in parts], [], manifest.settings
    for part, first_row in zip(parts, np.cumsum([0, *map(len, tables[:-1])]), strict=True):
        entries = part.history()
        histories.append(History(entries.row + first_row, entries.queries, entries.distance))
    rows, history = pd.concat(tables, keys=range(len(parts))), History.join(histories)
    goal = job.goal + " from the top K" * (settings.source_set == "top_k")
    if job.goal == "targeted" and settings.target_choice != "image":
        goal += f" at {settings.target_choice} classes"
    threat = f"{goal}, K={job.k}, {job.norm.upper()}"
    if settings.mask:
        threat += f", mask {settings.mask[:8]}"
    method = wording.with_surrogates(job.attack + ", 8-bit" * settings.quantize, job.surrogates)
    task = f"{model}, {threat}"
    outcome = Outcome(run, threat, task, method, model, manifest, job, parts, rows, history)
    stop_at = settings.stop_at if (rows.status == "close_enough").any() else None
    return dataclasses.replace(outcome, white_box=job.access == "gradients", stop_at=stop_at or 0.0)


def grouped(outcomes: Sequence[Outcome], attribute: str) -> dict[str, list[Outcome]]:
    """Returns the outcomes by the value of an attribute, in the order in which they come."""
    groups: dict[str, list[Outcome]] = {}
    for outcome in outcomes:
        groups.setdefault(getattr(outcome, attribute), []).append(outcome)
    return groups
