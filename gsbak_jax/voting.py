"""The label-only member of AutoL2: probes around the boundary vote on where it lies."""

import dataclasses
import enum
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool

from gsbak_jax import dct
from querax import Attack, Status, Task, select, when
from querax.distances import length, unit
from querax.settings import static
from querax.status import first_status
from querax.types import Count, Flag, Image, Key, Real, Scalar

_FIRST_NOISE, _NOISE_GROWTH, _MOST_NOISE_DRAWS = 0.02, 1.6, 500
_BISECTIONS = 10
_ECHOES = 4  # On a random model, so many of a round's probes repeat its first ones.


class Phase(enum.IntEnum):
    NOISE = 0  # Adding ever more noise, until an image is adversarial.
    BISECT = 1  # From there towards the source.
    TEST = 2  # The direction so far, without a probe.
    CONFIRM = 3  # The same a little farther out, which is safe to report.
    VOTE = 4


class Search(NamedTuple):
    phase: Count
    answered: Count  # In this phase.
    direction: Image  # Of the perturbation, at length 1.
    radius: Scalar  # At which half of the probes are adversarial.
    test_share: Scalar  # The radius of the next test, as a share of that.
    best_radius: Scalar
    round_key: Key
    votes: Bool[Array, " probes"]
    signed_sum: Image  # Of this round's probes.
    rounds: Count
    least_deviation: Scalar  # Of a probe's values.


@dataclasses.dataclass(frozen=True)
class BoundaryVote(Attack[Search]):
    """Turns the perturbation towards the probes that were adversarial, and away from the rest.

    Probes are long enough to straddle the boundary without a bisection, and the share of
    them that is adversarial corrects the radius. No decision rests on one answer, so this
    also works when the model is random, rounds its input, or runs in half precision.

    Attributes:
        angle: A round turns the perturbation by this over the square root of its number.
        probe_share: The length of a probe, as a share of the perturbation's.
        probes: How many a round has.
    """

    angle: Real = 1.0
    probe_share: Real = 0.5
    lag: Real = 1.0
    gain: Real = 1.0
    expect: Real = 0.5
    flips: Real = 0.25
    probes: int = static(20)

    norm = "l2"
    needs_scores = False
    survives_rounding = True

    def init(self, task: Task) -> Search:
        # A probe outlasts rounding to 8 bits if it moves its pixels by about one level.
        least = 0.01 if task.is_random else 0.6 / 255 * task.quantize
        offset = task.origin - task.source
        return Search(
            phase=jnp.int32(Phase.NOISE if task.start is None else Phase.BISECT),
            answered=jnp.int32(0),
            direction=unit(offset),
            radius=length(offset),
            test_share=jnp.float32(0.5),
            best_radius=jnp.float32(jnp.inf),
            round_key=task.key,
            votes=jnp.zeros(self.probes, bool),
            signed_sum=jnp.zeros_like(task.source),
            rounds=jnp.int32(0),
            least_deviation=jnp.float32(least),
        )

    def resume(self, search: Search, task: Task, image: Image, answer: Flag) -> Search:
        offset = image - task.source
        moved = search._replace(direction=unit(offset), radius=length(offset))
        moved = moved._replace(best_radius=moved.radius, signed_sum=jnp.zeros_like(offset))
        return _entering(Phase.VOTE, moved._replace(test_share=jnp.float32(1), round_key=task.key))

    def round_size(self, shape: tuple[int, ...]) -> None:
        return None

    def independent_queries(self, search: Search, task: Task) -> Count:
        return jnp.where(search.phase == Phase.VOTE, self.probes - search.answered, 1)

    def skip(self, search: Search, count: Count) -> Search:
        return search._replace(answered=search.answered + count)

    def is_candidate(self, search: Search) -> Flag:
        return (search.phase == Phase.CONFIRM) | (search.phase == Phase.NOISE)

    def _deviation(self, search: Search, task: Task) -> Scalar:
        values = jnp.float32(task.source.size) * task.changeable_share
        usual = self.probe_share * search.radius * jax.lax.rsqrt(values)
        return jnp.maximum(usual, search.least_deviation)

    def ask(self, search: Search, task: Task) -> Image:
        voting, seeking = search.phase == Phase.VOTE, search.phase == Phase.NOISE
        index = search.answered % (self.probes - _ECHOES * task.is_random)
        key = jax.random.fold_in(search.round_key, jnp.where(voting, index, search.answered))
        # Larger images hold most of their gradient in the lowest frequencies.
        reduction = max(1, min(task.source.shape[:2]) // 56)
        noise = reduction * dct.low_frequency_noise(key, task.source.shape, reduction)
        growing = _FIRST_NOISE * _NOISE_GROWTH ** jnp.minimum(search.answered, 10).astype(
            jnp.float32
        )
        deviation = jnp.select([voting, seeking], [self._deviation(search, task), growing], 0)

        tested = search.test_share * search.radius
        radius = jnp.where(search.phase == Phase.CONFIRM, task.clear_of_boundary(tested), tested)
        radius = jnp.select([voting, seeking], [search.radius, jnp.float32(0)], radius)
        return task.source + radius * search.direction + deviation * noise

    def tell(self, search: Search, task: Task, query: Image, answer: Flag) -> Search:
        counted = search._replace(answered=search.answered + 1)
        offset = query - task.source
        found = search._replace(direction=unit(offset), radius=length(offset))
        options = {
            Phase.NOISE: select(answer, _entering(Phase.BISECT, found), counted),
            Phase.BISECT: self._after_bisection(counted, answer),
            Phase.TEST: self._after_test(search, task, answer),
            Phase.CONFIRM: self._after_test(search, task, answer),
        }
        probe = offset - search.radius * search.direction
        after = counted._replace(
            votes=search.votes.at[search.answered].set(answer),
            signed_sum=search.signed_sum
            + jnp.where(answer & (search.phase == Phase.VOTE), probe, 0)
            - jnp.where(~answer & (search.phase == Phase.VOTE), probe, 0),
        )
        for phase, option in options.items():
            after = select(
                search.phase == phase, option._replace(signed_sum=after.signed_sum), after
            )
        ended = (after.phase == Phase.VOTE) & (after.answered == self.probes)
        return when(ended, self._end_round, after, task)

    def _after_bisection(self, search: Search, adversarial: Flag) -> Search:
        stride = jnp.exp2(-1 - search.answered.astype(jnp.float32))
        middle = search.test_share + jnp.where(adversarial, -stride, stride)
        arrived = search._replace(
            radius=(middle + stride) * search.radius, test_share=jnp.float32(1)
        )
        going_on = search._replace(test_share=middle)
        return select(search.answered == _BISECTIONS, _entering(Phase.CONFIRM, arrived), going_on)

    def _after_test(self, search: Search, task: Task, adversarial: Flag) -> Search:
        tested, confirming = search.test_share * search.radius, search.phase == Phase.CONFIRM
        stride = self._radial_scale(search, task) / 2
        voting = search._replace(
            test_share=search.test_share * jnp.exp(jnp.where(adversarial, -stride, stride)),
            best_radius=jnp.where(confirming & adversarial, tested, search.best_radius),
            round_key=task.key,
        )
        confirms = adversarial & ~confirming & (tested < search.best_radius)
        return select(confirms, _entering(Phase.CONFIRM, search), _entering(Phase.VOTE, voting))

    def _radial_scale(self, search: Search, task: Task) -> Scalar:
        """Returns the share of the radius that moves the margin as much as a probe does.

        After n votes the perturbation's squared cosine with the gradient is about 0.4 n / D.
        """
        values = jnp.float32(task.source.size) * task.changeable_share
        probe_share = self._deviation(search, task) * jnp.sqrt(values) / search.radius
        votes = (self.probes * (search.rounds + 1)).astype(jnp.float32)
        return jnp.minimum(self.gain * probe_share * jax.lax.rsqrt(0.4 * votes), 0.15)

    def _end_round(self, search: Search, task: Task) -> Search:
        share = jnp.mean(search.votes, dtype=jnp.float32)
        # Votes that all agree say nothing about the direction.
        information = 4 * share * (1 - share)
        angle = (
            self.angle * information * jax.lax.rsqrt(search.rounds.astype(jnp.float32) + self.lag)
        )
        excess = jax.scipy.special.ndtri(jnp.clip(share, 0.02, 0.98))
        # In a flat boundary's terms, a turn along the gradient gains what it adds in length.
        shrinkage = jnp.exp(-excess * self._radial_scale(search, task) - self.expect * angle**2 / 2)
        least = search.least_deviation
        if task.is_random:
            flips = jnp.mean(search.votes[:_ECHOES] != search.votes[-_ECHOES:], dtype=jnp.float32)
            least = jnp.clip(
                least * jnp.exp(0.4 * (flips - self.flips * information)), 0.6 / 255, 0.1
            )
        return _entering(Phase.TEST, search)._replace(
            direction=unit(search.direction + angle * unit(search.signed_sum)),
            radius=jnp.minimum(shrinkage * search.radius, math.sqrt(task.source.size)),
            signed_sum=jnp.zeros_like(search.signed_sum),
            rounds=search.rounds + 1,
            least_deviation=least,
        )

    def status(self, search: Search) -> Count:
        gave_up = (search.phase == Phase.NOISE) & (search.answered >= _MOST_NOISE_DRAWS)
        return first_status((gave_up, Status.NO_START_FOUND))


def _entering(phase: Phase, search: Search) -> Search:
    return search._replace(phase=jnp.int32(phase), answered=jnp.int32(0))
