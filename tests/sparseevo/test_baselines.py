"""Each baseline follows its paper, and gets as close to a known optimum as it should."""

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import querax
import toys
from gsbak_jax.baselines import SimBA
from querax import Status
from sparseevo_jax.baselines import L0HSJA, PGD0, BruSLeAttack, Pointwise, pointwise

shuffled_ranks = jax.jit(pointwise.shuffled_ranks, static_argnums=1)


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


def test_brusle_draws_ten_sets_and_then_replaces_a_shrinking_share_of_the_best():
    source, pixels = np.full((1, 16, 16, 3), 0.5, np.float32), 50
    slopes = np.random.default_rng(0).normal(size=(16, 16, 3))
    recorder = toys.Recorder(lambda x: np.float32([[0, np.sum(i * slopes) / 10 - 20] for i in x]))
    model, goal = querax.HostModel(recorder), querax.untargeted([0])
    toys.run(BruSLeAttack(pixels), model, source, goal, budget=200, check=False)
    queries = np.stack(recorder.rows[1:])
    sets, scores = np.any(queries != 0.5, axis=-1), np.sum(queries * slopes, axis=(1, 2, 3))
    assert np.all(sets.sum(axis=(1, 2)) == pixels)
    # No value is ever both 0 and 1, so the colours are fixed.
    assert np.ptp(queries, axis=0).max() == 0.5
    assert all(np.sum(sets[q] & sets[q + 1]) < pixels / 2 for q in range(9))
    for spent in range(10, len(sets)):
        share = 0.3 * ((spent + 1) ** -0.24 + 0.997 ** (spent + 1)) / 2
        assert np.sum(sets[spent] & ~sets[scores[:spent].argmax()]) == int(share * pixels)


def test_brusle_ranks_images_as_the_published_loss_does_and_does_not_saturate():
    objective = jax.vmap(lambda row: BruSLeAttack().objective(row, querax.untargeted([0])))
    logits = np.random.default_rng(0).normal(size=(50, 6)).astype(np.float32)
    probabilities = toys.softmax(logits)
    loss = probabilities[:, 0] - probabilities[:, 1:].max(axis=1)
    np.testing.assert_allclose(objective(logits), np.log(1 - loss), atol=1e-5)
    sure, surer = objective(np.float32([[40, 0, 0], [41, 0, 0]]))
    assert sure > surer


def test_brusle_stops_at_its_first_success():
    images, goal, _ = toys.targeted_problem(1)
    result = toys.run(BruSLeAttack(8), None, images, goal)
    assert np.all(result.status == Status.CONVERGED)
    assert np.all(result.distance == 8)
    assert np.all(np.isinf([result.distance_at(q - 1)[i] for i, q in enumerate(result.queries)]))
