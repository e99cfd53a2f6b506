"""usage: querax attack --model=NAME --images=FOLDER --out=RUN [flags]

Attacks every image in a folder and stores the results. Repeat the command to resume,
or with a larger --budget to continue.
"""

import functools
import logging
from pathlib import Path
from typing import get_args

from absl import flags

from querax.precision import Precision
from querax_experiments.catalog import ATTACKS
from querax_experiments.commands import onnx_flags, usage
from querax_experiments.commands.request import LARGEST, read_request, sweep
from querax_experiments.commands.shards import find_shard
from querax_experiments.data.images import RESIZES
from querax_experiments.report import outcomes, remarks, tables
from querax_experiments.runs import runner, shortfalls
from querax_experiments.runs.manifest import Manifest
from querax_experiments.runs.planning import begin, resume
from querax_experiments.runs.store import RunFolder

__all__ = ["define_flags", "execute", "find_shard", "main", "sweep"]


def define_flags(values: flags.FlagValues) -> None:
    text, listing, integer, boolean, choice = (
        functools.partial(define, flag_values=values)
        for define in (
            flags.DEFINE_string,
            flags.DEFINE_list,
            functools.partial(flags.DEFINE_integer, upper_bound=LARGEST),
            flags.DEFINE_boolean,
            flags.DEFINE_enum,
        )
    )
    text(
        "model",
        None,
        "A built-in model or a file of its weights, the hub id or folder of a timm or "
        "Transformers model, an .onnx file, or package.module:function.",
    )
    text("weights", None, "A file or hub id for a built-in model. For yours, a file to hash.")
    text("model_name", None, "What reports call the model. The default follows --model.")
    text("class_names", None, "imagenet, a comma-separated list, or a file with one on each line.")
    onnx_flags.define(values)
    text("image_size", None, "The model's input, as SIDE or HEIGHTxWIDTH.")
    choice("channels", None, ["1", "3"], "Greyscale or RGB. The default is the model's own, or 3.")
    choice("resize", None, ["own", *RESIZES], "How images get that size. The default is own.")
    text("images", None, "A folder of class folders or of unlabelled images, or tfds:NAME/SPLIT.")
    text("labels", None, "A CSV file of image,label rows, or a folder of VOC annotations.")
    text("image_list", None, "A file that names the images to use, one to a line.")
    integer("label_count", None, "Use only images with so many true labels.", lower_bound=1)
    integer("limit", None, "Attack a seeded random sample of this many images.", lower_bound=1)
    choice("sample", "all", ["all", "correct", "balanced"], "Which images --limit draws from.")
    text("out", None, "The run folder.")

    names = ", ".join([*ATTACKS, "package.module:Class"])
    listing("attack", "auto_l2", f"Any of {names}. Settings follow as :name=value.")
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
    text("stop_at", None, "End an image once a success is within this distance, such as 4/255.")
    text("mask", None, "An image that is light where pixels may change, and dark elsewhere.")

    choice(
        "precision",
        None,
        get_args(Precision),
        "fast searches a JAX model in reduced precision, and confirms each result in full "
        "precision. The default, auto, does so where it pays.",
    )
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
    request = read_request(values, shard_count, folder.plan().settings if folder.exists else None)
    with folder.writing(shard):
        with folder.planning():
            stored = folder.plan() if folder.exists else None
            plan = resume(request, stored, folder.path) if stored else begin(request)
            groups = runner.unfinished_groups(plan, folder, shard)
            if groups or plan != stored:  # A finished run stays as it is, in any format.
                folder.save_plan(plan)
        print(tables.describe_run(plan), *_surrogates_used(plan), sep="\n", flush=True)
        runner.finish(request, plan, groups, values.checkpoint_seconds)


def _surrogates_used(plan: Manifest) -> list[str]:
    guided = {job.attack: job.surrogates for job in plan.jobs if job.surrogates}
    return [f"{attack} uses surrogates: {', '.join(names)}." for attack, names in guided.items()]
