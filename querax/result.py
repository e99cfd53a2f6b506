"""What a run returns."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from querax.status import NOT_EVALUATED, Status


class History(NamedTuple):
    """One entry for each query that improved an image's best distance.

    Attributes:
        image: The index of the image.
        queries: Its query count, that query included.
        distance: Its new best distance.
    """

    image: Int[np.ndarray, " entries"]
    queries: Int[np.ndarray, " entries"]
    distance: Float[np.ndarray, " entries"]

    @classmethod
    def join(cls, parts: Sequence[History]) -> History:
        empty = cls(np.zeros(0, np.int32), np.zeros(0, np.int32), np.zeros(0, np.float32))
        return cls(*map(np.concatenate, zip(empty, *parts, strict=True)))

    def after(self, images: int) -> History:
        """Returns this history for images that follow so many others."""
        return self._replace(image=self.image + images)

    def distance_at(self, queries: int, images: int) -> Float[np.ndarray, " images"]:
        """Returns each image's best distance within its first `queries` queries, or inf."""
        best = np.full(images, np.inf, np.float32)
        within = self.queries <= queries
        np.minimum.at(best, self.image[within], self.distance[within])
        return best


@dataclasses.dataclass(frozen=True)
class Result:
    """The outcome for each image, as NumPy arrays.

    Attributes:
        adversarial: The closest adversarial image; the source where none was found.
        distance: L2 in [0, 1] units, or changed pixels; inf where none was found.
        queries: The model evaluations spent, those of the source and start included.
        status: `Status` codes.
        history: Every improvement.
        check_queries: The evaluations spent on checking the model, for all images.
        diagnostics: What only this attack knows, by name.
        confirming_queries: Each image's further evaluations, which repeated a query in full
            precision after a fast search. The attack does not hear them.
        is_random: Whether the checks found the model random.

    Example:
        >>> result = querax.run(RandomWalk(), model, images, goal, key=key, budget=300)
        >>> bool(np.all(result.distance <= result.distance_at(100)))
        True
    """

    adversarial: Float[np.ndarray, "images height width channels"]
    distance: Float[np.ndarray, " images"]
    queries: Int[np.ndarray, " images"]
    status: Int[np.ndarray, " images"]
    history: History
    check_queries: int
    diagnostics: dict[str, np.ndarray]
    confirming_queries: Int[np.ndarray, " images"]
    is_random: bool = False

    @property
    def found(self) -> Bool[np.ndarray, " images"]:
        """Whether `adversarial` meets the goal."""
        return np.isfinite(self.distance)

    @property
    def evaluated(self) -> Bool[np.ndarray, " images"]:
        """False where a bad image, start or answer kept the attack from trying."""
        return self.found | ~np.isin(self.status, NOT_EVALUATED)

    @property
    def attacked(self) -> Bool[np.ndarray, " images"]:
        """The images that belong in a success rate: evaluated, and not adversarial already."""
        return self.evaluated & (self.status != Status.ALREADY_ADVERSARIAL)

    def distance_at(self, queries: int) -> Float[np.ndarray, " images"]:
        """Returns the best distance within the first `queries` queries; inf if none."""
        return self.history.distance_at(queries, len(self.distance))
