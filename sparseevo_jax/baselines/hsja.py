"""HopSkipJump, with the projection onto few pixels of SparseEvo's Appendix A.8."""

import dataclasses
import enum
import math
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from querax import Attack, Status, Task, select, when
from querax.distances import length, unit
from querax.noise import sample
from querax.pixels import changed_pixels, largest, pixel_count
from querax.settings import require_choice, require_integer
from querax.status import first_status
from querax.types import Count, Flag, Image, Key, Scalar, Whole

_MOST_DRAWS = 1000
_MOST_PROBES = 10_000
_MOST_HALVINGS = 30
_MOST_BISECTIONS = 24  # Float32 resolves no more.
_FIRST_PROBE_LENGTH = 0.1
# The query counts of SparseEvo's Table 5, at which the iterate's pixels are noted.
MILESTONES = (500, 1000, 2000, 4000, 8000, 12_000, 16_000, 20_000)


class Phase(enum.IntEnum):
    DRAW = 0  # Drawing random images, until one is adversarial.
    SETTLE = 1  # Bisecting the start or a projection towards the source.
    PROBE = 2
    STEP = 3  # Halving a step along the estimate, until it is adversarial.
    BISECT = 4  # Bisecting that step towards the source.
    PROJECT = 5  # Bisecting on the number of pixels to keep.


class Stage(NamedTuple):
    phase: Count
    queries: Count
    # The ends of a bisection: shares of the distance, or numbers of pixels.
    clean_end: Scalar
    adversarial_end: Scalar

    @classmethod
    def first(cls, phase: Phase | Count, adversarial_end: float = 1) -> Stage:
        return cls(jnp.int32(phase), jnp.int32(0), jnp.float32(0), jnp.float32(adversarial_end))

    @property
    def middle(self) -> Scalar:
        middle = (self.clean_end + self.adversarial_end) / 2
        return jnp.where(self.phase == Phase.PROJECT, jnp.floor(middle), middle)


class Search(NamedTuple):
    stage: Stage
    anchor: Image  # The adversarial image from which this stage works.
    kept: Image  # Its latest adversarial query, or the anchor.
    round: Count
    # The sums of the probes that were adversarial and of those that were not, and a count.
    inside: Image
    outside: Image
    inside_count: Count
    iterate_pixels: Count  # Of the latest projection, or of the start.
    pixels_at: Int[Array, " milestones"]


@dataclasses.dataclass(frozen=True)
class L0HSJA(Attack[Search]):
    """Follows each round of the L2 HopSkipJump by the fewest of its pixels that suffice.

    Its iterate can grow again. `diagnostics` has the iterate's pixels at the end, and at
    each of `MILESTONES`: -1 if there was no iterate, or the run ended sooner.

    Attributes:
        base_probes: Round t has this many probes, times the square root of t.
        keep: Which pixels a projection keeps. The paper says both "largest", as PGD0
            does, and "smallest". "all" leaves HopSkipJump as it is.
        settle: Whether to bisect each projection back to the boundary, without which
            nearly all probes agree. The paper does not say.

    Example:
        >>> querax.run(L0HSJA(), model, images, goal, key=key, budget=200).found.tolist()
        [True, True]

    Reference:
        Chen, Jordan and Wainwright, "HopSkipJumpAttack: A Query-Efficient Decision-Based
        Attack", 2020.
    """

    base_probes: Whole = 100
    keep: Literal["largest", "smallest", "all"] = "largest"
    settle: bool = True

    norm = "l0"
    needs_scores = False
    survives_rounding = True

    def __post_init__(self) -> None:
        require_integer("base_probes", self.base_probes, minimum=1)
        require_choice("keep", self.keep, ("largest", "smallest", "all"))
        require_choice("settle", self.settle)

    def init(self, task: Task) -> Search:
        blank, has_start = jnp.zeros_like(task.source), task.start is not None
        return Search(
            stage=Stage.first(Phase.SETTLE if has_start else Phase.DRAW),
            anchor=task.origin,
            kept=task.origin,
            round=jnp.int32(0),
            inside=blank,
            outside=blank,
            inside_count=jnp.int32(0),
            iterate_pixels=_pixels(task.origin, task) if has_start else jnp.int32(-1),
            pixels_at=jnp.full(len(MILESTONES), -1, jnp.int32),
        )

    def ask(self, search: Search, task: Task) -> Image:
        stage, offset = search.stage, search.anchor - task.source
        distance, rounds = length(offset), search.round.astype(jnp.float32)
        probe_length = jnp.where(search.round == 1, _FIRST_PROBE_LENGTH, distance / offset.size)
        probe = probe_length * unit(sample(jax.random.normal, task.key, offset.shape))
        stride = distance * jax.lax.rsqrt(rounds) * jnp.exp2(-stage.queries.astype(jnp.float32))
        step = stride * self._estimate(search)
        query = jnp.where(
            (stage.phase == Phase.PROBE) | (stage.phase == Phase.STEP),
            search.anchor + jnp.where(stage.phase == Phase.PROBE, probe, step),
            task.source + stage.middle * offset,
        )

        def draw(image: Image, key: Key) -> Image:
            return jax.random.uniform(key, image.shape, jnp.float32)

        query = when(stage.phase == Phase.DRAW, draw, query, task.key)
        return when(stage.phase == Phase.PROJECT, self._project, query, search, task.source)

    def _probes(self, search: Search) -> Count:
        wanted = jnp.float32(self.base_probes) * jnp.sqrt(search.round.astype(jnp.float32))
        return jnp.minimum(wanted.astype(jnp.int32), _MOST_PROBES)

    def round_size(self, shape: tuple[int, ...]) -> None:
        return None

    def independent_queries(self, search: Search, task: Task) -> Count:
        probing = search.stage.phase == Phase.PROBE
        return jnp.where(probing, self._probes(search) - search.stage.queries, 1)

    def _estimate(self, search: Search) -> Image:
        """Sums the probes by their signs, less the mean sign unless they all agree."""
        share = search.inside_count.astype(jnp.float32) / self._probes(search).astype(jnp.float32)
        share = jnp.where(search.inside_count % self._probes(search) == 0, 0.5, share)
        return unit((1 - share) * search.inside - share * search.outside)

    def _project(self, _: Image, search: Search, source: Image) -> Image:
        change = jnp.sum(jnp.square(search.anchor - source), axis=-1)
        count = search.stage.middle.astype(jnp.int32)
        if self.keep == "smallest":
            kept = ~largest(change, change.size - count)
        else:
            kept = largest(change, count)
        return jnp.where(kept[..., None], search.anchor, source)

    def tell(self, search: Search, task: Task, query: Image, answer: Flag) -> Search:
        stage, probing = search.stage, search.stage.phase == Phase.PROBE
        stage = select(
            answer,
            stage._replace(adversarial_end=stage.middle),
            stage._replace(clean_end=stage.middle),
        )._replace(queries=stage.queries + 1)
        probe = jnp.where(probing, query - search.anchor, 0)
        search = search._replace(
            stage=stage,
            kept=jnp.where(answer & ~probing, query, search.kept),
            inside=search.inside + jnp.where(answer, probe, 0),
            outside=search.outside + jnp.where(answer, 0, probe),
            inside_count=search.inside_count + (probing & answer).astype(jnp.int32),
        )
        search = select(self._has_ended(search, answer), self._next_stage(search, task), search)
        reached = task.queries + 1 == jnp.array(MILESTONES, jnp.int32)
        return search._replace(
            pixels_at=jnp.where(reached, search.iterate_pixels, search.pixels_at)
        )

    def _has_ended(self, search: Search, adversarial: Flag) -> Flag:
        stage = search.stage
        bisections = min(math.ceil(1.5 * math.log2(search.anchor.size)), _MOST_BISECTIONS)
        endings = {
            Phase.DRAW: adversarial,
            Phase.PROBE: stage.queries >= self._probes(search),
            Phase.STEP: adversarial | (stage.queries >= _MOST_HALVINGS),
            Phase.PROJECT: stage.adversarial_end - stage.clean_end <= 1,
        }
        phases = [stage.phase == phase for phase in endings]
        return jnp.select(phases, list(endings.values()), stage.queries >= bisections)

    def _next_stage(self, search: Search, task: Task) -> Search:
        ended = search.stage.phase
        successors = {
            Phase.DRAW: Phase.SETTLE,
            Phase.SETTLE: Phase.PROBE,
            Phase.PROBE: Phase.STEP,
            Phase.STEP: Phase.BISECT,
            Phase.BISECT: Phase.PROBE if self.keep == "all" else Phase.PROJECT,
            Phase.PROJECT: Phase.SETTLE if self.settle else Phase.PROBE,
        }
        phase = jnp.array([successors[phase] for phase in Phase], jnp.int32)[ended]
        projection = Stage.first(Phase.PROJECT, task.source[..., 0].size)
        is_iterate = (phase == Phase.SETTLE) | (phase == Phase.PROBE)
        search = search._replace(
            stage=select(phase == Phase.PROJECT, projection, Stage.first(phase)),
            anchor=search.kept,
            iterate_pixels=jnp.where(is_iterate, _pixels(search.kept, task), search.iterate_pixels),
        )
        blank = jnp.zeros_like(search.inside)
        fresh = search._replace(
            round=search.round + 1, inside=blank, outside=blank, inside_count=jnp.int32(0)
        )
        return select(phase == Phase.PROBE, fresh, search)

    def status(self, search: Search) -> Count:
        gave_up = (search.stage.phase == Phase.DRAW) & (search.stage.queries >= _MOST_DRAWS)
        return first_status((gave_up, Status.NO_START_FOUND))

    def diagnostics(self, search: Search) -> dict[str, Array]:
        noted = {f"iterate_pixels_at_{q}": search.pixels_at[i] for i, q in enumerate(MILESTONES)}
        return {"iterate_pixels": search.iterate_pixels, **noted}


def _pixels(image: Image, task: Task) -> Count:
    return pixel_count(changed_pixels(image, task.source))
