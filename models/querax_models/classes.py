"""The classes of ImageNet, CIFAR-10 and PASCAL VOC, and how to recognise ImageNet's."""

import importlib.resources
import re
from collections.abc import Mapping, Sequence

Names = tuple[str, ...]

_TABLE = importlib.resources.files("querax_models").joinpath("imagenet_classes.tsv")
_IMAGENET = dict(row.split("\t") for row in _TABLE.read_text(encoding="utf-8").splitlines()[1:])
IMAGENET_IDS: Names = tuple(_IMAGENET)
IMAGENET_CLASSES: Names = tuple(_IMAGENET.values())
CIFAR10_CLASSES = (
    *("airplane", "automobile", "bird", "cat", "deer"),
    *("dog", "frog", "horse", "ship", "truck"),
)
VOC_CLASSES = (
    *("aeroplane", "bicycle", "bird", "boat", "bottle", "bus", "car", "cat", "chair", "cow"),
    *("diningtable", "dog", "horse", "motorbike", "person", "pottedplant", "sheep", "sofa"),
    *("train", "tvmonitor"),
)


def names_and_ids(
    labels: Sequence[object], descriptions: Mapping[str, str] | None = None
) -> tuple[Names, Names]:
    """Returns the class names and the WordNet ids for the labels in a model's configuration.

    Args:
        labels: Names or WordNet ids, in label order.
        descriptions: The names of those ids, if the configuration has them.
    """
    names = tuple(map(str, labels))
    if all(re.fullmatch(r"n\d{8}", name) for name in names):
        known = _IMAGENET | dict(descriptions or {})
        return tuple(known.get(name, name) for name in names), names
    # Models from TensorFlow have a background class first, and a few names vary in spelling.
    background = len(names) - len(IMAGENET_CLASSES)
    if background in (0, 1):
        pairs = zip(names[background:], IMAGENET_CLASSES, strict=True)
        if sum(_first_name(one) == _first_name(other) for one, other in pairs) >= 950:
            return names[:background] + IMAGENET_CLASSES, ("",) * background + IMAGENET_IDS
    return names, ()


def _first_name(synonyms: str) -> str:
    return synonyms.split(",")[0].replace("_", " ").casefold()
