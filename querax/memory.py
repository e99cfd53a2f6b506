"""How many rows the model sees at once, and how many images are stored together."""

import math
import os
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax

from querax.models import HostModel, Model

MAX_STATE_BYTES = 2 * 2**30

_BATCHES_PER_GROUP = 16


class _Capacity(NamedTuple):
    """So many images of 224x224, or as many pixels in at most so many smaller ones."""

    large_images: int
    most_images: int

    def of(self, image_shape: tuple[int, ...]) -> int:
        fitting = self.large_images * 224**2 // math.prod(image_shape[:2])
        return max(1, min(fitting, self.most_images))


# Throughput levels off at these batches. A group's checkpoint stays under 1 GB for a device.
_CORE_BATCH, _CORE_GROUP = _Capacity(4, 16), _Capacity(16, 256)
_ACCELERATOR_BATCH, _ACCELERATOR_GROUP = _Capacity(128, 1024), _Capacity(256, 4096)
_MOST_CORES = 16


def cores() -> int:
    """Returns the CPU cores that this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _capacity(core: _Capacity, accelerator: _Capacity, image_shape: tuple[int, ...]) -> int:
    if jax.default_backend() == "cpu":
        return core.of(image_shape) * min(cores(), _MOST_CORES)
    return accelerator.of(image_shape) * jax.local_device_count()


def default_batch_size(image_shape: tuple[int, ...]) -> int:
    """Returns the batch size that fills this process's devices with such images."""
    return _capacity(_CORE_BATCH, _ACCELERATOR_BATCH, image_shape)


def group_size(model: Model, images: int, batch_size: int, image_shape: tuple[int, ...]) -> int:
    """Returns how many of so many images a run stores together, to refill a batch's slots from.

    A host model is sent no rows for finished images, so it needs none to replace them.
    """
    if isinstance(model, HostModel):
        return batch_size * model.calls_in_flight
    if images <= batch_size:
        return batch_size
    most = min(
        _BATCHES_PER_GROUP * batch_size, _capacity(_CORE_GROUP, _ACCELERATOR_GROUP, image_shape)
    )
    groups = math.ceil(images / max(most, batch_size))
    return max(math.ceil(images / groups), batch_size)


def require_room(states: Any, devices: Sequence[Any]) -> None:
    """Raises if a batch of states, given by shape alone, is over the limit for its devices."""
    total = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(states))
    if total > MAX_STATE_BYTES * len(devices):
        raise ValueError(
            f"this batch needs at least {total / len(devices) / 2**30:.1f} GiB of attack state on "
            f"each device, and the limit is {MAX_STATE_BYTES / 2**30:g} GiB; lower batch_size"
        )


def require_room_for_images(batch_size: int, image_shape: tuple[int, ...]) -> None:
    """Raises, before any image is read, if even the sources and results would not fit."""
    images = jax.ShapeDtypeStruct((2, batch_size, *image_shape), "float32")
    require_room(images, jax.local_devices())
