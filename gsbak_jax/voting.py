"""The label-only member of AutoL2: probes around the boundary vote on where it lies."""

import dataclasses
import enum
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool

from gsbak_jax import dct, gradients
from gsbak_jax.gradients import Hint, Request
from gsbak_jax.transfer import Transfer
from querax import Attack, Status, Task, select, when
from querax.distances import dot, length, unit
from querax.status import first_status
from querax.surrogates import as_surrogates
from querax.types import Count, Flag, Image, Key, Real, Scalar

_FIRST_NOISE, _NOISE_GROWTH, _NOISE_LEVELS, _MOST_NOISE_DRAWS = 0.02, 1.4, 10.3, 500
_TRANSFER_QUERIES = 6  # With surrogates, so many come before any noise.
_FIRST_TOLERANCE = 2e-3  # Close enough to show whether scores jump at the boundary.
_MOST_SEARCH_QUERIES, _MOST_HALVINGS = 16, 3
_ECHOES = 4  # On a random model, so many of a round's probes repeat its first ones.
_WANTED_FLIPS = 0.25  # Probes grow until only this share of the repeats changes its vote.
_ONE_LEVEL = 0.6 / 255  # A probe with this deviation outlasts rounding to 8 bits.


class Phase(enum.IntEnum):
    NOISE = 0  # Adding ever more noise, until an image is adversarial.
    SEARCH = 1  # Looking for the boundary along the direction.
    CONFIRM = 2  # Testing a point a little beyond it, which is safe to report.
    VOTE = 3
    TURN = 4  # Halving the turn of the direction, until it is adversarial at the old radius.


class Ray(NamedTuple):
    """A search for the boundary's radius. It moves by a factor that grows until it crosses."""

    radius: Scalar
    log_stride: Scalar
    clean: Scalar  # The radius of the last clean query, or 0.
    adversarial: Scalar  # That of the last adversarial one, or inf.

    @classmethod
    def at(cls, radius: Scalar, log_stride: Real) -> Ray:
        return cls(radius, jnp.float32(log_stride), jnp.float32(0), jnp.float32(jnp.inf))

    def after(self, is_adversarial: Flag, longest: float) -> Ray:
        clean = jnp.where(is_adversarial, self.clean, self.radius)
        adversarial = jnp.where(is_adversarial, self.radius, self.adversarial)
        onwards = self.radius * jnp.exp(jnp.where(is_adversarial, -1.0, 1.0) * self.log_stride)
        has_crossed = (clean > 0) & (adversarial < jnp.inf)
        radius = jnp.where(has_crossed, (clean + adversarial) / 2, jnp.minimum(onwards, longest))
        return Ray(radius, jnp.minimum(2 * self.log_stride, 1), clean, adversarial)


class Search(NamedTuple):
    phase: Count
    answered: Count  # In this phase.
    direction: Image  # Of the perturbation, at length 1.
    old_direction: Image  # Before the last turn.
    old_radius: Scalar
    best_turn: Scalar  # The tangent of the angle that would have served the last rounds best.
    ray: Ray
    best_radius: Scalar
    caution: Scalar  # On a random model, the factor on the radius that makes a result hold.
    round_key: Key
    votes: Bool[Array, " probes"]
    signed_sum: Image  # Of this round's probes.
    rounds: Count
    probe_shift: Scalar  # The factor on the radius at which half of the probes are adversarial.
    least_deviation: Scalar  # Of a probe's values.


@dataclasses.dataclass(frozen=True)
class BoundaryVote(Attack[Search]):
    """Turns the perturbation towards the probes that were adversarial, and away from the rest.

    Its probes are far longer than `CGBA`'s. So a few queries find the boundary well enough,
    and it also works on a model that is random, rounds its input or runs in half precision.

    Attributes:
        angle: A round turns the perturbation by about this over the square root of its number.
        probe_share: The length of a probe, as a share of the perturbation's.
        probes: How many a round has.
        surrogate: Models whose gradients give the first tries, and most of each probe. A
            vote follows the part with the steeper slope, so a useless model does little harm.
    """

    angle: Real = 1.4
    probe_share: Real = 0.15
    probes: int = 30
    surrogate: Any = None

    norm = "l2"
    needs_scores = False
    survives_rounding = True

    def __post_init__(self) -> None:
        object.__setattr__(self, "surrogate", as_surrogates(self.surrogate))

    def init(self, task: Task) -> Search:
        offset, one = task.origin - task.source, jnp.float32(1)
        return Search(
            phase=jnp.int32(Phase.NOISE if task.start is None else Phase.SEARCH),
            answered=jnp.int32(0),
            direction=unit(offset),
            old_direction=unit(offset),
            old_radius=length(offset),
            best_turn=one,
            ray=_towards_the_source(offset),
            best_radius=jnp.float32(jnp.inf),
            caution=one,
            round_key=task.key,
            votes=jnp.zeros(self.probes, bool),
            signed_sum=jnp.zeros_like(task.source),
            rounds=jnp.int32(0),
            probe_shift=one,
            least_deviation=jnp.float32(0.01 if task.is_random else task.quantize * _ONE_LEVEL),
        )

    def resume(self, search: Search, task: Task, image: Image, answer: Flag) -> Search:
        offset = image - task.source
        return _entering(Phase.VOTE, search)._replace(
            direction=unit(offset),
            ray=Ray.at(length(offset), 0),
            best_radius=length(offset),
            round_key=task.key,
            signed_sum=jnp.zeros_like(offset),
            rounds=jnp.maximum(search.rounds, 1),
        )

    def round_size(self, shape: tuple[int, ...]) -> None:
        return None

    def independent_queries(self, search: Search, task: Task) -> Count:
        return jnp.where(search.phase == Phase.VOTE, self.probes - search.answered, 1)

    def skip(self, search: Search, count: Count) -> Search:
        return search._replace(answered=search.answered + count)

    def is_candidate(self, search: Search) -> Flag:
        return (search.phase == Phase.CONFIRM) | (search.phase == Phase.NOISE)

    def _probe_share(self, search: Search, task: Task) -> Scalar:
        shortest = search.least_deviation * _root_of_size(task)
        return jnp.maximum(self.probe_share, shortest / jnp.maximum(search.ray.radius, 1e-12))

    def _blur(self, search: Search, task: Task) -> Scalar:
        """Returns the share of the radius that moves the margin about as much as a probe does.

        After n votes, the perturbation's squared cosine with the gradient is some n / 10 D.
        """
        votes = (self.probes * (search.rounds + 1)).astype(jnp.float32)
        return jnp.minimum(self._probe_share(search, task) * jax.lax.rsqrt(votes / 10), 0.3)

    def _result_radius(self, search: Search, task: Task) -> Scalar:
        return search.caution * task.clear_of_boundary(search.ray.adversarial)

    def ask(self, search: Search, task: Task) -> Image:
        seeking, voting = search.phase == Phase.NOISE, search.phase == Phase.VOTE
        index = jnp.where(
            voting, search.answered % (self.probes - _ECHOES * task.is_random), search.answered
        )
        # Large images hold most of their gradient in the lowest frequencies.
        reduction = max(1, min(task.source.shape[:2]) // 56)
        key = jax.random.fold_in(search.round_key, index)
        noise = reduction * dct.low_frequency_noise(key, task.source.shape, reduction)
        # A model may give pure noise the source's class, so lesser noise keeps being tried.
        level = jnp.float32(index) % _NOISE_LEVELS + jnp.float32(index) / 100
        growing = _FIRST_NOISE * _NOISE_GROWTH**level
        probing = self._probe_share(search, task) * search.ray.radius / _root_of_size(task)
        radius = jnp.select(
            [seeking, voting, search.phase == Phase.CONFIRM],
            [0.0, search.probe_shift * search.ray.radius, self._result_radius(search, task)],
            search.ray.radius,
        )
        deviation = jnp.select([seeking, voting], [growing, probing], 0.0)
        centre = task.source + radius * search.direction
        if not self.surrogate:
            return centre + deviation * noise

        transfer = Transfer.first(task)
        transfer = transfer._replace(radius=transfer.radius * 2.0 ** jnp.float32(index))
        is_transferring = seeking & (index < _TRANSFER_QUERIES)
        request = select(
            is_transferring,
            transfer.request(task, search.direction, index),
            Request.one(voting, index, 0.8, 3.0, centre),
        )
        key, sign_key = jax.random.split(jax.random.fold_in(key, 1))
        direction = gradients.direction(self.surrogate, request, Hint.none(), task, key)
        guided = jax.random.rademacher(sign_key, (), jnp.float32) * _root_of_size(task) * direction
        noise = jnp.where(voting, 0.5 * noise + 0.87 * guided, noise)
        return centre + jnp.where(is_transferring, transfer.radius * direction, deviation * noise)

    def tell(self, search: Search, task: Task, query: Image, answer: Flag) -> Search:
        phase, offset = search.phase, query - task.source
        probe = offset - search.probe_shift * search.ray.radius * search.direction
        sign = jnp.where(phase == Phase.VOTE, jnp.where(answer, 1.0, -1.0), 0.0)
        search = search._replace(
            answered=search.answered + 1,
            votes=search.votes.at[search.answered].set(answer),
            signed_sum=search.signed_sum + sign * probe,
        )
        if self.surrogate:  # The next try goes on from this one.
            search = select(phase == Phase.NOISE, search._replace(direction=unit(offset)), search)
        found = search._replace(direction=unit(offset), ray=_towards_the_source(offset))
        search = select((phase == Phase.NOISE) & answer, _entering(Phase.SEARCH, found), search)
        search = select(phase == Phase.SEARCH, self._after_search(search, task, answer), search)
        search = select(phase == Phase.TURN, self._after_turn(search, task, answer), search)
        confirmed = _entering(Phase.VOTE, search)._replace(
            best_radius=jnp.where(answer, length(offset), search.best_radius),
            caution=search.caution * (jnp.where(answer, 0.97, 1.05) if task.is_random else 1),
        )
        search = select(phase == Phase.CONFIRM, confirmed, search)
        ended = (phase == Phase.VOTE) & (search.answered == self.probes)
        return when(ended, self._end_round, search, task)

    def _after_turn(self, search: Search, task: Task, answer: Flag) -> Search:
        ray = search.ray.after(answer, math.sqrt(task.source.size))
        halved = search._replace(direction=unit(search.direction + search.old_direction))
        ended = answer | (search.answered > _MOST_HALVINGS) | task.is_random
        return select(ended, _entering(Phase.SEARCH, search._replace(ray=ray)), halved)

    def _after_search(self, search: Search, task: Task, answer: Flag) -> Search:
        search = search._replace(ray=search.ray.after(answer, math.sqrt(task.source.size)))
        tolerance = 0.4 * self._blur(search, task)
        tolerance = jnp.where(search.rounds == 0, _FIRST_TOLERANCE, tolerance)
        is_found = search.ray.clean > (1 - tolerance) * search.ray.adversarial
        is_better = self._result_radius(search, task) < search.best_radius
        after = _entering(jnp.where(is_better, Phase.CONFIRM, Phase.VOTE), search)
        ended = is_found | (search.answered >= _MOST_SEARCH_QUERIES)
        return select(ended, after._replace(round_key=task.key), search)

    def _end_round(self, search: Search, task: Task) -> Search:
        share, blur = jnp.mean(search.votes, dtype=jnp.float32), self._blur(search, task)
        # Votes that all agree say nothing about the direction.
        information = 4 * share * (1 - share)
        angle, best_turn = (
            self.angle * jax.lax.rsqrt(jnp.float32(search.rounds + 2)),
            _best_turn(search),
        )
        # The estimate is noisy, so it counts only as much as the schedule, or not at all.
        angle = information * (angle if task.is_random else jnp.sqrt(1.3 * angle * best_turn))
        least = search.least_deviation
        if task.is_random:
            flips = jnp.mean(search.votes[:_ECHOES] != search.votes[-_ECHOES:], dtype=jnp.float32)
            least *= jnp.exp(0.4 * (flips - _WANTED_FLIPS * information))
            least = jnp.clip(least, _ONE_LEVEL, 0.1)
        probe_shift = search.probe_shift * jnp.exp(blur * (0.5 - share))
        return _entering(Phase.TURN, search)._replace(
            old_direction=search.direction,
            old_radius=search.ray.radius,
            best_turn=best_turn,
            direction=unit(search.direction + angle * unit(search.signed_sum)),
            ray=Ray.at((1 + 1.5 * blur) * search.ray.radius, blur + jnp.log1p(angle**2) / 2),
            signed_sum=jnp.zeros_like(search.signed_sum),
            rounds=search.rounds + 1,
            probe_shift=jnp.clip(probe_shift, 0.2, 2),
            least_deviation=least,
        )

    def status(self, search: Search) -> Count:
        gave_up = (search.phase == Phase.NOISE) & (search.answered >= _MOST_NOISE_DRAWS)
        return first_status((gave_up, Status.NO_START_FOUND))


def _entering(phase: Phase | Count, search: Search) -> Search:
    return search._replace(phase=jnp.int32(phase), answered=jnp.int32(0))


def _best_turn(search: Search) -> Scalar:
    """On a flat boundary, what a turn did to the radius tells which turn would have been best."""
    cosine = jnp.clip(dot(search.direction, search.old_direction), 0.1, 0.9999)
    latest = (search.old_radius / search.ray.radius - cosine) / jnp.sqrt(1 - cosine**2)
    mean = 0.6 * search.best_turn + 0.4 * jnp.clip(
        latest, 0.3 * search.best_turn, 3 * search.best_turn
    )
    return jnp.where(search.rounds > 0, jnp.clip(mean, 0.02, 1.5), search.best_turn)


def _towards_the_source(offset: Image) -> Ray:
    """Returns the search from an adversarial image, with the source as its clean end."""
    radius = length(offset)
    return Ray.at(radius / 2, math.log(2))._replace(adversarial=radius)


def _root_of_size(task: Task) -> Scalar:
    """Returns the length of noise with deviation 1."""
    return jnp.sqrt(jnp.float32(task.source.size) * task.changeable_share)
