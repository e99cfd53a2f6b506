"""Measures throughput, wasted rows, scaling and start-up, and compares with PyTorch and peers."""

import functools
import importlib
import itertools
import multiprocessing
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
from absl import app, flags

import comparison
import interfaces
import querax
import querax_models
import suites
import workload
from querax_experiments.catalog import ATTACKS, parse_attack
from querax_experiments.commands import process

Row = dict[str, Any]
Measurement = Callable[[], Row]

_SMALL = "cifar10_resnet20"
_MAIN_ATTACKS = ["gsbak", "adaptive_gsbak", "sparseevo", "adaptive_sparseevo"]
# The baselines' default lengths are for 224x224.
_SMALL_SETTINGS = {"square": ":radius=0.6", "simba": ":step_size=0.05", "ppba": ":step_size=0.003"}

MODELS = flags.DEFINE_list("models", [], "In place of each table's own models.")
CHOSEN_ATTACKS = flags.DEFINE_list("attacks", [], "In place of each table's own attacks.")
SIZES = flags.DEFINE_list("sizes", [], "In place of each table's own numbers of images.")
BUDGET = flags.DEFINE_integer("budget", 1000, "For the tables `rows` and `incremental`.")


def _cells(models: list[str], sizes: list[int], attacks: list[str]) -> Iterator[tuple[Any, ...]]:
    chosen = MODELS.value or models, map(int, SIZES.value or sizes), CHOSEN_ATTACKS.value or attacks
    for model, size, attack in itertools.product(*chosen):
        yield model, size, attack + _SMALL_SETTINGS.get(attack, "") * (model == _SMALL)


def rows_per_query(model: str, images: int, text: str) -> Row:
    """Counts the rows that reach the model, with the default batch size and an untargeted goal."""
    load, attack, seen = workload.load(model, images), parse_attack(text), []

    def counting(network: querax.JaxModel, batch: jax.Array) -> jax.Array:
        jax.debug.callback(functools.partial(seen.append, batch.shape[0]))
        return network(batch)

    result = load.run(attack, BUDGET.value, model=querax.JaxModel(counting, load.model))
    return {
        "Attack": type(attack).__name__,
        "Images": images,
        "Stopped early": int((result.queries < BUDGET.value).sum()),
        "Rows / counted query": f"{sum(seen) / result.queries.sum():.3f}",
    }


def scaling(images: int, budget: int) -> Row:
    run = functools.partial(workload.load(_SMALL, images).run, parse_attack("adaptive_gsbak"))
    run(2)
    seconds, peak = workload.timed(run, budget)[1], workload.peak_megabytes()
    return {
        "Images": images,
        "Budget": budget,
        "Seconds": f"{seconds:.2f}",
        "Peak, MB": f"{peak:.0f}",
    }


def incremental(model: str, images: int, text: str) -> Row:
    load, attack, rates = workload.load(model, images), parse_attack(text), []
    for network in (load.model, querax_models.Incremental(suites.load_model(model))):

        def work(budget: int, network: Any = network) -> int:
            return int(load.run(attack, budget, model=network).queries.sum())

        compile_seconds = workload.timed(work, 2)[1]
        # The plain model costs the same for every query, so a short run times it.
        rates.append(workload.rate(work, BUDGET.value if rates else 30))
    return {
        "Model": model,
        "Images": images,
        "Attack": type(attack).__name__,
        "Budget": BUDGET.value,
        "Compile, s": f"{compile_seconds:.0f}",
        "Incremental / plain": f"{rates[1] / rates[0]:.2f}",
    }


def start_up(model: str, images: int, text: str) -> Row:
    """Times the command with a budget of 2, before and after it has cached its programs."""
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryDirectory() as home:
        arguments = interfaces.command_line(workload.load(model, images), Path(folder))
        command = [sys.executable, "-m", "querax_experiments", *arguments, f"--attack={text}"]

        def launch(run: str) -> None:
            own, environment = ["--budget=2", f"--out={home}/{run}"], {"XDG_CACHE_HOME": home}
            subprocess.run(
                command + own, env=os.environ | environment, check=True, capture_output=True
            )

        seconds = {
            f"{run}, s": f"{workload.timed(launch, run)[1]:.0f}" for run in ("First", "Later")
        }
    return {"Model": model, "Attack": type(parse_attack(text)).__name__} | seconds


def _with_pytorch(name: str, *arguments: Any) -> Row:
    return getattr(importlib.import_module("against_pytorch"), name)(*arguments)


def _tables() -> dict[str, list[Measurement]]:
    def each(measure: Callable[..., Row], cells: Any) -> list[Measurement]:
        return [functools.partial(measure, *cell) for cell in dict.fromkeys(cells)]

    every_attack = _cells([_SMALL, "resnet18"], [1, 8, 64], list(ATTACKS))
    main_attacks = _cells(["resnet50", "vit_b16"], [1, 8, 64], _MAIN_ATTACKS)
    ports = [_SMALL, "resnet18", "resnet50", "vgg16", "inception_v3", "vit_b16"]
    peers = ["Foolbox Pointwise", "Foolbox HopSkipJump", "ART Square", "ART SimBA"]
    convolutional = ["resnet18", "resnet50", "vgg16"]
    return {
        "interfaces": each(interfaces.row, [*every_attack, *main_attacks]),
        "rows": each(rows_per_query, _cells([_SMALL], [100], list(ATTACKS))),
        "scaling": each(scaling, [(32, 150), (320, 150), (32, 1500)]),
        "incremental": each(incremental, _cells(convolutional, [2], _MAIN_ATTACKS[1::2])),
        "start_up": each(start_up, _cells(["resnet18"], [8], ["adaptive_gsbak"])),
        "ports": each(_with_pytorch, [("port", *cell[:2]) for cell in _cells(ports, [8], [""])]),
        "peers": each(_with_pytorch, [("peer", name) for name in peers]),
    }


def _alone(arguments: list[str], measure: Measurement) -> Row:
    flags.FLAGS(arguments)
    process.split_cpu()
    return measure()


def main(arguments: list[str]) -> None:
    """Prints the tables that `arguments` name, or all. Each row has a process to itself."""
    tables = _tables()
    if unknown := set(arguments[1:]) - set(tables):
        raise app.UsageError(f"there is no table {min(unknown)!r}; choose from {', '.join(tables)}")
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        for name in arguments[1:] or tables:
            comparison.print_table(pool.imap(functools.partial(_alone, sys.argv), tables[name]))


if __name__ == "__main__":
    app.run(main)
