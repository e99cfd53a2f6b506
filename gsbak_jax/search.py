"""The state of AdaptiveGSBAK."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool

from gsbak_jax.cosines import Knowledge
from gsbak_jax.guide import Guidance
from gsbak_jax.probe_length import Resolution
from gsbak_jax.rounds import Round
from querax import Task
from querax.levels import round_image
from querax.types import Flag, Image, Scalar


class Iterate(NamedTuple):
    """Where the search stands, and how it came there."""

    point: Image
    previous: Image  # The last point that had scores.
    velocity: Image
    step: Scalar
    objective: Scalar  # At `previous`, in units of the deficit.
    promised: Scalar  # The gain that the slopes there predicted.
    walking: Flag  # Whether no centre has been adversarial yet.
    scout_length: Scalar


class Search(NamedTuple):
    iterate: Iterate
    round: Round
    knowledge: Knowledge
    resolution: Resolution
    deficit: Scalar  # The margin that the source lacks, which sets the scale of scores.
    guidance: Guidance | None  # None without surrogates.

    def centre(self, task: Task) -> Image:
        """Returns the image around which this round probes."""
        point = self.iterate.point
        return round_image(point, task.source) if task.quantize else point

    def stand_ins(self, index: Array) -> tuple[Array, Array]:
        """Says whether the scout, or the echo, takes the place of the probe with this index."""
        last = len(self.round.heard.valid) - 2
        is_scout = (self.round.scout > 0) & (index == last - 1)
        return is_scout, self.resolution.wants_echo & (index == last) & (last > 0)

    def measured(self) -> Bool[Array, " probes"]:
        """Marks the places of the round that hold a probe of their own."""
        places = jnp.arange(len(self.round.heard.valid) - 1, dtype=jnp.int32)
        return ~jnp.logical_or(*self.stand_ins(places))
