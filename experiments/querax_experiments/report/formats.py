"""Writes tables for terminals, spreadsheets and LaTeX, so that users' text stays text."""

from typing import Any

import pandas as pd

_LATEX_ESCAPES = str.maketrans(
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


def to_text(table: pd.DataFrame) -> str:
    return table.to_string(index=False)


def to_csv(table: pd.DataFrame) -> str:
    """An apostrophe goes before any text that a spreadsheet would run as a formula."""

    def as_text(cell: Any) -> Any:
        is_formula = isinstance(cell, str) and cell.startswith(tuple("=+-@\t\r"))
        return f"'{cell}" if is_formula else cell

    text = {name: table[name].map(as_text) for name in table.select_dtypes(exclude="number")}
    return table.assign(**text).to_csv(index=False)


def to_latex(table: pd.DataFrame, caption: str) -> str:
    """Returns a table that needs the booktabs package."""

    def escape(cell: Any) -> str:
        return str(cell).translate(_LATEX_ESCAPES)

    return (
        table.map(escape)
        .rename(columns=escape)
        .to_latex(
            index=False,
            escape=False,
            caption=escape(caption),
            column_format="l" + "r" * (len(table.columns) - 1),
        )
        .replace("\\begin{tabular}", "\\centering\\footnotesize\n\\begin{tabular}")
    )
