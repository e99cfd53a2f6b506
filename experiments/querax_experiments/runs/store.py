"""The run folder. Every file appears whole or not at all; docs/run-format.md describes them."""

import contextlib
import dataclasses
import io
import logging
import math
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import filelock
import numpy as np
import pandas as pd

from querax import Result, Status
from querax.levels import LEVELS
from querax_experiments.data.images import Pixels, to_png
from querax_experiments.runs import files, format1
from querax_experiments.runs.manifest import Job, Manifest

_MANIFEST, _LOCKS, _SEARCH = "run.json", ".locks", "search.npz"
# Space-separated labels, which pandas would read as numbers wherever there is only one.
_TEXT_COLUMNS = ("image", "start", "labels", "targets", "top_before", "top_after")


def format_labels(labels: Sequence[int]) -> str:
    return " ".join(map(str, labels))


def parse_labels(cell: str) -> list[int]:
    return [int(label) for label in cell.split()]


@dataclasses.dataclass(frozen=True)
class Part:
    """The folder with one group's results, and the checkpoint that precedes it."""

    path: Path

    @property
    def shard(self) -> str:
        return self.path.name.partition("-")[0]

    @property
    def checkpoint(self) -> Path:
        return self.path.with_name(f"{self.path.name}.checkpoint.npz")

    def budget_reached(self) -> float:
        """Returns the largest budget for which the stored results are complete."""
        rows = self.rows()
        return min(rows.queries[rows.status == "budget_spent"], default=math.inf)

    def is_finished(self, budget: int) -> bool:
        is_stored = self.path.exists() and not self.checkpoint.exists()
        return is_stored and self.budget_reached() >= budget

    def save_checkpoint(self, arrays: Mapping[str, np.ndarray]) -> None:
        files.replace(self.checkpoint, _npz(arrays))

    def load_checkpoint(self) -> dict[str, np.ndarray] | None:
        """Returns the latest state of the group, or None if it has not begun."""
        saved = [_read_npz(p) for p in (self.checkpoint, self.path / _SEARCH) if p.exists()]
        saved = [format1.checkpoint(each) if "state.best" in each else each for each in saved]
        if self.path.exists():
            saved.append(self._results_as_checkpoint())
        # Of equals, the first is taken, which holds the searches.
        return max(saved, key=lambda arrays: arrays["queries"].sum(), default=None)

    def _results_as_checkpoint(self) -> dict[str, np.ndarray]:
        rows, history = self.rows(), self.history().rename(columns={"row": "image"})
        diagnostics = rows.loc[:, "png":].drop(columns="png")
        columns = {
            "best": self.images()["adversarial"],
            "distance": rows.distance,
            "queries": rows.queries,
            "status": [Status[name.upper()] for name in rows.status],
            **{f"history.{name}": column for name, column in history.items()},
            **{f"diagnostics.{name}": pd.to_numeric(cells) for name, cells in diagnostics.items()},
        }
        return {name: np.array(column) for name, column in columns.items()}

    def save(self, rows: pd.DataFrame, sources: Pixels, result: Result) -> None:
        """Stores the results. The checkpoint must hold them, since older ones are replaced."""
        # A picture is written only if reading it back gives the very image that was verified.
        rounded = LEVELS[np.round(result.adversarial * 255).astype(np.uint8)]
        is_8_bit = np.all(rounded == result.adversarial, axis=(1, 2, 3))
        pictured = np.flatnonzero(is_8_bit & result.found & result.attacked)
        pictures = {f"{row}.png": to_png(result.adversarial[row]) for row in pictured}
        rows = rows.assign(png=[f"{row}.png" if row in pictured else "" for row in rows.index])
        for name, values in result.diagnostics.items():
            rows[f"{name}_diagnostic" if name in rows else name] = values
        history = pd.DataFrame(result.history._asdict()).rename(columns={"image": "row"})
        contents = {
            "rows.csv": _csv(rows),
            "history.csv": _csv(history),
            "images.npz": _npz({"source": sources, "adversarial": result.adversarial}),
        }
        files.replace_folder(self.path, contents | pictures)
        if Status.BUDGET_SPENT in result.status:
            self.checkpoint.rename(self.path / _SEARCH)
        else:
            self.checkpoint.unlink()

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
        """Returns the run for reading: with the budget that all its stored results have had."""
        plan = self.plan()
        reached = [part.budget_reached() for job in plan.jobs for part in self.finished_parts(job)]
        budget = int(min([plan.settings.budget, *reached]))
        if budget < plan.settings.budget:
            logging.warning(
                f"{self.path} counts as a run of {budget:,} queries, until all its results have "
                f"been continued to {plan.settings.budget:,}"
            )
        return plan.with_budget(budget)

    def plan(self) -> Manifest:
        """Returns the run for resuming: with the largest budget that was asked for."""
        if not self.exists:
            raise ValueError(f"{self.path} is not a run: it has no {_MANIFEST}")
        try:
            return Manifest.from_json((self.path / _MANIFEST).read_text(encoding="utf-8"))
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise ValueError(f"cannot read {self.path / _MANIFEST}: {error}") from error

    def save_plan(self, manifest: Manifest) -> None:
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


def _csv(table: pd.DataFrame) -> bytes:
    return table.to_csv(index=False).encode(errors="backslashreplace")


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
