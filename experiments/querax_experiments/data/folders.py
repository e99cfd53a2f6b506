"""Finds the images in a folder, and their true labels."""

import collections
import csv
import logging
import os
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from xml.etree import ElementTree

from querax_experiments.data.classes import Classes
from querax_experiments.data.names import ImageNames, plain
from querax_experiments.data.text import read_lines

_SUFFIXES = {
    *(".avif", ".bmp", ".gif", ".jfif", ".jpe", ".jpeg", ".jpg"),
    *(".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"),
    # Pillow cannot read these, and they are named as unreadable, not passed over.
    *(".heic", ".heif"),
}
# What marks the folder of a run, of an experiment and of a report, whose pictures are no input.
_OWN_OUTPUT = ("run.json", "runs/*/run.json", "report.html")


def list_images(folder: Path) -> list[str]:
    """Returns the images' paths relative to `folder`, sorted. Hidden files are skipped."""
    if not folder.is_dir():
        raise ValueError(f"--images is not a folder: {folder}")
    files = []
    for parent, folders, names in os.walk(folder, onerror=_warn_of, followlinks=True):
        folders[:] = [name for name in folders if _may_hold_images(Path(parent, name))]
        for path in (Path(parent, name) for name in names if not name.startswith(".")):
            if path.suffix.lower() in _SUFFIXES:
                files.append(path.relative_to(folder).as_posix())
            elif not path.exists():  # It may have led to a class folder.
                _warn_of(f"{path} is a broken link")
    if not files:
        raise ValueError(f"there are no images in {folder}")
    return sorted(files)


def _may_hold_images(folder: Path) -> bool:
    if folder.name.startswith("."):
        return False
    if any(file for pattern in _OWN_OUTPUT for file in folder.glob(pattern)):
        _warn_of(f"{folder} holds the output of querax")
        return False
    # A link to a folder that contains it would list the same images without end.
    return not (folder.is_symlink() and any(map(folder.samefile, folder.absolute().parents)))


def _warn_of(reason: object) -> None:
    logging.warning("left out: %s", reason)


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


def labels_from_table(images: ImageNames, classes: Classes, table: Path) -> dict[str, list[int]]:
    """Labels the images that a CSV file lists: one `image,label` row for each true label."""
    rows = _read_rows(table)
    # A title, or Excel's line `sep=;`, may stand above the header.
    folded = ([cell.casefold() for cell in row] for _, row in rows)
    if not (header := next((row for row in folded if {"image", "label"} <= set(row)), None)):
        raise ValueError(f"{table} must begin with the header image,label")
    labels = collections.defaultdict[str, set[int]](set)
    for line, row in rows:
        cells = dict(zip(header, row, strict=False))
        try:
            if any(row[len(header) :]):
                raise ValueError("too many cells; give each label its own row")
            labels[images.find(cells.get("image", ""))].add(classes.label(cells.get("label", "")))
        except ValueError as error:
            raise ValueError(f"{table}, line {line}: {error}") from error
    if not labels:
        raise ValueError(f"{table} lists no images")
    return {file: sorted(labels[file]) for file in sorted(labels)}


def _read_rows(table: Path) -> Iterator[tuple[int, list[str]]]:
    """Yields each row that is not empty, with the number of the line on which it begins."""
    lines = [line.strip(" ") for line in read_lines(table)]
    # Spreadsheets write semicolons where the decimal mark is a comma.
    header = next(filter(re.compile(r"(?i)\blabel\b\W*[,;\t]|[,;\t]\W*label\b").search, lines), "")
    delimiter = max(",;\t", key=header.count)
    # Without `strict`, a quote that is never closed would swallow the rows after it.
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    line = 1
    try:
        for row in reader:
            if any(cells := [cell.strip() for cell in row]):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise ValueError(f"{table}, line {line}: {error}; check its quotes") from error


def labels_from_annotations(
    files: list[str], classes: Classes, folder: Path, with_difficult: bool = False
) -> dict[str, list[int]]:
    """Labels each image by the objects in the PASCAL VOC file of its name, if it has any.

    As in VOC's own evaluation, objects that are marked `difficult` do not count.
    """
    xml = (path for path in folder.iterdir() if path.suffix.lower() == ".xml")
    annotations, labels = {plain(path.stem): path for path in xml}, {}
    for file in files:
        if (path := annotations.get(plain(PurePosixPath(file).stem))) is None:
            continue
        try:
            names = {
                thing.findtext("name", "")
                for thing in ElementTree.parse(path).iterfind("object[name]")
                if with_difficult or thing.findtext("difficult", "").strip() != "1"
            }
            if found := sorted(set(map(classes.label, names))):
                labels[file] = found
        except (ValueError, ElementTree.ParseError) as error:
            raise ValueError(f"{path}: {error}") from error
    if not labels:
        raise ValueError(f"{folder} has no VOC annotation for any of the images")
    return labels
