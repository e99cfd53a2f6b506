"""What the speed benchmarks share: images, goals, the bare forward pass and a stopwatch."""

import resource
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from absl import flags
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Int, UInt8

import querax
import querax_models
import suites
from querax.eight_bit import LEVELS
from querax.models import as_model
from querax_experiments.data import folders
from querax_experiments.data.images import read_image
from querax_experiments.runs.classifier import top_labels

IMAGES = flags.DEFINE_string("images", None, "Any image folder. The default is under --shared.")
SECONDS = flags.DEFINE_float("seconds", 4, "About how long each timing lasts.")

Work = Callable[[int], int]  # From a budget for each image to the queries made.


class Workload(NamedTuple):
    """Model-labelled images, each with another of a different label."""

    name: str
    model: querax.JaxModel
    images: UInt8[np.ndarray, "images side side 3"]
    labels: Int[np.ndarray, " images"]
    others: UInt8[np.ndarray, "images side side 3"]
    other_labels: Int[np.ndarray, " images"]

    def problem(self, attack: querax.Attack, targeted: bool) -> dict[str, Any]:
        if not targeted:
            return {"goal": querax.untargeted(self.labels), "starts": None}
        goal = querax.targeted(self.other_labels, self.labels)
        return {"goal": goal, "starts": self.others if attack.needs_start else None}

    def run(
        self, attack: querax.Attack, budget: int, targeted: bool = False, **options: Any
    ) -> querax.Result:
        options = {"model": self.model, **self.problem(attack, targeted), **options}
        key = jax.random.key(0)
        return querax.run(
            attack, images=self.images, key=key, budget=budget, check=False, **options
        )


def load(name: str, count: int) -> Workload:
    """Reads so many images. A folder with too few is used again, shifted by a pixel."""
    side, model = querax_models.card(name).image_size, as_model(suites.load_model(name))
    default = Path(suites.SHARED.value, "data", "cifar10_test" if side == 32 else "imagenet")
    folder, wanted = Path(IMAGES.value or default), max(count, 4)
    files = np.random.default_rng(0).permutation(folders.list_images(folder))[:wanted]
    read = [read_image(folder / file, (side, side, 3)) for file in files]
    images = np.stack([np.roll(read[i % len(read)], i // len(read), 0) for i in range(wanted)])
    batches = np.resize(images, (-(-wanted // 4), 4, side, side, 3))
    labels = np.concatenate([top_labels(model, LEVELS[batch], 1)[:, 0] for batch in batches])
    others = [
        (i + np.argmax(np.roll(labels[:wanted], -i) != labels[i])) % wanted for i in range(count)
    ]
    return Workload(name, model, images[:count], labels[:count], images[others], labels[others])


def _repeat(whole: tuple[querax.JaxModel, int], images: jax.Array) -> jax.Array:
    """Loops on the device, which spares each pass its dispatch and its allocations."""
    model, calls = whole

    def again(_: jax.Array, images: jax.Array) -> jax.Array:
        # One value depends on the output, so that no pass can be left out.
        return images.at[:, 0, 0, 0].add(1e-30 * model(images).sum(axis=1))

    return jax.lax.fori_loop(0, calls, again, images)


class Forward:
    """The jitted model alone, with a batch split over the devices as a run splits it."""

    def __init__(self, workload: Workload) -> None:
        self.mesh = Mesh(np.array(jax.local_devices()[: len(workload.images)]), ("images",))
        self.split = NamedSharding(self.mesh, PartitionSpec("images"))
        self.model = jax.device_put(workload.model, NamedSharding(self.mesh, PartitionSpec()))
        self._images = jax.device_put(LEVELS[workload.images], self.split)
        # Flattening the model once keeps milliseconds of Python out of each call.
        self._leaves, structure = jax.tree.flatten(self.model)
        self._apply = self.jit(lambda leaves, images: structure.unflatten(leaves)(images))
        self._repeat = self.jit(_repeat)

    def jit(self, function: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
        """Compiles a function of something whole and something split."""
        specs = PartitionSpec(), PartitionSpec("images")
        sharded = jax.shard_map(
            function, mesh=self.mesh, in_specs=specs, out_specs=specs[1], check_vma=False
        )
        return jax.jit(sharded if self.mesh.size > 1 else function)

    def __call__(self, images: np.ndarray) -> np.ndarray:
        """Pads to the one compiled size, as a host model's function."""
        padded = (
            images if len(images) == len(self._images) else np.resize(images, self._images.shape)
        )
        output = self._apply(self._leaves, jax.device_put(padded, self.split))
        return np.asarray(output)[: len(images)]

    def work(self, calls: int) -> int:
        self._repeat((self.model, calls), self._images).block_until_ready()
        return calls * len(self._images)


def timed(work: Callable[[Any], Any], size: Any) -> tuple[Any, float]:
    started = time.perf_counter()
    return work(size), time.perf_counter() - started


def rate(work: Work, size: int) -> float:
    queries, seconds = timed(work, size)
    return queries / seconds


def size_for(work: Work, seconds: float) -> int:
    """Warms `work` up, and returns the size at which it lasts so long."""
    size = 1
    work(size)
    while (taken := timed(work, size)[1]) < seconds / 10:
        size *= 4
    return max(round(size * seconds / taken), 1)


def peak_megabytes() -> float:
    """Returns the most that the accelerator has held, or else this process."""
    if statistics := jax.local_devices()[0].memory_stats():
        return statistics["peak_bytes_in_use"] / 1e6
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e6
