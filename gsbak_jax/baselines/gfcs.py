"""GFCS: a surrogate's gradient first, and random gradients of its logits second."""

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool

from gsbak_jax.baselines.greedy import ROUNDING_ROOM, Greedy, Search
from gsbak_jax.climbing import margin_or_log_odds, within_mask
from querax import L2, Answer, Goal, Surrogate, Task, select
from querax.distances import unit
from querax.settings import require_positive
from querax.surrogates import as_surrogates, in_turn
from querax.types import Flag, Image, Real, Scalar, Scores

_MEAN_SQUARED_CHANGE = 0.001  # Of a value, at the published bound.


class Descent(NamedTuple):
    image: Image  # The last accepted query.
    logits: Scores  # The model's answer for it.
    step: Image
    is_reversed: Flag  # Whether the step has failed forwards, and is now tried backwards.
    unused: Bool[Array, " surrogates"]  # Those whose gradient has not been tried at `image`.


@dataclasses.dataclass(frozen=True)
class GFCS(Greedy[Descent]):
    """Steps along each surrogate's gradient, and if all fail, along random gradients of theirs.

    Each step is tried forwards and then backwards, and kept if it helps. It stops at its
    first success, whose distance is at most `radius`.

    Attributes:
        surrogate: A differentiable JAX model with the classes of the model under test, or a
            tuple of them. It must be given.
        radius: The largest L2 length of the perturbation. The default is the published
            bound, the square root of a thousandth of the image's values: 12.27 at 224x224x3.
        step_size: The L2 length of a step.

    Example:
        >>> attack = GFCS(surrogate=model, radius=2)
        >>> querax.run(attack, model, images, goal, key=key, budget=50).found.tolist()
        [True, True]

    Reference:
        Lord, Mueller and Bertinetto, "Attacking deep networks with surrogate-based
        adversarial black-box methods is easy", 2022.
    """

    surrogate: Any = None
    radius: Real | None = None
    step_size: Real = 2.0

    def __post_init__(self) -> None:
        object.__setattr__(self, "surrogate", as_surrogates(self.surrogate))
        require_positive("step_size", self.step_size)
        if self.radius is not None:
            require_positive("radius", self.radius)

    def objective(self, logits: Scores, goal: Goal) -> Scalar:
        return margin_or_log_odds(logits, goal)

    def _first(self, task: Task) -> Descent:
        if not self.surrogate:
            raise ValueError("GFCS needs a surrogate: a JAX model with the same classes")
        logits = jnp.zeros(self.surrogate[0].classes(task.source), jnp.float32)
        unused = jnp.ones(len(self.surrogate), bool)
        return Descent(task.source, logits, jnp.zeros_like(task.source), jnp.asarray(False), unused)

    def hear_source(self, search: Search, task: Task, answer: Answer) -> Search:
        search = super().hear_source(search, task, answer)
        descent = search.proposer._replace(logits=answer.logits)
        return search._replace(proposer=self._with_new_step(descent, task, jnp.asarray(True)))

    def _propose(self, proposer: Descent, task: Task) -> Image:
        published = math.sqrt(_MEAN_SQUARED_CHANGE * task.source.size)
        radius = (published if self.radius is None else self.radius) * (1 - ROUNDING_ROOM)
        step = jnp.where(proposer.is_reversed, -proposer.step, proposer.step)
        return L2.project(proposer.image + step, task.source, radius)

    def _update(
        self, proposer: Descent, task: Task, query: Image, answer: Answer, accepted: Flag
    ) -> Descent:
        self._require_same_classes(answer, task)
        is_due = accepted | proposer.is_reversed
        refilled = jnp.ones_like(proposer.unused)
        moved = proposer._replace(image=query, logits=answer.logits, unused=refilled)
        descent = select(accepted, moved, proposer)._replace(is_reversed=~is_due)
        return self._with_new_step(descent, task, is_due & (answer.margin <= answer.clearance))

    def _require_same_classes(self, answer: Answer, task: Task) -> None:
        for surrogate in self.surrogate:
            if (classes := surrogate.classes(task.source)) != len(answer.logits):
                raise ValueError(
                    f"GFCS needs surrogates with the model's {len(answer.logits)} classes, "
                    f"but one has {classes}; AutoL2 takes surrogates with any classes"
                )

    def _with_new_step(self, descent: Descent, task: Task, is_due: Flag) -> Descent:
        """Takes the next step from a surrogate, none of which runs unless a step `is_due`."""
        order_key, weights_key = jax.random.split(task.key)
        draws = jax.random.uniform(order_key, descent.unused.shape, jnp.float32)
        chosen = jnp.argmax(jnp.where(descent.unused, draws + 1, draws))
        random_weights = jax.random.uniform(weights_key, descent.logits.shape, jnp.float32, -1, 1)
        # An untargeted goal follows the rival that the model prefers, and not the surrogate.
        margin_weights = jax.grad(task.goal.margin)(descent.logits)

        def objective(logits: Scores) -> Scalar:
            is_targeted = task.goal.is_targeted
            own = task.goal.soft_margin(logits) if is_targeted else jnp.sum(margin_weights * logits)
            return jnp.where(descent.unused[chosen], own, jnp.sum(random_weights * logits))

        def step(surrogate: Surrogate, image: Image) -> Image:
            gradient = surrogate.gradient(objective, image)
            return self.step_size * unit(within_mask(gradient, task))

        new = in_turn(self.surrogate, jnp.where(is_due, chosen, -1), step, descent.image)
        stepped = descent._replace(step=new, unused=descent.unused.at[chosen].set(False))
        return select(is_due, stepped, descent)
