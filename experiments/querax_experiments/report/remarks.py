"""Says in plain sentences what a reader must know before trusting a task's figures."""

import math
import textwrap
from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd

from querax import Status
from querax_experiments.report import best, grid, opening, tables, wording
from querax_experiments.report.outcomes import Group, Outcome, grouped
from querax_experiments.report.pairing import Pairing, pair

_CLEAR_LEAD = 1.1  # The ratio of distances from which labels count as beating scores.
_MANY_FROM_LABELS = 1 / 4
_MANY_STUCK = 1 / 10
_AUTO_ATTACKS = {"l2": "auto_l2", "l0": "auto_l0", "linf": "auto_linf"}
# These stop at their first success, at a distance that is one of their settings.
_FIXED_SIZE_ATTACKS = ("brusle", "gfcs", "square", "square_linf")


def summary_with_remarks(outcomes: Sequence[Outcome]) -> str:
    """Returns `for_terminal` at the default thresholds."""
    return for_terminal(grid.arrange(outcomes))


def for_terminal(threats: Sequence[Group]) -> str:
    """Returns the opening, the summary table and the remarks on the groups of `grid.arrange`."""

    def fill(text: str, items: list[str]) -> str:
        lines = [text, *(f"- {item}" for item in items)]
        indents = ["", *["  "] * len(items)]
        return "\n".join(
            textwrap.fill(line, tables.LINE_LENGTH, subsequent_indent=indent)
            for line, indent in zip(lines, indents, strict=True)
        )

    rows = [row for group in threats for row in group]
    return "\n\n".join(
        [
            *(
                fill(text, [*map(" ".join, findings)])
                for text, findings in opening.paragraphs(threats)
            ),
            tables.summary(rows).to_text(),
            *(fill(f"About {title}:", texts) for title, texts in by_title(rows).items()),
        ]
    )


def by_title(rows: Group) -> dict[str, list[str]]:
    """Returns the remarks on each task that has any."""
    tasks = grouped(rows, "task").values()
    return {group[0].title: texts for group in tasks if (texts := about(group))}


def about(group: Group) -> list[str]:
    """Returns the remarks on one of `best.headed_tasks`."""
    jobs, headlines = [row for row in group if not row.members], best.headlines(group)
    return [
        *_unfinished(jobs),
        *(text for row in group for text in _best_row(row)),
        *_namesake(jobs),
        *_checks(jobs),
        *_damaged(jobs),
        *_fixed_size(jobs),
        *(text for job in jobs for text in _confirmed(job)),
        *(text for job in jobs for text in _unevaluated(job)),
        *(text for row in group for text in _stopped_early(row)),
        *(text for job in jobs for text in _labels_beat_scores(job, jobs)),
        *(text for job in jobs for text in _stuck(job, jobs)),
        *(text for job in jobs for text in _white_box(job, headlines)),
    ]


def _lead(pairing: Pairing, rival: Outcome) -> str:
    count = f"it got closer on {pairing.closer:,} of {_images(pairing.images)}"
    if 0 < (ratio := pairing.ratio.value) < math.inf:
        times = f"{wording.number(ratio)} times as large"
        return f"{count}, and in the median the distance of {_name(rival)} is {times}"
    return f"{count}, and {_name(rival) if ratio else 'it'} found nothing on at least half"


def _unfinished(jobs: Group) -> Iterator[str]:
    for job in jobs:
        if len(job.rows) < job.job.images:
            yield f"{job.method} has finished {len(job.rows):,} of its {_images(job.job.images)}."


def _best_row(row: Outcome) -> Iterator[str]:
    if not (members := row.members):
        return
    yield (
        f"The figures to quote are those of {_name(row)}: each image's closest result from "
        f"{_names(members)}. It spends the sum of their budgets, up to "
        f"{wording.queries(row.total_budget)} for each image."
    )
    tried = pd.concat(pd.Series(m.cases()[m.evaluated]) for m in members).value_counts()
    if partly := (tried[row.cases()[row.attacked]] < len(members)).sum():
        yield (
            f"Not every attack has a result for {partly:,} of the {_images(row.attacked.sum())} "
            f"in {_name(row)}, so those may look more robust than they are."
        )
    if len({member.manifest.settings.quantize for member in members}) > 1:
        yield f"{_name(row)} includes results that are not 8-bit, and may not survive being saved."


def _namesake(jobs: Group) -> Iterator[str]:
    name, is_numbered, _ = jobs[0].model.rpartition(" #")
    if is_numbered and jobs[0].model != jobs[0].manifest.model_name:
        yield (
            f"The runs of {name} differ in their weights, their answers or how they resize "
            "images, so they are kept apart. These figures come from "
            f"{wording.listing(job.run for job in jobs)}."
        )


def _damaged(jobs: Group) -> Iterator[str]:
    counts = [
        f"{damaged:,} of {job.fooled(job.budget).sum():,} for {job.method}"
        for job in jobs
        if (damaged := job.damaged(job.budget))
    ]
    if counts:
        norm = jobs[0].job.norm
        yield (
            f"Some successes are damaged pictures: {wording.listing(counts)}. Their distance is "
            f"over {wording.distance(norm, jobs[0].damage_limit)}, a tenth of that from black to "
            "white. Such a picture may no longer show its subject, so the model's new answer need "
            "not be a mistake."
        )


def _fixed_size(jobs: Group) -> Iterator[str]:
    if fixed := [job for job in jobs if _attack_name(job) in _FIXED_SIZE_ATTACKS]:
        yield (
            f"The size of the change is fixed in advance for {_names(fixed)}. Such an attack "
            "overstates robustness at every other threshold, and its median means little."
        )


def _confirmed(job: Outcome) -> Iterator[str]:
    if confirming := int(job.rows.confirming_queries.sum()):
        yield (
            f"{job.method} searched in reduced precision. Confirming its results in full "
            f"precision took {wording.queries(confirming)} in all, beyond its budget."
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
            f"{wording.threshold(outcome.job.norm, outcome.stop_at)}, and closer results may "
            "exist. Its median and its rates at smaller thresholds would overstate robustness, "
            "so they are not shown."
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
        is_alike &= other.job.surrogates == job.job.surrogates
        if other.job.access == "labels" and is_alike and not (job.stop_at or other.stop_at):
            queries = min(job.budget, other.budget)
            if (pairing := pair(other, job, queries)).ratio.value >= _CLEAR_LEAD:
                yield (
                    f"Labels beat scores: {other.method} saw only labels, yet did better than "
                    f"{job.method}. Within {queries:,} queries {_lead(pairing, job)}. The scores "
                    "mislead or are too coarse, or that attack makes poor use of them."
                )


def _stuck(job: Outcome, jobs: Group) -> Iterator[str]:
    auto = _AUTO_ATTACKS[job.job.norm]
    if job.white_box or _attack_name(job) == auto:
        return
    stuck = (job.rows.status == "stalled").to_numpy()[job.attacked] | ~job.fooled(job.budget)
    if stuck.sum() > _MANY_STUCK * len(stuck):
        is_untried = auto not in map(_attack_name, jobs)
        yield (
            f"{job.method} stalled or found nothing on {stuck.sum():,} of {_images(len(stuck))}. "
            "That may be the attack's weakness and not the model's robustness."
            + (f" Try --attack={auto}." if is_untried else "")
        )


def _white_box(job: Outcome, headlines: Group) -> Iterator[str]:
    if not job.white_box:
        return
    yield f"{job.method} is a white-box reference, which uses the model's gradients."
    for rival in headlines:
        if rival.white_box or rival.stop_at or job.stop_at:
            continue
        if not (pairing := pair(job, rival)).images:
            yield f"{job.method} shares no fooled image with {_name(rival)}."
        elif pairing.ratio.value > 1:
            yield (
                f"{job.method} beats {_name(rival)}: {_lead(pairing, rival)}. The model is less "
                "robust than the black-box figures show."
            )
        else:
            yield (
                f"{job.method} does not beat {_name(rival)}: {_lead(pairing, rival)}. This "
                "suggests masked gradients, unless both have come as close as is possible."
            )


def _attack_name(job: Outcome) -> str:
    return job.job.attack.partition(":")[0]


def _name(row: Outcome) -> str:
    return f'"{row.method}"' if row.members else row.method


def _names(jobs: Group) -> str:
    return wording.listing(job.method for job in jobs)


def _images(count: int) -> str:
    return wording.count(count, "image")
