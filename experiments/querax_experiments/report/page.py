"""Fills in the web page, which needs no other file."""

import base64
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jinja2
import pandas as pd

from querax_experiments.report.gallery import Example
from querax_experiments.report.tables import describe_run
from querax_experiments.runs.manifest import Manifest


class Section(NamedTuple):
    """One task: its tables by caption, its curves as PNG, and its examples by attack."""

    task: str
    tables: Mapping[str, pd.DataFrame]
    curves: bytes
    galleries: Mapping[str, Sequence[Example]]


def render(runs: Mapping[str, Manifest], summary: pd.DataFrame, sections: Sequence[Section]) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("querax_experiments.report", ""),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
    )
    environment.filters["png"] = lambda png: (
        f"data:image/png;base64,{base64.b64encode(png).decode()}"
    )
    environment.filters["describe"] = describe_run
    template = environment.get_template("page.html")
    return template.render(runs=runs, summary=summary, sections=sections)
