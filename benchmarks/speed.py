"""The tables of timings. Each row is a function of a `Workload`, with a process to itself."""

import functools
import itertools
import multiprocessing
import os
import pkgutil
import resource
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import jax
import numpy as np
from huggingface_hub.constants import HF_HOME

import querax
import querax_models
from benchmarks import data
from benchmarks.tables import Row
from benchmarks.workload import Work, Workload, rate, timed
from querax_experiments.commands import process
from querax_experiments.data.images import to_png
from querax_experiments.report.outcomes import read_runs
from querax_experiments.runs.store import RunFolder

INTERFACES = ("run", "step", "host", "command", "incremental")
_PEERS = ("Pointwise", "HopSkipJump", "Square", "SquareLinf", "SimBA")
# The functions are named in text, so that only the tables that need PyTorch import it.
TABLES = {
    "throughput": "speed:throughput",
    "calls": "speed:calls",
    "own_work": "own_work:row",
    "ports": "originals:port",
    "peer_race": "peers:race",
    "peer_check": "peers:check",
    "against_pytorch": "against_pytorch:table",
}


def table(options: data.Options) -> Iterator[Row]:
    if options.table == "against_pytorch":  # Its rows share a process, to compile side by side.
        yield from _function(options)(options)
        return
    axes = [options.model or ["cifar10_resnet20"], options.limit or [8]]
    if options.table.startswith("peer"):
        axes.append(options.attack or _PEERS)
        if not set(axes[-1]) <= set(_PEERS):
            raise ValueError(f"for {options.table}, --attack is one of {', '.join(_PEERS)}")
    elif options.table != "ports":
        axes.append(options.attack or ["adaptive_gsbak", "adaptive_sparseevo"])
    if options.table == "throughput":
        axes.append(options.interface or ["run"])
    for cell in itertools.product(*axes):
        # In a shared process, a row would inherit compiled programs and the peak of memory.
        with ProcessPoolExecutor(
            1, multiprocessing.get_context("spawn"), process.split_cpu
        ) as pool:
            yield pool.submit(_row, options, *cell).result()


def _function(options: data.Options) -> Any:
    return pkgutil.resolve_name(f"benchmarks.{TABLES[options.table]}")


def _row(options: data.Options, model: str, images: int, *arguments: str) -> Row:
    row = _function(options)(Workload(options, model, images), *arguments)
    return {"Model": model, "Images": images} | row


def throughput(load: Workload, attack: str, interface: str) -> Row:
    """Times the bare model before and after the interface, since a machine's speed drifts."""
    seconds = load.options.seconds
    with tempfile.TemporaryDirectory() as home:
        work = _work(load, attack, interface, Path(home))
        (_, first), (few, later) = timed(work, 2), timed(work, 2)
        before = rate(load.bare, seconds / 3)
        budget = load.options.budget or max(round(before * seconds / len(load.images)), 12)
        queries, taken = timed(work, budget)
    if interface == "command":  # Its start-up has columns of its own.
        queries, taken = queries - few, taken - later
    bare = (before + rate(load.bare, seconds / 3)) / 2
    return {
        "Attack": attack,
        "Interface": interface,
        "Queries": queries,
        "Seconds": taken,
        "First start, s": first,
        "Later start, s": later,
        "Peak, MB": "-" if interface == "command" else _peak_bytes() / 1e6,
        "Bare, per second": bare,
        "Rate / bare": f"{queries / taken / bare:.2f}",
    }


def _work(load: Workload, text: str, interface: str, home: Path) -> Work:
    """Goals are targeted, which keeps the batch full, but for `Incremental`, whose gain varies."""
    if interface == "command":
        return _command(load, text, home)
    attack, model, targeted = data.load_attack(text), load.model, interface != "incremental"
    if interface == "step":
        return _step(load, attack)
    if interface != "run":
        model = querax.HostModel(load.forward) if targeted else querax_models.Incremental(model)
    run = functools.partial(load.run, attack, model=model, batch_size=load.batch_size)
    return lambda budget: int(run(budget, targeted).queries.sum())


def _step(load: Workload, attack: querax.Attack) -> Work:
    def solve(copied: tuple[Any, int], rows: Any) -> jax.Array:
        model, budget = copied
        states = jax.vmap(lambda k, i, g, s: querax.init(attack, k, i, g, budget, s))(*rows)
        advance = jax.vmap(lambda state: querax.step(attack, model, state)[0])
        return jax.lax.while_loop(lambda states: ~states.done.all(), advance, states).queries

    keys = jax.random.split(jax.random.key(0), len(load.images))
    rows = load.place((keys, load.images, *load.problem(attack, True).values()), "images")
    model, compiled = load.place(load.model), load.jit(solve)
    return lambda budget: int(compiled((model, budget), rows).sum())


def _command(load: Workload, attack: str, home: Path) -> Work:
    """Launches `querax attack`, with a cache of compiled programs that is empty at first."""
    for index, image in enumerate([*load.images, *load.others]):
        (home / f"{index}.png").write_bytes(to_png(image))
    sizes = {"limit": len(load.images), "batch_size": load.batch_size}
    flags = data.model_flags(load.options, load.name, images=home, **sizes)
    flags += data.attack_flags(attack)
    command = [sys.executable, "-m", "querax_experiments", "attack", "--goal=targeted", *flags]
    environment = os.environ | {"XDG_CACHE_HOME": str(home / ".cache"), "HF_HOME": HF_HOME}

    def work(budget: int) -> int:
        out = Path(tempfile.mkdtemp(prefix=".run", dir=home))  # Hidden from the list of images.
        subprocess.check_output([*command, f"--budget={budget}", f"--out={out}"], env=environment)
        return int(read_runs([RunFolder(out)])[0].rows.queries.sum())

    return work


def _peak_bytes() -> int:
    """Returns the most that the accelerator has held, or else this process."""
    if statistics := jax.local_devices()[0].memory_stats():
        return statistics["peak_bytes_in_use"]
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (
        1 if sys.platform == "darwin" else 1024
    )


def calls(load: Workload, attack: str) -> Row:
    """Counts what reaches a JAX model and a host model, with an untargeted goal."""
    jax_rows: list[int] = []
    host_rows: list[int] = []

    def on_device(model: Any, images: jax.Array) -> jax.Array:
        jax.debug.callback(functools.partial(jax_rows.append, len(images)))
        return model(images)

    def on_host(images: np.ndarray) -> np.ndarray:
        host_rows.append(len(images))
        return load.forward(images)

    budget, loaded = load.options.budget or 1000, data.load_attack(attack)
    device, host = (
        load.run(loaded, budget, False, model=model, batch_size=load.options.batch_size)
        for model in (querax.JaxModel(on_device, load.model), querax.HostModel(on_host))
    )
    return {
        "Attack": attack,
        "Stopped early": (device.queries < budget).sum(),
        "JAX rows / query": f"{sum(jax_rows) / device.queries.sum():.3f}",
        "Host queries": host.queries.sum(),
        "Host rows": sum(host_rows),
        "Host calls": len(host_rows),
    }
