"""Pointwise, and its variant that resets several values at a time."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from querax import Attack, Status, Task, select, when
from querax.settings import require_choice, require_integer
from querax.status import first_status
from querax.types import Count, Flag, Image, Key, Scalar, Whole
from sparseevo_jax import starts

_BISECTIONS = 10
_SHUFFLING_ROUNDS = 3

Ranks = Int[Array, "height width channels"]


class Pass(NamedTuple):
    """One visit to every group of values that differs from the source."""

    groups: Ranks  # The group of each value. They take their turns in ascending order.
    passed: Count  # The groups below this have had their turn.
    bisects: Flag  # Whether a failed reset leads to a bisection, as in the second phase.
    has_changed: Flag
    converged: Flag


class Search(NamedTuple):
    image: Image  # The latest adversarial query.
    noise: starts.NoiseSearch
    sweep: Pass
    tries: Count  # At the current group: first a reset, then bisections.
    clean_share: Scalar  # So much of the group's change is known not to suffice.


@dataclasses.dataclass(frozen=True)
class Pointwise(Attack[Search]):
    """Resets single channel values of an adversarial start, for as long as it stays adversarial.

    After a pass of resets, each further pass also bisects the values that cannot be reset.

    Attributes:
        group_size: How many values a query resets: the n of SparseEvo's PW-n.
        repeat_resets: Whether to repeat the passes of resets until one changes nothing,
            as Foolbox does. SparseEvo's authors make one.

    Example:
        >>> querax.run(Pointwise(), model, images, goal, key=key, budget=200).found.tolist()
        [True, True]

    Reference:
        Schott, Rauber, Bethge and Brendel, "Towards the first adversarially robust
        neural network model on MNIST", 2019.
    """

    group_size: Whole = 1
    repeat_resets: bool = False

    norm = "l0"
    needs_scores = False
    survives_rounding = True

    def __post_init__(self) -> None:
        require_integer("group_size", self.group_size, minimum=1)
        require_choice("repeat_resets", self.repeat_resets)

    def init(self, task: Task) -> Search:
        no = jnp.asarray(False)
        groups = shuffled_ranks(task.key, task.source.shape) // self.group_size
        sweep = Pass(groups, jnp.int32(0), no, no, no)
        return Search(task.origin, starts.init(task), sweep, jnp.int32(0), jnp.float32(0))

    def ask(self, search: Search, task: Task) -> Image:
        faded = task.source + _share(search) * (search.image - task.source)
        query = jnp.where(search.sweep.groups == _current_group(search, task), faded, search.image)
        if task.start is not None:
            return query
        return jnp.where(search.noise.finished, query, search.noise.candidate)

    def tell(self, search: Search, task: Task, query: Image, answer: Flag) -> Search:
        after = self._after_try(search, task, query, answer)
        seeking = ~search.noise.finished
        if task.start is None:
            started = search._replace(
                image=jnp.where(answer, query, search.image),
                noise=starts.tell(search.noise, task, answer),
            )
            after = select(seeking, started, after)
        ended = ~seeking & (_current_group(after, task) == task.source.size)
        return after._replace(sweep=when(ended, self._next_pass, after.sweep, task.key))

    def _after_try(self, search: Search, task: Task, query: Image, adversarial: Flag) -> Search:
        sweep, group, share = search.sweep, _current_group(search, task), _share(search)
        was_reset = adversarial & (search.tries == 0)
        settled = was_reset | ~sweep.bisects | (search.tries == _BISECTIONS)
        # A success moves the adversarial end, by which the clean end is measured.
        clean_share = jnp.where(adversarial, search.clean_share / jnp.maximum(share, 0.5), share)
        return search._replace(
            image=jnp.where(adversarial, query, search.image),
            sweep=sweep._replace(
                passed=jnp.where(settled, group + 1, group),
                has_changed=sweep.has_changed | (adversarial & jnp.any(query != search.image)),
            ),
            tries=jnp.where(settled, 0, search.tries + 1),
            clean_share=jnp.where(settled, 0, clean_share),
        )

    def _next_pass(self, sweep: Pass, key: Key) -> Pass:
        return Pass(
            groups=shuffled_ranks(key, sweep.groups.shape) // self.group_size,
            passed=jnp.int32(0),
            bisects=sweep.bisects | ~(sweep.has_changed & self.repeat_resets),
            has_changed=jnp.asarray(False),
            converged=sweep.bisects & ~sweep.has_changed,
        )

    def status(self, search: Search) -> Count:
        return first_status(
            (search.noise.failed, Status.NO_START_FOUND), (search.sweep.converged, Status.CONVERGED)
        )


def _share(search: Search) -> Scalar:
    """Returns how much of the current group's change the next query keeps."""
    return jnp.where(search.tries == 0, 0, (1 + search.clean_share) / 2)


def _current_group(search: Search, task: Task) -> Count:
    """Returns the next group that differs from the source, or the image's size if none does."""
    waiting = (search.image != task.source) & (search.sweep.groups >= search.sweep.passed)
    return jnp.min(search.sweep.groups, where=waiting, initial=task.source.size)


def shuffled_ranks(key: Key, shape: tuple[int, ...]) -> Ranks:
    """Returns a random permutation of the values' indices, by a Feistel network.

    Sorting random keys would cost several forward passes.
    """
    height, width = shape[0], shape[1] * shape[2]
    rows, columns = jnp.indices((height, width), jnp.int32)
    shifts = jax.random.randint(key, (_SHUFFLING_ROUNDS, height + width), 0, 2**30, jnp.int32)
    for shift in shifts:
        columns = (columns + shift[rows]) % width
        rows = (rows + shift[height + columns]) % height
    return (rows * width + columns).reshape(shape)
