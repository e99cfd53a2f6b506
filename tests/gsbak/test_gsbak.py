import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.fft
import scipy.ndimage

import querax
import toys
from gsbak_jax import GSBAK, AdaptiveGSBAK, boundary, dct, estimators
from gsbak_jax.atoms import Basis
from gsbak_jax.estimators import Reading

OPTIMUM = np.array([toys.l2_optimum(image) for image in toys.pictures()])


def reading(targets=(), adversarial=False, gap=0.0):
    return Reading(jnp.asarray(adversarial), jnp.float32(0), jnp.float32(gap), jnp.array(targets))


def test_probes_hold_only_the_lowest_frequencies_at_unit_variance():
    noise = dct.low_frequency_noise(toys.KEY, (64, 50, 3), 4)
    spectrum = scipy.fft.dctn(np.asarray(noise), axes=(0, 1), norm="ortho")
    assert spectrum[:16, :12].std() == pytest.approx(1, abs=0.1)
    spectrum[:16, :12] = 0
    assert np.abs(spectrum).max() < 1e-5


@pytest.mark.parametrize(
    ("probe", "walk", "on_boundary"),
    [
        (reading([0.11, 0.09, 0.13], True), 3 * 0.03, 3 * 0.03),
        (reading([0.09, 0.07, 0.15], True), 2 * -0.02, 1 * 0.03),
        (reading([0.09, 0.07, 0.11], True), 3 * -0.03, 0),
        (reading([0.09, 0.07, 0.11], False), 3 * -0.03, 3 * -0.03),
    ],
)
def test_targeted_weights_follow_equations_9_and_12(probe, walk, on_boundary):
    anchor = reading([0.10, 0.08, 0.12])
    assert estimators.targeted_walk(anchor, probe) == pytest.approx(walk, abs=1e-6)
    assert estimators.targeted_boundary(anchor, probe) == pytest.approx(on_boundary, abs=1e-6)


def test_untargeted_weights_follow_equations_10_and_13():
    assert estimators.gap_rise(reading(gap=-0.5), reading(gap=-0.25)) == 0.25
    assert estimators.gap(reading(gap=0.5), reading(gap=-0.25)) == -0.25


@pytest.mark.parametrize(
    ("estimator", "weight"),
    [
        *zip(estimators.WALK_METHODS.values(), [-0.01, 0.25, -2, -0.02], strict=True),
        *zip(
            estimators.BOUNDARY_APPROACHES.values(), [1, 0.01, -0.01, 0.5, 4, 1, 0.03], strict=True
        ),
    ],
)
def test_the_ablations_follow_equations_14_to_24(estimator, weight):
    anchor, probe = reading([0.10, 0.08, 0.12], gap=0.25), reading([0.09, 0.07, 0.15], True, 0.5)
    assert estimator(anchor, probe._replace(margin=4)) == pytest.approx(weight, abs=1e-6)


@pytest.mark.parametrize(
    "settings",
    [
        {"walk_method": 3, "boundary_approach": 6},
        {"adversarial_only": True},
        {"initialization": "random"},
    ],
)
@pytest.mark.slow
def test_an_ablation_meets_the_goal_by_other_queries(settings):
    images, goal, starts = toys.targeted_problem(2)
    starts = starts if "initialization" in settings else None
    attack = GSBAK(1, **settings)
    result = toys.run(attack, toys.host_model(), images, goal, starts=starts, budget=600)
    assert result.found.all()
    plain = toys.run(GSBAK(1), toys.host_model(), images, goal, budget=600)
    assert np.all(result.distance != plain.distance)


def test_ablations_say_what_they_need():
    with pytest.raises(ValueError, match="no target classes"):
        toys.run(GSBAK(boundary_approach=2))
    with pytest.raises(ValueError, match="needs a start"):
        toys.run(GSBAK(initialization="random"), goal=toys.targeted_problem(1)[1])


def test_the_random_initialization_adds_ever_more_noise():
    recorder, image = (
        toys.Recorder(lambda x: np.float32([[1, 0]] * len(x))),
        toys.pictures(1, (32, 32, 3)),
    )
    attack, goal = GSBAK(initialization="random"), querax.untargeted([0])
    toys.run(attack, querax.HostModel(recorder), image, goal, budget=6, check=False)
    deviations = np.std(recorder.rows - image, axis=(1, 2, 3))
    np.testing.assert_allclose(deviations, 0.03 * 0.226 * np.arange(6), rtol=0.15)


def test_the_running_sum_survives_tiny_and_zero_weights():
    probes, weights = jnp.eye(4), np.float32([0, 1e-30, -4e-30, 2e-30])
    total, largest = jnp.ones(4), jnp.float32(0)
    for index in range(4):
        total, largest = estimators.accumulate(total, largest, weights[index], probes[index])
        if index == 0:
            np.testing.assert_array_equal(total, probes[0])
    np.testing.assert_allclose(total, [0, 0.25, -1, 0.5], rtol=1e-6)


@pytest.mark.parametrize("tilt", [0.2, 0.7, 1.2])
def test_the_flat_search_finds_the_foot_of_a_plane(tilt):
    """The anchor is (1, 0), on a plane whose normal is `tilt` away from it."""
    bracket, normal = boundary.flat_search(), np.array([np.cos(tilt), np.sin(tilt)])
    for _ in range(30):
        point = np.array(boundary.coordinates(bracket))
        outcome = boundary.narrow(bracket, jnp.asarray(point @ normal > normal[0]), 1.0, 1e-4)
        bracket = outcome.bracket
        if outcome.finished:
            break
    assert outcome.finished
    assert bracket.adversarial_end == pytest.approx(tilt, abs=2e-4)


def test_the_walk_takes_thirty_probes_and_a_step_of_the_papers_length():
    recorder, image = toys.Recorder(), toys.pictures(1, (16, 16, 3))
    result = toys.run(GSBAK(), querax.HostModel(recorder), image, check=False)
    lengths = [np.linalg.norm(row - image[0]) for row in recorder.rows]
    assert np.mean(lengths[1:31]) == pytest.approx(2e-4 * 0.226 * np.sqrt(48), rel=0.1)
    assert lengths[31] == pytest.approx(6 * 0.226, rel=0.01)
    cost, distance = (result.diagnostics[f"first_boundary_{n}"][0] for n in ("queries", "distance"))
    assert result.distance_at(cost)[0] == pytest.approx(distance, rel=0.01)


@pytest.mark.parametrize("targeted", [False, True])
@pytest.mark.parametrize(("attack", "budget"), [(GSBAK(1), 4000), (AdaptiveGSBAK(), 1500)])
def test_the_optimum_of_a_linear_classifier_is_reached(attack, budget, targeted):
    model, goal, _, optimum = toys.two_classes(targeted)
    ratio = toys.run(attack, model, goal=goal, budget=budget).distance / optimum
    assert np.all((ratio > 0.999) & (ratio < 1.05))


def test_the_adaptive_attack_needs_under_half_the_queries():
    adaptive, published = toys.run(AdaptiveGSBAK(), budget=400), toys.run(GSBAK(1), budget=800)
    assert np.all(adaptive.distance > 0.999 * OPTIMUM)
    assert np.mean(np.log(adaptive.distance / published.distance)) < 0


def test_on_a_large_image_the_adaptive_walk_takes_short_probes_of_many_atoms():
    image = toys.pictures(1, (224, 224, 3))
    slopes = toys.weights(image.shape[1:]).astype(float)
    recorder = toys.Recorder(lambda images: images.reshape(len(images), -1) @ slopes)
    goal = querax.untargeted(recorder.function(image).argmax(axis=1))
    toys.run(AdaptiveGSBAK(), querax.HostModel(recorder), image, goal, budget=9, check=False)
    probes = np.array(recorder.rows[1:9]) - image
    assert np.linalg.norm(probes.reshape(8, -1), axis=1) == pytest.approx(0.03, rel=0.01)

    def atoms_in(probes):
        blocks = probes.reshape(8, 8, 28, 8, 28, -1)
        spectra = scipy.fft.dctn(blocks, axes=(2, 4, 5), norm="ortho").reshape(8, -1)
        return np.sum(np.abs(spectra) > 0.03 / np.sqrt(24) / 2, axis=1)

    brightness = image[0].sum(axis=-1)
    signs = np.sign(brightness - scipy.ndimage.uniform_filter(brightness, 3, mode="nearest"))
    sharpening = atoms_in(signs * probes.sum(axis=-1) / np.sqrt(3))
    assert (atoms_in(probes) + sharpening).tolist() == [24] * 8
    assert sharpening.min() > 0


@pytest.mark.parametrize("shape", [(9, 11, 1), (9, 11, 3)])
def test_atoms_have_length_one_and_a_coefficient_is_the_product_with_one(shape):
    basis, random = Basis(shape, side=4), np.random.default_rng(0)
    atoms = basis.atoms(jnp.arange(np.prod(basis.shape)), random.random(shape[:2]) < 0.5)
    matrix = jax.vmap(atoms.combine)(jnp.eye(np.prod(basis.shape))).reshape(-1, np.prod(shape))
    image = random.random(shape, np.float32)
    np.testing.assert_allclose(np.linalg.norm(matrix, axis=1), 1, rtol=1e-5)
    np.testing.assert_allclose(atoms.coefficients(image), matrix @ image.ravel(), atol=1e-5)


def _in_bfloat16(weights, images):
    pixels = (images.reshape(len(images), -1) - 0.5).astype(jnp.bfloat16)
    return pixels @ weights.astype(jnp.bfloat16)


@pytest.mark.parametrize(
    "apply",
    [
        _in_bfloat16,
        lambda weights, images: jnp.round(toys.exact_logits(weights, images), 2),
        lambda weights, images: toys.exact_logits(weights, jnp.round(images * 255) / 255),
    ],
    ids=["bfloat16", "two decimals", "8-bit input"],
)
@pytest.mark.slow
def test_adaptive_probes_grow_to_the_models_precision(apply):
    model = querax.JaxModel(apply, toys.weights())
    result = toys.run(AdaptiveGSBAK(), model, budget=800)
    assert np.all(result.distance < 2 * toys.run(AdaptiveGSBAK(), budget=800).distance)
    scores = jax.jit(apply)(toys.weights(), result.adversarial)
    assert np.all(scores.argmax(axis=1) != toys.ranking(toys.pictures())[:, 0])
