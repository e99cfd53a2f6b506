"""Keeps the convolutions of a gradient fast on a CPU.

XLA's CPU backend has a fast kernel for one order of a convolution's axes. It reorders the
others, but not inside a loop, where they then take eight times as long. A gradient reads
every kernel in another order, and every attack runs in a loop.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core
from jaxtyping import Array


def in_usual_order(function: Callable[..., Any], *arguments: Any) -> Any:
    """Returns `function(*arguments)`, with its convolutions' axes ordered as NHWC and HWIO."""
    traced, shapes = jax.make_jaxpr(function, return_shape=True)(*arguments)
    results = core.jaxpr_as_fun(_reordered(traced))(*jax.tree.leaves(arguments))
    return jax.tree.unflatten(jax.tree.structure(shapes), results)


def _reordered(traced: core.ClosedJaxpr) -> core.ClosedJaxpr:
    equations = []
    for equation in traced.jaxpr.eqns:
        if equation.primitive is core.primitives.conv_general_dilated_p:
            operands = (operand.aval for operand in equation.invars)
            convolve = jax.jit(lambda *both, params=equation.params: _convolve(*both, **params))
            (call,) = jax.make_jaxpr(convolve)(*operands).eqns
            equation = call.replace(invars=equation.invars, outvars=equation.outvars)
        elif equation.primitive is core.primitives.jit_p:
            inner = _reordered(equation.params["jaxpr"])
            equation = equation.replace(params=equation.params | {"jaxpr": inner})
        equations.append(equation)
    return traced.replace(jaxpr=traced.jaxpr.replace(eqns=equations))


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
