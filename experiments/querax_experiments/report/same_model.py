"""Tells apart different models that runs call by the same name."""

from collections.abc import Sequence

import numpy as np

from querax.checks import differ
from querax_experiments.runs.manifest import Manifest

# Rounding on another device can swap labels that nearly tie.
_MOST_SWAPPED_LABELS = 0.05


def model_names(manifests: Sequence[Manifest]) -> list[str]:
    """Returns a name for each run's model. Different models of one name are numbered."""
    models: dict[str, list[list[Manifest]]] = {}  # For each name, the runs of each model.
    numbered = []
    for manifest in manifests:
        namesakes = models.setdefault(manifest.settings.model, [])
        fits = [all(_may_be_same(manifest, other) for other in runs) for runs in namesakes]
        if not any(fits):
            namesakes.append([])
        index = [*fits, True].index(True)
        namesakes[index].append(manifest)
        numbered.append((manifest.settings.model, index + 1))
    return [f"{name} #{number}" if len(models[name]) > 1 else name for name, number in numbered]


def _may_be_same(first: Manifest, second: Manifest) -> bool:
    """A host model hides its weights, so its answers to the same images are compared too."""
    runs = first, second
    if len({(m.weights_sha256, m.settings.image_shape, m.settings.resize) for m in runs}) > 1:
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
