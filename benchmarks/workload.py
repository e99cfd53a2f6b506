"""What a timing runs on: a model, images that it has labelled, and its bare forward pass."""

import functools
import math
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import querax
from benchmarks import data
from querax_experiments.data.folders import list_images
from querax_experiments.data.images import read_image

Work = Callable[[int], int]  # From a budget for each image to the queries made in all.


class Workload:
    """So many images. `others` has, for each, one with another label, as a target and start."""

    def __init__(self, options: data.Options, name: str, count: int) -> None:
        self.options, self.name = options, name
        self.model = data.load_model(name, data.local_weights(options, name))
        # The bare model takes a full batch, split over the devices as a run splits it.
        self.batch_size = options.batch_size or count * (options.width or 1)
        devices = jax.local_devices()[: math.gcd(count, self.batch_size, jax.device_count())]
        self.mesh = Mesh(np.array(devices), ("images",))
        self._leaves, self._structure = jax.tree.flatten(self.place(self.model))
        self._forward, self._repeat = self.jit(self._apply), self.jit(self._apply_repeatedly)

        folder, side = Path(data.image_folder(options, name)), data.image_size(options, name)
        files = np.random.default_rng(0).permutation(list_images(folder))[: max(count, 4)]
        read = [read_image(folder / file, (side, side, 3)) / np.float32(255) for file in files]
        # A folder with too few images is used again, shifted by a pixel.
        pool = np.stack([np.roll(read[i % len(read)], i // len(read), 0) for i in range(count + 4)])
        labels = self.forward(pool).argmax(axis=1)
        others = [
            (i + np.argmax(np.roll(labels, -i) != labels[i])) % len(pool) for i in range(count)
        ]
        self.images, self.labels = pool[:count], labels[:count]
        self.others, self.other_labels = pool[others], labels[others]
        self._batch = self.place(self._padded(self.images), "images")

    def problem(self, attack: querax.Attack, targeted: bool) -> dict[str, Any]:
        if not targeted:
            return {"goal": querax.untargeted(self.labels), "starts": None}
        goal = querax.targeted(self.other_labels, self.labels)
        return {"goal": goal, "starts": self.others if attack.needs_start else None}

    def run(self, attack: querax.Attack, budget: int, targeted: bool, **more: Any) -> querax.Result:
        more = {
            "model": self.model,
            "images": self.images,
            **self.problem(attack, targeted),
            **more,
        }
        if self.options.width:
            more["width"] = self.options.width
        return querax.run(attack, key=jax.random.key(0), budget=budget, check=False, **more)

    def place(self, arrays: Any, *split: str) -> Any:
        """Copies arrays to every device, or with "images", splits their rows among them."""
        return jax.device_put(arrays, NamedSharding(self.mesh, PartitionSpec(*split)))

    def jit(self, function: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
        """Compiles a function of something that is copied and something that is split."""
        specs = PartitionSpec(), PartitionSpec("images")
        return jax.jit(
            jax.shard_map(
                function, mesh=self.mesh, in_specs=specs, out_specs=specs[1], check_vma=False
            )
        )

    def forward(self, images: np.ndarray) -> np.ndarray:
        """Evaluates any number of images, in batches of the one compiled size."""
        batches = np.split(images, range(self.batch_size, len(images), self.batch_size))
        outputs = [self._forward(self._leaves, self._padded(batch)) for batch in batches]
        return np.concatenate(outputs)[: len(images)]

    def bare(self, calls: int) -> int:
        """The `Work` of the model alone. Its loop is on the device, as a run's is."""
        self._repeat((self._leaves, calls), self._batch).block_until_ready()
        return calls * self.batch_size

    def _padded(self, images: np.ndarray) -> np.ndarray:
        return images[np.arange(self.batch_size) % len(images)]

    def _apply(self, leaves: list[jax.Array], images: jax.Array) -> jax.Array:
        # Passing leaves keeps milliseconds of flattening out of each call.
        with jax.default_matmul_precision("highest"):
            return jax.tree.unflatten(self._structure, leaves)(images)

    def _apply_repeatedly(self, copied: tuple[Any, int], images: jax.Array) -> jax.Array:
        return repeated_passes(functools.partial(self._apply, copied[0]), copied[1], images)


def repeated_passes(
    model: Callable[[jax.Array], jax.Array], calls: int, images: jax.Array
) -> jax.Array:
    """Calls a model so often, in one loop on the device."""

    def again(_: jax.Array, images: jax.Array) -> jax.Array:
        # One value depends on the output, so that no pass can be left out.
        return images.at[:, 0, 0, 0].add(1e-30 * model(images).sum(axis=1))

    return jax.lax.fori_loop(0, calls, again, images)


def timed(function: Callable[..., Any], *arguments: Any) -> tuple[Any, float]:
    started = time.perf_counter()
    return function(*arguments), time.perf_counter() - started


def rate(work: Work, seconds: float) -> float:
    """Warms `work` up, and returns its queries per second over at least half so long."""
    size = 1
    work(size)
    while (taken := timed(work, size))[1] < seconds / 2:
        size *= 2
    return taken[0] / taken[1]
