"""Control flow that stays cheap under `vmap`, where `lax.cond` runs both branches."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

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
