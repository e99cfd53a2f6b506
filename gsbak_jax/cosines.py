"""A source of directions for AdaptiveGSBAK: the local cosines that promise most."""

import dataclasses
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from gsbak_jax import energy, ranking
from gsbak_jax.atoms import Atoms, Basis
from querax.distances import unit
from querax.noise import sample
from querax.pixels import blurred, over_channels
from querax.types import Count, Flag, Image, Key, Mask, Real, Scalar

PerProbe = Float[Array, " probes"]

_MOST_DRAWS = 4099  # Larger images repeat them. A prime, so that no two blocks do so alike.
_LEAST_CONTRAST = 0.01


class Knowledge(NamedTuple):
    energy: energy.Energy
    travelled: Scalar  # The angle through which the perturbation has turned.
    probed_at: energy.AllAtoms  # `travelled` when each was last probed.


class Probes(NamedTuple):
    """The directions of one round. Of P probes, probe i bundles atoms i, i + P, i + 2P, ..."""

    indices: Int[Array, " atoms"]  # Best first.
    atoms: Atoms
    weights: Float[Array, " atoms"]  # Each atom's coefficient in its probe.


@dataclasses.dataclass(frozen=True)
class LocalCosines:
    """Probes atoms where the gradient has proved large, and has not been measured lately.

    Attributes:
        basis: The atoms.
        probes: How many probes a round has.
        source: The image under attack.
        mask: The pixels that may change, or None for all.
        curvature: How strongly a step of length 1 favours low frequencies.
        learn_energy: Whether to learn which blocks and frequencies matter.
        staleness: Whether to pass over atoms that were probed lately.
        step_per_atom: A long step of the walk is spread over more atoms, one for each such
            length, since each one's slope soon flattens.
        largest_bundle: The most atoms in a probe.
        staleness_angle: How far the perturbation turns before a slope is out of date.
        noise: The deviation of the logarithm of the noise on each atom's priority.
        decay: The share of what a probed atom held that its new slope replaces.
        texture: A block's priority grows as this power of its contrast. Flat blocks have steep
            slopes, but those soon flatten.
    """

    basis: Basis
    probes: int
    source: Image
    mask: Mask | None
    curvature: Real
    learn_energy: bool
    staleness: bool
    step_per_atom: float
    largest_bundle: int
    staleness_angle: float = 30.0
    noise: float = 0.6
    decay: float = 0.45
    texture: float = 0.6

    @property
    def _layers(self) -> int:
        return min(self.largest_bundle, math.prod(self.basis.shape) // self.probes)

    def init(self) -> Knowledge:
        never = jnp.full(self.basis.shape, -jnp.inf, jnp.float32)
        return Knowledge(energy.init(self.basis), jnp.float32(0), never)

    def choose(self, key: Key, knowledge: Knowledge, step: Scalar, walking: Flag) -> Probes:
        """Returns the directions for a round that will end in a step of this length."""
        noise_key, sign_key = jax.random.split(key)
        brightness = over_channels(self.source) / self.source.shape[-1]
        detail = brightness - blurred(brightness, 3)
        contrast = jnp.sqrt(self.basis.block_means(jnp.square(detail)))
        preference = (contrast + _LEAST_CONTRAST) ** self.texture
        if self.mask is not None:
            preference *= self.basis.block_means(self.mask)
        priority = energy.expected(knowledge.energy, self.basis, preference, self._low_pass(step))
        draws = sample(jax.random.normal, noise_key, (min(priority.size, _MOST_DRAWS),))
        priority *= jnp.resize(jnp.exp(self.noise * draws), priority.shape)
        if self.staleness:
            turned = knowledge.travelled - knowledge.probed_at
            priority *= 1.001 - jnp.exp(-turned / self.staleness_angle)
        indices = ranking.highest(priority.ravel(), self.probes * self._layers)

        wanted = jnp.clip(jnp.round(step / self.step_per_atom), 1, self._layers)
        bundle = jnp.where(walking, wanted, 1)
        layer = jnp.repeat(jnp.arange(self._layers, dtype=jnp.float32), self.probes)
        signs = jax.random.rademacher(sign_key, indices.shape, jnp.float32)
        weights = jnp.where(layer < bundle, signs * jax.lax.rsqrt(bundle), 0)
        return Probes(indices, self.basis.atoms(indices, detail > 0), weights)

    def probe(self, probes: Probes, index: Count, length: Scalar) -> Image:
        members = index + self.probes * jnp.arange(self._layers, dtype=jnp.int32)
        return probes.atoms.take(members).combine(length * probes.weights[members])

    def only(self, probes: Probes, measured: Bool[Array, " probes"]) -> Probes:
        """Leaves out the probes whose place another query took."""
        weights = jnp.where(jnp.tile(measured, self._layers), probes.weights, 0)
        return probes._replace(weights=weights)

    def ascent(self, probes: Probes, slopes: PerProbe, step: Scalar) -> tuple[Image, Scalar]:
        """Returns the unit direction in which to step, and the slope that it promises."""
        gradient = probes.weights * jnp.tile(slopes, self._layers)
        frequencies = energy.frequency_cells(self.basis, probes.indices)[:2]
        filtered = gradient * jnp.sqrt(self._low_pass(step)[frequencies][:, 0])
        # The steepest slopes flatten soonest, so they are trusted less than in proportion.
        direction = unit(jnp.sign(filtered) * jnp.sqrt(jnp.abs(filtered)))
        return probes.atoms.combine(direction), jnp.sum(direction * gradient)

    def outdated(self, probes: Probes, perturbation: Image) -> Image:
        """Returns the part of the perturbation that this round's slopes replace."""
        singles, shares = probes.atoms.take(slice(self.probes)), probes.weights[: self.probes] ** 2
        return singles.combine(self.decay * shares * singles.coefficients(perturbation))

    def learn(
        self, knowledge: Knowledge, probes: Probes, slopes: PerProbe, turn: Scalar
    ) -> Knowledge:
        """Takes a round's slopes, and the angle by which they then turned the perturbation."""
        indices, shares = probes.indices, jnp.square(probes.weights)
        # An atom in a bundle is only partly measured, and so is soon worth probing again.
        probed_at = knowledge.probed_at.ravel()
        stamps = knowledge.travelled - self.staleness_angle * (1 - shares)
        probed_at = probed_at.at[indices].set(jnp.where(shares > 0, stamps, probed_at[indices]))
        learned, slopes = knowledge.energy, jnp.tile(slopes, self._layers)
        if self.learn_energy:
            learned = energy.update(learned, self.basis, indices, slopes, shares)
        return Knowledge(learned, knowledge.travelled + turn, probed_at.reshape(self.basis.shape))

    def _low_pass(self, step: Scalar) -> Float[Array, "side side 1"]:
        """High frequencies have the most curvature, which matters more the longer the step."""
        return 1 / (1 + self.curvature * step * energy.squared_frequencies(self.basis))
