"""Swaps operations inside a JAX function that someone else wrote, such as a user's model."""

from collections.abc import Callable
from typing import Any

import jax
from jax.extend import core

# Returns the function that takes an operation's place, or None to keep it.
Rule = Callable[[core.JaxprEqn], Callable[..., Any] | None]


def rewritten(rule: Rule, function: Callable[..., Any], *arguments: Any) -> Any:
    """Returns `function(*arguments)` under the `rule`, which does not reach into loops."""
    traced, shapes = jax.make_jaxpr(function, return_shape=True)(*arguments)
    results = core.jaxpr_as_fun(_apply(rule, traced))(*jax.tree.leaves(arguments))
    return jax.tree.unflatten(jax.tree.structure(shapes), results)


def _apply(rule: Rule, traced: core.ClosedJaxpr) -> core.ClosedJaxpr:
    equations = []
    for equation in traced.jaxpr.eqns:
        if replacement := rule(equation):
            operands = (operand.aval for operand in equation.invars)
            (call,) = jax.make_jaxpr(jax.jit(replacement))(*operands).eqns
            equation = call.replace(invars=equation.invars, outvars=equation.outvars)
        elif equation.primitive is core.primitives.jit_p:
            inner = _apply(rule, equation.params["jaxpr"])
            equation = equation.replace(params=equation.params | {"jaxpr": inner})
        equations.append(equation)
    return traced.replace(jaxpr=traced.jaxpr.replace(eqns=equations))
