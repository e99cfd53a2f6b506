"""Reads an experiment's flagfile into the flags of each of its runs.

Flags before the first `--run=NAME` hold for all runs, and those after one for that run.
"""

import functools
import re
from collections.abc import Sequence
from pathlib import Path

from absl import flags

from querax_experiments.commands import attack, usage
from querax_experiments.data.text import read_lines, read_number
from querax_experiments.papers import measures

_FIGURES = ("success_by_queries", "distance_by_queries", "success_by_threshold", "gallery")


def shipped() -> dict[str, Path]:
    """Returns the papers' flagfiles by name, with table 2 before table 10."""

    def order(path: Path) -> str:
        return re.sub(r"\d+", lambda number: number[0].zfill(2), path.stem)

    return {path.stem: path for path in sorted(usage.SHIPPED_FLAGFILES.glob("*.flags"), key=order)}


def find(name: str) -> Path:
    if not (path := shipped().get(name, Path(name))).is_file():
        raise flags.Error(f"{name!r} is no experiment or flagfile; `querax experiment` lists them")
    return path


def title(path: Path) -> str:
    """Returns the comment on a flagfile's first line, or else its name."""
    first = read_lines(path)[0].strip()
    return first.lstrip("# ") if first.startswith("#") else path.stem


def define_flags(values: flags.FlagValues) -> None:
    """Defines the flags of one run."""
    attack.define_flags(values)
    listing = functools.partial(flags.DEFINE_list, flag_values=values)
    listing("add_attack", [], "Attacks to run beside the paper's, such as adaptive_gsbak.")
    listing("budgets", [], "The query counts to tabulate. The default is --budget.")
    listing("thresholds", [], "The distances, or shares of the pixels, that count as success.")
    listing("table", "median", f"Any of {', '.join(measures.MEASURES)}.")
    listing("figure", [], f"Any of {', '.join(_FIGURES)}.")
    about_failures = "How medians and means treat an image that was not fooled."
    flags.DEFINE_enum(
        "failures", "infinite", ["infinite", "dropped"], about_failures, flag_values=values
    )
    flags.DEFINE_string("panel", None, "Runs that share it are shown together.", flag_values=values)


def read_runs(path: Path, overrides: Sequence[str] = ()) -> dict[str, flags.FlagValues]:
    """Returns each run's flags by its name, checked as far as they can be without any data."""
    shared: list[str] = []
    own: dict[str, list[str]] = {}
    current = shared
    for argument in usage.with_flagfiles([f"--flagfile={path}"]):
        flag, _, name = argument.partition("=")
        if flag != "--run":
            current.append(argument)
        elif name in own or not re.fullmatch(r"\w[\w.-]*", name):
            raise flags.Error(f"{path}: --run={name} needs a new name of letters, digits and _.-")
        else:
            current = own[name] = []
    # The flagfile's weights would not fit another model.
    reset = ["--weights="] * any(override.startswith("--model=") for override in overrides)
    return {
        name: _parse(name, [*shared, *arguments, *reset, *overrides])
        for name, arguments in (own or {path.stem: []}).items()
    }


def _parse(name: str, arguments: list[str]) -> flags.FlagValues:
    values = usage.new_flags(define_flags)
    usage.require(values, values(["querax", *arguments])[1:], "model", "images")
    values["attack"].value = values.attack + values.add_attack
    values["weights"].value, values["panel"].value = values.weights or None, values.panel or name
    attack.sweep(values)
    usage.numbers(values, "budgets", int)
    for flag, known in (("table", measures.MEASURES), ("figure", _FIGURES)):
        if unknown := set(getattr(values, flag)) - set(known):
            raise flags.Error(f"--{flag} takes any of {', '.join(known)}, not {min(unknown)}")
    wanted = {*values.table, *values.figure} & {*measures.RATES, "success_by_queries"}
    if not usage.numbers(values, "thresholds", read_number) and wanted:
        raise flags.Error(f"{min(wanted)} needs --thresholds")
    return values
