"""Compiles querax's own programs, and keeps only the recent ones.

JAX keeps every program that it compiles, each with up to two thousand memory maps on a
CPU. Linux ends a process at 65,530.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax

_MOST_PROGRAMS = 40


def compiled(function: Callable[..., Any], *, donate: tuple[int, ...] = ()) -> Callable[..., Any]:
    """Is `jax.jit` with a bounded cache. Keyword arguments are static."""

    @functools.wraps(function)
    def call(*arguments: Any, **options: Any) -> Any:
        leaves, structures = zip(*map(jax.tree.flatten, arguments), strict=True)
        shapes = tuple(getattr(leaf, "shape", ()) for some in leaves for leaf in some)
        return _program(function, donate, structures, shapes, **options)(*leaves)

    return call


@functools.lru_cache(_MOST_PROGRAMS)
def _program(
    function: Any, donate: tuple[int, ...], structures: Any, _shapes: Any, **options: Any
) -> Callable[..., Any]:
    """JAX holds a function's programs only as long as the function lives, and this one is new."""

    def program(*leaves: Any) -> Any:
        return function(*map(jax.tree.unflatten, structures, leaves, strict=True), **options)

    program.__name__ = function.__name__
    return jax.jit(program, donate_argnums=donate)
