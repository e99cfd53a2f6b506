"""The sets of images that `--images` names: folders, and TensorFlow Datasets."""

import abc
import hashlib
import io
import json
import logging
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from querax_experiments.data import folders
from querax_experiments.data.classes import Classes
from querax_experiments.data.images import REVISION, Pixels, read_image
from querax_experiments.data.names import ImageNames
from querax_experiments.data.text import read_lines
from querax_models import Preprocessing

Labelled = dict[str, list[int]]  # Each image's true labels; none if the model is to label it.

_TFDS_PREFIX = "tfds:"
# The features that hold an image's name, and its labels.
_TFDS_FEATURES = {
    "cifar10": ("id", "label"),
    "imagenet2012": ("file_name", "label"),
    "voc/2012": ("image/filename", "labels_no_difficult"),
}
_RANDOM_ACCESS = ("array_record", "parquet")


class Dataset(abc.ABC):
    """Named images, which are read from disk one at a time."""

    location: Path
    revision: int  # That of the rules by which they are read.

    @abc.abstractmethod
    def content(self, name: str) -> bytes: ...

    @abc.abstractmethod
    def labels(self, classes: Classes, labels: str | None) -> Labelled:
        """Returns the images, sorted by name. `labels` is the flag of that name."""

    def sha256(self, name: str) -> str:
        """Returns the hash of a file, or nothing if it cannot be opened, as `read` will say."""
        try:
            return hashlib.sha256(self.content(name)).hexdigest()
        except OSError:
            return ""

    def read(self, name: str, shape: tuple[int, ...], resize: Preprocessing | str) -> Pixels:
        content = io.BytesIO(self.content(name))
        return read_image(self.location / name, shape, resize, content, self.revision)

    def select(self, classes: Classes, labels: str | None, listing: str | None) -> Labelled:
        """Returns the labelled images, or those of them that the file `listing` names."""
        labelled = self.labels(classes, labels)
        if not listing:
            return labelled
        images, wanted = ImageNames(labelled, self.location), set()
        for number, line in enumerate(read_lines(Path(listing)), 1):
            try:
                wanted |= {images.find(line.strip())} if line.strip() else set()
            except ValueError as error:
                raise ValueError(f"{listing}, line {number}: {error}") from error
        if not wanted:
            raise ValueError(f"{listing} lists no images")
        return {name: own for name, own in labelled.items() if name in wanted}


def open_dataset(text: str, revision: int = REVISION) -> Dataset:
    """Opens a folder, or `tfds:NAME/SPLIT`."""
    kind = Tfds if text.startswith(_TFDS_PREFIX) else Folder
    return kind(text.removeprefix(_TFDS_PREFIX), revision)


def images_sha256(hashes: Mapping[str, str], labelled: Labelled) -> str:
    """Returns one hash over the images' names, hashes and labels, in the order of `hashes`."""
    listing = [(name, digest, labelled[name]) for name, digest in hashes.items()]
    return hashlib.sha256(json.dumps(listing).encode()).hexdigest()


def readable(names: Iterable[str], read: Callable[[str], Pixels]) -> Iterator[tuple[str, Pixels]]:
    """Yields the images that can be read, and warns of the others."""
    for name in names:
        try:
            yield name, read(name)
        except (ValueError, OSError) as error:
            logging.warning("left out: %s", error)


def file_sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


class Folder(Dataset):
    def __init__(self, path: str, revision: int) -> None:
        self.location, self.revision = Path(path), revision
        self._files = folders.list_images(self.location)

    def content(self, name: str) -> bytes:
        # Reading a pipe would never end.
        if not (path := self.location / name).is_file():
            raise OSError(f"{path} is a broken link, or no file")
        return path.read_bytes()

    def labels(self, classes: Classes, labels: str | None) -> Labelled:
        if not labels:
            return folders.labels_from_folders(self._files, classes)
        if Path(labels).is_dir():
            return folders.labels_from_annotations(
                self._files, classes, Path(labels), with_difficult=self.revision == 1
            )
        images = ImageNames(self._files, self.location)
        return folders.labels_from_table(images, classes, Path(labels))


class Tfds(Dataset):
    """A prepared data set. Preparing shuffles it, so images go by their original names."""

    def __init__(self, text: str, revision: int) -> None:
        self.location, self.revision = Path(_TFDS_PREFIX + text), revision
        name, _, split = text.rpartition("/")
        if name not in _TFDS_FEATURES:
            raise ValueError(
                f"{self.location} must be tfds:NAME/SPLIT, for one of {', '.join(_TFDS_FEATURES)}"
            )
        name_feature, label_feature = _TFDS_FEATURES[name]
        if revision == 1:
            label_feature = label_feature.removesuffix("_no_difficult")
        self._records, features = _prepared(name, split)
        self._class_names = features[label_feature].names
        self._index: dict[str, tuple[int, list[int]]] = {}
        for position in range(len(self._records)):
            record = self._records[position]
            # Test splits without annotations have the label -1.
            known = [int(label) for label in np.ravel(record[label_feature]) if label >= 0]
            self._index[os.fsdecode(record[name_feature])] = position, known

    def content(self, name: str) -> bytes:
        return bytes(self._records[self._index[name][0]]["image"])

    def labels(self, classes: Classes, labels: str | None) -> Labelled:
        if labels:
            raise ValueError(f"{self.location} has its own labels; leave out --labels")
        # A model without class names is taken to number the classes as the data set does.
        classes = classes if classes.names else Classes(self._class_names)
        return {
            name: sorted({classes.label(self._class_names[label]) for label in own})
            for name, (_, own) in sorted(self._index.items())
        }


def _prepared(name: str, split: str) -> tuple[Any, Any]:
    """Returns the records, with their images still encoded, and their features."""
    try:
        import tensorflow_datasets as tfds
    except ImportError as error:
        raise ValueError(
            f"reading {name} needs the `tfds` extra; or give --images a folder"
        ) from error
    builder = tfds.builder(name)
    if not builder.is_prepared() or builder.info.file_format.value not in _RANDOM_ACCESS:
        raise ValueError(
            f"{name} is not prepared for random access in {builder.data_dir}: run "
            f"`tfds build {name} --file_format=array_record` (on Linux) or "
            "`--file_format=parquet`, or give --images a folder"
        )
    if split not in builder.info.splits:
        raise ValueError(f"{name} has no split {split!r}; it has {', '.join(builder.info.splits)}")
    records = builder.as_data_source(split, decoders={"image": tfds.decode.SkipDecoding()})
    return records, builder.info.features
