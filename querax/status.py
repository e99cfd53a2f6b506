"""Why the search for one image stopped."""

import enum

import jax.numpy as jnp

from querax.types import Count, Flag


class Status(enum.IntEnum):
    """The state of one image's search. Whether it succeeded is `found`, not this.

    Example:
        >>> querax.Status(1).explanation
        'Every query was used. A larger budget may get closer.'
    """

    RUNNING = 0
    BUDGET_SPENT = 1
    CONVERGED = 2
    STALLED = 3
    ALREADY_ADVERSARIAL = 4
    NO_START_FOUND = 5
    START_NOT_ADVERSARIAL = 6
    INVALID_INPUT = 7
    INVALID_SCORES = 8
    CLOSE_ENOUGH = 9

    @property
    def explanation(self) -> str:
        """What happened, and what to do about it."""
        return _EXPLANATIONS[self]


# These images show nothing about robustness, so they belong in no rate.
NOT_EVALUATED = (Status.START_NOT_ADVERSARIAL, Status.INVALID_INPUT, Status.INVALID_SCORES)

_EXPLANATIONS = {
    Status.RUNNING: "The search has queries left.",
    Status.BUDGET_SPENT: "Every query was used. A larger budget may get closer.",
    Status.CONVERGED: "More queries cannot improve the result.",
    Status.STALLED: "The model does not respond to the probes. Try AutoL2 or AutoL0.",
    Status.ALREADY_ADVERSARIAL: "The source meets the goal. It is left out of success rates.",
    Status.NO_START_FOUND: "Nothing that was tried fooled the model. Give a start.",
    Status.START_NOT_ADVERSARIAL: "The start does not meet the goal. Give another.",
    Status.INVALID_INPUT: "A pixel is not a number in [0, 1], or the goal cannot be met.",
    Status.INVALID_SCORES: "Too many answers were NaN, +inf or no class. Mend the model.",
    Status.CLOSE_ENOUGH: "The result is within `stop_at`. A closer one may exist.",
}


def first_status(*cases: tuple[Flag | bool, Status | Count]) -> Count:
    """Returns the status of the first case whose condition holds, or else `RUNNING`."""
    status = jnp.int32(Status.RUNNING)
    for condition, code in reversed(cases):
        status = jnp.where(condition, jnp.int32(code), status)
    return status
