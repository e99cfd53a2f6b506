"""What every attack promises, whichever way it is run."""

import dataclasses
import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import querax
import toys
from gsbak_jax import AutoLinf
from gsbak_jax.baselines import FMN, RayS
from querax import Status, loop
from sparseevo_jax.baselines import L0HSJA

IMAGES = toys.pictures()
GOAL = querax.untargeted(toys.ranking(IMAGES)[:, 0])
KEYS = jax.random.split(toys.KEY, 4)
# Three devices do not divide four images. Most tests share this program, or the host model's.
run = functools.partial(toys.run, devices=jax.devices())


@pytest.mark.parametrize("budget", [0, 1, 7, 101])
def test_the_model_sees_exactly_the_reported_queries(attack, budget):
    recorder = toys.Recorder()
    result = run(attack, toys.host(recorder), budget=budget)
    assert len(recorder.rows) == result.queries.sum() + result.check_queries
    assert result.check_queries <= 19
    assert np.all(result.queries <= budget)
    assert np.all(result.queries[result.status == Status.BUDGET_SPENT] == budget)
    assert not np.any(result.status == Status.RUNNING)


def test_queries_stay_in_the_box_and_the_result_is_one_of_them(attack):
    images, recorder = np.round(IMAGES), toys.Recorder()
    result = run(attack, toys.host(recorder), images)
    rows = np.stack(recorder.rows)
    chex.assert_type(rows, np.float32)
    assert rows.min() >= 0
    assert rows.max() <= 1
    assert result.found.any()
    assert {image.tobytes() for image in result.adversarial} <= {row.tobytes() for row in rows}


def test_results_meet_the_goal_at_the_reported_distance(attack):
    result = run(attack)
    toys.assert_fooled(result)
    change = (result.adversarial - IMAGES).reshape(4, -1, 3)
    measured = {
        "l2": np.linalg.norm(change, axis=(1, 2)),
        "l0": np.any(change != 0, axis=-1).sum(axis=1),
        "linf": np.abs(change).max(axis=(1, 2)),
    }
    np.testing.assert_allclose(result.distance, measured[attack.norm], rtol=1e-5)


def test_a_short_run_is_a_prefix_of_a_long_one(attack):
    long = run(attack, budget=600)
    for budget in (1, 40, 257):
        short = run(attack, budget=budget)
        np.testing.assert_array_equal(short.distance, long.distance_at(budget))
    np.testing.assert_array_equal(long.distance, long.distance_at(600))


def test_a_larger_budget_continues_a_finished_run_and_repeats_no_query(attack):
    recorder = toys.Recorder()
    first = toys.session(attack, toys.host(recorder), budget=9, keep_searches=True, check=False)
    first.finish()
    result = run(attack, toys.host(recorder), checkpoint=first.checkpoint(), check=False)
    toys.assert_same(result, run(attack, toys.host_model()))
    assert len(recorder.rows) == result.queries.sum()


def test_a_lost_search_starts_again_from_the_best_image(attack):
    first, recorder = toys.session(attack, toys.host_model(), budget=100), toys.Recorder()
    before = first.finish()
    kept = {name: array for name, array in first.checkpoint().items() if "search" not in name}
    result = run(attack, toys.host(recorder), budget=400, checkpoint=kept, check=False)
    toys.assert_fooled(result)
    assert len(recorder.rows) == result.queries.sum() - before.queries.sum()
    np.testing.assert_array_equal(result.distance_at(100), before.distance)
    # It has 300 queries left, and must use them about as well as a new search does.
    assert np.mean(result.distance / run(attack, budget=300).distance) < 1.5


def test_a_wide_host_run_asks_what_a_narrow_sharded_one_does(attack):
    toys.assert_close(run(attack, budget=100), run(attack, toys.host_model(), budget=100))


def test_shuffled_images_give_the_same_results(attack):
    order = [2, 0, 3, 1]
    toys.assert_same(run(attack), run(attack, images=IMAGES[order]), order)


def test_ids_and_keys_decide_the_randomness(attack):
    images = IMAGES[[1, 1, 1, 1]]
    first, twin, *others = run(attack, images=images, ids=["a", "a", "b", 7]).adversarial
    np.testing.assert_array_equal(first, twin)
    is_random = not isinstance(attack, FMN | RayS)
    assert any(np.any(other != first) for other in others) == is_random
    rekeyed = run(attack, key=jax.random.key(1))
    assert np.any(run(attack).adversarial != rekeyed.adversarial) == is_random


def test_stop_at_ends_each_image_at_its_first_result_within_that_distance(attack):
    full = run(attack)
    result = run(attack, stop_at=(enough := float(np.sort(full.distance)[2])))
    if isinstance(attack, AutoLinf):  # It aims at that distance, so its search is another one.
        full = result
        assert np.sum(result.status == Status.CLOSE_ENOUGH) >= 2
    for image in range(4):
        within = (full.history.image == image) & (full.history.distance <= enough)
        assert (result.status[image] == Status.CLOSE_ENOUGH) == within.any()
        assert result.queries[image] == min([full.queries[image], *full.history.queries[within]])


@pytest.mark.slow
def test_a_mask_8_bit_results_and_several_labels_work_together(attack):
    mask, recorder, labels = np.zeros((8, 8), bool), toys.Recorder(), toys.ranking(IMAGES)[:, :2]
    mask[1:, 1:], labels[[0, 2], 1] = True, -1
    goal, options = querax.untargeted(labels, k=2), {"mask": mask, "quantize": True, "check": False}
    result = run(attack, toys.host(recorder), goal=goal, budget=1500, **options)
    assert result.found.all()
    for top, row in zip(toys.ranking(result.adversarial)[:, :2], labels, strict=True):
        assert not set(top) & set(row)
    assert {row[~mask].tobytes() for row in recorder.rows} == {x[~mask].tobytes() for x in IMAGES}
    np.testing.assert_array_equal(np.round(result.adversarial * 255) / 255, result.adversarial)
    assert len(recorder.rows) == result.queries.sum()


@pytest.mark.slow
def test_successes_on_a_random_model_fool_most_draws(attack):
    model = toys.noisy(0.01)
    with pytest.warns(UserWarning, match="random"):
        result = run(attack, toys.host(model), budget=2000)
    toys.assert_most_draws_fooled(result, model)


def test_the_scale_of_the_logits_does_not_matter(attack):
    plain = run(attack, toys.host_model(), budget=600)
    for factor, shift in [(1e-6, 0), (1e-4, 0), (1e3, 0), (1, 1e2)]:
        model = toys.host(
            lambda x, a=factor, b=shift: np.float32(a * toys.logits(x) + b),
            backward=lambda x, slopes, a=factor: toys.backward(x, a * slopes),
        )
        result = run(attack, model, budget=600)
        toys.assert_fooled(result)
        assert np.exp(np.mean(np.log(result.distance / plain.distance))) < 1.3


def test_nan_in_one_image_touches_no_other(attack):
    images = IMAGES.copy()
    images[0, 2, 3, 1] = np.nan
    result = run(attack, images=images, goal=GOAL)
    assert (result.status[0], result.queries[0]) == (Status.INVALID_INPUT, 0)
    assert not result.found[0]
    chex.assert_tree_all_finite(result.adversarial)
    toys.assert_same(result, run(attack), slice(1, 4), slice(1, 4))


def test_new_settings_weights_images_and_budgets_do_not_recompile(attack, caplog):
    first = run(attack)
    numbers = {name: x for name, x in vars(attack).items() if isinstance(x, float) and x != 1}
    other = dataclasses.replace(attack, **{n: jnp.float32(0.99 * x) for n, x in numbers.items()})
    with jax.log_compiles():
        second = run(other, toys.exact(seed=2), toys.pictures(seed=2), GOAL, budget=77)
    assert not [record for record in caplog.records if "Compiling" in record.getMessage()]
    assert np.any(first.distance != second.distance)


def test_successes_hold_at_another_batch_size_in_floating_point(attack):
    rng = np.random.default_rng(0)
    first, second = (rng.normal(size=s).astype(np.float32) for s in [(192, 300), (300, 6)])

    def hidden(images):
        return np.maximum((images.reshape(len(images), -1) - 0.5) @ first, 0)

    def backward(images, slopes):
        return (((slopes @ second.T) * (hidden(images) > 0)) @ first.T).reshape(images.shape) / 4

    model = toys.host(lambda images: hidden(images) @ second / 4, backward=backward)
    labels = model(IMAGES).argmax(axis=1)
    result = run(attack, model, goal=querax.untargeted(labels), budget=1500)
    assert result.found.all()
    for image, label in zip(result.adversarial, labels, strict=True):
        assert model(image[None]).argmax() != label


def test_the_state_does_not_grow_with_the_budget(attack):
    def shapes(budget):
        goal = querax.untargeted(0)
        return jax.eval_shape(lambda: querax.init(attack, toys.KEY, IMAGES[0], goal, budget))

    chex.assert_trees_all_equal_shapes_and_dtypes(shapes(10), shapes(10**9))


def test_the_loop_lowers_for_accelerators_at_full_precision(attack):
    model = querax.JaxModel(lambda w, x: x.reshape(len(x), -1) @ w, np.ones((192, 6), np.float32))

    def attack_all(model, keys, images, goal):
        states = jax.vmap(functools.partial(querax.init, attack))(keys, images, goal)
        return loop.run_chunk(attack, model, states, 100, width=4)[0].best

    export = jax.export.export(jax.jit(attack_all), platforms=["cuda", "tpu"])
    text = export(model, KEYS, IMAGES, GOAL).mlir_module()
    products = [line for line in text.splitlines() if "stablehlo.dot_general" in line]
    assert "stablehlo.while" in text
    assert products
    assert all("HIGHEST" in line for line in products)
    assert not any(transfer in text for transfer in ("callback", "infeed", "outfeed"))


@pytest.mark.parametrize("k", [pytest.param(1, marks=pytest.mark.slow), 3])
def test_targeted_goals_are_met(attack, k):
    images, goal, starts = toys.targeted_problem(k)
    result = toys.run(attack, None, images, goal, starts=starts, budget=600)
    assert result.found.all()
    np.testing.assert_array_equal(
        np.sort(toys.ranking(result.adversarial)[:, :k]), np.sort(goal.targets)
    )
    # L0-HSJA keeps over 80% of the pixels in SparseEvo's Table 5 too.
    share = 1 if isinstance(attack, L0HSJA) else 1 / 2
    assert np.all(result.distance < share * result.distance_at(2))


@pytest.mark.slow
def test_every_true_label_leaves_the_top_k_and_padding_is_no_label(attack):
    labels = toys.ranking(IMAGES)[:, :2]
    labels[[0, 2], 1] = -1
    result = run(attack, goal=querax.untargeted(labels, k=2), budget=800)
    assert result.found.all()
    for top, row in zip(toys.ranking(result.adversarial)[:, :2], labels, strict=True):
        assert not set(top) & set(row)
    labels[[0, 2], 1] = labels[[0, 2], 0]
    labels[[0, 2], 0] = -1
    toys.assert_same(result, run(attack, goal=querax.untargeted(labels, k=2), budget=800))


@pytest.mark.slow
def test_quantized_results_are_8_bit_counted_and_adversarial(attack):
    recorder = toys.Recorder()
    result = run(attack, toys.host(recorder), budget=500, quantize=True)
    stored = np.round(result.adversarial * 255).astype(np.uint8)
    np.testing.assert_array_equal(stored.astype(np.float32) / 255, result.adversarial)
    toys.assert_fooled(result)
    assert len(recorder.rows) == result.queries.sum() + result.check_queries
    assert {image.tobytes() for image in result.adversarial} <= {r.tobytes() for r in recorder.rows}
    assert np.mean(result.distance / run(attack, budget=500).distance) < 1.5


def test_a_label_only_attack_hears_nothing_but_the_decision(attack):
    labels_only = toys.host(lambda images: toys.ranking(images)[:, 0], outputs="labels")
    if attack.needs_scores:
        with pytest.raises(ValueError, match="needs scores"):
            run(attack, labels_only)
    elif attack.accepts_scores:
        toys.assert_fooled(run(attack, labels_only))
    else:
        # test_contract_unoptimised.py compares every bit, which optimised sums do not keep.
        toys.assert_close(run(attack, toys.host_model()), run(attack, labels_only))
