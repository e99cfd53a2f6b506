"""What the driver learns about a model's answers for one image, to judge later ones fairly."""

from typing import NamedTuple

import jax.numpy as jnp

from querax.types import Count, Flag, Image, Real, Scalar

# On a random model, a would-be result is sent again and again. A draw that meets the goal
# adds 1 to a tally, and one that does not takes off 3. The query fails at 0 and passes at
# 16. An image that fools half of all draws passes once in 20,000 tries, one that fools 60%
# once in 900, and one that fools 90% two times in three (Wald's sequential test).
_PENALTY, _PASSING_TALLY = 3, 16
# An image without a success is not evaluated if more than one answer in so many is unusable.
_ANSWERS_PER_UNUSABLE = 10


class Evidence(NamedTuple):
    """The part of a state that neither the attack nor the run format owns.

    Attributes:
        clearance: The margin by which the checks saw this model's rounding move scores.
        scale: The factor that brings this image's logits to a usual scale.
        unusable: How many answers were not valid.
        repeats: How many queries only repeated the one before, on a random model.
        tally: Above 0 while a query is being repeated.
    """

    clearance: Scalar
    scale: Scalar
    unusable: Count
    repeats: Count
    tally: Count

    @classmethod
    def first(cls, clearance: Real) -> Evidence:
        zero = jnp.int32(0)
        return cls(jnp.float32(clearance), jnp.float32(1), zero, zero, zero)

    def after_draw(self, is_contender: Flag, holds: Flag) -> Evidence:
        """Takes one draw of a query. The last draw agrees with the outcome of the whole test."""
        tally = self.tally + jnp.where(holds, 1, -_PENALTY)
        goes_on = is_contender & (tally > 0) & (tally < _PASSING_TALLY)
        return self._replace(
            repeats=self.repeats + goes_on.astype(jnp.int32), tally=jnp.where(goes_on, tally, 0)
        )

    def is_spoiled(self, queries: Count) -> Flag:
        return self.unusable > queries // _ANSWERS_PER_UNUSABLE


class Draft(NamedTuple):
    """The closest success of a fast search, and how far such a search can be trusted.

    Attributes:
        image: The success, if it is closer than the confirmed result.
        distance: Its distance, or else that of the confirmed result.
        noise: The measured error of one fast logit.
        clearance: The further margin that a success needs to outlast that error.
    """

    image: Image
    distance: Scalar
    noise: Scalar
    clearance: Scalar

    @classmethod
    def first(cls, source: Image) -> Draft:
        return cls(source, jnp.float32(jnp.inf), jnp.float32(0), jnp.float32(0))
