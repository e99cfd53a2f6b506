"""The member of AutoLinf that hears labels: it keeps the moves that succeed in a smaller cube."""

import dataclasses
import enum
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from gsbak_jax import cube
from gsbak_jax.linf.walk import FIRST_RADIUS, Walk
from querax import Attack, Status, Surrogate, Task, select, when
from querax.status import first_status
from querax.types import Count, Flag, Image, Scalar

_GROWTH, _GROWTH_STEPS, _MOST_SEEKING = 1.45, 12, 500
_UNDERCUT = 1.0  # After n moves, one must succeed at a radius that is smaller by about this over n.
_LEAST_UNDERCUT_IF_RANDOM = 0.02
_WORTH_CONFIRMING = 0.99
_GOLDEN_RATIO = (5**0.5 - 1) / 2


class Phase(enum.IntEnum):
    SEEK = 0  # Moving at ever larger radii, until an image is adversarial.
    MOVE = 1
    SHRINK = 2  # Taking ever longer strides towards the source, after a move that succeeded.
    CONFIRM = 3  # Testing the corner a little farther out, where it is safe to report.


class Search(NamedTuple):
    walk: Walk
    phase: Count
    radius: Scalar  # The smallest at which the walk has succeeded.
    radius_before: Scalar  # The same, before the move that is being tried.
    stride: Scalar  # The logarithm of the factor by which the next query undercuts `radius`.
    best_radius: Scalar  # Of a result.
    needs_confirming: Flag  # Not on a random model, where the driver tests each success itself.
    is_least: Flag  # Whether the best result is one level away, and must be 8-bit.


@dataclasses.dataclass(frozen=True)
class CornerSqueeze(Attack[Search]):
    """Tries each move just inside the smallest cube that has fooled the model."""

    surrogates: tuple[Surrogate, ...] = ()

    norm = "linf"
    needs_scores = False
    survives_rounding = True

    def init(self, task: Task) -> Search:
        infinity = jnp.float32(jnp.inf)
        search = Search(
            walk=Walk.first(task, self.surrogates),
            phase=jnp.int32(Phase.SEEK),
            radius=infinity,
            radius_before=infinity,
            stride=jnp.float32(0),
            best_radius=infinity,
            needs_confirming=jnp.asarray(not task.is_random),
            is_least=jnp.asarray(False),
        )
        return search if task.start is None else self.resume(search, task, task.start, True)

    def resume(self, search: Search, task: Task, image: Image, answer: Flag | bool) -> Search:
        distance = self.distance.between(image, task.source)
        return search._replace(
            walk=search.walk.at(image, task),
            phase=jnp.int32(Phase.SHRINK),
            radius=distance,
            radius_before=distance,
            stride=_undercut(search.walk, task),
            best_radius=distance,
        )

    def is_candidate(self, search: Search) -> Flag:
        is_safe = (search.phase == Phase.SEEK) | (search.phase == Phase.CONFIRM)
        return is_safe | ~search.needs_confirming

    def ask(self, search: Search, task: Task) -> Image:
        radius = _asked_radius(search, task)
        if task.quantize:
            # Some values go one level farther than others, so that the radius acts as a fraction.
            fractions = (np.arange(task.source.size) * _GOLDEN_RATIO % 1).astype(np.float32)
            radius += 0.999 * cube.LEVEL * fractions.reshape(task.source.shape)
        return cube.inside(task, search.walk.proposal, radius)

    def tell(self, search: Search, task: Task, query: Image, answer: Flag) -> Search:
        phase, asked = search.phase, _asked_radius(search, task)
        is_result = answer & self.is_candidate(search)
        shrinks = answer & (phase != Phase.CONFIRM)
        distance = self.distance.between(query, task.source)
        search = search._replace(
            radius=jnp.where(shrinks, asked, search.radius),
            radius_before=jnp.where(shrinks & (phase == Phase.SEEK), asked, search.radius_before),
            stride=jnp.where(phase == Phase.SEEK, 0.1, jnp.minimum(2 * search.stride, 0.3)),
            best_radius=jnp.where(is_result, distance, search.best_radius),
            is_least=is_result & (distance < 1.5 * cube.LEVEL) & task.quantize,
        )
        result_radius = _result_radius(search, task)
        confirms = (phase == Phase.SHRINK) & search.needs_confirming
        confirms &= (result_radius < _WORTH_CONFIRMING * search.best_radius) | (
            result_radius <= task.stop_at
        )
        following = jnp.where(shrinks, jnp.int32(Phase.SHRINK), Phase.CONFIRM)
        ends_move = ~shrinks & ~confirms
        search = when(ends_move, self._next_move, search, task)
        return select(ends_move, search, search._replace(phase=following))

    def _next_move(self, search: Search, task: Task) -> Search:
        is_seeking, has_failed = search.phase == Phase.SEEK, search.phase == Phase.MOVE
        gain = jnp.where(is_seeking, 0, jnp.log(search.radius_before / search.radius))
        gain = jnp.where(has_failed, -search.stride, gain)
        walk = search.walk.after(gain, ~has_failed, task)
        search = search._replace(
            walk=walk,
            phase=jnp.where(is_seeking, search.phase, Phase.MOVE),
            radius_before=search.radius,
            stride=_undercut(walk, task),
        )
        radius = _asked_radius(search, task)
        return search._replace(walk=walk.with_proposal(task, radius, self.surrogates, None))

    def status(self, search: Search) -> Count:
        gives_up = (search.phase == Phase.SEEK) & (search.walk.moves >= _MOST_SEEKING)
        return first_status((search.is_least, Status.CONVERGED), (gives_up, Status.NO_START_FOUND))


def _undercut(walk: Walk, task: Task) -> Scalar:
    undercut = _UNDERCUT / jnp.float32(walk.moves + 10)
    return jnp.maximum(undercut, _LEAST_UNDERCUT_IF_RANDOM * task.is_random)


def _asked_radius(search: Search, task: Task) -> Scalar:
    # A model may give the strongest patterns the source's class, so weaker ones keep being tried.
    growing = FIRST_RADIUS * _GROWTH ** jnp.float32(search.walk.moves % _GROWTH_STEPS)
    radius = jnp.where(search.phase == Phase.SEEK, growing, search.radius * jnp.exp(-search.stride))
    return jnp.where(search.phase == Phase.CONFIRM, _result_radius(search, task), radius)


def _result_radius(search: Search, task: Task) -> Scalar:
    radius = cube.clear_of_boundary(task, search.radius)
    return cube.levels_above(radius) if task.quantize else radius
