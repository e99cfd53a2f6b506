"""Brings users' images, goals and keys into one form, or says why it cannot.

The `one_*` functions work on traced values. They raise on shapes, and leave bad values
to a status. The others have the values in hand, and raise on those too.
"""

import functools
import hashlib
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float, UInt32

from querax.attack import Attack
from querax.distances import by_name
from querax.goals import PADDING, Goal
from querax.levels import LEVELS, ROUND_OFF
from querax.settings import require_one_value_each
from querax.types import Flag, Image, Key

MAX_CHANNELS = 4
MAX_PIXELS = 2048 * 2048
_THREEFRY = "threefry2x32"


def require_attack(attack: Any) -> None:
    if not isinstance(attack, Attack):
        raise ValueError(f"attack must be an instance such as GSBAK(), not {attack!r}")
    by_name(attack.norm)
    require_one_value_each(attack)


def require_image_shape(name: str, shape: tuple[int, ...]) -> None:
    """Raises unless `shape` is that of one channels-last image within the size limit."""
    height, width, channels = shape
    if channels > MAX_CHANNELS:
        raise ValueError(
            f"{name} must be channels-last with at most {MAX_CHANNELS} channels, but one image "
            f"is shaped {shape}; transpose channels-first arrays, and give greyscale a last axis"
        )
    if not 0 < height * width <= MAX_PIXELS or channels == 0:
        raise ValueError(f"{name} must have from 1 to {MAX_PIXELS:,} pixels, not shape {shape}")


def _require_pixel_dtype(name: str, dtype: Any) -> None:
    if dtype != np.uint8 and not jnp.issubdtype(dtype, jnp.floating):
        raise ValueError(f"{name} must be floats in [0, 1] or uint8, not {dtype}")


def typed_key(key: Any) -> Key:
    """Accepts a key from `jax.random.key` or `jax.random.PRNGKey`, and returns a Threefry key.

    Under `vmap`, an `rbg` key draws for all images from the first image's key.
    """
    if getattr(key, "dtype", None) == np.uint32 and key.shape in ((2,), (4,)):
        key = jax.random.wrap_key_data(key, impl=_THREEFRY if len(key) == 2 else "rbg")
    if not isinstance(key, jax.Array) or not jnp.issubdtype(key.dtype, jax.dtypes.prng_key):
        raise ValueError(f"key must be a PRNG key such as jax.random.key(0), not {key!r}")
    if key.shape:
        raise ValueError(f"key must be a single PRNG key, not an array shaped {key.shape}")
    if jax.random.key_impl(key) == _THREEFRY:
        return key
    words = jax.random.key_data(key)
    return functools.reduce(jax.random.fold_in, words, jax.random.key(0, impl=_THREEFRY))


def one_image(name: str, image: Any, shape: tuple[int, ...] | None = None) -> tuple[Image, Flag]:
    """Returns a float32 image in the box, and whether it was there up to round-off."""
    if not isinstance(image, jax.core.Tracer):
        image = image_batch(name, np.asarray(image)[None], single=True)[0]
    if image.ndim != 3 or shape not in (None, image.shape):
        raise ValueError(f"{name} must be shaped {shape or '[H, W, C]'}, not {image.shape}")
    require_image_shape(name, image.shape)
    _require_pixel_dtype(name, image.dtype)
    image = jnp.asarray(LEVELS)[image] if image.dtype == np.uint8 else jnp.float32(image)
    valid = jnp.all((image >= -ROUND_OFF) & (image <= 1 + ROUND_OFF))
    return jnp.clip(jnp.nan_to_num(image), 0, 1), valid


def one_goal(goal: Goal) -> Goal:
    """Returns the goal of one image, with its labels and targets as vectors."""
    _require_goal(goal)
    for classes in jax.tree.leaves(goal):
        if classes.ndim == 2 and len(classes) != 1:
            raise ValueError(f"`init` takes one image's goal, not {len(classes)}; vmap over them")
    return jax.tree.map(jnp.ravel, goal)


def image_batch(name: str, images: Any, *, single: bool = False) -> Float[np.ndarray, "b h w c"]:
    """Returns float32 images. NaN and inf pass, to become the status of their image."""
    images = np.asarray(images)
    if images.shape == (0,):
        images = images.reshape(0, 1, 1, 1)
    if images.ndim != 4:
        wanted, found = ("", images.shape[1:]) if single else ("B, ", images.shape)
        raise ValueError(f"{name} must be shaped [{wanted}H, W, C], not {found}")
    require_image_shape(name, images.shape[1:])
    _require_pixel_dtype(name, images.dtype)
    if images.dtype == np.uint8:
        return LEVELS[images]
    images = images.astype(np.float32, copy=False)
    finite = np.isfinite(images)
    low, high = images.min(where=finite, initial=1), images.max(where=finite, initial=0)
    if low < -ROUND_OFF or high > 1 + ROUND_OFF:
        remedy = "move normalisation into the model" if low < -ROUND_OFF else "divide by 255"
        raise ValueError(f"{name} must lie in [0, 1], but range from {low:g} to {high:g}; {remedy}")
    return images


def mask_batch(mask: Any, shape: tuple[int, ...]) -> Bool[np.ndarray, "b h w"]:
    """Returns one mask for each of the images, which are shaped `[B, H, W, C]`."""
    mask = np.asarray(mask)
    mask = mask[..., 0] if mask.shape in ((*shape[1:3], 1), (*shape[:3], 1)) else mask
    if mask.shape not in (shape[1:3], shape[:3]):
        raise ValueError(f"mask must be shaped {shape[1:3]} or {shape[:3]}, not {mask.shape}")
    if not np.isin(mask, (0, 1)).all():
        raise ValueError("mask must hold only true and false, or 1 and 0")
    if not mask.any(axis=(-2, -1)).all():
        raise ValueError("mask must allow some pixel of every image to change")
    return np.broadcast_to(mask.astype(bool), shape[:3])


def require_8_bit(images: Float[np.ndarray, "b h w c"]) -> None:
    if any(np.any(np.abs(image - np.round(image * 255) / 255) > ROUND_OFF) for image in images):
        raise ValueError(
            "with quantize=True a sparse attack needs 8-bit images, since rounding "
            "would change every pixel; round the images first"
        )


def _require_goal(goal: Any) -> None:
    if not isinstance(goal, Goal):
        raise ValueError("goal must come from querax.untargeted or querax.targeted")


def goal_batch(goal: Goal, images: int) -> Goal:
    """Returns a goal with one row of labels, and of targets, for each image."""
    _require_goal(goal)

    def rows(classes: Any) -> np.ndarray:
        classes = np.atleast_1d(classes)
        if len(classes) != images:
            raise ValueError(f"the goal has {len(classes)} rows for {images} images")
        return classes[:, None] if classes.ndim == 1 else classes

    goal = jax.tree.map(rows, goal)
    for index in range(images):
        targets = None if goal.targets is None else goal.targets[index].tolist()
        if fault := _goal_fault(goal.labels[index].tolist(), targets):
            raise ValueError(f"image {index}: {fault}")
    return goal


def _goal_fault(labels: list[int], targets: list[int] | None) -> str | None:
    labels = [label for label in labels if label != PADDING]
    for name, classes in (("labels", labels), ("targets", targets or [])):
        if min(classes, default=0) < 0:
            return f"{name} are out of range: {min(classes)} is negative"
        if len(set(classes)) < len(classes):
            return f"{name} are repeated; give distinct class indices, not one-hot rows"
    if not (labels if targets is None else targets):
        return "the goal names no class"
    if shared := set(labels) & set(targets or []):
        return f"target {min(shared)} is also a source label"
    return None


def require_classes(goal: Goal, classes: int) -> None:
    """Raises unless a batch of goals fits a model with so many classes."""
    largest = max(int(np.max(leaf, initial=0)) for leaf in jax.tree.leaves(goal))
    if largest >= classes:
        raise ValueError(f"label {largest} is out of range for a model with {classes} classes")
    labels = 1 if goal.is_targeted else int(np.max(np.sum(np.asarray(goal.labels) >= 0, axis=1)))
    if goal.k + labels > classes:
        hint = "; give class indices, not one-hot rows" if labels == classes else ""
        raise ValueError(
            f"K = {goal.k} is too large: {labels} of the model's {classes} classes "
            f"must stay out of the top K{hint}"
        )


def id_words(ids: Sequence[Any] | None, images: np.ndarray) -> UInt32[np.ndarray, "b 2"]:
    """Hashes each image's id, or else its content, for folding into the key."""

    def digest(name: bytes) -> bytes:
        return hashlib.blake2b(name, digest_size=8).digest()

    if ids is None:
        # One thread hashes an image in the time that a GPU takes for dozens of its queries.
        with ThreadPoolExecutor() as pool:
            digests = list(pool.map(lambda image: digest(np.clip(image, 0, 1).tobytes()), images))
    elif np.shape(ids) != (len(images),):
        raise ValueError(f"ids must name each of the {len(images)} images, not {np.shape(ids)}")
    else:
        names = map(str, np.asarray(ids).tolist())
        digests = [digest(name.encode(errors="surrogateescape")) for name in names]
    return np.frombuffer(b"".join(digests), "<u4").reshape(-1, 2)
