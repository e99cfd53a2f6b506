"""Works through one shard of a run, group by group, from wherever it last stopped."""

import contextlib
import sys
import threading
import time
from collections.abc import Iterator

import numpy as np
import pandas as pd
from tqdm import tqdm

import querax
from querax import eight_bit
from querax.checks import Checks
from querax.group import Group
from querax_experiments.commands import process
from querax_experiments.data.images import to_png
from querax_experiments.runs.cases import Case, job_cases, session_arguments
from querax_experiments.runs.classifier import describe, top_labels
from querax_experiments.runs.manifest import Job, Manifest
from querax_experiments.runs.planning import Request
from querax_experiments.runs.signals import stop_requests
from querax_experiments.runs.store import Part, RunFolder, format_labels

_RESUME = "the same command resumes the run"


class Runner:
    """Attacks every `shard_count`-th image of each job, beginning with image `shard`."""

    def __init__(
        self, request: Request, manifest: Manifest, shard: int, checkpoint_seconds: float
    ) -> None:
        self._request, self._manifest, self._shard = request, manifest, shard
        self._checkpoint_seconds = checkpoint_seconds
        self._stop = threading.Event()

    def run(self, folder: RunFolder) -> None:
        groups = list(self._groups(folder))
        pending = [(job, cases, part) for job, cases, part in groups if not part.path.exists()]
        total, left = (
            self._manifest.settings.budget * sum(len(cases) for _, cases, _ in some)
            for some in (groups, pending)
        )
        # A log file keeps every refresh, for days.
        seconds = 0.2 if sys.stderr.isatty() else 60
        progress = tqdm(
            total=total,
            initial=total - left,
            unit="query",
            unit_scale=True,
            mininterval=seconds,
            miniters=1,
        )
        with progress, stop_requests() as self._stop:
            for job, cases, part in pending:
                progress.set_description(job.name)
                process.free_programs_if_many()
                self._run_group(job, cases, part, progress)

    def _groups(self, folder: RunFolder) -> Iterator[tuple[Job, list[Case], Part]]:
        settings, size = self._manifest.settings, self._manifest.group_size
        for job in self._manifest.jobs:
            cases = job_cases(job, settings, self._manifest.sources)
            cases = cases[self._shard :: settings.shard_count]
            for index, first in enumerate(range(0, len(cases), size)):
                yield job, cases[first : first + size], folder.part(job, self._shard, index)

    def _run_group(self, job: Job, cases: list[Case], part: Part, progress: tqdm) -> None:
        model = self._request.classifier.model
        arguments = session_arguments(job, self._manifest.settings, self._request.dataset, cases)
        checks, batch_size = Checks(clearance=job.clearance), self._manifest.batch_size
        group = querax.Session(model=model, batch_size=batch_size, check=checks, **arguments).group(
            0, len(cases)
        )
        before = progress.n
        if (checkpoint := part.load_checkpoint()) is not None:
            group.restore(checkpoint)
            # Queries made earlier must not count towards the rate, or the time left.
            progress.initial += group.settled_queries
            progress.n = progress.last_print_n = before + group.settled_queries

        saved_at = time.monotonic()
        while not group.done:
            if self._stop.is_set():
                part.save_checkpoint(group.snapshot())
                raise KeyboardInterrupt
            with self._saving_if_the_host_fails(group, part):
                group.advance()
            progress.update(before + group.settled_queries - progress.n)
            if time.monotonic() - saved_at >= self._checkpoint_seconds:
                part.save_checkpoint(group.snapshot())
                saved_at = time.monotonic()

        result = group.result()
        top_after = np.zeros((len(cases), 0), int)
        if self._manifest.settings.budget > 0:
            with self._saving_if_the_host_fails(group, part):
                top_after = np.concatenate(
                    [
                        top_labels(model, images, len(cases[0].source.top))
                        for images in np.split(
                            result.adversarial, range(batch_size, len(cases), batch_size)
                        )
                    ]
                )
        _save(part, cases, arguments["images"], result, top_after)

    @contextlib.contextmanager
    def _saving_if_the_host_fails(self, group: Group, part: Part) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if not isinstance(self._request.classifier.model, querax.HostModel):
                raise
            part.save_checkpoint(group.snapshot())
            cause = error.__cause__ if isinstance(error.__cause__, Exception) else error
            raise ValueError(f"the model raised {describe(cause)}; {_RESUME}") from error


def _save(
    part: Part, cases: list[Case], sources: np.ndarray, result: querax.Result, top_after: np.ndarray
) -> None:
    # A picture is written only if reading it back gives the very image that was verified.
    levels = np.round(result.adversarial * 255).astype(np.uint8)
    exact = np.all(eight_bit.LEVELS[levels] == result.adversarial, axis=(1, 2, 3))
    has_picture = exact & result.found & result.attacked
    names = [f"{row}.png" if wanted else "" for row, wanted in enumerate(has_picture)]
    # The leading "./" keeps a spreadsheet from taking a file name for a formula.
    rows = pd.DataFrame(
        {
            "image": [f"./{case.source.file}" for case in cases],
            "labels": [format_labels(case.source.labels) for case in cases],
            "targets": [format_labels(case.targets) for case in cases],
            "start": [f"./{case.start.file}" if case.start else "" for case in cases],
            "status": [querax.Status(code).name.lower() for code in result.status],
            "found": result.found,
            "distance": result.distance,
            "queries": result.queries,
            "top_before": [format_labels(case.source.top) for case in cases],
            "top_after": [format_labels(top) for top in top_after.tolist()],
            "png": names,
            **result.diagnostics,
        }
    )
    history = pd.DataFrame(result.history._asdict()).rename(columns={"image": "row"})
    images = {"source": sources, "adversarial": result.adversarial}
    pictures = {
        name: to_png(image) for name, image in zip(names, result.adversarial, strict=True) if name
    }
    part.save(rows, history, images, pictures)
