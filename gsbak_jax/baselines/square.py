"""The L2 Square Attack, with GSBA^K's losses for the top K."""

import dataclasses
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from gsbak_jax.baselines.greedy import ROUNDING_ROOM, Greedy, Search
from gsbak_jax.climbing import margin_or_log_odds, within_mask
from querax import Answer, Goal, Task, select
from querax.control import repeat
from querax.distances import length, unit
from querax.levels import round_image
from querax.settings import require_integer, require_positive
from querax.types import Count, Field, Flag, Image, Key, Mask, Real, Scalar, Scores, Whole

# The window's area halves at these ten-thousandths of the schedule.
_HALVINGS = (10, 50, 200, 500, 1000, 2000, 4000, 6000, 8000)
_TILES_ACROSS = 5
_FINEST_MULTIPLE = 2.0**-10

Grid = Int[Array, " size"]  # Positions along an axis, counted from a window's corner.


class Squares(NamedTuple):
    perturbation: Image  # The last accepted one, after clipping.
    steps: Count  # -1 until the first perturbation has been queried.


@dataclasses.dataclass(frozen=True)
class SquareSearch(Greedy[Squares]):
    """The settings, loss and schedule that the L2 and the L∞ versions share."""

    radius: Real
    first_area: Real | None = None
    schedule_queries: Whole | None = None

    survives_rounding = True
    usual_areas: ClassVar[tuple[float, float]]  # For untargeted and for targeted goals.

    def __post_init__(self) -> None:
        require_positive("radius", self.radius)
        if self.first_area is not None:
            require_positive("first_area", self.first_area, maximum=1)
        if self.schedule_queries is not None:
            require_integer("schedule_queries", self.schedule_queries, minimum=1)

    def objective(self, logits: Scores, goal: Goal) -> Scalar:
        return margin_or_log_odds(logits, goal)

    def hear_source(self, search: Search, task: Task, answer: Answer) -> Search:
        return search  # The first perturbation is accepted whatever it scores.

    def _side(self, steps: Count, task: Task) -> Count:
        height, width, _ = task.source.shape
        usual_area = self.usual_areas[task.goal.is_targeted]
        first_area = usual_area if self.first_area is None else self.first_area
        total = jnp.float32(task.budget if self.schedule_queries is None else self.schedule_queries)
        progress = jnp.floor(1e4 * steps.astype(jnp.float32) / total)
        halvings = jnp.sum(progress > jnp.array(_HALVINGS, jnp.float32), dtype=jnp.float32)
        area = first_area * height * width * jnp.exp2(-halvings)
        return jnp.round(jnp.sqrt(area)).astype(jnp.int32)

    def _update(
        self, proposer: Squares, task: Task, query: Image, answer: Answer, accepted: Flag
    ) -> Squares:
        perturbation = jnp.where(accepted, query - task.source, proposer.perturbation)
        return Squares(perturbation, proposer.steps + 1)


@dataclasses.dataclass(frozen=True)
class Square(SquareSearch):
    """Moves the perturbation's mass from one random window to another, at a fixed radius.

    It stops at its first success, whose distance is at most `radius`. So it answers
    whether that radius suffices, and each radius needs a run of its own.

    Attributes:
        radius: The L2 length of the perturbation.
        first_area: The share of the image in the first windows. The default is 0.1 for
            untargeted goals and 0.02 for targeted ones.
        schedule_queries: The queries over which the windows shrink. The default is the
            budget, and then a short run is not the beginning of a long one.

    Example:
        >>> querax.run(Square(radius=2), model, images, goal, key=key, budget=300).found.tolist()
        [True, True]

    Reference:
        Andriushchenko, Croce, Flammarion and Hein, "Square Attack: a query-efficient
        black-box adversarial attack via random search", 2020.
    """

    radius: Real = 4.0

    usual_areas = (0.1, 0.02)

    def _first(self, task: Task) -> Squares:
        return Squares(_tiling(task.key, task.source.shape), jnp.int32(-1))

    def _propose(self, proposer: Squares, task: Task) -> Image:
        side = jnp.maximum(self._side(proposer.steps, task), 3) | 1
        side = jnp.minimum(side, min(task.source.shape[:2]))
        moved = self._moved(proposer.perturbation, side, task.key)
        direction = select(proposer.steps < 0, proposer.perturbation, moved)
        change = self.radius * (1 - ROUNDING_ROOM) * unit(within_mask(direction, task))
        return self._rounded(change, task.source) if task.quantize else task.source + change

    def _rounded(self, change: Image, source: Image) -> Image:
        """Rounds to 8 bits the longest multiple of `change` that then stays within the radius."""

        def refine(carry: tuple[Scalar, Scalar]) -> tuple[Scalar, Scalar]:
            multiple, stride = carry
            longer = round_image(source + (multiple + stride) * change, source)
            fits = length(longer - source) < self.radius * (1 - ROUNDING_ROOM)
            return jnp.where(fits, multiple + stride, multiple), stride / 2

        first = jnp.float32(0), jnp.float32(1)
        multiple, _ = repeat(lambda carry: carry[1] > _FINEST_MULTIPLE, refine, first, change)
        return round_image(source + multiple * change, source)

    def _moved(self, perturbation: Image, side: Count, key: Key) -> Image:
        height, width, channels = perturbation.shape
        draws = jax.random.uniform(key, (5 + channels,), jnp.float32)

        def place(size: int, draw: Scalar) -> Grid:
            corner = (draw * (size - side + 1).astype(jnp.float32)).astype(jnp.int32)
            return jnp.arange(size, dtype=jnp.int32) - corner

        rows, columns = place(height, draws[0]), place(width, draws[1])
        gaining = covered(rows, columns, side)[..., None]
        both = gaining | covered(place(height, draws[2]), place(width, draws[3]), side)[..., None]
        pattern = select(
            draws[4] < 0.5, _pattern(rows, columns, side), _pattern(columns, rows, side).T
        )
        signs = jnp.where(draws[None, None, 5:] < 0.5, -1, jnp.float32(1))

        held = jnp.where(gaining, perturbation, 0)
        fresh = signs * pattern[..., None] + held * jax.lax.rsqrt(_energies(held) + 1e-20)
        # What clipping took from the radius comes back in this window.
        spare = jnp.maximum(self.radius**2 - length(perturbation) ** 2, 0) / channels
        mass = spare + _energies(jnp.where(both, perturbation, 0))
        fresh *= jnp.sqrt(mass / (_energies(fresh) + 1e-20))
        return jnp.where(both, fresh, perturbation)


def covered(rows: Grid, columns: Grid, side: Count) -> Mask:
    """Marks the window whose corner is (0, 0)."""
    return ((rows >= 0) & (rows < side))[:, None] & ((columns >= 0) & (columns < side))[None]


def _energies(image: Image) -> Float[Array, "1 1 channels"]:
    return jnp.sum(jnp.square(image), axis=(0, 1), keepdims=True)


def _tiling(key: Key, shape: tuple[int, ...]) -> Image:
    """Lays patterns side by side, each with its own orientation and a sign for each channel."""
    side = max(min(shape[:2]) // _TILES_ACROSS, 1)
    counts = [size // side for size in shape[:2]]
    places = jnp.arange(side, dtype=jnp.int32)
    upright = _pattern(places, places, side)
    coins = jax.random.bernoulli(key, 0.5, (counts[0], 1, counts[1], 1, 1 + shape[2]))
    standing, lying = (pattern[None, :, None, :, None] for pattern in (upright, upright.T))
    tiles = jnp.where(coins[..., :1], standing, lying)
    tiled = jnp.where(coins[..., 1:], tiles, -tiles).reshape(side * counts[0], -1, shape[2])
    borders = [(size % side // 2, (size % side + 1) // 2) for size in shape[:2]]
    return jnp.pad(tiled, (*borders, (0, 0)))


def _pattern(rows: Grid, columns: Grid, side: Count | int) -> Field:
    """Returns a positive bump above a negative one, on the window whose corner is (0, 0)."""
    top = side // 2
    return unit(_bump(rows, columns, top, side) - _bump(rows - top, columns, side - top, side))


def _bump(rows: Grid, columns: Grid, height: Count | int, width: Count | int) -> Field:
    """Returns concentric rectangles that rise towards the centre, at unit length."""
    rings = max(len(rows), len(columns)) // 2 + 2
    # Ring k, counted from the centre, has the sum of 1 / (j + 1)^2 from j = k outwards.
    tails = jnp.asarray(np.cumsum(1 / np.arange(rings, 0, -1) ** 2)[::-1], jnp.float32)
    beyond = tails[jnp.maximum(height, width) // 2 + 1]

    def profile(places: Grid, extent: Count | int) -> Float[Array, " size"]:
        ring = jnp.minimum(jnp.abs(places - extent // 2), rings - 1)
        return jnp.where((places >= 0) & (places < extent), tails[ring] - beyond, 0)

    return unit(jnp.minimum(profile(rows, height)[:, None], profile(columns, width)[None]))
