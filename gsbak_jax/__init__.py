"""Score-based attacks that seek the smallest L2 change to the top K predictions."""

from gsbak_jax.adaptive import AdaptiveGSBAK
from gsbak_jax.auto import AutoL2
from gsbak_jax.gsbak import GSBAK
from querax import init, step

__all__ = ["GSBAK", "AdaptiveGSBAK", "AutoL2", "init", "step"]
