"""Each baseline follows its paper, and gets as close to a known optimum as it should."""

import jax
import numpy as np
import pytest
import scipy.fft
from hypothesis import given
from hypothesis import strategies as st

import querax
import toys
from gsbak_jax.baselines import CGBA, PPBA, SimBA, Square, simba
from querax import Status
from sparseevo_jax.baselines import L0HSJA, PGD0, Pointwise, pgd0, pointwise

shuffled_ranks = jax.jit(pointwise.shuffled_ranks, static_argnums=1)
project = jax.jit(pgd0.project)


def changes(attack, score, shape, budget):
    """Returns what each query adds to a grey image, whose class leads by 100 - `score`."""
    source = np.full((1, *shape), 0.5, np.float32)
    recorder = toys.Recorder(lambda x: np.float32([[100, score(image - 0.5)] for image in x]))
    goal = querax.untargeted([0])
    toys.run(attack, querax.HostModel(recorder), source, goal, budget=budget, check=False)
    return np.stack(recorder.rows[1:]) - 0.5


def spectra(images):
    return scipy.fft.dctn(images, axes=(1, 2), norm="ortho")


def test_square_tiles_the_image_and_then_changes_two_shrinking_windows():
    tiling, *steps = changes(Square(radius=1), lambda _: 0, (25, 25, 3), 200)
    tiles = tiling.reshape(5, 5, 5, 5, 3).transpose(0, 2, 4, 1, 3).reshape(-1, 5, 5)
    # A bump's rings have the sums of 1/k^2 from k = 1, 2 and 3 up to 3.
    rings = np.cumsum([1 / 9, 1 / 4, 1])[::-1]
    top, bottom = (rings[np.maximum.outer(rows, [2, 1, 0, 1, 2])] for rows in ([1, 0], [1, 0, 1]))
    pattern = np.vstack([top / np.linalg.norm(top), -bottom / np.linalg.norm(bottom)]) / 150**0.5
    forms = np.stack([pattern, -pattern, pattern.T, -pattern.T])
    matches = np.abs(tiles[:, None] - forms).max(axis=(2, 3)) < 1e-4
    assert matches.any(axis=1).all()
    assert matches.any(axis=0).all()
    moved = (np.abs(steps - tiling) > 1e-5).any(axis=-1).sum(axis=(1, 2))
    assert 81 <= moved[0] <= 2 * 81
    assert moved[-50:].max() == 2 * 9
    np.testing.assert_allclose(np.linalg.norm(np.reshape(steps, (198, -1)), axis=1), 1, rtol=2e-4)


@pytest.mark.parametrize("quantize", [False, True])
def test_square_stays_within_its_radius_and_succeeds_from_twice_the_optimum(quantize):
    model, goal, _, optimum = toys.two_classes()
    radius = float(2 * optimum.max())
    result = toys.run(Square(radius), model, goal=goal, budget=3000, quantize=quantize)
    assert np.all(result.status == Status.CONVERGED)
    assert np.all(result.distance <= radius)


def test_simba_has_the_documented_bands():
    for side, first, stride in [(224, 28, 7), (299, 38, 9)]:
        sizes = np.bincount(simba.frequency_bands((side, side, 1)).ravel())
        assert sizes[:2].tolist() == [first**2, (first + stride) ** 2 - first**2]


def test_simba_tries_each_coefficient_downwards_and_then_upwards():
    slopes = np.random.default_rng(0).normal(size=(16, 16, 3))
    queries = spectra(
        changes(SimBA(), lambda d: np.sum(spectra(d[None]) * slopes), slopes.shape, 99)
    )
    count = 2 * 2 * 3 + np.sum(slopes[:2, :2] > 0)
    reached = np.zeros_like(slopes)
    reached[:2, :2] = 0.1 * np.sign(slopes[:2, :2])
    np.testing.assert_allclose(queries[count - 1], reached, atol=1e-5)
    assert np.sum(np.abs(queries[count] - reached) > 1e-5) == 1


def test_simba_ends_at_the_distance_that_signs_alone_allow():
    """Steps of equal length align with a Gaussian normal by the square root of 2 / pi."""
    model, goal, _, optimum = toys.two_classes()
    step = float(optimum.max() / (2 / np.pi * 192) ** 0.5)
    result = toys.run(SimBA(step), model, goal=goal, budget=600)
    assert result.found.all()
    assert result.distance[optimum.argmax()] / optimum.max() == pytest.approx(1.25, abs=0.1)


def test_ppba_moves_its_atoms_by_one_step_and_keeps_its_radius():
    steps = spectra(changes(PPBA(0.01, atoms=40), lambda _: 0, (16, 16, 3), 40)) / 0.01
    np.testing.assert_allclose(steps, np.clip(np.round(steps), -1, 1), atol=1e-3)
    assert np.round(steps).any(axis=0).sum() == np.round(steps[:, :4, :4]).any(axis=0).sum() == 40
    walk = changes(PPBA(0.01, radius=0.3), np.sum, (16, 16, 3), 40)
    assert np.linalg.norm(walk.reshape(39, -1), axis=1).max() == pytest.approx(0.3, rel=1e-4)


@pytest.mark.parametrize("count_successes", [False, True])
def test_ppba_succeeds_at_a_radius_near_the_optimum(count_successes):
    model, goal, _, optimum = toys.two_classes()
    attack = PPBA(0.002, radius=float(1.2 * optimum.max()), count_successes=count_successes)
    assert toys.run(attack, model, goal=goal, budget=10_000).found.all()


@pytest.mark.parametrize(("search", "targeted"), [("flat", False), ("curved", True)])
def test_cgba_reaches_the_optimum_and_stays_clear_of_the_boundary(search, targeted):
    scores, goal, starts, optimum = toys.two_classes(targeted)
    model = querax.JaxModel(lambda w, x: toys.exact_logits(w, x).argmax(1), scores.params, "labels")
    starts = starts if targeted else None
    result = toys.run(CGBA(1, search=search), model, goal=goal, starts=starts, budget=8000)
    assert np.all((result.distance > optimum) & (result.distance < 1.05 * optimum))
    lead, source_lead = (np.ptp(scores(x), axis=1) for x in (result.adversarial, toys.pictures()))
    assert np.all(lead > 5e-4 * source_lead)


@given(st.integers(0, 999), st.sampled_from([(1, 1, 1), (1, 5, 2), (7, 4, 3)]))
def test_the_shuffle_is_a_permutation(seed, shape):
    ranks = np.asarray(shuffled_ranks(jax.random.key(seed), shape))
    assert sorted(ranks.ravel()) == list(range(ranks.size))


@pytest.mark.parametrize("group_size", [1, 8])
def test_pointwise_follows_the_formula_while_every_reset_succeeds(group_size):
    source, start = np.zeros((8, 32, 32, 3), np.float32), np.ones((8, 32, 32, 3), np.float32)
    model = querax.JaxModel(lambda _, x: x.any(axis=(1, 2, 3)).astype(int), outputs="labels")
    attack, goal = Pointwise(group_size), querax.targeted([1] * 8)
    result = toys.run(attack, model, source, goal, starts=start, budget=3072, ids=range(8))
    for share in (0.25, 0.5, 0.75):
        sparsity = result.distance_at(2 + int(share * 3072 / group_size)).mean() / 1024
        assert sparsity == pytest.approx(1 - share**3, abs=0.015)


def test_pointwise_bisects_what_it_cannot_reset_and_then_ends():
    source, start = np.zeros((1, 2, 2, 1), np.float32), np.ones((1, 2, 2, 1), np.float32)
    recorder = toys.Recorder(lambda images: (images[:, 0, 1, 0] >= 0.25).astype(int))
    model, goal = querax.HostModel(recorder, outputs="labels"), querax.targeted([1])
    result = toys.run(Pointwise(), model, source, goal, starts=start, check=False)
    assert (result.status, result.distance) == (Status.CONVERGED, 1)
    assert result.queries == 2 + 4 + 11 + 11
    assert [row[0, 1, 0] for row in recorder.rows[6:11]] == [0, 0.5, 0.25, 0.125, 0.1875]


@given(st.integers(0, 999), st.integers(0, 4))
def test_the_projection_is_the_nearest_valid_sparse_image(seed, pixels):
    rng = np.random.default_rng(seed)
    source, image = rng.random((2, 2, 3), np.float32), np.float32(rng.normal(size=(2, 2, 3)))
    masks = (np.reshape(bits, (2, 2, 1)) for bits in np.ndindex(2, 2, 2, 2) if sum(bits) <= pixels)
    rivals = [np.where(mask, np.clip(image, 0, 1), source) for mask in masks]
    nearest = min(rivals, key=lambda rival: np.linalg.norm(rival - image))
    np.testing.assert_array_equal(project(image, source, pixels), nearest)


def test_pgd0_approaches_the_optimum():
    images = toys.pictures(16)
    optimum = np.array([toys.l0_optimum(image) for image in images])
    result = toys.run(PGD0(resolution=1), images=images, budget=2000)
    assert np.all(result.status == Status.CONVERGED)
    assert np.all(result.distance >= optimum)
    assert result.distance.sum() <= 1.5 * optimum.sum()


def test_pgd0_widens_a_range_that_is_too_narrow():
    images, goal, _ = toys.targeted_problem(3)
    result = toys.run(PGD0(20, most_pixels=1, resolution=1), None, images, goal, budget=2000)
    assert result.found.all()
    assert result.distance.max() > 2


def test_only_a_white_box_attack_gets_gradients():
    with pytest.raises(ValueError, match="needs gradients"):
        toys.run(PGD0(), querax.HostModel(toys.logits))
    assert toys.run(SimBA(), toys.host(toys.logits, backward=lambda *_: 1 / 0)).found.all()


def test_hopskipjump_without_its_projection_reaches_the_l2_optimum():
    class HopSkipJump(L0HSJA):
        norm = "l2"

    model, goal, starts, optimum = toys.two_classes(targeted=True)
    result = toys.run(HopSkipJump(keep="all"), model, goal=goal, starts=starts, budget=12_000)
    assert np.all((result.distance > optimum) & (result.distance < 1.1 * optimum))


def test_l0_hsja_reports_its_iterate_beside_its_best():
    images, goal, starts = toys.targeted_problem(1)
    short, long = (
        toys.run(L0HSJA(), None, images, goal, starts=starts, budget=b) for b in (500, 1500)
    )
    noted = long.diagnostics["iterate_pixels_at_500"]
    np.testing.assert_array_equal(noted, short.diagnostics["iterate_pixels"])
    assert np.all(noted >= short.distance)
    assert np.any(noted > short.distance)
    assert np.all(long.diagnostics["iterate_pixels_at_2000"] == -1)
