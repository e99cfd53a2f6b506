"""Imprecise copies, for `--model`, of the model or weights that QUERAX_EXACT_MODEL names."""

import os
from typing import Any

import jax
import jax.numpy as jnp

from benchmarks import data
from querax import JaxModel


def exact() -> Any:
    return data.load_model(os.environ["QUERAX_EXACT_MODEL"])


def bfloat16() -> JaxModel:
    halved = jax.tree.map(lambda parameter: parameter.astype(jnp.bfloat16), exact())
    return JaxModel(lambda model, images: model(images.astype(jnp.bfloat16)), halved)


def rounded_logits() -> JaxModel:
    return JaxModel(lambda model, images: jnp.round(model(images), 2), exact())


def rounded_input() -> JaxModel:
    return JaxModel(lambda model, images: model(jnp.round(images * 255) / 255), exact())
