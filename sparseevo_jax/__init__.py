"""Attacks that seek the fewest changed pixels."""

from querax import init, step
from sparseevo_jax.adaptive import AdaptiveSparseEvo
from sparseevo_jax.auto import AutoL0
from sparseevo_jax.sparseevo import SparseEvo

__all__ = ["AdaptiveSparseEvo", "AutoL0", "SparseEvo", "init", "step"]
