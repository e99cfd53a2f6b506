"""RayS, which needs labels alone."""

import dataclasses
import enum
import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from gsbak_jax import cube
from querax import Attack, Status, Task, select
from querax.settings import require_positive
from querax.status import first_status
from querax.types import Count, Flag, Image, Real, Scalar

_MOST_BLOCKS_WITHOUT_SUCCESS = 1000


class Phase(enum.IntEnum):
    TRY = 0  # Negating a block, at the radius so far.
    BISECT = 1
    CONFIRM = 2  # Testing the new ray a little beyond the boundary, where it is safe to report.


class Search(NamedTuple):
    phase: Count
    signs: Image  # Or a start's change, which the radius cuts off.
    radius: Scalar  # The least at which `signs` is adversarial; inf before any success.
    block_size: Count
    block_start: Count
    blocks_tried: Count
    clean: Scalar  # The two ends of the bisection.
    adversarial: Scalar


@dataclasses.dataclass(frozen=True)
class RayS(Attack[Search]):
    """Negates ever smaller blocks of signs, and keeps those that bring the boundary closer.

    It uses no randomness.

    Attributes:
        tolerance: The L2 length at which a bisection ends.

    Example:
        >>> querax.run(RayS(), model, images, goal, key=key, budget=300).found.tolist()
        [True, True]

    Reference:
        Chen and Gu, "RayS: A Ray Searching Method for Hard-label Adversarial Attack", 2020.
    """

    tolerance: Real = 0.001

    norm = "linf"
    needs_scores = False

    def __post_init__(self) -> None:
        require_positive("tolerance", self.tolerance)

    def init(self, task: Task) -> Search:
        search = Search(
            phase=jnp.int32(Phase.TRY),
            signs=jnp.ones_like(task.source),
            radius=jnp.float32(jnp.inf),
            block_size=jnp.int32(task.source.size),
            block_start=jnp.int32(0),
            blocks_tried=jnp.int32(0),
            clean=jnp.float32(0),
            adversarial=jnp.float32(1),
        )
        if task.start is None:
            return search
        # The first block is then all of the image, so the first ray is the start's own.
        distance = self.distance.between(task.start, task.source)
        return search._replace(signs=task.source - task.start, adversarial=distance)

    def is_candidate(self, search: Search) -> Flag:
        is_first = (search.phase == Phase.TRY) & jnp.isinf(search.radius)
        return is_first | (search.phase == Phase.CONFIRM)

    def ask(self, search: Search, task: Task) -> Image:
        middle = (search.clean + search.adversarial) / 2
        radius = jnp.where(search.phase == Phase.BISECT, middle, search.adversarial)
        radius = jnp.where(
            search.phase == Phase.CONFIRM, cube.clear_of_boundary(task, radius), radius
        )
        return self.distance.project(task.source + _negated(search), task.source, radius)

    def tell(self, search: Search, task: Task, query: Image, answer: Flag) -> Search:
        phase, middle = search.phase, (search.clean + search.adversarial) / 2
        ends = select(answer, (search.clean, middle), (middle, search.adversarial))
        clean, adversarial = select(phase == Phase.BISECT, ends, (search.clean, search.adversarial))
        # Float32 resolves no less.
        tolerance = jnp.maximum(self.tolerance / math.sqrt(task.source.size), 2.0**-23)
        has_ray = (phase == Phase.BISECT) | ((phase == Phase.TRY) & answer)
        bisects = has_ray & (adversarial - clean > tolerance)
        confirms = has_ray & (adversarial < search.radius)
        following = jnp.where(bisects, jnp.int32(Phase.BISECT), Phase.CONFIRM)
        onwards = search._replace(phase=following, clean=clean, adversarial=adversarial)
        turned = search._replace(signs=_negated(search), radius=search.adversarial)
        settled = select(phase == Phase.CONFIRM, turned, search)
        return select(bisects | confirms, onwards, _at_next_block(settled))

    def status(self, search: Search) -> Count:
        has_none = jnp.isinf(search.radius) & (search.phase == Phase.TRY)
        gave_up = has_none & (search.blocks_tried >= _MOST_BLOCKS_WITHOUT_SUCCESS)
        return first_status((gave_up, Status.NO_START_FOUND))


def _negated(search: Search) -> Image:
    """Negates the block, whose values are consecutive if channels come first."""
    height, width, channels = search.signs.shape
    order = np.arange(search.signs.size, dtype=np.int32).reshape(channels, height, width)
    places = order.transpose(1, 2, 0) - search.block_start
    return jnp.where((places >= 0) & (places < search.block_size), -search.signs, search.signs)


def _at_next_block(search: Search) -> Search:
    start = search.block_start + search.block_size
    ends_stage = start >= search.signs.size
    return search._replace(
        phase=jnp.int32(Phase.TRY),
        block_size=jnp.where(ends_stage, (search.block_size + 1) // 2, search.block_size),
        block_start=jnp.where(ends_stage, 0, start),
        blocks_tried=search.blocks_tried + 1,
        clean=jnp.float32(0),
        adversarial=jnp.minimum(search.radius, 1),
    )
