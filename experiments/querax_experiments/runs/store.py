"""The run folder. Every file appears whole or not at all; docs/run-format.md describes them."""

import contextlib
import dataclasses
import io
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import filelock
import numpy as np
import pandas as pd

from querax_experiments.runs import files
from querax_experiments.runs.manifest import Job, Manifest

_MANIFEST, _LOCKS = "run.json", ".locks"
# Space-separated labels, which pandas would read as numbers wherever there is only one.
_TEXT_COLUMNS = ("image", "start", "labels", "targets", "top_before", "top_after")


def format_labels(labels: Sequence[int]) -> str:
    return " ".join(map(str, labels))


def parse_labels(cell: str) -> list[int]:
    return [int(label) for label in cell.split()]


@dataclasses.dataclass(frozen=True)
class Part:
    """The folder of one finished batch, and the checkpoint that precedes it."""

    path: Path

    @property
    def shard(self) -> str:
        return self.path.name.partition("-")[0]

    @property
    def checkpoint(self) -> Path:
        return self.path.with_name(f"{self.path.name}.checkpoint.npz")

    def save_checkpoint(self, arrays: Mapping[str, np.ndarray]) -> None:
        files.replace(self.checkpoint, _npz(arrays))

    def load_checkpoint(self) -> dict[str, np.ndarray] | None:
        return _read_npz(self.checkpoint) if self.checkpoint.exists() else None

    def save(
        self,
        rows: pd.DataFrame,
        history: pd.DataFrame,
        images: Mapping[str, np.ndarray],
        pictures: Mapping[str, bytes],
    ) -> None:
        tables = {"rows.csv": rows, "history.csv": history}
        texts = {
            name: table.to_csv(index=False).encode(errors="backslashreplace")
            for name, table in tables.items()
        }
        with files.appearing_whole(self.path) as unfinished:
            unfinished.mkdir()
            for name, content in {**texts, "images.npz": _npz(images), **pictures}.items():
                files.write_durably(unfinished / name, content)
        self.checkpoint.unlink(missing_ok=True)

    def rows(self) -> pd.DataFrame:
        text = dict.fromkeys(_TEXT_COLUMNS, str)
        return pd.read_csv(self.path / "rows.csv", dtype=text, keep_default_na=False)

    def history(self) -> pd.DataFrame:
        columns = {"row": int, "queries": int, "distance": float}
        return pd.read_csv(self.path / "history.csv", dtype=columns)

    def images(self) -> dict[str, np.ndarray]:
        return _read_npz(self.path / "images.npz")


@dataclasses.dataclass(frozen=True)
class RunFolder:
    path: Path

    @property
    def exists(self) -> bool:
        return (self.path / _MANIFEST).exists()

    def manifest(self) -> Manifest:
        if not self.exists:
            raise ValueError(f"{self.path} is not a run: it has no {_MANIFEST}")
        try:
            return Manifest.from_json((self.path / _MANIFEST).read_text(encoding="utf-8"))
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise ValueError(f"cannot read {self.path / _MANIFEST}: {error}") from error

    def save_manifest(self, manifest: Manifest) -> None:
        files.replace(self.path / _MANIFEST, manifest.to_json().encode())

    def part(self, job: Job, shard: int, batch: int) -> Part:
        return Part(self.path / job.name / f"shard{shard:04d}-batch{batch:06d}")

    def finished_parts(self, job: Job) -> list[Part]:
        return [Part(path) for path in sorted((self.path / job.name).glob("shard*[0-9]"))]

    @contextlib.contextmanager
    def writing(self, shard: int) -> Iterator[None]:
        """Makes this process the one writer of a shard."""
        foreign = (path for path in self.path.glob("*") if not path.name.startswith("."))
        if any(foreign) and not self.exists:
            raise ValueError(f"{self.path} holds other files; give --out a new or empty folder")
        with files.sole_writer(self.path / _LOCKS / f"shard{shard}", self.path):
            yield

    def planning(self) -> filelock.BaseFileLock:
        """Returns the lock under which one shard plans the run while the others wait."""
        return filelock.FileLock(self.path / _LOCKS / "plan")


def _npz(arrays: Mapping[str, Any]) -> bytes:
    file = io.BytesIO()
    np.savez(file, **arrays)
    return file.getvalue()


def _read_npz(path: Path) -> dict[str, np.ndarray]:
    try:
        with path.open("rb") as file, np.load(file) as arrays:
            return dict(arrays)
    except (zipfile.BadZipFile, EOFError, ValueError) as error:
        raise ValueError(f"{path} is damaged: {error}") from error
