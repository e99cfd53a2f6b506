"""Finds the images in a folder, and their true labels."""

import collections
import csv
import os
import unicodedata
from pathlib import Path, PurePosixPath
from xml.etree import ElementTree

from querax_experiments.data.classes import Classes
from querax_experiments.data.text import read_lines

_SUFFIXES = {
    *(".avif", ".bmp", ".gif", ".jfif", ".jpe", ".jpeg", ".jpg"),
    *(".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"),
    # Pillow cannot read these, and they are named as unreadable, not passed over.
    *(".heic", ".heif"),
}


def list_images(folder: Path) -> list[str]:
    """Returns the images' paths relative to `folder`, sorted. Hidden files are skipped."""
    if not folder.is_dir():
        raise ValueError(f"--images is not a folder: {folder}")
    files = []
    for parent, folders, names in os.walk(folder, followlinks=True):
        folders[:] = [name for name in folders if not name.startswith(".")]
        files += [
            Path(parent, name).relative_to(folder).as_posix()
            for name in names
            if not name.startswith(".") and Path(name).suffix.lower() in _SUFFIXES
        ]
    if not files:
        raise ValueError(f"there are no images in {folder}")
    return sorted(files)


def labels_from_folders(files: list[str], classes: Classes) -> dict[str, list[int]]:
    """Labels each image by the class folder it is in. Images in none get no label."""
    labels = {}
    for file in files:
        folder, *rest = PurePosixPath(file).parts
        try:
            labels[file] = [classes.label(folder)] if rest else []
        except ValueError as error:
            raise ValueError(f"the folder {error}") from error
    return labels


def labels_from_table(files: list[str], classes: Classes, table: Path) -> dict[str, list[int]]:
    """Labels the images that a CSV file lists: one `image,label` row for each true label."""
    lines = read_lines(table)
    # Spreadsheets write semicolons where the decimal mark is a comma.
    delimiter = max(",;\t", key=lines[0].count)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    rows = ([cell.strip() for cell in row] for row in reader if "".join(row).strip())
    header = [cell.casefold() for cell in next(rows, [])]
    if not {"image", "label"} <= set(header):
        raise ValueError(f"{table} must begin with the header image,label")
    # macOS spells accents in file names with combining marks.
    known = {unicodedata.normalize("NFC", file): file for file in files}
    labels = collections.defaultdict[str, list[int]](list)
    for row in rows:
        cells = dict(zip(header, row, strict=False))
        name = PurePosixPath(cells.get("image", "").replace("\\", "/")).as_posix()
        try:
            if any(row[len(header) :]):
                raise ValueError("too many cells; give each label its own row")
            if (file := known.get(unicodedata.normalize("NFC", name))) is None:
                raise ValueError(f"{name!r} is not an image in the folder")
            label = classes.label(cells.get("label", ""))
        except ValueError as error:
            raise ValueError(f"{table}, line {reader.line_num}: {error}") from error
        if label not in labels[file]:
            labels[file].append(label)
    if not labels:
        raise ValueError(f"{table} lists no images")
    return {file: sorted(labels[file]) for file in sorted(labels)}


def labels_from_annotations(
    files: list[str], classes: Classes, folder: Path
) -> dict[str, list[int]]:
    """Labels each image by the objects in the PASCAL VOC file of its name, if it has any."""
    annotations = {path.stem: path for path in folder.iterdir() if path.suffix.lower() == ".xml"}
    labels = {}
    for file in files:
        if (path := annotations.get(PurePosixPath(file).stem)) is None:
            continue
        try:
            names = ElementTree.parse(path).iterfind("object/name")
            if found := sorted({classes.label(name.text or "") for name in names}):
                labels[file] = found
        except (ValueError, ElementTree.ParseError) as error:
            raise ValueError(f"{path}: {error}") from error
    if not labels:
        raise ValueError(f"{folder} has no VOC annotation for any of the images")
    return labels
