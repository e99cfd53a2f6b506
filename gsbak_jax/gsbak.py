"""GSBA^K, as published."""

import dataclasses
import enum
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array

from gsbak_jax import boundary, dct, estimators
from gsbak_jax.estimators import Reading
from querax import Answer, Attack, Status, Task, select
from querax.distances import length, unit
from querax.settings import require_integer, require_positive
from querax.status import first_status
from querax.types import Count, Flag, Image, Key, Scalar

# The search has stalled after so many probes in a row that leave the margin as it was.
_PATIENCE = 300


class Phase(enum.IntEnum):
    PROBE = 0  # Estimating the gradient at the anchor.
    STEP = 1  # Testing a step of the walk.
    SEARCH = 2  # Looking for the next boundary point.


class Point(NamedTuple):
    """A queried image, with its answer."""

    image: Image
    reading: Reading


class Search(NamedTuple):
    phase: Count
    anchor: Point  # Where the walk stands, or the latest boundary point.
    kept: Point  # The adversarial end of the boundary search.
    direction: Image  # The weighted sum of probes; after the last, the step or the tangent.
    largest_weight: Scalar
    probes: Count  # Made at this anchor.
    ignored_probes: Count
    bracket: boundary.Bracket
    boundary_points: Count
    first_boundary_queries: Count
    first_boundary_distance: Scalar


@dataclasses.dataclass(frozen=True)
class GSBAK(Attack[Search]):
    """The geometric score-based attack on the top K predictions.

    It walks along estimated gradients until the goal is met, and bisects back to the
    boundary. Round n then estimates the boundary's normal from `base_probes * sqrt(n + 1)`
    probes, and finds a closer boundary point on a semicircle in that direction.

    Attributes:
        reduction_factor: Probes use the lowest `1 / reduction_factor` of the frequencies
            along each axis. At 32x32, 1 works best.
        base_probes: The probes for each step of the walk, and for the first round.
        step_size: The L2 length of a step of the walk.
        probe_scale: The standard deviation of a probe's DCT coefficients.
        tolerance: The L2 gap at which a bisection stops.
        input_scale: The standard deviation by which the model normalises its input. The
            three lengths above are in those normalised units, as in the authors' code.

    Reference:
        Reza, Jin, Wu and Dai, "GSBA^K: top-K Geometric Score-based Black-box Attack", 2025.
    """

    reduction_factor: int = 4
    base_probes: int = 30
    step_size: float = 6.0
    probe_scale: float = 2e-4
    tolerance: float = 1e-4
    input_scale: float = 0.226

    norm = "l2"
    needs_scores = True

    def __post_init__(self) -> None:
        for name in ("reduction_factor", "base_probes"):
            require_integer(name, getattr(self, name), minimum=1)
        for name in ("step_size", "probe_scale", "tolerance", "input_scale"):
            require_positive(name, getattr(self, name))

    def init(self, task: Task) -> Search:
        if self.reduction_factor > min(task.source.shape[:2]):
            raise ValueError(
                f"reduction_factor={self.reduction_factor} leaves no frequencies in an image "
                f"shaped {task.source.shape}; lower it"
            )
        origin = Point(task.origin, Reading.blank(task.goal))
        return Search(
            phase=jnp.int32(Phase.PROBE if task.start is None else Phase.SEARCH),
            anchor=origin,
            kept=origin,
            direction=jnp.zeros_like(task.source),
            largest_weight=jnp.float32(0),
            probes=jnp.int32(0),
            ignored_probes=jnp.int32(0),
            bracket=boundary.line(),
            boundary_points=jnp.int32(0),
            first_boundary_queries=jnp.int32(-1),
            first_boundary_distance=jnp.float32(jnp.inf),
        )

    def begin(self, search: Search, task: Task, answer: Answer) -> Search:
        origin = Point(task.origin, Reading.of(answer, task.goal))
        return search._replace(anchor=origin, kept=origin)

    def ask(self, search: Search, task: Task) -> Image:
        anchor = search.anchor.image
        offset = anchor - task.source
        along, across = boundary.coordinates(search.bracket)
        on_path = task.source + along * offset + across * length(offset) * search.direction
        probe = anchor + self.smallest_probe(task.key, anchor.shape)
        step = anchor + self.step_size * self.input_scale * search.direction
        return jnp.where(
            search.phase == Phase.PROBE, probe, jnp.where(search.phase == Phase.STEP, step, on_path)
        )

    def tell(self, search: Search, task: Task, query: Image, answer: Answer) -> Search:
        point = Point(query, Reading.of(answer, task.goal))
        return select(
            search.phase == Phase.PROBE,
            self._after_probe(search, task, point, answer.valid),
            select(
                search.phase == Phase.STEP,
                self._after_step(search, point, answer.valid),
                self._after_search_query(search, task, point),
            ),
        )

    def _after_probe(self, search: Search, task: Task, probe: Point, valid: Flag) -> Search:
        anchor, walking = search.anchor, search.boundary_points == 0
        on_walk, on_boundary = (
            (estimators.targeted_walk, estimators.targeted_boundary)
            if task.goal.is_targeted
            else (estimators.untargeted_walk, estimators.untargeted_boundary)
        )
        readings = anchor.reading, probe.reading
        weight = jnp.where(walking, on_walk(*readings), on_boundary(*readings))
        direction, largest_weight = estimators.accumulate(
            search.direction,
            jnp.where(search.probes == 0, 0, search.largest_weight),
            jnp.where(valid, weight, 0),
            probe.image - anchor.image,
        )
        responded = valid & (probe.reading.margin != anchor.reading.margin)
        search = search._replace(
            direction=direction,
            largest_weight=largest_weight,
            probes=search.probes + 1,
            ignored_probes=jnp.where(responded, 0, search.ignored_probes + 1),
        )
        rounds = jnp.maximum(search.boundary_points, 1).astype(jnp.float32)
        enough = search.probes >= jnp.floor(self.base_probes * jnp.sqrt(rounds)).astype(jnp.int32)
        return select(enough, self._follow_gradient(search, task), search)

    def _follow_gradient(self, search: Search, task: Task) -> Search:
        search = search._replace(probes=jnp.int32(0))
        gradient = unit(search.direction)
        stepping = search._replace(phase=jnp.int32(Phase.STEP), direction=gradient)

        outwards = unit(search.anchor.image - task.source)
        cosine = jnp.sum(gradient * outwards)
        sideways = gradient - cosine * outwards
        sine = length(sideways)
        searching = search._replace(
            phase=jnp.int32(Phase.SEARCH),
            direction=unit(sideways),
            bracket=(
                boundary.curved_search(jnp.arctan2(sine, cosine))
                if task.goal.is_targeted
                else boundary.flat_search()
            ),
        )
        # A gradient along the perturbation spans no plane, so the boundary point stays.
        return select(search.boundary_points == 0, stepping, select(sine > 1e-6, searching, search))

    def _after_step(self, search: Search, point: Point, valid: Flag) -> Search:
        phase = jnp.where(point.reading.adversarial, Phase.SEARCH, Phase.PROBE).astype(jnp.int32)
        # Probes around a point without scores would tell nothing, so such a step is undone.
        anchor = select(valid, point, search.anchor)
        return search._replace(phase=phase, anchor=anchor, kept=anchor)

    def _after_search_query(self, search: Search, task: Task, point: Point) -> Search:
        radius = length(search.anchor.image - task.source)
        tolerance = self.tolerance * self.input_scale
        outcome = boundary.narrow(search.bracket, point.reading.adversarial, radius, tolerance)
        kept = select(outcome.keep, point, search.kept)
        search = search._replace(
            anchor=select(outcome.reanchor | outcome.finished, kept, search.anchor),
            kept=kept,
            bracket=outcome.bracket,
        )
        first = search._replace(
            first_boundary_queries=task.queries + 1,
            first_boundary_distance=radius * outcome.bracket.adversarial_end,
        )
        arrived = select(search.boundary_points == 0, first, search)._replace(
            phase=jnp.int32(Phase.PROBE), boundary_points=search.boundary_points + 1
        )
        return select(outcome.finished, arrived, search)

    def status(self, search: Search) -> Count:
        return first_status((search.ignored_probes >= _PATIENCE, Status.STALLED))

    def diagnostics(self, search: Search) -> dict[str, Array]:
        return {
            "boundary_points": search.boundary_points,
            "first_boundary_queries": search.first_boundary_queries,
            "first_boundary_distance": search.first_boundary_distance,
        }

    def smallest_probe(self, key: Key, shape: tuple[int, ...]) -> Image:
        noise = dct.low_frequency_noise(key, shape, self.reduction_factor)
        return self.probe_scale * self.input_scale * noise

    def for_8_bit(self) -> None:
        return None
