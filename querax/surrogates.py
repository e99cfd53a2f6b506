"""Public models whose gradients suggest where to probe. Calling one is no query."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from querax.answers import to_logits
from querax.control import when
from querax.convolutions import in_usual_order
from querax.distances import unit
from querax.models import JaxModel, as_model
from querax.precision import has_tensor_cores
from querax.relus import with_soft_relus
from querax.settings import require_integer
from querax.types import Count, Image, Key, Scalar, Scores

# A vision transformer's gradient carries over only if its patches stay about where they were.
# So a view of a large image is shifted by whole patches, give or take a pixel.
_PATCH, _LEAST_SIDE_FOR_PATCHES = 16, 128
_LOSS_SCALE = 256  # Keeps gradients from underflowing in float16.


@functools.partial(
    jax.tree_util.register_dataclass, data_fields=["model"], meta_fields=["input_shape"]
)
@dataclasses.dataclass(frozen=True)
class Surrogate:
    """A differentiable JAX model, and the size of image that it takes.

    An attack's `surrogate` setting wraps a model in this by itself. Do it yourself to give
    the size of a model of your own.

    Attributes:
        model: Anything that `run` takes as a JAX model. Its classes may be any.
        input_shape: `(height, width, channels)`, to which images are resized. The default is
            the model's own `input_shape` if it has one, and else the size of the images.

    Example:
        >>> surrogate = querax.Surrogate(model, input_shape=(8, 8, 3))
        >>> surrogate(jnp.zeros((20, 30, 1))).shape == model(images)[0].shape
        True
    """

    model: Any
    input_shape: tuple[int, int, int] | None = None

    def __call__(self, image: Image) -> Scores:
        """Returns the logits of one image."""
        model = as_model(self.model)
        assert isinstance(model, JaxModel)
        if self.input_shape is not None:
            image = jax.image.resize(image, self.input_shape, "bilinear")
        scores = model(image[None]).ravel().astype(jnp.float32)
        return scores if model.outputs == "logits" else to_logits(scores, model.outputs)

    def classes(self, image: Image) -> int:
        """Returns how many scores it gives."""
        return jax.eval_shape(Surrogate.__call__, self, image).size

    def gradient(self, objective: Callable[[Scores], Scalar], image: Image) -> Image:
        """Returns the gradient of a function of the logits, scaled to length 1, or else 0."""
        return _unit_gradient(lambda x: objective(self(x)), image)

    def sampled_gradient(
        self, objective: Callable[[Scores], Scalar], image: Image, key: Key
    ) -> Image:
        """Returns `gradient` for a random view: the image shifted a little, and maybe mirrored.

        What such gradients share carries over to other models, and the rest differs each time.
        For the same reason, the model's ReLUs get a gradual slope.
        """
        shift_key, mirror_key = jax.random.split(key)
        patches, pixels = jax.random.randint(shift_key, (2, 2), -1, 2)
        shift = (
            _PATCH if min(image.shape[:2]) >= _LEAST_SIDE_FOR_PATCHES else 1
        ) * patches + pixels
        mirrored = jax.random.bernoulli(mirror_key)

        def mirror(image: Image) -> Image:
            return jnp.where(mirrored, image[:, ::-1], image)

        view = mirror(jnp.roll(image, shift, axis=(0, 1)))
        gradient = _unit_gradient(lambda x: objective(with_soft_relus(lambda x: self(x), x)), view)
        return jnp.roll(mirror(gradient), -shift, axis=(0, 1))


def _unit_gradient(function: Callable[[Image], Scalar], image: Image) -> Image:
    gradient = in_usual_order(jax.grad(lambda x: _LOSS_SCALE * function(x)), image)
    gradient = jnp.where(jnp.isfinite(gradient), gradient, 0)
    # The square of a tiny gradient would underflow.
    return unit(gradient / jnp.maximum(jnp.max(jnp.abs(gradient)), 1e-30))


def as_surrogates(setting: Any) -> tuple[Surrogate, ...]:
    """Reads an attack's `surrogate`: None, one model, or a tuple or list of them."""
    models = setting if isinstance(setting, tuple | list) and not callable(setting) else [setting]
    return () if setting is None else tuple(map(_as_surrogate, models))


def _as_surrogate(given: Any) -> Surrogate:
    given = given if isinstance(given, Surrogate) else Surrogate(given)
    if not callable(given.model):
        example = "querax_models.load('resnet18')"
        raise ValueError(f"a surrogate is a model, such as {example}, not {given.model!r}")
    model = as_model(given.model)
    if not isinstance(model, JaxModel) or model.outputs == "labels":
        raise ValueError("a surrogate must be a JAX model that gives scores, for their gradient")
    if has_tensor_cores(jax.devices()[0]):
        model = model.fast()
    if (shape := given.input_shape or getattr(given.model, "input_shape", None)) is None:
        return Surrogate(model)
    require_integer("input_shape", shape, minimum=1)
    if jnp.shape(jnp.asarray(shape)) != (3,):
        raise ValueError(f"input_shape must be (height, width, channels), not {shape}")
    height, width, channels = map(int, shape)
    return Surrogate(model, (height, width, channels))


def in_turn(
    surrogates: Sequence[Surrogate],
    turn: Count,
    use: Callable[..., Image],
    image: Image,
    *rest: Any,
) -> Image:
    """Returns `use(surrogate, image, *rest)` for surrogate number `turn`, or zeros for none.

    Under `vmap`, a surrogate runs only if it is the turn of it for some image of the batch.
    """
    result = jnp.zeros_like(image)
    for index, surrogate in enumerate(surrogates):
        result = when(turn == index, lambda _, *given: use(*given), result, surrogate, image, *rest)
    return result
