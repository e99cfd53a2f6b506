"""Gives a model's ReLUs a gradual slope, and leaves their values as they are.

Which units are just on or just off is an accident of one network. A gradient that counts
both by half carries over better to other networks.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core
from jaxtyping import Array

from querax.rewriting import rewritten

_WIDTH = 0.25  # Of the rise in slope, as a share of the root mean square of a layer's inputs.


def with_soft_relus(function: Callable[..., Any], *arguments: Any) -> Any:
    """Returns `function(*arguments)`, in which each `jax.nn.relu` has a sigmoid for its slope."""
    return rewritten(_rule, function, *arguments)


def _rule(equation: core.JaxprEqn) -> Callable[[Array], Array] | None:
    if equation.primitive is not core.primitives.custom_jvp_call_p or len(equation.invars) != 1:
        return None
    return (
        _soft_relu if equation.params["call_jaxpr"].jaxpr.debug_info.func_name == "relu" else None
    )


@jax.custom_jvp
def _soft_relu(inputs: Array) -> Array:
    return jnp.maximum(inputs, 0)


@_soft_relu.defjvp
def _soft_relu_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    (inputs,), (tangent,) = primals, tangents
    wide = inputs.astype(jnp.float32)  # Squares can overflow in float16.
    slope = jax.nn.sigmoid(wide * (jax.lax.rsqrt(jnp.mean(jnp.square(wide)) + 1e-30) / _WIDTH))
    return _soft_relu(inputs), slope.astype(inputs.dtype) * tangent
