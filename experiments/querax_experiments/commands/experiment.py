"""usage: querax experiment [NAME --out=FOLDER] [flags]

Reruns a table or figure of the papers. With no NAME, it lists them. NAME may also be a
flagfile of yours. Flags override the flagfile in every run, so --limit, --budget and --k
shrink an experiment, and --images and --model move it. Repeat the command to resume.
"""

import collections
from collections.abc import Mapping
from pathlib import Path

import matplotlib
import pandas as pd
from absl import flags

import querax_models
from querax_experiments.commands import attack, usage
from querax_experiments.data import datasets
from querax_experiments.papers import definitions, figures, measures
from querax_experiments.papers.series import Series
from querax_experiments.report import curves, formats, outcomes
from querax_experiments.runs.classifier import is_factory
from querax_experiments.runs.store import RunFolder

Shown = list[tuple[Series, flags.FlagValues]]  # Each with the flags of its run.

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
        print(path.read_text(encoding="utf-8-sig"), end="")
        return 0
    usage.require(values, arguments[1:], "out")
    given = [values[name] for name in values if values[name].present and name not in _OWN_FLAGS]
    runs = definitions.read_runs(path, [flag.serialize() for flag in given])
    if unknown := set(values.runs) - set(runs):
        raise flags.Error(f"{path.stem} has no run {min(unknown)!r}; it has {', '.join(runs)}")
    runs = {name: run for name, run in runs.items() if name in (values.runs or runs)}
    _require_inputs(runs)

    out, shard = Path(values.out), attack.find_shard(values)
    folders = {name: RunFolder(out / "runs" / name) for name in runs}
    for name, run in runs.items():
        print(f"Run {name}")
        attack.execute(run, folders[name], *shard)
    shown = [(series, run) for name, run in runs.items() for series in _series(run, folders[name])]
    title, stem = definitions.title(path), out / path.stem
    if written := _write_tables(shown, title, stem) + _write_figures(shown, title, stem):
        print("\nWrote", ", ".join(written))
    return 0


def _require_inputs(runs: Mapping[str, flags.FlagValues]) -> None:
    """Finds every run's images and weights, so that the last run does not fail after days."""
    for images in dict.fromkeys(run.images for run in runs.values()):
        datasets.open_dataset(images)
    for name, run in runs.items():
        try:
            if not is_factory(run.model):
                querax_models.locate(run.model, run.weights)
        except (ValueError, OSError) as error:
            raise ValueError(f"the run {name}: {error}; --runs can leave it out") from error


def _series(run: flags.FlagValues, folder: RunFolder) -> list[Series]:
    model = Path(run.weights).stem if run.weights else run.model
    grid = usage.numbers(run, "budgets", int), usage.numbers(run, "thresholds", float)
    return [Series(run.panel, model, outcome, *grid) for outcome in outcomes.read_runs([folder])]


def _write_tables(shown: Shown, title: str, stem: Path) -> list[str]:
    table = pd.DataFrame(row for series, run in shown for row in measures.rows(series, run.table))
    if table.empty:
        return []
    readable = measures.readable(table)
    print(f"\n{title} Intervals are 95%.")
    for caption, wide in readable.items():
        print(f"\n{caption}\n{formats.to_text(wide)}")
    latex = (formats.to_latex(wide, f"{title} {caption}.") for caption, wide in readable.items())
    texts = {f"{stem}.csv": formats.to_csv(table), f"{stem}.tex": "\n".join(latex)}
    for file, text in texts.items():
        Path(file).write_text(text, encoding="utf-8", errors="backslashreplace", newline="")
    return list(texts)


def _write_figures(shown: Shown, title: str, stem: Path) -> list[str]:
    by_name = collections.defaultdict[str, list[Series]](list)
    for series, _ in shown:
        by_name[series.panel].append(series)
    kinds = {series.panel: run.figure for series, run in shown}
    panels = [(panel, kinds[name]) for name, panel in by_name.items()]
    written = []
    with matplotlib.rc_context(curves.STYLE):
        galleries = [panel for panel, its_kinds in panels if "gallery" in its_kinds]
        drawn = {"": figures.draw_curves(panels), "-gallery": figures.draw_gallery(galleries)}
        for ending, figure in drawn.items():
            if figure is not None:
                figure.suptitle(title)
                for file in (f"{stem}{ending}.pdf", f"{stem}{ending}.png"):
                    figure.savefig(file)
                    written.append(file)
    return written
