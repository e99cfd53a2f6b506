"""Label-only attacks that seek the fewest changed pixels."""

from querax import init, step
from sparseevo_jax.sparseevo import SparseEvo

__all__ = ["SparseEvo", "init", "step"]
