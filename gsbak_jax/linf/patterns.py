"""The stripes, checks and flat colours that a move paints into a window."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from querax.types import Count, Image, Scalar

_LARGEST_SMALL_SIDE = 64
_GREY = -1


def _upright(period: int, *rest: float) -> list[tuple[float, ...]]:
    return [(0, 1 / period, *rest), (1 / period, 0, *rest)]


def _slanted(period: int, *rest: float) -> list[tuple[float, ...]]:
    return [(1 / period, 1 / period, *rest), (1 / period, -1 / period, *rest)]


# Networks respond most to fine patterns of brightness, and to coarse ones of colour. Those
# for large images begin with a stride of 2 or more, and so respond less to the very finest.
# A row has the periods for each pixel downwards and across, the channel that moves against
# the others, and the pattern's first odds on a small and on a large image.
_ROWS = [
    *_upright(3, _GREY, 1, 2),
    *_upright(2, _GREY, 3, 0.5),
    (1 / 2, 1 / 2, _GREY, 3, 0.3),
    *_slanted(3, _GREY, 1, 1),
    *_upright(4, _GREY, 0.5, 1.5),
    *_slanted(4, _GREY, 1, 1.5),
    *_upright(6, _GREY, 0.3, 1),
    *_slanted(6, _GREY, 0.3, 1),
    *_upright(8, _GREY, 0.2, 1.5),
    *[(0, 0, channel, 1.5, 1.2) for channel in range(3)],
    *[row for channel in range(3) for row in _upright(8, channel, 0.5, 0.4)],
]
_TABLE = np.array(_ROWS, np.float32)
COUNT = len(_TABLE)


def first_odds(shape: tuple[int, ...]) -> Float[np.ndarray, " patterns"]:
    """Returns each pattern's odds, before anything is known about the model."""
    return _TABLE[:, 3 if min(shape[:2]) <= _LARGEST_SMALL_SIDE else 4]


def paint(pattern: Count, phase: Scalar, shape: tuple[int, ...]) -> Image:
    """Returns a whole image of -1 and 1. A `phase` from 0 to 1 shifts it by one period."""
    down, across, channel, *_ = jnp.asarray(_TABLE)[pattern]
    rows, columns, channels = (jnp.arange(size, dtype=jnp.float32) for size in shape)
    periods = (down * rows + phase)[:, None] + (across * columns)[None]
    wave = jnp.where(periods - jnp.floor(periods) < 0.5, 1, jnp.float32(-1))
    return jnp.where((channels == channel)[None, None], -wave[..., None], wave[..., None])
