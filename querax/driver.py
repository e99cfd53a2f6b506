"""The pure, single-image functions that every way of running an attack is built from."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array

from querax import distances, eight_bit, inputs
from querax.answers import CLEARANCE, Answer, Outputs, Verdict, judge
from querax.attack import Attack, Task
from querax.consulting import consult
from querax.control import select
from querax.goals import Goal
from querax.models import as_model
from querax.settings import require_integer
from querax.status import Status, first_status
from querax.types import Count, Flag, Image, Key, Scalar


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class State:
    """One image's attack in progress.

    Attributes:
        task: The problem, with this image's key and its query counter.
        search: The attack's own state.
        best: The closest adversarial image so far; the source until there is one.
        distance: The distance of `best`; inf until there is one.
        status: A `Status` code.
        clearance: The least margin with which a success is recorded.
        quantize: Whether only 8-bit images are recorded.
    """

    task: Task
    search: Any
    best: Image
    distance: Scalar
    status: Count
    clearance: Scalar
    quantize: bool = dataclasses.field(metadata={"static": True})

    @property
    def queries(self) -> Count:
        return self.task.queries

    @property
    def done(self) -> Flag:
        return self.status != Status.RUNNING

    @property
    def found(self) -> Flag:
        return jnp.isfinite(self.distance)


class Info(NamedTuple):
    """What one step did. Nothing in it is needed for the next.

    Attributes:
        queried: False if the state was already done.
        adversarial: Whether the query met the goal.
        improved: Whether the query became the best image.
        distance: The best distance so far.
    """

    queried: Flag
    adversarial: Flag
    improved: Flag
    distance: Scalar


def init(
    attack: Attack,
    key: Key,
    image: Any,
    goal: Goal,
    budget: int | Count = 5000,
    start: Any = None,
    *,
    quantize: bool = False,
    clearance: float | Scalar = CLEARANCE,
) -> State:
    """Returns the state of an attack on one image, before any query.

    Args:
        attack: The attack and its settings.
        key: This image's PRNG key.
        image: `[H, W, C]`, as floats in [0, 1] or as uint8.
        goal: This image's goal.
        budget: The most queries to make, those of `image` and `start` included.
        start: An image that meets the goal. Targeted label-only attacks need one.
        quantize: Whether the result must be an 8-bit image.
        clearance: The least margin, in logits, with which a success is recorded.
    """
    inputs.require_attack(attack)
    if not isinstance(budget, jax.Array):
        require_integer("budget", budget, minimum=0)
    source, valid = inputs.one_image("image", image)
    if start is not None:
        start, start_is_valid = inputs.one_image("start", start, source.shape)
        valid &= start_is_valid
    goal = inputs.one_goal(goal)
    if goal.is_targeted and attack.needs_start and start is None:
        raise ValueError(
            f"with a targeted goal {type(attack).__name__} needs a start: give `starts`, "
            "images that the model puts in the target classes"
        )
    task = Task(source, start, goal, inputs.typed_key(key), jnp.int32(0), jnp.int32(budget))
    # This key is one that no query gets.
    first_task = task._replace(key=jax.random.fold_in(task.key, 2**31))
    status = first_status(
        (~valid | ~goal.is_possible(None), Status.INVALID_INPUT),
        (task.budget <= 0, Status.BUDGET_SPENT),
    )
    search = _variant(attack, quantize).init(first_task)
    distance = jnp.float32(jnp.inf)
    return State(task, search, source, distance, status, jnp.float32(clearance), quantize)


def ask(attack: Attack, state: State) -> Image:
    """Returns the next query. It changes nothing, so a failed model call can be repeated."""
    attack, task = _variant(attack, state.quantize), _current_task(state)
    query = attack.ask(state.search, task)
    if task.start is not None:
        query = jnp.where(task.queries == 1, task.start, query)
    query = jnp.where((task.queries == 0) | jnp.isnan(query), task.source, jnp.clip(query, 0, 1))
    if state.quantize and not isinstance(attack, eight_bit.EightBitSearch):
        return eight_bit.round_image(query, task.source)
    return query


def tell(
    attack: Attack,
    state: State,
    query: Image,
    output: Array,
    outputs: Outputs = "logits",
    gradient: Image | None = None,
) -> tuple[State, Info]:
    """Counts `query`, which `ask` returned, and advances by the model's `output` for it.

    A white-box attack also needs the `gradient` of its objective at the query.
    """
    attack, task = _variant(attack, state.quantize), _current_task(state)
    verdict = judge(jnp.asarray(output), outputs, task.goal, state.clearance)
    answer = _disclosed(attack, verdict, gradient)

    at_source = task.queries == 0
    origin_index = 0 if task.start is None else 1
    at_origin = task.queries == origin_index
    search = select(
        task.queries > origin_index,
        attack.tell(state.search, task, query, answer),
        select(at_origin, attack.begin(state.search, task, answer), state.search),
    )

    already = at_source & verdict.adversarial
    distance = jnp.where(already, 0, distances.distance(attack.norm, query, task.source))
    counts = verdict.holds & (eight_bit.is_8_bit(query) if state.quantize else True)
    counts &= (task.queries <= origin_index) | attack.is_candidate(state.search)
    improved = verdict.possible & (already | counts) & (distance < state.distance)
    attack_status = attack.status(search)
    status = first_status(
        (~verdict.possible, Status.INVALID_INPUT),
        (at_source & ~verdict.valid, Status.INVALID_SCORES),
        (already, Status.ALREADY_ADVERSARIAL),
        (at_origin & ~at_source & ~verdict.adversarial, Status.START_NOT_ADVERSARIAL),
        ((task.queries >= origin_index) & (attack_status != Status.RUNNING), attack_status),
        (task.queries + 1 >= task.budget, Status.BUDGET_SPENT),
    )

    running = ~state.done
    improved &= running
    state = dataclasses.replace(
        state,
        task=state.task._replace(queries=task.queries + running.astype(jnp.int32)),
        search=select(running, search, state.search),
        best=jnp.where(improved, query, state.best),
        distance=jnp.where(improved, distance, state.distance),
        status=jnp.where(running, status, state.status),
    )
    return state, Info(running, running & verdict.adversarial, improved, state.distance)


def step(attack: Attack, model: Any, state: State) -> tuple[State, Info]:
    """Makes one query: `ask`, the model, `tell`. A finished state comes back unchanged.

    Under `vmap`, the images' queries reach the model as one batch.
    """
    model = as_model(model)
    query = ask(attack, state)
    goals = jax.tree.map(lambda classes: classes[None], state.task.goal)
    answers = consult(attack, model, query[None], goals)
    output, gradient = jax.tree.map(lambda rows: jnp.asarray(rows)[0], answers)
    return tell(attack, state, query, output, model.outputs, gradient)


def diagnostics(attack: Attack, state: State) -> dict[str, Array]:
    """Returns the scalars that only this attack knows."""
    return _variant(attack, state.quantize).diagnostics(state.search)


def _disclosed(attack: Attack, verdict: Verdict, gradient: Image | None) -> Answer | Flag:
    """Returns as much as the attack's threat model lets it hear."""
    if not attack.needs_scores:
        return verdict.adversarial
    if verdict.answer is None:
        raise ValueError("this attack needs scores, but the model has outputs='labels'")
    if not attack.needs_gradient:
        return verdict.answer
    if gradient is None:
        raise ValueError("this attack is white-box: give `tell` the gradient of its objective")
    return verdict.answer._replace(gradient=jnp.where(jnp.isfinite(gradient), gradient, 0))


def _variant(attack: Attack, quantize: bool) -> Attack:
    return (attack.for_8_bit() or eight_bit.EightBitSearch(attack)) if quantize else attack


def _current_task(state: State) -> Task:
    return state.task._replace(key=jax.random.fold_in(state.task.key, state.queries))
