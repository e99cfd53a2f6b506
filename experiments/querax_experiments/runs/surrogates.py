"""Loads the models that `--surrogate` names."""

import dataclasses

import jax

from querax import JaxModel, Surrogate
from querax.surrogates import as_surrogates
from querax.types import Batch, Images
from querax_experiments import user_code
from querax_experiments.runs import fingerprints
from querax_experiments.runs.classifier import find_model, weights_sha256
from querax_experiments.runs.watched import WatchedModel


@dataclasses.dataclass(frozen=True)
class NamedSurrogate:
    """A surrogate, with what a run records of it."""

    model: Surrogate
    name: str
    identity: str  # The hash of its weights, or its name if a function hides them.

    def fingerprint(self, image: Batch) -> fingerprints.Fingerprint:
        with user_code.failing_as(f"cannot use the surrogate {self.name}"):
            return fingerprints.take(self._watched(), image, is_random=False)

    def matches(self, stored: fingerprints.Fingerprint, image: Batch) -> bool:
        return fingerprints.matches(stored, self._watched(), image, may_be_random=False)

    def _watched(self) -> WatchedModel:
        return WatchedModel(JaxModel(_logits, self.model))


def load_surrogate(text: str) -> NamedSurrogate:
    """Loads a built-in `NAME`, `NAME=WEIGHTS`, a port's hub id, or `package.module:function`."""
    name, _, weights = text.partition("=")
    with user_code.failing_as(f"cannot use the surrogate {text}"):
        found = find_model(name, weights or None)
        (model,) = as_surrogates(found.model)
    return NamedSurrogate(model, found.name, weights_sha256(found) or name)


def _logits(surrogate: Surrogate, images: Images) -> jax.Array:
    return jax.vmap(surrogate)(images)
