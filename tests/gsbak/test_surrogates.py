"""The L2 attacks with surrogates, on a model that ignores shifts and mirroring."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, PartitionSpec

import querax
import toys
from gsbak_jax import AdaptiveGSBAK, AutoL2, guided

IMAGES = toys.pictures(8, (16, 16, 3))
TYPICAL = toys.pictures(1, (16, 16, 3), seed=1)
WEIGHTS = np.float32(np.random.default_rng(0).normal(0, 6, (3, 6)))


def waves(weights, images, xp=jnp):
    """Any class is about as likely as another, since the sum for a typical image is taken off."""
    sums = [xp.sin(x @ weights[None, None]).sum(axis=(1, 2)) for x in (images, TYPICAL)]
    return sums[0] - sums[1]


def scores(images):
    return waves(WEIGHTS, images, np)


def like(weights):
    return querax.JaxModel(waves, np.float32(weights))


RANKING = np.argsort(-scores(IMAGES), axis=1)
GOAL = querax.untargeted(RANKING[:, 0])
SIMILAR = like(WEIGHTS + np.random.default_rng(1).normal(0, 0.2, WEIGHTS.shape))
UNRELATED = like(np.random.default_rng(2).normal(0, 30, WEIGHTS.shape))


def distance(attack, budget, model=None, goal=GOAL, **options):
    model = model or querax.HostModel(scores)
    result = toys.run(attack, model, IMAGES, goal, budget=budget, check=False, **options)
    assert result.found.all()
    return np.exp(np.mean(np.log(result.distance)))


def test_a_similar_surrogate_saves_most_queries_and_each_is_counted():
    recorder, attack = toys.Recorder(scores), AdaptiveGSBAK(surrogate=SIMILAR)
    result = toys.run(attack, querax.HostModel(recorder), IMAGES, GOAL, budget=40, check=False)
    assert len(recorder.rows) == result.queries.sum()
    assert np.all(scores(result.adversarial).argmax(axis=1) != RANKING[:, 0])
    assert np.exp(np.mean(np.log(result.distance))) < distance(AdaptiveGSBAK(), 400)


@pytest.mark.slow
@pytest.mark.parametrize("useless", [UNRELATED, like(0 * WEIGHTS), like(np.nan * WEIGHTS)])
def test_a_useless_surrogate_costs_at_most_15_percent(useless):
    assert distance(AdaptiveGSBAK(surrogate=useless), 800) < 1.15 * distance(AdaptiveGSBAK(), 800)


@pytest.mark.slow
def test_surrogates_with_other_classes_or_sizes_still_help():
    more_classes = like(np.hstack([WEIGHTS[:, ::-1], WEIGHTS[:, :2]]))
    smaller = querax.Surrogate(UNRELATED, (8, 8, 3))
    helped = distance(AdaptiveGSBAK(surrogate=(smaller, more_classes)), 100)
    assert helped < 0.7 * distance(AdaptiveGSBAK(), 100)


@pytest.mark.slow
def test_a_mask_8_bits_and_a_target_work_together_whatever_the_width():
    mask, goal = np.tile(np.arange(16) >= 2, (16, 1)), querax.targeted(RANKING[:, 1])
    problem = AdaptiveGSBAK(surrogate=SIMILAR), querax.HostModel(scores), IMAGES, goal
    options = {"mask": mask, "quantize": True, "budget": 60, "check": False}
    narrow, wide = (toys.run(*problem, width=width, **options) for width in (1, 9))
    np.testing.assert_array_equal(scores(wide.adversarial).argmax(axis=1), RANKING[:, 1])
    np.testing.assert_array_equal(wide.adversarial[:, ~mask], IMAGES[:, ~mask])
    np.testing.assert_allclose(255 * wide.adversarial, np.round(255 * wide.adversarial), atol=1e-4)
    assert np.mean(np.log(wide.distance / narrow.distance)) == pytest.approx(0, abs=0.05)


@pytest.mark.slow
def test_the_first_try_is_at_the_distance_that_would_end_the_search():
    attack, model = AdaptiveGSBAK(surrogate=SIMILAR), querax.HostModel(scores)
    radius = 4 * distance(attack, 40)
    result = toys.run(attack, model, IMAGES, GOAL, budget=40, stop_at=radius, check=False)
    assert np.median(result.queries) == 2


@pytest.mark.slow
@pytest.mark.parametrize("outputs", ["logits", "labels"])
def test_the_auto_attack_is_guided_whatever_the_model_shows(outputs):
    answer = scores if outputs == "logits" else lambda images: scores(images).argmax(axis=1)
    model = querax.HostModel(answer, outputs)
    assert distance(AutoL2(surrogate=SIMILAR), 100, model) < 0.5 * distance(AutoL2(), 100, model)


@pytest.mark.slow
def test_guided_steps_run_under_a_default_shard_map():
    attack, model = AutoL2(surrogate=SIMILAR), like(WEIGHTS)

    def attack_one(key, image, goal):
        state = querax.init(attack, key, image, goal, 20)
        return jax.lax.scan(lambda s, _: querax.step(attack, model, s), state, length=20)[0].found

    split, mesh = PartitionSpec("images"), Mesh(jax.devices()[:2], ["images"])
    sharded = jax.shard_map(jax.vmap(attack_one), mesh=mesh, in_specs=split, out_specs=split)
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        assert jax.jit(sharded)(jax.random.split(toys.KEY, 8), IMAGES, GOAL).all()


def test_the_views_of_a_large_image_keep_to_a_transformers_patches():
    one_pixel = querax.Surrogate(lambda images: images[:, 64, 64])

    def row_of_slope(key):
        gradient = one_pixel.sampled_gradient(jnp.sum, jnp.zeros((128, 128, 1)), key)
        return jnp.argmax(gradient.sum(axis=(1, 2)))

    rows = jax.vmap(row_of_slope)(jax.random.split(toys.KEY, 100))
    assert set(rows.tolist()) == {patch + pixel for patch in (48, 64, 80) for pixel in (-1, 0, 1)}


@pytest.mark.parametrize(
    ("surrogate", "message"),
    [
        (querax.HostModel(scores), "must be a JAX model"),
        ("resnet18", "querax_models.load"),
        (querax.Surrogate(SIMILAR, (8, 8)), "height, width, channels"),
    ],
)
def test_what_cannot_be_a_surrogate_is_named(surrogate, message):
    with pytest.raises(ValueError, match=message):
        AutoL2(surrogate=surrogate)


@pytest.mark.parametrize("rounds", [1, 4, 30])
def test_a_targeted_step_promises_less_with_each_round(rounds):
    attack, slope, radius = AdaptiveGSBAK(surrogate=SIMILAR), 2.0, 3.0

    def longest(goal):
        state = jax.eval_shape(lambda: querax.init(attack, jax.random.key(0), IMAGES[0], goal))
        guidance = state.search.guidance._replace(rounds=jnp.int32(rounds))
        return float(guided.longest_stride(guidance, state.task, slope, radius))

    assert slope * longest(querax.targeted(1, 0)) == pytest.approx(1.5 / rounds)
    assert longest(querax.untargeted(0)) == pytest.approx(0.6 * slope * radius**2)
