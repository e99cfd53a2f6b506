"""Control flow that stays cheap under `vmap`, and well typed under `shard_map`."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

from querax.types import Flag

Tree = TypeVar("Tree")


def select(condition: Flag, on_true: Tree, on_false: Tree) -> Tree:
    """Chooses between two pytrees. Leaves that they share cost nothing.

    Example:
        >>> [int(leaf) for leaf in querax.select(jnp.asarray(False), (1, 2), (3, 4))]
        [3, 4]
    """

    def choose(first: Any, second: Any) -> Any:
        return first if first is second else jnp.where(condition, first, second)

    return jax.tree.map(choose, on_true, on_false)


def when(condition: Flag, update: Callable[..., Tree], tree: Tree, *arguments: Any) -> Tree:
    """Returns `update(tree, *arguments)` if `condition` holds, and else `tree`.

    Under `vmap`, `lax.cond` runs both of its branches. This is a loop of at most one
    iteration, so the work is skipped whenever no image of the batch needs it. XLA may move
    work on values that `update` closes over out of the loop, so pass those as `arguments`.

    Example:
        >>> halve_if_large = lambda x: querax.when(x > 4, jnp.divide, x, 2)
        >>> jax.vmap(halve_if_large)(jnp.array([1.0, 8.0])).tolist()
        [1.0, 4.0]
    """

    def run_once(carry: tuple[Flag, Tree]) -> tuple[Flag, Tree]:
        (_, tree), tied = jax.lax.optimization_barrier((carry, arguments))
        return jnp.asarray(False), update(tree, *tied)

    return repeat(lambda carry: carry[0], run_once, (condition, tree), arguments)[1]


def repeat(
    condition: Callable[[Tree], Flag], body: Callable[[Tree], Tree], carry: Tree, inputs: Any
) -> Tree:
    """Is `lax.while_loop`, for a body that reads `inputs`, which may differ between devices."""
    carry = varying_like(carry, inputs)
    return jax.lax.while_loop(condition, lambda old: varying_like(body(old), old), carry)


def varying_like(tree: Tree, others: Any = None) -> Tree:
    """Marks every leaf as differing between devices, if any leaf or any of `others` does.

    Under `shard_map` that mark is part of an array's type, which a loop must not change.
    Anywhere else this does nothing.
    """

    def varying(leaf: Any) -> frozenset[Any]:
        is_traced = isinstance(leaf, jax.core.Tracer)
        return jax.typeof(leaf).manual_axis_type.varying if is_traced else frozenset()

    axes = frozenset[Any]().union(*map(varying, jax.tree.leaves((tree, others))))
    return jax.tree.map(
        lambda leaf: jax.lax.pcast(leaf, tuple(axes - varying(leaf)), to="varying"), tree
    )


def constant(tree: Tree) -> Tree:
    """Stops gradients at the traced leaves. Python numbers stay Python numbers."""
    return jax.tree.map(
        lambda leaf: jax.lax.stop_gradient(leaf) if isinstance(leaf, jax.core.Tracer) else leaf,
        tree,
    )
