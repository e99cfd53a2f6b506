import jax
import numpy as np
import pytest

from gsbak_jax import ranking


@pytest.mark.parametrize(("size", "count"), [(1, 1), (7, 7), (7, 3), (50, 1), (4099, 72)])
@pytest.mark.parametrize("levels", [3, 10**6])
def test_the_highest_values_are_those_of_a_full_sort(size, count, levels):
    values = np.random.default_rng(size).integers(-levels, levels, size).astype(np.float32)
    indices = np.asarray(jax.jit(ranking.highest, static_argnums=1)(values, count))
    assert len(set(indices)) == count
    np.testing.assert_array_equal(values[indices], np.sort(values)[::-1][:count])
