"""Control flow that stays cheap under `vmap`, and well typed under `shard_map`."""

import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from querax.types import Flag


def select[Tree](condition: Flag | bool, on_true: Tree, on_false: Tree) -> Tree:
    """Chooses between two pytrees. Leaves that they share cost nothing.

    Example:
        >>> [int(leaf) for leaf in querax.select(jnp.asarray(False), (1, 2), (3, 4))]
        [3, 4]
    """
    if condition is False:
        return on_false

    def choose(first: Any, second: Any) -> Any:
        return first if first is second else jnp.where(condition, first, second)

    return jax.tree.map(choose, on_true, on_false)


def overwrite(condition: Flag | bool, new: Array, old: Array) -> Array:
    """Is `select` for a large array that seldom changes, if `new` is in memory already.

    Under `vmap` it touches only the rows that change, where `select` would rewrite them all.
    """
    if condition is False:
        return old
    # A window that starts at 1 does not fit, and is dropped.
    start, whole = jnp.where(condition, 0, 1)[None], jax.lax.ScatterDimensionNumbers((0,), (), (0,))
    return jax.lax.scatter(old.ravel(), start, new.ravel(), whole, mode="drop").reshape(old.shape)


def when[Tree](
    condition: Flag | bool, update: Callable[..., Tree], tree: Tree, *arguments: Any
) -> Tree:
    """Returns `update(tree, *arguments)` if `condition` holds, and else `tree`.

    Under `vmap`, `lax.cond` runs both of its branches. This is a loop of at most one
    iteration, so the work is skipped whenever no image of the batch needs it. XLA may move
    work on values that `update` closes over out of the loop, so pass those as `arguments`.

    Example:
        >>> halve_if_large = lambda x: querax.when(x > 4, jnp.divide, x, 2)
        >>> jax.vmap(halve_if_large)(jnp.array([1.0, 8.0])).tolist()
        [1.0, 4.0]
    """
    if condition is False:
        return tree
    is_kept = None

    def where_kept(old: Tree, new: Tree) -> Tree:
        """What `update` passes on stays the same array, so nothing copies or selects it."""
        return jax.tree.map(lambda kept, old, new: old if kept else new, is_kept, old, new)

    def run_once(carry: tuple[Flag, Tree]) -> tuple[Flag, Tree]:
        nonlocal is_kept
        (_, tied_tree), tied = jax.lax.optimization_barrier((carry, arguments))
        updated = update(tied_tree, *tied)
        is_kept = jax.tree.map(operator.is_, tied_tree, updated)
        return jnp.asarray(False), where_kept(carry[1], updated)

    first = jnp.asarray(condition), tree
    _, updated = repeat(lambda carry: carry[0], run_once, first, arguments)
    return tree if is_kept is None else where_kept(tree, updated)


def repeat[Tree](
    condition: Callable[[Tree], Flag], body: Callable[[Tree], Tree], carry: Tree, inputs: Any
) -> Tree:
    """Is `lax.while_loop`, for a body that reads `inputs`, which may differ between devices."""
    carry = varying_like(carry, inputs)
    return jax.lax.while_loop(condition, lambda old: varying_like(body(old), old), carry)


def varying_like[Tree](tree: Tree, others: Any = None) -> Tree:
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


def constant[Tree](tree: Tree) -> Tree:
    """Stops gradients at the traced leaves. Python numbers stay Python numbers."""
    return jax.tree.map(
        lambda leaf: jax.lax.stop_gradient(leaf) if isinstance(leaf, jax.core.Tracer) else leaf,
        tree,
    )
