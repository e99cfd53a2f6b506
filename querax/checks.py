"""A few queries before a run, to catch a model that would make its results wrong."""

import dataclasses
import warnings
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from querax import inputs
from querax.answers import Outputs, judge, to_logits
from querax.attack import Attack
from querax.compiling import compiled
from querax.goals import Goal
from querax.label_checks import Boundary, examine_boundary
from querax.levels import LEVELS, round_batch
from querax.models import HostModel, JaxModel, Model
from querax.settings import static
from querax.types import Batch

_ROWS = 3
# Between equal calls, outputs may differ by this share of their range, as they do on a GPU.
_REPEAT_TOLERANCE = 1e-3
# Between batch sizes, half-precision kernels differ by more.
_BATCH_SIZE_TOLERANCE = 5e-2
_NOISE_MULTIPLE = 4
_DRAWS_OF_A_RANDOM_MODEL = 8
_MASKED = -1e8  # A score below this only rules its class out.

_Evaluate = Callable[..., np.ndarray]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Checks:
    """What the checks cost and found.

    Attributes:
        queries: The model evaluations they made.
        clearance: The margin that a success needs to outlast this model's rounding.
        blur: For a model that shows no such margin, the L2 distance beyond the boundary.
        is_random: Whether the model answers equal calls differently.

    Example:
        >>> known = querax.Checks(is_random=True)
        >>> querax.run(RandomWalk(), model, images, goal, key=key, budget=9, check=known).is_random
        True
    """

    queries: int = 0
    clearance: float = 0.0
    blur: float = 0.0
    is_random: bool = static(False)


def evaluate(model: Model, images: Batch) -> np.ndarray:
    """Returns the outputs of either kind of model, as the driver would compute them."""
    if isinstance(model, HostModel):
        return model(round_batch(images) if model.takes_8_bit else images)
    return np.asarray(compiled(JaxModel.__call__)(model, images))


def check_model(
    attack: Attack, model: Model, images: Batch, goal: Goal, batch_size: int | None, quantize: bool
) -> Checks:
    """Raises if the model does not fit the attack and the goals, or depends on the batch."""
    usable = (np.clip(image, 0, 1) for image in images if np.isfinite(image).all())
    sample = [image for image, _ in zip(usable, range(_ROWS), strict=False)]
    if not sample:
        return Checks()
    rows, queries = np.stack([sample[index % len(sample)] for index in range(_ROWS)]), 0

    def counted(batch: Batch, most: int = _ROWS) -> np.ndarray:
        nonlocal queries
        queries, most = queries + len(batch), min(most, batch_size or most)
        calls = np.split(batch, range(most, len(batch), most))
        return np.concatenate([evaluate(model, call) for call in calls])

    output = counted(rows)
    first_goal = jax.tree.map(lambda classes: classes[0], goal)
    jax.eval_shape(lambda row: judge(row, model.outputs, first_goal, 0.0), output[0])
    if model.outputs != "labels":
        require_not_labels(output)
        inputs.require_classes(goal, output.shape[1])
    checks = _check_repeatable(counted, rows, output, model.outputs, quantize)
    if checks.is_random:
        message = (
            "the model is random, so a success must fool most draws; if it should not be, "
            "put it in evaluation mode, with dropout and augmentation off"
        )
        warnings.warn(message, stacklevel=2)
    elif model.outputs != "labels":
        _check_resolution(counted, rows, attack)
    return dataclasses.replace(checks, queries=queries)


def _check_repeatable(
    evaluate: _Evaluate, rows: Batch, output: np.ndarray, outputs: Outputs, quantize: bool
) -> Checks:
    """Measures how the answer for one image varies: between calls, batches and batch sizes."""
    noise = LEVELS[np.random.default_rng(0).integers(256, size=rows.shape[1:])]
    neighbour = round_batch(rows[0] + np.sign(noise - 0.5) * LEVELS[1])
    others = np.stack([noise, neighbour, rows[0]])
    again, among_others, alone = evaluate(rows), evaluate(others), evaluate(rows[:1])
    if outputs != "labels":
        _check_kind(np.concatenate([output, among_others]).astype(np.float64), outputs)

    boundary = Boundary(is_random=differ(output, again, _REPEAT_TOLERANCE))
    # Scores that ignore a small change are too coarse to show a small noise, as labels are.
    if not boundary.is_random and (outputs == "labels" or np.array_equal(*among_others[1:])):
        labels = _top_labels(np.concatenate([output, among_others[:1]]), outputs)
        boundary = examine_boundary(
            lambda batch, most: _top_labels(evaluate(batch, most), outputs),
            np.concatenate([rows, others[:1]]),
            labels,
            exact=not quantize,
        )

    draws = [evaluate(rows) for _ in range(_DRAWS_OF_A_RANDOM_MODEL * boundary.is_random)]
    spread = _NOISE_MULTIPLE * _largest_gap(np.stack([output, again, *draws]))
    says_nothing = boundary.is_random and (outputs == "labels" or spread == 0)
    if not says_nothing and (
        differ(output[:1], among_others[-1:], _BATCH_SIZE_TOLERANCE / 5, spread)
        or differ(output[:1], alone, _BATCH_SIZE_TOLERANCE, spread)
    ):
        raise ValueError(
            "the model's answer for an image depends on the rest of the batch; put it in "
            "evaluation mode, with dropout off and batch norm on its running statistics"
        )
    if outputs == "labels" or boundary.is_random:
        return Checks(0, 0.0, boundary.blur, boundary.is_random)
    scores = np.stack([output[0], again[0], alone[0], among_others[-1]]).astype(np.float32)
    logits = np.asarray(_to_logits(scores, outputs=outputs))
    # Low-ranked classes decide nothing, and their logarithms magnify rounding.
    rounding = _largest_gap(logits[:, np.argsort(-logits[0])[:10]])
    return Checks(0, _NOISE_MULTIPLE * rounding, boundary.blur)


@compiled
def _to_logits(scores: Any, *, outputs: Outputs) -> Any:
    return jax.vmap(lambda row: to_logits(row, outputs))(scores)


def _top_labels(output: np.ndarray, outputs: Outputs) -> np.ndarray:
    return output.reshape(len(output), -1)[:, 0] if outputs == "labels" else output.argmax(axis=1)


def _largest_gap(draws: np.ndarray) -> float:
    """Returns the most by which a score differs along the first axis, if it is always shown."""
    draws = draws.astype(np.float64)
    shown = np.all(np.isfinite(draws) & (draws > _MASKED), axis=0)
    return float(np.ptp(draws[:, shown], axis=0).max(initial=0))


def differ(first: np.ndarray, second: np.ndarray, tolerance: float, noise: float = 0) -> bool:
    """Says whether two outputs differ by more than `noise` plus a share of their range."""
    if np.issubdtype(first.dtype, np.integer) and not noise:
        return not np.array_equal(first, second)
    first, second = first.astype(np.float64), second.astype(np.float64)
    shown = np.isfinite(first) & (first > _MASKED)
    if noise:  # A random model may show other classes each time.
        shown &= np.isfinite(second) & (second > _MASKED)
        first, second = np.where(shown, first, 0), np.where(shown, second, 0)
    slack = noise + (tolerance * np.ptp(first[shown]) if shown.any() else 0)
    return not np.allclose(first, second, rtol=1e-6, atol=slack, equal_nan=True)


def require_not_labels(output: np.ndarray) -> None:
    """Raises if what was declared as scores looks like each image's top labels."""
    is_whole = np.issubdtype(output.dtype, np.integer)
    if is_whole and all(row.min() >= 0 and len(set(row)) == len(row) for row in output):
        raise ValueError(
            "the model returns distinct whole numbers, which look like its top labels: say "
            "outputs='labels', or if they are scores return them as floats"
        )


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


@compiled
def _smallest_probe(attack: Attack, *, shape: tuple[int, ...]) -> Any:
    return attack.smallest_probe(jax.random.key(0), shape)


def _check_resolution(evaluate: _Evaluate, rows: Batch, attack: Attack) -> None:
    """A model that resolves a probe answers it and its negative with opposite changes."""
    if (probe := _smallest_probe(attack, shape=rows.shape[1:])) is None:
        return
    # Away from the box's faces nothing is clipped, and no value is round in a short format.
    centres, probe = 0.0123 + 0.9753 * rows, np.asarray(probe)
    below, at, above = (
        evaluate(np.clip(centres + sign * probe, 0, 1)).astype(np.float64) for sign in (-1, 0, 1)
    )
    shown = np.isfinite(below) & np.isfinite(at) & np.isfinite(above) & (at > _MASKED) & (at != 0)
    rise, fall = above[shown] - at[shown], at[shown] - below[shown]
    name, remedy = type(attack).__name__, "use AutoL2, or full float32 (in PyTorch, no TF32)"
    if 2 * np.count_nonzero(rise) < rise.size:
        # Rounded scores are no matter to an attack that hears only labels.
        if attack.needs_scores:
            message = f"most scores do not respond to {name}'s probes, so it may stall; {remedy}"
            warnings.warn(message, stacklevel=2)
    elif np.linalg.norm(rise - fall) > 0.8 * np.linalg.norm(rise + fall):
        message = f"the model cannot resolve {name}'s probes above its rounding; {remedy}"
        if attack.needs_scores:
            raise ValueError(message)
        warnings.warn(message, stacklevel=2)
