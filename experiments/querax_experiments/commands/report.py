"""usage: querax report RUN... [--out=FOLDER] [flags]

Prints success rates and distances, and writes them as CSV, LaTeX, curves and a web page.
"""

import functools
import re
from pathlib import Path

import matplotlib
from absl import flags

from querax_experiments.commands import usage
from querax_experiments.report import curves, formats, gallery, outcomes, page, tables
from querax_experiments.report.grid import Grid
from querax_experiments.runs.store import RunFolder


def define_flags(values: flags.FlagValues) -> None:
    listing = functools.partial(flags.DEFINE_list, flag_values=values)
    flags.DEFINE_string(
        "out", None, "The default is `report` in the first run.", flag_values=values
    )
    listing("budgets", [], "The query counts to tabulate.")
    listing("l2_thresholds", [], "The L2 distances within which a result is a success.")
    listing("l0_thresholds", [], "The pixel counts within which a result is a success.")
    flags.DEFINE_integer("gallery", 4, "Examples for each job.", lower_bound=0, flag_values=values)


def main(values: flags.FlagValues, arguments: list[str]) -> int:
    if not arguments:
        raise flags.Error("name the run folders: querax report RUN...")
    grid = Grid(
        usage.numbers(values, "budgets", int),
        usage.numbers(values, "l2_thresholds", float),
        usage.numbers(values, "l0_thresholds", float),
    )
    finished = outcomes.read_runs([RunFolder(Path(argument)) for argument in arguments])
    if not finished:
        raise ValueError("no batch has finished yet, so there is nothing to report")
    shortest = min(outcome.budget for outcome in finished)
    if grid.budgets and min(grid.budgets) > shortest:
        raise flags.Error(f"--budgets are all beyond a run's budget of {shortest}")
    out = Path(values.out or Path(arguments[0], "report"))
    out.mkdir(parents=True, exist_ok=True)

    runs = {outcome.run: outcome.manifest for outcome in finished}
    summary = tables.summary(finished)
    print(*map(tables.describe_run, runs.values()), "", formats.to_text(summary), sep="\n")
    rates, medians = tables.success_rates(finished, grid), tables.median_distances(finished, grid)
    sections, latex = [], []
    for task, group in outcomes.by_task(finished).items():
        readable = tables.readable(rates, medians, task)
        for caption, table in readable.items():
            print(f"\n{task}. {caption}\n{formats.to_text(table)}")
            latex.append(formats.to_latex(table, f"{task}. {caption}."))
        stem, thresholds = "curves-" + re.sub(r"\W+", "-", task), grid.thresholds_for(group)
        with matplotlib.rc_context(curves.STYLE):
            figure = curves.draw(group, thresholds[len(thresholds) // 2])
            for suffix in ("pdf", "png"):
                figure.savefig(out / f"{stem}.{suffix}")
        galleries = {o.method: list(gallery.examples(o, values.gallery)) for o in group}
        sections.append(page.Section(task, readable, (out / f"{stem}.png").read_bytes(), galleries))

    files = {
        "success.csv": formats.to_csv(rates),
        "distance.csv": formats.to_csv(medians),
        "images.csv": formats.to_csv(tables.per_image(finished)),
        "tables.tex": "\n".join(latex),
        "report.html": page.render(runs, summary, sections),
    }
    for name, text in files.items():
        (out / name).write_text(text, encoding="utf-8", errors="backslashreplace", newline="")
    print(f"\nWrote {out / 'report.html'}, with the tables and curves beside it.")
    return 0
