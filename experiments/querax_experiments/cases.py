"""Turns a job and the run's images into goals and starts."""

import bisect
import dataclasses
import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

import querax
from querax.goals import PADDING
from querax_experiments.catalog import parse_attack
from querax_experiments.classifier import file_sha256
from querax_experiments.images import read_image
from querax_experiments.manifest import Job, Settings, Source


class Case(NamedTuple):
    """One image of one job. `start` is an image whose top K is `targets`."""

    source: Source
    targets: list[int]
    start: Source | None


def job_cases(job: Job, settings: Settings, sources: Sequence[Source]) -> list[Case]:
    """Returns the cases of a job. Jobs with the same goal and K get the same targets.

    Without `--targets`, an image's targets are the model's top K for the next image, in the
    run's shuffled order, that shares no label with it. With `--targets`, images that have
    one of them as a true label are left out.
    """
    if settings.source_set == "top_k":
        sources = [dataclasses.replace(source, labels=source.top[: job.k]) for source in sources]
    attacked = [(index, source) for index, source in enumerate(sources) if source.attacked]
    if job.goal == "untargeted":
        return [Case(source, [], None) for _, source in attacked]
    needs_start = parse_attack(job.attack).needs_start
    wanted = set(settings.targets)
    donors = [i for i, s in enumerate(sources) if not wanted or set(s.top[: job.k]) == wanted]

    cases = []
    for index, source in attacked:
        if wanted & set(source.labels):
            continue
        after = bisect.bisect(donors, index)
        following = (sources[donors[(after + step) % len(donors)]] for step in range(len(donors)))
        donor = next((d for d in following if not set(d.top[: job.k]) & set(source.labels)), None)
        if donor is not None:
            targets = settings.targets or donor.top[: job.k]
        elif needs_start:
            raise ValueError(
                f"{job.attack} needs a start for {source.file}: add an image that the model "
                f"puts in {'the target classes' if wanted else 'other classes'}"
            )
        else:
            # With no image to take them from, the targets are the source's runners-up.
            runners_up = (label for label in source.top if label not in source.labels)
            targets = settings.targets or list(itertools.islice(runners_up, job.k))
        if len(targets) < job.k:
            raise ValueError(f"K = {job.k} is too large for the classes that the model gives")
        cases.append(Case(source, targets, donor if needs_start else None))
    return cases


def batch_goal(job: Job, labels: Sequence[list[int]], targets: Sequence[list[int]]) -> querax.Goal:
    """Returns the goal for rows of true labels, of any lengths, and of targets."""
    width = max(map(len, labels))
    padded = [row + [PADDING] * (width - len(row)) for row in labels]
    if job.goal == "untargeted":
        return querax.untargeted(padded, job.k)
    return querax.targeted(list(targets), padded)


def session_arguments(
    job: Job, settings: Settings, folder: Path, cases: Sequence[Case]
) -> dict[str, Any]:
    """Reads the cases' images, and returns them as arguments of `querax.Session`."""

    def read(sources: Sequence[Source]) -> np.ndarray:
        for source in sources:
            if file_sha256(folder / source.file) != source.sha256:
                raise ValueError(f"{folder / source.file} has changed since the run began")
        shape, resize = settings.image_shape, settings.resize
        return np.stack([read_image(folder / s.file, shape, resize) for s in sources])

    sources = [case.source for case in cases]
    starts = [case.start for case in cases if case.start is not None]
    return {
        "attack": parse_attack(job.attack),
        "images": read(sources),
        "goal": batch_goal(job, [s.labels for s in sources], [case.targets for case in cases]),
        "starts": read(starts) if starts else None,
        "key": jax.random.key(settings.seed),
        "budget": settings.budget,
        "quantize": settings.quantize,
    }
