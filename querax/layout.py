"""Divides a model call among images, their queries and the devices."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from querax import memory
from querax.attack import Attack
from querax.models import HostModel, JaxModel, Model
from querax.settings import require_integer

# For rounds whose size varies. An accelerator takes about as long for fewer rows.
_USUAL_WIDTH = 32


class Layout(NamedTuple):
    """A step sends `slots` times `width` rows to the model, in one call or in several.

    Attributes:
        slots: The images in progress at once. Each device has as many.
        width: The most queries of one image.
        devices: Those that share the slots.
        piece: The most rows that a device gives a JAX model at a time, if there is a limit.
        narrows: Whether a step with one query for each image gets a call of that size.
    """

    slots: int
    width: int
    devices: Sequence[Any]
    piece: int | None = None
    narrows: bool = False

    def holding(self, images: int) -> Layout:
        """Returns the layout with the fewest slots for so many images."""
        each = math.ceil(images / len(self.devices))
        return self._replace(slots=each * len(self.devices))

    @property
    def pieces(self) -> tuple[int, ...]:
        """The sizes of a device's calls, or none if it evaluates all of its rows in one."""
        slots = self.slots // len(self.devices)
        if self.piece is not None and self.piece < slots * self.width:
            return (self.piece,)
        return (slots * self.width, slots) if self.narrows and self.width > 1 else ()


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
    devices = memory.devices_of(model, devices)
    rows = batch_size or memory.default_batch_size(shape[1:], devices)
    rows *= model.calls_in_flight if isinstance(model, HostModel) else 1
    is_cpu, takes_rounds = devices[0].platform == "cpu", _prefers_whole_rounds(model)
    if width is None and takes_rounds:
        width = attack.usual_round_size(shape[1:])
    if width is None:
        width = _filling_width(attack, model, shape[1:], max(rows // images, 1), is_cpu)
    width = min(int(width), round_size or width, rows if batch_size else width)

    most = max(rows // width, 1 if batch_size else len(devices))
    devices = devices[: min(most, images)]
    most -= most % len(devices)
    piece = max(memory.cpu_piece(shape[1:], devices), width)
    layout = Layout(
        most,
        width,
        devices,
        piece=piece if is_cpu and not takes_rounds else None,
        narrows=not is_cpu and round_size is None,
    )
    # Equal waves of images waste fewer rows than full ones with a remainder.
    return layout.holding(math.ceil(images / math.ceil(images / most)))


def _prefers_whole_rounds(model: Model) -> bool:
    return isinstance(model, JaxModel) and getattr(model.params, "prefers_whole_rounds", False)


def _filling_width(
    attack: Attack, model: Model, shape: tuple[int, ...], room: int, is_cpu: bool
) -> int:
    """Returns the width for a call that has `room` for so many queries of each image."""
    if isinstance(model, HostModel):  # It is sent only the rows that are meant.
        return room
    if is_cpu:  # An unused row takes as long as any other.
        size = attack.round_size(shape) or 1
        return max(width for width in range(1, room + 1) if size % width == 0)
    size = attack.usual_round_size(shape) or _USUAL_WIDTH
    return math.ceil(size / math.ceil(size / room))
