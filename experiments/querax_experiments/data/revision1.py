"""How inputs were read under revision 1 of the rules, by which its stored runs still go on.

Revision 1 also kept the VOC objects that are marked `difficult`, squashed images by default,
and matched a hub id to a port by its tensors alone.
"""

from PIL import Image

from querax_models import Preprocessing


def find_white(file: Image.Image) -> int:
    return 65535 if file.mode.startswith("I") else 255


def fit(image: Image.Image, width: int, height: int, how: Preprocessing) -> Image.Image:
    """Resizes and crops in one step, which puts the crop between torchvision's pixels."""
    box: tuple[float, float, float, float] = (0, 0, *image.size)
    if how.resize == "crop":
        zoom = min(image.width / width, image.height / height) * how.crop_fraction
        left, top = (image.width - zoom * width) / 2, (image.height - zoom * height) / 2
        box = (left, top, image.width - left, image.height - top)
    return image.resize((width, height), Image.Resampling.BILINEAR, box)
