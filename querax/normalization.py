"""The mean and deviation by which a model outside JAX wants its images scaled."""

from collections.abc import Sequence

import numpy as np


class Normalization:
    """Checked values for `(images - mean) / deviation`, where the channels come last.

    Attributes:
        mean: One number, or one for each channel, in a float32 vector.
        deviation: The same.
    """

    def __init__(self, mean: float | Sequence[float], deviation: float | Sequence[float]) -> None:
        self.mean, self.deviation = (np.array(v, np.float32).ravel() for v in (mean, deviation))
        if not (np.isfinite([*self.mean, *self.deviation]).all() and (self.deviation > 0).all()):
            raise ValueError(
                f"the mean must be finite and the deviation positive, not {mean} and {deviation}"
            )

    def require_channels(self, channels: int) -> None:
        for name, values in (("mean", self.mean), ("deviation", self.deviation)):
            if len(values) not in (1, channels):
                raise ValueError(
                    f"the {name} has {len(values)} values, but the images have {channels} channels"
                )
