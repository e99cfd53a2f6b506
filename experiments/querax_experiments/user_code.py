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
def failing_as(message: str) -> Iterator[None]:
    """Turns any exception into a `ValueError` that begins with `message`."""
    try:
        yield
    except Exception as error:
        raise ValueError(f"{message}: {type(error).__name__}: {error}") from error
