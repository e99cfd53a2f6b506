"""Reads image files as a viewer shows them, at a model's size."""

import warnings
from pathlib import Path
from typing import Literal

import numpy as np
from jaxtyping import UInt8
from PIL import Image, ImageOps

Resize = Literal["squash", "crop"]
Pixels = UInt8[np.ndarray, "height width 3"]

_CROP_SHARE = 224 / 256


def read_image(path: Path, size: int, resize: Resize = "squash") -> Pixels:
    """Returns a square RGB image.

    Args:
        path: Any file that Pillow reads, of at most about 89 million pixels.
        size: The side of the result.
        resize: "squash" ignores the aspect ratio, as GSBA^K does. "crop" scales the shorter
            side to 256/224 of `size` and takes the centre, as SparseEvo does. An image that
            is `size` by `size` already is left as it is.
    """
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("error", Image.DecompressionBombWarning)
            with Image.open(path) as file:
                image = _as_shown(file)
    except (Image.DecompressionBombError, Image.DecompressionBombWarning) as error:
        raise ValueError(f"{path} has over {Image.MAX_IMAGE_PIXELS:,} pixels") from error
    except (OSError, SyntaxError, ValueError) as error:
        raise ValueError(f"cannot read the image {path}: {error}") from error
    box: tuple[float, float, float, float] = (0, 0, *image.size)
    if resize == "crop" and image.size != (size, size):
        side = min(image.size) * _CROP_SHARE
        left, top = (image.width - side) / 2, (image.height - side) / 2
        box = (left, top, left + side, top + side)
    return np.asarray(image.resize((size, size), Image.Resampling.BILINEAR, box))


def _as_shown(file: Image.Image) -> Image.Image:
    image = ImageOps.exif_transpose(file)
    if image.mode.startswith("I"):  # `convert` would clip 16-bit greys, not scale them.
        image = Image.fromarray(np.round(np.clip(image, 0, 65535) / 257).astype(np.uint8))
    page = Image.new("RGBA", image.size, "white")
    return Image.alpha_composite(page, image.convert("RGBA")).convert("RGB")
