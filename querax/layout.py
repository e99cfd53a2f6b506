"""Divides a model call among images, their queries and the devices."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax

from querax import memory
from querax.attack import Attack
from querax.models import HostModel, Model
from querax.settings import require_integer


class Layout(NamedTuple):
    """A model call, or the calls that are in flight together, have `slots` times `width` rows.

    Attributes:
        slots: The images in progress at once. Each device has as many.
        width: The most queries of one image.
        devices: Those that share the slots.
    """

    slots: int
    width: int
    devices: Sequence[Any]

    def holding(self, images: int) -> "Layout":
        """Returns the layout with the fewest slots for so many images."""
        each = math.ceil(images / len(self.devices))
        return self._replace(slots=each * len(self.devices))


def plan(
    attack: Attack,
    model: Model,
    shape: tuple[int, ...],
    batch_size: int | None,
    width: int | None,
    devices: Sequence[Any] | None,
) -> Layout:
    """Returns the layout for images shaped `[B, H, W, C]`. None stands for a default."""
    for name, value in (("batch_size", batch_size), ("width", width)):
        if value is not None:
            require_integer(name, value, minimum=1)
    images, round_size = max(shape[0], 1), attack.round_size(shape[1:])
    devices = jax.local_devices() if devices is None else list(devices)
    rows = batch_size or memory.default_batch_size(shape[1:])
    if isinstance(model, HostModel):
        devices, rows = devices[:1], rows * model.calls_in_flight
    elif width is None and getattr(model.params, "prefers_whole_rounds", False):
        width = attack.usual_round_size(shape[1:])
    if width is None:
        unused_rows_cost = devices[0].platform == "cpu" and not isinstance(model, HostModel)
        width = _filling_width(max(rows // images, 1), round_size, unused_rows_cost)
    width = min(int(width), round_size or width, rows if batch_size else width)

    most = max(rows // width, 1 if batch_size else len(devices))
    devices = devices[: min(most, images)]
    most -= most % len(devices)
    # Equal waves of images waste fewer rows than full ones with a remainder.
    return Layout(most, width, devices).holding(math.ceil(images / math.ceil(images / most)))


def _filling_width(room: int, round_size: int | None, unused_rows_cost: bool) -> int:
    """A JAX model computes every row, which on a CPU takes as long whether it is used or not."""
    if not unused_rows_cost:
        return room
    return max(width for width in range(1, room + 1) if (round_size or 1) % width == 0)
