"""Random numbers for every pixel, from a hash of its index.

On a CPU, `jax.random` takes over ten times as long for these.
"""

import math

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, UInt32

from querax.types import Key


def _indices(shape: tuple[int, ...]) -> Int[Array, "..."]:
    return jnp.arange(math.prod(shape), dtype=jnp.int32).reshape(shape)


def _hashed(key: Key, indices: Int[Array, "..."]) -> UInt32[Array, "..."]:
    words = indices.astype(jnp.uint32)
    for seed in jax.random.key_data(key):
        # MurmurHash3's finaliser, each of whose steps can be undone.
        words += seed
        words = (words ^ (words >> 16)) * jnp.uint32(0x85EBCA6B)
        words = (words ^ (words >> 13)) * jnp.uint32(0xC2B2AE35)
    return words ^ (words >> 16)


def bits(key: Key, shape: tuple[int, ...]) -> UInt32[Array, "..."]:
    """Returns random words, no two of which are equal."""
    return _hashed(key, _indices(shape))


def split(key: Key, count: int = 2) -> Key:
    """Returns new keys, as `jax.random.split` does."""
    words = bits(key, (count, *jax.random.key_data(key).shape))
    return jax.random.wrap_key_data(words, impl=jax.random.key_impl(key))


def uniform(key: Key, shape: tuple[int, ...]) -> Float[Array, "..."]:
    """Returns numbers in [0, 1)."""
    return (bits(key, shape) >> 8).astype(jnp.int32).astype(jnp.float32) / 2**24


def bell(key: Key, shape: tuple[int, ...]) -> Float[Array, "..."]:
    """Returns nearly normal numbers, with mean 0 and variance 1: each sums four uniform ones."""
    return bell_at(key, _indices(shape))


def bell_at(key: Key, indices: Int[Array, "..."]) -> Float[Array, "..."]:
    """Is `bell`, with equal numbers at equal `indices`."""
    words = _hashed(key, indices)
    # Each term is led by another byte. The lower bytes keep the sums from tying.
    terms = [(words << shift).astype(jnp.int32).astype(jnp.float32) for shift in (0, 8, 16, 24)]
    return sum(terms[1:], terms[0]) * (math.sqrt(3) / 2**32)
