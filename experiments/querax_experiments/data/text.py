"""Reads the numbers and the text files that users write."""

import contextlib
from pathlib import Path


def read_number(text: str) -> float:
    """Reads a decimal number, or a fraction such as 4/255."""
    numerator, slash, denominator = text.partition("/")
    with contextlib.suppress(ValueError, ZeroDivisionError):
        return float(numerator) / float(denominator if slash else 1)
    raise ValueError(f"{text!r} is not a number")


def read_lines(path: Path) -> list[str]:
    """Returns the lines of a UTF-8 text file."""
    with contextlib.suppress(UnicodeDecodeError):
        # UTF-16 without a byte order mark decodes, with a NUL beside each letter.
        if "\0" not in (text := path.read_text(encoding="utf-8-sig")):
            return text.split("\n")
    raise ValueError(f"{path} is not UTF-8 text; save it as UTF-8")
