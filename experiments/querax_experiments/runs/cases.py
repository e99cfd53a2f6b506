"""Turns a job and the run's images into goals and starts."""

import bisect
import collections
import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import querax
from querax.goals import PADDING
from querax_experiments.catalog import parse_attack
from querax_experiments.runs.manifest import Job, Settings, Source


class Case(NamedTuple):
    """One image of one job. `start` is an image whose top K is `targets`."""

    source: Source
    targets: list[int]
    start: Source | None


def job_cases(job: Job, settings: Settings, sources: Sequence[Source]) -> list[Case]:
    """Returns the cases of a job. Jobs with the same goal and K get the same targets.

    By default, an image's targets are the model's top K for the next image, in the run's
    shuffled order, that shares no label with it. With `--targets`, images that have one of
    them as a true label are left out.
    """
    if settings.source_set == "top_k":
        sources = [dataclasses.replace(source, labels=source.top[: job.k]) for source in sources]
    attacked = [(index, source) for index, source in enumerate(sources) if source.attacked]
    if job.goal == "untargeted":
        return [Case(source, [], None) for _, source in attacked]
    attack = parse_attack(job.attack)
    # Scores can mislead, so an attack that can go on from labels gets any start that there is.
    takes_start = attack.needs_start or attack.accepts_scores
    needs_start = attack.needs_start or (attack.accepts_scores and job.access == "labels")
    donors = collections.defaultdict[frozenset[int], list[int]](list)
    for index, source in enumerate(sources):
        if source.can_donate(settings):
            donors[frozenset(source.top[: job.k])].append(index)

    cases, offers = [], {}
    if settings.target_choice == "image" and not settings.targets:
        offers = _offers(job, settings, sources)
    for index, source in attacked:
        for targets in _target_sets(job, settings, source, offers.get(index, [])):
            start, fitting = None, donors[frozenset(targets)]
            if takes_start and fitting:
                start = sources[fitting[bisect.bisect(fitting, index) % len(fitting)]]
            elif needs_start:
                reason = " sees only labels, so it" * (job.access == "labels")
                raise ValueError(
                    f"{job.attack}{reason} needs a start for {source.file}: add an image that "
                    f"the model puts in the target classes, {targets}"
                )
            cases.append(Case(source, targets, start))
    return cases


def in_groups(cases: Sequence[Case], size: int) -> Iterator[list[Case]]:
    """Divides cases among sessions, each of which takes starts for all its images or for none."""
    for has_start in (True, False):
        alike = [case for case in cases if (case.start is not None) == has_start]
        yield from (alike[first : first + size] for first in range(0, len(alike), size))


def _offers(job: Job, settings: Settings, sources: Sequence[Source]) -> dict[int, list[list[int]]]:
    """Returns, for each attacked image, the first distinct top Ks of the suitable ones after it."""
    offers: dict[int, list[list[int]]] = {}
    wanted = settings.targets_per_image
    for index in (i for i in reversed(range(len(sources))) if sources[i].attacked):
        labels, distinct = set(sources[index].labels), dict[frozenset[int], list[int]]()
        for other in itertools.chain(range(index + 1, len(sources)), range(index + 1)):
            donor = sources[other]
            if donor.can_donate(settings) and labels.isdisjoint(donor.top[: job.k]):
                distinct.setdefault(frozenset(donor.top[: job.k]), donor.top[: job.k])
            # An image with the same labels has looked further already, which keeps this linear.
            if has_looked := other in offers and set(donor.labels) == labels:
                for top in offers[other]:
                    distinct.setdefault(frozenset(top), top)
            if has_looked or len(distinct) == wanted:
                break
        offers[index] = list(distinct.values())[:wanted]
    return offers


def _target_sets(
    job: Job, settings: Settings, source: Source, offered: list[list[int]]
) -> list[list[int]]:
    wanted = settings.targets_per_image
    if settings.targets:
        return [] if set(settings.targets) & set(source.labels) else [settings.targets]
    if len(offered) == wanted:
        return offered
    if settings.target_choice == "image" and wanted > 1:
        raise ValueError(
            f"--targets_per_image is {wanted}, but the other images offer {source.file} "
            f"only {len(offered)} sets of targets"
        )
    # With no image to take them from, the targets are the source's runners-up.
    free = [label for label in source.candidates or source.top if label not in source.labels]
    if len(free) < wanted * job.k:
        raise ValueError(
            f"there are no targets for {source.file}: add an image that the model puts in other "
            f"classes, unless K = {job.k} is too large for {wanted} sets of the model's classes"
        )
    return [free[first : first + job.k] for first in range(0, wanted * job.k, job.k)]


def batch_goal(job: Job, labels: Sequence[list[int]], targets: Sequence[list[int]]) -> querax.Goal:
    """Returns the goal for rows of true labels, of any lengths, and of targets."""
    width = max(map(len, labels))
    padded = [row + [PADDING] * (width - len(row)) for row in labels]
    if job.goal == "untargeted":
        return querax.untargeted(padded, job.k)
    return querax.targeted(list(targets), padded)
