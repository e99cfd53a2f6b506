"""An L2 attack that learns where to probe, and never bisects."""

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from gsbak_jax import guided
from gsbak_jax.atoms import Basis
from gsbak_jax.climbing import within_mask
from gsbak_jax.cosines import Knowledge, LocalCosines, Probes
from gsbak_jax.guide import ATOMS, Guidance, Guide
from gsbak_jax.probe_length import ProbeLength, Resolution
from gsbak_jax.rounds import Heard, Round
from gsbak_jax.search import Iterate, Search
from gsbak_jax.stepping import BoundaryHolder, StepRule
from gsbak_jax.transfer import within_stop_at
from querax import Answer, Attack, Status, Task, select, when
from querax.distances import length, unit
from querax.settings import require_between, require_choice, require_positive
from querax.status import first_status
from querax.surrogates import as_surrogates
from querax.types import Count, Image, Real, Scalar

_SILENT_ROUNDS_TO_STALL = 10
_GUIDED_PROBES = 8  # A surrogate's gradients are soon out of date, so its rounds are short.


class Parts(NamedTuple):
    directions: LocalCosines
    steps: StepRule
    probe_length: ProbeLength
    holder: BoundaryHolder
    guide: Guide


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
        surrogate: A differentiable JAX model, or a tuple of them, whose gradients suggest
            further directions to probe. See docs/surrogates.md.

    Example:
        >>> querax.run(AdaptiveGSBAK(), model, images, goal, key=key, budget=200).found.tolist()
        [True, True]
    """

    angle: Real = 0.25
    momentum: Real = 0.3
    learn_energy: bool = True
    low_pass: Real = 1.0
    staleness: bool = True
    shortest_probe: Real = 1e-3
    surrogate: Any = None

    norm = "l2"
    needs_scores = True
    survives_rounding = True

    def __post_init__(self) -> None:
        object.__setattr__(self, "surrogate", as_surrogates(self.surrogate))
        require_positive("angle", self.angle, maximum=1)
        require_positive("shortest_probe", self.shortest_probe)
        require_between("momentum", self.momentum, 0, 0.99)
        require_between("low_pass", self.low_pass, 0, 1000)
        require_choice("learn_energy", self.learn_energy)
        require_choice("staleness", self.staleness)

    def _parts(self, task: Task, guidance: Guidance | None = None) -> Parts:
        """Sets each part for the image's size; docs/adaptive.md lists the values."""
        height, width, channels = shape = task.source.shape
        size, probes = _relative_size(shape), self.round_size(shape) - 1
        basis, curvature = Basis(shape, side=round(8 * size**0.32)), 90 * size**0.44
        # A probe outlasts rounding to 8 bits if it moves its pixels by about one level.
        values = min(basis.side, height) * min(basis.side, width) * channels
        shortest = jnp.maximum(self.shortest_probe, task.quantize * 0.6 * math.sqrt(values) / 255)
        # Gradients are spread over the whole image, so their slopes last longer than atoms'.
        angle = self.angle * (1 + 0.9 * guided.share(guidance))
        first_step = 0.029 * size ** (0.47 if self.surrogate else 0.65)
        return Parts(
            LocalCosines(
                basis,
                probes,
                task.source,
                task.mask,
                self.low_pass * curvature,
                self.learn_energy,
                self.staleness,
                step_per_atom=0.029 / size ** (1 / 3),
                largest_bundle=round(6 * size**0.36),
            ),
            StepRule(probes, angle, first_step, round(2 * size**0.41), 1.4 * size**0.15),
            ProbeLength(shortest, longest=basis.side / 8),
            BoundaryHolder(),
            # On small images a step uses up more of the estimated gradient.
            Guide(self.surrogate, probes, gradient_memory=0.7 - 0.3 / size),
        )

    def round_size(self, shape: tuple[int, ...]) -> int:
        probes = _GUIDED_PROBES if self.surrogate else round(12 * _relative_size(shape) ** 0.18)
        return 1 + min(probes, math.prod(shape))

    def independent_queries(self, search: Search, task: Task) -> Count:
        left = self.round_size(task.source.shape) - search.round.answered
        return (
            left if search.guidance is None else jnp.where(search.guidance.is_transferring, 1, left)
        )

    def skip(self, search: Search, count: Count) -> Search:
        return search._replace(round=search.round._replace(answered=search.round.answered + count))

    def init(self, task: Task) -> Search:
        parts = self._parts(task)
        guidance = parts.guide.init(task) if self.surrogate else None
        learned = parts.directions.init(), parts.probe_length.init(), jnp.float32(0), guidance
        return self._plan(task, self._at_source(task), *learned)

    def _at_source(self, task: Task) -> Iterate:
        zero = jnp.float32(0)
        return Iterate(
            point=task.source,
            previous=task.source,
            velocity=jnp.zeros_like(task.source),
            step=jnp.float32(self._parts(task).steps.first_step),
            objective=zero,
            promised=zero,
            walking=jnp.asarray(True),
            scout_length=jnp.float32(0.7 * _relative_size(task.source.shape) ** 0.8),
        )

    def hear_source(self, search: Search, task: Task, answer: Answer) -> Search:
        deficit = jnp.maximum(answer.clearance - answer.margin, 1e-30)
        search = guided.with_hint(search._replace(deficit=deficit), task, answer)
        return search._replace(round=search.round.after(answer, task.goal, deficit))

    def resume(self, search: Search, task: Task, image: Image, answer: Answer) -> Search:
        iterate = search.iterate._replace(point=image, previous=image, walking=jnp.asarray(False))
        resolution = search.resolution._replace(silent_rounds=jnp.int32(0))
        if (guidance := guided.with_hint(search, task, answer).guidance) is not None:
            guidance = guidance._replace(rounds=jnp.maximum(guidance.rounds, 2))
        search = self._plan(task, iterate, search.knowledge, resolution, search.deficit, guidance)
        return search._replace(round=search.round.after(answer, task.goal, search.deficit))

    def _plan(
        self,
        task: Task,
        iterate: Iterate,
        knowledge: Knowledge,
        resolution: Resolution,
        deficit: Scalar,
        guidance: Guidance | None,
    ) -> Search:
        parts, radius = self._parts(task, guidance), length(iterate.point - task.source)
        step = parts.steps.due(iterate.step, iterate.walking, radius, task.queries)
        can_scout = not task.goal.is_targeted and parts.steps.probes > 3
        scouts = can_scout & iterate.walking & (radius > 0)
        scout_length = jnp.maximum(iterate.scout_length, within_stop_at(task))
        planned = Round(
            parts.directions.choose(task.key, knowledge, step, iterate.walking),
            parts.probe_length.of(resolution, step),
            jnp.where(scouts, scout_length / radius, 0),
            Heard.nothing(1 + parts.steps.probes),
            jnp.int32(0),
        )
        search = Search(iterate._replace(step=step), planned, knowledge, resolution, deficit, None)
        if guidance is None:
            return search
        key = jax.random.fold_in(task.key, 1)
        return search._replace(guidance=parts.guide.plan(guidance, key, search.measured()))

    def ask(self, search: Search, task: Task) -> Image:
        parts, place = self._parts(task), search.round.answered - 1
        is_scout, is_echo = search.stand_ins(place)
        share = jnp.where(is_echo, parts.probe_length.echo_share, 1.0)
        share = jnp.where((place < 0) | is_scout, 0, share)
        index = jnp.where(is_echo, 0, jnp.maximum(place, 0))
        probe = parts.directions.probe(
            search.round.probes, index, share * search.round.probe_length
        )
        scout = task.source + search.round.scout * (search.iterate.point - task.source)
        query = jnp.where(is_scout, scout, search.centre(task) + probe)
        if self.surrogate:
            return guided.ask(parts.guide, search, task, query, index, share)
        return query

    def tell(self, search: Search, task: Task, query: Image, answer: Answer) -> Search:
        search = search._replace(round=search.round.after(answer, task.goal, search.deficit))
        if self.surrogate:
            search = guided.tell(self._parts(task).guide, search, task, query, answer)
        # Rounds have one length, so a batch ends them together and pays for this once a round.
        has_ended = search.round.answered == self.round_size(task.source.shape)
        return when(task.if_heard(has_ended), self._end_round, search, task)

    def _end_round(self, search: Search, task: Task) -> Search:
        parts, guidance = self._parts(task), search.guidance
        heard, probe_length = search.round.heard, search.round.probe_length
        measured = search.measured()
        changes = heard.changes(search.deficit)  # From here on, scores are in its units.
        # The signs are random, so what long probes share is curvature and the centre's rounding.
        usual = jnp.maximum(parts.probe_length.usual(search.iterate.step), self.shortest_probe)
        is_long = (probe_length > usual) & (parts.steps.probes > 3)
        # In a fast search that mean is mostly noise.
        shared = jnp.where(task.noise > 0, 0.3, 1) * jnp.mean(changes, where=measured)
        slopes = (changes - jnp.where(is_long, shared, 0)) / probe_length
        resolution = parts.probe_length.update(
            search.resolution, changes, measured, probe_length, task.noise / search.deficit
        )

        has_atoms = measured
        if guidance is not None:
            has_atoms &= ~guidance.is_transferring & (guidance.families == ATOMS)
        probes = parts.directions.only(search.round.probes, has_atoms)
        iterate, turn = self._move(search, task, probes, slopes)
        iterate = iterate._replace(scout_length=_next_scout(search, task))
        knowledge = parts.directions.learn(search.knowledge, probes, slopes, turn)
        if guidance is not None:
            iterate = guided.next_iterate(search, task, self._at_source(task), iterate, slopes)
            resolution = select(guidance.is_transferring, search.resolution, resolution)
            guidance = parts.guide.learn(guidance, slopes, measured & ~guidance.is_transferring)
        return self._plan(task, iterate, knowledge, resolution, search.deficit, guidance)

    def _move(
        self, search: Search, task: Task, probes: Probes, slopes: Float[Array, " probes"]
    ) -> tuple[Iterate, Scalar]:
        """Returns the next iterate, and the angle by which its perturbation has turned."""
        parts, old = self._parts(task, search.guidance), search.iterate
        centre = Heard(*(answers[0] for answers in search.round.heard))
        perturbation, objective = old.point - task.source, centre.objective / search.deficit
        radius, walking = length(perturbation), old.walking & ~centre.adversarial
        adapted = parts.steps.adapted(old.step, objective - old.objective, old.promised)
        step = parts.steps.due(adapted, walking, radius, task.queries - parts.steps.probes)
        stride = parts.steps.stride(step)
        direction, slope = parts.directions.ascent(probes, slopes, step)
        if search.guidance is not None:
            gradient = slope * direction + search.guidance.gradient
            direction, slope = unit(gradient), length(gradient)
            longest = guided.longest_stride(search.guidance, task, slope, radius)
            stride = jnp.where(walking, stride, jnp.minimum(stride, longest))
        turn = jnp.minimum(stride / jnp.maximum(radius, 1e-12), 1)
        # The guide's estimate has a memory of its own.
        momentum = self.momentum * (1 - 0.5 * guided.share(search.guidance))
        velocity = momentum * old.velocity + (1 - momentum) * direction
        walked = within_mask(perturbation + stride * velocity, task)
        turned = within_mask(walked - parts.directions.outdated(probes, perturbation), task)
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


def _next_scout(search: Search, task: Task) -> Scalar:
    """Shortens a scout that succeeded, and lengthens one that failed."""
    factor = jnp.where(search.round.heard.adversarial[-2], 0.6, 2)
    factor = jnp.where(search.round.scout > 0, factor, 1)
    return jnp.minimum(factor * search.iterate.scout_length, math.sqrt(task.source.size))
