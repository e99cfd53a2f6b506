"""usage: querax attack --model=NAME --images=FOLDER --out=RUN [flags]

Attacks every image in a folder and stores the results. Repeat the command to resume,
or with a larger --budget to continue.
"""

import dataclasses
import datetime
import functools
import logging
import math
from pathlib import Path
from typing import Any

import jax
from absl import flags

from querax import inputs
from querax_experiments.catalog import ATTACKS, parse_attack, takes_surrogates
from querax_experiments.commands import usage
from querax_experiments.data import datasets
from querax_experiments.data.classes import Classes, read_class_names
from querax_experiments.data.images import read_mask
from querax_experiments.report import outcomes, remarks, tables
from querax_experiments.runs import runner, shortfalls
from querax_experiments.runs.classifier import load_classifier
from querax_experiments.runs.manifest import Manifest, Settings
from querax_experiments.runs.planning import Request, begin, resume
from querax_experiments.runs.store import RunFolder
from querax_experiments.runs.surrogates import load_surrogate

_GOALS = ("untargeted", "targeted")
_LARGEST = 2**31 - 1
_DEFAULT_ATTACK, _EARLIER_DEFAULT_ATTACK = "auto_l2", "adaptive_gsbak"


def define_flags(values: flags.FlagValues) -> None:
    text, listing, integer, boolean, choice = (
        functools.partial(define, flag_values=values)
        for define in (
            flags.DEFINE_string,
            flags.DEFINE_list,
            functools.partial(flags.DEFINE_integer, upper_bound=_LARGEST),
            flags.DEFINE_boolean,
            flags.DEFINE_enum,
        )
    )
    text("model", None, "A built-in model, a file or hub id of one, or package.module:function.")
    text("weights", None, "A file or hub id for a built-in model. For yours, a file to hash.")
    text("model_name", None, "What reports call the model. The default follows --model.")
    text("class_names", None, "A comma-separated list, or a file with a name on each line.")
    text("image_size", None, "The model's input, as SIDE or HEIGHTxWIDTH.")
    choice("channels", "3", ["1", "3"], "Whether the model takes greyscale or RGB.")
    choice("resize", "squash", ["squash", "crop"], "How images are brought to that size.")
    text("images", None, "A folder of class folders or of unlabelled images, or tfds:NAME/SPLIT.")
    text("labels", None, "A CSV file of image,label rows, or a folder of VOC annotations.")
    text("image_list", None, "A file that names the images to use, one to a line.")
    integer("label_count", None, "Use only images with so many true labels.", lower_bound=1)
    integer("limit", None, "Attack a seeded random sample of this many images.", lower_bound=1)
    choice("sample", "all", ["all", "correct", "balanced"], "Which images --limit draws from.")
    text("out", None, "The run folder.")

    names = ", ".join([*ATTACKS, "package.module:Class"])
    listing("attack", _DEFAULT_ATTACK, f"Any of {names}. Settings follow as :name=value.")
    listing(
        "surrogate",
        [],
        "Public models whose gradients guide the attacks. Each is a built-in NAME, NAME=WEIGHTS, "
        "the hub id of a built-in network, or package.module:function.",
    )
    listing("goal", None, "untargeted (the default), targeted, or both.")
    listing("k", None, "The K of each top-K goal. The default is 1.")
    listing("targets", None, "Target classes. The default is another image's top K.")
    choice("target_choice", "image", ["image", "best", "random", "worst"], "Or how to choose them.")
    integer("targets_per_image", 1, "How many sets of targets each image gets.", lower_bound=1)
    choice("source_set", "labels", ["labels", "top_k"], "The classes that must leave the top K.")
    integer("budget", 5000, "The most queries for each image.", lower_bound=0)
    integer("seed", 0, "The seed of the sample, the targets and the attacks.", lower_bound=0)
    boolean("quantize", False, "Find 8-bit results, which survive being saved as PNG.")
    about_stop = "End an image once a success is within this distance, in the attack's own unit."
    flags.DEFINE_float("stop_at", None, about_stop, flag_values=values)
    text("mask", None, "An image that is light where pixels may change, and dark elsewhere.")

    boolean("incremental", False, "Recompute only what a local change reaches, in a ResNet or VGG.")
    boolean("check", True, "Check the model before the run.")
    integer("batch_size", None, "The most rows in one call of the model.", lower_bound=1)
    integer("width", None, "The most queries of one image in a call.", lower_bound=1)
    integer("checkpoint_seconds", 60, "The time between checkpoints.", lower_bound=0)
    text("shard", None, "INDEX/COUNT, from 0: do one share of the run, as in a job array.")
    boolean("distributed", False, "Take the shard from jax.distributed.")
    text("coordinator", None, "HOST:PORT of process 0, where JAX cannot detect the cluster.")


def main(values: flags.FlagValues, arguments: list[str]) -> int:
    usage.require(values, arguments, "model", "images", "out")
    folder = RunFolder(Path(values.out))
    execute(values, folder, *find_shard(values))
    plan = folder.plan()
    stored = [(job, rows) for job in plan.jobs if len(rows := folder.rows(job))]
    has_verdict = [shortfalls.evaluated(rows).any() for _, rows in stored]
    if any(has_verdict):
        print(remarks.summary_with_remarks(outcomes.read_runs([folder])))
    print(
        f"\nStored in {folder.path}. For curves and a gallery: querax report {folder.path}",
        flush=True,
    )
    for file in plan.unanswered:
        logging.warning("%s was not evaluated: the model gave it no usable answer", file)
    for job, rows in stored:
        for remark in (*shortfalls.unevaluated(rows), *shortfalls.unrepeatable(job, rows)):
            logging.warning("%s: %s", job.name, remark)
    return int(not all(has_verdict))


def execute(values: flags.FlagValues, folder: RunFolder, shard: int, shard_count: int) -> None:
    """Plans the run, unless `folder` holds it already, and finishes one shard of it."""
    request = _request(values, shard_count)
    with folder.writing(shard):
        with folder.planning():
            stored = folder.plan() if folder.exists else None
            if stored and not values["attack"].present:
                request = _with_default_of(stored, request, values.attack[1:])
            plan = resume(request, stored, folder.path) if stored else begin(request)
            groups = runner.unfinished_groups(plan, folder, shard)
            if groups or plan != stored:  # A finished run stays as it is, in any format.
                folder.save_plan(plan)
        print(tables.describe_run(plan), *_surrogates_used(plan), sep="\n", flush=True)
        runner.finish(request, plan, groups, values.checkpoint_seconds)


def _surrogates_used(plan: Manifest) -> list[str]:
    guided = {job.attack: job.surrogates for job in plan.jobs if job.surrogates}
    return [f"{attack} uses surrogates: {', '.join(names)}." for attack, names in guided.items()]


def _with_default_of(stored: Manifest, request: Request, added: list[str]) -> Request:
    """Lets a command without --attack mean what it did when its run began."""
    attacks = _distinct("attack", [_EARLIER_DEFAULT_ATTACK, *added])
    if stored.settings.attack != attacks:
        return request
    settings = dataclasses.replace(request.settings, attack=attacks)
    return dataclasses.replace(request, settings=settings)


def find_shard(values: flags.FlagValues) -> tuple[int, int]:
    """Returns this process's shard, and their count."""
    index, _, count = (values.shard or "0/1").partition("/")
    if not (index.isdecimal() and count.isdecimal() and int(index) < int(count)):
        raise flags.Error(f"--shard must be INDEX/COUNT with INDEX below COUNT, not {values.shard}")
    if not (values.distributed or values.coordinator):
        return int(index), int(count)
    # Hosts exchange nothing, so no collectives are set up, and a fast one may wait for days.
    jax.config.update("jax_cpu_collectives_implementation", None)
    patience = int(datetime.timedelta(days=20).total_seconds())
    if values.coordinator:
        jax.distributed.initialize(
            values.coordinator,
            num_processes=int(count),
            process_id=int(index),
            cluster_detection_method="deactivate",
            shutdown_timeout_seconds=patience,
        )
    else:
        jax.distributed.initialize(shutdown_timeout_seconds=patience)
    return jax.process_index(), jax.process_count()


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
    if values.stop_at is not None and not 0 <= values.stop_at < math.inf:
        raise flags.Error(f"--stop_at takes a distance from 0, not {values.stop_at}")
    return attacks, goals, ks


def _request(values: flags.FlagValues, shard_count: int) -> Request:
    attacks, goals, ks = sweep(values)
    dataset = datasets.open_dataset(values.images)

    classifier = load_classifier(values.model, values.weights, values.incremental)
    classifier = dataclasses.replace(classifier, name=values.model_name or classifier.name)
    surrogates = [load_surrogate(text) for text in dict.fromkeys(values.surrogate)]
    classes = classifier.classes
    if values.class_names:
        classes = Classes(read_class_names(values.class_names))
    if not (given_size := values.image_size or classifier.image_size):
        raise flags.Error("--image_size is required for your own model")
    sides = _positive_integers("image_size", str(given_size).lower().split("x", 1))
    size = [sides[0], sides[-1]]
    inputs.require_image_shape("--image_size", (*size, int(values.channels)))
    mask = read_mask(Path(values.mask), size, values.resize) if values.mask else None
    parsed: dict[str, Any] = {
        "attack": attacks,
        "goal": goals,
        "k": ks,
        "targets": [classes.label(name) for name in values.targets or []],
        "image_size": size,
        "channels": int(values.channels),
        "class_names": list(classes.names),
        "shard_count": shard_count,
        "mask": datasets.file_sha256(Path(values.mask)) if values.mask else None,
        "surrogate": [surrogate.identity for surrogate in surrogates],
        "precision": "highest",
    }
    plain = [field.name for field in dataclasses.fields(Settings) if field.name not in parsed]
    settings = Settings(**parsed, **{name: getattr(values, name) for name in plain})
    labels = datasets.listed_in(dataset.labels(classes, values.labels), values.image_list)
    if values.label_count:
        labels = {file: own for file, own in labels.items() if len(own) == values.label_count}
        if not labels:
            raise ValueError(f"no image has exactly {values.label_count} true labels")
    options = values.batch_size, values.width, values.check, mask
    return Request(settings, classifier, surrogates, dataset, labels, *options)


def _distinct(name: str, items: list[str]) -> list[str]:
    if not items:
        raise flags.Error(f"--{name} is empty")
    return list(dict.fromkeys(items))


def _positive_integers(name: str, items: list[str]) -> list[int]:
    if not all(item.isdecimal() and 0 < int(item) <= _LARGEST for item in items):
        raise flags.Error(f"--{name} takes whole numbers from 1, not {','.join(items)}")
    return [int(item) for item in items]
