"""Writes tables that fit the page of LaTeX's `article`, and need only the booktabs package.

Widths are counted in digits, each of which is half an em. Cells are wrapped as far as a table
needs, and one that is still too wide or too long continues in another.
"""

import math
import re
import string
import textwrap
from collections.abc import Iterable, Iterator

import numpy as np

from querax_experiments.report.tables import Table

# What `article` holds in \footnotesize at 12pt, where it holds the least.
_PAGE_WIDTH, _PAGE_LINES = 77, 36
_COLUMN_GAP = 2
_LONGEST_UNBROKEN = 14  # A wider word may be broken anywhere.
_MOST_WAITING_TABLES = 16  # LaTeX fails when too many floats wait for a page.

# In Computer Modern, rounded up. No other character is wider than W.
_WIDTH_OF_W = 2.1
_WIDTHS = {
    character: width
    for width, characters in {
        0.56: ".,:;[]il",
        0.67: " fj-",
        0.8: "rst()_",
        1.0: string.digits + "acegoz/",
        1.12: "bdhknpquvxy",
        1.7: "mw%+=ABCDEFGHIJKLNOPQRSTUVXYZ",
    }.items()
    for character in characters
}
_ESCAPES = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "\n": " ",
    }
)


def to_latex(tables: Iterable[Table]) -> str:
    floats = [text for table in tables for text in _floats(table)]
    for index in range(_MOST_WAITING_TABLES, len(floats), _MOST_WAITING_TABLES):
        floats[index] = "\\clearpage\n" + floats[index]
    return "\n".join(floats)


def _floats(table: Table) -> Iterator[str]:
    """Yields a table in as many pieces as it needs. Each repeats the heading and the keys."""
    cells = np.array([table.cells.columns, *table.cells.to_numpy()], str)
    natural = np.vectorize(_width)(cells)
    widths = _column_widths(cells, natural.max(axis=0), table.keys)
    wraps = np.where(widths < natural.max(axis=0), widths, 0)
    lines = np.where(natural > widths, np.ceil(1.3 * natural / widths), 1).max(axis=1)  # Ragged.

    caption = _escape(table.caption, wrapped=True)
    room = _PAGE_WIDTH - _total(widths[: table.keys])
    for values in _runs(widths + _COLUMN_GAP, table.keys, room):
        columns = [*range(table.keys), *values]
        for rows in _runs(lines, 1, _PAGE_LINES - lines[0]):
            yield _float(caption, cells[np.ix_([0, *rows], columns)], table.keys, wraps[columns])
            caption = caption.removesuffix(" Continued.") + " Continued."


def _column_widths(cells: np.ndarray, natural: np.ndarray, keys: int) -> np.ndarray:
    """Wraps the widest columns first, until all fit or each is as narrow as its words allow."""
    longest = [max(_width(word) for word in _words(" ".join(column))) for column in cells.T]
    narrowest = np.minimum(longest, _LONGEST_UNBROKEN)
    narrowest[:keys] = np.minimum(natural[:keys], _LONGEST_UNBROKEN)  # Or rows grow very tall.
    for limit in range(_PAGE_WIDTH, 0, -1):
        if _total(widths := np.clip(limit, narrowest, natural)) <= _PAGE_WIDTH:
            return widths
    return narrowest


def _total(widths: np.ndarray) -> int:
    return int(widths.sum()) + _COLUMN_GAP * (len(widths) - 1)


def _runs(sizes: np.ndarray, first: int, room: float) -> Iterator[list[int]]:
    """Yields the indices from `first` on, in runs whose sizes fit the room."""
    run: list[int] = []
    for index in range(first, len(sizes)):
        if run and sizes[[*run, index]].sum() > room:
            yield run
            run = []
        run.append(index)
    yield run


def _float(caption: str, cells: np.ndarray, keys: int, wraps: np.ndarray) -> str:
    """Keys go to the left and values to the right. `wraps` has a width, or 0, for each column."""
    formats, columns = "", []
    for index, (column, wrap) in enumerate(zip(cells.T, wraps, strict=True)):
        side, ragged = ("l", r"\raggedright ") if index < keys else ("r", r"\raggedleft ")
        formats += f"p{{{wrap / 2:g}em}}" if wrap else side
        columns.append([ragged * bool(wrap) + _escape(cell, bool(wrap)) for cell in column])
    # The braces keep a cell that begins with [ or * from being read as an argument.
    heading, *rows = (
        "{}" + " & ".join(row) + r" \tabularnewline" for row in zip(*columns, strict=True)
    )
    return "\n".join(
        [
            r"\begin{table}[htbp]",
            rf"\caption{{{caption}}}",
            r"\smallskip\centering\footnotesize\setlength{\tabcolsep}{0.5em}",
            rf"\begin{{tabular}}{{@{{}}{formats}@{{}}}}",
            *(r"\toprule", heading, r"\midrule", *rows, r"\bottomrule"),
            r"\end{tabular}",
            "\\end{table}\n",
        ]
    )


def _width(text: str) -> int:
    return math.ceil(sum(_WIDTHS.get(character, _WIDTH_OF_W) for character in text))


def _words(text: str) -> Iterator[str]:
    """Yields the words. A short interval or remark in brackets counts as one."""
    for word in re.findall(r"[\[(]\S+ \S+[\])](?!\S)|\S+", text):
        yield from [word] if _width(word) <= _LONGEST_UNBROKEN else word.split()


def _escape(text: str, wrapped: bool) -> str:
    """`wrapped` text may break between its words, and within those that are too long."""
    if not wrapped:
        return text.translate(_ESCAPES)
    words = ([piece.translate(_ESCAPES) for piece in _pieces(word)] for word in _words(text))
    return " ".join(r"\allowbreak{}".join(pieces).replace(" ", "~") for pieces in words)


def _pieces(word: str) -> list[str]:
    """Splits a long word after its punctuation, or failing that anywhere."""
    if _width(word) <= _LONGEST_UNBROKEN:
        return [word]
    if len(parts := re.findall(r"[^\W_]+[\W_]?|[\W_]", word)) == 1:
        return textwrap.wrap(word, int(_LONGEST_UNBROKEN / _WIDTH_OF_W))
    return [piece for part in parts for piece in _pieces(part)]
