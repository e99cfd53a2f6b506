"""usage: querax train --model=NAME --images=FOLDER --out=FILE.safetensors [flags]

Trains or fine-tunes a classifier. Repeat the command to resume.
The defaults of the numbers below depend on the model.
"""

import dataclasses
import functools
import math
from pathlib import Path

from absl import flags

import querax_models
from querax import inputs
from querax_experiments.commands import usage
from querax_experiments.data import datasets
from querax_experiments.data.classes import Classes
from querax_experiments.runs.trainer import Examples, Trainer, revision_of
from querax_models.training import RECIPES

_FINE_TUNED_FROM = {"voc_inception_v3": "inception_v3"}
_NUMBERS = ("learning_rate", "weight_decay", "adversarial_radius")
_COUNTS = ("epochs", "batch_size", "adversarial_steps")


def define_flags(values: flags.FlagValues) -> None:
    text, integer, number = (
        functools.partial(define, flag_values=values)
        for define in (
            flags.DEFINE_string,
            functools.partial(flags.DEFINE_integer, lower_bound=1, upper_bound=10**6),
            functools.partial(flags.DEFINE_float, lower_bound=0),
        )
    )
    flags.DEFINE_enum("model", None, list(RECIPES), "What to train.", flag_values=values)
    text("out", None, "The checkpoint, which `--weights` and `load` read.")
    for prefix, role in (("", "training"), ("test_", "test")):
        text(f"{prefix}images", None, f"The {role} images: a folder, or tfds:NAME/SPLIT.")
        text(f"{prefix}labels", None, "Their CSV file, or their folder of VOC annotations.")
        text(f"{prefix}image_list", None, "A file that names the ones to use, one to a line.")
    text("initial_weights", None, "A file or hub id to fine-tune. For VOC, ImageNet's by default.")
    integer("image_size", None, "The side to which images are squashed.")
    integer("epochs", None, "Passes over the images.")
    integer("batch_size", None, "Images in a step.")
    number("learning_rate", None, "The highest learning rate.")
    number("weight_decay", None, "The weight decay.")
    number("adversarial_radius", None, "Trains on L-inf PGD within so many 255ths, such as 8.")
    integer("adversarial_steps", None, "The steps of that PGD.")
    integer("seed", 0, "The seed of the weights and the batches.", lower_bound=0)
    integer("checkpoint_seconds", 60, "The time between checkpoints.", lower_bound=0)


def main(values: flags.FlagValues, arguments: list[str]) -> int:
    usage.require(values, arguments, "model", "images", "out")
    if Path(values.out).suffix != ".safetensors":
        raise flags.Error("--out must end in .safetensors")
    given = {name: getattr(values, name) for name in _NUMBERS + _COUNTS if values[name].present}
    for name, value in given.items():
        if not math.isfinite(value):
            raise flags.Error(f"--{name} must be finite")
    recipe = dataclasses.replace(RECIPES[values.model], **given)
    card = querax_models.card(values.model)
    side = values.image_size or card.image_size
    inputs.require_image_shape("--image_size", (side, side, 3))

    revision = revision_of(Path(values.out))

    def read(prefix: str) -> Examples:
        dataset = datasets.open_dataset(getattr(values, f"{prefix}images"), revision)
        labels, listing = (values[prefix + name].value for name in ("labels", "image_list"))
        labelled = dataset.select(Classes(card.class_names), labels, listing)
        if not recipe.multi_label and any(len(own) > 1 for own in labelled.values()):
            raise ValueError(f"{values.model} takes one label for each image")
        return Examples(dataset, labelled, side, len(card.class_names))

    examples, tests = read(""), read("test_") if values.test_images else None
    initial = None
    if values.initial_weights or values.model in _FINE_TUNED_FROM:
        parent = _FINE_TUNED_FROM.get(values.model, values.model)
        initial = querax_models.weights_file(parent, values.initial_weights)
    identity = {
        "revision": revision,
        "image_size": side,
        "images": examples.sha256,
        "initial_weights": initial and datasets.file_sha256(initial),
    }
    trainer = Trainer(recipe, values.seed, identity, examples, tests, Path(values.out))
    trainer.run(initial, values.checkpoint_seconds)
    print(f"Trained. Attack it with --model={values.model} --weights={values.out}")
    return 0
