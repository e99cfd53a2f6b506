"""SimBA in the DCT basis."""

import dataclasses
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from gsbak_jax import dct
from gsbak_jax.baselines.greedy import Greedy
from querax import Answer, Task
from querax.settings import require_integer, require_positive
from querax.types import Count, Flag, Image, Real


def frequency_bands(
    shape: tuple[int, ...], first_band: int | None = None, stride: int | None = None
) -> Int[np.ndarray, "height width channels"]:
    """Numbers the DCT coefficients: 0 in the lowest block, then one for each L-shaped band."""
    side = max(shape[:2])
    first_band, stride = first_band or math.ceil(side / 8), stride or max(side // 32, 1)
    rows, columns, _ = np.indices(shape)
    return np.maximum((np.maximum(rows, columns) - first_band) // stride + 1, 0).astype(np.int32)


class Sweep(NamedTuple):
    perturbation: Image  # Never clipped.
    order: Int[Array, " coefficients"]
    tried: Count  # Twice the coefficients passed, plus one if the next has failed downwards.


@dataclasses.dataclass(frozen=True)
class SimBA(Greedy[Sweep]):
    """Tries each DCT coefficient downwards, then upwards, and keeps a step that helps.

    It stops at its first success. Once every coefficient has had its turn, it begins again.

    Attributes:
        step_size: The L2 length of a step. 0.1 is GSBA^K's choice, and 0.2 SimBA's own.
        first_band: The side of the block of lowest frequencies, which comes first, in
            random order. The default is an eighth of the image's side: 28 at 224.
        stride: How much each later band widens that block. The default is a 32nd.

    Example:
        >>> querax.run(SimBA(), model, images, goal, key=key, budget=300).found.tolist()
        [True, True]

    Reference:
        Guo, Gardner, You, Wilson and Weinberger, "Simple Black-box Adversarial Attacks", 2019.
    """

    step_size: Real = 0.1
    first_band: int | None = None
    stride: int | None = None

    def __post_init__(self) -> None:
        require_positive("step_size", self.step_size)
        for name in ("first_band", "stride"):
            if getattr(self, name) is not None:
                require_integer(name, getattr(self, name), minimum=1)

    def _first(self, task: Task) -> Sweep:
        bands = frequency_bands(task.source.shape, self.first_band, self.stride).ravel()
        order = jnp.lexsort((jax.random.bits(task.key, bands.shape, jnp.uint32), bands))
        return Sweep(jnp.zeros_like(task.source), order.astype(jnp.int32), jnp.int32(0))

    def _stepped(self, sweep: Sweep) -> Image:
        height, width, channels = shape = sweep.perturbation.shape
        row, column, channel = jnp.unravel_index(sweep.order[sweep.tried // 2], shape)
        step = jnp.where(sweep.tried % 2 == 0, -self.step_size, self.step_size)
        vertical = jnp.asarray(dct.basis(height))[row]
        horizontal = jnp.asarray(dct.basis(width))[column]
        colour = jnp.where(jnp.arange(channels, dtype=jnp.int32) == channel, step, 0)
        wave = vertical[:, None, None] * jnp.outer(horizontal, colour)[None]
        return sweep.perturbation + wave

    def _propose(self, proposer: Sweep, task: Task) -> Image:
        return task.source + self._stepped(proposer)

    def _update(
        self, proposer: Sweep, task: Task, query: Image, answer: Answer, accepted: Flag
    ) -> Sweep:
        tried = jnp.where(accepted, proposer.tried | 1, proposer.tried) + 1
        return proposer._replace(
            perturbation=jnp.where(accepted, self._stepped(proposer), proposer.perturbation),
            tried=tried % (2 * len(proposer.order)),
        )
