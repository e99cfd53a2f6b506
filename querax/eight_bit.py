"""Results that an 8-bit file can hold."""

import dataclasses
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from querax.attack import Attack, Task
from querax.control import select
from querax.distances import length
from querax.status import Status
from querax.types import Count, Flag, Image, Key, Scalar

# XLA divides by a constant through its reciprocal, which rounds differently from the
# division with which users read a file. A table gives their values exactly.
LEVELS = np.arange(256, dtype=np.float32) / np.float32(255)
ROUND_OFF = 1e-6

_TRIALS = 10
_LARGEST_SCALE = 16.0
_FIRST_SEARCH = 100


def round_image(image: Image, source: Image) -> Image:
    """Rounds to 8-bit levels. Values that round to those of `source` stay equal to them."""
    rounded = jnp.asarray(LEVELS)[jnp.round(jnp.clip(image, 0, 1) * 255).astype(jnp.int32)]
    return jnp.where(jnp.abs(rounded - source) <= ROUND_OFF, source, rounded)


def is_8_bit(image: Image) -> Flag:
    """Says whether every value is an 8-bit level, up to float32 round-off."""
    return jnp.all(jnp.abs(image * 255 - jnp.round(image * 255)) <= 255 * ROUND_OFF)


class _Search(NamedTuple):
    inner: Any
    closest: Image  # The closest adversarial query of the inner attack.
    distance: Scalar
    is_new: Flag  # Whether `closest` has changed since the last bisection.
    next_search: Count
    trials_left: Count
    log_scale: Scalar
    log_stride: Scalar


@dataclasses.dataclass(frozen=True)
class EightBitSearch(Attack[_Search]):
    """Gives 8-bit results to an L2 attack whose probes are finer than a level.

    Rounding a small perturbation erases it. But on a flat boundary, the closest 8-bit
    image is the rounding of some multiple of the best float perturbation. So the attack
    is paused to bisect on that multiple: each time the query count has grown by a
    quarter, and at the end of the budget.
    """

    attack: Attack

    norm = "l2"

    @property
    def needs_scores(self) -> bool:  # type: ignore[override]
        return self.attack.needs_scores

    def init(self, task: Task) -> _Search:
        return _Search(
            inner=self.attack.init(task),
            closest=task.origin,
            distance=jnp.float32(jnp.inf),
            is_new=jnp.asarray(task.start is not None),
            next_search=jnp.int32(_FIRST_SEARCH),
            trials_left=jnp.int32(0),
            log_scale=jnp.float32(0),
            log_stride=jnp.float32(0),
        )

    def begin(self, search: _Search, task: Task, answer: Any) -> _Search:
        return search._replace(inner=self.attack.begin(search.inner, task, answer))

    def ask(self, search: _Search, task: Task) -> Image:
        scaled = task.source + jnp.exp(search.log_scale) * (search.closest - task.source)
        trial = round_image(scaled, task.source)
        return jnp.where(search.trials_left > 0, trial, self.attack.ask(search.inner, task))

    def tell(self, search: _Search, task: Task, query: Image, answer: Any) -> _Search:
        search = select(
            search.trials_left > 0,
            self._after_trial(search, answer),
            self._after_attack_query(search, task, query, answer),
        )
        queries = task.queries + 1
        left = task.budget - queries
        stopped = self.attack.status(search.inner) != Status.RUNNING
        due = stopped | (left <= _TRIALS) | ((queries >= search.next_search) & (left > 2 * _TRIALS))
        bisecting = search._replace(
            is_new=jnp.asarray(False),
            next_search=queries + queries // 4 + _TRIALS,
            trials_left=jnp.int32(_TRIALS),
            # The multiple is usually between 1 and 2; the strides reach 1/4 and 16.
            log_scale=jnp.float32(np.log(2)),
            log_stride=jnp.float32(np.log(_LARGEST_SCALE / 2) / 2),
        )
        return select(due & search.is_new & (search.trials_left == 0), bisecting, search)

    def _after_trial(self, search: _Search, answer: Any) -> _Search:
        holds = answer.margin > answer.clearance if self.needs_scores else answer
        return search._replace(
            trials_left=search.trials_left - 1,
            log_scale=search.log_scale + jnp.where(holds, -search.log_stride, search.log_stride),
            log_stride=search.log_stride / 2,
        )

    def _after_attack_query(
        self, search: _Search, task: Task, query: Image, answer: Any
    ) -> _Search:
        search = search._replace(inner=self.attack.tell(search.inner, task, query, answer))
        distance = length(query - task.source)
        closer = search._replace(closest=query, distance=distance, is_new=jnp.asarray(True))
        adversarial = answer.adversarial if self.needs_scores else answer
        return select(adversarial & (distance < search.distance), closer, search)

    def status(self, search: _Search) -> Count:
        running = jnp.int32(Status.RUNNING)
        return jnp.where(search.trials_left > 0, running, self.attack.status(search.inner))

    def diagnostics(self, search: _Search) -> dict[str, Array]:
        return self.attack.diagnostics(search.inner)

    def smallest_probe(self, key: Key, shape: tuple[int, ...]) -> Image | None:
        return self.attack.smallest_probe(key, shape)
