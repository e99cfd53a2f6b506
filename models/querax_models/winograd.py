"""3x3 convolution by Winograd's F(2x2, 3x3) (Lavin and Gray 2016).

It needs 16 multiplications where the direct form needs 36. XLA's CPU backend
does not apply it by itself, whereas GPU libraries do.
"""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

_KERNEL_TRANSFORM = np.array([[1, 0, 0], [0.5, 0.5, 0.5], [0.5, -0.5, 0.5], [0, 0, 1]])


def transform_kernel(kernel: Float[np.ndarray, "3 3 i o"]) -> Float[np.ndarray, "16 i o"]:
    """Returns one channel-mixing matrix for each position of a 4x4 tile."""
    tile = np.kron(_KERNEL_TRANSFORM, _KERNEL_TRANSFORM).astype(kernel.dtype) @ kernel.reshape(
        9, -1
    )
    return tile.reshape(16, *kernel.shape[2:])


# Layers of one shape then share a trace.
@functools.partial(jax.jit, static_argnames="padding")
def convolve(
    features: Float[Array, "b h w i"], matrices: Sequence[Float[Array, "i o"]], padding: int
) -> Float[Array, "b y x o"]:
    """Convolves with stride 1, given the matrices of `transform_kernel`."""
    batch, *sides, channels = features.shape
    height, width = (side + 2 * padding - 2 for side in sides)
    rows, columns = -(-height // 2), -(-width // 2)
    margins = ((padding, padding + side % 2) for side in (height, width))
    padded = jnp.pad(features, ((0, 0), *margins, (0, 0)))
    pairs = padded.reshape(batch, rows + 1, 2, columns + 1, 2, channels)

    strips = _spread([pairs[:, i // 2 : i // 2 + rows, i % 2] for i in range(4)])
    gathered = []
    for i, strip in enumerate(strips):
        cells = _spread([strip[:, :, j // 2 : j // 2 + columns, j % 2] for j in range(4)])
        products = [
            (cell.reshape(-1, channels) @ matrices[4 * i + j]).reshape(batch, rows, columns, -1)
            for j, cell in enumerate(cells)
        ]
        gathered.append(jnp.stack(_gather(products), axis=3))
    output = jnp.stack(_gather(gathered), axis=2)
    return output.reshape(batch, 2 * rows, 2 * columns, -1)[:, :height, :width]


def _spread(inputs: list[Array]) -> list[Array]:
    first, second, third, fourth = inputs
    return [first - third, second + third, third - second, second - fourth]


def _gather(products: list[Array]) -> list[Array]:
    first, second, third, fourth = products
    return [first + second + third, second - third - fourth]
