"""The run folder. Every file appears whole or not at all; docs/run-format.md describes them."""

import contextlib
import dataclasses
import io
import logging
import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import filelock
import numpy as np
import pandas as pd

from querax import Result, Status
from querax.levels import LEVELS
from querax_experiments.data.images import Pixels, to_png
from querax_experiments.runs import files, reading
from querax_experiments.runs.manifest import Job, Manifest

_MANIFEST, _LOCKS, _SEARCH = "run.json", ".locks", "search.npz"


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
        """False also if unusable answers have spoiled an image, which is then attacked anew."""
        if not self.path.exists() or self.checkpoint.exists():
            return False
        rows = self.rows()
        is_spoiled = (rows.status == "invalid_scores") & ~rows.found
        return self.budget_reached() >= budget and not is_spoiled.any()

    def save_checkpoint(self, arrays: Mapping[str, np.ndarray]) -> None:
        files.replace(self.checkpoint, _npz(arrays))

    def load_checkpoint(self) -> dict[str, np.ndarray] | None:
        """Returns the latest state of the group, or None if it has not begun."""
        saved = [
            reading.checkpoint(p) for p in (self.checkpoint, self.path / _SEARCH) if p.exists()
        ]
        if self.path.exists():
            saved.append(self._results_as_checkpoint())
        # Of equals, the first is taken, which holds the searches.
        return max(saved, key=_useful_queries, default=None)

    def _results_as_checkpoint(self) -> dict[str, np.ndarray]:
        rows, history = self.rows(), self.history().rename(columns={"row": "image"})
        diagnostics = rows.loc[:, "png":].drop(columns="png")
        columns = {
            "best": self.images()["adversarial"],
            "distance": rows.distance,
            "queries": rows.queries,
            "confirming_queries": rows.confirming_queries,
            "status": [Status[name.upper()] for name in rows.status],
            **{f"history.{name}": column for name, column in history.items()},
            **{f"diagnostics.{name}": pd.to_numeric(cells) for name, cells in diagnostics.items()},
        }
        return {name: np.array(column) for name, column in columns.items()}

    def save(
        self, rows: pd.DataFrame, sources: Pixels, result: Result, mask: np.ndarray | None = None
    ) -> None:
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
        images = {"source": sources, "adversarial": result.adversarial}
        contents = {
            "rows.csv": _csv(rows),
            "history.csv": _csv(history),
            "images.npz": _npz(images if mask is None else images | {"mask": mask}),
        }
        files.replace_folder(self.path, contents | pictures)
        if Status.BUDGET_SPENT in result.status or Status.INVALID_SCORES in result.status:
            self.checkpoint.rename(self.path / _SEARCH)
        else:
            self.checkpoint.unlink()

    def rows(self) -> pd.DataFrame:
        return reading.tables(self.path)[0]

    def history(self) -> pd.DataFrame:
        return reading.tables(self.path)[1]

    def images(self, masked: bool = False) -> dict[str, np.ndarray]:
        """Returns `source` and `adversarial`, and if the run is `masked`, `mask`."""
        return reading.images(self.path, masked)


@dataclasses.dataclass(frozen=True)
class RunFolder:
    path: Path

    @property
    def exists(self) -> bool:
        return (self.path / _MANIFEST).exists()

    def manifest(self) -> Manifest:
        """Returns the run for reading: with the budget that all its stored results have had."""
        plan = self.plan()
        for job in plan.jobs:
            if (count := len(self.rows(job))) > job.images:
                raise ValueError(
                    f"{self.path / job.name} holds {count} results, but {_MANIFEST} plans "
                    f"{job.images}; remove the folders that do not belong there"
                )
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

    def rows(self, job: Job) -> pd.DataFrame:
        """Returns the rows of all the groups that a job has finished."""
        tables = [part.rows() for part in self.finished_parts(job)]
        return pd.concat(tables, ignore_index=True) if tables else pd.DataFrame()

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


def _useful_queries(checkpoint: Mapping[str, np.ndarray]) -> int:
    """Counts the queries that would not have to be made again."""
    is_spoiled = (checkpoint["status"] == Status.INVALID_SCORES) & np.isinf(checkpoint["distance"])
    return int(checkpoint["queries"][~is_spoiled].sum())
