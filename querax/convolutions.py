"""Keeps the convolutions of a gradient fast on a CPU.

XLA's CPU backend has a fast kernel for one order of a convolution's axes. It reorders the
others, but not inside a loop, where they then take eight times as long. A gradient reads
every kernel in another order, and every attack runs in a loop.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core
from jaxtyping import Array

from querax.rewriting import rewritten


def in_usual_order(function: Callable[..., Any], *arguments: Any) -> Any:
    """Returns `function(*arguments)`, with its convolutions' axes ordered as NHWC and HWIO."""
    return rewritten(_rule, function, *arguments)


def _rule(equation: core.JaxprEqn) -> Callable[..., Array] | None:
    is_convolution = equation.primitive is core.primitives.conv_general_dilated_p
    return functools.partial(_convolve, **equation.params) if is_convolution else None


def _convolve(features: Array, kernel: Array, *, dimension_numbers: Any, **params: Any) -> Array:
    # Each of JAX's three descriptions lists its two axes that are not spatial first.
    inputs, weights, outputs = dimension_numbers
    last, spatial = features.ndim - 1, range(features.ndim - 2)
    channels_last = (0, last, *(1 + axis for axis in spatial))
    result = core.primitives.conv_general_dilated_p.bind(
        jnp.transpose(features, (inputs[0], *inputs[2:], inputs[1])),
        jnp.transpose(kernel, (*weights[2:], weights[1], weights[0])),
        dimension_numbers=jax.lax.ConvDimensionNumbers(
            channels_last, (last, last - 1, *spatial), channels_last
        ),
        **params,
    )
    return jnp.transpose(result, np.argsort((outputs[0], *outputs[2:], outputs[1])).tolist())
