"""What an attack and the driver cost by themselves, against a model that costs nothing."""

import tempfile
from collections.abc import Callable
from pathlib import Path

import jax
import jax.numpy as jnp

import querax
from benchmarks import data
from benchmarks.tables import Row
from benchmarks.workload import Workload, rate, timed
from querax import loop


def few_pixels(_: None, images: jax.Array) -> jax.Array:
    """Takes the first values of an image for the logits of ten classes."""
    return images.reshape(len(images), -1)[:, :10]


def row(load: Workload, text: str) -> Row:
    """Times the steps of one full batch on one device, and counts their kernels and bytes."""
    attack, model = data.load_attack(text), querax.JaxModel(few_pixels)
    images, steps = jnp.asarray(load.images), min(load.options.budget or 200, loop.LONGEST_CHUNK)
    # Class 0 leads in the source, and class 1 in the start.
    sources, starts = (
        each.reshape(len(each), -1).at[:, :10].set(jnp.eye(10)[leader] / 2).reshape(each.shape)
        for leader, each in enumerate([images, 1 - images])
    )

    def first_state(key: jax.Array, source: jax.Array, start: jax.Array) -> querax.State:
        goal = querax.targeted(1, 0)
        return querax.init(attack, key, source, goal, steps, start if attack.needs_start else None)

    keys = jax.random.split(jax.random.key(0), len(images))
    states = jax.jit(jax.vmap(first_state))(keys, sources, starts)
    chunk = jax.jit(lambda states: loop.run_chunk(attack, model, states, steps)[0].queries)
    program = chunk.lower(states).compile()

    def run() -> int:
        return int(program(states).max())

    kernels = _count_kernels(run)
    made, seconds = timed(run)
    scratch = program.memory_analysis().temp_size_in_bytes  # type: ignore[union-attr]
    return {
        "Attack": text,
        "Steps": made,
        "Step, ms": 1000 * seconds / made,
        "In passes": seconds / made * _passes_per_second(images, load.options.seconds / 4),
        "Kernels in a step": kernels / made,
        "Memory, in batches": scratch / images.nbytes,
    }


def _count_kernels(run: Callable[[], object]) -> int:
    """Counts the operations that a device really executes, since most of a step is skipped."""
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder):
            run()
        (file,) = Path(folder).rglob("*.xplane.pb")
        planes = jax.profiler.ProfileData.from_file(str(file)).planes
        events = (event for plane in planes for line in plane.lines for event in line.events)
        return sum("hlo_op" in dict(event.stats) for event in events)


def _passes_per_second(images: jax.Array, seconds: float) -> float:
    """A pass reads every value of the batch and writes it."""
    flip = jax.jit(lambda times, x: jax.lax.fori_loop(0, times, lambda _, x: 1 - x, x))

    def work(times: int) -> int:
        flip(times, images).block_until_ready()
        return times

    return rate(work, seconds)
