"""Asks a model that may be random, or may break down, what a command needs to know."""

from typing import Any

import numpy as np
from jaxtyping import Float, Int

from querax import HostModel, JaxModel
from querax.checks import evaluate
from querax.models import Model
from querax.outages import Watch
from querax.types import AnyImages, Batch
from querax_experiments import user_code
from querax_experiments.runs.classifier import rank_labels, require_declared_form

# How often a random model is asked about one image. It is odd, so there is always a majority.
DRAWS = 41
# Up to so many images cost a JAX model less one by one than a program for their batch size.
_FEW_IMAGES = 32


class WatchedModel:
    """Raises once a model's answers become unusable or change shape.

    A session's own watch knows only the answers of that session. This one lasts for the whole
    command, so it also notices a model that breaks between two sessions.

    Attributes:
        kind: What the model's outputs are.
    """

    def __init__(self, model: Model) -> None:
        self._model, self.kind = model, model.outputs
        self._open_calls: list[None] = []  # A list, since several threads may count at once.
        host = model if isinstance(model, HostModel) else HostModel(model, model.outputs)
        self._watch = Watch(host.with_function(self._ask), may_ask_again=True)

    @property
    def is_answering(self) -> bool:
        """Whether a call of the model has begun and not yet ended."""
        return bool(self._open_calls)

    def outputs(self, images: Batch) -> np.ndarray:
        with user_code.failing_as(
            f"the model failed on images shaped {images.shape}",
            remedy="repeat the command once it works",
        ):
            return self._watch(images)

    def draws(self, images: Batch, is_random: bool) -> np.ndarray:
        """Stacks the outputs of separate calls, since the rows of one may share their noise."""
        return np.stack([self.outputs(images) for _ in range(DRAWS if is_random else 1)])

    def rankings(self, images: Batch, is_random: bool) -> list[list[int]]:
        """Returns each image's labels, best first. There are none if its answer is unusable."""
        rankings = []
        for draws in self.draws(images, is_random).swapaxes(0, 1):
            usable = draws[self._watch.usable(draws)]
            rankings.append(_consensus(rank_labels(usable, self.kind)) if len(usable) else [])
        return rankings

    def for_checks(self) -> Model:
        if not isinstance(self._model, HostModel):
            return self._model
        return self._model.with_function(self.outputs)

    def for_attack(self, is_white_box: bool) -> Model:
        """The session itself reports what this model raises."""
        if not isinstance(self._model, HostModel):
            return self._model
        function = self._before_backward if is_white_box else self._watch
        return self._model.with_function(function)

    def _before_backward(self, images: Batch) -> Float[np.ndarray, "b classes"]:
        """`backward` must follow the call that it belongs to, and none of the watch's own."""
        own_queries = self._watch.queries
        output = self._watch(images)
        return output if self._watch.queries == own_queries else self._ask(images)

    def _ask(self, images: AnyImages) -> np.ndarray:
        self._open_calls.append(None)
        try:
            is_few = isinstance(self._model, JaxModel) and len(images) <= _FEW_IMAGES
            batches: Any = images[:, None] if is_few else [images]
            output = np.concatenate([evaluate(self._model, batch) for batch in batches])
        finally:
            self._open_calls.pop()
        require_declared_form(output, self.kind)
        return output


def _consensus(rankings: Int[np.ndarray, "draws places"]) -> list[int]:
    """Puts the label that is most often on top first, and the others by their mean place."""
    draws, places = rankings.shape
    if draws == 1:
        return rankings[0].tolist()
    labels, indices = np.unique(rankings.ravel(), return_inverse=True)
    points = np.bincount(indices, weights=np.tile(np.arange(places, 0, -1), draws))
    points[np.bincount(indices[::places]).argmax()] = np.inf
    return labels[np.argsort(-points, kind="stable")[:places]].tolist()
