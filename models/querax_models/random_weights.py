"""Stands in for weights that cannot be downloaded. A model's speed does not depend on them."""

import numpy as np
from jaxtyping import Float

from querax_models.checkpoint import Checkpoint


class RandomCheckpoint(Checkpoint):
    """Makes up each tensor, on a scale that keeps a deep network's features within float16."""

    def __init__(self) -> None:
        super().__init__({}, "random weights")
        self._generator = np.random.default_rng(0)

    def take(self, name: str, *shape: int) -> Float[np.ndarray, "..."]:
        if len(shape) == 1:
            return self._generator.uniform(0.5, 1, shape) - 0.75 * name.endswith(("bias", "mean"))
        return self._generator.standard_normal(shape, np.float32) / np.sqrt(np.prod(shape[1:]))
