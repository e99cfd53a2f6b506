import re

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from querax.convolutions import in_usual_order
from querax.relus import with_soft_relus


@pytest.mark.parametrize("order", [("NHWC", "HWIO", "NHWC"), ("NCHW", "OIHW", "CNWH")])
def test_a_gradient_in_a_loop_is_the_same_and_has_only_fast_convolutions(order):
    random = np.random.default_rng(0)
    images = random.random([{"N": 2, "H": 9, "W": 12, "C": 3}[axis] for axis in order[0]], "f4")
    kernel = random.random([{"H": 3, "W": 2, "I": 3, "O": 4}[axis] for axis in order[1]], "f4")

    @jax.jit
    def convolve(images):
        return jax.lax.conv_general_dilated(images, kernel, (2, 1), "SAME", dimension_numbers=order)

    gradient = jax.grad(lambda images: jnp.sum(jnp.sin(convolve(images))))

    def looped(times):
        return jax.lax.fori_loop(0, times, lambda _, x: in_usual_order(gradient, x), images)

    program = jax.jit(looped).lower(1).compile()
    chex.assert_trees_all_close(program(1), gradient(images), atol=1e-4)
    assert set(re.findall(r"dim_labels=([\w>-]+)", program.as_text())) == {"b01f_01io->b01f"}


@pytest.mark.parametrize("scale", [1e-3, 1, 1e3])
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.float16])
def test_soft_relus_keep_their_values_and_count_a_unit_at_the_threshold_by_half(scale, dtype):
    inputs = jnp.asarray(scale * np.float32([-2, -1e-3, 1e-3, 2]), dtype)

    def layers(x):
        return jax.nn.relu(x) + jax.jit(jax.nn.relu)(x) + jax.nn.relu6(x)

    np.testing.assert_array_equal(with_soft_relus(layers, inputs), layers(inputs))
    soft = jax.grad(lambda x: with_soft_relus(layers, x).sum())(inputs)
    unchanged = jax.grad(lambda x: jax.nn.relu6(x).sum())(inputs)
    np.testing.assert_allclose(soft - unchanged, [0, 1, 1, 2], atol=0.01)
