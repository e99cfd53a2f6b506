"""What counts as fooling the model."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int

from querax.settings import require_integer
from querax.types import Flag, Scalar, Scores

PADDING = -1


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Goal:
    """A condition on the top K classes. Build one with `untargeted` or `targeted`.

    It is a pytree, so `vmap` maps over a batch of goals. The methods take the goal
    of one image, whose `labels` and `targets` are vectors.

    Attributes:
        labels: The source's true labels, padded with -1.
        targets: The classes that must be the top K, or None if untargeted.
        untargeted_k: The K of an untargeted goal.
    """

    labels: Int[Array, "..."]
    targets: Int[Array, "..."] | None
    untargeted_k: int = dataclasses.field(default=1, metadata={"static": True})

    @property
    def is_targeted(self) -> bool:
        return self.targets is not None

    @property
    def k(self) -> int:
        return self.untargeted_k if self.targets is None else self.targets.shape[-1]

    def sides(self, scores: Scores) -> tuple[Bool[Array, " classes"], Bool[Array, " classes"]]:
        """Marks the classes that must be on top, and those that must lie below them.

        For an untargeted goal the first are the K best classes that are not labels.
        """
        classes = jnp.arange(len(scores))[:, None]
        if self.targets is not None:
            rising = jnp.any(classes == self.targets[None], axis=1)
            return rising, ~rising
        falling = jnp.any(classes == self.labels[None], axis=1)
        _, rivals = jax.lax.top_k(jnp.where(falling, -jnp.inf, scores), self.k)
        return jnp.any(classes == rivals[None], axis=1), falling

    def margin(self, scores: Scores) -> Scalar:
        """Returns the lead by which `scores` meet the goal: positive on success, 0 on a tie."""
        rising, falling = self.sides(scores)
        lowest = jnp.min(scores, where=rising, initial=jnp.inf)
        return lowest - jnp.max(scores, where=falling, initial=-jnp.inf)

    def soft_margin(self, logits: Scores) -> Scalar:
        """Returns the log-odds of a top-1 goal's classes under softmax, or else the margin.

        The log-odds rank images as the cross-entropy does, and do not saturate.
        """
        if self.k > 1:
            return self.margin(logits)
        _, falling = self.sides(logits)
        return jax.nn.logsumexp(logits, where=~falling) - jax.nn.logsumexp(logits, where=falling)

    def is_met_by(self, top_labels: Int[Array, " k"]) -> Flag:
        """Says whether the model's top K labels meet the goal."""
        if self.targets is None:
            return ~jnp.any(top_labels[:, None] == self.labels[None])
        return jnp.all(jnp.any(top_labels[:, None] == self.targets[None], axis=0))

    def is_possible(self, classes: int | None) -> Flag:
        """Says whether the goal makes sense for a model with so many classes, if known."""
        limit = np.iinfo(np.int32).max if classes is None else classes
        labels_fit = jnp.all((self.labels >= PADDING) & (self.labels < limit))
        if self.targets is None:
            count = jnp.sum(self.labels != PADDING)
            return labels_fit & (count > 0) & (count + self.k <= limit)
        taken = jnp.concatenate([self.labels, self.targets])
        distinct = jnp.sum(self.targets[:, None] == taken[None]) == self.k
        return labels_fit & distinct & jnp.all((self.targets >= 0) & (self.targets < limit))


def untargeted(labels: Any, k: int = 1) -> Goal:
    """Every true label must leave the top `k`.

    Args:
        labels: `[B]`, or `[B, S]` padded with -1 for images with several labels.
            For the single-image `init`, a scalar or `[S]`.
        k: How many of the top classes the labels must leave.

    Example:
        >>> querax.untargeted([3, 8], k=2).k
        2
    """
    require_integer("k", k, minimum=1)
    return Goal(_as_classes("labels", labels), None, int(k))


def targeted(targets: Any, labels: Any = None) -> Goal:
    """The top K classes must be `targets`, in any order.

    Args:
        targets: `[B]`, or `[B, K]`. For the single-image `init`, a scalar or `[K]`.
        labels: The true labels, as for `untargeted`. They only serve to check that
            no target is one of them.

    Example:
        >>> querax.targeted([[1, 5], [0, 9]]).k
        2
    """
    targets = _as_classes("targets", targets)
    if labels is None:
        labels = np.full(targets.shape[:1], PADDING)
    return Goal(_as_classes("labels", labels), targets)


def _as_classes(name: str, values: Any) -> Int[Array, "..."]:
    try:
        classes = jnp.asarray(values)
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"{name} must be class indices in a rectangular array; pad short rows with -1"
        ) from error
    if classes.size and not jnp.issubdtype(classes.dtype, jnp.integer):
        raise ValueError(
            f"{name} must be integer class indices, not {classes.dtype}; "
            "take the argmax of one-hot rows"
        )
    if classes.ndim > 2:
        raise ValueError(f"{name} must be shaped [B] or [B, S], not {classes.shape}")
    return classes.astype(jnp.int32)
