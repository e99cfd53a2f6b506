"""Searches for the decision boundary, along a line or a semicircle, one query at a time.

They work on scalars alone. A point is `source + along * (anchor - source) + across *
radius * tangent`, where `radius` is the anchor's distance and `tangent` is a unit vector
at right angles to it.
"""

import enum
from typing import NamedTuple

import jax.numpy as jnp

from querax import select
from querax.types import Count, Flag, Real, Scalar

_MOST_SWEEPS = 40
_MOST_BISECTIONS = 100


class Path(enum.IntEnum):
    LINE = 0  # Bisection between the source and the anchor.
    SWEEP_AWAY = 1  # CGBA: widen the angle until a point is not adversarial...
    ARC = 2  # ...then bisect the angle.
    SWEEP_BACK = 3  # CGBA-H: halve the angle until a point is adversarial, then LINE.


class Bracket(NamedTuple):
    """A search in progress. Its next query is midway between the two ends.

    The ends are shares of the anchor's distance on a line, and angles otherwise.
    """

    path: Count
    adversarial_end: Scalar
    clean_end: Scalar
    queries: Count

    @property
    def middle(self) -> Scalar:
        return (self.adversarial_end + self.clean_end) / 2


def _bracket(path: Path, adversarial_end: Scalar | float, clean_end: Scalar | float) -> Bracket:
    ends = jnp.float32(adversarial_end), jnp.float32(clean_end)
    return Bracket(jnp.int32(path), *ends, jnp.int32(0))


def line() -> Bracket:
    """Starts a bisection from the anchor towards the source."""
    return _bracket(Path.LINE, 1, 0)


def flat_search() -> Bracket:
    """Starts CGBA's search, which suits the flat boundaries of untargeted goals."""
    return _bracket(Path.SWEEP_AWAY, 0, jnp.pi / 2)


def curved_search(gradient_angle: Scalar) -> Bracket:
    """Starts CGBA-H's search, which suits the curved boundaries of targeted goals."""
    return _bracket(Path.SWEEP_BACK, 0, gradient_angle)


def coordinates(bracket: Bracket) -> tuple[Scalar, Scalar]:
    """Returns `along` and `across` for the next query.

    The point at an angle on the semicircle from the anchor to the source is `cos(angle)`
    times as far as the anchor, so any adversarial one is an improvement (Reza et al. 2023).
    """
    cosine, sine = jnp.cos(bracket.middle), jnp.sin(bracket.middle)
    on_line = (bracket.middle, jnp.float32(0))
    return select(bracket.path == Path.LINE, on_line, (cosine * cosine, cosine * sine))


class Outcome(NamedTuple):
    """What one answer means for a search.

    Attributes:
        bracket: The search from here on.
        keep: The query is the best boundary point so far.
        reanchor: The query becomes the anchor, of a line search.
        finished: The kept point is the next boundary point.
    """

    bracket: Bracket
    keep: Flag
    reanchor: Flag
    finished: Flag


def narrow(bracket: Bracket, adversarial: Flag, radius: Scalar, tolerance: Real) -> Outcome:
    """Takes the answer for the middle of `bracket`."""
    path, middle = bracket.path, bracket.middle
    narrowed = select(
        adversarial, bracket._replace(adversarial_end=middle), bracket._replace(clean_end=middle)
    )._replace(queries=bracket.queries + 1)

    width = jnp.abs(narrowed.adversarial_end - narrowed.clean_end)
    gap = radius * jnp.where(path == Path.LINE, width, jnp.sin(width))
    bisecting = (path == Path.LINE) | (path == Path.ARC)
    resolved = (gap < tolerance) | (narrowed.queries >= _MOST_BISECTIONS)

    to_arc = (path == Path.SWEEP_AWAY) & ~adversarial
    to_line = (path == Path.SWEEP_BACK) & adversarial
    exhausted = (narrowed.queries >= _MOST_SWEEPS) & ~to_arc & ~to_line
    following = select(to_arc, _bracket(Path.ARC, 0, middle), select(to_line, line(), narrowed))
    keep = adversarial & (path != Path.SWEEP_AWAY)
    return Outcome(following, keep, to_line, jnp.where(bisecting, resolved, exhausted))
