"""A walk between the corners of the cube, which the searches from scores and labels share."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from gsbak_jax import cube
from gsbak_jax.linf import patterns
from gsbak_jax.linf.guide import Guide, sample_gradient
from gsbak_jax.linf.payoffs import Payoffs, choose
from gsbak_jax.linf.windows import Windows, step_between
from querax import LINF, Surrogate, Task, select
from querax.types import Count, Flag, Image, Scalar

FIRST_RADIUS = 4 * cube.LEVEL
_WINDOWS = 0  # The first of the movers. The others are the surrogates.


class Walk(NamedTuple):
    """A change and the next move from it. Both are cut off at a radius by `cube.inside`.

    A mover is what proposes a move: the windows, or one of the surrogates.
    """

    change: Image
    proposal: Image
    mover: Count  # That of the proposal.
    moves: Count
    payoffs: Payoffs  # Of the movers.
    windows: Windows
    guide: Guide | None

    @classmethod
    def first(cls, task: Task, surrogates: tuple[Surrogate, ...]) -> Walk:
        windows, phase = Windows.first(task), jax.random.uniform(task.key, (), jnp.float32)
        return cls(
            change=jnp.zeros_like(task.source),
            proposal=patterns.paint(windows.pattern, phase, task.source.shape),
            mover=jnp.int32(_WINDOWS),
            moves=jnp.int32(0),
            payoffs=Payoffs.untried(1 + len(surrogates)),
            windows=windows,
            guide=Guide.first(task) if surrogates else None,
        )

    def at(self, image: Image, task: Task) -> Walk:
        """Moves to `image`. Its largest changes become corners, so that they grow with a radius."""
        change = image - task.source
        is_largest = jnp.abs(change) > 0.9 * LINF.between(image, task.source)
        change = jnp.where(is_largest, jnp.sign(change), change)
        return self._replace(change=change, proposal=change)

    def after(self, gain: Scalar, accepted: Flag, task: Task) -> Walk:
        """Learns what the proposal gained, and keeps it if it was `accepted`."""
        step, is_window = step_between(self.change, self.proposal, task), self.mover == _WINDOWS
        # Gains fall as the walk goes on, and the early ones must not outweigh all others.
        reward = jnp.maximum(gain, 0) * jnp.float32(self.moves)
        guide = self.guide
        if guide is not None:
            guide = select(is_window, guide, guide.after(step, accepted))
        return self._replace(
            change=jnp.where(accepted, self.proposal, self.change),
            moves=self.moves + 1,
            payoffs=self.payoffs.after(self.mover, reward),
            windows=select(is_window, self.windows.after(step, gain), self.windows),
            guide=guide,
        )

    def with_proposal(
        self, task: Task, radius: Scalar, surrogates: tuple[Surrogate, ...], classes: int | None
    ) -> Walk:
        """Draws the next move. The model has so many `classes`, if that is known."""
        windows, proposal = self.windows.propose(self.change, task)
        walk = self._replace(proposal=proposal, windows=windows)
        if self.guide is None:
            return walk
        mover_key, gradient_key = jax.random.split(task.key)
        mover = choose(self.payoffs.odds, jax.random.uniform(mover_key, (), jnp.float32))
        image = task.confine(cube.inside(task, self.change, radius))
        gradient = sample_gradient(
            surrogates, mover - 1, image, task.replace(key=gradient_key), classes
        )
        guide, proposal = self.guide.propose(self.change, gradient, task)
        guided = self._replace(proposal=proposal, guide=guide)
        return select(mover == _WINDOWS, walk, guided)._replace(mover=mover)
