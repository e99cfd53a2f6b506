"""What GSBA^K and CGBA share: estimate the boundary's normal, then search a semicircle."""

import abc
import dataclasses
import enum
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array

from gsbak_jax import boundary, dct, estimators
from gsbak_jax.estimators import Reading
from querax import Attack, Goal, Status, Task, select, when
from querax.control import overwrite
from querax.distances import dot, length, unit
from querax.settings import require_integer, require_positive
from querax.status import first_status
from querax.types import Count, Flag, Image, Key, Real, Scalar, Whole

# The search has stalled after so many probes in a row that leave the margin as it was.
_PATIENCE = 300
_MOST_NOISE_DRAWS = 500


class Phase(enum.IntEnum):
    PROBE = 0  # Estimating the gradient at the anchor.
    STEP = 1  # Testing a step of the walk.
    SEARCH = 2  # Looking for the next boundary point.
    NOISE = 3  # Adding ever more noise, in place of the walk.


class Point(NamedTuple):
    """A queried image, with its answer."""

    image: Image
    reading: Reading

    def replaced_if(self, condition: Flag | bool, other: Point) -> Point:
        image = overwrite(condition, other.image, self.image)
        return Point(image, select(condition, other.reading, self.reading))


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
class Geometric(Attack[Search]):
    """The search for ever closer boundary points. `GSBAK` describes the settings."""

    reduction_factor: int = 4
    base_probes: Whole = 30
    probe_scale: Real = 2e-4
    tolerance: Real = 1e-4
    input_scale: Real = 0.226

    norm = "l2"

    def __post_init__(self) -> None:
        for name in ("reduction_factor", "base_probes"):
            require_integer(name, getattr(self, name), minimum=1)
        for name in ("probe_scale", "tolerance", "input_scale"):
            require_positive(name, getattr(self, name))

    @abc.abstractmethod
    def _read(self, answer: Any, goal: Goal) -> tuple[Reading, Flag]:
        """Returns what the estimators use of an answer, and whether it is valid."""

    @abc.abstractmethod
    def _weight(self, anchor: Reading, probe: Reading, goal: Goal, walking: Flag) -> Scalar:
        """Returns a probe's weight in the estimate of the gradient."""

    @abc.abstractmethod
    def _stride(self) -> Real:
        """Returns the length of a step of the walk, or the growth of noise that replaces it."""

    def _expects_curvature(self, goal: Goal) -> bool:
        return goal.is_targeted

    def init(self, task: Task) -> Search:
        if self.reduction_factor > min(task.source.shape[:2]):
            raise ValueError(
                f"reduction_factor={self.reduction_factor} leaves no frequencies in an image "
                f"shaped {task.source.shape}; lower it"
            )
        origin = Point(task.origin, Reading.blank(task.goal))
        opening = Phase.NOISE if self.needs_start else Phase.PROBE
        return Search(
            phase=jnp.int32(opening if task.start is None else Phase.SEARCH),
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

    def begin(self, search: Search, task: Task, answer: Any) -> Search:
        origin = Point(task.origin, self._read(answer, task.goal)[0])
        return search._replace(anchor=origin, kept=origin)

    def _probes_left(self, search: Search) -> Count:
        rounds = jnp.maximum(search.boundary_points, 1).astype(jnp.float32)
        return (jnp.float32(self.base_probes) * jnp.sqrt(rounds)).astype(jnp.int32) - search.probes

    def round_size(self, shape: tuple[int, ...]) -> None:
        return None

    def independent_queries(self, search: Search, task: Task) -> Count:
        return jnp.where(search.phase == Phase.PROBE, self._probes_left(search), 1)

    def ask(self, search: Search, task: Task) -> Image:
        anchor = search.anchor.image
        along, across = boundary.coordinates(search.bracket)
        sideways = across * length(anchor - task.source) * search.direction
        on_path = anchor + (1 - along) * (task.source - anchor) + sideways
        probe = anchor + self.smallest_probe(task.key, anchor.shape)
        query = jnp.where(search.phase == Phase.PROBE, probe, on_path)
        stride = self._stride() * self.input_scale
        if not self.needs_start:
            return jnp.where(search.phase == Phase.STEP, anchor + stride * search.direction, query)

        def noisy(_: Image, key: Key, draws: Count) -> Image:
            noise = jax.random.normal(key, anchor.shape, jnp.float32)
            return task.source + stride * (draws + 1).astype(jnp.float32) * noise

        return when(search.phase == Phase.NOISE, noisy, query, task.key, search.probes)

    def tell(self, search: Search, task: Task, query: Image, answer: Any) -> Search:
        reading, valid = self._read(answer, task.goal)
        point = Point(query, reading)
        is_probe = search.phase == Phase.PROBE
        search = select(
            task.if_heard(is_probe), self._after_probe(search, task, point, valid), search
        )
        search = self._after_move(search, task, point, valid)
        has_enough = is_probe & (self._probes_left(search) <= 0)
        return when(task.if_heard(has_enough), self._follow_gradient, search, task)

    def _after_probe(self, search: Search, task: Task, probe: Point, valid: Flag) -> Search:
        anchor, walking = search.anchor, search.boundary_points == 0
        weight = self._weight(anchor.reading, probe.reading, task.goal, walking)
        direction, largest_weight = estimators.accumulate(
            search.direction,
            jnp.where(search.probes == 0, 0, search.largest_weight),
            jnp.where(valid, weight, 0),
            probe.image - anchor.image,
        )
        responded = valid & (probe.reading.margin != anchor.reading.margin)
        return search._replace(
            direction=direction,
            largest_weight=largest_weight,
            probes=search.probes + 1,
            ignored_probes=jnp.where(responded, 0, search.ignored_probes + 1),
        )

    def _follow_gradient(self, search: Search, task: Task) -> Search:
        search = search._replace(probes=jnp.int32(0))
        gradient = unit(search.direction)
        stepping = search._replace(phase=jnp.int32(Phase.STEP), direction=gradient)

        outwards = unit(search.anchor.image - task.source)
        cosine = dot(gradient, outwards)
        sideways = gradient - cosine * outwards
        sine = length(sideways)
        searching = search._replace(
            phase=jnp.int32(Phase.SEARCH),
            direction=unit(sideways),
            bracket=(
                boundary.curved_search(jnp.arctan2(sine, cosine))
                if self._expects_curvature(task.goal)
                else boundary.flat_search()
            ),
        )
        # A gradient along the perturbation spans no plane, so the boundary point stays.
        return select(search.boundary_points == 0, stepping, select(sine > 1e-6, searching, search))

    def _after_move(self, search: Search, task: Task, point: Point, valid: Flag) -> Search:
        """Takes any query but a probe: a step of the walk, noise, or a point of a search."""
        adversarial, is_search = point.reading.adversarial, search.phase == Phase.SEARCH
        is_noise = search.phase == Phase.NOISE
        # Probes around a point without scores would tell nothing, so such a step is undone.
        walks = ((search.phase == Phase.STEP) & valid) | (is_noise & adversarial)
        walked = search._replace(
            phase=jnp.select(
                [adversarial, is_noise], [Phase.SEARCH, Phase.NOISE], Phase.PROBE
            ).astype(jnp.int32),
            probes=jnp.where(is_noise & ~adversarial, search.probes + 1, 0),
        )
        searched, outcome = self._after_search_query(search, task, adversarial)
        search = select(is_search, searched, select(search.phase == Phase.PROBE, search, walked))

        keeps = task.if_heard(walks | (is_search & outcome.keep))
        anchors = task.if_heard(walks | (is_search & (outcome.reanchor | outcome.finished)))
        kept = search.kept.replaced_if(keeps, point)
        return search._replace(anchor=search.anchor.replaced_if(anchors, kept), kept=kept)

    def _after_search_query(
        self, search: Search, task: Task, adversarial: Flag
    ) -> tuple[Search, boundary.Outcome]:
        radius = length(search.anchor.image - task.source)
        tolerance = self.tolerance * self.input_scale
        outcome = boundary.narrow(search.bracket, adversarial, radius, tolerance)
        search = search._replace(bracket=outcome.bracket)
        first = search._replace(
            first_boundary_queries=task.queries + 1,
            first_boundary_distance=radius * outcome.bracket.adversarial_end,
        )
        arrived = select(search.boundary_points == 0, first, search)._replace(
            phase=jnp.int32(Phase.PROBE), boundary_points=search.boundary_points + 1
        )
        return select(outcome.finished, arrived, search), outcome

    def status(self, search: Search) -> Count:
        gave_up = (search.phase == Phase.NOISE) & (search.probes >= _MOST_NOISE_DRAWS)
        return first_status(
            (search.ignored_probes >= _PATIENCE, Status.STALLED), (gave_up, Status.NO_START_FOUND)
        )

    def diagnostics(self, search: Search) -> dict[str, Array]:
        return {
            "boundary_points": search.boundary_points,
            "first_boundary_queries": search.first_boundary_queries,
            "first_boundary_distance": search.first_boundary_distance,
        }

    def smallest_probe(self, key: Key, shape: tuple[int, ...]) -> Image:
        noise = dct.low_frequency_noise(key, shape, self.reduction_factor)
        return self.probe_scale * self.input_scale * noise
