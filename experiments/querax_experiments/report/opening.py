"""The sentences that open a report, and say how robust its models are."""

import itertools
import math
from collections.abc import Iterator, Sequence

from querax_experiments.report import best, wording
from querax_experiments.report.outcomes import Group, Outcome, grouped
from querax_experiments.report.pairing import Pairing, pair

_SIGNIFICANCE = 0.05
_SEEN = {
    "labels": "saw only the labels that the model gave",
    "scores": "saw the model's scores but not its weights",
    "gradients": "used the model's own gradients",
}
_UPPER_BOUNDS = (
    "Every distance is an upper bound: it is the smallest change that these attacks found, and a "
    "stronger attack or more queries may find a smaller one. A model is at most as robust as "
    "shown here."
)

Finding = tuple[str, str]  # An answer, and the terms on which it holds.
Paragraph = tuple[str, list[Finding]]


def paragraphs(threats: Sequence[Group]) -> list[Paragraph]:
    """Returns the opening for the groups of `grid.arrange`."""
    headlines = [row for group in threats for row in best.headlines(group)]
    models = [
        (_clean_accuracy(model, rows), [_under_attack(row) for row in rows])
        for model, rows in grouped(headlines, "model").items()
    ]
    compared = [text for group in threats for text in _comparisons(group)]
    comparisons = [("Compared on the same images:", compared)] if compared else []
    units = " ".join(dict.fromkeys(map(_unit, headlines)))
    return [*models, *comparisons, (f"{_UPPER_BOUNDS} {units}", [])]


def _clean_accuracy(model: str, rows: Group) -> str:
    runs = [job.manifest for row in rows for job in row.jobs]
    correct, labelled = max((run.clean_accuracy() for run in runs), key=lambda counts: counts[1])
    if not labelled:
        return (
            f"{model} was given images without labels, so it has no clean accuracy, and its own "
            "answer to each unchanged image counts as correct."
        )
    text = (
        f"{model} has a clean accuracy of {wording.percent(correct / labelled)}: it classifies "
        f"{correct:,} of {wording.count(labelled, 'unchanged image')} correctly."
    )
    if any(source.attacked and source.model_labelled for run in runs for source in run.sources):
        text += " For the images without a label, its own answer counts as correct."
    return text


def _under_attack(row: Outcome) -> Finding:
    settings, norm, images = row.manifest.settings, row.job.norm, int(row.evaluated.sum())
    attack = "white-box attack" if row.white_box else "attack"
    attack = wording.with_surrogates(attack, row.job.surrogates)
    if not images:
        return f"Under {attack}, there is no figure.", f"{row.method} could evaluate no image."
    figures = [
        f"{wording.percent(row.withstood(row.budget, limit).mean())} within "
        + (_first_threshold(norm, limit) if not index else wording.threshold(norm, limit))
        for index, limit in enumerate(row.thresholds)
    ]
    sample = f"each of {images:,} images" if images > 1 else "1 image"
    if row.only_correct:
        sample += ", chosen among those that the model classifies correctly"
    seen = _SEEN[row.job.access]
    if row.job.surrogates:
        seen += ", was guided by the gradients of other models (the surrogates)"
    measure = wording.withstanding(row.job, settings)
    return (
        f"Under {attack}, its {measure} is {wording.listing(figures)}.",
        f"The attacker sought {wording.goal(row.job, settings)}. It {seen}, and had "
        f"{wording.queries(row.total_budget)} for {sample}.",
    )


def _first_threshold(norm: str, limit: float) -> str:
    """Names the distance, which the thresholds after it need not."""
    size = wording.threshold(norm, limit)
    if norm == "l0":
        return f"{size} changed pixel{'s' * (limit != 1)}"
    return f"an {wording.DISTANCE_NAMES[norm]} of {size}"


def _unit(row: Outcome) -> str:
    height, width, _ = shape = row.manifest.settings.image_shape
    if row.job.norm == "l0":
        return f"A changed pixel may take any colour, and an image has {row.pixels:,} pixels."
    if row.job.norm == "linf":
        return "An L-infinity distance of 4/255 changes no value by more than 4 of 255 grey levels."
    levels = wording.number(wording.GREY_LEVELS / math.sqrt(math.prod(shape)), digits=2)
    return (
        f"At {height}x{width} pixels, an L2 distance of 1 is like changing every value by "
        f"{levels} of 255 grey levels."
    )


def _comparisons(group: Group) -> Iterator[Finding]:
    """Compares each model with the first one that met the same kind of attacker."""
    for jobs in best.by_attacker([row for row in group if not row.members]):
        first, *others = grouped(jobs, "model").values()
        yield from (_comparison(first, other) for other in others)


def _comparison(first: Group, second: Group) -> Finding:
    """Uses only the attacks that both met, and equal queries, so that only the models differ."""

    def attack(job: Outcome) -> tuple[str, bool]:
        return job.job.attack, job.manifest.settings.quantize

    shared = set(map(attack, first)) & set(map(attack, second))
    sides = [[j for j in jobs if attack(j) in shared or not shared] for jobs in (first, second)]
    queries = min(job.budget for job in itertools.chain(*sides))
    one, other = map(best.combine, sides)
    pairing = pair(one, other, queries)
    methods = wording.listing(job.method for job in itertools.chain(*sides))
    terms = f"Seeking {one.threat_title} with {wording.queries(queries)}, {methods}"
    if not pairing.images:
        verdict = f"{one.model} and {other.model} cannot be compared"
        terms += " fooled them on no image that both were given."
    else:
        verdict = _ranking(one.model, other.model, pairing)
        terms += f" {_evidence(other.model, pairing)}."
    if not shared:
        terms += " The two met different attacks, which may be the cause."
    helped = " under attack with surrogates" * bool(one.job.surrogates)
    return f"{verdict}{' under white-box attack' if one.white_box else helped}.", terms


def _ranking(model: str, rival: str, pairing: Pairing) -> str:
    if pairing.p_value >= _SIGNIFICANCE:
        return f"Neither {model} nor {rival} is clearly more robust"
    weaker, stronger = (model, rival) if pairing.closer > pairing.farther else (rival, model)
    return f"{stronger} is more robust than {weaker}"


def _evidence(rival: str, pairing: Pairing) -> str:
    text = (
        f"needed a larger change for {rival} on {pairing.closer:,} of "
        f"{wording.count(pairing.images, 'image')} and a smaller one on {pairing.farther:,} "
        f"(sign test, p = {pairing.p_value:.2g})"
    )
    if not 0 < pairing.ratio.value < math.inf:
        return text
    return f"{text}, in the median {wording.with_interval('', pairing.ratio)} times as large"
