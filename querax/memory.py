"""How many images a batch holds."""

import math
from collections.abc import Sequence
from typing import Any

import jax

# Pixels per device at which throughput levels off: on a CPU 8 ImageNet images, or the
# cap of 64 small ones.
_CPU_PIXELS, _CPU_IMAGES = 8 * 224 * 224, 64
_ACCELERATOR_PIXELS, _ACCELERATOR_IMAGES = 128 * 224 * 224, 1024

MAX_STATE_BYTES = 2 * 2**30


def default_batch_size(image_shape: tuple[int, ...]) -> int:
    """Returns the batch size that fills this process's devices with such images."""
    on_cpu = jax.default_backend() == "cpu"
    pixels, cap = (
        (_CPU_PIXELS, _CPU_IMAGES) if on_cpu else (_ACCELERATOR_PIXELS, _ACCELERATOR_IMAGES)
    )
    return max(1, min(pixels // math.prod(image_shape[:2]), cap)) * jax.local_device_count()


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
