"""The L∞ attack to use when nothing is known about the model."""

import dataclasses
from typing import Any

import jax.numpy as jnp

from gsbak_jax.linf.from_labels import CornerSqueeze
from gsbak_jax.linf.from_scores import CornerClimb, Search
from querax import Attack
from querax.portfolio import Portfolio
from querax.surrogates import as_surrogates
from querax.types import Scalar


@dataclasses.dataclass(frozen=True)
class AutoLinf(Portfolio):
    """Finds a small L∞ change from whatever the model shows: scores, a few of them, or labels.

    It needs no bound. To ask whether one bound suffices, give it to `run` as `stop_at`, and
    the search works at that radius from its first query. Labels alone do not lead to a
    target, so give a targeted goal `starts` unless the scores can be trusted.
    docs/linf.md has the method.

    Attributes:
        surrogate: A differentiable JAX model, or a tuple of them, whose gradients suggest
            moves. Its classes and input size may be any.

    Example:
        >>> result = querax.run(AutoLinf(), model, images, goal, key=key, stop_at=16 / 255)
        >>> (result.distance <= 16 / 255).tolist()
        [True, True]
    """

    surrogate: Any = None

    norm = "linf"
    shortest_turns = (48, 32)
    # Honest scores are far better than labels, though they bring a result only now and then.
    first_pace = 0.1
    forgiveness = (0.15, 0.01)

    def __post_init__(self) -> None:
        object.__setattr__(self, "surrogate", as_surrogates(self.surrogate))

    def members(self) -> tuple[Attack, Attack]:
        return CornerClimb(self.surrogate), CornerSqueeze(self.surrogate)

    def approach(self, search: Search) -> Scalar:
        climbed = 1 - search.objective / jnp.minimum(search.source_objective, -1e-6)
        return jnp.where(jnp.isinf(search.best_radius), climbed, 0)
