"""Finds the image that a line of a user's list or table means."""

import collections
import unicodedata
from collections.abc import Iterable
from pathlib import Path, PurePosixPath


class ImageNames:
    """Finds images by path, or by a file name that only one has, with or without its suffix.

    A path may begin inside the image folder, or with that `folder`.
    """

    def __init__(self, images: Iterable[str], folder: Path = Path()) -> None:
        self._folders = ".", plain(folder.as_posix()), plain(folder.absolute().as_posix())
        # An image's whole path outranks another's file name.
        self._lookups = [collections.defaultdict[str, list[str]](list) for _ in range(2)]
        for image in images:
            path = PurePosixPath(plain(image))
            self._lookups[0][str(path)].append(image)
            for short in {path.name, path.stem, str(path.with_suffix(""))}:
                self._lookups[1][short].append(image)

    def find(self, text: str) -> str:
        names = [plain(text).removeprefix(f"{folder}/") for folder in self._folders]
        for fitting in (lookup.get(name, []) for lookup in self._lookups for name in names):
            if len(fitting) > 1:
                raise ValueError(f"{text!r} may be {fitting[0]} or {fitting[1]}; give its path")
            if fitting:
                return fitting[0]
        raise ValueError(f"{text!r} is not an image in the folder, or has no label")


def plain(path: str) -> str:
    """Spells a path in one way. macOS writes accents as combining marks, and Windows uses \\."""
    return PurePosixPath(unicodedata.normalize("NFC", path).replace("\\", "/")).as_posix()
