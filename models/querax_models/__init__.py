"""Flax NNX ports of the classifiers that the papers attack."""

from querax_models.incremental import Incremental
from querax_models.registry import MODELS, ModelCard, card, load, locate, weights_file

__all__ = ["MODELS", "Incremental", "ModelCard", "card", "load", "locate", "weights_file"]
