"""Imports the libraries that only querax's extras install."""

import importlib
from typing import Any


def import_extra(library: str, *, extra: str, needed_by: object) -> Any:
    """Returns a library's module, or raises an error that names the extra to install."""
    try:
        return importlib.import_module(library)
    except ImportError as error:
        raise ValueError(
            f"{needed_by} needs {library}: install querax with its `{extra}` extra ({error})"
        ) from error
