"""usage: querax report RUN... [--out=FOLDER] [flags]

Says how robust the models of these runs are, and writes a web page, CSV, LaTeX and curves.
RUN is a run's folder, a folder of runs, or the --out of an experiment.
"""

import functools
from pathlib import Path

from absl import flags

from querax_experiments.commands import usage
from querax_experiments.data.text import read_number
from querax_experiments.report import document, grid, outcomes, remarks, wording


def define_flags(values: flags.FlagValues) -> None:
    listing = functools.partial(flags.DEFINE_list, flag_values=values)
    flags.DEFINE_string("out", None, "By default, `report` in the first run.", flag_values=values)
    listing("budgets", [], "The query counts to tabulate.")
    listing("l2_thresholds", [], "The L2 distances within which a result is a success.")
    listing("l0_thresholds", [], "The pixel counts within which a result is a success.")
    listing("linf_thresholds", [], "The same for L-infinity distances, such as 4/255.")
    flags.DEFINE_integer("gallery", 4, "Examples for each job.", lower_bound=0, flag_values=values)


def main(values: flags.FlagValues, arguments: list[str]) -> int:
    if not arguments:
        raise flags.Error("name the run folders: querax report RUN...")
    budgets = usage.numbers(values, "budgets", int)
    thresholds = {
        norm: usage.numbers(values, f"{norm}_thresholds", read_number)
        for norm in wording.DISTANCE_NAMES
    }
    folders = [folder for argument in arguments for folder in outcomes.find_runs(Path(argument))]
    finished = outcomes.read_runs(folders)
    if not finished:
        raise ValueError("no batch has finished yet, so there is nothing to report")
    shortest = min(outcome.budget for outcome in finished)
    if budgets and min(budgets) > shortest:
        raise flags.Error(f"--budgets are all beyond a run's budget of {shortest}")
    out = Path(values.out or Path(arguments[0], "report"))
    out.mkdir(parents=True, exist_ok=True)

    threats = grid.arrange(finished, budgets, thresholds)
    print(remarks.for_terminal(threats))
    for table in document.write(out, threats, values.gallery):
        print(f"\n{table.to_text()}")
    print(f"\nWrote {out / 'report.html'}, with the tables and curves beside it.")
    return 0
