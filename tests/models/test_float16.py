"""The ports' fast copies compute in float16, on a CPU and in the program for CUDA."""

import re

import jax
import numpy as np
import pytest

import querax
import querax_models
from querax.models import as_model
from querax_models import Incremental, registry, resnet, vit
from querax_models.layers import SYMMETRIC
from querax_models.random_weights import RandomCheckpoint

predict = jax.jit(querax.JaxModel.__call__)


def products_on_cuda(model, side):
    """Returns the operand types of each convolution and matrix product."""
    images = jax.ShapeDtypeStruct((2, side, side, 3), np.float32)
    text = predict.trace(model, images).lower(lowering_platforms=("cuda",)).as_text()
    product = r"stablehlo\.(?:convolution|dot_general).*: \(tensor<\S*x(\w+)>, tensor<\S*x(\w+)>\)"
    return re.findall(product, text)


@pytest.mark.parametrize("wrap", [lambda port: port, lambda port: Incremental(port, 4)])
def test_a_fast_resnet_rounds_as_float16_does(wrap):
    port = resnet.ResNet(RandomCheckpoint(), (1,), cifar=True, width=32)
    model, images = as_model(wrap(port)), np.random.default_rng(0).random((2, 24, 24, 3), "f")
    images[1, 4:] = images[0, 4:]
    images[1, :, 4:] = images[0, :, 4:]
    exact, fast = predict(as_model(port), images), predict(model.fast(), images)
    assert fast.dtype == np.float32
    assert 1e-5 < np.abs(fast - exact).max() / np.abs(exact).max() < 5e-3
    assert products_on_cuda(model.fast(), 24) == [("f16", "f16")] * 3 + [("f32", "f32")]
    assert set(products_on_cuda(model, 24)) == {("f32", "f32")}


def test_a_fast_transformer_runs_on_a_cpu():
    model = as_model(vit.ViT(RandomCheckpoint(), width=64, statistics=SYMMETRIC))
    images = np.random.default_rng(0).random((1, 224, 224, 3), "f")
    exact, fast = predict(model, images), predict(model.fast(), images)
    assert 1e-5 < np.abs(fast - exact).max() / np.abs(exact).max() < 2e-2


@pytest.mark.slow
@pytest.mark.parametrize("name", ["resnet50", "vgg16", "vit_tiny", "inception_v3"])
def test_all_but_the_head_is_in_float16_on_cuda(name):
    card = querax_models.card(name)
    fast = jax.eval_shape(as_model(registry.build(card, RandomCheckpoint())).fast)
    *body, head = products_on_cuda(fast, card.image_size)
    assert (set(body), head) == ({("f16", "f16")}, ("f32", "f32"))
