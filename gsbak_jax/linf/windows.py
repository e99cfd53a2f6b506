"""Moves that repaint one window, and what their outcomes teach about the next."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp

from gsbak_jax.climbing import within_mask
from gsbak_jax.linf import patterns
from gsbak_jax.linf.payoffs import Payoffs, choose
from querax import Task
from querax.distances import dot, length
from querax.types import Count, Field, Image, Scalar

_WHOLE_IMAGE_MOVES = 12
# After n moves, a window's side is about _SIDE * n**-_SHRINKING times the image's.
_SIDE, _SHRINKING, _SIDE_SPREAD = 1.2, 0.42, 0.7
_LEAST_SIDE_IF_RANDOM = 0.25  # The effect of a smaller window would drown in the noise.
_NEGATION = patterns.COUNT  # One more option, which negates what the window holds.
_NEGATION_ODDS = 3.0
_PLACES = 4  # A move is the most promising of so many places and phases.


class Windows(NamedTuple):
    """A move's slope is its gain divided by its length, in units of `typical_slope`."""

    moves: Count
    pattern: Count  # Of the move that is being tried.
    payoffs: Payoffs  # Of the patterns.
    typical_slope: Scalar
    gradient: Image  # An estimate, which agrees with the slopes of the last moves.
    responses: Field  # For each pixel, the summed sizes of the slopes of the moves that changed it.
    visits: Field  # The number of those moves.

    @classmethod
    def first(cls, task: Task) -> Windows:
        pattern = jnp.int32(patterns.first_odds(task.source.shape).argmax())
        payoffs, ones = Payoffs.untried(_NEGATION + 1), jnp.ones_like(task.source[..., 0])
        gradient = jnp.zeros_like(task.source)
        return cls(jnp.int32(0), pattern, payoffs, jnp.float32(0), gradient, ones, ones)

    def after(self, step: Image, gain: Scalar) -> Windows:
        """Learns from a move that changed the signs by `step`."""
        size, moves = jnp.maximum(length(step), 1), self.moves + 1
        weight = jnp.maximum(1 / jnp.float32(moves), 0.05)
        typical = self.typical_slope + weight * (jnp.abs(gain) / size - self.typical_slope)
        slope = jnp.clip(gain / size / (typical + 1e-20), -4, 4)
        surprise = slope - dot(self.gradient, step) / size
        changed = jnp.any(step != 0, axis=-1).astype(jnp.float32)
        return self._replace(
            moves=moves,
            # Near misses count for something, since few moves succeed.
            payoffs=self.payoffs.after(self.pattern, jnp.exp(jnp.minimum(slope, 1))),
            typical_slope=typical,
            gradient=self.gradient + surprise / size * step,
            responses=self.responses + jnp.abs(slope) * changed,
            visits=self.visits + changed,
        )

    def propose(self, change: Image, task: Task) -> tuple["Windows", Image]:
        """Returns `change` with one window repainted."""
        draws = jax.random.uniform(task.key, (1 + _PLACES, 3), jnp.float32)
        pattern, side = self._pattern(task, draws[0, 0]), self._side(task, draws[0, 1])
        sensitivity = within_mask(jnp.square(self.responses / self.visits)[..., None], task)[..., 0]

        def repaint(draws: jax.Array) -> tuple[Image, Scalar]:
            row = choose(jnp.sum(sensitivity, axis=1), draws[0])
            column = choose(sensitivity[row], draws[1])
            rows, columns = _span(row, side, change.shape[0]), _span(column, side, change.shape[1])
            painted = patterns.paint(pattern, draws[2], change.shape)
            painted = jnp.where(pattern == _NEGATION, -change, painted)
            proposal = jnp.where((rows[:, None] & columns[None])[..., None], painted, change)
            return proposal, self._promise(step_between(change, proposal, task))

        proposals, promises = jax.vmap(repaint)(draws[1:])
        return self._replace(pattern=pattern), proposals[jnp.argmax(promises)]

    def _pattern(self, task: Task, draw: Scalar) -> Count:
        odds = jnp.append(patterns.first_odds(task.source.shape), jnp.float32(_NEGATION_ODDS))
        # On the whole image, a pattern has much the same effect in any phase.
        unseen = jnp.where(self.payoffs.tries == 0, odds, 0).at[_NEGATION].set(0)
        is_opening = self.moves < _WHOLE_IMAGE_MOVES
        return choose(jnp.where(is_opening, unseen, odds * self.payoffs.odds), draw)

    def _side(self, task: Task, draw: Scalar) -> Count:
        height, width, _ = task.source.shape
        share = _SIDE * jnp.float32(self.moves + 1) ** -_SHRINKING
        share = jnp.maximum(share, _LEAST_SIDE_IF_RANDOM * task.is_random)
        whole = math.sqrt(height * width) * task.changeable_share**0.5
        side = jnp.round(whole * share * jnp.exp(_SIDE_SPREAD * (2 * draw - 1))).astype(jnp.int32)
        return jnp.where(self.moves < _WHOLE_IMAGE_MOVES, max(height, width), jnp.maximum(side, 1))

    def _promise(self, step: Image) -> Scalar:
        """Grows with the slope that `step` is expected to have, and with the spread around it."""
        size = length(step)
        return size * jax.nn.softplus(6 * dot(self.gradient, step) / jnp.maximum(size, 1))


def step_between(change: Image, proposal: Image, task: Task) -> Image:
    """Returns by how much a move changes the signs."""
    return within_mask(jnp.sign(proposal) - jnp.sign(change), task)


def _span(centre: Count, side: Count, size: int) -> jax.Array:
    """Marks `side` places around `centre`, moved inwards to fit."""
    first = jnp.maximum(jnp.minimum(centre - side // 2, size - side), 0)
    places = jnp.arange(size, dtype=jnp.int32)
    return (places >= first) & (places < first + side)
