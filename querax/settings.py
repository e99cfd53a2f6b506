"""Checks for the numbers that users set."""

import math
import numbers
from collections.abc import Collection
from typing import Any


def require_integer(name: str, value: Any, *, minimum: int, maximum: int = 2**31 - 1) -> None:
    """Raises unless `value` is an integer within the bounds."""
    if not isinstance(value, numbers.Integral) or not minimum <= int(value) <= maximum:
        raise ValueError(f"{name} must be an integer from {minimum} to {maximum}, not {value!r}")


def require_positive(name: str, value: Any, *, maximum: float = math.inf) -> None:
    """Raises unless `value` is a finite number above 0 and at most `maximum`."""
    if not isinstance(value, numbers.Real) or not (
        math.isfinite(value) and 0 < float(value) <= maximum
    ):
        limit = f" and at most {maximum}" if math.isfinite(maximum) else ""
        raise ValueError(f"{name} must be a number above 0{limit}, not {value!r}")


def require_between(name: str, value: Any, low: float, high: float) -> None:
    """Raises unless `value` is a number from `low` to `high`."""
    if not isinstance(value, numbers.Real) or not low <= float(value) <= high:
        raise ValueError(f"{name} must be a number from {low:g} to {high:g}, not {value!r}")


def require_choice(name: str, value: Any, choices: Collection[Any]) -> None:
    """Raises unless `value` is one of `choices`."""
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(str, choices))}, not {value!r}")
