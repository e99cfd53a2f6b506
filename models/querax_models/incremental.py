"""Recomputes only the part of a convolutional network that a small change reaches."""

import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Bool, Int

from querax_models.layers import Features, Logits, Stage, through

Corner = Int[Array, "2"]  # The top left of a square.
Progress = tuple[Bool[Array, " rows"], Features]  # The rows that are left, and all outputs.

# So many rows are compared with each reference. A round of `AdaptiveGSBAK` at 224x224 has 25.
_COMPARED_ROWS = 32
# A crop with more of its feature map than this saves less than its copies cost.
_LARGEST_CROP_SHARE = 0.7


class Window(NamedTuple):
    """The sides at one stage, in cells of its output."""

    full: tuple[int, ...]
    changed: int
    crop: int  # With the margin that the crop's own padding spoils.


class Incremental(nnx.Module):
    """A ResNet or VGG that is faster on a CPU if images of a batch differ only in small squares.

    The first image gets a full pass and is the reference. For the images after it that differ
    from it within one square, the early layers recompute only what that square reaches. The
    first image that is left is the next reference. The model finds the squares by comparing
    pixels, and its logits and gradients are the plain model's, up to rounding.

    Args:
        model: The plain model.
        side: That of the square. The default is that of `AdaptiveGSBAK`'s probes at 224x224.

    Example:
        >>> import numpy as np, querax_models
        >>> images = np.zeros((2, 224, 224, 3), np.float32)
        >>> images[1, :28, :28] = 1
        >>> plain = querax_models.load("resnet18")  # doctest: +SKIP
        >>> np.allclose(Incremental(plain)(images), plain(images), atol=1e-3)  # doctest: +SKIP
        True
    """

    prefers_whole_rounds = True  # Asks `querax.run` for all of a round's probes in one call.

    def __init__(self, model: Any, side: int = 28) -> None:
        if not hasattr(model, "stages"):
            raise ValueError("only the built-in ResNets and VGG-16 can be incremental")
        if not isinstance(side, int) or side < 1:
            raise ValueError(f"side must be a whole number from 1, not {side!r}")
        self.model, self.side = model, side

    def __call__(self, images: Features) -> Logits:
        if len(images) < 2 or not self._windows(images):
            return self.model(images)
        # The early layers take one image at a time, which would leave an accelerator idle.
        return jax.lax.platform_dependent(
            images, cpu=lambda images: _logits(self, images), default=self.model
        )

    def in_float16(self) -> Incremental:
        return Incremental(self.model.in_float16(), self.side)

    def _early_features(self, inputs: Features) -> Features:
        """Returns the output of the stages that have windows."""
        compared = min(len(inputs), _COMPARED_ROWS)

        def share_reference(progress: Progress) -> Progress:
            pending, outputs = progress
            first = jnp.argmax(pending)
            known = self._full_pass(inputs[first][None])
            rows = jnp.minimum(first, len(inputs) - compared) + jnp.arange(compared)
            corners, fits = jax.vmap(self._square)(inputs[rows] != inputs[first][None])
            near = pending[rows] & fits & (rows != first)

            def patch(progress: Progress) -> Progress:
                near, outputs = progress
                index = jnp.argmax(near)
                output = self._patched_pass(inputs[rows[index]][None], corners[index], known)
                return near.at[index].set(False), outputs.at[rows[index]].set(output[0])

            pending = pending.at[rows].set(pending[rows] & ~near).at[first].set(False)
            return pending, _until_done(patch, near, outputs.at[first].set(known[-1][0]))

        # Arrays that are made like the inputs vary as they do under `shard_map`.
        shape = jax.eval_shape(self._full_pass, inputs)[-1].shape
        pending = jnp.ones_like(inputs, bool, shape=len(inputs))
        return _until_done(share_reference, pending, jnp.zeros_like(inputs, shape=shape))

    def _square(self, differs: Bool[Array, "height width 3"]) -> tuple[Corner, Bool[Array, ""]]:
        """Returns a square at the first differences, and whether it holds them all."""
        rows, columns = differs.any(axis=(1, 2)), differs.any(axis=0).any(axis=1)
        top, left = (jnp.minimum(jnp.argmax(m), len(m) - self.side) for m in (rows, columns))
        below = rows & (jnp.arange(len(rows)) >= top + self.side)
        beside = columns & (jnp.arange(len(columns)) >= left + self.side)
        return jnp.stack([top, left]), ~(below.any() | beside.any())

    def _full_pass(self, inputs: Features) -> list[Features]:
        """Returns the input of each stage that has a window, and the output of the last."""
        stages = self.model.stages()[: len(self._windows(inputs))]
        return list(itertools.accumulate(stages, lambda x, stage: stage.apply(x), initial=inputs))

    def _patched_pass(self, inputs: Features, corner: Corner, known: list[Features]) -> Features:
        """Carries the changed square through the stages, over a reference's `known` features."""
        patch = _cut(inputs, corner, self.side)
        for stage, (full, changed, crop), features in zip(
            self.model.stages(), self._windows(inputs), known, strict=False
        ):
            first_reached = -((stage.after - corner) // stage.stride)
            reached = jnp.clip(first_reached, 0, np.subtract(full, changed))
            origin = jnp.clip(reached - _margins(stage)[0], 0, np.subtract(full, crop))
            cropped = _cut(features, origin * stage.stride, crop * stage.stride)
            output = stage.apply(_paste(cropped, corner - origin * stage.stride, patch))
            patch, corner = _cut(output, reached - origin, changed), reached
        return _paste(known[-1], corner, patch)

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
            windows.append(Window(full, changed, crop))
        return windows


@jax.custom_jvp
def _logits(incremental: Incremental, images: Features) -> Logits:
    model = incremental.model
    late_stages = model.stages()[len(incremental._windows(images)) :]
    features = incremental._early_features(model.normalize(images))
    return model.classify(through(late_stages, features))


@_logits.defjvp
def _plain_derivative(primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[Logits, Logits]:
    """Pixels that equal the reference's have gradients too, which a patched pass would miss."""
    return jax.jvp(lambda incremental, images: incremental.model(images), primals, tangents)


def _until_done(step: Callable[[Progress], Progress], pending: Array, outputs: Array) -> Features:
    return jax.lax.while_loop(lambda progress: progress[0].any(), step, (pending, outputs))[1]


def _margins(stage: Stage) -> tuple[int, int]:
    """Returns how many outputs at each end of a crop would read its padding."""
    return math.ceil(stage.before / stage.stride), stage.after // stage.stride


def _cut(features: Features, corner: Corner, side: int) -> Features:
    return jax.lax.dynamic_slice(features, (0, *corner, 0), (1, side, side, features.shape[-1]))


def _paste(features: Features, corner: Corner, patch: Features) -> Features:
    return jax.lax.dynamic_update_slice(features, patch, (0, *corner, 0))
