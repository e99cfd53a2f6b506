"""What `PixelSwap` learns from scores: how much each pixel gives, and where to look for more.

A pixel's worth is how much the objective would fall without it.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from querax.types import Field, Flag, Mask, Scalar

# Variances, in units of that of a new pixel's worth.
_INTERACTION = 0.05  # Of what the worths do not explain.
_DRIFT = 0.03

_SPREAD = 2.3  # How far a pixel's worth says something about others, in pixels at 32x32.
_MEMORY = 0.97
_SLOWEST_AVERAGING = 0.05
_EXCESS_WEIGHT, _UNKNOWN_WEIGHT, _REPEAT_PENALTY = 4.5, 4.0, 1.0


class Worths(NamedTuple):
    """An estimate of each changed pixel's worth, and its variance."""

    mean: Field
    variance: Field

    def after(self, leaving: Mask, arriving: Mask, expected: Scalar, gain: Scalar) -> Worths:
        """Shares out an unexpected `gain` among the pixels of a swap, as a Kalman filter does.

        `expected` is the worth that was expected of each arriving pixel.
        """
        lost = jnp.sum(self.mean, where=leaving)
        arrivals = jnp.sum(arriving, dtype=jnp.float32)
        total = jnp.sum(self.variance, where=leaving) + arrivals + _INTERACTION
        surprise = (gain + lost - arrivals * expected) / total
        shares = jnp.where(leaving, self.variance, 0)
        return Worths(
            jnp.where(arriving, expected + surprise, self.mean - shares * surprise),
            jnp.where(arriving, 1 - 1 / total, self.variance - shares**2 / total),
        )

    def aged(self) -> Worths:
        """Pixels interact, so each change of the image makes the estimates less certain."""
        return self._replace(variance=self.variance + _DRIFT * (1 - self.variance))


class Prospects(NamedTuple):
    """A map of the worths that pixels had when they were tried, spread over their surroundings."""

    trials: Field  # At each pixel itself.
    nearby_trials: Field
    nearby_excess: Field  # The sum of those trials' worths, each less `usual_worth`.
    usual_worth: Scalar  # Of a new pixel.
    variance: Scalar
    samples: Scalar

    @classmethod
    def blank(cls, zeros: Field) -> Prospects:
        return cls(zeros, zeros, zeros, jnp.float32(0), jnp.float32(0), jnp.float32(0))

    def promise(self) -> Field:
        """Returns log weights that favour surroundings which did well, or are little known."""
        weight = 1 + self.nearby_trials
        excess = self.nearby_excess / weight * jax.lax.rsqrt(self.variance + 1e-12)
        return _EXCESS_WEIGHT * excess + _UNKNOWN_WEIGHT * jax.lax.rsqrt(weight)

    def novelty(self) -> Field:
        """Returns log weights that avoid the very pixels that were tried."""
        return -_REPEAT_PENALTY * self.trials

    def after(self, tried: Mask, worth: Scalar, is_sample: Flag) -> Prospects:
        """Notes the `worth` of each `tried` pixel. Only a sample counts towards the usual one."""
        trials, excess = tried.astype(jnp.float32), worth - self.usual_worth
        nearby = _spread(trials)
        rate = jnp.where(is_sample, jnp.maximum(1 / (self.samples + 2), _SLOWEST_AVERAGING), 0)
        return Prospects(
            trials=self.trials + trials,
            nearby_trials=self.nearby_trials + nearby,
            nearby_excess=self.nearby_excess + excess * nearby,
            usual_worth=self.usual_worth + rate * excess,
            variance=self.variance + rate * (excess**2 - self.variance),
            samples=self.samples + is_sample.astype(jnp.float32),
        )

    def aged(self) -> Prospects:
        """Trials on an earlier image count for less."""
        return self._replace(
            trials=_MEMORY * self.trials,
            nearby_trials=_MEMORY * self.nearby_trials,
            nearby_excess=_MEMORY * self.nearby_excess,
        )


def _spread(field: Field) -> Field:
    """Convolves with a Gaussian of height 1, whose width grows slowly with the image."""
    width = _SPREAD * (field.size / 32**2) ** 0.25
    places = (jnp.arange(side, dtype=jnp.float32) / width for side in field.shape)
    rows, columns = (jnp.exp(-((at[:, None] - at[None]) ** 2) / 2) for at in places)
    return jnp.linalg.multi_dot([rows, field, columns], precision="highest")
