"""Control flow that stays cheap under `vmap`, where `lax.cond` runs both branches."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array

from querax.types import Flag

Tree = TypeVar("Tree")


def select(condition: Flag, on_true: Tree, on_false: Tree) -> Tree:
    """Chooses between two pytrees. Leaves that they share cost nothing."""

    def choose(first: Any, second: Any) -> Any:
        return first if first is second else jnp.where(condition, first, second)

    return jax.tree.map(choose, on_true, on_false)


def when(condition: Flag, update: Callable[..., Tree], tree: Tree, *arguments: Any) -> Tree:
    """Returns `update(tree, *arguments)` if `condition` holds, and else `tree`.

    This is a loop of at most one iteration. A vmapped loop runs only while some
    image needs it, so the work is skipped whenever the whole batch can skip it.
    XLA may move work on values that `update` closes over out of the loop, so pass
    those as `arguments`.
    """

    def run_once(carry: tuple[Flag, Tree]) -> tuple[Flag, Tree]:
        (_, tree), tied = jax.lax.optimization_barrier((carry, arguments))
        return jnp.asarray(False), update(tree, *tied)

    return jax.lax.while_loop(lambda carry: carry[0], run_once, (condition, tree))[1]


def ordered_sum(term: Callable[..., Array], *columns: Array) -> Array:
    """Adds `term` of each row of `columns`, first to last.

    A matrix product, a reduction or a scatter adds in an order that depends on the batch
    size or the device's timing, and a search magnifies the difference in rounding.
    """

    def add(total: Array, row: tuple[Array, ...]) -> tuple[Array, None]:
        return total + term(*row), None

    blank = jnp.zeros_like(term(*(column[0] for column in columns)))
    return jax.lax.scan(add, blank, columns, unroll=6)[0]


def dot(first: Array, second: Array) -> Array:
    """Returns the sum of the products of two arrays, rounded alike in every program.

    XLA's CPU backend sums one long axis in a fixed tree, but reorders a sum over several
    short ones to suit the code around it. The padding stops it from undoing the flattening.
    """
    return jnp.sum(jnp.pad(rounded(first * second).ravel(), (0, 1)))


def rounded(product: Array) -> Array:
    """Rounds a product before it is added to anything. NaN becomes 0.

    XLA fuses a multiplication with an addition in some programs and not in others.
    """
    return jnp.where(jnp.isnan(product), 0, product)
