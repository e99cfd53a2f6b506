"""The published L2 and L∞ attacks to compare with, and a white-box reference."""

from gsbak_jax.baselines.cgba import CGBA
from gsbak_jax.baselines.fmn import FMN
from gsbak_jax.baselines.gfcs import GFCS
from gsbak_jax.baselines.ppba import PPBA
from gsbak_jax.baselines.rays import RayS
from gsbak_jax.baselines.simba import SimBA
from gsbak_jax.baselines.square import Square
from gsbak_jax.baselines.square_linf import SquareLinf

__all__ = ["CGBA", "FMN", "GFCS", "PPBA", "RayS", "SimBA", "Square", "SquareLinf"]
