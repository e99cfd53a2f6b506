"""Label-only attacks that seek the fewest changed pixels."""

from querax import init, step
from sparseevo_jax.adaptive import AdaptiveSparseEvo
from sparseevo_jax.sparseevo import SparseEvo

__all__ = ["AdaptiveSparseEvo", "SparseEvo", "init", "step"]
