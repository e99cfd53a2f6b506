"""A few queries before a run, to catch a model that would make its results wrong."""

import dataclasses
import warnings
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jaxtyping import Float

from querax import inputs
from querax.answers import CLEARANCE, Outputs, judge, to_logits
from querax.attack import Attack
from querax.compiling import compiled
from querax.goals import Goal
from querax.levels import LEVELS
from querax.models import HostModel, JaxModel, Model

_ROWS = 3
# Between equal calls, outputs may differ by this share of their range, as they do on a GPU.
_REPEAT_TOLERANCE = 1e-3
# Between batch sizes, half-precision kernels differ by more.
_BATCH_SIZE_TOLERANCE = 5e-2
_NOISE_MULTIPLE = 4

_Evaluate = Callable[[np.ndarray], np.ndarray]


@dataclasses.dataclass(frozen=True)
class Checks:
    """What the checks cost and found.

    Attributes:
        queries: The model evaluations they made.
        clearance: The margin that a success needs to outlast this model's rounding.
    """

    queries: int = 0
    clearance: float = CLEARANCE


def evaluate(model: Model, images: Float[np.ndarray, "b h w c"]) -> np.ndarray:
    """Returns the outputs of either kind of model, as the driver would compute them."""
    if isinstance(model, HostModel):
        return model(images)
    return np.asarray(_forward(model, images))


_forward = compiled(JaxModel.__call__)


@compiled
def _to_logits(scores: Any, *, outputs: Outputs) -> Any:
    return jax.vmap(lambda row: to_logits(row, outputs))(scores)


@compiled
def _smallest_probe(attack: Attack, *, shape: tuple[int, ...]) -> Any:
    return attack.smallest_probe(jax.random.key(0), shape)


def check_model(
    attack: Attack, model: Model, images: Float[np.ndarray, "b h w c"], goal: Goal
) -> Checks:
    """Raises if the model does not fit the attack and the batch of goals, or is not repeatable."""
    usable = (np.clip(image, 0, 1) for image in images if np.isfinite(image).all())
    sample = [image for image, _ in zip(usable, range(_ROWS), strict=False)]
    if not sample:
        return Checks()
    rows = np.stack([sample[index % len(sample)] for index in range(_ROWS)])
    queries = 0

    def counted(batch: np.ndarray) -> np.ndarray:
        nonlocal queries
        queries += len(batch)
        return evaluate(model, batch)

    output = counted(rows)
    first_goal = jax.tree.map(lambda classes: classes[0], goal)
    jax.eval_shape(lambda row: judge(row, model.outputs, first_goal, 0.0), output[0])
    if model.outputs != "labels":
        inputs.require_classes(goal, output.shape[1])
    rounding = _check_repeatable(counted, rows, output, model.outputs)
    probe = _smallest_probe(attack, shape=rows.shape[1:])
    if probe is not None and model.outputs != "labels":
        _check_resolution(counted, rows, np.asarray(probe), type(attack).__name__)
    return Checks(queries, max(CLEARANCE, _NOISE_MULTIPLE * rounding))


def _check_repeatable(
    evaluate: _Evaluate, rows: np.ndarray, output: np.ndarray, outputs: Outputs
) -> float:
    """Returns how far rounding moves the logits from one batch size to another."""
    if differ(output, evaluate(rows), _REPEAT_TOLERANCE):
        raise ValueError(
            "the model is random: it gave two answers for the same images; "
            "put it in evaluation mode, with dropout and augmentation off"
        )
    noise = LEVELS[np.random.default_rng(0).integers(256, size=rows.shape[1:])]
    among_others = evaluate(np.stack([noise, np.zeros_like(noise), rows[0]]))
    alone = evaluate(rows[:1])
    if differ(output[:1], among_others[-1:], _BATCH_SIZE_TOLERANCE / 5) or differ(
        output[:1], alone, _BATCH_SIZE_TOLERANCE
    ):
        raise ValueError(
            "the model's answer for an image depends on the rest of the batch; "
            "put it in evaluation mode, with batch norm on its running statistics"
        )
    if outputs == "labels":
        return 0.0
    _check_kind(np.concatenate([output, among_others]).astype(np.float64), outputs)
    scores = np.stack([output[0], alone[0], among_others[-1]]).astype(np.float32)
    logits = np.asarray(_to_logits(scores, outputs=outputs))
    # Low-ranked classes decide nothing, and their logarithms magnify rounding.
    shifts = np.ptp(logits[:, np.argsort(-logits[0])[:10]], axis=0)
    return float(np.max(shifts, where=np.isfinite(shifts), initial=0))


def differ(first: np.ndarray, second: np.ndarray, tolerance: float) -> bool:
    """Says whether two outputs differ by more than a share of their range."""
    if np.issubdtype(first.dtype, np.integer):
        return not np.array_equal(first, second)
    first, second = first.astype(np.float64), second.astype(np.float64)
    finite = first[np.isfinite(first)]
    slack = CLEARANCE / 10 + (tolerance * np.ptp(finite) if finite.size else 0)
    return not np.allclose(first, second, rtol=1e-5, atol=slack, equal_nan=True)


def _check_kind(scores: np.ndarray, outputs: Outputs) -> None:
    scores = scores[np.isfinite(scores).all(axis=1)]
    in_unit_range = bool(np.all((scores >= 0) & (scores <= 1 + 1e-3)))
    if outputs != "logits" and not in_unit_range:
        raise ValueError(
            f"outputs={outputs!r} was declared, but the scores range from {scores.min():g} "
            f"to {scores.max():g}; if they are logits, say outputs='logits'"
        )
    # Constant or one-hot rows rank the classes alike whichever they are taken for.
    informative = np.any(scores != scores[:1]) and np.any((scores != 0) & (scores != 1))
    sums_to_one = np.allclose(scores.sum(axis=1), 1, atol=1e-2)
    if outputs == "logits" and in_unit_range and sums_to_one and informative:
        raise ValueError(
            "outputs='logits' was declared, but the scores are positive and sum to 1; "
            "say outputs='probabilities'"
        )


def _check_resolution(evaluate: _Evaluate, rows: np.ndarray, probe: np.ndarray, name: str) -> None:
    """A model that resolves a probe answers it and its negative with opposite changes."""
    # Away from the box's faces nothing is clipped, and no value is round in a short format.
    centres = 0.0123 + 0.9753 * rows
    below, at, above = (
        evaluate(np.clip(centres + sign * probe, 0, 1)).astype(np.float64) for sign in (-1, 0, 1)
    )
    finite = np.isfinite(below) & np.isfinite(at) & np.isfinite(above)
    rise, fall = above[finite] - at[finite], at[finite] - below[finite]
    remedy = "use full float32 (in PyTorch, turn TF32 off), or use AdaptiveGSBAK"
    if 2 * np.count_nonzero(rise) < rise.size:
        message = f"most scores do not respond to {name}'s probes, so it may stall; {remedy}"
        warnings.warn(message, stacklevel=2)
    elif np.linalg.norm(rise - fall) > 0.8 * np.linalg.norm(rise + fall):
        raise ValueError(f"the model cannot resolve {name}'s probes above its rounding; {remedy}")
