"""Calls a JAX model on some rows of a batch, in pieces of a fixed size."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool

from querax.types import Count

Progress = tuple[Count, Any]  # How many rows have been evaluated, and the results.


def on_rows(
    function: Callable[..., Any],
    wanted: Bool[Array, " rows"],
    *arguments: Any,
    sizes: Sequence[int],
) -> Any:
    """Returns `function(*arguments)` in the `wanted` rows, and zeros in the others.

    `sizes` are those that a piece may have, largest first. Each is used until the rows that
    are left fit the next. Only the last piece is filled up with rows that are not wanted.
    """
    total, count = len(wanted), jnp.sum(wanted)
    order = jnp.flatnonzero(wanted, size=total + sizes[0], fill_value=total)

    # Tracing a model is slow. Under `jit`, finding the shapes and the loop share one trace.
    @functools.partial(jax.jit, static_argnums=0)
    def evaluate(size: int, done: Count) -> tuple[Array, Any]:
        rows = jax.lax.dynamic_slice_in_dim(order, done, size)
        return rows, function(*jax.tree.map(lambda x: x.at[rows].get(mode="clip"), arguments))

    def advance(size: int, progress: Progress) -> Progress:
        done, results = progress
        rows, piece = evaluate(size, done)
        return done + size, jax.tree.map(
            lambda old, new: old.at[rows].set(new, mode="drop"), results, piece
        )

    def has_more_than(rows: int, progress: Progress) -> Array:
        return count - progress[0] > rows

    _, shapes = evaluate.eval_shape(sizes[0], jnp.int32(0))
    zeros = jax.tree.map(lambda piece: jnp.zeros((total, *piece.shape[1:]), piece.dtype), shapes)
    progress = jnp.int32(0), zeros
    for size, next_size in zip(sizes, [*sizes[1:], 0], strict=True):
        progress = jax.lax.while_loop(
            functools.partial(has_more_than, next_size), functools.partial(advance, size), progress
        )
    return progress[1]
