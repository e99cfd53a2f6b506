"""Shares AdaptiveGSBAK's probes among its atoms and its surrogates, by what they yield."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, UInt32

from gsbak_jax import gradients
from gsbak_jax.gradients import Hint, Request
from gsbak_jax.transfer import Transfer
from querax import Task, select
from querax.distances import dot, length, unit
from querax.surrogates import Surrogate
from querax.types import Count, Flag, Image, Key, Scalar

ATOMS = 0  # The other families of directions are each surrogate's gradients, at each blur.

PerFamily = Float[Array, " families"]


class Guidance(NamedTuple):
    hint: Hint
    transfer: Transfer
    rounds: Count  # Round 0 holds the transfer queries, in place of probes.
    squared_slopes: PerFamily  # Fading sums.
    slope_counts: PerFamily
    families: Int[Array, " probes"]  # Of this round's probes.
    seeds: UInt32[Array, " probes"]
    gradient: Image  # The estimate from the surrogates' probes.

    @property
    def is_transferring(self) -> Flag:
        return self.rounds == 0


@dataclasses.dataclass(frozen=True)
class Guide:
    """Probes along surrogates' gradients, as long as their slopes are steeper than the atoms'.

    Attributes:
        surrogates: The models.
        probes: How many a round has.
        gradient_memory: The share of the estimated gradient that outlasts a round.
        blurs: Like models share fine detail, and unlike ones only coarse.
        variety: The weight of random classes in half of the gradients, so that they differ.
        greed: A family's share of the probes grows as this power of its mean squared slope.
        least_share: What each family gets on top of that, to show whether it has improved.
        atoms_prior: The atoms' expected squared slope, as a share of a surrogate's.
        atoms_bonus: The factor on the atoms' yield. Each of them is new, whereas a surrogate's
            gradients overlap.
        yield_memory: The share of the families' sums that outlasts a round.
        trust: The share of a slope's surprise that corrects the estimated gradient.
    """

    surrogates: tuple[Surrogate, ...]
    probes: int
    gradient_memory: float
    blurs: tuple[float, ...] = (0.4, 1.3)
    variety: float = 1.5
    greed: float = 1.5
    least_share: float = 0.01
    atoms_prior: float = 0.35
    atoms_bonus: float = 1.8
    yield_memory: float = 0.8
    trust: float = 0.83

    def init(self, task: Task) -> Guidance:
        sums = jnp.zeros(1 + len(self.surrogates) * len(self.blurs), jnp.float32)
        families = jnp.zeros(self.probes, jnp.int32)
        plan = families, families.astype(jnp.uint32), jnp.zeros_like(task.source)
        return Guidance(Hint.none(), Transfer.first(task), jnp.int32(0), sums, sums, *plan)

    def plan(self, guidance: Guidance, key: Key, measured: Bool[Array, " probes"]) -> Guidance:
        """Deals the places that are `measured` out to the families, in the order of those."""
        offset_key, seed_key = jax.random.split(key)
        offset = jax.random.uniform(offset_key, dtype=jnp.float32)
        places = jnp.cumsum(measured, dtype=jnp.float32)
        bounds = jnp.cumsum(self._shares(guidance))[:-1]
        families = jnp.searchsorted(bounds, (places - offset) / places[-1], method="compare_all")
        return guidance._replace(
            families=families.astype(jnp.int32),
            seeds=jax.random.bits(seed_key, (self.probes,), jnp.uint32),
            gradient=self.gradient_memory * guidance.gradient,
        )

    def _shares(self, guidance: Guidance) -> PerFamily:
        sums, counts = guidance.squared_slopes, guidance.slope_counts
        level = jnp.maximum(jnp.sum(sums) / jnp.maximum(jnp.sum(counts), 1), 1e-30)
        prior = jnp.ones_like(sums).at[ATOMS].set(self.atoms_prior)
        yields = (sums / level + 0.7 * prior) / (counts + 0.7)
        claims = yields.at[ATOMS].multiply(self.atoms_bonus) ** self.greed
        shares = claims / jnp.sum(claims) + self.least_share
        return shares / jnp.sum(shares)

    def direction(
        self, guidance: Guidance, task: Task, point: Image, index: Count, is_wanted: Flag
    ) -> Image:
        """Returns the direction of transfer query `index`, or else of that probe of `point`."""
        key, variety_key, sign_key = jax.random.split(jax.random.key(guidance.seeds[index]), 3)
        surrogate, blur = jnp.divmod(guidance.families[index] - 1, len(self.blurs))
        variety = jnp.where(jax.random.bernoulli(variety_key), jnp.float32(self.variety), 0)
        probing = Request.one(is_wanted, surrogate, jnp.float32(self.blurs)[blur], variety, point)
        transferring = guidance.transfer.request(task, point - task.source, index)
        request = select(guidance.is_transferring & is_wanted, transferring, probing)
        direction = gradients.direction(self.surrogates, request, guidance.hint, task, key)
        sign = jax.random.rademacher(sign_key, (), jnp.float32)
        return jnp.where(guidance.is_transferring, 1, sign) * direction

    def hear(self, guidance: Guidance, probe: Image, change: Scalar, counts: Flag) -> Guidance:
        """Moves the estimate towards agreeing with one probe's slope (Kaczmarz's method)."""
        surprise = change / jnp.maximum(length(probe), 1e-12) - dot(guidance.gradient, unit(probe))
        correction = jnp.where(counts, self.trust * surprise, 0)
        return guidance._replace(gradient=guidance.gradient + correction * unit(probe))

    def learn(
        self, guidance: Guidance, slopes: Float[Array, " probes"], measured: Bool[Array, " probes"]
    ) -> Guidance:
        """Takes the slopes of a whole round."""
        families = jnp.arange(len(guidance.slope_counts), dtype=jnp.int32)
        members = (families[:, None] == guidance.families[None]) & measured[None]
        squares = jnp.sum(jnp.where(members, jnp.square(slopes)[None], 0), axis=1)
        counts = jnp.sum(members, axis=1, dtype=jnp.float32)
        return guidance._replace(
            rounds=guidance.rounds + 1,
            squared_slopes=self.yield_memory * guidance.squared_slopes + squares,
            slope_counts=self.yield_memory * guidance.slope_counts + counts,
        )
