"""Confirms in full precision what a search finds on a fast, less precise copy of the model.

The search keeps its closest success as a draft. Only a draft that meets the goal in full
precision becomes the state's `best`, and a point of the history. The source and the start
are judged in full precision too.

A full-precision call costs several fast ones, so a draft waits until its search ends or
the batch reaches a round query count. By then a closer one has usually replaced it.
"""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from querax import driver
from querax.answers import Answer, Outputs, judge
from querax.attack import Attack
from querax.control import overwrite, when
from querax.driver import Opening, State
from querax.evidence import Draft
from querax.models import JaxModel
from querax.pieces import on_rows
from querax.types import Flag, Images

# Drafts are confirmed at the multiples of the largest spacing that the query count has
# passed so many times. That takes 20 confirmations in 1,000 queries, and 33 in 5,000.
_SPACINGS = (25, 50, 100, 250, 500, 1000, 2500, 5000, 10_000)
_LEAST_SPACINGS = 5
# A draft must meet the goal by this multiple of the error in one logit.
_NOISE_MULTIPLE = 4
_COMPARED_CLASSES = 10
# A full-precision call has this share of the slots, since few drafts may be due.
_SHARE_OF_SLOTS = 4


def swapped(states: State) -> State:
    """Exchanges the drafts with the confirmed results, so that the driver improves the drafts."""
    assert states.draft is not None
    draft = states.draft._replace(image=states.best, distance=states.distance)
    return states.replace(best=states.draft.image, distance=states.draft.distance, draft=draft)


def confirm_due(
    attack: Attack,
    model: JaxModel,
    states: State,
    opening: Opening,
    queries: Images,
    fast_outputs: Array,
    coming: Int[Array, " slots"],
) -> State:
    """Evaluates in full precision the drafts that are due after a fast call.

    Args:
        attack: The attack.
        model: The model in full precision.
        states: The states after the fast call.
        opening: Marks those for which that call held one of the driver's own queries.
        queries: The first query of each image in that call.
        fast_outputs: The outputs for them.
        coming: How many queries each image will make in the next call.
    """
    assert states.draft is not None
    is_closer = states.draft.distance < states.distance
    due = ~opening.is_over | (is_closer & (states.done | _passes_round_count(states, coming)))
    drafts = jax.vmap(overwrite)(~opening.is_over, queries, states.draft.image)
    states = states.replace(draft=states.draft._replace(image=drafts))
    outputs = on_rows(model, due, drafts, sizes=(-(-len(due) // _SHARE_OF_SLOTS),))
    really_run = driver.variant(attack, states.task.quantize)
    confirm = functools.partial(_confirm, attack=really_run, outputs=model.outputs)
    return jax.vmap(lambda due, *rest: when(due, confirm, *rest))(
        due, states, opening, outputs, fast_outputs
    )


def _passes_round_count(states: State, coming: Int[Array, " slots"]) -> Flag:
    """Says whether the next call takes the image that is furthest ahead past a round count."""
    spacings = jnp.int32(_SPACINGS)
    usual = jnp.mean(states.queries, where=~states.done)
    spacing = jnp.max(spacings, where=_LEAST_SPACINGS * spacings <= usual, initial=_SPACINGS[0])
    leader = jnp.argmax(jnp.where(states.done, -1, states.queries))
    last = states.queries[leader] - 1
    return (last + coming[leader]) // spacing > last // spacing


def _confirm(
    state: State,
    opening: Opening,
    output: Array,
    fast_output: Array,
    *,
    attack: Attack,
    outputs: Outputs,
) -> State:
    """Takes the full-precision `output` for the draft."""
    draft, task, evidence = state.draft, state.task, state.evidence
    assert draft is not None
    verdict, fast_verdict = (
        judge(row, outputs, task.goal, evidence.clearance, evidence.scale)
        for row in (output, fast_output)
    )
    is_source = task.queries == 1
    distance, holds = driver.appraise(attack, task, draft.image, verdict, is_source)
    improved = holds & (distance < state.distance)
    distance = jnp.where(improved, distance, state.distance)
    if verdict.answer is not None and fast_verdict.answer is not None:
        draft = _calibrated(draft, verdict.answer, fast_verdict.answer, opening)
    state = state.replace(
        best=overwrite(improved, draft.image, state.best),
        distance=distance,
        draft=draft._replace(distance=distance),
        confirming_queries=state.confirming_queries + 1,
    )
    status = driver.status_after(attack, state, opening, verdict, is_source)
    return state.replace(status=status)


def _calibrated(draft: Draft, exact: Answer, fast: Answer, opening: Opening) -> Draft:
    """Measures the noise at an opening query, and asks more of drafts after one that fails."""
    _, top = jax.lax.top_k(exact.logits, min(_COMPARED_CLASSES, len(exact.logits)))
    is_compared = exact.visible[top] & fast.visible[top] & ~opening.is_over
    error = jnp.mean(jnp.square(exact.logits - fast.logits)[top], where=is_compared)
    noise = jnp.fmax(draft.noise, jnp.sqrt(error))
    # The fast margin of a draft that failed was too high by at least this much.
    excess = draft.clearance + exact.clearance - exact.margin
    has_failed = opening.is_over & exact.valid & (exact.margin <= exact.clearance)
    clearance = jnp.where(has_failed, 2 * excess, draft.clearance)
    return draft._replace(noise=noise, clearance=jnp.maximum(clearance, _NOISE_MULTIPLE * noise))
