"""PPBA: a random walk over low frequencies."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from gsbak_jax import dct
from gsbak_jax.baselines.greedy import Greedy
from gsbak_jax.baselines.simba import frequency_bands
from querax import Answer, Goal, Task
from querax.distances import length
from querax.noise import sample
from querax.settings import require_choice, require_integer, require_positive
from querax.types import Flag, Image, Real, Scalar, Scores

Block = Float[Array, "rows columns channels"]
PerMove = Float[Array, "3 rows columns channels"]  # Down, stay and up.


class Walk(NamedTuple):
    coefficients: Block
    successes: PerMove
    failures: PerMove


@dataclasses.dataclass(frozen=True)
class PPBA(Greedy[Walk]):
    """Moves many DCT coefficients at once, each by the record of its past moves.

    It stops at its first success.

    Attributes:
        step_size: How far a coefficient moves. 0.001 is GSBA^K's choice, and 0.01 PPBA's own.
        atoms: How many coefficients move: the first of `SimBA`'s order, or all there are.
        radius: The largest L2 length of the perturbation.
        count_successes: Whether accepted moves become likelier, as PPBA's paper says. Its
            ImageNet script, which GSBA^K ran, counts only the failures.

    Example:
        >>> querax.run(PPBA(0.01), model, images, goal, key=key, budget=300).found.tolist()
        [True, True]

    Reference:
        Li et al., "Projection & Probability-Driven Black-Box Attack", 2020.
    """

    step_size: Real = 0.001
    atoms: int = 1500
    radius: Real = 5.0
    count_successes: bool = False

    def __post_init__(self) -> None:
        require_positive("step_size", self.step_size)
        require_positive("radius", self.radius)
        require_integer("atoms", self.atoms, minimum=1)
        require_choice("count_successes", self.count_successes)

    def objective(self, logits: Scores, goal: Goal) -> Scalar:
        return goal.margin(logits)

    def _basis(self, shape: tuple[int, ...]) -> Bool[np.ndarray, "rows columns channels"]:
        """Marks the coefficients that move, within the smallest block that holds them."""
        ranks = frequency_bands(shape) + np.random.default_rng(0).random(shape)
        chosen = ranks <= np.sort(ranks, axis=None)[: self.atoms][-1]
        rows, columns, _ = np.argwhere(chosen).max(axis=0) + 1
        return chosen[:rows, :columns]

    def _first(self, task: Task) -> Walk:
        block = self._basis(task.source.shape).shape
        counts = jnp.ones((3, *block), jnp.float32)
        return Walk(jnp.zeros(block, jnp.float32), counts, counts)

    def _draw(self, walk: Walk, task: Task) -> tuple[Block, Block]:
        """Returns each coefficient's move, as -1, 0 or 1, and where the moves lead."""
        down, stay, up = walk.successes / (walk.successes + walk.failures)
        draw = (down + stay + up) * sample(jax.random.uniform, task.key, down.shape)
        moves = jnp.where(draw < down, -1, jnp.where(draw < down + stay, 0, jnp.float32(1)))
        steps = jnp.where(self._basis(task.source.shape), self.step_size * moves, 0)
        moved = walk.coefficients + steps
        return moves, moved * (self.radius / jnp.maximum(length(moved), self.radius))

    def _propose(self, proposer: Walk, task: Task) -> Image:
        return task.source + dct.inverse(self._draw(proposer, task)[1], *task.source.shape[:2])

    def _update(
        self, proposer: Walk, task: Task, query: Image, answer: Answer, accepted: Flag
    ) -> Walk:
        moves, moved = self._draw(proposer, task)
        drawn = jnp.stack([moves == move for move in (-1, 0, 1)]).astype(jnp.float32)
        return Walk(
            jnp.where(accepted, moved, proposer.coefficients),
            proposer.successes + jnp.where(accepted & self.count_successes, drawn, 0),
            proposer.failures + jnp.where(accepted, 0, drawn),
        )
