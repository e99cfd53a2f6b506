"""Reads image files as a viewer shows them, at a model's size, and writes PNG."""

import io
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import BinaryIO, Literal

import numpy as np
from jaxtyping import Bool, Float, UInt8
from PIL import Image, ImageOps

Resize = Literal["squash", "crop"]
Pixels = UInt8[np.ndarray, "height width channels"]

_CROP_SHARE = 224 / 256


def read_image(
    path: Path, shape: Sequence[int], resize: Resize = "squash", content: BinaryIO | None = None
) -> Pixels:
    """Returns the picture in a file, upright and over a white background.

    Args:
        path: Any file that Pillow reads, of at most about 89 million pixels.
        shape: The height, width and channels of the result: 1 for greyscale, or 3 for RGB.
        resize: "squash" ignores the aspect ratio, as GSBA^K does. "crop" keeps it and
            takes the central 224/256, as SparseEvo does. Both leave an image of the right
            size as it is.
        content: The file's bytes, if `path` is only their name.
    """
    height, width, channels = shape
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("error", Image.DecompressionBombWarning)
            with Image.open(content or path) as file:
                image = _as_shown(file)
    except (Image.DecompressionBombError, Image.DecompressionBombWarning) as error:
        raise ValueError(f"{path} has over {Image.MAX_IMAGE_PIXELS:,} pixels") from error
    except (OSError, SyntaxError, ValueError) as error:
        raise ValueError(f"cannot read the image {path}: {error}") from error
    box: tuple[float, float, float, float] = (0, 0, *image.size)
    if resize == "crop" and image.size != (width, height):
        zoom = min(image.width / width, image.height / height) * _CROP_SHARE
        left, top = (image.width - zoom * width) / 2, (image.height - zoom * height) / 2
        box = (left, top, image.width - left, image.height - top)
    image = image.resize((width, height), Image.Resampling.BILINEAR, box)
    return np.asarray(image.convert("L" if channels == 1 else "RGB")).reshape(shape)


def read_mask(path: Path, size: Sequence[int], resize: Resize) -> Bool[np.ndarray, "height width"]:
    """Returns where a picture is lighter than middle grey, once it has this height and width."""
    mask = read_image(path, (*size, 1), resize)[..., 0] >= 128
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


def _as_shown(file: Image.Image) -> Image.Image:
    image = ImageOps.exif_transpose(file)
    if image.mode.startswith("I"):  # `convert` would clip 16-bit greys, not scale them.
        image = Image.fromarray(np.round(np.asarray(image).clip(0, 65535) / 257).astype(np.uint8))
    page = Image.new("RGBA", image.size, "white")
    return Image.alpha_composite(page, image.convert("RGBA")).convert("RGB")
