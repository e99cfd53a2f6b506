"""usage: querax verify RUN... [--model=NAME] [--weights=FILE]

Evaluates every stored success again, and checks its distance and its PNG.
The exit status is 1 if any of them fails.
"""

from collections.abc import Iterator
from pathlib import Path

import jax
import numpy as np
from absl import flags

from querax import distances
from querax.answers import judge
from querax.levels import LEVELS
from querax.models import Model
from querax_experiments.data.images import read_image
from querax_experiments.runs.cases import batch_goal
from querax_experiments.runs.classifier import load_classifier, outputs_for
from querax_experiments.runs.manifest import Job
from querax_experiments.runs.store import Part, RunFolder, parse_labels


def define_flags(values: flags.FlagValues) -> None:
    flags.DEFINE_string("model", None, "The model, if not the run's own.", flag_values=values)
    flags.DEFINE_string("weights", None, "The weights, if they have moved.", flag_values=values)


def main(values: flags.FlagValues, arguments: list[str]) -> int:
    if not arguments:
        raise flags.Error("name the run folder: querax verify RUN")
    failures = 0
    for folder in (RunFolder(Path(argument)) for argument in arguments):
        manifest = folder.manifest()
        weights = values.weights or (None if values.model else manifest.weights)
        classifier = load_classifier(values.model or manifest.settings.model, weights)
        if not values.model and classifier.weights_sha256 != manifest.weights_sha256:
            raise ValueError(f"these are not the weights that {folder.path} was run with")
        for job in manifest.jobs:
            checked = [
                outcome
                for part in folder.finished_parts(job)
                for outcome in _check(classifier.model, job, part)
            ]
            faults = [f"  {image}: {fault}" for image, fault in checked if fault]
            held = f"{len(checked) - len(faults)} of {len(checked)} successes hold"
            print(f"{folder.path / job.name}: {held}", *faults, sep="\n")
            failures += len(faults)
    return int(failures > 0)


def _check(model: Model, job: Job, part: Part) -> Iterator[tuple[str, str | None]]:
    """Yields each success's name, with what is wrong with it."""
    rows, images = part.rows(), part.images()
    for row in rows[rows.found & (rows.status != "already_adversarial")].itertuples():
        image, source = images["adversarial"][row.Index], images["source"][row.Index]
        goal = batch_goal(job, [parse_labels(row.labels)], [parse_labels(row.targets)])
        # One image at a time, which is another batch size than the run's.
        output = jax.numpy.asarray(outputs_for(model, image[None])[0])
        verdict = judge(output, model.outputs, jax.tree.map(lambda rows: rows[0], goal), 0.0)
        distance = distances.by_name(job.norm).between(image, LEVELS[source])
        fault = None
        if not verdict.adversarial:
            fault = "does not meet its goal"
        elif not np.isclose(distance, row.distance, rtol=1e-4):
            fault = f"is at distance {distance:g}, not {row.distance:g}"
        elif row.png:
            picture = read_image(part.path / row.png, image.shape)
            fault = None if np.array_equal(LEVELS[picture], image) else "has another PNG"
        yield row.image, fault
