"""usage: querax experiment [NAME --out=FOLDER] [flags]

Reruns a table or figure of the papers. With no NAME, it lists them. NAME may also be a
flagfile of yours. Flags override the flagfile in every run, so --limit, --budget and --k
shrink an experiment, and --images and --model move it. Repeat the command to resume.
"""

import dataclasses
import re
from collections.abc import Mapping
from pathlib import Path

import pandas as pd
from absl import flags
from matplotlib.figure import Figure

import querax_models
from querax_experiments.commands import attack, onnx_flags, usage
from querax_experiments.data import datasets
from querax_experiments.data.text import read_number
from querax_experiments.papers import definitions, measures
from querax_experiments.report import curves, formats, gallery, wording
from querax_experiments.report.latex import to_latex
from querax_experiments.report.outcomes import Outcome, grouped, read_runs
from querax_experiments.runs.classifier import is_factory, load_classifier
from querax_experiments.runs.store import RunFolder

Shown = list[tuple[Outcome, flags.FlagValues]]  # Each with the flags of its run.

_OWN_FLAGS = ("runs", "show", "out")


def define_flags(values: flags.FlagValues) -> None:
    definitions.define_flags(values)
    flags.DEFINE_list("runs", [], "Do only these of the flagfile's runs.", flag_values=values)
    flags.DEFINE_boolean("show", False, "Print the flagfile, and run nothing.", flag_values=values)


def main(values: flags.FlagValues, arguments: list[str]) -> int:
    if not arguments:
        for name, path in definitions.shipped().items():
            print(f"{name:26}{definitions.title(path)}")
        return 0
    path = definitions.find(arguments[0])
    if values.show:
        lines = usage.with_flagfiles([f"--flagfile={path}"], keep_comments=True)
        print("\n".join(lines).replace("\n--run=", "\n\n--run="))
        return 0
    usage.require(values, arguments[1:], "out")
    given = [values[name] for name in values if values[name].present and name not in _OWN_FLAGS]
    runs = definitions.read_runs(path, [flag.serialize() for flag in given])
    if unknown := set(values.runs) - set(runs):
        raise flags.Error(f"{path.stem} has no run {min(unknown)!r}; it has {', '.join(runs)}")
    runs = {name: run for name, run in runs.items() if name in (values.runs or runs)}
    out, shard = Path(values.out), attack.find_shard(values)
    folders = {name: RunFolder(out / "runs" / name) for name in runs}
    _require_inputs(runs, folders)

    for name, run in runs.items():
        print(f"Run {name}")
        attack.execute(run, folders[name], *shard)
    shown = [(_as_asked(o, run), run) for n, run in runs.items() for o in read_runs([folders[n]])]
    title = definitions.title(path)
    files: dict[str, str | Figure] = {**_tables(title, shown), **_figures(title, shown)}
    formats.write(out, {path.stem + ending: content for ending, content in files.items()})
    if files:
        print("\nWrote", ", ".join(f"{out / path.stem}{ending}" for ending in files))
    return 0


def _require_inputs(runs: Mapping[str, flags.FlagValues], folders: Mapping[str, RunFolder]) -> None:
    """Finds every run's images and weights, so that the last run does not fail after days."""
    for images in dict.fromkeys(run.images for run in runs.values()):
        datasets.open_dataset(images)
    for name, run in runs.items():
        try:
            if run.model in querax_models.MODELS:
                querax_models.locate(run.model, run.weights)
            elif not (is_factory(run.model) or folders[name].exists):
                load_classifier(run.model, run.weights, onnx=onnx_flags.read(run))
        except (ValueError, OSError) as error:
            raise ValueError(f"the run {name}: {error}; --runs can leave it out") from error


def _as_asked(outcome: Outcome, run: flags.FlagValues) -> Outcome:
    """Names a job, and says where to read it, as its run's flags ask."""
    method = outcome.job.attack
    thresholds = usage.numbers(run, "thresholds", read_number)
    radius = outcome.job.attack_settings.get("radius")
    if method.split(":")[0] in ("square", "square_linf") and radius in thresholds:
        # Square has a job for each threshold, and they make one method.
        method, thresholds = re.sub(r":radius=[^:]*", "", method), [radius]
    budgets = usage.numbers(run, "budgets", int) or [outcome.budget]
    named = dataclasses.replace(
        outcome,
        task=run.panel,
        method=wording.with_surrogates(method, outcome.job.surrogates),
        model=run.model_name or (Path(run.weights).stem if run.weights else run.model),
        budgets=sorted({min(queries, outcome.budget) for queries in budgets}),
        unit=outcome.pixels if outcome.job.norm == "l0" else 1,
        drops_failures=run.failures == "dropped",
    )
    return dataclasses.replace(named, thresholds=list(filter(named.is_measured_at, thresholds)))


def _tables(title: str, shown: Shown) -> dict[str, str]:
    """Prints the tables, and returns their files by the endings of their names."""
    table = pd.DataFrame(row for outcome, run in shown for row in measures.rows(outcome, run.table))
    if table.empty:
        return {}
    readable = list(measures.readable(title, table))
    for wide in readable:
        print(f"\n{wide.to_text()}")
    return {".csv": formats.to_csv(table), ".tex": to_latex(readable)}


def _figures(title: str, shown: Shown) -> dict[str, Figure]:
    """Returns the curves and the gallery by the endings of their files' names."""
    kinds = {outcome.task: run.figure for outcome, run in shown}
    panels = grouped([outcome for outcome, _ in shown], "task")
    plots = [plot for name in panels for plot in curves.plots_of(panels[name], kinds[name])]
    galleries = [panels[name] for name in panels if "gallery" in kinds[name]]
    drawn = {"": curves.draw(title, plots)} if plots else {}
    drawn |= {"-gallery": gallery.draw(title, galleries)} if galleries else {}
    return {f"{name}.{suffix}": drawn[name] for name in drawn for suffix in ("pdf", "png")}
