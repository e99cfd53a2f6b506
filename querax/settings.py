"""An attack's settings: which of them JAX traces, and checks for their values."""

import dataclasses
import math
import re
from collections.abc import Callable, Collection
from typing import Any

import jax
import numpy as np

# A copy made by JAX remembers which settings are traced, since its leaves may be anything.
_TRACED = "_traced_settings"


def static(default: Any = dataclasses.MISSING) -> Any:
    """Declares a setting that stays a Python value, so that a new value compiles again.

    Settings annotated as `int`, `bool` or `str` are static already. Use this for a float
    that decides a shape, or that Python's own `if` tests.

    Example:
        >>> @dataclasses.dataclass(frozen=True)
        ... class Patch(RandomWalk):
        ...     area: float = querax.static(0.1)
        >>> jax.tree.leaves(Patch(step_size=0.5))
        [0.5]
    """
    return dataclasses.field(default=default, metadata={"static": True})


def register_settings(kind: type) -> None:
    """Makes a class of settings a pytree, whose leaves are its floats, arrays and weights."""

    def flatten(settings: Any) -> tuple[list[Any], Any]:
        values = dict(vars(settings))
        if (traced := values.pop(_TRACED, None)) is None:
            traced = tuple(name for name in values if _is_traced(settings, name))
            values = {name: _plain(settings, name, name in traced) for name in values}
        leaves = [(jax.tree_util.GetAttrKey(name), values.pop(name)) for name in traced]
        return leaves, (traced, tuple(values.items()))

    def unflatten(structure: Any, leaves: Any) -> Any:
        traced, fixed = structure
        settings: Any = object.__new__(kind)
        vars(settings).update([*fixed, *zip(traced, leaves, strict=True), (_TRACED, traced)])
        return settings

    jax.tree_util.register_pytree_with_keys(kind, flatten, unflatten)


def _annotation(settings: Any, name: str) -> str:
    field = getattr(settings, "__dataclass_fields__", {}).get(name)
    return "static" if field and field.metadata.get("static") else str(field and field.type)


def _is_traced(settings: Any, name: str) -> bool:
    annotation = _annotation(settings, name)
    if re.search(r"\b(float|Array)\b", annotation):
        return True
    leaves = jax.tree.leaves(getattr(settings, name))
    has_numbers = any(isinstance(leaf, float | np.ndarray | jax.Array) for leaf in leaves)
    # A model without weights has no leaves. Two of them are equal only as structures.
    return (has_numbers or not leaves) and not re.search(r"\b(static|int|bool)\b", annotation)


def _plain(settings: Any, name: str, is_traced: bool) -> Any:
    """Gives equal settings one type, so that 1, 1.0 and a NumPy 1 share a program."""
    value = getattr(settings, name)
    if isinstance(value, jax.core.Tracer):
        if not is_traced:
            raise ValueError(f"{name} shapes the compiled program, so it cannot be traced")
        return value
    if getattr(value, "shape", None) == ():
        value = value.item()
    is_float = is_traced and isinstance(value, int) and "float" in _annotation(settings, name)
    return float(value) if is_float else value


def require_one_value_each(settings: Any) -> None:
    """Raises if a number is a batch of numbers, which only `vmap` can take apart."""
    for name, value in vars(settings).items():
        if getattr(value, "ndim", 0) and re.search(r"\b(float|int)\b", _annotation(settings, name)):
            raise ValueError(f"{name} must be one number, not {value.shape}; vmap over several")


def _require(name: str, value: Any, kinds: str, fits: Callable[[Any], Any], wanted: str) -> None:
    """A traced value is not known yet, so it passes."""
    if not isinstance(value, jax.core.Tracer):
        values = np.asarray(value)
        if values.dtype.kind not in kinds or not np.all(fits(values)):
            raise ValueError(f"{name} must be {wanted}, not {value!r}")


def require_integer(name: str, value: Any, *, minimum: int, maximum: int = 2**31 - 1) -> None:
    """Raises unless `value` is an integer within the bounds."""
    wanted = f"an integer from {minimum} to {maximum}"
    _require(name, value, "iu", lambda x: (minimum <= x) & (x <= maximum), wanted)


def require_positive(name: str, value: Any, *, maximum: float = math.inf) -> None:
    """Raises unless `value` is a finite number above 0 and at most `maximum`."""
    wanted = "a number above 0" + f" and at most {maximum}" * math.isfinite(maximum)
    _require(name, value, "iuf", lambda x: np.isfinite(x) & (x > 0) & (x <= maximum), wanted)


def require_between(name: str, value: Any, low: float, high: float) -> None:
    """Raises unless `value` is a number from `low` to `high`."""
    wanted = f"a number from {low:g} to {high:g}"
    _require(name, value, "iuf", lambda x: (low <= x) & (x <= high), wanted)


def require_choice(name: str, value: Any, choices: Collection[Any] = (True, False)) -> None:
    """Raises unless `value` is one of `choices`."""
    if value not in tuple(choices):
        raise ValueError(f"{name} must be one of {', '.join(map(str, choices))}, not {value!r}")
