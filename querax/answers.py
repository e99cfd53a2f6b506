"""Reads a model's output for one query."""

from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool

from querax.goals import Goal
from querax.types import Flag, Image, Real, Scalar, Scores

Outputs = Literal["logits", "probabilities", "sigmoid", "labels"]

# Logits are rescaled if the source's top one leads its median by less or more than this.
# Attacks are tuned to such scores, and softmax resolves no others.
_USUAL_LEADS = (0.25, 32.0)
# A success is recorded only if its margin exceeds _CLEARANCE plus _RELATIVE_CLEARANCE times
# the largest logit. Both are several times what float32 rounding moves a ResNet's logits
# between batch sizes. A shift of all logits counts only by their own rounding.
_CLEARANCE, _RELATIVE_CLEARANCE, _LARGEST_UNSHIFTED, _ROUNDING = 1e-4, 1e-5, 100.0, 2.4e-7


class Answer(NamedTuple):
    """What a score-based attack hears. A label-only attack hears `adversarial` alone.

    Attributes:
        adversarial: Whether the query meets the goal. Ties never do, nor does an answer
            that is not `valid`.
        logits: The scores on a usual scale that does not saturate; zeros if not `valid`.
            Classes that are not `visible` share a finite value below all others.
        probabilities: The scores in [0, 1].
        margin: `goal.margin(logits)`.
        clearance: The margin above which the driver records a success.
        valid: Whether the output was usable: it has no NaN or +inf, and shows some class.
        visible: The classes whose scores the model shows. It hides the others with -inf, a
            probability of 0, or one lowest value that they all share.
        gradient: That of the attack's `objective`, for a white-box attack alone.
    """

    adversarial: Flag
    logits: Scores
    probabilities: Scores
    margin: Scalar
    clearance: Scalar
    valid: Flag
    visible: Bool[Array, " classes"]
    gradient: Image | None = None


class Verdict(NamedTuple):
    """What the driver learns from an output.

    Attributes:
        adversarial: Whether the query meets the goal.
        holds: Whether it does so by enough to survive rounding in another forward pass.
        valid: Whether the output was usable.
        possible: Whether the goal fits the model's classes.
        answer: The scores, if the model gives any.
    """

    adversarial: Flag
    holds: Flag
    valid: Flag
    possible: Flag
    answer: Answer | None

    def stricter(self, clearance: Scalar) -> Verdict:
        """Moves the boundary outwards, so that a search keeps to successes that hold."""
        if self.answer is None:
            return self
        clearance += self.answer.clearance
        holds = self.answer.margin > clearance
        answer = self.answer._replace(adversarial=holds, clearance=clearance)
        return self._replace(adversarial=holds, holds=holds, answer=answer)


def judge(
    output: Array, outputs: Outputs, goal: Goal, clearance: Real, scale: Real = 1.0
) -> Verdict:
    """Judges one row of model output against one image's goal.

    `clearance` is the least margin in the model's own units. `scale` is from `usual_scale`.
    """
    if outputs == "labels":
        return _judge_labels(output, goal)
    if output.ndim != 1 or len(output) < 2:
        raise ValueError(
            f"a model with outputs={outputs!r} must return [B, classes] with 2 or more classes, "
            f"but one row is shaped {output.shape}; if it returns labels, say outputs='labels'"
        )
    if goal.k >= len(output):
        raise ValueError(f"K = {goal.k} is too large for a model with {len(output)} classes")
    scores = output.astype(jnp.float32)
    valid = is_valid(scores, outputs)
    scores = jnp.where(valid, scores, 0)
    logits, visible = scale * to_logits(scores, outputs), _visible(scores, outputs) & valid
    probabilities = jax.nn.softmax(logits) if outputs == "logits" else scores
    margin = goal.margin(logits)
    size = jnp.abs(jnp.max(logits))
    rounding = _RELATIVE_CLEARANCE * jnp.minimum(size, _LARGEST_UNSHIFTED) + _ROUNDING * size
    clearance = jnp.maximum(scale * clearance, _CLEARANCE) + rounding
    answer = Answer(margin > 0, logits, probabilities, margin, clearance, valid, visible)
    return Verdict(margin > 0, margin > clearance, valid, goal.is_possible(len(output)), answer)


def is_valid(rows: Any, outputs: Outputs) -> Any:
    """Says for each row of a NumPy or JAX array whether it is a usable answer."""
    if outputs == "labels":
        return (rows >= 0).all(axis=-1)
    return (rows < jnp.inf).all(axis=-1) & (rows > _nothing(outputs)).any(axis=-1)


def usual_scale(output: Array, outputs: Outputs) -> Scalar:
    """Returns 1 for ordinary scores, and else the power of two that makes their logits so."""
    if outputs == "labels":
        return jnp.float32(1)
    scores = output.astype(jnp.float32)
    logits, visible = to_logits(scores, outputs), _visible(scores, outputs)
    lead = jnp.max(logits) - jnp.nanmedian(jnp.where(visible, logits, jnp.nan))
    is_unusual = ((lead > 1e-30) & (lead < _USUAL_LEADS[0])) | (lead > _USUAL_LEADS[1])
    exponent = jnp.frexp(jnp.where(is_unusual & jnp.isfinite(lead), lead, 8))[1]
    return jnp.ldexp(jnp.float32(1), 4 - exponent)


def to_logits(scores: Scores, outputs: Outputs) -> Scores:
    """Undoes softmax or sigmoid, up to a shift. Saturated and hidden scores stay finite."""
    logits, visible = scores, _visible(scores, outputs)
    if outputs != "logits":
        logits = jnp.log(jnp.maximum(scores, jnp.finfo(jnp.float32).tiny))
    if outputs == "sigmoid":
        logits -= jnp.log(jnp.maximum(1 - scores, 2.0**-25))
    highest = jnp.max(logits)
    lowest = jnp.min(jnp.where(visible, logits, highest))
    gap = jnp.where(highest > lowest, highest - lowest, jnp.maximum(1e-3 * jnp.abs(lowest), 1))
    return jnp.where(visible | ~jnp.any(visible), logits, lowest - gap)


def _nothing(outputs: Outputs) -> float:
    """Returns the score of a class that is ruled out. A sigmoid of 0 is only a low score."""
    return 0.0 if outputs == "probabilities" else -jnp.inf


def _visible(scores: Scores, outputs: Outputs) -> Bool[Array, " classes"]:
    is_lowest = scores == jnp.min(scores)
    is_filler = is_lowest & (jnp.sum(is_lowest) > 1) & ~jnp.all(is_lowest)
    return (scores > _nothing(outputs)) & ~is_filler


def _judge_labels(output: Array, goal: Goal) -> Verdict:
    if output.ndim > 1 or not jnp.issubdtype(output.dtype, jnp.integer):
        raise ValueError(
            "a model with outputs='labels' must return integers shaped [B] or [B, K], "
            f"but one row is {output.dtype} shaped {output.shape}"
        )
    if output.size < goal.k:
        raise ValueError(f"K = {goal.k} needs the top {goal.k} labels, but the model gives fewer")
    top_labels = jnp.atleast_1d(output)[: goal.k].astype(jnp.int32)
    valid = is_valid(top_labels, "labels")
    adversarial = valid & goal.is_met_by(top_labels)
    return Verdict(adversarial, adversarial, valid, goal.is_possible(None), None)
