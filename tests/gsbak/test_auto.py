"""AutoL2 on models whose scores were changed, with every label as it was."""

import numpy as np
import pytest

import querax
import toys
from gsbak_jax import AdaptiveGSBAK, AutoL2
from gsbak_jax.baselines import CGBA

IMAGES = toys.pictures(16)
OPTIONS = {"images": IMAGES, "budget": 1000, "batch_size": 16}


def with_lead(change):
    """Moves the top logit, so that its lead over the second is `change(lead, images)`."""

    def scores(images):
        logits = toys.logits(images)
        *_, second, first = np.sort(logits, axis=1).T
        moved = second + change(first - second, images)
        return np.where(logits == first[:, None], np.float32(moved[:, None]), logits)

    return toys.host(scores)


def top(count, scores, filler=0):
    return np.where(scores >= np.sort(scores, axis=1)[:, [-count]], scores, np.float32(filler))


def probabilities(change):
    return toys.host(lambda x: change(toys.softmax(toys.logits(x))), outputs="probabilities")


def scrambled(images):
    return np.sin(1e4 * images.sum(axis=(1, 2, 3), dtype=np.float64))


MISLEADING = {
    "folded": with_lead(lambda lead, _: (middle := lead // 6 * 6 + 3) - 0.7 * (lead - middle)),
    "reversed": with_lead(lambda lead, _: 1 / (lead + 0.05)),
    "wavy": with_lead(lambda lead, _: lead * (1 + 0.9 * np.sin(20 * lead))),
    "clipped": with_lead(lambda lead, _: np.minimum(lead, 0.05)),
    "scrambled": with_lead(lambda lead, images: lead * np.exp(scrambled(images))),
    "ranks": toys.host(lambda x: np.float32(toys.logits(x).argsort(axis=1).argsort(axis=1))),
    "rounded top 5": probabilities(lambda scores: top(5, scores).round(2)),
    "saturated": toys.host(lambda x: toys.softmax(1e3 * toys.logits(x)), outputs="probabilities"),
    "top probability": probabilities(lambda scores: top(1, scores)),
}


def ratio(result, baseline):
    toys.assert_fooled(result, IMAGES)
    return np.exp(np.mean(np.log(result.distance / baseline.distance)))


@pytest.mark.parametrize(
    ("model", "most"),
    [(toys.host_model(), 1.15), (toys.host(lambda x: top(3, toys.logits(x), -np.inf)), 1.5)],
    ids=["plain", "top 3"],
)
def test_honest_scores_are_used(model, most):
    result = toys.run(AutoL2(), model, **OPTIONS)
    assert ratio(result, toys.run(AdaptiveGSBAK(), toys.host_model(), **OPTIONS)) < most


@pytest.mark.parametrize("name", MISLEADING)
def test_misleading_scores_cost_little_more_than_labels_alone(name):
    result = toys.run(AutoL2(), MISLEADING[name], **OPTIONS)
    assert ratio(result, toys.run(CGBA(1), toys.host_model(), **OPTIONS)) < 1.3


def test_scores_that_jump_at_the_boundary_are_never_used():
    result = toys.run(AutoL2(), MISLEADING["ranks"], **OPTIONS)
    assert np.all(result.diagnostics["label_queries"] == 999)
    assert result.diagnostics["found_by_labels"].all()


@pytest.mark.slow
def test_a_target_is_reached_from_scores_without_a_start_and_from_labels_with_one():
    images, goal, starts = toys.targeted_problem(1)
    labels = toys.host(lambda x: toys.ranking(x)[:, 0], outputs="labels")
    from_scores = toys.run(AutoL2(), toys.host_model(), images, goal, budget=2000)
    for model in (labels, MISLEADING["folded"]):
        result = toys.run(AutoL2(), model, images, goal, starts=starts, budget=2000)
        np.testing.assert_array_equal(toys.ranking(result.adversarial)[:, :1], goal.targets)
        assert np.all(result.distance < 2 * from_scores.distance) and from_scores.found.all()
    with pytest.raises(ValueError, match="needs a start"):
        toys.run(AutoL2(), labels, images, goal)


@pytest.mark.slow
def test_labels_lead_on_when_the_model_rounds_its_input():
    model = querax.HostModel(lambda x: toys.ranking(np.round(x * 255) / 255)[:, 0], "labels")
    result = toys.run(AutoL2(), model, **OPTIONS)
    optimum = np.array([*map(toys.l2_optimum, IMAGES)])
    assert np.median(result.distance / optimum) < 2
