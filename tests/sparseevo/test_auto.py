"""AutoL0 gains from scores that help, and loses little to those that do not."""

import jax.numpy as jnp
import numpy as np
import pytest

import querax
import toys
from sparseevo_jax import AdaptiveSparseEvo, AutoL0, masks
from sparseevo_jax.baselines import PGD0, BruSLeAttack
from sparseevo_jax.beliefs import Prospects, Worths

IMAGES = toys.pictures(8)
SLOPES = np.random.default_rng(0).normal(size=toys.SHAPE)


def lead(images):
    """The lead of class 0. It takes about five pixels to undo."""
    return 10 - np.sum((images - 0.5) * SLOPES, axis=(1, 2, 3))


def fewest_pixels(attack, budget, shown=lambda size: size):
    """Attacks a model that changes the size of the lead, and keeps every label."""

    def scores(images):
        leads = np.sign(lead(images)) * shown(np.abs(lead(images)))
        return np.stack([leads, 0 * leads], axis=1).astype(np.float32)

    goal = querax.untargeted([0] * len(IMAGES))
    result = toys.run(attack, toys.host(scores), IMAGES, goal, budget=budget)
    assert np.all(lead(result.adversarial) < 0)
    return result.distance


def test_it_approaches_the_optimum():
    gains = np.maximum(SLOPES * (1 - IMAGES), -SLOPES * IMAGES).sum(axis=-1).reshape(8, -1)
    optimum = 1 + np.sum(np.cumsum(-np.sort(-gains), axis=1) <= lead(IMAGES)[:, None], axis=1)
    pixels = fewest_pixels(AutoL0(), 500)
    assert np.all(pixels >= optimum)
    assert pixels.sum() <= 1.15 * optimum.sum()


def test_it_needs_half_the_queries_that_labels_take():
    assert fewest_pixels(AutoL0(), 500).sum() <= fewest_pixels(AdaptiveSparseEvo(), 1000).sum()


@pytest.mark.slow
def test_scores_lead_to_a_target_without_a_start():
    images, goal, _ = toys.targeted_problem(1)
    result = toys.run(AutoL0(), None, images, goal)
    np.testing.assert_array_equal(toys.ranking(result.adversarial)[:, :1], goal.targets)
    assert result.distance.max() < 10


@pytest.mark.parametrize(
    "shown",
    [lambda size: 10 / (1 + size), lambda size: size // 2 * 2 + 2.01 - size % 2, np.ones_like],
    ids=["reversed", "folded", "constant"],
)
def test_misleading_scores_cost_little_more_than_labels(shown):
    from_labels = fewest_pixels(AdaptiveSparseEvo(), 1000)
    assert fewest_pixels(AutoL0(), 1000, shown).sum() <= 1.3 * from_labels.sum()


@pytest.mark.parametrize("attack", [AutoL0(), AdaptiveSparseEvo(), BruSLeAttack(3), PGD0(20, 1, 4)])
def test_queries_are_spent_inside_the_mask(attack):
    """No query fools this model. One that aimed outside the mask would come as the source."""
    mask = np.zeros((16, 16), bool)
    mask[:2, :3] = True
    image, recorder = toys.pictures(1, (16, 16, 3)), toys.Recorder(lambda x: [[1.0, 0]] * len(x))
    model, goal = toys.host(recorder, backward=lambda x, _: np.ones_like(x)), querax.untargeted([0])
    toys.run(attack, model, image, goal, mask=mask, budget=60, check=False)
    assert np.any(np.stack(recorder.rows[1:]) != image, axis=(1, 2, 3)).all()


def test_worths_are_learned_from_removals_of_several_pixels():
    rng, nothing = np.random.default_rng(0), jnp.zeros((2, 3), bool)
    truth = np.float32([[0, 1, 2], [3, 4, 5]])
    worths = Worths(jnp.zeros((2, 3)), jnp.ones((2, 3)))
    for leaving in rng.random((100, 2, 3)) < 0.4:
        worths = worths.after(leaving, nothing, 0.0, -truth[leaving].sum()).aged()
    np.testing.assert_allclose(worths.mean, truth, atol=0.1)


def test_the_surroundings_of_a_good_trial_promise_more_than_unknown_and_bad_ones():
    prospects = Prospects.blank(jnp.zeros((32, 32)))
    for place, worth in [((5, 5), 2.0), ((25, 25), -2.0)]:
        tried = jnp.zeros((32, 32), bool).at[place].set(True)
        prospects = prospects.after(tried, worth, jnp.asarray(True))
    promise = prospects.promise()
    assert promise[5, 6] > promise[5, 25] > promise[25, 26]


@pytest.mark.parametrize(("count", "chosen"), [(0, []), (1, [1]), (2, [1, 2]), (9, [1, 2, 3, 4])])
def test_highest_marks_an_exact_count_despite_ties_and_negative_ranks(count, chosen):
    ranks, mask = jnp.float32([[7, -1, -3, -3, -900]]), jnp.arange(5)[None] > 0
    assert np.flatnonzero(masks.highest(ranks, mask, jnp.int32(count))).tolist() == chosen
