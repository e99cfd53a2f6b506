"""Times one attack through each interface, against the bare forward pass."""

import contextlib
import functools
import io
import tempfile
from pathlib import Path
from typing import Any

import jax
import numpy as np
from absl import flags

import querax
import querax_models
import suites
import workload
from querax_experiments import cli
from querax_experiments.catalog import parse_attack
from querax_experiments.data.images import to_png
from querax_experiments.report import outcomes
from querax_experiments.runs.store import RunFolder
from workload import Forward, Work, Workload

INTERFACES = flags.DEFINE_list("interfaces", "run,step,host,command", "Which to time.")

_LEAST_BUDGET = 12


def _run(load: Workload, text: str, **options: Any) -> Work:
    options = {"targeted": True, "batch_size": len(load.images), **options}
    return lambda budget: int(load.run(parse_attack(text), budget, **options).queries.sum())


def _step(load: Workload, text: str, forward: Forward) -> Work:
    attack = parse_attack(text)
    problem = load.problem(attack, targeted=True)
    keys = jax.random.split(jax.random.key(0), len(load.images))
    rows = jax.device_put((keys, load.images, problem["goal"], problem["starts"]), forward.split)

    @forward.jit
    def solve(whole: tuple[Any, int], rows: Any) -> jax.Array:
        model, budget = whole
        states = jax.vmap(lambda k, i, g, s: querax.init(attack, k, i, g, budget, s))(*rows)
        advance = jax.vmap(functools.partial(querax.step, attack, model))
        return jax.lax.while_loop(lambda s: ~s.done.all(), lambda s: advance(s)[0], states).queries

    return lambda budget: int(np.sum(solve((forward.model, budget), rows)))


def command_line(load: Workload, folder: Path) -> list[str]:
    """Saves the images under `folder`, and returns the command that attacks them."""
    for index, image in enumerate(np.unique(np.concatenate([load.images, load.others]), axis=0)):
        (folder / f"{index}.png").write_bytes(to_png(image / 255))
    local = Path(suites.SHARED.value, "weights", f"{load.name}.safetensors")
    weights = querax_models.weights_file(load.name, local if local.exists() else None)
    sizes = (f"--{name}={len(load.images)}" for name in ("limit", "batch_size"))
    return ["attack", f"--model={load.name}", f"--weights={weights}", f"--images={folder}", *sizes]


def _command(load: Workload, text: str) -> Work:
    def work(budget: int) -> int:
        with tempfile.TemporaryDirectory() as images, tempfile.TemporaryDirectory() as out:
            own = f"--attack={text}", "--goal=targeted", f"--budget={budget}", f"--out={out}"
            with (
                contextlib.redirect_stdout(io.StringIO()),
                contextlib.redirect_stderr(log := io.StringIO()),
            ):
                status = cli.main([*command_line(load, Path(images)), *own, "--nocheck"])
            if status:
                raise RuntimeError(log.getvalue())
            return int(outcomes.read_runs([RunFolder(Path(out))])[0].rows.queries.sum())

    return work


class Timing:
    """Compiles everything for one row of the table. The goal is targeted, so slots stay full."""

    def __init__(self, model: str, images: int, attack: str) -> None:
        load = workload.load(model, images)
        self._forward = Forward(load)
        self._forward.work(1)
        run = _run(load, attack)
        first, again = (workload.timed(run, 2)[1] for _ in range(2))
        self._row = {
            "Model": model,
            "Images": images,
            "Attack": type(parse_attack(attack)).__name__,
            "Compile, s": f"{first - again:.0f}",
            "Peak, MB": f"{workload.peak_megabytes():.0f}",
        }
        makers = {
            "run": lambda: run,
            "step": lambda: _step(load, attack, self._forward),
            "host": lambda: _run(load, attack, model=querax.HostModel(self._forward)),
            "command": lambda: _command(load, attack),
        }
        unfit = {"host"} if parse_attack(attack).needs_gradient else set()
        self._works = {name: makers[name]() for name in INTERFACES.value if name not in unfit}
        for work in self._works.values():
            work(2)

    def measure(self) -> dict[str, Any]:
        """Times the bare model before and after each interface, since a machine's speed drifts."""
        budget = max(workload.size_for(self._forward.work, workload.SECONDS.value), _LEAST_BUDGET)
        time_bare = functools.partial(workload.rate, self._forward.work, budget // 3)
        bare, shares = [time_bare()], dict.fromkeys(INTERFACES.value, "-")
        for name, work in self._works.items():
            queries, seconds = workload.timed(work, budget)
            if name == "command":  # Loading, labelling and saving are timed as its start-up.
                few, start_up = workload.timed(work, 2)
                queries, seconds = queries - few, seconds - start_up
            bare.append(time_bare())
            shares[name] = f"{queries / seconds / np.mean(bare[-2:]):.2f}"
        return self._row | {"Bare, per second": f"{np.mean(bare):.0f}"} | shares


def row(model: str, images: int, attack: str) -> dict[str, Any]:
    return Timing(model, images, attack).measure()
