"""A convolution has one set of parameters, and the same values on every platform."""

import chex
import jax
import numpy as np
import pytest
from flax import nnx
from jax.sharding import PartitionSpec

from querax_models import winograd
from querax_models.checkpoint import Checkpoint
from querax_models.layers import Conv

LAYOUT = ("NHWC", "HWIO", "NHWC")


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def wide_conv():
    tensors = {"conv.weight": normal(5, 32, 3, 3), "conv.bias": normal(5)}
    return Conv(Checkpoint(tensors, "nowhere"), "conv", None, 32, 5, 3)


@pytest.mark.parametrize(
    ("size", "padding"), [((1, 1), 1), ((6, 8), 1), ((7, 5), 1), ((3, 3), 0), ((6, 7), 0)]
)
def test_winograd_equals_direct_convolution(size, padding):
    features, kernel = normal(2, *size, 4), normal(3, 3, 4, 5)
    direct = jax.lax.conv_general_dilated(
        features, kernel, (1, 1), [(padding, padding)] * 2, dimension_numbers=LAYOUT
    )
    fast = jax.jit(winograd.convolve, static_argnums=2)(
        features, list(winograd.transform_kernel(kernel)), padding
    )
    chex.assert_trees_all_close(fast, direct, atol=1e-5)


@pytest.mark.parametrize("platform", ["cpu", "cuda", "tpu"])
def test_the_same_parameters_use_winograd_only_on_a_cpu(platform):
    traced = jax.jit(Conv.__call__).trace(wide_conv(), normal(1, 6, 6, 32))
    program = traced.lower(lowering_platforms=(platform,)).as_text()
    counts = program.count("stablehlo.dot_general"), program.count("stablehlo.convolution")
    assert counts == ((16, 0) if platform == "cpu" else (0, 1))


def test_both_algorithms_agree_on_values_and_gradients_under_shard_map_and_vmap():
    conv, features = nnx.merge(*nnx.split(wide_conv(), nnx.Param)), normal(3, 7, 6, 32)

    def evaluate(layer, features):
        output, pull_back = jax.vjp(layer, features)
        return output, *pull_back(jax.numpy.cos(output))

    expected = evaluate(lambda x: conv._direct(x) + conv.bias[...], features)
    mesh, rows = jax.sharding.Mesh(jax.devices(), "rows"), PartitionSpec("rows")
    sharded = jax.shard_map(evaluate, mesh=mesh, in_specs=(PartitionSpec(), rows), out_specs=rows)
    found = jax.device_get(jax.jit(sharded)(conv, features))
    chex.assert_trees_all_close(found, expected, atol=1e-3)
    mapped = jax.jit(jax.vmap(evaluate, (None, 0)))(conv, features[:, None])
    chex.assert_trees_all_close(tuple(map(np.concatenate, mapped)), expected, atol=1e-3)
