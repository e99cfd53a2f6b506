"""An L2 attack that learns where to probe, and never bisects."""

import dataclasses
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from gsbak_jax.atoms import Basis
from gsbak_jax.cosines import Knowledge, LocalCosines, Probes
from gsbak_jax.probe_length import ProbeLength, Resolution
from gsbak_jax.stepping import BoundaryHolder, StepRule
from querax import Answer, Attack, Goal, Status, Task, select, when
from querax.distances import length
from querax.levels import round_image
from querax.settings import require_between, require_choice, require_positive
from querax.status import first_status
from querax.types import Count, Flag, Image, Real, Scalar

_SILENT_ROUNDS_TO_STALL = 10
_ROUND_OFF = 3e-7  # Equal scores can give objectives that differ by this share.


class Heard(NamedTuple):
    """The answers of a round: first the centre's, then the probes'."""

    objective: Float[Array, " queries"]
    surplus: Float[Array, " queries"]  # The margin beyond what a success needs.
    adversarial: Bool[Array, " queries"]
    valid: Bool[Array, " queries"]


class Round(NamedTuple):
    """A centre and its probes. All are planned before any is answered."""

    probes: Probes
    probe_length: Scalar
    # The walk arrives close but late. So one of its queries, the scout, tries a multiple of
    # the perturbation as an early result. This is that multiple, or 0 if there is no scout.
    scout: Scalar
    heard: Heard
    answered: Count


class Iterate(NamedTuple):
    """Where the search stands, and how it came there."""

    point: Image
    previous: Image  # The last point that had scores.
    velocity: Image
    step: Scalar
    objective: Scalar  # At `previous`, in units of the deficit.
    promised: Scalar  # The gain that the slopes there predicted.
    walking: Flag  # Whether no centre has been adversarial yet.
    scout_length: Scalar


class Search(NamedTuple):
    iterate: Iterate
    round: Round
    knowledge: Knowledge
    resolution: Resolution
    deficit: Scalar  # The margin that the source lacks, which sets the scale of scores.


class Parts(NamedTuple):
    directions: LocalCosines
    steps: StepRule
    probe_length: ProbeLength
    holder: BoundaryHolder


@dataclasses.dataclass(frozen=True)
class AdaptiveGSBAK(Attack[Search]):
    """Finds a small L2 change that meets any goal, from scores.

    A round queries a centre, and probes a few local cosines around it. It then turns the
    perturbation towards their slopes, and rescales it to stay on the boundary.
    docs/adaptive.md has the method. The defaults suit any image size and goal.

    A start, if given, is only a first result: walking from the source gets closer.

    Attributes:
        angle: How far the first rounds turn the perturbation, in radians for 12 probes.
        momentum: The share of each step that repeats the one before.
        learn_energy: Whether to learn which blocks and frequencies matter.
        low_pass: How strongly long steps favour low frequencies; 0 for not at all.
        staleness: Whether to pass over atoms that were probed lately.
        shortest_probe: The least L2 length of a probe. It grows by itself if the
            model's rounding drowns it.

    Example:
        >>> querax.run(AdaptiveGSBAK(), model, images, goal, key=key, budget=200).found.tolist()
        [True, True]
    """

    angle: Real = 0.25
    momentum: Real = 0.35
    learn_energy: bool = True
    low_pass: Real = 1.0
    staleness: bool = True
    shortest_probe: Real = 1e-3

    norm = "l2"
    needs_scores = True
    survives_rounding = True

    def __post_init__(self) -> None:
        require_positive("angle", self.angle, maximum=1)
        require_positive("shortest_probe", self.shortest_probe)
        require_between("momentum", self.momentum, 0, 0.99)
        require_between("low_pass", self.low_pass, 0, 1000)
        require_choice("learn_energy", self.learn_energy)
        require_choice("staleness", self.staleness)

    def _parts(self, task: Task) -> Parts:
        """Sets each part for the image's size; docs/adaptive.md lists the values."""
        height, width, channels = shape = task.source.shape
        size, probes = _relative_size(shape), self.round_size(shape) - 1
        basis, curvature = Basis(shape, side=round(8 * size**0.32)), 90 * size**0.14
        # A probe outlasts rounding to 8 bits if it moves its pixels by about one level.
        values = min(basis.side, height) * min(basis.side, width) * channels
        shortest = jnp.maximum(self.shortest_probe, task.quantize * 0.6 * math.sqrt(values) / 255)
        return Parts(
            LocalCosines(
                basis,
                probes,
                task.mask,
                self.low_pass * curvature,
                self.learn_energy,
                self.staleness,
            ),
            StepRule(probes, self.angle, 0.029 * size**0.47, round(2 * size**0.41)),
            ProbeLength(shortest, longest=basis.side / 8),
            BoundaryHolder(),
        )

    def round_size(self, shape: tuple[int, ...]) -> int:
        return 1 + min(round(12 * _relative_size(shape) ** 0.18), math.prod(shape))

    def independent_queries(self, search: Search, task: Task) -> Count:
        return self.round_size(task.source.shape) - search.round.answered

    def skip(self, search: Search, count: Count) -> Search:
        return search._replace(round=search.round._replace(answered=search.round.answered + count))

    def init(self, task: Task) -> Search:
        parts, zero = self._parts(task), jnp.float32(0)
        iterate = Iterate(
            point=task.source,
            previous=task.source,
            velocity=jnp.zeros_like(task.source),
            step=jnp.float32(parts.steps.first_step),
            objective=zero,
            promised=zero,
            walking=jnp.asarray(True),
            scout_length=4 * parts.steps.stride(parts.steps.first_step),
        )
        return self._plan(task, iterate, parts.directions.init(), parts.probe_length.init(), zero)

    def hear_source(self, search: Search, task: Task, answer: Answer) -> Search:
        deficit = jnp.maximum(answer.clearance - answer.margin, 1e-30)
        return _hear(search._replace(deficit=deficit), task.goal, answer)

    def resume(self, search: Search, task: Task, image: Image, answer: Answer) -> Search:
        iterate = search.iterate._replace(point=image, previous=image, walking=jnp.asarray(False))
        resolution = search.resolution._replace(silent_rounds=jnp.int32(0))
        search = self._plan(task, iterate, search.knowledge, resolution, search.deficit)
        return _hear(search, task.goal, answer)

    def _plan(
        self,
        task: Task,
        iterate: Iterate,
        knowledge: Knowledge,
        resolution: Resolution,
        deficit: Scalar,
    ) -> Search:
        parts, radius = self._parts(task), length(iterate.point - task.source)
        step = parts.steps.due(iterate.step, iterate.walking, radius, task.queries)
        can_scout = not task.goal.is_targeted and parts.steps.probes > 3
        scouts = can_scout & iterate.walking & (radius > 0)
        queries = 1 + parts.steps.probes
        planned = Round(
            parts.directions.choose(task.key, knowledge, step, iterate.walking),
            parts.probe_length.of(resolution, step),
            jnp.where(scouts, iterate.scout_length / radius, 0),
            Heard(*jnp.zeros((2, queries), jnp.float32), *jnp.zeros((2, queries), bool)),
            jnp.int32(0),
        )
        return Search(iterate._replace(step=step), planned, knowledge, resolution, deficit)

    def ask(self, search: Search, task: Task) -> Image:
        parts, index = self._parts(task), search.round.answered - 1
        is_scout, is_echo = _stand_ins(search, index)
        share = jnp.where(is_echo, parts.probe_length.echo_share, 1.0)
        probe_length = jnp.where((index < 0) | is_scout, 0, share * search.round.probe_length)
        index = jnp.where(is_echo, 0, jnp.maximum(index, 0))
        probe = parts.directions.probe(search.round.probes, index, probe_length)
        point = search.iterate.point
        centre = round_image(point, task.source) if task.quantize else point
        scout = task.source + search.round.scout * (point - task.source)
        return jnp.where(is_scout, scout, centre + probe)

    def tell(self, search: Search, task: Task, query: Image, answer: Answer) -> Search:
        search = _hear(search, task.goal, answer)
        # Rounds have one length, so a batch ends them together and pays for this once a round.
        return when(self.independent_queries(search, task) == 0, self._end_round, search, task)

    def _end_round(self, search: Search, task: Task) -> Search:
        parts, heard, probe_length = (
            self._parts(task),
            search.round.heard,
            search.round.probe_length,
        )
        is_scout, is_echo = _stand_ins(search, jnp.arange(parts.steps.probes, dtype=jnp.int32))
        measured = ~is_scout & ~is_echo
        changes = heard.objective[1:] - heard.objective[0]
        responded = jnp.abs(changes) > _ROUND_OFF * (jnp.abs(heard.objective[0]) + search.deficit)
        # From here on, scores are in units of the deficit.
        changes = (
            jnp.where(heard.valid[0] & heard.valid[1:] & responded, changes, 0) / search.deficit
        )
        # The signs are random, so what long probes share is curvature and the centre's rounding.
        usual = jnp.maximum(
            parts.probe_length.step_share * search.iterate.step, self.shortest_probe
        )
        is_long = (probe_length > usual) & (parts.steps.probes > 3)
        slopes = (changes - jnp.where(is_long, jnp.mean(changes, where=measured), 0)) / probe_length

        probes = parts.directions.only(search.round.probes, measured)
        iterate, turn = self._move(search, task, probes, slopes)
        scouted = iterate.scout_length * jnp.where(
            jnp.any(is_scout & heard.adversarial[1:]), 0.7, 2
        )
        scouted = jnp.minimum(scouted, math.sqrt(task.source.size))
        return self._plan(
            task,
            iterate._replace(scout_length=select(jnp.any(is_scout), scouted, iterate.scout_length)),
            parts.directions.learn(search.knowledge, probes, slopes, turn),
            parts.probe_length.update(search.resolution, changes, measured, probe_length),
            search.deficit,
        )

    def _move(
        self, search: Search, task: Task, probes: Probes, slopes: Float[Array, " probes"]
    ) -> tuple[Iterate, Scalar]:
        """Returns the next iterate, and the angle by which its perturbation has turned."""
        parts, old = self._parts(task), search.iterate
        centre = Heard(*(answers[0] for answers in search.round.heard))
        perturbation, objective = old.point - task.source, centre.objective / search.deficit
        radius, walking = length(perturbation), old.walking & ~centre.adversarial
        adapted = parts.steps.adapted(old.step, objective - old.objective, old.promised)
        step = parts.steps.due(adapted, walking, radius, task.queries - parts.steps.probes)
        stride = parts.steps.stride(step)
        turn = jnp.minimum(stride / jnp.maximum(radius, 1e-12), 1)

        direction, slope = parts.directions.ascent(probes, slopes, step)
        velocity = self.momentum * old.velocity + (1 - self.momentum) * direction
        walked = perturbation + stride * velocity
        turned = walked - parts.directions.outdated(probes, perturbation)
        if task.mask is not None:
            walked, turned = (jnp.where(task.mask[..., None], x, 0) for x in (walked, turned))
        held = parts.holder.rescaled(turned, radius, centre.surplus / search.deficit, turn)
        point = jnp.clip(task.source + jnp.where(walking, walked, held), 0, 1)
        measured = objective, stride * slope
        new = Iterate(point, old.point, velocity, step, *measured, walking, old.scout_length)
        # Probes around a point without scores tell nothing, so the step to it is undone.
        return select(centre.valid, new, old._replace(point=old.previous)), turn

    def status(self, search: Search) -> Count:
        stalled = search.resolution.silent_rounds >= _SILENT_ROUNDS_TO_STALL
        return first_status((stalled, Status.STALLED))


def _relative_size(shape: tuple[int, ...]) -> float:
    return max(shape[0] * shape[1] / 32**2, 1)


def _stand_ins(search: Search, index: Array) -> tuple[Array, Array]:
    """Says whether the scout, or the echo, takes the place of the probe with this index."""
    last = len(search.round.heard.valid) - 2
    is_scout = (search.round.scout > 0) & (index == last - 1)
    return is_scout, search.resolution.wants_echo & (index == last) & (last > 0)


def _hear(search: Search, goal: Goal, answer: Answer) -> Search:
    objective = _objective(answer, goal, search.deficit)
    new = Heard(objective, answer.margin - answer.clearance, answer.adversarial, answer.valid)
    place = search.round.answered
    is_next = jnp.arange(len(search.round.heard.valid), dtype=jnp.int32) == place
    heard = Heard(*map(jnp.where, [is_next] * len(new), new, search.round.heard))
    return search._replace(round=search.round._replace(heard=heard, answered=place + 1))


def _objective(answer: Answer, goal: Goal, deficit: Scalar) -> Scalar:
    """Returns the margin with a soft minimum and maximum, so that all close classes count."""
    rising, falling = goal.sides(answer.logits)
    temperature = jnp.minimum(deficit / 10, 1)
    scores = (answer.logits - jnp.max(answer.logits)) * (1 / temperature)
    return -temperature * (
        jax.nn.logsumexp(-scores, where=rising) + jax.nn.logsumexp(scores, where=falling)
    )
