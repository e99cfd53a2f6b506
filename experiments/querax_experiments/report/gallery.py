"""Chooses examples, and makes their changes visible."""

import textwrap
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import matplotlib
import numpy as np
import pandas as pd
from jaxtyping import Float
from matplotlib.figure import Figure

from querax.levels import LEVELS
from querax_experiments.data.classes import short_name
from querax_experiments.report import wording
from querax_experiments.report.curves import STYLE
from querax_experiments.report.outcomes import Group, Outcome
from querax_experiments.runs.store import parse_labels

Picture = Float[np.ndarray, "height width channels"]

_SHOWN_LABELS = 3
_DRAWN_IMAGES = 3


class Example(NamedTuple):
    """One image's pictures and captions."""

    name: str
    distance: str
    is_damaged: bool
    source: Picture
    result: Picture
    difference: Picture
    difference_caption: str
    labels_before: list[str]
    labels_after: list[str]


def describe_distance(norm: str, distance: float) -> str:
    if norm == "l0":
        return f"{distance:,.0f} pixel{'s' * bool(distance != 1)} changed"
    return f"{wording.DISTANCE_NAMES[norm]} {wording.distance(norm, distance)}"


def magnified_difference(norm: str, source: Picture, image: Picture) -> tuple[Picture, str]:
    """Returns a picture of the change, and its caption."""
    change = image - source
    if norm == "l0":
        # Pixels are widened to a hundredth of the image, or they would vanish on a page.
        reach, marks = max(source.shape[:2]) // 200, np.full_like(source, 0.5)
        for row, column in np.argwhere(change.any(axis=-1)):
            rows, columns = (slice(max(at - reach, 0), at + reach + 1) for at in (row, column))
            marks[rows, columns] = image[row, column]
        return marks, "changed pixels" + ", enlarged" * bool(reach)
    largest = np.quantile(np.abs(change), 0.999) or np.abs(change).max() or 0.5
    gain = max(float(f"{0.5 / largest:.2g}"), 1)
    caption = f"difference, magnified {gain:,g} times" if gain > 1 else "difference"
    return np.clip(0.5 + gain * change, 0, 1), caption


def typical_examples(outcome: Outcome, count: int) -> list[Example]:
    """Returns successes at evenly spaced ranks of distance."""
    successes = outcome.rows[outcome.rows.found & outcome.attacked].sort_values("distance")
    count = min(count, len(successes))
    ranks = [(2 * index + 1) * len(successes) // (2 * count) for index in range(count)]
    return _examples(outcome, successes.iloc[ranks])


@matplotlib.rc_context(STYLE)
def draw(title: str, groups: Sequence[Group]) -> Figure:
    """Draws a strip for each of a group's first images."""
    strips = [strip for group in groups for strip in _strips(group)]
    width = max(map(len, strips))
    figure = Figure(figsize=(max(1.7 * width, 7), 2.3 * len(strips) + 0.3))
    figure.suptitle(title)
    for row, strip in enumerate(strips):
        for place, (picture, *lines) in enumerate(strip, start=row * width + 1):
            axes = figure.add_subplot(len(strips), width, place)
            axes.imshow(picture, cmap="gray", vmin=0, vmax=1, interpolation="nearest")
            axes.set_title("\n".join(textwrap.fill(line, 32) for line in lines), fontsize=7)
            axes.set_axis_off()
    return figure


def _strips(group: Group) -> Iterator[list[tuple[Picture, str, str]]]:
    """Yields a source, and then each job's result and difference, with two lines of caption."""
    for examples in zip(*(_examples(o, o.rows.head(_DRAWN_IMAGES)) for o in group), strict=False):
        facts = f"{group[0].task}, {group[0].model}"
        strip = [(examples[0].source, facts, ", ".join(examples[0].labels_before))]
        for outcome, shown in zip(group, examples, strict=True):
            facts = f"{outcome.method}, K={outcome.job.k}, {outcome.budget:,} queries"
            strip.append((shown.result, facts, ", ".join(shown.labels_after)))
            distance = shown.distance + ", which damages the picture" * shown.is_damaged
            strip.append((shown.difference, distance, shown.difference_caption))
        yield strip


def _examples(outcome: Outcome, rows: pd.DataFrame) -> list[Example]:
    """Returns an example for each of these rows. Each batch's large file is read only once."""

    def names(cell: str) -> list[str]:
        labels = parse_labels(cell)[: max(outcome.job.k, _SHOWN_LABELS)]
        return [short_name(outcome.manifest.settings.class_names, label) for label in labels]

    norm, examples = outcome.job.norm, {}
    for batch, its_rows in rows.groupby(level=0):
        images = outcome.parts[batch].images()
        for (_, index), row in its_rows.iterrows():
            # A view would keep the whole batch in memory.
            source, result = LEVELS[images["source"][index]], images["adversarial"][index].copy()
            examples[batch, index] = Example(
                row.image.removeprefix("./"),
                describe_distance(norm, row.distance) if row.found else "not fooled",
                bool(row.found and row.distance > outcome.damage_limit),
                source,
                result,
                *magnified_difference(norm, source, result),
                names(row.top_before),
                names(row.top_after),
            )
    return [examples[place] for place in rows.index]
