"""The compiled programs that advance a batch of states."""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, PartitionSpec
from jaxtyping import Array, Bool, Float, Int, UInt32

from querax import confirming, driver
from querax.answers import Outputs
from querax.attack import Attack
from querax.checks import Checks
from querax.compiling import compiled
from querax.consulting import consult
from querax.control import select
from querax.driver import Opening, State
from querax.evidence import Draft
from querax.goals import Goal
from querax.models import JaxModel
from querax.pieces import on_rows
from querax.types import Count, Image, Images, Key, Whole

AXIS = "images"
LONGEST_CHUNK = 256  # In model calls.

Counts = Int[Array, " slots"]
Queries = Float[Array, "slots width height image_width channels"]
Trace = Float[Array, "slots queries"]  # The best distance after each new query, and then inf.


class Problems(NamedTuple):
    """What differs from image to image, with one row for each."""

    id_words: UInt32[np.ndarray, "images 2"]
    images: Float[np.ndarray, "images height width channels"]
    goal: Goal
    starts: Float[np.ndarray, "images height width channels"] | None
    masks: Bool[np.ndarray, "images height width"] | None


@compiled
def init_batch(
    attack: Attack,
    key: Key,
    checks: Checks,
    stop_at: float,
    problems: Problems,
    budgets: Counts,
    *,
    quantize: bool,
    is_fast: bool,
) -> State:
    """Returns the first states. An image's key comes from its id, never from its slot."""

    def init(problem: Problems, budget: Count) -> State:
        words, image, goal, start, mask = problem
        own_key = jax.random.fold_in(jax.random.fold_in(key, words[0]), words[1])
        options = {"quantize": quantize, "stop_at": stop_at, "mask": mask, "checks": checks}
        state = driver.init(attack, own_key, image, goal, budget, start, **options)  # type: ignore[arg-type]
        return state.replace(draft=Draft.first(state.best)) if is_fast else state

    return jax.vmap(init)(problems, budgets)


@functools.partial(compiled, donate=(0,))
def replace_slots(states: State, newcomers: State, replaced: Bool[Array, " slots"]) -> State:
    return jax.vmap(select)(replaced, newcomers, states)


@compiled
def diagnostics(attack: Attack, states: State) -> dict[str, Array]:
    return jax.vmap(functools.partial(driver.diagnostics, attack))(states)


def _counts(attack: Attack, states: State, width: int) -> Counts:
    """Returns how many queries each image has for the next call."""
    return jnp.minimum(jax.vmap(functools.partial(driver.offered, attack))(states), width)


def _ask(attack: Attack, states: State, *, width: int) -> tuple[Queries, Counts]:
    """Returns up to `width` queries for each image, and how many of them are meant."""
    counts, shape = _counts(attack, states, width), states.best.shape
    # A branch makes XLA store the queries. Otherwise it computes them again for each use, and
    # may round them differently. As long vectors, they are in the form that a CPU vectorises.
    vectors = jax.lax.cond(
        jnp.any(counts > 0),
        lambda: _queries(attack, states, counts, width).reshape(len(counts) * width, -1),
        lambda: jnp.zeros((len(counts) * width, math.prod(shape[1:])), jnp.float32),
    )
    return vectors.reshape(len(counts), width, *shape[1:]), counts


def _queries(attack: Attack, states: State, counts: Counts, width: int) -> Queries:
    if width == 1:
        return jax.vmap(functools.partial(driver.ask, attack))(states)[:, None]

    def ask_each(ahead: Count) -> Images:
        return jax.vmap(lambda state: driver.ask(attack, state, ahead))(states)

    if width <= (attack.usual_round_size(states.best.shape[1:]) or 0):
        # Most places will be meant, so all are asked at once.
        return jax.vmap(ask_each, out_axes=1)(jnp.arange(width, dtype=jnp.int32))

    def ask_one(ahead: Count, queries: Queries) -> Queries:
        return queries.at[:, ahead].set(ask_each(ahead))

    unused = jnp.repeat(states.task.source[:, None], width, axis=1)
    return jax.lax.fori_loop(0, jnp.max(counts), ask_one, unused)


def _tell(
    attack: Attack,
    states: State,
    queries: Queries,
    counts: Counts,
    answers: Any,
    outputs: Outputs,
) -> tuple[State, Trace]:
    """Tells each image its `answers`, which `consult` returned, one after the other."""

    def tell(state: State, sent: Array, query: Image, output: Array, gradient: Any) -> State:
        return driver.tell(attack, state, query, output, outputs, gradient, was_sent=sent)[0]

    def tell_one(place: Whole, carry: tuple[State, Trace]) -> tuple[State, Trace]:
        rows = jax.tree.map(lambda columns: columns[:, place], (queries, *answers))
        states = jax.vmap(tell)(carry[0], place < counts, *rows)
        return states, carry[1].at[:, place].set(states.distance)

    width = queries.shape[1]
    first = states, jnp.repeat(states.distance[:, None], width, axis=1)
    if width == 1:
        return tell_one(0, first)
    return jax.lax.fori_loop(0, jnp.max(counts), tell_one, first)


@compiled
def ask_batch(attack: Attack, states: State, *, width: int) -> tuple[Images, Counts]:
    """Returns the queries as the rows of one batch, and how many of each image's are meant."""
    queries, counts = _ask(attack, states, width=width)
    return jax.lax.collapse(queries, 0, 2), counts


@functools.partial(compiled, donate=(1,))
def tell_batch(
    attack: Attack, states: State, rows: Images, counts: Counts, answers: Any, *, outputs: Outputs
) -> tuple[State, Trace]:
    """Takes what `ask_batch` returned, with answers that have a row for each image."""
    queries = rows.reshape(len(counts), -1, *rows.shape[1:])
    return _tell(attack, states, queries, counts, answers, outputs)


@functools.partial(compiled, donate=(2,))
def run_chunk(
    attack: Attack,
    model: JaxModel,
    states: State,
    calls: Whole,
    *,
    width: int = 1,
    pieces: tuple[int, ...] = (),
    mesh: Mesh | None = None,
) -> tuple[State, Trace]:
    """Makes up to `calls` model calls in one loop.

    The devices of `mesh` each take a share of the images, and never communicate. With
    `pieces`, a device evaluates only the rows that are meant, so many at a time.
    """
    run: Any = functools.partial(_run_on_device, width=width, pieces=pieces)
    if mesh is not None:
        whole, split = PartitionSpec(), PartitionSpec(AXIS)
        # Checking types here would refuse users' models and attacks for their inner loops.
        run = jax.shard_map(
            run, mesh=mesh, in_specs=(whole, whole, split, whole), out_specs=split, check_vma=False
        )
    return run(attack, model, states, calls)


def _run_on_device(
    attack: Attack, model: JaxModel, first: State, calls: Count, width: int, pieces: tuple[int, ...]
) -> tuple[State, Trace]:
    Carry = tuple[Count, State, Trace]
    searched = model if first.draft is None else model.fast()

    def unfinished(carry: Carry) -> Array:
        return (carry[0] < jnp.minimum(calls, LONGEST_CHUNK)) & ~jnp.all(carry[1].done)

    def call_once(carry: Carry) -> Carry:
        made, states, trace = carry
        queries, counts = _ask(attack, states, width=width)
        answers = _answers(attack, searched, states, queries, counts, pieces)
        places = states.queries - first.queries
        if states.draft is None:
            states, distances = _tell(attack, states, queries, counts, answers, model.outputs)
        else:
            states, distances = _tell_and_confirm(attack, model, states, queries, counts, answers)
        write = functools.partial(jax.lax.dynamic_update_slice_in_dim, axis=0)
        return made + 1, states, jax.vmap(write)(trace, distances, places)

    trace = jnp.full((len(first.distance), LONGEST_CHUNK * width), jnp.inf, jnp.float32)
    return jax.lax.while_loop(unfinished, call_once, (jnp.int32(0), first, trace))[1:]


def _answers(
    attack: Attack,
    model: JaxModel,
    states: State,
    queries: Queries,
    counts: Counts,
    pieces: tuple[int, ...],
) -> Any:
    """Returns what `consult` does, with a row for each image and a column for each query."""
    slots, width = queries.shape[:2]
    about = states.task.goal, states.evidence.scale
    about = jax.tree.map(lambda rows: jnp.repeat(rows, width, axis=0), about)
    evaluate, rows = functools.partial(consult, attack, model), jax.lax.collapse(queries, 0, 2)
    if pieces:
        meant = jnp.arange(width)[None] < counts[:, None]
        answers = on_rows(evaluate, meant.ravel(), rows, *about, sizes=pieces)
    else:
        answers = evaluate(rows, *about)
    return jax.tree.map(lambda rows: rows.reshape(slots, width, *rows.shape[1:]), answers)


def _tell_and_confirm(
    attack: Attack, model: JaxModel, before: State, queries: Queries, counts: Counts, answers: Any
) -> tuple[State, Trace]:
    """Is `_tell` for fast answers. A result enters the trace when it is confirmed."""
    width = queries.shape[1]
    states, _ = _tell(attack, confirming.swapped(before), queries, counts, answers, model.outputs)
    states = confirming.swapped(states)
    opening = jax.tree.map(lambda flags: flags & (counts > 0), Opening.of(before))
    coming = _counts(attack, states, width)
    states = confirming.confirm_due(
        attack, model, states, opening, queries[:, 0], answers[0][:, 0], coming
    )
    is_earlier = jnp.arange(width)[None] < counts[:, None] - 1
    return states, jnp.where(is_earlier, before.distance[:, None], states.distance[:, None])
