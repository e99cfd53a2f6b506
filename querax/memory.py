"""How many rows the model sees at once, and how many images are stored together."""

import math
import os
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax

from querax.models import HostModel, Model

_UNREPORTED_BYTES = 8 * 2**30  # For a device that does not report its memory, as a CPU does not.
_AMPLE_BYTES = 10 * 2**30  # An accelerator with less gets smaller batches.
# The rest of a device's memory is left for the model, and for copies of the states.
_STATE_SHARE = 1 / 4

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
# With more rows than this for each core, a network's features no longer fit a CPU's caches.
_PIECE_ROWS, _PIECE_PIXELS = 4, 4 * 32**2


def cores() -> int:
    """Returns the CPU cores that this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def devices_of(model: Model, devices: Sequence[Any] | None = None) -> list[Any]:
    """Returns those of the `devices`, by default all local ones, that a run on this model uses."""
    devices = jax.local_devices() if devices is None else list(devices)
    return devices[:1] if isinstance(model, HostModel) else devices


def _device_bytes(device: Any) -> int:
    """Returns the memory that JAX may take on a device."""
    return (device.memory_stats() or {}).get("bytes_limit", _UNREPORTED_BYTES)


def _capacity(
    core: _Capacity, accelerator: _Capacity, image_shape: tuple[int, ...], devices: Sequence[Any]
) -> int:
    if devices[0].platform == "cpu":
        return core.of(image_shape) * min(cores(), _MOST_CORES)
    # Halving gives all devices of about one size the same batches, and so the same results.
    shortage = max(_AMPLE_BYTES / min(map(_device_bytes, devices)), 1)
    each = accelerator.of(image_shape) // 2 ** math.ceil(math.log2(shortage))
    return max(each, 1) * len(devices)


def default_batch_size(image_shape: tuple[int, ...], devices: Sequence[Any] | None = None) -> int:
    """Returns the batch size that fills the `devices`, by default all, with such images."""
    return _capacity(_CORE_BATCH, _ACCELERATOR_BATCH, image_shape, devices or jax.local_devices())


def cpu_piece(image_shape: tuple[int, ...], devices: Sequence[Any]) -> int:
    """Returns the most rows on which one of these CPU devices is at its fastest."""
    each = max(_PIECE_ROWS, _PIECE_PIXELS // math.prod(image_shape[:2]))
    return each * max(min(cores(), _MOST_CORES) // len(devices), 1)


def group_size(model: Model, images: int, batch_size: int, image_shape: tuple[int, ...]) -> int:
    """Returns how many of so many images a run stores together, to refill a batch's slots from.

    A host model is sent no rows for finished images, so it needs none to replace them.
    """
    if isinstance(model, HostModel):
        return batch_size * model.calls_in_flight
    if images <= batch_size:
        return batch_size
    stored = _capacity(_CORE_GROUP, _ACCELERATOR_GROUP, image_shape, devices_of(model))
    most = min(_BATCHES_PER_GROUP * batch_size, stored)
    groups = math.ceil(images / max(most, batch_size))
    return max(math.ceil(images / groups), batch_size)


def require_room(states: Any, devices: Sequence[Any]) -> None:
    """Raises if a batch of states, given by shape alone, is over the limit for its devices."""
    total = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(states))
    limit = _STATE_SHARE * min(map(_device_bytes, devices))
    if total > limit * len(devices):
        raise ValueError(
            f"this batch needs at least {total / len(devices) / 2**30:.1f} GiB of attack state on "
            f"each device, and the limit is {limit / 2**30:.3g} GiB; lower batch_size"
        )


def require_room_for_images(batch_size: int, image_shape: tuple[int, ...]) -> None:
    """Raises, before any image is read, if even the sources and results would not fit."""
    images = jax.ShapeDtypeStruct((2, batch_size, *image_shape), "float32")
    require_room(images, jax.local_devices())
