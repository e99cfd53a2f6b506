"""Small models whose optimum is known, or whose arithmetic is exact."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import querax

SHAPE, CLASSES = (8, 8, 3), 6
KEY = jax.random.key(0)


def pictures(count=4, shape=SHAPE, seed=0):
    levels = np.random.default_rng(seed).integers(40, 216, (count, *shape))
    return levels.astype(np.float32) / np.float32(255)


def weights(shape=SHAPE, seed=1):
    return np.random.default_rng(seed).integers(-4, 5, (np.prod(shape), CLASSES)).astype(np.int32)


def exact_logits(weights, images, xp=jnp):
    """A linear classifier in integers, so that no batch size or library rounds differently."""
    pixels = xp.round(images * 2**21).astype(np.int32).reshape(len(images), -1) - 2**20
    return (pixels @ weights).astype(np.float32) / 2**21


@jax.custom_vjp
def differentiable_logits(weights, images):
    """The same, with the slopes of the linear classifier that it rounds."""
    return exact_logits(weights, images)


def exact_gradient(weights, images, slopes, xp=jnp):
    whole = xp.round(slopes * 2**12).astype(np.int32)
    return (whole @ weights.T).astype(np.float32).reshape(images.shape) / 2**12


differentiable_logits.defvjp(
    lambda *inputs: (exact_logits(*inputs), inputs),
    lambda inputs, slopes: (None, exact_gradient(*inputs, slopes)),
)


def backward(images, slopes):
    return exact_gradient(weights(images.shape[1:]), images, slopes, np)


def host(function, outputs="logits", backward=backward):
    """A host model that also serves a white-box attack, if `function` is close to `logits`."""
    return querax.HostModel(function, outputs, backward)


def exact(shape=SHAPE, seed=1):
    return querax.JaxModel(differentiable_logits, weights(shape, seed))


def logits(images):
    images = np.asarray(images)
    return exact_logits(weights(images.shape[1:]), images, np)


def ranking(images):
    return np.argsort(-logits(images), axis=1)


def softmax(scores):
    exponentials = np.exp(scores - scores.max(axis=1, keepdims=True))
    return exponentials / exponentials.sum(axis=1, keepdims=True)


def sigmoid(scores):
    return 1 / (1 + np.exp(-scores))


def noisy(deviation, seed=0):
    """Returns the logits after fresh noise on the input."""
    rng = np.random.default_rng(seed)
    return lambda images: logits(images + rng.normal(0, deviation, images.shape))


class Recorder:
    """A host model that keeps every row it is sent, and can fail on one call."""

    def __init__(self, function=logits, fail_on_call=None):
        self.function, self.fail_on_call, self.calls, self.rows = function, fail_on_call, 0, []

    def __call__(self, images):
        self.calls += 1
        if self.calls == self.fail_on_call:
            raise ConnectionError("the service is down")
        self.rows.extend(images)
        return self.function(images)


class Walk(NamedTuple):
    image: jax.Array
    margin: jax.Array


@dataclasses.dataclass(frozen=True)
class RandomWalk(querax.Attack):
    """The attack of the manual's example."""

    step_size: float = 0.002

    norm = "l2"
    needs_scores = True

    def init(self, task):
        return Walk(task.origin, jnp.float32(-jnp.inf))

    def ask(self, search, task):
        closer = task.source + 0.95 * (search.image - task.source)
        noise = self.step_size * jax.random.normal(task.key, task.source.shape)
        return jnp.where(search.margin > 0, closer, search.image + noise)

    def tell(self, search, task, query, answer):
        keep = answer.valid & ((search.margin > 0) | (answer.margin > search.margin))
        return querax.select(keep, Walk(query, answer.margin), search)


def session(attack, model=None, images=None, goal=None, **options):
    """Uses one device, and by default the exact model with an untargeted top-1 goal."""
    images = pictures() if images is None else images
    model = exact(np.shape(images)[1:]) if model is None else model
    goal = querax.untargeted(ranking(images)[:, 0]) if goal is None else goal
    options = {"key": KEY, "budget": 300, "devices": jax.devices()[:1], **options}
    return querax.Session(attack, model, images, goal, **options)


def run(*arguments, **options):
    return session(*arguments, **options).finish()


def targeted_problem(k):
    """Returns images, a targeted goal, and starts that meet it."""
    images, pool = pictures(), pictures(100, seed=5)
    tops, labels = ranking(pool)[:, :k], ranking(images)[:, 0]
    chosen = [next(i for i, top in enumerate(tops) if label not in top) for label in labels]
    return images, querax.targeted(tops[chosen], labels), pool[chosen]


def two_classes(targeted=False):
    """Returns a model, a goal, starts, and the least L2 distances, which both goals share."""
    images, pool = pictures(), pictures(20, seed=5)
    lead, pool_lead = (logits(x)[:, 0] - logits(x)[:, 1] for x in (images, pool))
    labels = (lead < 0).astype(int)
    goal = querax.targeted(1 - labels) if targeted else querax.untargeted(labels)
    starts = pool[np.where(labels, pool_lead.argmax(), pool_lead.argmin())]
    optimum = np.abs(lead) / np.linalg.norm(weights()[:, 0] - weights()[:, 1])
    return querax.JaxModel(differentiable_logits, weights()[:, :2]), goal, starts, optimum


def l2_optimum(image):
    """The distance to the nearest hyperplane between the top class and another."""
    scores, matrix = logits(image[None])[0], weights(image.shape)
    label = scores.argmax()
    rivals = [c for c in range(CLASSES) if c != label]
    return min(
        (scores[label] - scores[c]) / np.linalg.norm(matrix[:, label] - matrix[:, c])
        for c in rivals
    )


def l0_optimum(image):
    """The fewest pixels that, each at its best colour, put another class on top."""
    scores, matrix = logits(image[None])[0], weights(image.shape).reshape(*image.shape, CLASSES)
    label, counts = scores.argmax(), []
    for rival in set(range(CLASSES)) - {label}:
        slope = matrix[..., rival] - matrix[..., label]
        gains = np.maximum(slope * (1 - image), -slope * image).sum(axis=-1).ravel()
        counts.append(1 + np.sum(np.cumsum(np.sort(gains)[::-1]) <= scores[label] - scores[rival]))
    return min(counts)


def assert_same(first, second, rows=slice(None), other_rows=slice(None)):
    for name in ("adversarial", "distance", "queries", "status"):
        np.testing.assert_array_equal(getattr(first, name)[rows], getattr(second, name)[other_rows])


def assert_close(first, second):
    """Two programs round differently, and a search slowly magnifies that."""
    np.testing.assert_allclose(first.distance, second.distance, rtol=0.02)
    np.testing.assert_array_equal(first.queries, second.queries)
    np.testing.assert_array_equal(first.status, second.status)


def assert_fooled(result, images=None):
    images = pictures() if images is None else images
    assert result.found.all()
    assert np.all(ranking(result.adversarial)[:, 0] != ranking(images)[:, 0])


def assert_most_draws_fooled(result, scores):
    draws = np.stack([scores(result.adversarial).argmax(axis=1) for _ in range(41)])
    assert result.is_random
    assert result.found.all()
    assert np.all(np.sum(draws != ranking(pictures())[:, 0], axis=0) > 20)


def jax_model():
    return exact()


def host_model():
    return host(logits)
