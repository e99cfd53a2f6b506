"""What the attacks share that keep a proposal if it scores better."""

import jax.numpy as jnp

from querax import Answer, Goal, Task
from querax.types import Image, Scalar, Scores

_FORGETTING = 0.2


def margin_or_log_odds(logits: Scores, goal: Goal) -> Scalar:
    """Ranks images as the usual losses do: the margin, or the cross-entropy to a target."""
    return goal.soft_margin(logits) if goal.is_targeted else goal.margin(logits)


def score_to_beat(kept: Scalar, rejected: Scalar, answer: Answer, task: Task) -> Scalar:
    """Returns the score that the next proposal must beat, after one that did not beat `kept`.

    On a random model it sinks, since one lucky draw would beat every later proposal.
    """
    if not task.is_random:
        return kept
    return jnp.where(answer.valid, kept + _FORGETTING * (rejected - kept), kept)


def within_mask(change: Image, task: Task) -> Image:
    """Returns `change` with zeros at the pixels that may not change."""
    return change if task.mask is None else jnp.where(task.mask[..., None], change, 0)
