"""Chooses examples, and makes their changes visible."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from querax.distances import Norm
from querax.eight_bit import LEVELS
from querax_experiments.data.classes import short_name
from querax_experiments.data.images import to_png
from querax_experiments.report.outcomes import Outcome
from querax_experiments.runs.store import parse_labels

Picture = Float[np.ndarray, "height width channels"]

_SHOWN_LABELS = 3


class Example(NamedTuple):
    """One success. The three pictures are PNG files."""

    name: str
    distance: str
    source: bytes
    result: bytes
    difference: bytes
    difference_caption: str
    labels_before: list[str]
    labels_after: list[str]


def describe_distance(norm: Norm, distance: float) -> str:
    if norm == "l2":
        return f"L2 distance {distance:.3g}"
    return f"{distance:,.0f} pixel{'s' * bool(distance != 1)} changed"


def magnified_difference(norm: Norm, source: Picture, image: Picture) -> tuple[Picture, str]:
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
    gain = float(f"{0.5 / largest:.2g}")
    return np.clip(0.5 + gain * change, 0, 1), f"difference, magnified {gain:,g} times"


def examples(outcome: Outcome, count: int) -> Iterator[Example]:
    """Yields successes at evenly spaced ranks of distance, so that they are typical."""
    successes = outcome.rows[outcome.rows.found & outcome.attacked].sort_values("distance")
    count = min(count, len(successes))
    ranks = [(2 * index + 1) * len(successes) // (2 * count) for index in range(count)]
    for row in successes.iloc[ranks].itertuples():
        yield example(outcome, row)


def example(outcome: Outcome, row: Any) -> Example:
    """Returns the pictures and captions for one of `outcome.rows.itertuples()`."""

    def names(cell: str) -> list[str]:
        labels = parse_labels(cell)[: max(outcome.job.k, _SHOWN_LABELS)]
        return [short_name(outcome.manifest.settings.class_names, label) for label in labels]

    batch, index = row.Index
    images = outcome.parts[batch].images()
    source, result = LEVELS[images["source"][index]], images["adversarial"][index]
    difference, caption = magnified_difference(outcome.job.norm, source, result)
    return Example(
        name=row.image.removeprefix("./"),
        distance=describe_distance(outcome.job.norm, row.distance) if row.found else "not fooled",
        source=to_png(source),
        result=to_png(result),
        difference=to_png(difference),
        difference_caption=caption,
        labels_before=names(row.top_before),
        labels_after=names(row.top_after),
    )
