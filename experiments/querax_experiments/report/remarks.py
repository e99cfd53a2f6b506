"""Says in plain sentences what a reader must know before trusting a task's figures."""

import math
import textwrap
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from querax import Status
from querax_experiments.report import best, formats, statistics, tables
from querax_experiments.report.outcomes import Group, Outcome

_CLEAR_LEAD = 1.1  # The ratio of distances from which labels count as beating scores.
_MANY_FROM_LABELS = 1 / 4
_MANY_STUCK = 1 / 10
_AUTO_ATTACKS = {"l2": "auto_l2", "l0": "auto_l0"}


def summary_with_remarks(outcomes: Sequence[Outcome]) -> str:
    """Returns the summary table and the remarks, for a terminal."""
    lines = [formats.to_text(tables.summary(outcomes))]
    for task, group in best.headed_tasks(outcomes).items():
        if sentences := about(group):
            lines.append(f"\n{task}:")
            lines += [textwrap.fill(f"- {text}", 100, subsequent_indent="  ") for text in sentences]
    return "\n".join(lines)


def about(group: Group) -> list[str]:
    """Returns the remarks on one of `best.headed_tasks`."""
    jobs = [outcome for outcome in group if not outcome.members]
    return [
        *_headline(group[0]),
        *_namesake(jobs),
        *_checks(jobs),
        *(text for job in jobs for text in _unevaluated(job)),
        *(text for outcome in group for text in _stopped_early(outcome)),
        *(text for job in jobs for text in _labels_beat_scores(job, jobs)),
        *(text for job in jobs for text in _stuck(job, jobs)),
        *(text for job in jobs for text in _white_box(job, group[0])),
    ]


class _Lead(NamedTuple):
    """How one outcome compares with a rival, on the images of both that either one fooled."""

    rival: str
    images: int
    closer: int  # On so many of them it got closer than the rival.
    ratio: float  # The median of the rival's distance over its own.

    def __str__(self) -> str:
        count = f"it got closer on {self.closer:,} of {_images(self.images)}"
        if 0 < self.ratio < math.inf:
            times = f"{self.ratio:.3g} times as large"
            return f"{count}, and in the median the distance of {self.rival} is {times}"
        loser = self.rival if self.ratio else "it"
        return f"{count}, and {loser} found nothing on at least half"


def _lead(outcome: Outcome, rival: Outcome, queries: float = math.inf) -> _Lead:
    own, other = (
        pd.Series(each.distances_at(int(min(queries, each.budget))), each.cases()[each.attacked])
        for each in (outcome, rival)
    )
    ratios = (other / own).dropna().to_numpy()  # NaN where one lacks the image or both failed.
    return _Lead(_name(rival), len(ratios), np.sum(ratios > 1), statistics.quartiles(ratios).value)


def _headline(outcome: Outcome) -> Iterator[str]:
    if not (members := outcome.members):
        return
    yield (
        f'The headline is "{best.NAME}": each image\'s closest result from {_names(members)}. '
        f"It spends the sum of their budgets, up to {sum(m.budget for m in members):,} queries "
        "for each image."
    )
    tried = pd.concat(pd.Series(m.cases()[m.evaluated]) for m in members).value_counts()
    if partly := (tried[outcome.cases()[outcome.attacked]] < len(members)).sum():
        yield (
            f"Not every attack has a result for {partly:,} of the headline's "
            f"{_images(outcome.attacked.sum())}, so those may look more robust than they are."
        )
    if len({member.manifest.settings.quantize for member in members}) > 1:
        yield "The headline includes results that are not 8-bit, and may not survive being saved."


def _namesake(jobs: Group) -> Iterator[str]:
    if jobs[0].model != (name := jobs[0].manifest.settings.model):
        runs = ", ".join(dict.fromkeys(job.run for job in jobs))
        yield (
            f"The runs of {name} differ in their weights, their answers or how they resize "
            f"images, so they are kept apart. This task comes from {runs}."
        )


def _checks(jobs: Group) -> Iterator[str]:
    if random := [job for job in jobs if job.job.is_random]:
        yield (
            f"The model was random: it answers the same image in different ways. For "
            f"{_names(random)}, a success is an image that fooled it in most of several draws, "
            "and those draws count as queries."
        )
    if unchecked := [job for job in jobs if not job.job.checked]:
        yield (
            f"The checks of the model were skipped for {_names(unchecked)}. If the model is "
            "random or depends on the batch, successes may not hold; querax verify tests them."
        )


def _unevaluated(job: Outcome) -> Iterator[str]:
    for status, count in job.rows.status[~job.evaluated].value_counts().sort_index().items():
        yield (
            f"{job.method} could not evaluate {count:,} of {_images(len(job.rows))}, which its "
            f"figures leave out. {Status[status.upper()].explanation}"
        )
    if cut_short := np.sum(job.evaluated & (job.rows.status == "invalid_scores")):
        yield (
            f"Unusable answers ended {job.method} early on {_images(cut_short)} that it had "
            "fooled, so closer results may exist."
        )


def _stopped_early(outcome: Outcome) -> Iterator[str]:
    if outcome.stop_at:
        yield (
            f"--stop_at ended searches of {_name(outcome)} once they were within "
            f"{outcome.stop_at:g}, and closer results may exist. Its median and its rates at "
            "smaller thresholds would overstate robustness, so they are not shown or compared."
        )


def _labels_beat_scores(job: Outcome, jobs: Group) -> Iterator[str]:
    """Compares a score attack with its own search from labels, and with label-only attacks."""
    if job.job.access != "scores":
        return
    if "found_by_labels" in job.rows:
        count, images = job.rows.found_by_labels[job.attacked].eq(True).sum(), job.attacked.sum()
        if count > _MANY_FROM_LABELS * images:
            yield (
                f"Labels beat scores: {job.method} found its closest result from labels alone on "
                f"{count:,} of {_images(images)}. The scores mislead or are too coarse."
            )
    for other in jobs:
        is_alike = other.manifest.settings.quantize == job.manifest.settings.quantize
        if other.job.access == "labels" and is_alike and not (job.stop_at or other.stop_at):
            queries = min(job.budget, other.budget)
            if (lead := _lead(other, job, queries)).ratio >= _CLEAR_LEAD:
                yield (
                    f"Labels beat scores: {other.method} saw only labels, yet did better than "
                    f"{job.method}. Within {queries:,} queries {lead}. The scores mislead or are "
                    "too coarse, or that attack makes poor use of them."
                )


def _stuck(job: Outcome, jobs: Group) -> Iterator[str]:
    auto = _AUTO_ATTACKS.get(job.job.norm)
    if job.white_box or job.job.attack.partition(":")[0] == auto:
        return
    stuck = (job.rows.status == "stalled").to_numpy()[job.attacked] | ~job.fooled(job.budget)
    if stuck.sum() > _MANY_STUCK * len(stuck):
        is_untried = auto and all(other.job.attack.partition(":")[0] != auto for other in jobs)
        yield (
            f"{job.method} stalled or found nothing on {stuck.sum():,} of {_images(len(stuck))}. "
            "That may be the attack's weakness and not the model's robustness."
            + (f" Try --attack={auto}." if is_untried else "")
        )


def _white_box(job: Outcome, headline: Outcome) -> Iterator[str]:
    if not job.white_box:
        return
    reference = f"{job.method} is a white-box reference, which uses the model's gradients."
    if headline.white_box or headline.stop_at or job.stop_at:
        yield reference
    elif not (lead := _lead(job, headline)).images:
        yield f"{reference} It shares no fooled image with {_name(headline)}."
    elif lead.ratio > 1:
        yield (
            f"{reference} It lies below {_name(headline)}: {lead}. The model is less robust than "
            "the black-box figures show."
        )
    else:
        yield (
            f"{reference} It does not lie below {_name(headline)}: {lead}. This suggests masked "
            "gradients, unless both have come as close as is possible."
        )


def _name(outcome: Outcome) -> str:
    return "the headline" if outcome.members else outcome.method


def _names(jobs: Group) -> str:
    *others, last = (job.method for job in jobs)
    return f"{', '.join(others)} and {last}" if others else last


def _images(count: int) -> str:
    return f"{count:,} image{'s' * bool(count != 1)}"
