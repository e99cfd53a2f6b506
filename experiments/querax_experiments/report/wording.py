"""How numbers, distances and goals are put for people."""

import math
from collections.abc import Iterable, Sequence

from querax_experiments.report.statistics import Estimate
from querax_experiments.runs.manifest import Job, Settings

DISTANCE_NAMES = {"l2": "L2 distance", "l0": "changed pixels", "linf": "L-infinity distance"}
GREY_LEVELS = 255  # L-infinity distances are quoted in these, as in 8/255.
NOT_SHOWN, TOO_FEW = "-", "too few fooled"
ACCESS_NAMES = {"labels": "labels only", "scores": "scores", "gradients": "gradients"}

_TARGET_CHOICES = {
    "image": "",
    "best": ", picked among the likeliest",
    "random": ", picked at random",
    "worst": ", picked among the least likely",
}


def number(value: float, digits: int = 3) -> str:
    if math.isnan(value):
        return NOT_SHOWN
    rounded = float(f"{value:.{digits}g}")
    return f"{value:,.0f}" if rounded >= 1000 else f"{rounded:g}"


def distance(norm: str, value: float, digits: int = 3) -> str:
    if value == math.inf:
        return TOO_FEW
    if norm == "linf" and not math.isnan(value):
        return f"{number(GREY_LEVELS * value, digits)}/{GREY_LEVELS}"
    return number(value, digits)


def threshold(norm: str, value: float) -> str:
    """Has more digits than a measured distance, since the user chose them."""
    return distance(norm, value, digits=4)


def with_interval(norm: str, estimate: Estimate) -> str:
    """Returns a distance, and as much of its interval as says anything."""
    value, low, high = (distance(norm, each) for each in estimate)
    if estimate.high < math.inf:
        return f"{value} [{low}, {high}]"
    return f"{value} [{low} or more]" if estimate.value < math.inf and estimate.low > 0 else value


def percent(share: float) -> str:
    return f"{100 * share:.1f}".removesuffix(".0") + "%"


def rate(estimate: Estimate) -> str:
    """Returns a share and its interval, in percent."""
    if math.isnan(estimate.value):
        return "no images"
    return f"{percent(estimate.value)} [{100 * estimate.low:.0f}, {100 * estimate.high:.0f}]"


def count(amount: int, noun: str, plural: str = "") -> str:
    return f"{amount:,} {noun if amount == 1 else plural or noun + 's'}"


def queries(amount: int) -> str:
    return count(amount, "query", "queries")


def listing(items: Iterable[str]) -> str:
    """Returns "a, b and c", with each item once."""
    *others, last = dict.fromkeys(items)
    return f"{', '.join(others)} and {last}" if others else last


def with_surrogates(name: str, surrogates: Sequence[str]) -> str:
    """Labels a result that had the help of these surrogates, if there are any."""
    if not surrogates:
        return name
    return f"{name} with surrogate{'s' * (len(surrogates) > 1)} {' + '.join(surrogates)}"


def goal(job: Job, settings: Settings) -> str:
    """Returns what the attacker sought."""
    if job.goal == "targeted":
        aim = "a chosen wrong answer" if job.k == 1 else f"{job.k} chosen classes on top"
        aim += _TARGET_CHOICES[settings.target_choice]
    elif settings.source_set == "top_k":
        aim = "any other answer" if job.k == 1 else f"a top {job.k} of wholly other classes"
    else:
        aim = "any wrong answer" if job.k == 1 else f"a top {job.k} without the true class"
    return f"{aim}, by changes inside the mask {settings.mask[:8]}" if settings.mask else aim


def withstanding(job: Job, settings: Settings) -> str:
    """Names the share of images that do not meet the goal. Only for some goals is it accuracy."""
    if job.goal == "targeted" or settings.source_set == "top_k":
        return "share of images not fooled"
    return "accuracy" if job.k == 1 else f"top-{job.k} accuracy"
