"""Tells apart different models that runs call by the same name."""

import collections
from collections.abc import Sequence

import numpy as np

from querax.checks import differ
from querax_experiments.runs.manifest import Manifest

# Rounding on another device can swap labels that nearly tie.
_MOST_SWAPPED_LABELS = 0.05


def model_names(manifests: Sequence[Manifest]) -> list[str]:
    """Returns a name for each run's model. Different models of one name are numbered."""
    models: list[list[Manifest]] = []  # The runs of each model.
    indices = []
    for manifest in manifests:
        fits = [all(_may_be_same(manifest, other) for other in runs) for runs in models]
        if not any(fits):
            models.append([])
        indices.append([*fits, True].index(True))
        models[indices[-1]].append(manifest)
    names = [runs[0].model_name for runs in models]
    counts = collections.Counter(names)
    numbered = [
        f"{name} #{names[: index + 1].count(name)}" if counts[name] > 1 else name
        for index, name in enumerate(names)
    ]
    return [numbered[index] for index in indices]


def _share_a_name(first: Manifest, second: Manifest) -> bool:
    """A run that stored no name goes by its `--model` alone, without the name of its weights."""
    is_nameless = any(
        run.weights and run.model_name == run.settings.model for run in (first, second)
    )
    if is_nameless:
        return first.settings.model == second.settings.model
    return first.model_name == second.model_name


def _may_be_same(first: Manifest, second: Manifest) -> bool:
    """A host model hides its weights, so its answers to the same images are compared too."""
    runs = first, second
    if not _share_a_name(first, second):
        return False
    if (
        len({(m.weights_sha256, m.settings.image_shape, m.settings.preprocessing) for m in runs})
        > 1
    ):
        return False
    if any(job.is_random for job in first.jobs + second.jobs):
        return True
    return not (_outputs_differ(first, second) or _labels_differ(first, second))


def _outputs_differ(first: Manifest, second: Manifest) -> bool:
    one, other = (np.array(manifest.fingerprint, float) for manifest in (first, second))
    is_same_image = first.sources[0].sha256 == second.sources[0].sha256
    return one.shape != other.shape or (is_same_image and bool(differ(one, other, 1e-2)))


def _labels_differ(first: Manifest, second: Manifest) -> bool:
    tops = {source.sha256: source.top for source in first.sources}
    swapped = [
        one != other
        for source in second.sources
        for one, other in zip(tops.get(source.sha256, []), source.top, strict=False)
    ]
    return sum(swapped) > _MOST_SWAPPED_LABELS * len(swapped)
