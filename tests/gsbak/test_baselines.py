"""Each baseline follows its paper, and gets as close to a known optimum as it should."""

import numpy as np
import pytest
import scipy.fft

import querax
import toys
from gsbak_jax.baselines import CGBA, FMN, GFCS, PPBA, SimBA, Square, simba
from querax import Status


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


def linear(weights):
    return querax.JaxModel(lambda w, x: x.reshape(len(x), -1) @ w, np.float32(weights))


def test_gfcs_tries_each_surrogate_both_ways_and_then_mixes_of_their_logits():
    """Each logit of the two surrogates is one of the image's first four values."""
    values = np.eye(12)
    attack = GFCS((linear(values[:, :2]), linear(values[:, 2:4])), radius=1, step_size=0.2)
    steps = changes(attack, lambda _: 0, (2, 2, 3), 25).reshape(24, 12)
    np.testing.assert_allclose(steps[1::2], -steps[::2], atol=1e-6)
    np.testing.assert_allclose(np.linalg.norm(steps, axis=1), 0.2, rtol=1e-5)
    np.testing.assert_allclose(steps[0] + steps[2], [-(0.02**0.5), 0.02**0.5] * 2 + [0] * 8, 1e-5)
    assert len(np.unique(steps[4:].round(4), axis=0)) == 20
    assert not steps[:, 4:].any()
    # While steps help, only the goal's gradient is used.
    walk = changes(attack, lambda d: d[0, 0, 1] + d[0, 1, 0], (2, 2, 3), 4).reshape(3, 12)
    np.testing.assert_allclose(walk[:, 1] + walk[:, 3], 0.02**0.5 * np.arange(1, 4), rtol=1e-5)


def test_gfcs_stays_within_the_published_bound():
    walk = changes(GFCS(linear(np.eye(12)[:, :2])), np.sum, (2, 2, 3), 9).reshape(8, 12)
    np.testing.assert_allclose(np.linalg.norm(walk, axis=1), 0.012**0.5, rtol=2e-4)


def test_gfcs_refuses_to_run_without_a_surrogate_of_the_same_classes():
    with pytest.raises(ValueError, match="GFCS needs a surrogate"):
        toys.run(GFCS())
    with pytest.raises(ValueError, match="the model's 6 classes, but one has 2"):
        toys.run(GFCS(linear(toys.weights()[:, :2])))


@pytest.mark.parametrize(("search", "targeted"), [("flat", False), ("curved", True)])
def test_cgba_reaches_the_optimum_and_stays_clear_of_the_boundary(search, targeted):
    scores, goal, starts, optimum = toys.two_classes(targeted)
    model = querax.JaxModel(lambda w, x: toys.exact_logits(w, x).argmax(1), scores.params, "labels")
    starts = starts if targeted else None
    result = toys.run(CGBA(1, search=search), model, goal=goal, starts=starts, budget=8000)
    assert np.all((result.distance > optimum) & (result.distance < 1.05 * optimum))
    lead, source_lead = (np.ptp(scores(x), axis=1) for x in (result.adversarial, toys.pictures()))
    assert np.all(lead > 5e-4 * source_lead)


@pytest.mark.parametrize(("norm", "dual_order"), [("l2", 2), ("linf", 1)])
@pytest.mark.parametrize("targeted", [False, True])
def test_fmn_reaches_the_linear_optimum(norm, dual_order, targeted):
    """The targeted runs leave from a start, and the others from the source."""
    model, goal, starts, l2_optimum = toys.two_classes(targeted)
    slope = toys.weights()[:, 0] - toys.weights()[:, 1]
    optimum = l2_optimum * np.linalg.norm(slope) / np.linalg.norm(slope, dual_order)
    options = {"starts": starts if targeted else None, "budget": 2000}
    result = toys.run(FMN(norm), model, goal=goal, **options)
    assert np.all(result.status == Status.CONVERGED)
    assert np.all(result.queries == 1000 + targeted)
    assert np.all((result.distance > optimum) & (result.distance < 1.005 * optimum))


def test_fmn_reaches_the_optimum_inside_a_mask_on_a_schedule_that_fits_the_budget():
    model, goal, _, optimum = toys.two_classes()
    slope = (toys.weights()[:, 0] - toys.weights()[:, 1]).reshape(toys.SHAPE)
    mask = np.indices((8, 8))[0] < 4
    optimum *= np.linalg.norm(slope) / np.linalg.norm(slope[mask])
    result = toys.run(FMN(), model, goal=goal, mask=mask, budget=100)
    assert np.all(result.status == Status.BUDGET_SPENT)
    np.testing.assert_allclose(result.distance, optimum, rtol=0.01)


def test_fmn_refuses_a_norm_that_it_cannot_minimise():
    with pytest.raises(ValueError, match="norm must be one of l2, linf"):
        FMN("l0")
