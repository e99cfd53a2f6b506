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


def when(condition: Flag, update: Callable[[Tree], Tree], tree: Tree) -> Tree:
    """Applies a costly `update` if `condition` holds.

    This is a loop of at most one iteration. A vmapped loop runs only while some
    image needs it, so the work is skipped whenever the whole batch can skip it.
    """

    def run_once(carry: tuple[Flag, Tree]) -> tuple[Flag, Tree]:
        return jnp.asarray(False), update(carry[1])

    return jax.lax.while_loop(lambda carry: carry[0], run_once, (condition, tree))[1]
