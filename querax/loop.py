"""Advances a batch of states by a chunk of queries."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, PartitionSpec
from jaxtyping import Array, Float, Int, UInt32

from querax import driver
from querax.answers import Outputs
from querax.attack import Attack
from querax.consulting import consult
from querax.driver import State
from querax.goals import Goal
from querax.models import JaxModel
from querax.types import Count, Image, Images, Key

AXIS = "images"
LONGEST_CHUNK = 256

Trace = Float[Array, "batch steps"]  # The best distance after each step of a chunk.


@functools.partial(jax.jit, static_argnames=("attack", "quantize"))
def init_batch(
    attack: Attack,
    key: Key,
    id_words: UInt32[Array, "batch 2"],
    images: Images,
    goal: Goal,
    budgets: Array,
    starts: Images | None,
    clearance: float,
    quantize: bool,
) -> State:
    """Returns the first states. An image's key comes from its id, never from its slot."""

    def init(words: Array, image: Array, goal: Goal, budget: Count, start: Array | None) -> State:
        own_key = jax.random.fold_in(jax.random.fold_in(key, words[0]), words[1])
        return driver.init(
            attack, own_key, image, goal, budget, start, quantize=quantize, clearance=clearance
        )

    return jax.vmap(init)(id_words, images, goal, budgets, starts)


@functools.partial(jax.jit, static_argnames="attack")
def ask_batch(attack: Attack, states: State) -> Images:
    return jax.vmap(functools.partial(driver.ask, attack))(states)


@functools.partial(jax.jit, static_argnames=("attack", "outputs"), donate_argnames="states")
def tell_batch(
    attack: Attack, states: State, queries: Images, answers: tuple[Any, Any], outputs: Outputs
) -> State:
    """Takes in `answers`, which `consult` returned."""

    def tell(state: State, query: Image, output: Array, gradient: Image | None) -> State:
        return driver.tell(attack, state, query, output, outputs, gradient)[0]

    return jax.vmap(tell)(states, queries, *answers)


@jax.jit
def join_rows(batches: list[State]) -> State:
    return jax.tree.map(lambda *leaves: jnp.concatenate(leaves), *batches)


@jax.jit
def take_rows(states: State, rows: Int[np.ndarray, " slots"]) -> State:
    return jax.tree.map(lambda leaf: leaf[rows], states)


@functools.partial(jax.jit, donate_argnames="states")
def put_rows(states: State, rows: Int[np.ndarray, " slots"], some: State) -> State:
    return jax.tree.map(lambda leaf, new: leaf.at[rows].set(new, unique_indices=True), states, some)


@functools.partial(jax.jit, static_argnames=("attack", "mesh"), donate_argnames=("states", "cache"))
def run_chunk(
    attack: Attack,
    model: JaxModel,
    states: State,
    steps: Count | int,
    cache: Any = None,
    mesh: Mesh | None = None,
) -> tuple[State, Trace, Any]:
    """Makes up to `steps` queries for each image, in one loop with one model call.

    `cache` is the model's own, and no attack sees it. The devices of `mesh` each take a
    share of the images, and never communicate.
    """
    run = functools.partial(_run_on_device, attack)
    if mesh is not None:
        whole, split = PartitionSpec(), PartitionSpec(AXIS)
        run = jax.shard_map(  # type: ignore[assignment]
            run, mesh=mesh, in_specs=(whole, split, whole, split), out_specs=split, check_vma=False
        )
    return run(model, states, steps, cache)


def _run_on_device(
    attack: Attack, model: JaxModel, states: State, steps: Count | int, cache: Any
) -> tuple[State, Trace, Any]:
    Carry = tuple[Count, State, Trace, Any]

    def unfinished(carry: Carry) -> Array:
        index, states, *_ = carry
        return (index < jnp.minimum(steps, LONGEST_CHUNK)) & ~jnp.all(states.done)

    def query_once(carry: Carry) -> Carry:
        index, states, trace, cache = carry
        # Without the barrier, XLA may compute the query twice and round it differently.
        queries = jax.lax.optimization_barrier(ask_batch(attack, states))
        if cache is None or attack.needs_gradient:
            answers = consult(attack, model, queries, states.task.goal)
        else:
            output, cache = model.call_with_cache(queries, cache)
            answers = output, None
        states = tell_batch(attack, states, queries, answers, model.outputs)
        return index + 1, states, trace.at[:, index].set(states.distance), cache

    trace = jnp.full((len(states.distance), LONGEST_CHUNK), jnp.inf, jnp.float32)
    return jax.lax.while_loop(unfinished, query_once, (jnp.int32(0), states, trace, cache))[1:]
