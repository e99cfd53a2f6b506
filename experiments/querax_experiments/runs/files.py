"""Writes files so that each appears whole or not at all."""

import contextlib
import os
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path

import filelock


def write_durably(path: Path, content: bytes) -> None:
    with path.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())


def replace(path: Path, content: bytes) -> None:
    unfinished = path.with_name(f".{path.name}.unfinished")
    path.parent.mkdir(exist_ok=True)
    try:
        write_durably(unfinished, content)
        unfinished.replace(path)
    finally:
        unfinished.unlink(missing_ok=True)


def replace_folder(path: Path, contents: Mapping[str, bytes]) -> None:
    """Writes a folder of files. If one is there already, for a moment there is neither."""
    workspace = path.with_name(f".{path.name}.unfinished")
    shutil.rmtree(workspace, ignore_errors=True)
    (workspace / "new").mkdir(parents=True)
    for name, content in contents.items():
        write_durably(workspace / "new" / name, content)
    if path.exists():
        path.rename(workspace / "old")
    (workspace / "new").rename(path)
    shutil.rmtree(workspace)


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
