"""Checks the model and the images, and fixes what a run will do."""

import dataclasses
import functools
import itertools
import logging
import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jaxtyping import Bool
from tqdm import tqdm

import querax
from querax import inputs, memory
from querax.answers import Outputs
from querax.checks import Batch, require_not_labels
from querax.levels import LEVELS
from querax.models import Model
from querax_experiments import catalog
from querax_experiments.data import datasets
from querax_experiments.data.images import Pixels
from querax_experiments.runs import fingerprints, resuming, sampling
from querax_experiments.runs.cases import Case, batch_goal, in_groups, job_cases
from querax_experiments.runs.classifier import Classifier
from querax_experiments.runs.manifest import Job, Manifest, Settings, Source, current_versions
from querax_experiments.runs.surrogates import NamedSurrogate
from querax_experiments.runs.watched import WatchedModel

# With a small --limit, targets and starts are still drawn from so many images.
_SMALLEST_POOL = 64
_TOP_LABELS = 5


@dataclasses.dataclass(frozen=True)
class Request:
    """What the command line asks for."""

    settings: Settings
    classifier: Classifier
    surrogates: list[NamedSurrogate]
    dataset: datasets.Dataset
    labels: datasets.Labelled  # The true labels of the images that the run may use.
    batch_size: int | None  # None to choose one.
    width: int | None  # None to fill the batch.
    check: bool  # Whether to check the model first.
    mask: Bool[np.ndarray, "height width"] | None  # The pixels that may change.

    @functools.cached_property
    def watched(self) -> WatchedModel:
        return WatchedModel(self.classifier.model)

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
        return self.dataset.read(file, self.settings.image_shape, self.settings.preprocessing)

    def pixels(self, sources: Sequence[Source]) -> Pixels:
        """Reads images that must be as they were when the run was planned."""
        for source in sources:
            if self.dataset.sha256(source.file) != source.sha256:
                path = self.dataset.location / source.file
                raise ValueError(f"{path} has changed since the run began")
        return np.stack([self.read(source.file) for source in sources])

    def attack(self, text: str) -> querax.Attack:
        return catalog.parse_attack(text, [surrogate.model for surrogate in self.surrogates])

    def session(
        self, model: Model, plan: Manifest, job: Job, cases: list[Case], **more: Any
    ) -> querax.Session:
        """Returns the attack on some cases of a job."""
        starts = [case.start for case in cases if case.start is not None]
        return querax.Session(
            catalog.with_settings(self.attack(job.attack), job.attack_settings),
            model,
            self.pixels([case.source for case in cases]),
            _goal(job, cases),
            key=jax.random.key(plan.settings.seed),
            budget=plan.settings.budget,
            starts=self.pixels(starts) if starts else None,
            quantize=plan.settings.quantize,
            stop_at=plan.settings.stop_at,
            mask=self.mask,
            precision=plan.settings.precision,
            batch_size=plan.batch_size,
            width=plan.width,
            **more,
        )


def begin(request: Request) -> Manifest:
    """Labels the images and checks every job, so that a mistake ends the run before it starts."""
    plan = _checked(request, _draft(request, is_random=False))
    if not plan.is_random:
        return plan
    # The checks need labels, so only now is it known that one draw of each was too few.
    draft = _draft(request, is_random=True)
    jobs = zip(plan.jobs, draft.jobs, strict=True)
    return dataclasses.replace(
        draft, jobs=[dataclasses.replace(checked, images=job.images) for checked, job in jobs]
    )


def _draft(request: Request, is_random: bool) -> Manifest:
    """Returns the plan, without what the checks will find."""
    settings, model = request.settings, request.classifier.model
    devices = memory.devices_of(model)
    batch_size = request.batch_size or memory.default_batch_size(settings.image_shape, devices)
    memory.require_room_for_images(min(batch_size, len(request.hashes)), settings.image_shape)
    sources, unreadable, unanswered = _survey(request, batch_size, is_random)
    image = _first_answered(request, sources)
    if model.outputs != "labels" and not is_random:
        require_not_labels(request.watched.outputs(image))
    fingerprint = fingerprints.take(request.watched, image, is_random)
    names, classes = len(settings.class_names), len(fingerprint)
    if model.outputs != "labels" and names not in (0, classes):
        raise ValueError(f"--class_names has {names} names, but the model has {classes} classes")
    jobs = _sweep(request, sources)
    largest_shard = math.ceil(max(job.images for job in jobs) / settings.shard_count)
    return Manifest(
        settings=settings,
        model_name=request.classifier.name,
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
        unanswered=unanswered,
        surrogate_fingerprints=[surrogate.fingerprint(image) for surrogate in request.surrogates],
    )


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
    # Only the command may choose which code is imported, and which folders are written.
    for job in stored.jobs:
        if job.attack not in now["attack"] or job.name != _job_name(job.attack, job.goal, job.k):
            raise ValueError(f"{out / 'run.json'} is damaged: its jobs do not follow its settings")

    # Only under equal flags do these tell of the images and of the model.
    images = datasets.images_sha256(request.hashes, request.labels)
    resuming.require_same(out, {"images": stored.images_sha256}, {"images": images})
    # Labels show noise only near a boundary, where nothing may have looked for it.
    may_be_random = stored.is_random or request.watched.kind == "labels"
    image = _first_answered(request, stored.sources)
    if not fingerprints.matches(stored.fingerprint, request.watched, image, may_be_random):
        raise ValueError(
            f"{out} was run on a model that gave other outputs; "
            "repeat the command once that model is back, or give another --out"
        )
    for surrogate, output in zip(request.surrogates, stored.surrogate_fingerprints, strict=True):
        if not surrogate.matches(output, image):
            raise ValueError(
                f"the surrogate {surrogate.name} gave other outputs when {out} began; "
                "restore it, or give another --out"
            )
    # A budget of 0 paid for no checks.
    return plan if stored.settings.budget else _checked(request, plan)


def _sweep(request: Request, sources: list[Source]) -> list[Job]:
    """Returns a job for each attack, goal and K."""
    jobs: dict[str, Job] = {}
    settings, names = request.settings, [surrogate.name for surrogate in request.surrogates]
    for text, goal, k in itertools.product(settings.attack, settings.goal, settings.k):
        attack, name = request.attack(text), _job_name(text, goal, k)
        if name in jobs:
            raise ValueError(f"{jobs[name].attack} and {text} would share a folder; run them apart")
        job = Job(
            *(name, text, catalog.settings_of(attack), attack.distance.name, goal, k),
            access=_access(attack, request.watched.kind),
            surrogates=names if catalog.takes_surrogates(attack) else [],
        )
        if not (cases := job_cases(job, settings, sources)):
            raise ValueError("every image already has one of the targets as its label")
        jobs[name] = dataclasses.replace(job, images=len(cases))
    return list(jobs.values())


def _job_name(attack: str, goal: str, k: int) -> str:
    return re.sub(r"[^\w.]+", "-", f"{attack}-{goal}-k{k}")


def _access(attack: querax.Attack, outputs: Outputs) -> str:
    """Returns what the attack hears of a model with these outputs."""
    if attack.needs_gradient:
        return "gradients"
    hears_scores = attack.needs_scores or (attack.accepts_scores and outputs != "labels")
    return "scores" if hears_scores else "labels"


def _survey(
    request: Request, batch_size: int, is_random: bool
) -> tuple[list[Source], list[str], list[str]]:
    """Asks for each image's top labels. Returns the sources, the unreadable and the unanswered."""
    sources: list[Source] = []
    unreadable, unanswered, files, settings = [], [], list(request.hashes), request.settings
    sample, k = sampling.Sample(settings, request.labels), max(settings.k)
    if settings.target_choice != "image" and request.watched.kind == "labels":
        raise ValueError("--target_choice needs a model that gives scores")
    count = k + max(k, _TOP_LABELS, *map(len, request.labels.values()))
    needs_ranking = (
        settings.sample != "all"
        or settings.source_set == "top_k"
        or settings.target_choice != "image"
    )
    for first in tqdm(range(0, len(files), batch_size), "labelling", leave=False, disable=None):
        if sample.is_full and first >= _SMALLEST_POOL:
            break
        batch = files[first : first + batch_size]
        images = dict(datasets.readable(batch, request.read))
        unreadable += [file for file in batch if file not in images]
        if not images:
            continue
        rankings = request.watched.rankings(LEVELS[np.stack(list(images.values()))], is_random)
        for file, ranking in zip(images, rankings, strict=True):
            given, digest, top = request.labels[file], request.hashes[file], ranking[:count]
            if not ranking and (needs_ranking or not given):
                unanswered.append(file)
                continue
            labels = given or top[:1]
            attacked = sample.admit(labels, (top or labels)[0])
            choices = sampling.candidates(settings, ranking, digest)
            choices = choices[: count + k * (settings.targets_per_image - 1)]
            sources.append(Source(file, digest, labels, not given, top, attacked, choices))
    location = request.dataset.location
    if not sources and not unanswered:
        raise ValueError(f"none of the images in {location} can be read")
    if not any(source.top for source in sources):
        raise ValueError(f"the model gives no usable answer for any image in {location}")
    if not any(source.attacked for source in sources):
        raise ValueError(f"the model classifies none of the images in {location} correctly")
    return sources, unreadable, unanswered


def _first_answered(request: Request, sources: list[Source]) -> Batch:
    """Returns a batch of the one image by which the model is recognised."""
    return LEVELS[request.pixels([next(source for source in sources if source.top)])]


def _goal(job: Job, cases: list[Case]) -> querax.Goal:
    return batch_goal(job, [case.source.labels for case in cases], [case.targets for case in cases])


def _checked(request: Request, plan: Manifest) -> Manifest:
    """Tries each job on the model, and records what the checks found."""
    found, model = [], request.watched.for_checks()
    for job in plan.jobs:
        cases = job_cases(job, plan.settings, plan.sources)
        if model.outputs != "labels":
            inputs.require_classes(_goal(job, cases), len(plan.fingerprint))
        group = next(in_groups(cases, plan.batch_size))
        found.append(request.session(model, plan, job, group, check=request.check).checks)
    # All jobs share the model, and the checks of one may miss what those of another saw.
    is_random = plan.is_random or any(checks.is_random for checks in found)
    if not is_random and not any(checks.queries for checks in found):
        image = _first_answered(request, plan.sources)
        if is_random := not fingerprints.repeats(plan.fingerprint, request.watched, image):
            logging.warning("the model is random, so a success must fool most draws")
    jobs = [
        dataclasses.replace(
            job,
            clearance=checks.clearance,
            check_queries=checks.queries,
            checked=checks.queries > 0,
            is_random=is_random,
            blur=checks.blur,
        )
        for job, checks in zip(plan.jobs, found, strict=True)
    ]
    return dataclasses.replace(plan, jobs=jobs)
