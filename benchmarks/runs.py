"""Runs `querax attack` into the run store, and reads the distances back."""

import contextlib
import functools
import hashlib
import importlib.metadata
import importlib.util
import json
import re
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import jax
import pandas as pd

from benchmarks.data import Options, attack_flags
from benchmarks.ratios import Curves, to_curves
from querax_experiments import cli
from querax_experiments.report.outcomes import Outcome, read_runs
from querax_experiments.runs.store import RunFolder, parse_labels

_PACKAGES = ("querax", "gsbak_jax", "sparseevo_jax", "querax_models", "querax_experiments")
_LIBRARIES = ("jax", "jaxlib", "flax", "numpy", "pillow")


class Case(NamedTuple):
    """An image with a fixed goal. `image` and `start` are paths within the image folder."""

    image: str
    label: int
    targets: list[int]
    start: str | None


def measure(options: Options, attack: str, flags: list[str], cases: Sequence[Case]) -> Curves:
    """Runs or resumes an attack with each seed, on `cases` or else on what `flags` choose.

    `attack` is the text of `--attack`, followed by any flags that only this attack gets.
    """
    own_flags = attack_flags(attack)
    flags = [*flags, *options.passed_on, *own_flags]
    name = re.sub(r"\W+", "-", own_flags[0].removeprefix("--attack="))[:60]
    folder = options.store / code_hash(flags) / f"{name}-{_hash([flags, cases])}"
    print(f"{attack}: {folder}", file=sys.stderr)
    curves = []
    for seed in range(options.seeds):
        outcome = _run_cases([*flags, f"--seed={seed}"], cases, folder / f"seed{seed}")
        images = [image.removeprefix("./") for image in outcome.rows.image]
        curves.append(to_curves(outcome.history, images, outcome.budget, seed))
    return pd.concat(curves).rename_axis(columns=outcome.job.norm)


def _run(flags: list[str], out: Path) -> Outcome:
    with contextlib.redirect_stdout(None):  # The standard output is for the table.
        if status := cli.main(["attack", *flags, f"--out={out}"]):
            sys.exit(status)  # The command has said why.
    outcome, *others = read_runs([RunFolder(out)])
    if others:
        raise ValueError("give each measurement one attack, one goal and one K")
    return outcome


def _run_cases(flags: list[str], cases: Sequence[Case], out: Path) -> Outcome:
    if not cases:
        return _run(flags, out)
    labels = {case.start: case.targets[0] for case in cases if case.start}
    labels |= {case.image: case.label for case in cases}
    with tempfile.TemporaryDirectory() as scratch:
        table = Path(scratch, "labels.csv")
        pd.DataFrame(labels.items(), columns=["image", "label"]).to_csv(table, index=False)
        flags = [*flags, f"--labels={table}"]
        if cases[0].targets and not cases[0].start:
            flags.append("--target_choice=random")  # It reads each source's `candidates`.
        if cases[0].targets and not RunFolder(out).exists:
            _plan_targets(flags, cases, Path(scratch, "plan"), out)
        outcome = _run(flags, out)
    wanted = {f"./{case.image}": case for case in cases}
    for row in outcome.rows.itertuples():
        case = wanted[row.image]
        if parse_labels(row.targets) != case.targets or row.start not in ("", f"./{case.start}"):
            raise ValueError(f"{out} gave {case.image} other targets or another start than asked")
    return outcome


def _plan_targets(flags: list[str], cases: Sequence[Case], scratch: Path, out: Path) -> None:
    """Saves a `run.json` for the command to resume, since no flag gives each image its own goal.

    The command plans a run of one query, whose list of images is then rewritten. It takes an
    image's targets and start from the next image in that list, so each start goes there.
    """
    _run([*flags, "--budget=1"], scratch)
    plan = json.loads((scratch / "run.json").read_bytes())
    idle = {source["file"]: source | {"attacked": False} for source in plan["sources"]}
    wanted, plan["sources"] = {case.image: case for case in cases}, []
    for file, source in idle.items():
        if case := wanted.get(file):
            source = source | {"attacked": True, "candidates": case.targets}
        plan["sources"] += [source, idle[case.start]] if case and case.start else [source]
    plan["settings"]["budget"] = int(re.findall(r"--budget=(\d+)", " ".join(flags))[-1])
    plan["jobs"][0]["images"] = len(cases)
    out.mkdir(parents=True, exist_ok=True)
    (out / "run.json").write_text(json.dumps(plan, indent=1), encoding="utf-8")


def code_hash(flags: list[str]) -> str:
    """Identifies the code of a run, that of any `package.module:name` in its flags included."""
    named = re.findall(r"[=,]([A-Za-z_]\w*)[\w.]*:", " ".join(flags))
    sources = [source for name in (__name__, *_PACKAGES, *named) for source in _sources(name)]
    versions = [importlib.metadata.version(library) for library in _LIBRARIES]
    return _hash([sources, versions, jax.devices()[0].device_kind, jax.device_count()])


@functools.cache  # A process keeps the code that it imported, even if the files are edited.
def _sources(module: str) -> list[bytes]:
    if (spec := importlib.util.find_spec(module)) is None:
        return []
    folders = spec.submodule_search_locations or []
    files = [file for folder in folders for file in sorted(Path(folder).rglob("*.py"))]
    return [file.read_bytes() for file in files or [Path(str(spec.origin))]]


def _hash(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:12]
