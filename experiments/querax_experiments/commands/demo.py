"""usage: querax demo [--budget=N] [--out=FILE]

Attacks a photograph on a pretrained ResNet-18, from scores, from scores with a surrogate
model, and from labels alone.
"""

import math
from pathlib import Path

import jax
import matplotlib
import numpy as np
from absl import flags
from matplotlib import cbook
from matplotlib.figure import Figure
from tqdm import tqdm

import querax
import querax_models
from gsbak_jax import AdaptiveGSBAK
from querax.levels import LEVELS
from querax_experiments.data.classes import short_name
from querax_experiments.data.images import read_image
from querax_experiments.report import curves, gallery
from querax_experiments.runs.classifier import load_classifier, top_labels
from sparseevo_jax import AdaptiveSparseEvo


def define_flags(values: flags.FlagValues) -> None:
    flags.DEFINE_integer(
        "budget",
        600,
        "Queries for an attack; a quarter with a surrogate.",
        lower_bound=1,
        flag_values=values,
    )
    flags.DEFINE_string("out", "querax-demo.png", "The picture to write.", flag_values=values)


def main(values: flags.FlagValues, arguments: list[str]) -> int:
    if arguments:
        raise flags.Error(f"unexpected argument {arguments[0]!r}; the demo needs none")
    out = Path(values.out)
    out.parent.mkdir(parents=True, exist_ok=True)
    classifier = load_classifier("resnet18", None)
    model = classifier.model
    photograph = Path(str(cbook.get_sample_data("grace_hopper.jpg", asfileobj=False)))
    source = LEVELS[read_image(photograph, (224, 224, 3))]

    def classify(image: np.ndarray) -> tuple[int, str]:
        label = int(top_labels(model, image[None], 1)[0, 0])
        return label, short_name(classifier.classes.names, label)

    label, name = classify(source)
    print(f'ResNet-18 labels the photograph "{name}".', flush=True)
    goal, key = querax.untargeted([label]), jax.random.key(0)
    guided = AdaptiveGSBAK(surrogate=querax_models.load("vit_tiny"))
    runs: dict[str, tuple[querax.Attack, int]] = {
        "from scores": (AdaptiveGSBAK(), values.budget),
        "with a surrogate": (guided, math.ceil(values.budget / 4)),
        "from labels": (AdaptiveSparseEvo(), values.budget),
    }
    panels = []
    for knowledge, (attack, budget) in runs.items():
        title = f"{type(attack).__name__}, {knowledge}"
        with tqdm(total=budget, desc=title, unit="query", leave=False, disable=None) as bar:
            session = querax.Session(attack, model, source[None], goal, key=key, budget=budget)
            result = session.finish(lambda queries: bar.update(queries - bar.n))
        image, outcome = result.adversarial[0], "nothing found"
        if result.found[0]:
            distance = gallery.describe_distance(attack.distance.name, result.distance[0])
            outcome = f'"{classify(image)[1]}", {distance}'
        print(f"{title}: {outcome}, {result.queries[0]} queries.", flush=True)
        title += f"\n{result.queries[0]} queries"
        difference = gallery.magnified_difference(attack.distance.name, source, image)
        panels += [(source, f'source\n"{name}"'), (image, f"{title}\n{outcome}"), difference]

    with matplotlib.rc_context(curves.STYLE):
        figure = Figure(figsize=(9, 10.5))
        for axes, (picture, caption) in zip(
            figure.subplots(len(runs), 3).flat, panels, strict=True
        ):
            axes.imshow(np.clip(picture, 0, 1), interpolation="nearest")
            axes.set_title(caption)
            axes.set_axis_off()
        figure.savefig(out)
    print(f"Wrote {out}.")
    return 0
