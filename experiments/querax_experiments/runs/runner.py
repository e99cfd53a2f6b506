"""Works through one shard of a run, group by group, from wherever it last stopped."""

import sys

import numpy as np
import pandas as pd
from tqdm import tqdm

import querax
from querax.checks import Checks
from querax_experiments.runs import resuming
from querax_experiments.runs.cases import Case, in_groups, job_cases
from querax_experiments.runs.manifest import Job, Manifest
from querax_experiments.runs.planning import Request
from querax_experiments.runs.store import Part, RunFolder, format_labels
from querax_experiments.runs.watched import WatchedModel

Group = tuple[Job, list[Case], Part]  # Cases that are attacked together, and where they are stored.


def unfinished_groups(plan: Manifest, folder: RunFolder, shard: int) -> list[Group]:
    """Returns what is left of a shard: every `shard_count`-th case, from case `shard` on."""
    settings, groups = plan.settings, []
    for job in plan.jobs:
        cases = job_cases(job, settings, plan.sources)[shard :: settings.shard_count]
        for index, group in enumerate(in_groups(cases, plan.group_size)):
            if not (part := folder.part(job, shard, index)).is_finished(settings.budget):
                groups.append((job, group, part))
    return groups


def finish(request: Request, plan: Manifest, groups: list[Group], seconds: float) -> None:
    """Attacks the groups and stores their results, with a checkpoint every so many seconds."""
    total = plan.settings.budget * sum(len(cases) for _, cases, _ in groups)
    # A log file keeps every refresh, for days.
    interval = 0.2 if sys.stderr.isatty() else 60
    bar = tqdm(total=total, unit="query", unit_scale=True, mininterval=interval, miniters=1)
    with bar:
        for job, cases, part in groups:
            bar.set_description(job.name)
            checks = Checks(clearance=job.clearance, blur=job.blur, is_random=job.is_random)
            checkpoint = part.load_checkpoint()
            model = request.watched.for_attack(is_white_box=job.access == "gradients")
            session = request.session(
                model, plan, job, cases, check=checks, checkpoint=checkpoint, keep_searches=True
            )
            result = _attack(session, request.watched, part, bar, seconds)
            rows = _rows(request, plan, cases, result)
            part.save(rows, request.pixels([case.source for case in cases]), result, request.mask)


def _attack(
    session: querax.Session, model: WatchedModel, part: Part, bar: tqdm, seconds: float
) -> querax.Result:
    """Finishes a session, and leaves a checkpoint of its end, so that no failure costs a query."""
    # The bar counts only the queries of this command, so that the time left is right.
    bar.total -= session.settled_queries
    offset = bar.n - session.settled_queries

    def save() -> None:
        part.save_checkpoint(session.checkpoint())

    def rescue() -> bool:
        """A session that waits for its model is between two queries, as when the model raises."""
        if is_waiting := model.is_answering:
            save()
        return is_waiting

    def progress(settled_queries: int) -> None:
        bar.update(offset + settled_queries - bar.n)
        pause(save)

    with resuming.checkpointing(seconds, rescue) as pause:
        try:
            result = session.finish(progress)
        except querax.Interrupted as error:
            save()
            raise ValueError(f"{error}; the same command resumes the run") from error
        save()
    return result


def _rows(
    request: Request, plan: Manifest, cases: list[Case], result: querax.Result
) -> pd.DataFrame:
    batches = np.split(result.adversarial, range(plan.batch_size, len(cases), plan.batch_size))
    rankings = [each for b in batches for each in request.watched.rankings(b, plan.is_random)]
    count = max(len(source.top) for source in plan.sources)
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
            "confirming_queries": result.confirming_queries,
            "top_before": [format_labels(case.source.top) for case in cases],
            "top_after": [format_labels(ranking[:count]) for ranking in rankings],
        }
    )
    return rows.drop(columns="confirming_queries") if plan.settings.precision == "highest" else rows
