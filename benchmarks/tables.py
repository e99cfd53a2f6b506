"""Prints Markdown tables, and finds their place in the manual."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

Row = dict[str, Any]

_MARKUP = re.compile(r"[\\`*<|&~]|\b_|_\b|(?<=\])\(")


def cell(value: Any) -> str:
    """Rounds a number to three digits or to a whole one, and keeps text from acting as markup."""
    if isinstance(value, float):
        return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
    return _MARKUP.sub(r"\\\g<0>", " ".join(str(value).split()))


def show(rows: Iterable[Row]) -> str:
    """Prints each row as soon as it is measured, and returns the whole table."""
    lines: list[str] = []
    for row in rows:
        heading = [] if lines else [row.keys(), ["---"] * len(row)]
        for values in [*heading, row.values()]:
            lines.append(f"| {' | '.join(map(cell, values))} |")
            print(lines[-1], flush=True)
    return "\n".join(lines)


def split_page(place: str) -> tuple[Path, str, str]:
    """Returns the file that `PAGE#MARKER` names, and its text before and after that table."""
    page, _, marker = place.partition("#")
    opening, closing = f"<!-- table: {marker} -->", "<!-- end of table -->"
    before, _, rest = Path(page).read_text(encoding="utf-8").partition(opening)
    table, closed, after = rest.partition(closing)
    if not closed or "<!--" in table:
        raise ValueError(f"{page} has no {opening} that is followed by {closing}")
    return Path(page), f"{before}{opening}\n\n", f"\n\n{closing}{after}"
