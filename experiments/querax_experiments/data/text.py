"""Reads the text files that users write."""

from pathlib import Path


def read_lines(path: Path) -> list[str]:
    """Returns the lines of a UTF-8 text file."""
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text; save it as UTF-8") from error
    if "\0" in text:  # UTF-16 without a byte order mark decodes like this.
        raise ValueError(f"{path} is not UTF-8 text; save it as UTF-8")
    return text.split("\n")
