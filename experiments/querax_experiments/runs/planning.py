"""Checks the model and the images, and fixes what a run will do."""

import dataclasses
import functools
import hashlib
import itertools
import json
import re

import numpy as np
from absl import logging
from tqdm import tqdm

import querax
from querax import inputs, memory
from querax.checks import differ
from querax_experiments.catalog import parse_attack
from querax_experiments.data.datasets import Dataset, Labelled
from querax_experiments.runs import sampling
from querax_experiments.runs.cases import batch_goal, job_cases, session_arguments
from querax_experiments.runs.classifier import Classifier, outputs_for, top_labels
from querax_experiments.runs.manifest import Job, Manifest, Settings, Source, current_versions

# With a small --limit, targets and starts are still drawn from so many images.
_SMALLEST_POOL = 64
_TOP_LABELS = 5


@dataclasses.dataclass(frozen=True)
class Request:
    """What the command line asks for.

    Attributes:
        settings: The flags that decide the results.
        classifier: The model.
        weights: The `--weights` file.
        dataset: The images.
        labels: The true labels of those that the run may use.
        batch_size: None to choose one.
        check: Whether to check the model first.
    """

    settings: Settings
    classifier: Classifier
    weights: str | None
    dataset: Dataset
    labels: Labelled
    batch_size: int | None
    check: bool

    @functools.cached_property
    def hashes(self) -> dict[str, str]:
        """The hash of each file that the run uses, in a seeded random order."""
        files, limit = list(self.labels), self.settings.limit
        order = np.random.default_rng(self.settings.seed).permutation(len(files))
        if limit is not None and self.settings.sample == "all":
            order = order[
                : max(limit, _SMALLEST_POOL) if "targeted" in self.settings.goal else limit
            ]
        return {files[index]: self.dataset.sha256(files[index]) for index in order}

    @property
    def images_sha256(self) -> str:
        listing = [(file, digest, self.labels[file]) for file, digest in self.hashes.items()]
        return hashlib.sha256(json.dumps(listing).encode()).hexdigest()

    def read(self, file: str) -> np.ndarray:
        pixels = self.dataset.read(file, self.settings.image_shape, self.settings.resize)
        return inputs.image_batch(file, pixels[None])[0]


def sweep(settings: Settings) -> list[Job]:
    """Returns a job for each attack, goal and K."""
    jobs = []
    for text, goal, k in itertools.product(settings.attack, settings.goal, settings.k):
        attack = parse_attack(text)
        name = re.sub(r"[^\w.]+", "-", f"{text}-{goal}-k{k}")
        jobs.append(Job(name, text, dataclasses.asdict(attack), attack.norm, goal, k))  # type: ignore[call-overload]
    return jobs


def plan(request: Request) -> Manifest:
    """Labels the images and checks every job, so that a mistake ends the run before it starts."""
    settings = request.settings
    per_shard = -(-min(settings.limit or np.inf, len(request.hashes)) // settings.shard_count)
    batch_size = request.batch_size or memory.default_batch_size(settings.image_shape)
    batch_size = int(min(batch_size, per_shard))
    memory.require_room_for_images(batch_size, settings.image_shape)
    sources, unreadable = _survey(request, batch_size)
    fingerprint = _fingerprint(request, sources[0])
    classes = None if request.classifier.model.outputs == "labels" else len(fingerprint)
    if classes is not None and (names := len(settings.class_names)) not in (0, classes):
        raise ValueError(f"--class_names has {names} names, but the model has {classes} classes")
    jobs = [_checked(job, request, sources, batch_size, classes) for job in sweep(settings)]
    model = request.classifier.model
    largest_shard = -(-max(job.images for job in jobs) // settings.shard_count)
    return Manifest(
        settings=settings,
        weights=request.weights,
        weights_sha256=request.classifier.weights_sha256,
        images_sha256=request.images_sha256,
        fingerprint=fingerprint,
        batch_size=batch_size,
        group_size=memory.group_size(model, largest_shard, batch_size, settings.image_shape),
        versions=current_versions(),
        jobs=jobs,
        sources=sources,
        unreadable=unreadable,
    )


def _survey(request: Request, batch_size: int) -> tuple[list[Source], list[str]]:
    """Decodes each image once, and asks the model for its top labels."""
    sources: list[Source] = []
    unreadable, files, settings = [], list(request.hashes), request.settings
    sample, k = sampling.Sample(settings, request.labels), max(settings.k)
    if settings.target_choice != "image" and request.classifier.model.outputs == "labels":
        raise ValueError("--target_choice needs a model that gives scores")
    count = k + max(k, _TOP_LABELS, *map(len, request.labels.values()))
    for first in tqdm(range(0, len(files), batch_size), "labelling", leave=False, disable=None):
        if sample.is_full and first >= _SMALLEST_POOL:
            break
        images = {}
        for file in files[first : first + batch_size]:
            try:
                images[file] = request.read(file)
            except ValueError as error:
                logging.warning("left out: %s", error)
                unreadable.append(file)
        if not images:
            continue
        rankings = top_labels(request.classifier.model, np.stack(list(images.values())), None)
        for file, ranking in zip(images, rankings, strict=True):
            given, digest, top = (
                request.labels[file],
                request.hashes[file],
                ranking[:count].tolist(),
            )
            attacked = sample.admit(given or top[:1], top[0])
            choices = sampling.candidates(settings, ranking, digest)
            choices = choices[: count + k * (settings.targets_per_image - 1)]
            sources.append(
                Source(file, digest, given or top[:1], not given, top, attacked, choices)
            )
    if not sources:
        raise ValueError(f"none of the images in {request.dataset.location} can be read")
    if not any(source.attacked for source in sources):
        raise ValueError(
            f"the model classifies none of the images in {request.dataset.location} correctly"
        )
    return sources, unreadable


def _fingerprint(request: Request, source: Source) -> list[float | None]:
    output = outputs_for(request.classifier.model, request.read(source.file)[None])
    return [
        value if np.isfinite(value) else None for value in output.astype(float).ravel().tolist()
    ]


def _checked(
    job: Job, request: Request, sources: list[Source], batch_size: int, classes: int | None
) -> Job:
    cases = job_cases(job, request.settings, sources)
    if not cases:
        raise ValueError("every image already has one of the targets as its label")
    if classes is not None:
        labels, targets = [case.source.labels for case in cases], [case.targets for case in cases]
        inputs.require_classes(batch_goal(job, labels, targets), classes)
    arguments = session_arguments(job, request.settings, request.dataset, cases[:batch_size])
    checks = querax.Session(
        model=request.classifier.model, batch_size=batch_size, check=request.check, **arguments
    ).checks
    return dataclasses.replace(
        job, images=len(cases), clearance=checks.clearance, check_queries=checks.queries
    )


def differences(request: Request, manifest: Manifest) -> list[str]:
    """Says how `request` differs from the run that a folder holds."""
    asked, stored = dataclasses.asdict(request.settings), dataclasses.asdict(manifest.settings)
    found = [
        f"--{name} was {value}" if name != "class_names" else "other class names"
        for name, value in stored.items()
        if asked[name] != value
    ]
    if request.batch_size and request.batch_size != manifest.batch_size:
        shard_size = -(-sum(s.attacked for s in manifest.sources) // stored["shard_count"])
        if min(request.batch_size, manifest.batch_size) < shard_size:
            found.append(f"--batch_size was {manifest.batch_size}")
    if request.classifier.weights_sha256 != manifest.weights_sha256:
        found.append("other weights")
    if found:
        return found
    if request.images_sha256 != manifest.images_sha256:
        return ["other images or labels"]
    # A setting that the run does not record is newer than the run, and its default changes nothing.
    pairs = zip(sweep(request.settings), manifest.jobs, strict=True)
    if not all(old.attack_settings.items() <= new.attack_settings.items() for new, old in pairs):
        return ["other default settings of an attack"]
    then, now = (
        np.array(output, float)
        for output in (manifest.fingerprint, _fingerprint(request, manifest.sources[0]))
    )
    if then.shape != now.shape or differ(then, now, 1e-2):
        return ["a model that gave other outputs"]
    return []
