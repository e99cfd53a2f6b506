"""The L2 attack to use when nothing is known about the model."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp

from gsbak_jax import voting
from gsbak_jax.adaptive import AdaptiveGSBAK
from gsbak_jax.search import Search
from querax import Attack, Task
from querax.portfolio import Portfolio
from querax.surrogates import as_surrogates
from querax.types import Flag, Scalar


@dataclasses.dataclass(frozen=True)
class AutoL2(Portfolio):
    """Finds a small L2 change from whatever the model shows: scores, a few of them, or labels.

    It runs `AdaptiveGSBAK` while scores lead somewhere, and goes on from labels for each
    image whose scores stall or mislead. Labels alone do not lead to a target, so give a
    targeted goal `starts` unless the scores can be trusted. docs/auto.md has the method.

    Attributes:
        surrogate: A differentiable JAX model, or a tuple of them, which guides both searches.
            See docs/surrogates.md.

    Example:
        >>> top_label = querax.HostModel(lambda x: model(x).argmax(axis=1), outputs="labels")
        >>> querax.run(AutoL2(), top_label, images, goal, key=key, budget=200).found.tolist()
        [True, True]
    """

    surrogate: Any = None

    norm = "l2"
    forgiveness = (0.2, 0.03)

    def __post_init__(self) -> None:
        object.__setattr__(self, "surrogate", as_surrogates(self.surrogate))

    @property
    def opening_queries(self) -> int:  # type: ignore[override]
        # With surrogates, the score search finds a first success sooner than noise does.
        return 0 if self.surrogate else 20

    def members(self) -> tuple[Attack, Attack]:
        return AdaptiveGSBAK(surrogate=self.surrogate), voting.BoundaryVote(
            surrogate=self.surrogate
        )

    def approach(self, search: Search) -> Scalar:
        walked = jnp.where(search.knowledge.travelled > 0, 1 + search.iterate.objective, 0)
        # Its arrival earns one more turn, in which to shrink the perturbation.
        return jnp.where(search.iterate.walking, walked, 2)

    def is_on_course(self, search: Search) -> Flag:
        # Scores that are neither noisy nor coarse have led it to the boundary, and keep it there.
        is_near = ~search.iterate.walking & (jnp.abs(search.iterate.objective) < 0.3)
        return is_near & ~search.resolution.is_lengthened

    def has_bisected(self, search: voting.Search) -> Flag:
        return search.phase > voting.Phase.SEARCH

    def from_labels(self, opening_distance: Scalar, task: Task) -> Scalar:
        # If the opening found nothing, labels would begin from about pure noise.
        first = jnp.minimum(opening_distance, math.sqrt(task.source.size) / 3)
        # Each vote adds about as much to the squared cosine with the gradient.
        return first * jax.lax.rsqrt(1 + jnp.float32(task.queries) / 5)
