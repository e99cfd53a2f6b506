"""Puts a report together, and writes its files."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from matplotlib.figure import Figure

from querax_experiments.report import (
    best,
    curves,
    formats,
    gallery,
    opening,
    remarks,
    tables,
    wording,
)
from querax_experiments.report.latex import to_latex
from querax_experiments.report.outcomes import Group, grouped

_LONGEST_STEM = 240  # In bytes. A file's name may have 255.


class Section(NamedTuple):
    """The part of a report about one threat, or about one task."""

    title: str
    tables: list[tables.Table]
    figure: bytes  # A PNG file.
    galleries: dict[str, list[gallery.Example]]


def write(folder: Path, threats: Sequence[Group], examples: int) -> list[tables.Table]:
    """Writes the report on the groups of `grid.arrange`, and returns its tables."""
    rows = [row for group in threats for row in group]
    tasks, stems = grouped(rows, "task"), set[str]()

    def save(name: str, figure: Figure) -> bytes:
        stem = re.sub(r"\W+", "-", name).encode()[:_LONGEST_STEM].decode(errors="ignore")
        stem += f"-{len(stems)}" * (stem.casefold() in stems)
        stems.add(stem.casefold())
        formats.write(folder, {f"{stem}.pdf": figure, f"{stem}.png": figure})
        return (folder / f"{stem}.png").read_bytes()

    overviews, details = [], []
    for headlines in map(best.headlines, threats):
        figure = save(f"accuracy-{headlines[0].threat}", curves.accuracy(headlines))
        table = tables.side_by_side(headlines)
        overviews.append(Section(headlines[0].threat_title, [table], figure, {}))
    for task, group in tasks.items():
        figure = save(f"curves-{task}", curves.overview(group))
        galleries = {o.method: gallery.typical_examples(o, examples) for o in group if o.parts}
        details.append(Section(group[0].title, tables.of_task(group), figure, galleries))

    jobs = [row for row in rows if not row.members]
    page = formats.to_html(
        models=wording.listing(row.model for row in rows),
        opening=opening.paragraphs(threats),
        remarks=remarks.by_title(rows),
        overviews=overviews,
        details=details,
        summary=tables.summary(rows),
        runs={run: tables.provenance(its_jobs) for run, its_jobs in grouped(jobs, "run").items()},
        best_rows={row.method for row in rows if row.members},
    )
    shown = [table for section in overviews + details for table in section.tables]
    files = {
        "success.csv": formats.to_csv(tables.success_rates(rows)),
        "distance.csv": formats.to_csv(tables.median_distances(rows)),
        "images.csv": formats.to_csv(tables.per_image(rows)),
        "tables.tex": to_latex(shown),
        "report.html": page,
    }
    formats.write(folder, files)
    return shown
