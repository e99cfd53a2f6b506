"""AutoLinf on a linear model, whose least L∞ distance is known."""

import functools

import jax.numpy as jnp
import numpy as np
import pytest

import querax
import toys
from gsbak_jax import AutoLinf, cube
from gsbak_jax.linf.payoffs import Payoffs, choose
from querax import Status

IMAGES = toys.pictures(16)
LABELS_ONLY = toys.host(lambda images: toys.ranking(images)[:, 0], outputs="labels")


def optimum(image):
    scores, weights = toys.logits(image[None])[0], toys.weights()
    label = scores.argmax()
    rivals = np.arange(toys.CLASSES) != label
    slopes = np.abs(weights[:, [label]] - weights[:, rivals]).sum(axis=0)
    return np.min((scores[label] - scores[rivals]) / slopes)


OPTIMA = np.array([*map(optimum, IMAGES)])


def run(attack=None, model=None, **options):
    options = {"images": IMAGES, "batch_size": 16, "budget": 1000, **options}
    return toys.run(attack or AutoLinf(), model or toys.host_model(), **options)


def excess(result):
    """Returns how many times farther than the optimum the results are."""
    toys.assert_fooled(result, IMAGES)
    return np.exp(np.mean(np.log(result.distance / OPTIMA)))


def waves(weights, images, xp=jnp):
    """A model that ignores shifts and mirroring, as the views of a surrogate assume."""
    return xp.sin(images @ weights).sum(axis=(1, 2))


def wavy(seed, channels=3, classes=6):
    weights = np.random.default_rng(seed).normal(0, 10, (channels, classes))
    return querax.JaxModel(waves, np.float32(weights))


def distance_on_waves(surrogate, budget, outputs="logits"):
    scores = functools.partial(waves, wavy(0).params, xp=np)
    answer = scores if outputs == "logits" else lambda images: np.argmax(scores(images), axis=1)
    model, goal = toys.host(answer, outputs), querax.untargeted(scores(IMAGES).argmax(axis=1))
    result = run(AutoLinf(surrogate), model, goal=goal, budget=budget)
    return np.exp(np.mean(np.log(result.distance)))


@pytest.mark.parametrize("quantize", [False, True])
def test_corners_are_as_far_as_the_radius_allows_and_no_farther(quantize):
    source, signs = np.random.default_rng(0).random((2, 30, 30, 3), np.float32)
    source = 0.1 + 0.8 * source
    task = querax.Task(source, None, None, toys.KEY, 0, 1, quantize=quantize)
    corner = np.asarray(cube.inside(task, np.sign(signs - 0.5), 4 / 255))
    sizes = np.abs(corner - source)
    assert sizes.max() <= 4 / 255 + 2e-6 * quantize
    assert sizes.min() > (3 if quantize else 3.999) / 255
    assert np.allclose(corner * 255, np.round(corner * 255), rtol=0, atol=1e-4) == quantize


def test_an_option_that_pays_nothing_is_chosen_rarely_but_never_dropped():
    payoffs, chosen = Payoffs.untried(2), []
    for draw in np.random.default_rng(0).random(400, np.float32):
        chosen.append(int(choose(payoffs.odds, draw)))
        payoffs = payoffs.after(chosen[-1], jnp.float32(1 - chosen[-1]))
    assert 0.02 < np.mean(chosen[100:]) < 0.1


@pytest.mark.slow
def test_scores_lead_close_to_the_optimum():
    result = run()
    assert excess(result) < 1.25
    assert np.mean(result.diagnostics["label_queries"]) < 250


@pytest.mark.slow
def test_a_bound_is_worked_at_from_the_first_query_and_a_miss_still_has_a_result():
    bound, recorder = float(np.median(OPTIMA)), toys.Recorder()
    result = run(model=toys.host(recorder), stop_at=bound, check=False)
    first_changes = np.abs(np.stack(recorder.rows[16:32]) - IMAGES)
    np.testing.assert_allclose(first_changes, bound, rtol=1e-4)
    assert np.all(result.status[bound / 1.5 > OPTIMA] == Status.CLOSE_ENOUGH)
    missed = bound < OPTIMA
    assert np.all(result.distance[missed] < 2 * OPTIMA[missed])


@pytest.mark.slow
def test_labels_alone_lead_near_the_optimum():
    assert excess(run(model=LABELS_ONLY)) < 1.6


@pytest.mark.slow
@pytest.mark.parametrize(
    "disguise",
    [
        lambda lead: 1 / (lead + 0.05),
        lambda lead: 1 + 0 * lead,
        lambda lead: 2 + np.sin(1e4 * lead),
    ],
    ids=["reversed", "constant", "scrambled"],
)
def test_misleading_scores_cost_little_more_than_labels_alone(disguise):
    def scores(images):
        logits = toys.logits(images)
        *_, second, first = np.sort(logits, axis=1).T[..., None]
        return np.float32(np.where(logits == first, second + disguise(first - second), logits))

    assert excess(run(model=toys.host(scores))) < 1.3 * excess(run(model=LABELS_ONLY))


@pytest.mark.slow
def test_a_good_surrogate_saves_most_queries_and_a_useless_one_costs_little():
    alone = distance_on_waves(None, 400)
    assert distance_on_waves(wavy(0), 80) < alone
    assert distance_on_waves(wavy(1), 400) < 1.15 * alone


@pytest.mark.slow
def test_surrogates_help_with_labels_and_may_have_other_classes_and_sizes():
    small = querax.Surrogate(wavy(1, channels=1, classes=2), input_shape=(4, 4, 1))
    guided = distance_on_waves((small, wavy(0)), 200, "labels")
    assert guided < 0.8 * distance_on_waves(None, 200, "labels")


@pytest.mark.slow
def test_8_bit_results_from_labels_are_within_a_level_or_two_of_the_optimum():
    result = run(model=LABELS_ONLY, quantize=True)
    toys.assert_fooled(result, IMAGES)
    levels = np.round(result.distance * 255)
    assert np.all(levels <= np.ceil(1.6 * 255 * OPTIMA) + 1)
    np.testing.assert_array_equal(result.status == Status.CONVERGED, levels == 1)
