"""Copies of the model that QUERAX_EXACT_MODEL names, which hide or disguise its scores."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from benchmarks.imprecise import exact
from querax import HostModel, JaxModel
from querax.answers import Outputs
from querax.checks import evaluate

Rows = Float[Array, "batch classes"]
Leads = Float[Array, "batch 1"]


def _showing(change: Callable[[Rows], Array], outputs: Outputs = "logits") -> Callable[[], Any]:
    return lambda: JaxModel(lambda model, images: change(model(images)), exact(), outputs)


def _with_lead(change: Callable[[Leads], Leads]) -> Callable[[], Any]:
    """Moves the top logit, so that its lead over the second changes but stays positive."""

    def moved(logits: Rows) -> Rows:
        first, second = jnp.split(jax.lax.top_k(logits, 2)[0], 2, axis=1)
        return jnp.where(logits == first, second + change(first - second), logits)

    return _showing(moved)


def _top(count: int, scores: Rows, filler: float) -> Rows:
    return jnp.where(scores >= jax.lax.top_k(scores, count)[0][:, -1:], scores, filler)


def _noisy(deviation: float, outputs: Outputs) -> Callable[[], Any]:
    def load() -> HostModel:
        model, rng = JaxModel(lambda model, x: model(x), exact()), np.random.default_rng()

        def answer(images: np.ndarray) -> np.ndarray:
            # Calls of one size share a compiled program.
            padded = np.pad(images, ((0, -len(images) % 4), *3 * [(0, 0)]))
            padded += deviation * rng.standard_normal(padded.shape, np.float32)
            calls = np.split(padded, len(padded) // 4)
            logits = np.concatenate([evaluate(model, call) for call in calls])[: len(images)]
            return logits.argmax(axis=1) if outputs == "labels" else logits

        return HostModel(answer, outputs)

    return load


tiny = _showing(lambda logits: 1e-6 * logits)
huge = _showing(lambda logits: 1e3 * logits)
shifted = _showing(lambda logits: logits + 1e3)
top_3 = _showing(lambda logits: _top(3, logits, -jnp.inf))
labels = _showing(lambda logits: logits.argmax(axis=1), "labels")
rounded_top_5 = _showing(
    lambda logits: _top(5, jax.nn.softmax(logits), 0).round(2), "probabilities"
)
top_probability = _showing(lambda logits: _top(1, jax.nn.softmax(logits), 0), "probabilities")
saturated = _showing(lambda logits: jax.nn.softmax(100 * logits), "probabilities")
folded = _with_lead(lambda lead: 1.7 * (lead // 6 * 6 + 3) - 0.7 * lead)
reversed_lead = _with_lead(lambda lead: 1 / (lead + 0.05))
wavy = _with_lead(lambda lead: lead * (1 + 0.5 * jnp.sin(3 * lead)))
scrambled = _with_lead(lambda lead: lead * jnp.exp(jnp.sin(1e5 * lead)))
noisy_scores, noisy_labels = _noisy(0.02, "logits"), _noisy(0.02, "labels")
