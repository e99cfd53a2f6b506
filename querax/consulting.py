"""Calls a model on a batch of queries, with the backward pass that a white-box attack needs."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from querax.answers import Outputs, to_logits
from querax.attack import Attack
from querax.compiling import compiled
from querax.convolutions import in_usual_order
from querax.goals import Goal
from querax.models import HostModel, Model
from querax.types import Images, Scalar


class ModelFailure(RuntimeError):
    """A host model raised the error that is this one's cause."""


def require_access(attack: Attack, model: Model, lacks_start: bool = False) -> None:
    """Raises unless the model shows what the attack's threat model needs."""
    name = type(attack).__name__
    if attack.needs_scores and model.outputs == "labels":
        raise ValueError(f"{name} needs scores, but the model gives labels")
    if lacks_start and model.outputs == "labels":
        raise ValueError(
            f"with a targeted goal and only labels, {name} needs a start: give `starts`, "
            "images that the model puts in the target classes"
        )
    if attack.needs_gradient and isinstance(model, HostModel) and model.backward is None:
        raise ValueError(f"{name} needs gradients: use a JAX model, or give HostModel `backward`")
    if isinstance(model, HostModel) and model.takes_8_bit and not attack.survives_rounding:
        raise ValueError(
            f"the model takes only 8-bit images, and rounding would erase {name}'s queries; use "
            "an attack with `survives_rounding`, such as AutoL2 or AutoL0"
        )


def consult(
    attack: Attack,
    model: Model,
    queries: Any,
    goals: Goal,
    scales: Any,
    through: Callable[[Any], np.ndarray] | None = None,
) -> tuple[Any, Any]:
    """Returns the model's outputs, and the gradients of the attack's objective or None.

    Each query has its goal, and the `usual_scale` of its logits. A host model may be called
    `through` a function that calls it in turn.
    """
    require_access(attack, model)
    if not isinstance(model, HostModel):
        if not attack.needs_gradient:
            return model(queries), None

        def with_gradient(queries: Images) -> tuple[Array, Images]:
            output, pull_back = jax.vjp(model, queries)
            slopes = _output_gradient(attack, output, goals, scales, outputs=model.outputs)
            return output, pull_back(slopes)[0]

        return in_usual_order(with_gradient, queries)

    if isinstance(queries, jax.core.Tracer):
        raise ValueError("a HostModel cannot be traced: use `run`, or `ask` and `tell`")
    with _blaming_the_model():
        scores = (through or model)(queries)
    if not attack.needs_gradient or model.backward is None:
        return scores, None
    slopes = np.array(
        compiled(_output_gradient)(attack, scores, goals, scales, outputs=model.outputs)
    )
    with _blaming_the_model():
        gradient = model.backward(model.handed_over(queries), slopes)
        gradient = model.handed_over(gradient).astype(np.float32)
        if gradient.shape != queries.shape:
            raise ValueError(f"`backward` must return {queries.shape}, not {gradient.shape}")
    return scores, gradient


@contextlib.contextmanager
def _blaming_the_model() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise ModelFailure(f"the model raised {type(error).__name__}: {error}") from error


def _output_gradient(
    attack: Attack, output: Array, goals: Goal, scales: Array, *, outputs: Outputs
) -> Array:
    def objective(row: Array, goal: Goal, scale: Scalar) -> Scalar:
        return attack.objective(scale * to_logits(row.astype(jnp.float32), outputs), goal)

    return jax.vmap(jax.grad(objective))(output, goals, scales)
