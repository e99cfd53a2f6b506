"""The L∞ Square Attack."""

import dataclasses
import itertools

import jax
import jax.numpy as jnp

from gsbak_jax import cube
from gsbak_jax.baselines.square import Squares, SquareSearch, covered
from querax import Task
from querax.types import Count, Image, Real, Scalar

_TINY_SIDE = 5


@dataclasses.dataclass(frozen=True)
class SquareLinf(SquareSearch):
    """Begins with random vertical stripes, and then paints random squares in random colours.

    It stops at its first success, whose distance is at most `radius`. So it answers
    whether that radius suffices, and each radius needs a run of its own.

    Attributes:
        radius: The L∞ length of the perturbation.
        first_area: The share of the image in the first squares. The default is 0.05 for
            untargeted goals and 0.01 for targeted ones.
        schedule_queries: The queries over which the squares shrink. The default is the
            budget, and then a short run is not the beginning of a long one.

    Example:
        >>> querax.run(SquareLinf(0.1), model, images, goal, key=key, budget=300).found.tolist()
        [True, True]

    Reference:
        Andriushchenko, Croce, Flammarion and Hein, "Square Attack: a query-efficient
        black-box adversarial attack via random search", 2020.
    """

    radius: Real = 0.05

    norm = "linf"
    usual_areas = (0.05, 0.01)

    def _first(self, task: Task) -> Squares:
        stripes = jax.random.rademacher(task.key, (1, *task.source.shape[1:]), jnp.float32)
        return Squares(cube.inside(task, stripes, self.radius) - task.source, jnp.int32(-1))

    def _propose(self, proposer: Squares, task: Task) -> Image:
        height, width, channels = task.source.shape
        side = jnp.clip(self._side(proposer.steps, task), 1, max(min(height, width) - 1, 1))
        colours = jnp.array(list(itertools.product([-1, 1], repeat=channels)), jnp.float32)
        draws = jax.random.uniform(task.key, (2 + len(colours),), jnp.float32)

        def corner(size: int, draw: Scalar) -> Count:
            # The original never repaints the last row or column, which is much of a tiny image.
            places = size - side + int(size < _TINY_SIDE)
            return (draw * places.astype(jnp.float32)).astype(jnp.int32)

        rows = jnp.arange(height, dtype=jnp.int32) - corner(height, draws[0])
        columns = jnp.arange(width, dtype=jnp.int32) - corner(width, draws[1])
        window = (covered(rows, columns, side) & (proposer.steps >= 0))[..., None]
        # A colour that would change nothing is drawn only if all are so.
        raised, lowered = (jnp.any(window & marks, (0, 1)) for marks in _changes(proposer, task))
        is_new = jnp.any(jnp.where(colours > 0, raised[None], lowered[None]), axis=1)
        colour = colours[jnp.argmax(jnp.where(is_new, draws[2:] + 1, draws[2:]))]
        change = jnp.where(window, colour[None, None], proposer.perturbation)
        return cube.inside(task, change, self.radius)


def _changes(squares: Squares, task: Task) -> tuple[jax.Array, jax.Array]:
    """Marks the values that a positive colour would change, and those that a negative would."""
    change = squares.perturbation
    at_rest = change == 0
    return (change < 0) | (at_rest & (task.source < 1)), (change > 0) | (
        at_rest & (task.source > 0)
    )
