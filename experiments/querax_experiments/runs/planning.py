"""Checks the model and the images, and fixes what a run will do."""

import dataclasses
import functools
import itertools
import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from tqdm import tqdm

import querax
from querax import inputs, memory
from querax.answers import Outputs
from querax.checks import differ
from querax.levels import LEVELS
from querax_experiments import catalog
from querax_experiments.data import datasets
from querax_experiments.data.images import Pixels
from querax_experiments.runs import resuming, sampling
from querax_experiments.runs.cases import Case, batch_goal, job_cases
from querax_experiments.runs.classifier import Classifier, outputs_for, top_labels
from querax_experiments.runs.manifest import Job, Manifest, Settings, Source, current_versions

# With a small --limit, targets and starts are still drawn from so many images.
_SMALLEST_POOL = 64
_TOP_LABELS = 5


@dataclasses.dataclass(frozen=True)
class Request:
    """What the command line asks for."""

    settings: Settings
    classifier: Classifier
    dataset: datasets.Dataset
    labels: datasets.Labelled  # The true labels of the images that the run may use.
    batch_size: int | None  # None to choose one.
    width: int | None  # None to fill the batch.
    check: bool  # Whether to check the model first.

    @functools.cached_property
    def hashes(self) -> dict[str, str]:
        """The hash of each file that the run uses, in a seeded random order."""
        files, limit = list(self.labels), self.settings.limit
        order = np.random.default_rng(self.settings.seed).permutation(len(files))
        if limit is not None and self.settings.sample == "all":
            pool = _SMALLEST_POOL if "targeted" in self.settings.goal else 0
            order = order[: max(limit, pool)]
        return {files[index]: self.dataset.sha256(files[index]) for index in order}

    def read(self, file: str) -> Pixels:
        return self.dataset.read(file, self.settings.image_shape, self.settings.resize)

    def pixels(self, sources: Sequence[Source]) -> Pixels:
        """Reads images that must be as they were when the run was planned."""
        for source in sources:
            if self.dataset.sha256(source.file) != source.sha256:
                path = self.dataset.location / source.file
                raise ValueError(f"{path} has changed since the run began")
        return np.stack([self.read(source.file) for source in sources])

    def session(self, plan: Manifest, job: Job, cases: list[Case], **more: Any) -> querax.Session:
        """Returns the attack on some cases of a job."""
        starts = [case.start for case in cases if case.start is not None]
        return querax.Session(
            catalog.with_settings(catalog.parse_attack(job.attack), job.attack_settings),
            self.classifier.model,
            self.pixels([case.source for case in cases]),
            _goal(job, cases),
            key=jax.random.key(plan.settings.seed),
            budget=plan.settings.budget,
            starts=self.pixels(starts) if starts else None,
            quantize=plan.settings.quantize,
            batch_size=plan.batch_size,
            width=plan.width,
            **more,
        )


def begin(request: Request) -> Manifest:
    """Labels the images and checks every job, so that a mistake ends the run before it starts."""
    settings, model = request.settings, request.classifier.model
    batch_size = request.batch_size or memory.default_batch_size(settings.image_shape)
    memory.require_room_for_images(min(batch_size, len(request.hashes)), settings.image_shape)
    sources, unreadable = _survey(request, batch_size)
    fingerprint = _fingerprint(request, sources[0])
    names, classes = len(settings.class_names), len(fingerprint)
    if model.outputs != "labels" and names not in (0, classes):
        raise ValueError(f"--class_names has {names} names, but the model has {classes} classes")
    jobs = _sweep(settings, sources, model.outputs)
    largest_shard = math.ceil(max(job.images for job in jobs) / settings.shard_count)
    plan = Manifest(
        settings=settings,
        weights=request.classifier.weights,
        weights_sha256=request.classifier.weights_sha256,
        images_sha256=datasets.images_sha256(request.hashes, request.labels),
        fingerprint=fingerprint,
        batch_size=batch_size,
        width=request.width,
        group_size=memory.group_size(model, largest_shard, batch_size, settings.image_shape),
        versions=current_versions(),
        jobs=jobs,
        sources=sources,
        unreadable=unreadable,
    )
    return _checked(request, plan)


def resume(request: Request, stored: Manifest, out: Path) -> Manifest:
    """Returns the stored plan with the budget of `request`. Raises if they differ otherwise."""
    budget = request.settings.budget
    if budget < stored.settings.budget:
        raise ValueError(
            f"--budget was {stored.settings.budget} in {out}, and cannot be lowered; "
            f"`querax report --budgets={budget}` shows the results within fewer queries"
        )
    plan = stored.with_budget(budget)
    then, now = dataclasses.asdict(plan.settings), dataclasses.asdict(request.settings)
    then["weights"], now["weights"] = stored.weights_sha256, request.classifier.weights_sha256
    then["width"], now["width"] = stored.width, request.width or stored.width
    # Format 1 stored no larger batch size than a shard's images, which fill no more at width 1.
    shard_size = sum(source.attacked for source in stored.sources) / stored.settings.shard_count
    batch_size = request.batch_size or stored.batch_size
    if stored.width != 1 or min(batch_size, stored.batch_size) < shard_size:
        then["batch_size"], now["batch_size"] = stored.batch_size, batch_size
    resuming.require_same(out, then, now)

    # Only under equal flags do these tell of the images and of the model.
    images = datasets.images_sha256(request.hashes, request.labels)
    resuming.require_same(out, {"images": stored.images_sha256}, {"images": images})
    first = np.array(stored.fingerprint, float)
    again = np.array(_fingerprint(request, stored.sources[0]), float)
    if first.shape != again.shape or differ(first, again, 1e-2):
        raise ValueError(f"{out} was run on a model that gave other outputs; give another --out")
    # A budget of 0 paid for no checks.
    return plan if stored.settings.budget else _checked(request, plan)


def _sweep(settings: Settings, sources: list[Source], outputs: Outputs) -> list[Job]:
    """Returns a job for each attack, goal and K."""
    jobs: dict[str, Job] = {}
    for text, goal, k in itertools.product(settings.attack, settings.goal, settings.k):
        attack, name = catalog.parse_attack(text), re.sub(r"[^\w.]+", "-", f"{text}-{goal}-k{k}")
        if name in jobs:
            raise ValueError(f"{jobs[name].attack} and {text} would share a folder; run them apart")
        job = Job(name, text, catalog.settings_of(attack), attack.distance.name, goal, k)
        if not (cases := job_cases(job, settings, sources)):
            raise ValueError("every image already has one of the targets as its label")
        jobs[name] = dataclasses.replace(job, images=len(cases), access=_access(attack, outputs))
    return list(jobs.values())


def _access(attack: querax.Attack, outputs: Outputs) -> str:
    """Returns what the attack hears of a model with these outputs."""
    if attack.needs_gradient:
        return "gradients"
    hears_scores = attack.needs_scores or (attack.accepts_scores and outputs != "labels")
    return "scores" if hears_scores else "labels"


def _survey(request: Request, batch_size: int) -> tuple[list[Source], list[str]]:
    """Decodes each image once, and asks the model for its top labels."""
    sources: list[Source] = []
    unreadable, files, settings = [], list(request.hashes), request.settings
    sample, k = sampling.Sample(settings, request.labels), max(settings.k)
    model = request.classifier.model
    if settings.target_choice != "image" and model.outputs == "labels":
        raise ValueError("--target_choice needs a model that gives scores")
    count = k + max(k, _TOP_LABELS, *map(len, request.labels.values()))
    for first in tqdm(range(0, len(files), batch_size), "labelling", leave=False, disable=None):
        if sample.is_full and first >= _SMALLEST_POOL:
            break
        batch = files[first : first + batch_size]
        images = dict(datasets.readable(batch, request.read))
        unreadable += [file for file in batch if file not in images]
        if not images:
            continue
        rankings = top_labels(model, LEVELS[np.stack(list(images.values()))], None)
        for file, ranking in zip(images, rankings, strict=True):
            given, digest = request.labels[file], request.hashes[file]
            top = ranking[:count].tolist()
            labels = given or top[:1]
            attacked = sample.admit(labels, top[0])
            choices = sampling.candidates(settings, ranking, digest)
            choices = choices[: count + k * (settings.targets_per_image - 1)]
            sources.append(Source(file, digest, labels, not given, top, attacked, choices))
    location = request.dataset.location
    if not sources:
        raise ValueError(f"none of the images in {location} can be read")
    if not any(source.attacked for source in sources):
        raise ValueError(f"the model classifies none of the images in {location} correctly")
    return sources, unreadable


def _fingerprint(request: Request, source: Source) -> list[float | None]:
    output = outputs_for(request.classifier.model, LEVELS[request.pixels([source])])
    return [float(value) if np.isfinite(value) else None for value in output.astype(float).flat]


def _goal(job: Job, cases: list[Case]) -> querax.Goal:
    return batch_goal(job, [case.source.labels for case in cases], [case.targets for case in cases])


def _checked(request: Request, plan: Manifest) -> Manifest:
    """Tries each job on the model, and records what the checks found."""
    jobs = []
    for job in plan.jobs:
        cases = job_cases(job, plan.settings, plan.sources)
        if request.classifier.model.outputs != "labels":
            inputs.require_classes(_goal(job, cases), len(plan.fingerprint))
        checks = request.session(plan, job, cases[: plan.batch_size], check=request.check).checks
        jobs.append(
            dataclasses.replace(
                job,
                clearance=checks.clearance,
                check_queries=checks.queries,
                checked=checks.queries > 0,
                is_random=checks.is_random,
                blur=checks.blur,
            )
        )
    return dataclasses.replace(plan, jobs=jobs)
