import re

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from querax.convolutions import in_usual_order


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
