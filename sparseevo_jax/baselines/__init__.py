"""The sparse attacks that SparseEvo and AutoL0 are compared with."""

from sparseevo_jax.baselines.brusle import BruSLeAttack
from sparseevo_jax.baselines.hsja import L0HSJA
from sparseevo_jax.baselines.pgd0 import PGD0
from sparseevo_jax.baselines.pointwise import Pointwise

__all__ = ["L0HSJA", "PGD0", "BruSLeAttack", "Pointwise"]
