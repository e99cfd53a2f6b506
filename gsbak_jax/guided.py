"""What surrogates add to the rounds of AdaptiveGSBAK. docs/surrogates.md has the method."""

import jax.numpy as jnp
from jaxtyping import Array, Float

from gsbak_jax import transfer
from gsbak_jax.gradients import Hint
from gsbak_jax.guide import ATOMS, Guidance, Guide
from gsbak_jax.rounds import class_weights
from gsbak_jax.search import Iterate, Search
from querax import Answer, Task, select
from querax.distances import dot, length, unit
from querax.types import Count, Image, Real, Scalar

_LARGEST_TURN = 0.6  # As a share of the turn that would be best on a flat boundary.
_LARGEST_PROMISE = 1.5  # As a share of the deficit, times the rounds so far.


def share(guidance: Guidance | None) -> Real:
    """Returns the share of this round's probes that follow a surrogate."""
    return 0.0 if guidance is None else jnp.mean(guidance.families != ATOMS, dtype=jnp.float32)


def with_hint(search: Search, task: Task, answer: Answer) -> Search:
    if search.guidance is None:
        return search
    hint = Hint.of(class_weights(answer.logits, task.goal, search.deficit))
    return search._replace(guidance=search.guidance._replace(hint=hint))


def ask(
    guide: Guide, search: Search, task: Task, unguided: Image, index: Count, scale: Scalar
) -> Image:
    """Returns what replaces the `unguided` query, which holds `scale` times probe `index`."""
    guidance, place = search.guidance, jnp.maximum(search.round.answered - 1, 0)
    assert guidance is not None
    is_guided = (scale > 0) & (guidance.is_transferring | (guidance.families[index] != ATOMS))
    index = jnp.where(guidance.is_transferring, place, index)
    direction = guide.direction(guidance, task, search.iterate.point, index, is_guided)
    transferred = task.source + guidance.transfer.radius * direction
    probed = search.centre(task) + scale * _probe(search, task, direction)
    return jnp.where(is_guided, jnp.where(guidance.is_transferring, transferred, probed), unguided)


def _probe(search: Search, task: Task, direction: Image) -> Image:
    """After the walk the holder sets the radius, so only slopes across the perturbation count."""
    outwards = jnp.where(search.iterate.walking, 0, unit(search.iterate.point - task.source))
    direction = unit(direction - dot(direction, outwards) * outwards)
    # Rounding to 8 bits keeps only the values that move by half a level.
    shortest = 3 / 255 / jnp.maximum(jnp.max(jnp.abs(direction)), 1e-12) if task.quantize else 0
    return jnp.maximum(search.round.probe_length, shortest) * direction


def tell(guide: Guide, search: Search, task: Task, query: Image, answer: Answer) -> Search:
    """Takes an answer that the round has already noted."""
    guidance, heard, index = search.guidance, search.round.heard, search.round.answered - 2
    assert guidance is not None
    progress = jnp.where(answer.valid, 1 + heard.objective[index + 1] / search.deficit, 2)
    transferred = search._replace(
        iterate=search.iterate._replace(point=query),
        guidance=guidance._replace(
            transfer=guidance.transfer.after(task, progress, answer.adversarial)
        ),
    )
    counts = (index >= 0) & search.measured()[index] & (guidance.families[index] != ATOMS)
    probe, change = query - search.centre(task), heard.changes(search.deficit)[index]
    probed = search._replace(guidance=guide.hear(guidance, probe, change, counts))
    search = select(guidance.is_transferring, transferred, probed)
    # Probes are asked together, so the hint must not change in the middle of them.
    is_due = answer.valid & ((index == guide.probes - 1) | guidance.is_transferring)
    return select(is_due, with_hint(search, task, answer), search)


def longest_stride(guidance: Guidance, task: Task, slope: Scalar, radius: Scalar) -> Scalar:
    """Surrogates can lead so close to the optimum that the schedule would overshoot it."""
    longest = _LARGEST_TURN * slope * radius**2
    if not task.goal.is_targeted:
        return longest
    rounds = guidance.rounds.astype(jnp.float32)
    # A target's region is narrow. Slopes that promise more than a round can gain lead across it.
    return jnp.minimum(longest, _LARGEST_PROMISE / jnp.maximum(rounds * slope, 1e-30))


def next_iterate(
    search: Search, task: Task, first: Iterate, moved: Iterate, slopes: Float[Array, " probes"]
) -> Iterate:
    """Goes on from the transferred perturbation, unless a round of probes shows it useless.

    `first` is the iterate at the source, and `moved` the one to which the `slopes` lead.
    """
    guidance, heard = search.guidance, search.round.heard
    assert guidance is not None
    perturbation, has_arrived = search.iterate.point - task.source, jnp.any(heard.adversarial)
    longest = jnp.where(has_arrived, jnp.inf, 2 * transfer.usual_radius(task))
    radius = jnp.minimum(guidance.transfer.radius, longest)
    point = jnp.clip(task.source + radius * unit(perturbation), 0, 1)
    handed_over = first._replace(point=point, walking=~has_arrived, scout_length=2 * radius)

    gain = 1 + heard.objective[0] / search.deficit
    typical_slope = jnp.sqrt(jnp.mean(jnp.square(slopes), where=search.measured()))
    # A walk keeps little of it. A success may lie as far away as noise would have to.
    least_slope = jnp.where(moved.walking, 1, 2.5) * typical_slope
    is_useless = (guidance.rounds == 1) & (gain < least_slope * length(perturbation))
    return select(guidance.is_transferring, handed_over, select(is_useless, first, moved))
