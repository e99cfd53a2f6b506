"""The table of querax's rates beside PyTorch's, in each precision. It is meant for a GPU."""

import dataclasses
import functools
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch

import querax
import querax_models
from benchmarks import data, originals
from benchmarks.own_work import few_pixels
from benchmarks.tables import Row
from benchmarks.workload import Work, rate, repeated_passes, timed
from gsbak_jax import AdaptiveGSBAK
from querax.checks import evaluate
from querax.models import JaxModel, as_model
from querax.precision import Precision
from querax.types import Batch
from querax_models import registry
from querax_models.random_weights import RandomCheckpoint

_MODELS, _IMAGES, _BUDGET = ("resnet18", "resnet50"), 128, 1000


def table(options: data.Options) -> Iterator[Row]:
    """Returns the queries per second of each way to call each model."""
    names = options.model or _MODELS
    with ThreadPoolExecutor() as pool:
        works = {name: _works(options, name) for name in names}
        # Compiling takes most of the time, so JAX's programs compile side by side, and beside
        # PyTorch's. Nothing is timed until all are ready.
        ready = [pool.submit(w, 2) for ours, _ in works.values() for w in ours.values()]
        for _, theirs in works.values():
            for work in theirs.values():
                work(2)
        for future in ready:
            future.result()

    def measure(row: str, work: Work) -> float:
        if row.startswith("Bare"):
            return rate(work, options.seconds / 2)
        queries, seconds = timed(work, options.budget or _BUDGET)
        return queries / seconds

    columns = {name: ours | theirs for name, (ours, theirs) in works.items()}
    for row in columns[names[0]]:
        yield {"Queries per second": row} | {n: measure(row, columns[n][row]) for n in names}


def _works(options: data.Options, name: str) -> tuple[dict[str, Work], dict[str, Work]]:
    """Returns the rows that use JAX alone, and those that use PyTorch."""
    side, (count, *_) = data.image_size(options, name), options.limit or [_IMAGES]
    images = np.random.default_rng(0).random((count, side, side, 3), np.float32)
    port, module = as_model(_port(options, name)), originals.architecture(name)
    assert isinstance(port, JaxModel)
    tf32 = dataclasses.replace(port, matmul_precision="tensorfloat32")
    ours = {
        "querax.run, fast": _attack(port, images, "fast"),
        "querax.run, fast, one image": _attack(port, images[:1], "fast"),
        "querax.run, highest": _attack(port, images, "highest"),
        "querax.run, a model that costs nothing": _attack(JaxModel(few_pixels), images, "highest"),
        "Bare port, float32": _bare(port, images),
        "Bare port, TF32": _bare(tf32, images),
        "Bare port, float16": _bare(port.fast(), images),
    }
    theirs = {
        "querax.run, TorchModel": _attack(querax.TorchModel(module), images, "highest"),
        "Bare PyTorch, as it comes": _bare_pytorch(module, images, autocast=False),
        "Bare PyTorch, autocast": _bare_pytorch(module, images, autocast=True),
        "Bare PyTorch, autocast and torch.compile": _bare_pytorch(
            torch.compile(module), images, autocast=True
        ),
    }
    return ours, theirs


def _port(options: data.Options, name: str) -> Any:
    try:
        return querax_models.load(name, data.local_weights(options, name))
    except (OSError, ValueError) as error:
        print(f"{name} gets random weights: {error}", file=sys.stderr)
        return registry.build(querax_models.card(name), RandomCheckpoint())


def _attack(model: Any, images: Batch, precision: Precision) -> Work:
    """Aims each image at its least likely class, so that none finishes early."""

    @functools.cache
    def goal() -> querax.Goal:
        return querax.targeted(evaluate(model, images).argmin(axis=1))

    def work(budget: int) -> int:
        options: Any = {"budget": budget, "precision": precision, "devices": jax.devices()[:1]}
        result = querax.run(
            AdaptiveGSBAK(), model, images, goal(), key=jax.random.key(0), check=False, **options
        )
        return int(result.queries.sum())

    return work


def _bare(model: JaxModel, images: Batch) -> Work:
    batch, passes = jnp.asarray(images), jax.jit(repeated_passes)
    return lambda calls: calls * len(passes(model, calls, batch).block_until_ready())


def _bare_pytorch(module: Callable[..., torch.Tensor], images: Batch, autocast: bool) -> Work:
    batch = originals.to_tensor(images)

    def work(calls: int) -> int:
        with torch.inference_mode(), torch.autocast(originals.DEVICE, enabled=autocast):
            # Each answer is read before the next call, as an attack's loop must.
            return sum(len(module(batch).cpu()) for _ in range(calls))

    return work
