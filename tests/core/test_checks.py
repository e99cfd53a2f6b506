"""What the checks find out about a model, and what the driver then does about it."""

import warnings

import numpy as np
import pytest

import querax
import toys
from gsbak_jax import GSBAK, AutoL2
from gsbak_jax.baselines import CGBA
from querax import Status
from querax.label_checks import examine_boundary


def labels_of(scores):
    return toys.host(lambda images: scores(images).argmax(axis=1), outputs="labels")


def with_logit_noise(deviation, seed):
    rng = np.random.default_rng(seed)
    return lambda images: toys.logits(images) + rng.normal(0, deviation, (len(images), 6))


def checks_of(model, attack=None, **options):
    with warnings.catch_warnings(action="ignore"):
        return toys.session(attack or CGBA(), model, **options).checks


def test_randomness_that_shows_only_near_the_boundary_is_found():
    assert not checks_of(labels_of(toys.logits)).is_random
    for seed in range(20):
        assert checks_of(labels_of(with_logit_noise(0.01, seed))).is_random
    noisy = with_logit_noise(0.01, 0)
    one_hot = toys.host(lambda x: np.eye(6)[noisy(x).argmax(axis=1)], outputs="probabilities")
    checks = checks_of(one_hot)
    assert checks.is_random
    assert checks.queries <= 150


@pytest.mark.parametrize("shown", [toys.host, labels_of])
@pytest.mark.slow
def test_a_random_model_is_evaluated_and_its_repeats_are_counted(shown):
    recorder = toys.Recorder(toys.noisy(0.01))
    with pytest.warns(UserWarning, match="evaluation mode"):
        result = toys.run(AutoL2(), shown(recorder), budget=2000)
    assert len(recorder.rows) == result.queries.sum() + result.check_queries
    toys.assert_most_draws_fooled(result, toys.noisy(0.01, seed=1))
    assert np.all(result.distance < 3 * np.array([*map(toys.l2_optimum, toys.pictures())]) + 0.1)


def test_one_unlucky_draw_does_not_make_a_source_adversarial():
    calls = []

    def wrong_at_first(images):
        calls.append(len(images))
        return toys.logits(images) * (-1 if len(calls) == 1 else 1)

    options = {"check": querax.Checks(is_random=True), "budget": 40}
    assert toys.run(toys.RandomWalk(), toys.host(wrong_at_first), **options).attacked.all()
    always = toys.run(toys.RandomWalk(), toys.host(lambda x: -toys.logits(x)), **options)
    assert np.all((always.status == Status.ALREADY_ADVERSARIAL) & (always.queries == 16))


@pytest.mark.parametrize("attack", [CGBA(1), AutoL2()])
@pytest.mark.slow
def test_successes_hold_where_labels_depend_on_the_batch_size(attack):
    def scores(images):
        return toys.logits(images) + 1e-3 * np.random.default_rng(len(images)).normal(size=6)

    images = toys.pictures(16)
    result = toys.run(attack, labels_of(scores), images, budget=1500, batch_size=4)
    assert result.found.all()
    assert not result.is_random
    for size in (1, 2, 16):
        calls = np.split(result.adversarial, 16 // size)
        labels = np.concatenate([scores(call).argmax(axis=1) for call in calls])
        assert np.all(labels != toys.ranking(images)[:, 0])


def test_blur_is_found_although_the_line_crosses_another_boundary():
    def top_labels(points, rows):
        shares = points[:, 0, 0, 0]
        return (shares > 0.5 + 1e-3 * (rows - 1)) | (np.abs(shares - 0.44) < 0.01)

    images = np.float32([0, 1]).reshape(2, 1, 1, 1)
    assert examine_boundary(top_labels, images, np.array([False, True]), exact=True).blur > 2e-3


def test_no_call_is_larger_than_the_batch_size():
    def one_at_a_time(images):
        (image,) = images
        return toys.logits(image[None])

    assert checks_of(toys.host(one_at_a_time), GSBAK(), batch_size=1).queries == 19
    assert checks_of(labels_of(one_at_a_time), batch_size=1).queries > 19


def test_rounded_scores_are_no_concern_of_an_attack_that_hears_labels():
    with warnings.catch_warnings(action="error"):
        toys.session(CGBA(), toys.host(lambda images: np.round(toys.logits(images), 1)))
