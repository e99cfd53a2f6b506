"""Measures counted queries per second, as a share of the bare jitted forward pass."""

import functools
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from absl import app, flags

import comparison
import querax
import suites
from gsbak_jax import AdaptiveGSBAK
from querax.checks import forward
from querax.eight_bit import LEVELS
from querax.models import as_model
from sparseevo_jax import AdaptiveSparseEvo, SparseEvo

SECONDS = flags.DEFINE_float("seconds", 8, "About how long to time each attack.")
INTERFACES = flags.DEFINE_list("interfaces", "run", "Any of run, step and host.")
SIZES = flags.DEFINE_list("sizes", "resnet20:32,resnet18:8", "Each a model and a batch size.")


def rate(work: Callable[[], int]) -> float:
    started = time.perf_counter()
    return work() / (time.perf_counter() - started)


def bare(model: querax.JaxModel, images: jax.Array, calls: int) -> int:
    jax.block_until_ready([forward(model, images) for _ in range(calls)])
    return calls * len(images)


@functools.partial(jax.jit, static_argnames="attack")
def own_loop(attack: querax.Attack, model: Any, images: Any, goal: Any, budget: int) -> jax.Array:
    def solve(key: jax.Array, image: jax.Array, goal: querax.Goal) -> jax.Array:
        state = querax.init(attack, key, image, goal, budget)
        advance = functools.partial(querax.step, attack, model)
        return jax.lax.while_loop(lambda s: ~s.done, lambda s: advance(s)[0], state).queries

    return jax.vmap(solve)(jax.random.split(jax.random.key(0), len(images)), images, goal)


def attacked(
    interface: str, attack: querax.Attack, model: Any, images: Any, goal: Any, budget: int
) -> int:
    """Returns the queries that a run counted."""
    if interface == "step":
        return int(own_loop(attack, model, images, goal, budget).sum())
    if interface == "host":
        model = querax.HostModel(functools.partial(padded_forward, model, len(images)))
    options = {"key": jax.random.key(0), "batch_size": len(images), "check": False}
    return int(querax.run(attack, model, images, goal, budget=budget, **options).queries.sum())


def padded_forward(model: querax.JaxModel, size: int, images: np.ndarray) -> np.ndarray:
    """Keeps one batch size, so that finished images cause no compilation."""
    padded = np.resize(images, (size, *images.shape[1:])) if len(images) < size else images
    return np.asarray(forward(model, padded))[: len(images)]


def main(_: list[str]) -> None:
    rows = []
    for name, size in (item.split(":") for item in SIZES.value):
        suite = suites.load_suites(f"gsbak_{name}_untargeted_k1")[0]
        cases = np.arange(int(size)) % len(suite.images)
        model, images = as_model(suites.load_model(suite.model)), LEVELS[suite.images[cases]]
        goal = querax.untargeted(suite.goal.labels[cases])
        on_device = jax.device_put(images)
        bare(model, on_device, 2)
        budget = round(
            SECONDS.value * rate(functools.partial(bare, model, on_device, 5)) / len(images)
        )
        time_bare = functools.partial(
            rate, functools.partial(bare, model, on_device, budget // 4 + 1)
        )
        for attack in (suite.published_attack, AdaptiveGSBAK(), SparseEvo(), AdaptiveSparseEvo()):
            row = {"Model": suite.model, "Images": len(images), "Attack": type(attack).__name__}
            for interface in INTERFACES.value:
                work = functools.partial(attacked, interface, attack, model, images, goal)
                work(2)  # Compiles.
                before, counted, after = (
                    time_bare(),
                    rate(functools.partial(work, budget)),
                    time_bare(),
                )
                row["Bare, per second"] = f"{(before + after) / 2:.0f}"
                row[f"`{interface}` / bare"] = f"{2 * counted / (before + after):.2f}"
            rows.append(row)
    comparison.print_table(rows)


if __name__ == "__main__":
    app.run(main)
