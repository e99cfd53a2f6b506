"""Learns which of several options pay, from the rewards that they brought lately."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float

from querax.types import Count, Scalar

_MEMORY = 0.985  # What a reward still counts after one more try of any option.
_IMAGINED_TRIES = 3.0  # Every option begins as if it had paid the average so many times.
_GREED = 3  # An option that pays twice the average is chosen 2**_GREED times as often.

Options = Float[Array, " options"]


class Payoffs(NamedTuple):
    rewards: Options
    tries: Options

    @classmethod
    def untried(cls, count: int) -> Payoffs:
        return cls(jnp.zeros(count, jnp.float32), jnp.zeros(count, jnp.float32))

    def after(self, option: Count, reward: Scalar) -> Payoffs:
        tried = (jnp.arange(len(self.tries), dtype=jnp.int32) == option).astype(jnp.float32)
        return Payoffs(_MEMORY * self.rewards + reward * tried, _MEMORY * self.tries + tried)

    @property
    def odds(self) -> Options:
        """The factor on each option's chance."""
        average = (jnp.sum(self.rewards) + 1e-12) / (jnp.sum(self.tries) + 1e-12)
        rate = (_IMAGINED_TRIES + self.rewards / average) / (_IMAGINED_TRIES + self.tries)
        return rate**_GREED


def choose(odds: Options, draw: Scalar) -> Count:
    """Turns a uniform draw from [0, 1) into an option, in proportion to the odds."""
    totals = jnp.cumsum(odds)
    return jnp.argmax(totals > draw * totals[-1]).astype(jnp.int32)
