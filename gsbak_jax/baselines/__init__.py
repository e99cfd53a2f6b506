"""The L2 attacks that GSBA^K is compared with, and a white-box reference."""

from gsbak_jax.baselines.cgba import CGBA
from gsbak_jax.baselines.fmn import FMN
from gsbak_jax.baselines.gfcs import GFCS
from gsbak_jax.baselines.ppba import PPBA
from gsbak_jax.baselines.simba import SimBA
from gsbak_jax.baselines.square import Square

__all__ = ["CGBA", "FMN", "GFCS", "PPBA", "SimBA", "Square"]
