"""SquareLinf and RayS make the queries that their papers describe."""

import numpy as np
import pytest

import querax
import toys
from gsbak_jax.baselines import RayS, SquareLinf


def changes(attack, lead, shape, budget, count=1):
    """Returns what each query adds to a grey image, whose class trails by `lead` of that."""
    sources = np.full((count, *shape), 0.5, np.float32)
    recorder = toys.Recorder(lambda x: np.float32([[0, lead(image - 0.5)] for image in x]))
    goal = querax.untargeted([0] * count)
    toys.run(attack, querax.HostModel(recorder), sources, goal, budget=budget, check=False)
    return np.stack(recorder.rows[count:]) - 0.5


def test_square_paints_shrinking_squares_of_one_colour_over_vertical_stripes():
    queries = changes(SquareLinf(0.1, first_area=0.25), lambda _: -1, (20, 20, 3), 200)
    np.testing.assert_allclose(np.abs(queries), 0.1, atol=1e-6)
    stripes, *steps = np.sign(queries)
    assert np.all(stripes == stripes[0])
    assert len(np.unique(stripes[0], axis=0)) > 4
    heights = []
    for step in steps:
        changed = np.any(step != stripes, axis=-1)
        assert len(np.unique(step[changed], axis=0)) == 1
        assert not changed[-1].any() and not changed[:, -1].any()
        heights.append(changed.any(axis=1).sum())
    # The area has halved once at 0.5% of the schedule, three times at 2.5%, and so on.
    assert [heights[i] for i in (0, 1, 5, 30, 190)] == [10, 7, 4, 2, 1]


def test_rays_negates_blocks_with_channels_first_and_bisects_each_success():
    """The slopes are those of the blocks of the second stage, whose order is the flattened one."""
    slopes = np.repeat([-4, 2, -1, -1], 3).reshape(3, 2, 2).transpose(1, 2, 0)
    queries = changes(RayS(), lambda change: np.sum(slopes * change) - 1, (2, 2, 3), 120)
    queries = queries.transpose(0, 3, 1, 2).reshape(-1, 12)
    radii = np.abs(queries).max(axis=1)
    # Halving 1 down to 0.001 / sqrt(12) takes 12 queries. One more makes the result.
    np.testing.assert_allclose(queries[:4], np.outer([0.5, 0.5, 0.25, 0.125], -np.ones(12)))
    assert np.all(queries[:14] < 0)
    np.testing.assert_allclose(radii[13:17], 1 / 12, rtol=5e-3)
    assert radii[13] == pytest.approx(1.001 * radii[14], rel=1e-4)
    blocks = [[1, 1, 0, 0], [0, 0, 1, 1], [1, 0, 0, 0], [0, 1, 0, 0]]
    np.testing.assert_array_equal(queries[14:18] > 0, np.repeat(blocks, 3, axis=1))
    assert radii[-1] == pytest.approx(1 / 24, rel=1e-2)


@pytest.mark.slow
def test_square_climbs_as_fast_as_that_of_the_adversarial_robustness_toolbox():
    """Neither can succeed, so the scores that they reach compare all of their steps."""
    pytest.importorskip("art", reason="needs the peers extra")
    from art.attacks.evasion import SquareAttack
    from art.estimators.classification import BlackBoxClassifierNeuralNetwork

    shape, count = (16, 16, 3), 24
    slopes = np.random.default_rng(0).normal(size=shape)

    def lead(change):
        return np.sum(slopes * change, axis=(-3, -2, -1)) - 100

    def scores(images):
        return np.stack([np.zeros(len(images)), lead(images - 0.5)], axis=1)

    attack = SquareLinf(0.05, first_area=0.3, schedule_queries=300)
    ours = lead(changes(attack, lead, shape, 302, count)).reshape(-1, count).max(axis=0)
    model = BlackBoxClassifierNeuralNetwork(scores, shape, 2, False, clip_values=(0, 1))
    peer = SquareAttack(model, eps=0.05, p_init=0.3, max_iter=300, verbose=False)
    np.random.seed(0)  # noqa: NPY002 - It draws from the global generator.
    # All images of one of its batches share their squares.
    theirs = [lead(peer.generate(np.full((1, *shape), 0.5)) - 0.5) for _ in range(count)]
    assert np.mean(ours) + 100 == pytest.approx(np.mean(theirs) + 100, rel=0.1)
