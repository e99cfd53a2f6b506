"""CGBA and CGBA-H, which need labels alone."""

import dataclasses
from typing import Literal

import jax.numpy as jnp

from gsbak_jax import estimators
from gsbak_jax.estimators import Reading
from gsbak_jax.geometric import Geometric, Phase, Search
from querax import Goal, Task, select
from querax.distances import length, unit
from querax.settings import require_choice
from querax.types import Count, Flag, Image, Scalar

_NOISE_GROWTH = 0.02
# `probes` has this value for the one query between a boundary search and the next probes.
_NUDGING = -1


@dataclasses.dataclass(frozen=True)
class CGBA(Geometric):
    """The curvature-aware geometric attack: `GSBAK` with each probe weighed by its label.

    It starts from ever more noise, or from a start. A boundary point may flip in another
    forward pass, so one more query tests each a little farther out, and that is the result.

    Attributes:
        search: "flat" is CGBA and "curved" is CGBA-H. The default is the first for
            untargeted goals and the second for targeted ones, as their authors advise.
            The other settings are those of `GSBAK`.

    Example:
        >>> querax.run(CGBA(), model, images, goal, key=key, budget=300).found.tolist()
        [True, True]

    Reference:
        Reza, Rahmati, Wu and Dai, "CGBA: Curvature-aware Geometric Black-box Attack", 2023.
    """

    search: Literal["flat", "curved"] | None = None

    needs_scores = False

    def __post_init__(self) -> None:
        super().__post_init__()
        require_choice("search", self.search, (None, "flat", "curved"))

    def _stride(self) -> float:
        return _NOISE_GROWTH

    def _expects_curvature(self, goal: Goal) -> bool:
        return goal.is_targeted if self.search is None else self.search == "curved"

    def _read(self, answer: Flag, goal: Goal) -> tuple[Reading, Flag]:
        margin = answer.astype(jnp.float32)
        return Reading.blank(goal)._replace(adversarial=answer, margin=margin), jnp.asarray(True)

    def _weight(self, anchor: Reading, probe: Reading, goal: Goal, walking: Flag) -> Scalar:
        return estimators.decision(anchor, probe)

    def independent_queries(self, search: Search, task: Task) -> Count:
        return jnp.where(search.probes == _NUDGING, 1, super().independent_queries(search, task))

    def ask(self, search: Search, task: Task) -> Image:
        offset = search.anchor.image - task.source
        nudged = task.source + task.clear_of_boundary(length(offset)) * unit(offset)
        return jnp.where(search.probes == _NUDGING, nudged, super().ask(search, task))

    def tell(self, search: Search, task: Task, query: Image, answer: Flag) -> Search:
        after = super().tell(search, task, query, answer)
        arrived = after.boundary_points > search.boundary_points
        after = after._replace(probes=jnp.where(arrived, _NUDGING, after.probes))
        return select(search.probes == _NUDGING, search._replace(probes=jnp.int32(0)), after)

    def is_candidate(self, search: Search) -> Flag:
        return (search.probes == _NUDGING) | (search.phase == Phase.NOISE)
