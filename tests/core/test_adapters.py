"""Users' own JAX models go in with one line, and importing an attack has no side effects."""

import subprocess
import sys

import flax.linen
import numpy as np
import pytest
from flax import nnx

import querax
import toys
from gsbak_jax import GSBAK


class NnxNet(nnx.Module):
    traces = 0

    def __init__(self, seed):
        self.norm = nnx.BatchNorm(192, rngs=nnx.Rngs(seed))
        self.dense = nnx.Linear(192, 6, rngs=nnx.Rngs(seed))

    def __call__(self, images):
        NnxNet.traces += 1
        return self.dense(self.norm(images.reshape(len(images), -1)))


class LinenNet(flax.linen.Module):
    @flax.linen.compact
    def __call__(self, images):
        return flax.linen.Dense(6)(images.reshape(len(images), -1))


def assert_fooled(model, predict):
    labels = predict(toys.pictures()).argmax(axis=1)
    result = toys.run(GSBAK(), model, goal=querax.untargeted(labels))
    assert np.all(predict(result.adversarial).argmax(axis=1) != labels)


def test_nnx_modules_go_in_as_they_are_and_new_weights_do_not_recompile():
    first, second = NnxNet(0), NnxNet(1)
    first.eval()
    second.eval()
    assert_fooled(first, first)
    NnxNet.traces = 0
    toys.run(GSBAK(), second)
    assert NnxNet.traces == 0


def test_an_nnx_module_in_training_mode_is_refused():
    with pytest.raises(ValueError, match="evaluation mode"):
        toys.run(GSBAK(), NnxNet(0))


@pytest.mark.slow
def test_linen_modules_take_one_line():
    module = LinenNet()
    variables = module.init(toys.KEY, toys.pictures())
    assert_fooled(querax.JaxModel(module.apply, variables), lambda x: module.apply(variables, x))
    with pytest.raises(ValueError, match="JaxModel"):
        toys.run(GSBAK(), module)


@pytest.mark.slow
def test_a_plain_function_is_a_jax_model():
    assert_fooled(lambda images: toys.exact_logits(toys.weights(), images), toys.logits)


@pytest.mark.parametrize(
    ("package", "other"), [("gsbak_jax", "sparseevo_jax"), ("sparseevo_jax", "gsbak_jax")]
)
def test_importing_an_attack_has_no_side_effects(package, other):
    program = f"""
import sys, jax
from absl import flags
before = dict(jax.config.values), set(flags.FLAGS)
import {package}
assert before == (dict(jax.config.values), set(flags.FLAGS))
assert not {{"flax", "matplotlib", "pandas", "{other}"}} & set(sys.modules)
jax.config.update("jax_num_cpu_devices", 2)  # Raises if a backend has started.
"""
    assert subprocess.run([sys.executable, "-c", program], check=False).returncode == 0
