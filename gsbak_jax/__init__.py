"""Attacks that seek the smallest L2 or L∞ change to the top K predictions."""

from gsbak_jax.adaptive import AdaptiveGSBAK
from gsbak_jax.auto import AutoL2
from gsbak_jax.gsbak import GSBAK
from gsbak_jax.linf.auto import AutoLinf
from querax import init, step

__all__ = ["GSBAK", "AdaptiveGSBAK", "AutoL2", "AutoLinf", "init", "step"]
