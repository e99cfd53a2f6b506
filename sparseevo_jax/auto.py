"""The L0 attack to use when nothing is known about the model."""

import dataclasses
from typing import Any

import jax.numpy as jnp

from querax import Attack
from querax.portfolio import Portfolio
from querax.surrogates import as_surrogates
from querax.types import Scalar
from sparseevo_jax.adaptive import AdaptiveSparseEvo
from sparseevo_jax.swapping import PixelSwap, Search


@dataclasses.dataclass(frozen=True)
class AutoL0(Portfolio):
    """Finds few pixels that fool a model, from whatever it shows: scores, a few, or labels.

    It swaps pixels by their effect on the scores while that leads somewhere, and goes on with
    `AdaptiveSparseEvo` for each image whose scores stall or mislead. Labels alone do not lead
    to a target, so give a targeted goal `starts` unless the scores can be trusted.
    docs/sparse-from-scores.md has the method.

    Attributes:
        surrogate: A JAX model or a tuple of them, whose gradients guide both searches. Calling
            one is no query. docs/sparse-surrogates.md has the method.

    Example:
        >>> to_rival = querax.targeted(jnp.argsort(model(images))[:, -2])
        >>> querax.run(AutoL0(), model, images, to_rival, key=key, budget=100).found.tolist()
        [True, True]
    """

    surrogate: Any = None

    norm = "l0"
    shortest_turns = (36, 36)
    # A count of few pixels falls rarely, even where scores help, so they get the benefit of doubt.
    first_pace = 0.07
    forgiveness = (0.12, 0.01)

    def __post_init__(self) -> None:
        object.__setattr__(self, "surrogate", as_surrogates(self.surrogate))

    def members(self) -> tuple[Attack, Attack]:
        return PixelSwap(self.surrogate), AdaptiveSparseEvo(surrogate=self.surrogate)

    def approach(self, search: Search) -> Scalar:
        climbed = 1 - search.objective / jnp.minimum(search.source_objective, -1e-6)
        return jnp.where(jnp.isinf(search.fewest) & (search.pixels > 0), climbed, 0)
