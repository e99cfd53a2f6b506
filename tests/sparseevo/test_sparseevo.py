import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import querax
import toys
from querax import Status
from sparseevo_jax import AdaptiveSparseEvo, SparseEvo, masks

clear_random = jax.jit(masks.clear_random)
recombine = jax.jit(masks.recombine)


def changed(rows, source):
    return np.any(np.asarray(rows) != source, axis=-1)


@given(st.integers(0, 999), st.floats(0, 1), st.integers(0, 12))
def test_mutation_clears_exactly_so_many_bits_and_sets_none(seed, density, count):
    mask = np.random.default_rng(seed).random((5, 7)) < density
    child = np.asarray(clear_random(jax.random.key(seed), mask, count))
    assert not np.any(child & ~mask)
    assert child.sum() == max(0, mask.sum() - count)


@given(st.integers(0, 999), st.integers(0, 2))
def test_recombination_crosses_the_two_other_members_within_the_best(seed, best):
    population = np.random.default_rng(seed).random((3, 12, 12)) < 0.7
    child = np.asarray(recombine(jax.random.key(seed), jnp.asarray(population), best, 0.5))
    first, second = np.delete(population, best, axis=0) & population[best]
    assert np.all((child == first) | (child == second))
    assert np.any(child != first)
    assert np.any(child != second)


def test_initialisation_and_mutation_drop_the_papers_counts():
    source, start = np.zeros((1, 32, 32, 3), np.float32), np.ones((1, 32, 32, 3), np.float32)
    recorder = toys.Recorder(lambda images: images.any(axis=(1, 2, 3)).astype(int))
    model, goal = querax.HostModel(recorder, outputs="labels"), querax.targeted([1])
    toys.run(SparseEvo(), model, source, goal, starts=start, budget=60, check=False)
    sizes = changed(recorder.rows, source).sum(axis=(1, 2))
    assert sizes[:12].tolist() == [0, 1024] + [1020] * 10
    # Once the population is nested, mutation acts alone.
    np.testing.assert_array_equal(sizes[31:], sizes[30:-1] - sizes[30:-1] // 100)


def test_the_start_is_salt_and_pepper_of_rising_density():
    source = np.full((1, 40, 50, 3), 0.5, np.float32)
    recorder = toys.Recorder(lambda images: np.zeros(len(images), int))
    model = querax.HostModel(recorder, outputs="labels")
    result = toys.run(SparseEvo(), model, source, querax.untargeted([0]), check=False)
    assert (result.status[0], result.queries[0]) == (Status.NO_START_FOUND, 1 + 2 * 109)
    noise = np.stack(recorder.rows[1:110])
    np.testing.assert_allclose(
        changed(noise, source).mean(axis=(1, 2)), np.arange(1, 110) / 109, atol=0.05
    )
    assert set(np.unique(noise)) == {0, 0.5, 1}
    assert np.all(noise == noise[..., :1])


@pytest.mark.parametrize(
    ("settings", "regrows"),
    [({}, False), ({"recombination": "random"}, True), ({"one_bit_share": 0.8}, True)],
)
@pytest.mark.slow
def test_only_the_ablations_bring_pixels_back(settings, regrows):
    images, goal, starts = jax.tree.map(lambda rows: rows[:1], toys.targeted_problem(1))
    recorder, attack = toys.Recorder(), SparseEvo(mutation_rate=0.1, **settings)
    result = toys.run(attack, querax.HostModel(recorder), images, goal, starts=starts, check=False)
    assert result.distance < 32
    queries, *_ = result.history.queries[result.history.queries > 20]
    best, *later = changed(recorder.rows[queries - 1 :], images[0])
    assert np.any(later & ~best) == regrows


@pytest.mark.parametrize(("noise", "deviation"), [("uniform", 3**-0.5), ("gaussian", 1)])
@pytest.mark.slow
def test_the_other_starts_add_dense_noise_of_rising_amplitude(noise, deviation):
    source = np.full((1, 20, 20, 3), 0.5, np.float32)
    recorder = toys.Recorder(lambda images: (images.std(axis=(1, 2, 3)) > 0.1).astype(int))
    model, goal = querax.HostModel(recorder, outputs="labels"), querax.untargeted([0])
    assert toys.run(SparseEvo(start_noise=noise), model, source, goal, check=False).found
    amplitudes = np.std(recorder.rows[:10], axis=(1, 2, 3)) / deviation
    np.testing.assert_allclose(amplitudes, np.arange(10) / 109, rtol=0.1)


@pytest.mark.slow
def test_sparseevo_ends_where_no_single_pixel_can_go():
    images, goal, starts = toys.targeted_problem(1)
    full = toys.run(SparseEvo(), None, images, goal, starts=starts, budget=3000)
    early = toys.run(SparseEvo(stop_early=True), None, images, goal, starts=starts, budget=3000)
    np.testing.assert_array_equal(early.adversarial, full.adversarial)
    assert np.all(early.status == Status.CONVERGED)
    for source, result, target in zip(images, full.adversarial, goal.targets, strict=True):
        for row, column in np.argwhere(changed(result, source)):
            sparser = result.copy()
            sparser[row, column] = source[row, column]
            assert toys.ranking(sparser[None])[0, 0] != target[0]


@pytest.mark.parametrize(("attack", "slack"), [(SparseEvo(), 4), (AdaptiveSparseEvo(), 1.25)])
@pytest.mark.slow
def test_the_optimum_of_a_linear_classifier_is_approached(attack, slack):
    images = toys.pictures(16)
    optimum = np.array([toys.l0_optimum(image) for image in images])
    distance = toys.run(attack, images=images, budget=2000).distance
    assert np.all(distance >= optimum)
    assert distance.sum() <= slack * optimum.sum()
