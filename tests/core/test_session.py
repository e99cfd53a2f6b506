"""Width, refilling and checkpoints."""

import functools

import chex
import jax
import numpy as np
import pytest

import querax
import toys
from gsbak_jax import GSBAK, AdaptiveGSBAK
from gsbak_jax.baselines import Square
from querax import session

EARLY_STOPPER = Square(radius=0.25, schedule_queries=1000)


def counting_model(calls):
    def counting(weights, batch):
        jax.debug.callback(functools.partial(calls.append, len(batch)))
        return toys.exact_logits(weights, batch)

    return querax.JaxModel(counting, toys.weights())


@pytest.mark.parametrize(("attack", "most_calls"), [(AdaptiveGSBAK(), 300), (GSBAK(), 600)])
def test_independent_probes_share_a_call(attack, most_calls):
    recorder, image = toys.Recorder(), toys.pictures(1, (32, 32, 3))
    result = toys.run(attack, toys.host(recorder), image, budget=2000, width=32, check=False)
    assert recorder.calls <= most_calls
    assert len(recorder.rows) == result.queries.sum() == 2000
    assert result.found.all()


@pytest.mark.slow
def test_a_jax_model_takes_a_round_in_one_call_and_gives_the_results_of_width_1():
    calls, options = [], {"budget": 131, "check": False}
    wide = toys.run(AdaptiveGSBAK(), counting_model(calls), width=32, batch_size=64, **options)
    assert calls == [4 * 13] * 12
    narrow = toys.run(AdaptiveGSBAK(), width=1, **options)
    toys.assert_close(wide, narrow)
    chex.assert_trees_all_close(wide.history, narrow.history, rtol=1e-3)


@pytest.mark.parametrize("images", [1, 4, 12])
def test_the_default_width_fills_the_batch(images):
    sizes = []
    model = querax.HostModel(lambda batch: sizes.append(len(batch)) or toys.logits(batch))
    toys.run(GSBAK(), model, toys.pictures(images), budget=20, batch_size=12, check=False)
    assert max(sizes) == 12


def test_queries_that_were_sent_count_even_if_the_attack_stops_among_them():
    class Impatient(toys.RandomWalk):
        def round_size(self, shape):
            return 8

        def independent_queries(self, search, task):
            return 8

        def status(self, search):
            return jax.numpy.where(search.margin > -np.inf, querax.Status.STALLED, 0)

    recorder = toys.Recorder()
    result = toys.run(Impatient(), toys.host(recorder), width=8, batch_size=32, check=False)
    assert result.queries.tolist() == [9] * 4
    assert np.all(result.status == querax.Status.STALLED)
    assert len({row.tobytes() for row in recorder.rows}) == 36


@pytest.mark.parametrize("devices", [1, pytest.param(3, marks=pytest.mark.slow)])
def test_refilled_slots_give_the_same_results_for_few_more_rows(devices, monkeypatch):
    monkeypatch.setattr(session, "_COST_OF_COMPILING", 0)
    images, calls = toys.pictures(90), []
    options = {"budget": 600, "check": False, "batch_size": 6}
    chosen = jax.devices()[:devices]
    result = toys.run(EARLY_STOPPER, counting_model(calls), images, devices=chosen, **options)
    expected = toys.run(EARLY_STOPPER, toys.host_model(), images, **options)
    toys.assert_close(result, expected)
    chex.assert_trees_all_close(result.history, expected.history, rtol=1e-5)
    assert 20 < np.sum(result.queries < 300) < 90
    assert result.queries.sum() <= sum(calls) <= 1.05 * result.queries.sum()


def test_a_checkpoint_from_any_moment_continues_exactly():
    options = {"images": toys.pictures(20), "budget": 200, "batch_size": 6, "check": False}
    first, checkpoints = toys.session(EARLY_STOPPER, **options), []
    expected = first.finish(lambda _: checkpoints.append(first.checkpoint()))
    assert len(checkpoints) > 10
    for checkpoint in checkpoints[::3]:
        result = toys.run(EARLY_STOPPER, checkpoint=checkpoint, **options)
        toys.assert_same(result, expected)
        chex.assert_trees_all_equal(result.history, expected.history)


@pytest.mark.slow
def test_a_search_of_another_shape_is_dropped_and_the_restart_can_be_continued():
    options = {"model": toys.host_model(), "keep_searches": True}
    first = toys.session(GSBAK(), budget=150, **options)
    before = first.finish()
    second = toys.session(AdaptiveGSBAK(), budget=200, checkpoint=first.checkpoint(), **options)
    second.finish()
    result = toys.run(AdaptiveGSBAK(), budget=500, checkpoint=second.checkpoint(), **options)
    assert np.all(result.distance < 0.8 * before.distance)
    np.testing.assert_array_equal(result.distance_at(150), before.distance)
    direct = toys.run(AdaptiveGSBAK(), budget=500, checkpoint=first.checkpoint(), **options)
    toys.assert_same(result, direct)
    with pytest.raises(ValueError, match="more queries than the budget"):
        toys.session(GSBAK(), budget=100, checkpoint=first.checkpoint())


def test_the_model_is_blamed_only_for_its_own_errors():
    class Broken(toys.RandomWalk):
        def tell(self, search, task, query, answer):
            return search.no_such_field

    with pytest.raises(AttributeError, match="no_such_field"):
        toys.run(Broken(), toys.host_model())
