"""A good surrogate saves pixels, whatever its classes and size, and a useless one costs few."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import querax
import toys
from querax.surrogates import as_surrogates
from sparseevo_jax import AdaptiveSparseEvo, AutoL0
from sparseevo_jax.guiding import Guide

# A surrogate sees shifted and mirrored images, so this model's weights are smooth and symmetric.
# Each class has a colour, which counts most near the bottom. About 15 pixels must change.
COLOURS = np.array([[1, 1, 1], [1, -1, -1], [-1, 1, -1], [-1, -1, 1]])
ROWS = 0.05 + np.exp(-((np.arange(16) - 12) ** 2) / 8)
WEIGHTS = np.tile(ROWS[:, None, None, None] * COLOURS.T, (1, 16, 1, 1)).astype(np.float32)


def typical(label):
    noise = np.random.default_rng(label).integers(-20, 21, (8, 16, 16, 3))
    return np.float32(128 + 25 * COLOURS[label] + noise) / np.float32(255)


IMAGES, GOAL = typical(0), querax.untargeted([0] * 8)


def linear(weights, images):
    return (images - 0.5).reshape(len(images), -1) @ weights.reshape(-1, weights.shape[-1])


def model(images):
    return linear(WEIGHTS, images)


def surrogate(weights):
    return querax.JaxModel(linear, np.float32(weights))


def first_guide(weights):
    task = querax.Task(IMAGES[0], None, querax.untargeted([0]), toys.KEY, 0, 9)
    return jax.jit(Guide.first)(as_surrogates(surrogate(weights)), task), task


def share_of_guided_queries(guide, task):
    keys = jax.random.split(toys.KEY, 500)
    return jax.jit(jax.vmap(lambda key: guide.is_followed(task.replace(key=key))))(keys).mean()


@pytest.mark.parametrize("shift", [0, 1])
def test_a_surrogate_with_other_classes_uses_its_own_and_must_earn_its_queries(shift):
    guide, task = first_guide(np.roll(WEIGHTS, shift, -1))
    assert guide.classes.tolist() == [[shift]]
    assert (share_of_guided_queries(guide, task) > 0.5) == (shift == 0)


@pytest.mark.parametrize(("successes", "share"), [([20, 2], 0.05), ([2, 20], 0.95)])
def test_the_kind_of_query_that_succeeds_more_often_gets_most_but_not_all(successes, share):
    guide, task = first_guide(WEIGHTS)
    guide = guide._replace(successes=jnp.float32(successes), trials=jnp.float32([50, 50]))
    assert share_of_guided_queries(guide, task) == pytest.approx(share, abs=0.03)


@pytest.mark.parametrize("kind", [AdaptiveSparseEvo, AutoL0])
def test_a_host_model_is_no_surrogate(kind):
    with pytest.raises(ValueError, match="must be a JAX model"):
        kind(surrogate=toys.host_model())


@pytest.mark.slow
def test_good_surrogates_save_pixels_and_useless_ones_cost_few():
    def pixels(*weights):
        """Returns the geometric mean over the images and some keys."""
        attack = AdaptiveSparseEvo(surrogate=tuple(map(surrogate, weights)))
        problem = attack, toys.host(model), IMAGES, querax.targeted([1] * 8)
        options = {"starts": typical(1), "budget": 100, "check": False}
        runs = [toys.run(*problem, key=jax.random.key(seed), **options) for seed in range(3)]
        return np.exp(np.mean(np.log([result.distance for result in runs])))

    plain, noise = pixels(), np.random.default_rng(0).normal(size=(2, *WEIGHTS.shape))
    assert pixels(*(WEIGHTS + 0.1 * noise)) < 0.7 * plain
    assert pixels(*np.roll(WEIGHTS + 0.1 * noise, 1, axis=-1)) < 0.85 * plain
    assert pixels(*noise) < 1.15 * plain


@pytest.mark.slow
def test_a_smaller_surrogate_with_more_classes_guides_the_search_from_scores_inside_a_mask():
    weights = np.pad(WEIGHTS[::2, ::2], [(0, 0), (0, 0), (0, 0), (0, 3)])
    smaller, recorder = querax.Surrogate(surrogate(weights), (8, 8, 3)), toys.Recorder(model)
    mask = np.tile(np.arange(16) >= 2, (16, 1))
    options = {"mask": mask, "quantize": True, "budget": 25, "check": False}
    guided = toys.run(AutoL0(surrogate=smaller), toys.host(recorder), IMAGES, GOAL, **options)
    assert np.all(model(guided.adversarial).argmax(axis=1) != 0)
    assert len(recorder.rows) == guided.queries.sum()
    np.testing.assert_array_equal(guided.adversarial[:, ~mask], IMAGES[:, ~mask])
    plain = toys.run(AutoL0(), toys.host(model), IMAGES, GOAL, **options)
    assert guided.distance.mean() < 0.9 * plain.distance.mean()
