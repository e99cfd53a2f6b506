"""The member of AutoLinf that hears scores: it keeps the moves that raise them."""

import dataclasses
import enum
from typing import NamedTuple

import jax
import jax.numpy as jnp

from gsbak_jax import cube
from gsbak_jax.climbing import margin_or_log_odds, score_to_beat
from gsbak_jax.linf.walk import FIRST_RADIUS, Walk
from querax import Answer, Attack, Goal, Status, Surrogate, Task, select, when
from querax.status import first_status
from querax.types import Count, Flag, Image, Scalar, Scores

# The first reach comes after 14 moves, and each next one after 9 more or a twelfth more.
_FIRST_REACH, _LEAST_PAUSE, _PAUSE_SHARE = 14, 9, 12
_FAR_TOO_SMALL, _GROWTH = 2.5, 1.25
_PATIENCE = 300  # The search has stalled after so many moves in a row without any effect.


class Phase(enum.IntEnum):
    MOVE = 0
    MEASURE = 1  # Querying the corner again, since the radius has changed.
    REACH = 2  # Querying it at a larger radius, for a result while the working one has none.


class Search(NamedTuple):
    walk: Walk
    phase: Count
    radius: Scalar  # The one at which moves are tried.
    objective: Scalar  # Of the walk's corner at that radius.
    source_objective: Scalar
    source_margin: Scalar
    best_radius: Scalar  # Of a success; inf before the first.
    reach_stride: Scalar  # The logarithm of the factor by which a reach undercuts the best.
    next_reach: Count
    ignored_moves: Count
    is_least: Flag  # Whether the best result is one level away, and must be 8-bit.


@dataclasses.dataclass(frozen=True)
class CornerClimb(Attack[Search]):
    """Climbs between the corners of one cube, and goes on in a smaller one after each success."""

    surrogates: tuple[Surrogate, ...] = ()

    norm = "linf"
    needs_scores = True
    survives_rounding = True

    def objective(self, logits: Scores, goal: Goal) -> Scalar:
        return margin_or_log_odds(logits, goal)

    def init(self, task: Task) -> Search:
        zero = jnp.float32(0)
        return Search(
            walk=Walk.first(task, self.surrogates),
            phase=jnp.int32(Phase.MOVE),
            radius=_working_radius(jnp.float32(FIRST_RADIUS), task),
            objective=zero,
            source_objective=zero,
            source_margin=zero,
            best_radius=jnp.float32(jnp.inf),
            reach_stride=jnp.float32(0.3),
            next_reach=jnp.int32(_FIRST_REACH),
            ignored_moves=jnp.int32(0),
            is_least=jnp.asarray(False),
        )

    def hear_source(self, search: Search, task: Task, answer: Answer) -> Search:
        objective = self.objective(answer.logits, task.goal)
        return search._replace(
            objective=objective, source_objective=objective, source_margin=answer.margin
        )

    def resume(self, search: Search, task: Task, image: Image, answer: Answer) -> Search:
        distance = self.distance.between(image, task.source)
        return search._replace(
            walk=search.walk.at(image, task),
            phase=jnp.int32(Phase.MEASURE),
            radius=_shrunk(search, distance, answer, task),
            best_radius=distance,
            ignored_moves=jnp.int32(0),
        )

    def ask(self, search: Search, task: Task) -> Image:
        change = jnp.where(search.phase == Phase.MOVE, search.walk.proposal, search.walk.change)
        return cube.inside(task, change, _asked_radius(search, task))

    def tell(self, search: Search, task: Task, query: Image, answer: Answer) -> Search:
        holds, asked = answer.margin > answer.clearance, _asked_radius(search, task)
        objective = self.objective(answer.logits, task.goal)
        measured = search._replace(objective=jnp.where(answer.valid, objective, search.objective))
        after = select(
            search.phase == Phase.MOVE, _moved(search, objective, answer, task), measured
        )
        after = select(search.phase == Phase.REACH, _reached(search, holds, task), after)
        after = after._replace(
            radius=jnp.where(
                holds & (asked == search.radius), _shrunk(search, asked, answer, task), after.radius
            ),
            best_radius=jnp.where(holds, asked, search.best_radius),
            is_least=holds & (asked < 1.5 * cube.LEVEL) & task.quantize,
        )
        is_far = _reach_radius(after, task) > 1.03 * after.radius
        reaches = is_far & (after.walk.moves >= after.next_reach)
        phase = jnp.where(reaches, jnp.int32(Phase.REACH), Phase.MOVE)
        phase = jnp.where(after.radius != search.radius, Phase.MEASURE, phase)

        def propose(walk: Walk, task: Task, radius: Scalar) -> Walk:
            return walk.with_proposal(task, radius, self.surrogates, len(answer.logits))

        walk = when(phase == Phase.MOVE, propose, after.walk, task, after.radius)
        return after._replace(walk=walk, phase=phase)

    def status(self, search: Search) -> Count:
        return first_status(
            (search.is_least, Status.CONVERGED),
            (search.ignored_moves >= _PATIENCE, Status.STALLED),
        )


def _moved(search: Search, objective: Scalar, answer: Answer, task: Task) -> Search:
    gain = jnp.where(answer.valid, objective - search.objective, 0)
    accepted = (gain > 0) | (answer.margin > answer.clearance)
    kept = score_to_beat(search.objective, objective, answer, task)
    return search._replace(
        walk=search.walk.after(gain, accepted, task),
        objective=jnp.where(accepted, objective, kept),
        ignored_moves=jnp.where(gain == 0, search.ignored_moves + 1, 0),
    )


def _reached(search: Search, holds: Flag, task: Task) -> Search:
    moves = search.walk.moves
    # What is learned in a cube that is far too small does not carry over.
    is_too_small = ~holds & (_reach_radius(search, task) > _FAR_TOO_SMALL * search.radius)
    grown = _working_radius(_GROWTH * search.radius + task.quantize * cube.LEVEL, task)
    return search._replace(
        radius=jnp.where(is_too_small, grown, search.radius),
        reach_stride=jnp.clip(search.reach_stride * jnp.where(holds, 1.5, 0.5), 0.02, 1),
        next_reach=moves + jnp.maximum(moves // _PAUSE_SHARE, _LEAST_PAUSE),
    )


def _asked_radius(search: Search, task: Task) -> Scalar:
    return jnp.where(search.phase == Phase.REACH, _reach_radius(search, task), search.radius)


def _reach_radius(search: Search, task: Task) -> Scalar:
    """Tries 2, 4, 8 or 16 times the working radius until one succeeds, and then undercuts it."""
    doublings = 1 + (search.next_reach - _FIRST_REACH) // _LEAST_PAUSE % 4
    first = jnp.minimum(search.radius * jnp.exp2(jnp.float32(doublings)), 1)
    halfway = jnp.sqrt(search.best_radius * search.radius)
    closer = jnp.maximum(search.best_radius * jnp.exp(-search.reach_stride), halfway)
    radius = jnp.where(jnp.isinf(search.best_radius), first, closer)
    return cube.levels_below(radius) if task.quantize else radius


def _shrunk(search: Search, radius: Scalar, answer: Answer, task: Task) -> Scalar:
    """Returns the radius to work at after a success at `radius`: a little below the boundary."""
    # The margin grows faster than the radius, so the boundary is above the linear estimate.
    linear = jnp.abs(search.source_margin) / (jnp.abs(search.source_margin - answer.margin) + 1e-20)
    undercut = jnp.clip(0.5 * jax.lax.rsqrt(jnp.float32(task.queries)), 0.005, 0.1)
    undercut = jnp.maximum(undercut, 0.05 * task.is_random)  # A success then costs many queries.
    return _working_radius(radius * jnp.clip(linear**0.7, 0.5, 1) * (1 - undercut), task)


def _working_radius(wanted: Scalar, task: Task) -> Scalar:
    radius = jnp.minimum(jnp.where(task.stop_at > 0, task.stop_at, wanted), 1)
    return cube.levels_below(radius) if task.quantize else radius
