"""usage: querax report RUN... [--out=FOLDER] [flags]

Prints success rates and distances, and writes them as CSV, LaTeX, curves and a web page.
"""

import functools
import re
from pathlib import Path

import pandas as pd
from absl import flags

from querax_experiments.commands import usage
from querax_experiments.report import (
    best,
    curves,
    formats,
    gallery,
    grid,
    outcomes,
    remarks,
    tables,
)
from querax_experiments.runs.store import RunFolder


def define_flags(values: flags.FlagValues) -> None:
    listing = functools.partial(flags.DEFINE_list, flag_values=values)
    flags.DEFINE_string("out", None, "By default, `report` in the first run.", flag_values=values)
    listing("budgets", [], "The query counts to tabulate.")
    listing("l2_thresholds", [], "The L2 distances within which a result is a success.")
    listing("l0_thresholds", [], "The pixel counts within which a result is a success.")
    listing("linf_thresholds", [], "The L-infinity distances within which a result is a success.")
    flags.DEFINE_integer("gallery", 4, "Examples for each job.", lower_bound=0, flag_values=values)


def main(values: flags.FlagValues, arguments: list[str]) -> int:
    if not arguments:
        raise flags.Error("name the run folders: querax report RUN...")
    budgets = usage.numbers(values, "budgets", int)
    thresholds = {n: usage.numbers(values, f"{n}_thresholds", float) for n in curves.DISTANCE_NAMES}
    finished = outcomes.read_runs([RunFolder(Path(argument)) for argument in arguments])
    if not finished:
        raise ValueError("no batch has finished yet, so there is nothing to report")
    shortest = min(outcome.budget for outcome in finished)
    if budgets and min(budgets) > shortest:
        raise flags.Error(f"--budgets are all beyond a run's budget of {shortest}")
    out = Path(values.out or Path(arguments[0], "report"))
    out.mkdir(parents=True, exist_ok=True)

    runs = {o.run: (tables.describe_run(o.manifest), o.manifest) for o in finished}
    print(*(facts for facts, _ in runs.values()), sep="\n", end="\n\n")
    print(remarks.summary_with_remarks(finished))
    tasks = best.headed_tasks(finished)
    rates, distances, sections, latex = [], [], {}, []
    for task, jobs in tasks.items():
        group = list(grid.apply(jobs, budgets, thresholds[jobs[0].job.norm]))
        rates.append(tables.success_rates(group))
        distances.append(tables.median_distances(group))
        readable = tables.readable(rates[-1], distances[-1])
        for caption, table in readable.items():
            print(f"\n{task}. {caption}\n{formats.to_text(table)}")
            latex.append(formats.to_latex(table, f"{task}. {caption}."))
        stem = "curves-" + re.sub(r"\W+", "-", task)
        formats.write(out, dict.fromkeys([f"{stem}.pdf", f"{stem}.png"], curves.overview(group)))
        galleries = {
            o.method: gallery.typical_examples(o, values.gallery) for o in group if o.parts
        }
        sections[task] = readable, (out / f"{stem}.png").read_bytes(), galleries

    files = {
        "success.csv": formats.to_csv(pd.concat(rates)),
        "distance.csv": formats.to_csv(pd.concat(distances)),
        "images.csv": formats.to_csv(
            tables.per_image([o for jobs in tasks.values() for o in jobs])
        ),
        "tables.tex": "\n".join(latex),
        "report.html": formats.to_html(
            runs=runs,
            summary=tables.summary(finished),
            remarks={task: remarks.about(jobs) for task, jobs in tasks.items()},
            headline=best.NAME,
            sections=sections,
        ),
    }
    formats.write(out, files)
    print(f"\nWrote {out / 'report.html'}, with the tables and curves beside it.")
    return 0
