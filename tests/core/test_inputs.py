"""Awkward and bad inputs, through the library."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import querax
import toys
from gsbak_jax import GSBAK, AdaptiveGSBAK, AutoL2
from querax import Status
from querax_experiments.catalog import ATTACKS
from sparseevo_jax import AdaptiveSparseEvo, SparseEvo

IMAGES = toys.pictures()
LABELS = toys.ranking(IMAGES)[:, 0]
GOAL = querax.untargeted(LABELS)
GAVE_UP = {Status.STALLED, Status.BUDGET_SPENT, Status.NO_START_FOUND}
ignore_flat_scores = pytest.mark.filterwarnings("ignore:most scores do not respond")


@pytest.fixture(
    params=[
        pytest.param(name, marks=[pytest.mark.slow] * ("adaptive" not in name)) for name in ATTACKS
    ],
    scope="module",
)
def attack_name(request):
    """The driver handles most of these alike for all attacks, so two are enough at first."""
    return request.param


@pytest.mark.parametrize("rows", [[1], [0, 1, 2, 3]])
def test_an_image_that_meets_the_goal_has_distance_zero(attack, rows):
    labels = LABELS.copy()
    labels[rows] = toys.ranking(IMAGES)[rows, 1]
    result = toys.run(attack, goal=querax.untargeted(labels))
    assert np.all(result.status[rows] == Status.ALREADY_ADVERSARIAL)
    assert np.all((result.distance[rows] == 0) & (result.queries[rows] == 1))
    assert np.flatnonzero(~result.attacked).tolist() == rows
    np.testing.assert_array_equal(result.adversarial[rows], IMAGES[rows])


def test_no_images_give_an_empty_result(attack):
    result = toys.run(attack, images=IMAGES[:0], goal=querax.untargeted([]))
    assert result.adversarial.shape == (0, *toys.SHAPE)
    assert result.distance_at(10).shape == result.found.shape == (0,)


@ignore_flat_scores
@pytest.mark.slow
def test_an_unbeatable_image_leaves_the_others_alone(attack):
    def with_a_dominant_class(images):
        return toys.logits(images) + 1e3 * (np.arange(6) == 5)

    labels = np.array([[5, -1], [0, -1], [5, 0], [1, -1]])
    tops = np.argsort(-with_a_dominant_class(IMAGES))[:, 1]
    labels[[1, 3], 0] = tops[[1, 3]]
    result = toys.run(attack, toys.host(with_a_dominant_class), goal=querax.untargeted(labels, k=2))
    assert result.found.tolist() == [False, True, False, True]
    assert np.isinf(result.distance[[0, 2]]).all()
    np.testing.assert_array_equal(result.adversarial[[0, 2]], IMAGES[[0, 2]])


@ignore_flat_scores
@pytest.mark.parametrize(
    "scores", [[3, 1, 0, 0, 0, 0], [1, 1, 1, 1, 1, 1]], ids=["constant", "tied"]
)
def test_a_constant_model_ends_early_with_no_success(attack, scores):
    model = toys.host(lambda images: np.tile(np.float32(scores), (len(images), 1)))
    result = toys.run(attack, model, goal=querax.untargeted([0] * 4), budget=2000)
    assert not result.found.any()
    assert set(result.status) <= {Status.STALLED, Status.NO_START_FOUND}
    assert np.all(result.queries < 2000)


def test_a_start_that_is_not_adversarial_gets_a_status(attack):
    images, goal, starts = toys.targeted_problem(1)
    starts[0], starts[1] = images[0], images[1] * 0.999
    result = toys.run(attack, None, images, goal, starts=starts)
    assert np.all(result.status[:2] == Status.START_NOT_ADVERSARIAL)
    assert result.queries[:2].tolist() == [2, 2]
    assert result.found.tolist() == [False, False, True, True]


@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_scores_that_are_not_finite_never_count(attack, poison):
    def poisoned(images):
        scores, rows = toys.logits(images), np.arange(len(images))
        nearest = np.abs(images[:, None] - IMAGES[None]).sum(axis=(2, 3, 4)).argmin(axis=1)
        winners = scores.argmax(axis=1)
        fooled = (winners != LABELS[0]) | (nearest != 0)
        scores[rows[fooled], winners[fooled]] = poison
        return scores

    result = toys.run(attack, toys.host(poisoned))
    assert not result.found.any()
    assert np.all(result.status[1:] == Status.INVALID_SCORES)
    assert not result.attacked[1:].any()
    assert np.isfinite(result.adversarial).all()


@ignore_flat_scores
@pytest.mark.parametrize(
    "model",
    [
        toys.host(lambda x: np.round(toys.logits(x), 2)),
        toys.host(lambda x: np.round(toys.logits(x))),
        toys.host(lambda x: toys.softmax(1e4 * toys.logits(x)), outputs="probabilities"),
    ],
    ids=["rounded", "steps", "saturated"],
)
def test_coarse_scores_give_only_true_successes(attack, model):
    result = toys.run(attack, model, budget=400)
    scores = model(result.adversarial)
    fooled = scores.max(axis=1) > scores[np.arange(4), LABELS]
    np.testing.assert_array_equal(result.found, fooled)
    # Labels are as informative as ever, and the adaptive attack lengthens its probes.
    if not attack.needs_scores or (isinstance(attack, AdaptiveGSBAK) and model.outputs == "logits"):
        assert fooled.all()
    else:
        assert set(result.status[~fooled]) <= GAVE_UP
    assert np.isfinite(result.adversarial).all()


def test_gsbak_warns_and_stalls_on_rounded_scores():
    with pytest.warns(UserWarning, match="do not respond"):
        result = toys.run(GSBAK(), toys.host(lambda x: np.round(toys.logits(x))), budget=3000)
    assert np.any(result.status == Status.STALLED)


def test_gsbak_is_refused_a_model_that_drowns_its_probes():
    model = toys.host(lambda x: toys.logits(x.astype(np.float16).astype(np.float32)))
    with pytest.raises(ValueError, match="cannot resolve GSBAK's probes"):
        toys.run(GSBAK(), model, toys.pictures(shape=(16, 16, 3)))


@pytest.mark.parametrize("shape", [(8, 8, 1), (5, 11, 4), (2, 3, 2), (1, 1, 3)])
@pytest.mark.slow
def test_unusual_shapes_work_or_name_the_setting(attack, shape):
    images = toys.pictures(2, shape)
    if min(shape[:2]) < getattr(attack, "reduction_factor", 1):
        with pytest.raises(ValueError, match="reduction_factor=4"):
            toys.run(attack, images=images)
        return
    result = toys.run(attack, images=images, check=False)
    assert result.found.all()
    assert np.all(toys.ranking(result.adversarial)[:, 0] != toys.ranking(images)[:, 0])


@pytest.mark.parametrize(
    ("images", "cause"),
    [
        (IMAGES.transpose(0, 3, 1, 2), "channels-last"),
        (IMAGES * 255, "divide by 255"),
        ((IMAGES - 0.45) / 0.22, "normalisation"),
        (IMAGES[0], r"shaped \[B, H, W, C\]"),
        ((IMAGES * 255).astype(np.int64), "uint8"),
        (np.broadcast_to(np.uint8(0), (4, 4096, 4096, 3)), "pixels"),
    ],
)
def test_bad_images_name_the_cause(attack, images, cause):
    with pytest.raises(ValueError, match=cause):
        toys.run(attack, toys.exact(), images, GOAL)


def test_init_refuses_bad_images_and_gives_traced_ones_a_status(attack):
    def init(image):
        return querax.init(attack, toys.KEY, image, querax.untargeted(0))

    with pytest.raises(ValueError, match="divide by 255"):
        init(IMAGES[0] * 255)
    with pytest.raises(ValueError, match="channels-last"):
        jax.eval_shape(init, IMAGES[0].T)
    assert jax.jit(init)(IMAGES[0] * 255).status == Status.INVALID_INPUT


def test_uint8_float64_and_round_off_give_the_same_result(attack):
    images = IMAGES.copy()
    images[:, 0, 0] = 0
    goal = querax.untargeted(toys.ranking(images)[:, 0])
    expected, dipped = toys.run(attack, images=images), np.where(images == 0, -3e-8, images)
    for variant in (np.round(images * 255).astype(np.uint8), images.astype(np.float64), dipped):
        toys.assert_same(expected, toys.run(attack, images=variant, goal=goal))


@pytest.mark.parametrize(
    "form", [list, jnp.asarray, lambda labels: labels[:, None].astype(np.uint8)]
)
def test_labels_in_any_form_give_the_same_result(attack, form):
    toys.assert_same(toys.run(attack), toys.run(attack, goal=querax.untargeted(form(LABELS))))


@pytest.mark.parametrize(
    ("goal", "cause"),
    [
        (lambda: querax.untargeted(np.eye(6)[LABELS]), "one-hot"),
        (lambda: querax.untargeted(np.eye(6, dtype=int)[LABELS]), "one-hot"),
        (lambda: querax.untargeted([0, 1, 2, 6]), "out of range"),
        (lambda: querax.untargeted([0, 1, 2, -2]), "out of range"),
        (lambda: querax.untargeted([0, 1, 2, -1]), "names no class"),
        (lambda: querax.untargeted([[0, 1], [2], [3], [4]]), "pad short rows"),
        (lambda: querax.untargeted([0, 1]), "2 rows for 4 images"),
        (lambda: querax.untargeted(LABELS, k=0), "k must be"),
        (lambda: querax.untargeted(LABELS, k=6), "too large"),
        (lambda: querax.untargeted([[0, 1]] * 4, k=5), "too large"),
        (lambda: querax.targeted([[1, 1]] * 4), "repeated"),
        (lambda: querax.targeted(LABELS, labels=LABELS), "also a source label"),
        (lambda: LABELS, "querax.untargeted"),
    ],
)
def test_bad_goals_name_the_cause(attack, goal, cause):
    with pytest.raises(ValueError, match=cause):
        toys.run(attack, goal=goal())


def test_a_label_out_of_range_is_no_success_even_unchecked(attack):
    result = toys.run(attack, goal=querax.untargeted([*LABELS[:3], 9]), check=False)
    assert (result.status[3], result.found[3]) == (Status.INVALID_INPUT, False)


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        (toys.host(lambda x: toys.softmax(toys.logits(x))), "outputs='probabilities'"),
        (toys.host(toys.logits, outputs="probabilities"), "outputs='logits'"),
        (toys.host(toys.logits, outputs="sigmoid"), "outputs='logits'"),
        (toys.host(lambda x: toys.ranking(x)[:, 0]), "outputs='labels'"),
        (toys.host(toys.logits, outputs="labels"), "integers|needs scores"),
        (toys.host(lambda x: toys.logits(x)[:1]), "one row per image"),
        (toys.host(lambda x: toys.ranking(x)[:, :5]), "outputs='labels'"),
        (toys.host(lambda x: {"logits": toys.logits(x)}), "not a dict"),
        (toys.host(lambda x: (toys.logits(x), x)), "not a tuple"),
        (toys.host(lambda x: toys.noisy(0.01, None)(x - x.mean(axis=0) + 0.5)), "evaluation mode"),
        (toys.host(lambda x: toys.logits(x - x.mean(axis=0) + 0.5)), "rest of the batch"),
        ("resnet50", "callable"),
    ],
)
def test_a_model_that_would_mislead_is_refused(attack, model, cause):
    with pytest.raises(ValueError, match=cause):
        toys.run(attack, model)


@pytest.mark.parametrize(
    ("outputs", "squash"),
    [("probabilities", toys.softmax), ("sigmoid", toys.sigmoid)],
)
@pytest.mark.slow
def test_declared_probabilities_work_as_well_as_logits(attack, outputs, squash):
    def backward(images, slopes):
        pull_back = jax.vjp(getattr(jax.nn, squash.__name__), toys.logits(images) / 3)[1]
        return toys.backward(images, np.asarray(pull_back(slopes)[0]) / 3)

    result = toys.run(attack, toys.host(lambda x: squash(toys.logits(x) / 3), outputs, backward))
    assert np.all(toys.ranking(result.adversarial)[:, 0] != LABELS)
    assert np.mean(result.distance / toys.run(attack).distance) < 1.3


def test_a_host_model_that_raises_loses_nothing(attack):
    undisturbed = toys.Recorder()
    toys.run(attack, toys.host(undisturbed))
    recorder = toys.Recorder(fail_on_call=min(12, undisturbed.calls))
    with pytest.raises(querax.Interrupted, match="the service is down") as caught:
        toys.run(attack, toys.host(recorder))
    result = caught.value.session.finish()
    toys.assert_same(result, toys.run(attack, toys.host_model()))
    assert len(recorder.rows) == result.queries.sum() + result.check_queries


def test_a_host_model_may_overwrite_its_input(attack):
    def in_place(images):
        scores = toys.logits(images)
        images[:] = 0
        return scores

    toys.assert_same(toys.run(attack, toys.host_model()), toys.run(attack, toys.host(in_place)))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"budget": -1}, "budget"),
        ({"budget": 10.5}, "budget"),
        ({"key": 0}, "PRNG key"),
        ({"ids": [1, 2]}, "ids"),
        ({"starts": IMAGES[:2]}, "starts"),
        ({"batch_size": 0}, "batch_size"),
        ({"width": 0}, "width"),
        ({"stop_at": -1}, "stop_at"),
        ({"mask": np.ones((8, 7))}, "mask must be shaped"),
        ({"mask": np.full((8, 8), 0.5)}, "true and false"),
        ({"mask": np.zeros((4, 8, 8))}, "allow some pixel"),
    ],
)
def test_bad_options_name_the_cause(options, cause):
    with pytest.raises(ValueError, match=cause):
        toys.run(GSBAK(), **options)


def test_a_batch_beyond_the_memory_limit_is_refused(monkeypatch):
    monkeypatch.setattr(querax.memory, "_UNREPORTED_BYTES", 4000)
    with pytest.raises(ValueError, match="lower batch_size"):
        toys.run(GSBAK())


@pytest.mark.parametrize("attack", [SparseEvo(), AdaptiveSparseEvo()])
def test_sparse_attacks_say_what_they_need(attack):
    with pytest.raises(ValueError, match="needs a start"):
        toys.run(attack, goal=toys.targeted_problem(1)[1])
    with pytest.raises(ValueError, match="needs 8-bit images"):
        toys.run(attack, images=IMAGES * 0.999, quantize=True)


@pytest.mark.parametrize("attack", [AdaptiveGSBAK(), AdaptiveSparseEvo(), AutoL2()])
@pytest.mark.slow
def test_adaptive_attacks_send_a_strict_8_bit_model_nothing_else(attack):
    def strict(images):
        np.testing.assert_array_equal(np.round(images * 255) / np.float32(255), images)
        return toys.logits(images)

    assert toys.run(attack, toys.host(strict), quantize=True).found.all()
