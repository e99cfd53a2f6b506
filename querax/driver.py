"""The pure, single-image functions that every way of running an attack is built from."""

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array

from querax import inputs
from querax.answers import Answer, Outputs, Verdict, judge, usual_scale
from querax.attack import Attack, Task
from querax.checks import Checks
from querax.consulting import consult
from querax.control import constant, overwrite, select, varying_like, when
from querax.eight_bit import EightBitSearch
from querax.evidence import Draft, Evidence
from querax.goals import Goal
from querax.levels import is_8_bit
from querax.models import HostModel, JaxModel, as_model
from querax.settings import require_between, require_integer
from querax.status import Status, first_status
from querax.types import Count, Flag, Image, Key, Real, Scalar, Whole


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
        evidence: What the driver has learned about the model's answers.
        confirming_queries: How many queries were repeated in full precision.
        draft: In a fast search, the closest success that is yet to be confirmed.
        restarted_at: The queries made by an earlier search, if this one follows one.
    """

    task: Task
    search: Any
    best: Image
    distance: Scalar
    status: Count
    evidence: Evidence
    confirming_queries: Count
    draft: Draft | None = None
    restarted_at: Count | None = None

    replace = dataclasses.replace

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


class Opening(NamedTuple):
    """Says which of the driver's own queries is next, if any. They precede the attack's."""

    at_source: Flag
    at_origin: Flag  # The start if there is one, and else the source.
    at_best: Flag  # The best image of an earlier search.

    @classmethod
    def of(cls, state: State) -> Opening:
        earlier = 0 if state.restarted_at is None else state.restarted_at
        age, origin = (
            state.queries - state.evidence.repeats - earlier,
            int(state.task.start is not None),
        )
        return cls(age == 0, age == origin, (age == origin + 1) & (earlier > 0) & state.found)

    @property
    def is_over(self) -> Flag:
        return ~(self.at_source | self.at_origin | self.at_best)


def init(
    attack: Attack,
    key: Key,
    image: Any,
    goal: Goal,
    budget: Whole = 5000,
    start: Any = None,
    *,
    quantize: bool = False,
    stop_at: Real = 0.0,
    mask: Any = None,
    checks: Checks | None = None,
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
        stop_at: The search ends once its result is within this distance.
        mask: `[H, W]`, true at the pixels that may change. The default is all.
        checks: What is known of the model, such as `Checks(is_random=True)`.

    Example:
        >>> state = querax.init(RandomWalk(), key, images[0], querax.untargeted(labels[0]))
        >>> int(state.queries), bool(state.found)
        (0, False)
    """
    inputs.require_attack(attack)
    require_integer("budget", budget, minimum=0)
    require_between("stop_at", stop_at, 0, math.inf)
    attack, image, start, stop_at = constant((attack, image, start, stop_at))
    checks = checks or Checks()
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
    if mask is not None:
        if not isinstance(mask, jax.core.Tracer):
            mask = inputs.mask_batch(mask, (1, *source.shape))[0]
        mask = jnp.broadcast_to(mask, source.shape[:2]).astype(bool)
        start = None if start is None else jnp.where(mask[..., None], start, source)
    task = Task(
        source,
        start,
        goal,
        inputs.typed_key(key),
        queries=jnp.int32(0),
        budget=jnp.int32(budget),
        mask=mask,
        blur=jnp.float32(checks.blur),
        stop_at=jnp.float32(stop_at),
        noise=jnp.float32(0),
        is_heard=jnp.asarray(True),
        quantize=quantize,
        is_random=checks.is_random,
    )
    task = varying_like(task, attack)
    status = first_status(
        (~valid | ~goal.is_possible(None), Status.INVALID_INPUT),
        (task.budget <= 0, Status.BUDGET_SPENT),
    )
    # This key is one that no query gets.
    search = variant(attack, quantize).init(task.replace(key=jax.random.fold_in(task.key, 2**31)))
    distance, evidence = jnp.float32(jnp.inf), Evidence.first(checks.clearance)
    return varying_like(State(task, search, source, distance, status, evidence, jnp.int32(0)))


def variant(attack: Attack, quantize: bool) -> Attack:
    """Returns the attack that the driver really runs."""
    return EightBitSearch(attack) if quantize and not attack.survives_rounding else attack


def offered(attack: Attack, state: State) -> Count:
    """Counts the next queries that can be asked before any of them is answered."""
    attack, task = _prepare(attack, state)
    count = jnp.clip(attack.independent_queries(state.search, task), 1, task.budget - task.queries)
    return jnp.where(
        state.done, 0, jnp.where(Opening.of(state).is_over & (not task.is_random), count, 1)
    )


def ask(attack: Attack, state: State, ahead: Count | None = None) -> Image:
    """Returns the next query. It changes nothing, so a failed model call can be repeated.

    With `ahead`, it returns the query that comes so many later, among those `offered`.

    Example:
        >>> state = querax.init(RandomWalk(), key, images[0], querax.untargeted(labels[0]))
        >>> bool(jnp.all(querax.ask(RandomWalk(), state) == images[0]))
        True
    """
    state = constant(varying_like(state, attack))
    attack, task = _prepare(attack, state, 0 if ahead is None else ahead)
    query = attack.ask(state.search if ahead is None else attack.skip(state.search, ahead), task)
    opening = Opening.of(state)
    if task.start is not None:
        query = jnp.where(opening.at_origin, task.start, query)
    if state.restarted_at is not None:
        query = jnp.where(opening.at_best, state.best, query)
    query = jnp.where(opening.at_source | jnp.isnan(query), task.source, jnp.clip(query, 0, 1))
    query = task.confine(query)
    if task.quantize and attack.survives_rounding:
        return attack.distance.to_8_bit(query, task.source)
    return query


def tell(
    attack: Attack,
    state: State,
    query: Image,
    output: Array,
    outputs: Outputs = "logits",
    gradient: Image | None = None,
    *,
    was_sent: Flag | None = None,
) -> tuple[State, Info]:
    """Counts `query`, which `ask` returned, and advances by the model's `output` for it.

    A white-box attack also needs the `gradient` of its objective at the query. `was_sent`
    says whether to count the query. By default it counts unless the state is done.

    Example:
        >>> state = querax.init(RandomWalk(), key, images[0], querax.untargeted(labels[0]))
        >>> query = querax.ask(RandomWalk(), state)
        >>> state, info = querax.tell(RandomWalk(), state, query, model(query[None])[0])
        >>> int(state.queries), bool(info.adversarial)
        (1, False)
    """
    told = state, query, jnp.asarray(output), gradient
    state, query, output, gradient = constant(varying_like(told, attack))
    (attack, task), opening = _prepare(attack, state), Opening.of(state)
    was_sent = ~state.done if was_sent is None else was_sent

    def note_scale(evidence: Evidence, output: Array) -> Evidence:
        return evidence._replace(scale=usual_scale(output, outputs))

    evidence = when(was_sent & opening.at_source, note_scale, state.evidence, output)
    verdict = judge(output, outputs, task.goal, evidence.clearance, evidence.scale)
    if state.draft is not None:
        verdict = verdict.stricter(state.draft.clearance)
    answer, is_source = _disclosed(attack, verdict, gradient), task.queries == 0
    distance, holds = appraise(attack, task, query, verdict, is_source)
    holds &= ~opening.is_over | attack.is_candidate(state.search)

    evidence = evidence._replace(unusable=evidence.unusable + (~verdict.valid).astype(jnp.int32))
    if task.is_random:
        evidence = evidence.after_draw(distance <= state.distance, holds)
    is_heard = was_sent & (evidence.tally == 0)
    improved = is_heard & holds & (distance < state.distance)
    search = _advance(attack, state, task, query, answer, is_heard & ~state.done)
    after = state.replace(
        task=state.task.replace(queries=state.queries + was_sent.astype(jnp.int32)),
        search=search,
        best=overwrite(improved, query, state.best),
        distance=jnp.where(improved, distance, state.distance),
        evidence=select(was_sent, evidence, state.evidence),
    )
    status = status_after(attack, after, opening, verdict, is_source)
    after = after.replace(status=jnp.where(was_sent & ~state.done, status, state.status))
    info = Info(was_sent, was_sent & verdict.adversarial, improved, after.distance)
    return varying_like(after), info


def appraise(
    attack: Attack, task: Task, query: Image, verdict: Verdict, is_source: Flag
) -> tuple[Scalar, Flag]:
    """Returns the distance of a query, and whether it is a success that may become the result."""
    distance = jnp.where(is_source, 0, attack.distance.between(query, task.source))
    holds = verdict.holds & (is_8_bit(query) if task.quantize else True)
    return distance, verdict.possible & (holds | (is_source & verdict.adversarial))


def _advance(
    attack: Attack, state: State, task: Task, query: Image, answer: Any, is_heard: Flag
) -> Any:
    """Returns the search once the attack has heard an answer."""
    opening = Opening.of(state)

    def hear_opening(search: Any, task: Task, query: Image, answer: Any) -> Any:
        search = select(opening.at_source, attack.hear_source(search, task, answer), search)
        search = select(opening.at_origin, attack.begin(search, task, answer), search)
        if state.restarted_at is None:
            return search
        return select(opening.at_best, attack.resume(search, task, query, answer), search)

    search = _tell_if(is_heard & opening.is_over, attack, state.search, task, query, answer)
    return when(is_heard & ~opening.is_over, hear_opening, search, task, query, answer)


def _tell_if(is_heard: Flag, attack: Attack, search: Any, task: Task, *heard: Any) -> Any:
    """Is `attack.tell`, with its changes undone unless the answer `is_heard`."""
    told = attack.tell(search, task.replace(is_heard=is_heard), *heard)
    # XLA drops this call. What it leaves untouched is guarded by `task.if_heard` already.
    unheard = attack.tell(search, task.replace(is_heard=False), *heard)

    def undone(old: Any, new: Any, if_unheard: Any) -> Any:
        return new if if_unheard is old else jnp.where(is_heard, new, old)

    return jax.tree.map(undone, search, told, unheard)


def status_after(
    attack: Attack, state: State, opening: Opening, verdict: Verdict, is_source: Flag
) -> Count:
    """Returns the status of a state that has just taken `verdict`."""
    task, attack_status = state.task, attack.status(state.search)
    is_heard = state.evidence.tally == 0
    # A mask or an unlucky draw can spoil a good start, and scores lead on without one.
    start_must_hold = not task.is_random and (attack.needs_start or task.mask is None)
    at_start = opening.at_origin & ~opening.at_source & start_must_hold
    has_begun = is_heard & (opening.at_origin | ~opening.at_source)
    status = first_status(
        (~verdict.possible, Status.INVALID_INPUT),
        ((opening.at_source | at_start) & ~verdict.valid, Status.INVALID_SCORES),
        (is_source & verdict.adversarial & is_heard, Status.ALREADY_ADVERSARIAL),
        (at_start & ~verdict.adversarial, Status.START_NOT_ADVERSARIAL),
        (state.found & (state.distance <= task.stop_at), Status.CLOSE_ENOUGH),
        (has_begun & (attack_status != Status.RUNNING), attack_status),
        (task.queries >= task.budget, Status.BUDGET_SPENT),
    )
    is_spoiled = (status != Status.RUNNING) & ~state.found & state.evidence.is_spoiled(task.queries)
    return jnp.where(is_spoiled, jnp.int32(Status.INVALID_SCORES), status)


def step(attack: Attack, model: Any, state: State) -> tuple[State, Info]:
    """Makes one query: `ask`, the model, `tell`. A finished state comes back unchanged.

    Under `vmap`, the images' queries reach the model as one batch. `jax.grad` treats the
    search as a constant.

    Example:
        >>> attack = RandomWalk()
        >>> state = querax.init(attack, key, images[0], querax.untargeted(labels[0]), budget=300)
        >>> state, _ = jax.lax.scan(lambda s, _: querax.step(attack, model, s), state, length=300)
        >>> bool(state.done), bool(state.found)
        (True, True)
    """
    attack, model = constant(attack), as_model(model)
    if isinstance(model, HostModel) and model.takes_8_bit and not state.task.quantize:
        raise ValueError("the model takes only 8-bit images: give `init` quantize=True")
    query = ask(attack, state)
    batch = jax.tree.map(lambda leaf: leaf[None], (query, state.task.goal, state.evidence.scale))
    fixed = constant(model) if isinstance(model, JaxModel) else model
    answers = consult(attack, fixed, *batch)
    output, gradient = jax.tree.map(lambda rows: jnp.asarray(rows)[0], answers)
    return tell(attack, state, query, output, model.outputs, gradient)


def diagnostics(attack: Attack, state: State) -> dict[str, Array]:
    """Returns the scalars that only this attack knows."""
    return variant(attack, state.task.quantize).diagnostics(state.search)


def _prepare(attack: Attack, state: State, ahead: Whole = 0) -> tuple[Attack, Task]:
    """Returns the attack to run, and the task with the key and count of one query."""
    repeats = state.evidence.repeats
    queries, budget = state.queries + ahead - repeats, state.task.budget - repeats
    key = jax.random.fold_in(state.task.key, queries)
    noise = state.task.noise if state.draft is None else state.draft.noise
    task = state.task.replace(key=key, queries=queries, budget=budget, noise=noise)
    return variant(constant(attack), task.quantize), task


def _disclosed(attack: Attack, verdict: Verdict, gradient: Image | None) -> Answer | Flag:
    """Returns as much as the attack's threat model lets it hear."""
    if not attack.needs_scores and (verdict.answer is None or not attack.accepts_scores):
        return verdict.adversarial
    if verdict.answer is None:
        raise ValueError("this attack needs scores, but the model has outputs='labels'")
    if not attack.needs_gradient:
        return verdict.answer
    if gradient is None:
        raise ValueError("this attack is white-box: give `tell` the gradient of its objective")
    return verdict.answer._replace(gradient=jnp.where(jnp.isfinite(gradient), gradient, 0))
