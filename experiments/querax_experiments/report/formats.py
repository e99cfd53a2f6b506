"""Writes tables and figures, so that users' text stays text."""

import base64
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jinja2
import matplotlib
import pandas as pd
from matplotlib.figure import Figure

from querax_experiments.data.images import to_png
from querax_experiments.report.curves import STYLE


def to_csv(table: pd.DataFrame) -> str:
    """An apostrophe goes before any text that a spreadsheet would run as a formula."""

    def as_text(cell: Any) -> Any:
        is_formula = isinstance(cell, str) and cell.startswith(tuple("=+-@\t\r"))
        return f"'{cell}" if is_formula else cell

    text = {name: table[name].map(as_text) for name in table.select_dtypes(exclude="number")}
    return table.assign(**text).to_csv(index=False)


def to_html(**content: Any) -> str:
    """Fills in `page.html`. The page holds its pictures, so it needs no other file."""
    text = Path(__file__).with_name("page.html").read_text(encoding="utf-8")
    page = jinja2.Template(text, autoescape=True, undefined=jinja2.StrictUndefined)
    return page.render(to_png=to_png, base64=base64.b64encode, **content)


@matplotlib.rc_context(STYLE)
def write(folder: Path, files: Mapping[str, str | Figure]) -> None:
    """Writes files by their names. A figure's format is that of its name's ending."""
    for name, content in files.items():
        if isinstance(content, Figure):
            content.savefig(folder / name)
            content.set_layout_engine("none")  # The next format can keep this layout.
        else:
            (folder / name).write_text(content, "utf-8", errors="backslashreplace", newline="")
