"""Reads image files as a viewer shows them, at a model's size, and writes PNG."""

import io
import math
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import BinaryIO

import numpy as np
from jaxtyping import Bool, Float, UInt8
from PIL import Image, ImageOps

from querax_experiments.data import depth, revision1
from querax_models import Preprocessing

Pixels = UInt8[np.ndarray, "height width channels"]

# The number of today's rules for reading inputs. A stored run keeps those that it began with.
REVISION = 2
# GSBA^K's way, and SparseEvo's, which is torchvision's Resize(256) and CenterCrop(224).
RESIZES = {"squash": Preprocessing(), "crop": Preprocessing("crop", 224 / 256)}

_MOST_RESIZED_PIXELS = 2**26


def read_image(
    path: Path,
    shape: Sequence[int],
    resize: Preprocessing | str = "squash",
    content: BinaryIO | None = None,
    revision: int = REVISION,
) -> Pixels:
    """Returns the picture in a file, upright and over a white background.

    Args:
        path: Any file that Pillow reads, of at most about 89 million pixels.
        shape: The height, width and channels of the result: 1 for greyscale, or 3 for RGB.
        resize: A model's own preprocessing, or one of `RESIZES`. An image that has the right
            size already is left as it is.
        content: The file's bytes, if `path` is only their name.
        revision: That of the run which reads it.
    """
    height, width, channels = shape
    how = RESIZES[resize] if isinstance(resize, str) else resize
    find_white = revision1.find_white if revision == 1 else depth.find_white
    fit = revision1.fit if revision == 1 else _fit
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("error", Image.DecompressionBombWarning)
            with Image.open(content or path) as file:
                image = _as_shown(file, find_white(file))
        image = image if image.size == (width, height) else fit(image, width, height, how)
    except (Image.DecompressionBombError, Image.DecompressionBombWarning) as error:
        raise ValueError(f"{path} has over {Image.MAX_IMAGE_PIXELS:,} pixels") from error
    except (OSError, SyntaxError, ValueError) as error:
        raise ValueError(f"cannot read the image {path}: {error}") from error
    return np.asarray(image.convert("L" if channels == 1 else "RGB")).reshape(shape)


def read_mask(
    path: Path, size: Sequence[int], resize: Preprocessing, revision: int
) -> Bool[np.ndarray, "height width"]:
    """Returns where a picture is lighter than middle grey, once it has this height and width."""
    mask = read_image(path, (*size, 1), resize, revision=revision)[..., 0] >= 128
    if not mask.any():
        raise ValueError(
            f"the mask {path} has no light pixel at {size[0]}x{size[1]}, so nothing may change; "
            "paint the region that may change white"
        )
    return mask


def to_png(image: Float[np.ndarray, "height width channels"]) -> bytes:
    """Encodes a greyscale or RGB image in [0, 1], rounding it to 8 bits."""
    pixels = np.round(image * 255).astype(np.uint8)
    file = io.BytesIO()
    Image.fromarray(pixels[..., 0] if pixels.shape[-1] == 1 else pixels).save(file, "PNG")
    return file.getvalue()


def _as_shown(file: Image.Image, white: int) -> Image.Image:
    image = ImageOps.exif_transpose(file)
    if white != 255:  # `convert` would clip the values, and not scale them.
        levels = np.asarray(image, np.float64).clip(0, white) * 255 / white
        image = Image.fromarray(np.round(levels).astype(np.uint8))
    page = Image.new("RGBA", image.size, "white")
    return Image.alpha_composite(page, image.convert("RGBA")).convert("RGB")


def _fit(image: Image.Image, width: int, height: int, how: Preprocessing) -> Image.Image:
    """Resizes and then crops, and rounds each length as torchvision does."""
    wide, high = (math.floor(side / how.crop_fraction) for side in (width, height))
    if how.resize == "crop":
        keeping_aspect = high * image.width // image.height, wide * image.height // image.width
        wide, high = max(wide, keeping_aspect[0]), max(high, keeping_aspect[1])
    if wide * high > _MOST_RESIZED_PIXELS:
        raise ValueError(f"it is too narrow to crop, at {image.height}x{image.width}")
    left, top = round((wide - width) / 2), round((high - height) / 2)
    resized = image.resize((wide, high), Image.Resampling[how.interpolation.upper()])
    return resized.crop((left, top, left + width, top + height))
