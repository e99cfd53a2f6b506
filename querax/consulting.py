"""Calls a model on a batch of queries, with the backward pass that a white-box attack needs."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from querax.answers import Outputs, to_logits
from querax.attack import Attack
from querax.goals import Goal
from querax.models import HostModel, Model
from querax.types import Scalar


def require_access(attack: Attack, model: Model) -> None:
    """Raises unless the model shows what the attack's threat model needs."""
    name = type(attack).__name__
    if attack.needs_scores and model.outputs == "labels":
        raise ValueError(f"{name} needs scores, but the model gives labels")
    if attack.needs_gradient and isinstance(model, HostModel) and model.backward is None:
        raise ValueError(f"{name} needs gradients: use a JAX model, or give HostModel `backward`")


def consult(attack: Attack, model: Model, queries: Any, goals: Goal) -> tuple[Any, Any]:
    """Returns the model's outputs, and the gradients of the attack's objective or None."""
    require_access(attack, model)
    if not attack.needs_gradient:
        return model(queries), None
    if not isinstance(model, HostModel):
        output, pull_back = jax.vjp(model, queries)
        return output, pull_back(_output_gradient(attack, model.outputs, output, goals))[0]
    assert model.backward is not None
    scores = model(queries)
    slopes = np.array(_output_gradient(attack, model.outputs, scores, goals))
    gradient = np.array(model.backward(np.array(queries), slopes), np.float32)
    if gradient.shape != queries.shape:
        raise ValueError(f"`backward` must return {queries.shape}, not {gradient.shape}")
    return scores, gradient


@functools.partial(jax.jit, static_argnames=("attack", "outputs"))
def _output_gradient(attack: Attack, outputs: Outputs, output: Array, goals: Goal) -> Array:
    def objective(row: Array, goal: Goal) -> Scalar:
        return attack.objective(to_logits(row.astype(jnp.float32), outputs), goal)

    return jax.vmap(jax.grad(objective))(output, goals)
