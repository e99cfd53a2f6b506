"""A fast search finds results that hold in full precision, and confirms few of them."""

import dataclasses
import functools
import types
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import querax
import toys
from gsbak_jax import GSBAK
from querax import Status, loop, precision

_, GOAL, STARTS, _ = toys.two_classes()
IMAGES, LABELS = toys.pictures(), np.asarray(GOAL.labels)
EXACT_ROWS = []


class Weights(NamedTuple):
    """The fast copy favours the wrong class: everywhere, and more so `far` from the sources."""

    bias: float = 0.0
    far: float = 0.0
    is_fast: bool | None = None

    def in_float16(self):
        return self._replace(is_fast=True)


def apply(weights, images):
    logits = toys.exact_logits(toys.weights()[:, :2], images)
    if weights.is_fast is None:
        jax.debug.callback(functools.partial(EXACT_ROWS.append, len(images)))
        return logits
    # An image's corner shows which source it belongs to.
    own = jnp.argmin(jnp.abs(images[:, None, 0, 0] - IMAGES[:, 0, 0]).sum(axis=-1), axis=1)
    is_far = jnp.any(images != jnp.asarray(IMAGES)[own], axis=(1, 2, 3))
    error = weights.bias + weights.far * is_far
    return logits - error[:, None] * jax.nn.one_hot(jnp.asarray(LABELS)[own], 2)


@dataclasses.dataclass(frozen=True)
class Creeping(querax.Attack):
    """Edges from the start towards the source, so that nearly every query is an improvement."""

    norm, needs_scores = "l2", False

    def init(self, task):
        return jnp.float32(1)

    def ask(self, search, task):
        return task.source + 0.99 * search * (task.start - task.source)

    def tell(self, search, task, query, answer):
        return search * jnp.where(answer, 0.99, 1.002)

    def diagnostics(self, search):
        return {"share": search}


STARTS = STARTS.copy()
STARTS[:, 0, 0] = IMAGES[:, 0, 0]
LEADS = [toys.logits(x)[:, 0] - toys.logits(x)[:, 1] for x in (IMAGES, STARTS)]
CLOSEST = (
    LEADS[0] / (LEADS[0] - LEADS[1]) * np.linalg.norm((STARTS - IMAGES).reshape(4, -1), axis=1)
)


def session(bias=0.01, far=0.0, **options):
    model = querax.JaxModel(apply, Weights(np.float32(bias), np.float32(far)))
    options = {"starts": STARTS, "precision": "fast", "check": False, "budget": 500, **options}
    return toys.session(Creeping(), model, IMAGES, GOAL, **options)


@pytest.mark.parametrize("errors", [(0.01, 0), (-0.01, 0), (0, 0.05)])
def test_every_point_of_the_history_holds_and_few_are_confirmed(errors):
    EXACT_ROWS.clear()
    result = session(*errors).finish()
    jax.effects_barrier()
    assert np.all(result.history.distance > CLOSEST[result.history.image])
    assert np.all(toys.logits(result.adversarial)[:, :2].argmax(axis=1) != LABELS)
    np.testing.assert_allclose(result.distance, CLOSEST, rtol=0.05 + 3 * max(map(abs, errors)))
    np.testing.assert_array_equal(result.distance, result.distance_at(500))
    assert np.isfinite(result.distance_at(2)).all()
    assert result.queries.tolist() == [500] * 4
    assert sum(EXACT_ROWS) == result.confirming_queries.sum()
    assert np.all(result.confirming_queries <= 17)


def test_a_run_to_a_round_budget_is_a_prefix_of_a_longer_one():
    long = session().finish()
    np.testing.assert_array_equal(session(budget=50).finish().distance, long.distance_at(50))


def test_sources_and_starts_are_judged_in_full_precision():
    for bias in (-100, 100):
        assert np.all(session(bias, budget=2).finish().status == Status.BUDGET_SPENT)
    spoiled = session(100, starts=IMAGES).finish()
    assert np.all(spoiled.status == Status.START_NOT_ADVERSARIAL)


def test_only_a_confirmed_result_is_close_enough():
    result = session(0, 1.0, stop_at=(enough := float(np.sort(CLOSEST)[2] * 0.98))).finish()
    assert np.any(result.status == Status.CLOSE_ENOUGH)
    np.testing.assert_array_equal(result.status == Status.CLOSE_ENOUGH, result.distance <= enough)
    assert np.all(result.distance > CLOSEST)
    assert np.all(result.queries[result.distance > enough] == 500)


def test_a_checkpoint_goes_on_in_its_own_precision(monkeypatch):
    monkeypatch.setattr(querax.slots, "_SECONDS_PER_CHUNK", 0)
    first, checkpoints = session(budget=60), []
    expected = first.finish(lambda _: checkpoints.append(first.checkpoint()))
    for checkpoint in checkpoints[::20]:
        result = session(budget=60, precision="auto", checkpoint=checkpoint).finish()
        toys.assert_same(result, expected)
        chex.assert_trees_all_equal(result.history, expected.history)
        np.testing.assert_array_equal(result.confirming_queries, expected.confirming_queries)


@pytest.mark.slow
@pytest.mark.parametrize(
    "options", [{"precision": "auto"}, {"check": querax.Checks(is_random=True)}]
)
def test_a_cpu_by_default_and_a_random_model_always_get_full_precision(options):
    assert not session(100, **options).finish().confirming_queries.any()


def test_auto_is_fast_only_where_that_pays():
    class Tolerant(Creeping):
        survives_float16 = True

    h100, t4 = (types.SimpleNamespace(compute_capability=each) for each in ("9.0", "7.5"))
    model, labels = toys.exact(), dataclasses.replace(toys.exact(), outputs="labels")
    assert precision.is_fast("auto", querax.Wrapper(Tolerant()), model, h100)
    assert not precision.is_fast("highest", Tolerant(), model, h100)
    assert not precision.is_fast("fast", Tolerant(), toys.host_model(), h100)
    for attack, its_model, device in [
        (Creeping(), model, h100),
        (GSBAK(), model, h100),
        (Tolerant(), labels, h100),
        (Tolerant(), model, t4),
        (Tolerant(), model, jax.devices("cpu")[0]),
    ]:
        assert not precision.is_fast("auto", attack, its_model, device)
    with pytest.raises(ValueError, match="precision must be one of"):
        session(precision="half")


def test_a_users_model_is_searched_in_tf32_and_confirmed_in_float32_on_cuda():
    model = querax.JaxModel(lambda w, x: x.reshape(len(x), -1) @ w, np.ones((192, 6), np.float32))
    fast_run = session()
    states = jax.eval_shape(lambda: fast_run._first_states(np.arange(4), fast_run._problems))
    chunk = jax.jit(lambda model, states: loop.run_chunk(Creeping(), model, states, 9)[0].best)
    text = chunk.trace(model, states).lower(lowering_platforms=("cuda",)).as_text()
    fast, exact = (line for line in text.splitlines() if "stablehlo.dot_general" in line)
    assert "[HIGH, HIGH] : (tensor<4x192xf32>" in fast
    assert "[HIGHEST, HIGHEST] : (tensor<1x192xf32>" in exact
