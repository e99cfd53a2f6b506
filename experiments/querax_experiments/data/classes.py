"""A model's class names, and the label that a name stands for."""

import collections
import unicodedata
from collections.abc import Sequence
from pathlib import Path

from querax_experiments.data.text import read_lines
from querax_models.classes import IMAGENET_CLASSES, IMAGENET_IDS


def read_classes(text: str) -> Classes:
    """Reads `--class_names`, which may also be `imagenet`."""
    if text == "imagenet" and not Path(text).is_file():
        return Classes(IMAGENET_CLASSES, IMAGENET_IDS)
    return Classes(read_class_names(text))


def read_class_names(text: str) -> tuple[str, ...]:
    """Reads a comma-separated list of names, or a file with one on each line."""
    if "," in text and not Path(text[:255]).is_file():
        names = text.split(",")
    elif Path(text).is_file():
        names = "\n".join(read_lines(Path(text))).strip().split("\n")
    else:
        raise ValueError(f"--class_names is not imagenet, a file or a comma-separated list: {text}")
    names = [name.strip() for name in names]
    if "" in names:
        raise ValueError(f"--class_names has no name for label {names.index('')}")
    return tuple(names)


def short_name(class_names: Sequence[str], label: int) -> str:
    """Returns a class's name without its synonyms, or its number if it has none."""
    return class_names[label].split(",")[0] if 0 <= label < len(class_names) else str(label)


class Classes:
    """Finds labels by class name, synonym, WordNet id or number."""

    def __init__(self, names: Sequence[str], wordnet_ids: Sequence[str] = ()) -> None:
        self.names = tuple(names)
        # A class's own name outranks another's synonym.
        self._lookups: list[dict[str, list[int]]] = [
            collections.defaultdict(list) for _ in range(2)
        ]
        for label, name in [*enumerate(names), *enumerate(wordnet_ids)]:
            self._lookups[0][_plain(name)].append(label)
            for synonym in {_plain(synonym) for synonym in name.split(",")}:
                self._lookups[1][synonym].append(label)

    def label(self, name: str) -> int:
        for lookup in self._lookups:
            if labels := lookup.get(_plain(name)):
                if len(labels) > 1:
                    raise ValueError(f"{name!r} names the classes {labels}; use one's number")
                return labels[0]
        if name.strip().isdecimal():
            return int(name)
        remedy = "one of the model's classes" if self.names else "any class: give --class_names"
        raise ValueError(f"{name!r} is not the name or number of {remedy}")


def _plain(name: str) -> str:
    return " ".join(unicodedata.normalize("NFC", name).replace("_", " ").casefold().split())
