"""Finds the models and attacks that users write, and reports their failures in one line."""

import contextlib
import pkgutil
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any


def find(name: str) -> Any:
    """Imports `package.module:name`. As with `python -m`, the working directory comes first."""
    if str(Path.cwd()) not in sys.path:
        sys.path.insert(0, str(Path.cwd()))
    return pkgutil.resolve_name(name)


@contextlib.contextmanager
def failing_as(message: str, remedy: str = "") -> Iterator[None]:
    """Turns any exception into a `ValueError` that begins with `message` and ends with `remedy`."""
    try:
        yield
    except Exception as error:
        cause = error if type(error) is ValueError else f"{type(error).__name__}: {error}"
        raise ValueError(f"{message}: {cause}" + f"; {remedy}" * bool(remedy)) from error
