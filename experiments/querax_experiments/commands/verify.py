"""usage: querax verify RUN... [--model=NAME] [--weights=FILE]

Evaluates every stored success again, and checks its distance, its mask and its PNG.
The exit status is 1 if any of them fails, or if a job has no results yet.
"""

from collections.abc import Iterator
from pathlib import Path

import jax
import numpy as np
from absl import flags
from PIL import Image

from querax import Goal, distances
from querax.answers import Outputs, judge
from querax.levels import LEVELS
from querax_experiments import user_code
from querax_experiments.commands import onnx_flags
from querax_experiments.runs import shortfalls
from querax_experiments.runs.cases import batch_goal
from querax_experiments.runs.classifier import Classifier, is_factory, is_onnx, load_classifier
from querax_experiments.runs.manifest import Job, Manifest
from querax_experiments.runs.store import Part, RunFolder, parse_labels
from querax_experiments.runs.watched import DRAWS, WatchedModel
from querax_models import MODELS
from querax_models.hub import Repository, is_repository


def define_flags(values: flags.FlagValues) -> None:
    about_model = "The model. It may be left out if loading the run's own can run no code."
    flags.DEFINE_string("model", None, about_model, flag_values=values)
    about_weights = "The weights, if they have moved or are a PyTorch file."
    flags.DEFINE_string("weights", None, about_weights, flag_values=values)
    onnx_flags.define(values)


def main(values: flags.FlagValues, arguments: list[str]) -> int:
    if not arguments:
        raise flags.Error("name the run folder: querax verify RUN")
    passed = []
    for folder in (RunFolder(Path(argument)) for argument in arguments):
        manifest = folder.manifest()
        model = WatchedModel(_load(values, manifest, folder.path).model)
        passed += [_verify(model, manifest, job, folder) for job in manifest.jobs]
    return int(not all(passed))


def _load(values: flags.FlagValues, manifest: Manifest, run: Path) -> Classifier:
    """Anyone may have written a run, so only the user names a module or a pickle."""
    settings = manifest.settings
    own, name = settings.model, values.model or settings.model
    onnx = (settings.onnx if is_onnx(name) else {}) | onnx_flags.read(values)
    if name != own:
        return load_classifier(name, values.weights, onnx=onnx)
    if not values.model and (is_factory(own) or (own not in MODELS and _may_run_code(own))):
        raise flags.Error(
            f"{run} names the model {own!r}, and loading it could run code; "
            "if you trust it, name it with --model"
        )
    if not values.weights and not is_factory(own) and _may_run_code(manifest.weights):
        raise flags.Error(
            f"{run} names the weights {manifest.weights!r}, and loading a pickle could run code; "
            "if you trust it, name it with --weights"
        )
    weights = values.weights or manifest.weights
    classifier = load_classifier(own, weights, onnx=onnx, revision=settings.revision)
    if classifier.weights_sha256 != manifest.weights_sha256:
        raise ValueError(f"these are not the weights that {run} was run with")
    return classifier


def _may_run_code(name: str | None) -> bool:
    """Says whether a file, a folder or a hub id has weights in any form but safetensors."""
    if name is None:
        return False
    files = Repository(name).weights() if is_repository(name) else (Path(name),)
    return any(file.is_file() and file.suffix != ".safetensors" for file in files)


def _verify(model: WatchedModel, manifest: Manifest, job: Job, folder: RunFolder) -> bool:
    """Prints the verdict on one job, and returns whether it passes."""
    parts, masked = folder.finished_parts(job), manifest.settings.mask is not None
    if not parts:
        print(f"{folder.path / job.name}: unfinished, with none of its {job.images} images stored")
        return False
    checked = [outcome for part in parts for outcome in _check(model, job, part, masked)]
    faults = [f"{image}: {fault}" for image, fault in checked if fault]
    verdict = f"{len(checked) - len(faults)} of {len(checked)} successes hold"
    if job.is_random:
        verdict += f" in a majority of {DRAWS} new draws of the random model"
    rows = folder.rows(job)
    remarks = list(shortfalls.unevaluated(rows))
    if missing := job.images - len(rows):
        elsewhere = ", or in another shard's folder" * (manifest.settings.shard_count > 1)
        remarks.append(f"{missing} of {job.images} images are unfinished{elsewhere}.")
    print(f"{folder.path / job.name}: {verdict}", *faults, *remarks, sep="\n  ")
    return not faults


def _check(
    model: WatchedModel, job: Job, part: Part, masked: bool
) -> Iterator[tuple[str, str | None]]:
    """Yields each success's name, with what is wrong with it."""
    rows, images = part.rows(), part.images(masked)
    for row in rows[rows.found & (rows.status != "already_adversarial")].itertuples():
        image, source = images["adversarial"][row.Index], LEVELS[images["source"][row.Index]]
        goal = batch_goal(job, [parse_labels(row.labels)], [parse_labels(row.targets)])
        # One image at a time, which is another batch size than the run's.
        draws = model.draws(image[None], job.is_random)[:, 0]
        fooled = _count_fooled(draws, model.kind, goal)
        distance = distances.by_name(job.norm).between(image, source)
        fault = None
        if 2 * fooled <= len(draws):
            fault = (
                f"fools {fooled} of {DRAWS} draws" if job.is_random else "does not meet its goal"
            )
        elif masked and np.any((image != source)[~images["mask"]]):
            fault = "is changed outside the mask"
        elif not np.isclose(distance, row.distance, rtol=1e-4):
            fault = f"is at distance {distance:g}, not {row.distance:g}"
        elif row.png and not _shows(part.path / f"{row.Index}.png", image):
            fault = "has another PNG"
        yield row.image, fault


def _count_fooled(draws: np.ndarray, outputs: Outputs, goal: Goal) -> int:
    goal = jax.tree.map(lambda rows: rows[0], goal)
    return int(jax.vmap(lambda draw: judge(draw, outputs, goal, 0.0).adversarial)(draws).sum())


def _shows(png: Path, image: np.ndarray) -> bool:
    # Pillow goes by a file's content, and hands some formats to other programs.
    with user_code.failing_as(f"cannot read {png}"), Image.open(png, formats=["PNG"]) as picture:
        return np.array_equal(LEVELS[np.atleast_3d(np.asarray(picture))], image)
