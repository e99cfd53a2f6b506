"""What a table of distances attacks: the authors' cases, or any model and image folder."""

import itertools
import json
import re
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from benchmarks import data, runs
from benchmarks.ratios import Curves


class Problem(NamedTuple):
    """A model, images and a goal, as flags of `querax attack`. Only a suite has the last three.

    A suite is one file of results of the authors' code.
    """

    name: str
    flags: list[str]
    cases: tuple[runs.Case, ...] = ()
    published: str = ""  # Our version of the authors' attack, as `--attack` spells it.
    authors: Curves | None = None  # Their one run, repeated for each of our seeds.


def load(options: data.Options) -> list[Problem]:
    limits = options.limit or [None]
    if options.model:
        budget = options.budget or 2000
        return [
            Problem(model, data.model_flags(options, model, limit=limit, budget=budget))
            for model, limit in itertools.product(options.model, limits)
        ]
    files = [f for f in options.reference.glob("*.json") if re.search(options.suites, f.stem)]
    if not files:
        raise ValueError(f"no file in {options.reference} matches {options.suites!r}")
    return [_suite(options, file, limit) for file in sorted(files) for limit in limits]


def _suite(options: data.Options, file: Path, limit: int | None) -> Problem:
    content = json.loads(file.read_text(encoding="utf-8"))
    model = content["model"].removeprefix("timm/").removesuffix(".tv_in1k")
    side, budget = data.image_size(options, model), options.budget or content["queries"][-1]
    flags = data.model_flags(
        options, model, image_size=side, budget=budget, goal=content["goal"], k=content["k"]
    )
    folder, rows = Path(data.image_folder(options, model)), content["cases"][:limit]
    paths = {path.name: path.relative_to(folder).as_posix() for path in folder.glob("*/*")}
    if missing := {row.get(role) for row in rows for role in ("image", "start")} - {None, *paths}:
        raise ValueError(f"no class folder of {folder} has {min(missing)}; see --data")
    cases = tuple(
        runs.Case(
            paths[row["image"]], row["label"], row["targets"] or [], paths.get(row.get("start"))
        )
        for row in rows
    )
    images = [case.image for case in cases]
    table = pd.DataFrame([row["distance"] for row in rows], images, content["queries"], float)
    # Before its first success, GSBA^K's code reports nothing, and SparseEvo's every pixel.
    if content["attack"] == "gsbak":
        published = f"gsbak:reduction_factor={content['reduction_factor']}"
        table = table.fillna(np.inf).rename_axis(columns="l2")
    else:
        published, table = "sparseevo", table.replace(side**2, np.inf).rename_axis(columns="l0")
    authors = pd.concat(dict.fromkeys(range(options.seeds), table), names=["seed", "image"])
    return Problem(file.stem, flags, cases, published, authors)
