"""Recomputes only the part of a convolutional network that a small change reaches."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Bool, Int

from querax_models.layers import Features, Logits, Stage, through

Cache = list[Features]  # For each slot, the input of each windowed stage and the last output.
Corners = Int[Array, "batch 2"]

# A crop with more of its feature map than this saves less than its copies cost.
_LARGEST_CROP_SHARE = 0.7


class Window(NamedTuple):
    """The sides at one stage, in cells of its output."""

    full: tuple[int, ...]
    changed: tuple[int, ...]
    crop: tuple[int, ...]  # With the margin that the crop's own padding spoils.


class Incremental(nnx.Module):
    """A ResNet or VGG that is faster on an image which differs from an earlier one in a square.

    Each slot of a batch keeps the features of the last image that needed a full pass. The
    model finds the square by comparing pixels, so an attack tells it nothing. The logits
    are the plain model's, up to rounding.

    Args:
        model: The plain model.
        side: That of the square. The default is that of `AdaptiveGSBAK`'s probes at 224x224.
    """

    def __init__(self, model: Any, side: int = 28) -> None:
        if not hasattr(model, "stages"):
            raise ValueError("only the built-in ResNets and VGG-16 can be incremental")
        if not isinstance(side, int) or side < 1:
            raise ValueError(f"side must be a whole number from 1, not {side!r}")
        self.model, self.side = model, side

    def __call__(self, images: Features) -> Logits:
        return self.model(images)

    def empty_cache(self, images: Features) -> Cache | None:
        """Returns features that no image matches, or None if the images are too small to gain."""
        if not self._windows(images):
            return None
        shapes = jax.eval_shape(lambda images: self._front(self.model.normalize(images)), images)
        return [jnp.full(shape.shape, jnp.nan, shape.dtype) for shape in shapes]

    def call_with_cache(self, images: Features, cache: Cache) -> tuple[Logits, Cache]:
        inputs, stages = self.model.normalize(images), self.model.stages()
        differs = jnp.any(inputs != cache[0], axis=-1)
        (top, height), (left, width) = (_extent(differs.any(axis=axis)) for axis in (2, 1))
        misses = jnp.maximum(height, width) > self.side

        def refresh(carry: tuple[Array, Cache]) -> tuple[Array, Cache]:
            # With one slot, XLA would move this work out of the loop, and always do it.
            (misses, cache), tied = jax.lax.optimization_barrier((carry, inputs))
            slot = jnp.argmax(misses)
            fresh = self._front(tied[slot][None])
            cache = [old.at[slot].set(new[0]) for old, new in zip(cache, fresh, strict=True)]
            return misses.at[slot].set(False), cache

        _, cache = jax.lax.while_loop(lambda carry: carry[0].any(), refresh, (misses, cache))
        corners = jnp.minimum(jnp.stack([top, left], 1), _row(inputs.shape[1:3]) - self.side)
        features = jax.lax.cond(
            misses.all(), lambda: cache[-1], lambda: self._patched(inputs, corners, cache)
        )
        return self.model.classify(through(stages[len(cache) - 1 :], features)), cache

    def _front(self, inputs: Features) -> Cache:
        stages = self.model.stages()[: len(self._windows(inputs))]
        return list(itertools.accumulate(stages, lambda x, stage: stage.apply(x), initial=inputs))

    def _patched(self, inputs: Features, corners: Corners, cache: Cache) -> Features:
        """Carries the changed square through the stages, over the cached features."""
        patches = _cut(inputs, corners, (self.side,) * 2)
        for stage, window, known in zip(
            self.model.stages(), self._windows(inputs), cache, strict=False
        ):
            full, changed, crop = map(_row, window)
            reached = jnp.clip(-((stage.after - corners) // stage.stride), 0, full - changed)
            origins = jnp.clip(reached - _margins(stage)[0], 0, full - crop)
            crops = _cut(known, origins * stage.stride, [n * stage.stride for n in window.crop])
            outputs = stage.apply(_paste(crops, corners - origins * stage.stride, patches))
            patches, corners = _cut(outputs, reached - origins, window.changed), reached
        return _paste(cache[-1], corners, patches)

    def _windows(self, images: Features) -> list[Window]:
        """Returns a window for each of the first stages, while that is worth it."""
        windows: list[Window] = []
        full, changed = images.shape[1:3], self.side
        for stage in self.model.stages():
            changed = (changed - 1 + stage.before + stage.after) // stage.stride + 1
            crop = changed + sum(_margins(stage))
            if any(side % stage.stride for side in full):
                break
            full = tuple(side // stage.stride for side in full)
            if crop > min(full) or crop**2 > _LARGEST_CROP_SHARE * math.prod(full):
                break
            windows.append(Window(full, (changed,) * 2, (crop,) * 2))
        return windows


def _margins(stage: Stage) -> tuple[int, int]:
    """Returns how many outputs at each end of a crop would read its padding."""
    return math.ceil(stage.before / stage.stride), stage.after // stage.stride


def _row(sides: Sequence[int]) -> Int[np.ndarray, "1 2"]:
    return np.array([sides], np.int32)


def _extent(marks: Bool[Array, "batch side"]) -> tuple[Array, Array]:
    """Returns the first marked index, and the length up to the last."""
    first, from_end = jnp.argmax(marks, axis=1), jnp.argmax(marks[:, ::-1], axis=1)
    return first, jnp.where(marks.any(axis=1), marks.shape[1] - from_end - first, 0)


def _cut(features: Features, corners: Corners, sides: Sequence[int]) -> Features:
    # Under `vmap` these would be a gather and a scatter, which a CPU does value by value.
    def cut(slot: Array) -> Array:
        shape = (1, *sides, features.shape[-1])
        return jax.lax.dynamic_slice(features, (slot, *corners[slot], 0), shape)[0]

    return jax.lax.map(cut, jnp.arange(len(features), dtype=jnp.int32))


def _paste(features: Features, corners: Corners, patches: Features) -> Features:
    def paste(slot: Array, features: Features) -> Features:
        return jax.lax.dynamic_update_slice(
            features, patches[slot][None], (slot, *corners[slot], 0)
        )

    return jax.lax.fori_loop(0, len(features), paste, features)
