"""Reads the files of a group, and names any that is damaged."""

import contextlib
import io
import zipfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
from numpy.lib.npyio import NpzFile

from querax import Status
from querax_experiments import user_code
from querax_experiments.runs import format1

# Labels are text with spaces, which pandas would read as numbers wherever there is only one.
_ROW_COLUMNS = {
    **dict.fromkeys(("image", "labels", "targets", "start", "status"), str),
    **{"found": bool, "distance": float, "queries": int},
    **dict.fromkeys(("top_before", "top_after", "png"), str),
}
_HISTORY_COLUMNS = {"row": int, "queries": int, "distance": float}
_CHECKPOINT_ARRAYS = (
    ("best", "distance", "queries", "status"),
    ("history.image", "history.queries", "history.distance"),
)


def tables(group: Path) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Returns a group's rows and history, which must agree with each other and with its images."""
    with _reading_results(group / "images.npz") as path:
        count = _count_images(path)
    with _reading_results(group / "rows.csv") as path:
        rows = _read_csv(path, _ROW_COLUMNS)
        if "confirming_queries" not in rows:  # A run in the highest precision makes none.
            rows.insert(list(rows).index("queries") + 1, "confirming_queries", 0)
        if len(rows) != count:
            raise ValueError(f"it has {len(rows)} rows, but images.npz has {count} images")
        if unknown := set(rows.status) - {status.name.lower() for status in Status}:
            raise ValueError(f"{min(unknown)!r} is no status")
        if np.any(rows.found != np.isfinite(rows.distance)):
            raise ValueError("its columns `found` and `distance` disagree")
    with _reading_results(group / "history.csv") as path:
        history = _read_csv(path, _HISTORY_COLUMNS)
        last = history.groupby("row").distance.last().astype(np.float32)
        if last.to_dict() != rows.distance[rows.found].astype(np.float32).to_dict():
            raise ValueError("it does not end at the distances in rows.csv")
    return rows, history


def images(group: Path, masked: bool) -> dict[str, np.ndarray]:
    with _reading_results(group / "images.npz") as path:
        arrays = _read_npz(path)
        if arrays["source"].shape != arrays["adversarial"].shape:
            raise ValueError("`source` and `adversarial` differ in shape")
        if masked and arrays["mask"].shape != arrays["source"].shape[1:3]:
            raise ValueError("`mask` does not fit the images")
    return arrays


def checkpoint(path: Path) -> dict[str, np.ndarray]:
    remedy = "delete it, and the same command goes on without it"
    with user_code.failing_as(f"{path} is damaged", remedy):
        arrays = _read_npz(path)
        arrays = format1.checkpoint(arrays) if "state.best" in arrays else arrays
        for names in _CHECKPOINT_ARRAYS:
            if len({len(arrays[name]) for name in names}) > 1:
                raise ValueError(f"{', '.join(names)} differ in length")
    return arrays


@contextlib.contextmanager
def _reading_results(path: Path) -> Iterator[Path]:
    remedy = "restore it, or delete its folder and repeat the run's command"
    with user_code.failing_as(f"{path} is damaged or missing", remedy):
        yield path


def _read_csv(path: Path, columns: dict[str, type]) -> pd.DataFrame:
    content = path.read_bytes()
    if not content.endswith((b"\n", b"\r")):
        raise ValueError("its last line is cut off" if content else "it is empty")
    table = pd.read_csv(io.BytesIO(content), dtype=columns, keep_default_na=False)
    if absent := [name for name in columns if name not in table]:
        raise ValueError(f"it has no column {absent[0]!r}")
    return table


def _read_npz(path: Path) -> dict[str, np.ndarray]:
    with path.open("rb") as file, NpzFile(file, allow_pickle=False) as arrays:
        return dict(arrays)


def _count_images(path: Path) -> int:
    """Reads only an array's header, since a run's images may fill gigabytes."""
    with zipfile.ZipFile(path) as archive, archive.open("adversarial.npy") as file:
        np.lib.format.read_magic(file)
        shape, _, _ = np.lib.format.read_array_header_1_0(file)
    return shape[0]
