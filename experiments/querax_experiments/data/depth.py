"""Tells which value is white in a picture of more than 8 bits, which few files declare."""

import re

import numpy as np
from PIL import Image, TiffImagePlugin

# A picture that stays below this share of white may be data of fewer bits, such as 12 in 16.
_DIMMEST = 1 / 4
_ROUND_OFF = 1e-3


def find_white(file: Image.Image) -> int:
    """Takes a file that is open but not yet loaded. Raises if its range is unclear."""
    if not file.mode.startswith(("I", "F")):
        # Pillow itself keeps only the upper byte of 16-bit colours.
        if re.search(r"RGB\w?;16[BLN]", str(getattr(file, "tile", ""))):
            _require_bright(256 * int(np.asarray(file)[..., :3].max()), 65535)
        return 255
    if file.format == "PPM" and file.mode == "I":  # Pillow scales it by the maximum in its header.
        return 65535
    if getattr(file, "tag_v2", {}).get(TiffImagePlugin.BITSPERSAMPLE) == (12,):
        return 4095
    values = np.asarray(file)
    low, high = float(values.min()), float(values.max())
    if not -_ROUND_OFF <= low <= high <= 65535:
        raise ValueError(f"its values run from {low:g} to {high:g}; save it in 8 bits")
    if file.mode == "F" and high <= 1 + _ROUND_OFF:
        return 1
    if file.mode == "I" and high <= 255:
        return 255
    white = 255 if file.mode == "F" and high <= 255 + _ROUND_OFF else 65535
    _require_bright(high, white)
    return white


def _require_bright(high: float, white: int) -> None:
    if 0 < high < _DIMMEST * white:
        raise ValueError(
            f"its values reach only about {high:g} of {white}, so it is unclear which value "
            "is white; scale it to the full range, or save it in 8 bits"
        )
