import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import querax
import toys
from querax import pixels

largest = jax.jit(pixels.largest)
project = jax.jit(lambda distance, *arguments: distance.project(*arguments), static_argnums=0)


@pytest.mark.parametrize("name", ["L2", "l1", "", None])
def test_an_unknown_norm_is_an_error(name):
    attack = type("Misspelt", (toys.RandomWalk,), {"norm": name})()
    with pytest.raises(ValueError, match="norm must be one of l2, l0, linf"):
        toys.run(attack)


class SumOfChanges(querax.Distance):
    name = "l1"

    def between(self, image, source):
        return abs(image - source).sum()

    def project(self, image, source, radius):
        return source


@pytest.mark.parametrize(("norm", "order"), [("linf", np.inf), (SumOfChanges(), 1)])
@pytest.mark.slow
def test_a_run_measures_the_distance_that_the_attack_names(norm, order):
    result = toys.run(type("Other", (toys.RandomWalk,), {"norm": norm})(), budget=2000)
    change = (result.adversarial - toys.pictures()).reshape(4, -1)
    np.testing.assert_allclose(result.distance, np.linalg.norm(change, order, axis=1), rtol=1e-5)


@given(st.integers(0, 999), st.sampled_from([querax.L2, querax.LINF]), st.floats(0.01, 2))
def test_a_projection_is_valid_within_the_radius_and_keeps_what_already_is(seed, distance, radius):
    rng = np.random.default_rng(seed)
    source, image = rng.random((2, 2, 2, 3), np.float32)
    projected = project(distance, image, source, radius)
    expected = min(radius, distance.between(image, source))
    np.testing.assert_allclose(distance.between(projected, source), expected, atol=1e-6)
    assert np.all((projected - source) * (image - projected) >= -1e-7)
    assert np.ptp(project(distance, 9 * image - 4, source, 99)) <= 1


@given(st.integers(0, 999), st.integers(0, 4))
def test_the_sparse_projection_is_the_nearest_valid_image(seed, count):
    rng = np.random.default_rng(seed)
    source, image = rng.random((2, 2, 3), np.float32), np.float32(rng.normal(size=(2, 2, 3)))
    masks = (np.reshape(bits, (2, 2, 1)) for bits in np.ndindex(2, 2, 2, 2) if sum(bits) <= count)
    rivals = [np.where(mask, np.clip(image, 0, 1), source) for mask in masks]
    nearest = min(rivals, key=lambda rival: np.linalg.norm(rival - image))
    np.testing.assert_array_equal(project(querax.L0, image, source, count), nearest)


@given(st.integers(0, 999), st.integers(0, 35), st.sampled_from([1e-30, 1, 1e30]))
def test_exactly_the_largest_are_marked_even_among_ties(seed, count, scale):
    values = np.float32(np.random.default_rng(seed).integers(0, 9, (5, 7)) * scale)
    marked = np.asarray(largest(values, count))
    assert sorted(values[marked]) == sorted(values.ravel())[35 - count :]
