"""8-bit results for an attack whose steps are finer than a level."""

import math
from typing import Any, NamedTuple

import jax.numpy as jnp

from querax.answers import Answer
from querax.attack import Task
from querax.control import select
from querax.levels import is_8_bit
from querax.status import Status
from querax.types import Count, Flag, Image, Scalar, Whole
from querax.wrapper import Wrapped, Wrapper

_TRIALS = 10
_LARGEST_MULTIPLE = 16.0
_FIRST_PAUSE = 100


class Bisection(NamedTuple):
    closest: Image  # The closest adversarial query of the inner attack.
    distance: Scalar
    is_new: Flag  # Whether `closest` has changed since the last bisection.
    next_pause: Count
    trials_left: Count
    log_multiple: Scalar
    log_stride: Scalar


class EightBitSearch(Wrapper):
    """Pauses an attack now and then, to turn its best float image into an 8-bit one.

    Rounding a small perturbation erases it. But on a flat boundary, the closest 8-bit
    image is the rounding of some multiple of the best float perturbation. So this bisects
    on that multiple: each time the query count has grown by a quarter, and at the end.
    """

    def init(self, task: Task) -> Wrapped:
        bisection = Bisection(
            closest=task.origin,
            distance=jnp.float32(jnp.inf),
            is_new=jnp.asarray(task.start is not None),
            next_pause=jnp.int32(_FIRST_PAUSE),
            trials_left=jnp.int32(0),
            log_multiple=jnp.float32(0),
            log_stride=jnp.float32(0),
        )
        return super().init(task)._replace(own=bisection)

    def ask(self, search: Wrapped, task: Task) -> Image:
        change = jnp.exp(search.own.log_multiple) * (search.own.closest - task.source)
        trial = self.distance.to_8_bit(task.source + change, task.source)
        return jnp.where(search.own.trials_left > 0, trial, super().ask(search, task))

    def tell(self, search: Wrapped, task: Task, query: Image, answer: Any) -> Wrapped:
        own = search.own
        holds = answer.margin > answer.clearance if isinstance(answer, Answer) else answer
        tried = own._replace(
            trials_left=own.trials_left - 1,
            log_multiple=own.log_multiple + jnp.where(holds, -own.log_stride, own.log_stride),
            log_stride=own.log_stride / 2,
        )
        adversarial = answer.adversarial if isinstance(answer, Answer) else answer
        distance = self.distance.between(query, task.source)
        # An 8-bit query that holds is a result as it is.
        is_new = ~(is_8_bit(query) & holds & super().is_candidate(search))
        closer = own._replace(closest=query, distance=distance, is_new=is_new)
        told = super().tell(search, task, query, answer)
        told = told._replace(own=select(adversarial & (distance < own.distance), closer, own))
        return self._pause_if_due(
            select(own.trials_left > 0, search._replace(own=tried), told), task
        )

    def _pause_if_due(self, search: Wrapped, task: Task) -> Wrapped:
        own, queries = search.own, task.queries + 1
        due = (super().status(search) != Status.RUNNING) | (_until_pause(own, task) <= 1)
        bisecting = own._replace(
            is_new=jnp.asarray(False),
            next_pause=queries + queries // 4 + _TRIALS,
            trials_left=jnp.int32(_TRIALS),
            # The multiple is usually between 1 and 2; the strides reach 1/4 and 16.
            log_multiple=jnp.float32(math.log(2)),
            log_stride=jnp.float32(math.log(_LARGEST_MULTIPLE / 2) / 2),
        )
        # A pause with nothing to try is put off, so that independent queries stay together.
        idle = own._replace(next_pause=queries + _TRIALS)
        paused = select(own.is_new, bisecting, idle)
        return search._replace(own=select(due & (own.trials_left == 0), paused, own))

    def round_size(self, shape: tuple[int, ...]) -> int | None:
        return 1 if super().round_size(shape) == 1 else None

    def independent_queries(self, search: Wrapped, task: Task) -> Whole:
        most = jnp.where(search.own.trials_left > 0, 1, _until_pause(search.own, task))
        return jnp.clip(most, 1, super().independent_queries(search, task))

    def status(self, search: Wrapped) -> Count:
        running = jnp.int32(Status.RUNNING)
        return jnp.where(search.own.trials_left > 0, running, super().status(search))

    def is_candidate(self, search: Wrapped) -> Flag:
        return (search.own.trials_left > 0) | super().is_candidate(search)


def _until_pause(bisection: Bisection, task: Task) -> Count:
    """Counts the queries before the next pause. One just before the last is left out."""
    last = task.budget - _TRIALS
    pause = jnp.where(bisection.next_pause < last - _TRIALS, bisection.next_pause, last)
    return pause - task.queries
