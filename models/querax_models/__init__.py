"""Classifiers by name: Flax NNX ports, and the models of timm, Transformers and ONNX."""

from querax_models.description import Preprocessing, Pretrained
from querax_models.incremental import Incremental
from querax_models.loading import load, pretrained
from querax_models.registry import MODELS, ModelCard, card, locate, weights_file

__all__ = [
    "MODELS",
    "Incremental",
    "ModelCard",
    "Preprocessing",
    "Pretrained",
    "card",
    "load",
    "locate",
    "pretrained",
    "weights_file",
]
