import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

from sparseevo_jax import draws, masks

SHAPE = (100, 200)


@pytest.mark.parametrize(("draw", "law"), [(draws.uniform, "uniform"), (draws.bell, "norm")])
def test_draws_follow_their_law_and_are_unrelated_across_pixels_and_keys(draw, law):
    keys = *draws.split(jax.random.key(0)), jax.random.key(1), jax.random.key(2)
    fields = np.stack([jax.jit(draw, static_argnums=1)(key, SHAPE) for key in keys])
    assert stats.kstest(fields.ravel(), law).statistic < 0.015
    neighbours = [np.roll(fields[0], 1, axis) for axis in (0, 1)]
    correlations = np.corrcoef(np.reshape([*fields, *neighbours], (6, -1)))
    np.testing.assert_allclose(correlations, np.eye(6), atol=0.03)


def test_no_two_words_are_equal():
    assert len(np.unique(draws.bits(jax.random.key(0), (500, 600)))) == 300_000


@pytest.mark.parametrize(("count", "fewest"), [(1, 1), (15, 15), (320, 300)])
def test_lowest_marks_the_lowest_ranks_and_never_too_many(count, fewest):
    ranks, mask = np.random.default_rng(0).normal(size=(2, 40, 40)).astype(np.float32)
    marked = np.asarray(jax.jit(masks.lowest)(ranks, mask > 0, jnp.int32(count)))
    assert fewest <= marked.sum() <= count
    np.testing.assert_array_equal(marked, (mask > 0) & (ranks <= ranks[marked].max()))
