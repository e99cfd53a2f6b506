"""GSBA^K, as published."""

import dataclasses
from typing import Literal

import jax.numpy as jnp

from gsbak_jax import estimators
from gsbak_jax.estimators import Reading
from gsbak_jax.geometric import Geometric, Search
from querax import Answer, Goal, Task
from querax.settings import require_choice, require_positive
from querax.types import Flag, Real, Scalar

_NOISE_GROWTH = 0.03


@dataclasses.dataclass(frozen=True)
class GSBAK(Geometric):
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
        walk_method: 1 to 4 replaces the walk's estimator by that Method of Appendix A.1.
        boundary_approach: 1 to 7 replaces the boundary's by that Approach of Appendix A.2.
        adversarial_only: Whether to ignore probes on the clean side of the boundary (A.3).
        initialization: "random" replaces the walk by ever more noise, or for a targeted
            goal by a bisection from a start (A.4).

    Example:
        >>> querax.run(GSBAK(), model, images, goal, key=key, budget=300).found.tolist()
        [True, True]

    Reference:
        Reza, Jin, Wu and Dai, "GSBA^K: top-K Geometric Score-based Black-box Attack", 2025.
    """

    step_size: Real = 6.0
    walk_method: int | None = None
    boundary_approach: int | None = None
    adversarial_only: bool = False
    initialization: Literal["gradient", "random"] = "gradient"

    needs_scores = True

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive("step_size", self.step_size)
        require_choice("walk_method", self.walk_method, (None, *estimators.WALK_METHODS))
        approaches = (None, *estimators.BOUNDARY_APPROACHES)
        require_choice("boundary_approach", self.boundary_approach, approaches)
        require_choice("adversarial_only", self.adversarial_only)
        require_choice("initialization", self.initialization, ("gradient", "random"))

    @property
    def needs_start(self) -> bool:
        return self.initialization == "random"

    def init(self, task: Task) -> Search:
        # This raises, before any query, if the estimators do not fit the goal.
        estimators.choose(task.goal, self.walk_method, self.boundary_approach)
        return super().init(task)

    def _stride(self) -> Real:
        return _NOISE_GROWTH if self.needs_start else self.step_size

    def _read(self, answer: Answer, goal: Goal) -> tuple[Reading, Flag]:
        return Reading.of(answer, goal), answer.valid

    def _weight(self, anchor: Reading, probe: Reading, goal: Goal, walking: Flag) -> Scalar:
        on_walk, on_boundary = estimators.choose(goal, self.walk_method, self.boundary_approach)
        weight = on_boundary(anchor, probe)
        if self.adversarial_only:
            weight = jnp.where(probe.adversarial, weight, 0)
        return jnp.where(walking, on_walk(anchor, probe), weight)
