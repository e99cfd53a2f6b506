"""What every attack promises, whichever way it is run."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import querax
import toys
from querax import Status, loop
from sparseevo_jax.baselines import L0HSJA


@pytest.mark.parametrize("budget", [0, 1, 7, 101])
def test_the_model_sees_exactly_the_reported_queries(attack, budget):
    recorder = toys.Recorder()
    result = toys.run(attack, toys.host(recorder), budget=budget)
    assert len(recorder.rows) == result.queries.sum() + result.check_queries
    assert result.check_queries <= 19
    assert np.all(result.queries <= budget)
    assert np.all(result.queries[result.status == Status.BUDGET_SPENT] == budget)
    assert not np.any(result.status == Status.RUNNING)


def test_queries_stay_in_the_box_and_the_result_is_one_of_them(attack):
    images, recorder = np.round(toys.pictures()), toys.Recorder()
    result = toys.run(attack, toys.host(recorder), images)
    rows = np.stack(recorder.rows)
    assert rows.dtype == np.float32
    assert rows.min() >= 0
    assert rows.max() <= 1
    assert result.found.any()
    assert {image.tobytes() for image in result.adversarial} <= {row.tobytes() for row in rows}


def test_results_meet_the_goal_at_the_reported_distance(attack):
    images, result = toys.pictures(), toys.run(attack)
    assert result.found.all()
    assert np.all(toys.ranking(result.adversarial)[:, 0] != toys.ranking(images)[:, 0])
    change = result.adversarial - images
    measured = {
        "l2": np.linalg.norm(change.reshape(4, -1), axis=1),
        "l0": np.any(change != 0, axis=-1).sum(axis=(1, 2)),
    }
    np.testing.assert_allclose(result.distance, measured[attack.norm], rtol=1e-5)


def test_a_short_run_is_a_prefix_of_a_long_one(attack):
    long = toys.run(attack, budget=600)
    for budget in (1, 40, 257):
        short = toys.run(attack, budget=budget)
        np.testing.assert_array_equal(short.distance, long.distance_at(budget))
    np.testing.assert_array_equal(long.distance, long.distance_at(600))


def test_host_and_jitted_runs_agree(attack):
    toys.assert_same(toys.run(attack), toys.run(attack, toys.host_model()))


def test_sharded_runs_agree_on_a_count_that_does_not_divide(attack):
    toys.assert_same(toys.run(attack), toys.run(attack, devices=jax.devices()))


def test_images_alone_together_and_shuffled_agree(attack):
    images, together, order = toys.pictures(), toys.run(attack), [2, 0, 3, 1]
    toys.assert_same(together, toys.run(attack, images=images[order]), order)
    one_by_one = toys.run(attack, batch_size=1)
    toys.assert_same(together, one_by_one)
    np.testing.assert_array_equal(together.distance_at(99), one_by_one.distance_at(99))


def test_ids_and_keys_decide_the_randomness(attack):
    images = toys.pictures()[[0, 0, 0, 0]]
    recorder = toys.Recorder()
    toys.run(attack, toys.host(recorder), images, ids=["a", "a", "b", 7], budget=2)
    first, twin, second, third = recorder.rows[-4:]
    np.testing.assert_array_equal(first, twin)
    assert len({row.tobytes() for row in (first, second, third)}) > 1
    assert np.any(
        toys.run(attack).adversarial != toys.run(attack, key=jax.random.key(1)).adversarial
    )


def test_step_functions_agree_jitted_and_vmapped_under_strict_promotion(attack):
    images, model = toys.pictures(), toys.exact()
    goal, keys = querax.untargeted(toys.ranking(images)[:, 0]), jax.random.split(toys.KEY, 4)

    def solve(key, image, goal):
        state = querax.init(attack, key, image, goal, budget=120)
        return jax.lax.scan(lambda s, _: querax.step(attack, model, s), state, length=150)

    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        states, info = jax.jit(jax.vmap(solve))(keys, images, goal)
        state, _ = jax.jit(solve)(keys[2], images[2], jax.tree.map(lambda rows: rows[2], goal))
    np.testing.assert_array_equal(info.queried.sum(axis=1), states.queries)
    np.testing.assert_allclose(state.best, states.best[2], atol=1e-6)
    assert state.done

    after, _ = jax.jit(functools.partial(querax.step, attack))(model, state)
    assert jax.tree.all(jax.tree.map(lambda a, b: jnp.all(a == b), state, after))


def test_nan_in_one_image_touches_no_other(attack):
    images, goal = toys.pictures(), querax.untargeted(toys.ranking(toys.pictures())[:, 0])
    images[0, 2, 3, 1] = np.nan
    result = toys.run(attack, images=images, goal=goal)
    assert (result.status[0], result.queries[0], result.found[0]) == (
        Status.INVALID_INPUT,
        0,
        False,
    )
    assert np.isfinite(result.adversarial).all()
    toys.assert_same(result, toys.run(attack), slice(1, 4), slice(1, 4))


def test_the_model_is_traced_once_for_any_weights_images_and_budget(attack):
    traces = []

    def apply(weights, images):
        traces.append(images.shape)
        return toys.differentiable_logits(weights, images)

    for seed, budget in [(1, 300), (2, 700)]:
        model = querax.JaxModel(apply, toys.weights(seed=seed))
        toys.run(attack, model, toys.pictures(seed=seed), budget=budget, check=False)
    assert traces == [(4, *toys.SHAPE)]


def test_the_state_does_not_grow_with_the_budget(attack):
    def shapes(budget):
        image, goal = toys.pictures()[0], querax.untargeted(0)
        return jax.eval_shape(lambda: querax.init(attack, toys.KEY, image, goal, budget))

    assert jax.tree.leaves(shapes(10)) == jax.tree.leaves(shapes(10**9))


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_the_loop_lowers_for_accelerators_at_full_precision(attack, platform):
    model = querax.JaxModel(lambda w, x: x.reshape(len(x), -1) @ w, np.ones((192, 6), np.float32))

    def attack_all(model, keys, images, goal):
        states = jax.vmap(functools.partial(querax.init, attack))(keys, images, goal)
        return loop.run_chunk(attack, model, states, 100)[0].best

    arguments = model, jax.random.split(toys.KEY, 4), toys.pictures(), querax.untargeted([0] * 4)
    text = jax.export.export(jax.jit(attack_all), platforms=[platform])(*arguments).mlir_module()
    products = [line for line in text.splitlines() if "stablehlo.dot_general" in line]
    assert "stablehlo.while" in text
    assert products
    assert all("HIGHEST" in line for line in products)
    assert not any(transfer in text for transfer in ("callback", "infeed", "outfeed"))


@pytest.mark.parametrize("k", [1, 3])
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


def test_every_true_label_leaves_the_top_k_and_padding_is_no_label(attack):
    labels = toys.ranking(toys.pictures())[:, :2]
    labels[[0, 2], 1] = -1
    result = toys.run(attack, goal=querax.untargeted(labels, k=2), budget=800)
    assert result.found.all()
    for top, row in zip(toys.ranking(result.adversarial)[:, :2], labels, strict=True):
        assert not set(top) & set(row)
    unpadded = querax.untargeted(labels[:, 0], k=2)
    toys.assert_same(result, toys.run(attack, goal=unpadded, budget=800), [0, 2], [0, 2])


def test_successes_hold_at_another_batch_size_in_floating_point(attack):
    rng = np.random.default_rng(0)
    layers = [rng.normal(size=s).astype(np.float32) for s in [(192, 300), (300, 6)]]

    def apply(layers, images):
        return jax.nn.relu((images.reshape(len(images), -1) - 0.5) @ layers[0]) @ layers[1] / 4

    images = toys.pictures(16)
    labels = apply(layers, images).argmax(axis=1)
    goal = querax.untargeted(labels)
    result = toys.run(attack, querax.JaxModel(apply, layers), images, goal, budget=1500)
    assert result.found.all()
    for image, label in zip(result.adversarial, labels, strict=True):
        assert apply(layers, image[None]).argmax() != label


def test_quantized_results_are_8_bit_counted_and_adversarial(attack):
    recorder = toys.Recorder()
    result = toys.run(attack, toys.host(recorder), budget=500, quantize=True)
    stored = np.round(result.adversarial * 255).astype(np.uint8)
    np.testing.assert_array_equal(stored.astype(np.float32) / 255, result.adversarial)
    assert result.found.all()
    assert np.all(toys.ranking(result.adversarial)[:, 0] != toys.ranking(toys.pictures())[:, 0])
    assert len(recorder.rows) == result.queries.sum() + result.check_queries
    assert {image.tobytes() for image in result.adversarial} <= {r.tobytes() for r in recorder.rows}
    assert np.mean(result.distance / toys.run(attack, budget=500).distance) < 1.5


def test_a_label_only_attack_hears_nothing_but_the_decision(attack):
    labels_only = toys.host(lambda images: toys.ranking(images)[:, 0], outputs="labels")
    if attack.needs_scores:
        with pytest.raises(ValueError, match="needs scores"):
            toys.run(attack, labels_only)
    else:
        toys.assert_same(toys.run(attack), toys.run(attack, labels_only))
