"""Checks the flags of `querax attack`, and loads what they name."""

import dataclasses
import math
from pathlib import Path
from typing import Any

from absl import flags

from querax import HostModel, inputs
from querax_experiments.catalog import ATTACKS, parse_attack, takes_surrogates
from querax_experiments.commands import onnx_flags, usage
from querax_experiments.data import datasets
from querax_experiments.data.classes import read_classes
from querax_experiments.data.images import RESIZES, REVISION, read_mask
from querax_experiments.runs.classifier import Classifier, load_classifier
from querax_experiments.runs.manifest import Settings
from querax_experiments.runs.planning import Request
from querax_experiments.runs.surrogates import load_surrogate

LARGEST = 2**31 - 1

_GOALS = ("untargeted", "targeted")
_EARLIER_DEFAULT_ATTACK = "adaptive_gsbak"


def sweep(values: flags.FlagValues) -> tuple[list[str], list[str], list[int]]:
    """Returns the attacks, goals and Ks, and raises if the flags do not fit together."""
    attacks = _distinct("attack", values.attack)
    are_guided = [takes_surrogates(parse_attack(attack)) for attack in attacks]
    if values.surrogate and not any(are_guided):
        takers = ", ".join(name for name, kind in ATTACKS.items() if takes_surrogates(kind))
        raise flags.Error(f"--surrogate needs an attack that takes one, such as {takers}")
    chooses_targets = values.target_choice != "image" or values.targets_per_image > 1
    goals = _distinct("goal", values.goal or [_GOALS[bool(values.targets) or chooses_targets]])
    if not set(goals) <= set(_GOALS):
        raise flags.Error(f"--goal must be untargeted, targeted or both, not {','.join(goals)}")
    ks = _positive_integers("k", _distinct("k", values.k or [str(len(values.targets or "1"))]))
    if values.targets and (goals != ["targeted"] or ks != [len(values.targets)]):
        raise flags.Error("--targets needs --goal=targeted, and --k equal to their number")
    if chooses_targets and (values.targets or "targeted" not in goals):
        raise flags.Error(
            "--target_choice and --targets_per_image need --goal=targeted, without --targets"
        )
    if values.sample == "balanced" and values.limit is None:
        raise flags.Error("--sample=balanced needs --limit")
    _stop_at(values)
    return attacks, goals, ks


def read_request(values: flags.FlagValues, shard_count: int, begun: Settings | None) -> Request:
    """A flag that is left out means what it did when the run was `begun`, if it has been."""
    attacks, goals, ks = sweep(values)
    earlier_default = _distinct("attack", [_EARLIER_DEFAULT_ATTACK, *attacks[1:]])
    if begun and not values["attack"].present and begun.attack == earlier_default:
        attacks = earlier_default
    revision, onnx = begun.revision if begun else REVISION, onnx_flags.read(values)
    dataset = datasets.open_dataset(values.images, revision)
    classifier = load_classifier(values.model, values.weights, values.incremental, onnx, revision)
    classifier = dataclasses.replace(classifier, name=values.model_name or classifier.name)
    surrogates = [load_surrogate(text) for text in dict.fromkeys(values.surrogate)]
    classes = read_classes(values.class_names) if values.class_names else classifier.classes
    *size, channels = _image_shape(values, classifier)
    preprocessing = RESIZES.get(values.resize, classifier.preprocessing)
    if begun and not values.resize:
        preprocessing = begun.preprocessing
    mask = read_mask(Path(values.mask), size, preprocessing, revision) if values.mask else None
    takes_8_bit = isinstance(classifier.model, HostModel) and classifier.model.takes_8_bit
    parsed: dict[str, Any] = {
        "attack": attacks,
        "goal": goals,
        "k": ks,
        "targets": [classes.label(name) for name in values.targets or []],
        "quantize": values.quantize or takes_8_bit,
        "image_size": size,
        "channels": channels,
        **dataclasses.asdict(preprocessing),
        "class_names": list(classes.names),
        "shard_count": shard_count,
        "stop_at": _stop_at(values),
        "mask": datasets.file_sha256(Path(values.mask)) if values.mask else None,
        "surrogate": [surrogate.identity for surrogate in surrogates],
        "precision": values.precision or (begun.precision if begun else "auto"),
        "onnx": onnx,
        "revision": revision,
    }
    plain = [field.name for field in dataclasses.fields(Settings) if field.name not in parsed]
    settings = Settings(**parsed, **{name: getattr(values, name) for name in plain})
    labels = dataset.select(classes, values.labels, values.image_list)
    if values.label_count:
        labels = {file: own for file, own in labels.items() if len(own) == values.label_count}
        if not labels:
            raise ValueError(f"no image has exactly {values.label_count} true labels")
    options = values.batch_size, values.width, values.check, mask
    return Request(settings, classifier, surrogates, dataset, labels, *options)


def _image_shape(values: flags.FlagValues, classifier: Classifier) -> tuple[int, int, int]:
    height, width, channels = classifier.input_shape
    if values.image_size:
        sides = _positive_integers("image_size", values.image_size.lower().split("x", 1))
        height, width = sides[0], sides[-1]
    if height is None or width is None:
        raise flags.Error("--image_size is required for a model that does not declare its own")
    if (channels := int(values.channels or channels)) not in (1, 3):
        raise ValueError(f"the model takes {channels} channels, and files are read as 1 or 3")
    inputs.require_image_shape("--image_size", (height, width, channels))
    return height, width, channels


def _stop_at(values: flags.FlagValues) -> float | None:
    distance = usage.number("stop_at", values.stop_at) if values.stop_at else None
    if distance is not None and not 0 <= distance < math.inf:
        raise flags.Error(f"--stop_at takes a distance from 0, not {values.stop_at}")
    return distance


def _distinct(name: str, items: list[str]) -> list[str]:
    if not items:
        raise flags.Error(f"--{name} is empty")
    return list(dict.fromkeys(items))


def _positive_integers(name: str, items: list[str]) -> list[int]:
    if not all(item.isdecimal() and 0 < int(item) <= LARGEST for item in items):
        raise flags.Error(f"--{name} takes whole numbers from 1, not {','.join(items)}")
    return [int(item) for item in items]
