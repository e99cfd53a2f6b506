"""Writes run folders with given results, which is far quicker than attacking."""

import dataclasses
import hashlib
from math import inf

import numpy as np
import pandas as pd

from querax_experiments.report import best, outcomes
from querax_experiments.runs.manifest import Job, Manifest, Settings, Source
from querax_experiments.runs.store import RunFolder

SETTINGS = Settings(
    "net", [], ["untargeted"], [1], [], 100, 0, False, None, [224, 224], 3, "squash", [], 1
)
ACCESS = {"cgba": "labels", "fmn": "gradients"}


def write(root, attack, results, *, name=None, columns=None, top=(0, 1), **changes):
    """Stores a run in `root`. `changes` are fields of its settings, job, sources or manifest.

    `results` has a distance, or a status and a distance, for each image. Each is found
    with the last query. Images whose names begin with the same letter have the same content.
    """

    def changed(record):
        own = {field.name for field in dataclasses.fields(record)} & set(changes)
        return dataclasses.replace(record, **{field: changes[field] for field in own})

    ends = [end if isinstance(end, tuple) else ("budget_spent", end) for end in results.values()]
    status, distance = map(np.array, zip(*ends, strict=True))
    settings, count = changed(SETTINGS), len(results)
    job = Job("job", attack, {}, "l2", "untargeted", 1, count, checked=True)
    job = changed(dataclasses.replace(job, access=ACCESS.get(attack, "scores")))
    sources = []
    for file, own in zip(results, status, strict=True):
        digest = hashlib.sha256(file[0].encode()).hexdigest()
        ranking = list(top[::-1] if own == "already_adversarial" else top)
        sources.append(changed(Source(file, digest, [0], False, ranking, True)))
    manifest = Manifest(settings, None, None, "", [1.0, 0.0], 4, None, 4, {}, [job], sources, [])
    folder = RunFolder(root / (name or attack))
    (part := folder.part(job, 0, 0).path).mkdir(parents=True)
    folder.save_plan(changed(manifest))

    rows = {"image": [f"./{file}" for file in results], "labels": "0", "targets": "", "start": ""}
    rows |= {"status": status, "found": distance < inf, "distance": distance}
    rows |= {"queries": np.where(status == "already_adversarial", 1, settings.budget)}
    rows |= {"confirming_queries": 0, "top_before": "0", "top_after": "1", "png": ""}
    rows = pd.DataFrame(rows | (columns or {}))
    rows.to_csv(part / "rows.csv", index=False)
    history = rows.loc[rows.found, ["queries", "distance"]]
    history.to_csv(part / "history.csv", index_label="row")
    # The pictures are small whatever the settings say, and one value shows the distance.
    source = np.zeros((count, 4, 4, 3), np.uint8)
    adversarial = source.astype(np.float32)
    adversarial[:, 0, 0, 0] = np.tanh(distance)
    np.savez(part / "images.npz", source=source, adversarial=adversarial)
    return folder


def tasks(*folders):
    return best.headed_tasks(outcomes.read_runs(folders))


def group(*folders):
    (only,) = tasks(*folders).values()
    return only
