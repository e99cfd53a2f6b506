"""Writes files so that each appears whole or not at all."""

import contextlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

import filelock


@contextlib.contextmanager
def appearing_whole(path: Path) -> Iterator[Path]:
    """Yields a path to write a file or folder at, and then renames that to `path`."""
    unfinished = path.with_name(f".{path.name}.unfinished")
    path.parent.mkdir(exist_ok=True)
    _remove(unfinished)
    try:
        yield unfinished
        unfinished.replace(path)
    finally:
        _remove(unfinished)


def write_durably(path: Path, content: bytes) -> None:
    with path.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())


def replace(path: Path, content: bytes) -> None:
    with appearing_whole(path) as unfinished:
        write_durably(unfinished, content)


@contextlib.contextmanager
def sole_writer(lock: Path, guarded: Path) -> Iterator[None]:
    """Raises if another process holds `lock`, which goes when its process does."""
    lock.parent.mkdir(parents=True, exist_ok=True)
    try:
        held = filelock.FileLock(lock).acquire(blocking=False)
    except filelock.Timeout as error:
        raise ValueError(f"another process is writing to {guarded}") from error
    with held:
        yield


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    path.unlink(missing_ok=True)
