"""Trains the classifiers that the papers trained themselves, as one pure step function.

The state is the checkpoint's own tensors, under PyTorch's names and in its layout. The
network is built from them inside the step, so training and loading share one definition.
"""

import dataclasses
import functools
import math
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float, PRNGKeyArray, UInt8

from querax_models.checkpoint import OPTIMIZER_PREFIX, Checkpoint
from querax_models.layers import Features
from querax_models.registry import build, card

Tensors = dict[str, Any]
Labels = Float[Array, "batch classes"]  # 1 for each true label, and else 0.

_HEADS = ("fc.", "linear.")
_MOMENTS = {"sgd": ("trace",), "adam": ("mu", "nu")}
_STATISTICS_MEMORY = 0.9
_WARM_UP_SHARE = 0.05


@dataclasses.dataclass(frozen=True)
class Recipe:
    """How a model is trained. The learning rate warms up, and then falls as a cosine.

    Attributes:
        model: The built-in model.
        epochs: Passes over the images.
        batch_size: Images in a step.
        optimizer: "sgd" with Nesterov momentum 0.9, or "adam".
        learning_rate: The highest.
        weight_decay: The factor of the L2 penalty's gradient.
        shift: The most pixels by which an image is moved. Half of them are also mirrored.
        multi_label: Whether the loss is a sigmoid cross-entropy for each class.
        adversarial_radius: For PGD training (Madry et al. 2018), the L-inf radius in 255ths.
        adversarial_steps: The steps of that PGD, each 2.5 radii over their number.
    """

    model: str
    epochs: int = 200
    batch_size: int = 128
    optimizer: Literal["sgd", "adam"] = "sgd"
    learning_rate: float = 0.1
    weight_decay: float = 5e-4
    shift: int = 4
    multi_label: bool = False
    adversarial_radius: float = 0.0
    adversarial_steps: int = 10


RECIPES = {
    recipe.model: recipe
    for recipe in (
        Recipe("cifar10_resnet18"),
        Recipe("cifar10_resnet20"),
        Recipe("cifar10_resnet56"),
        Recipe("voc_inception_v3", 10, 64, "adam", 1e-4, 0.0, shift=0, multi_label=True),
    )
}


class State(NamedTuple):
    step: Array
    parameters: Tensors
    statistics: Tensors  # Batch norm's running means and variances.
    optimizer: optax.OptState


class _Starting(Checkpoint):
    """Collects what a model takes. It draws all tensors if there are none, or an unfit head."""

    def __init__(self, tensors: Mapping[str, Any], origin: object, seed: int) -> None:
        super().__init__(tensors, origin)
        self._from_scratch, self._random = not tensors, np.random.default_rng(seed)
        self.taken: Tensors = {}

    def take(self, name: str, *shape: int) -> Float[np.ndarray, "..."]:
        if self._from_scratch or (name.startswith(_HEADS) and self.shape(name) != shape):
            self._tensors[name] = self._draw(name, shape)
        tensor = super().take(name, *shape)
        self.taken[name] = tensor.astype(np.float32)
        return tensor

    def _draw(self, name: str, shape: tuple[int, ...]) -> np.ndarray:
        if len(shape) == 1:
            return np.full(shape, float(name.endswith((".weight", ".running_var"))))
        gain = 0.1 if name.startswith(_HEADS) else 2  # He et al. 2015 for the convolutions.
        return self._random.normal(0, math.sqrt(gain / math.prod(shape[1:])), shape)


class _Traced(Checkpoint):
    """Hands out the parameters as they are, so that gradients reach them."""

    def __init__(self, parameters: Tensors) -> None:
        super().__init__(parameters, "the parameters")
        self.batch_statistics = {}

    def take(self, name: str, *shape: int) -> Any:
        return self._tensors[name]


def init(recipe: Recipe, seed: int, tensors: Mapping[str, Any], origin: object) -> State:
    """Returns the first state: random if `tensors` is empty, and else to fine-tune those."""
    starting = _Starting(tensors, origin, seed)
    build(card(recipe.model), starting)
    statistics = {name: tensor for name, tensor in starting.taken.items() if ".running_" in name}
    parameters = {name: starting.taken[name] for name in starting.taken.keys() - statistics.keys()}
    return State(jnp.int32(0), parameters, statistics, _optimizer(recipe).init(parameters))


def to_tensors(recipe: Recipe, state: State, resumable: bool) -> Tensors:
    """Returns a checkpoint for `load`, with the optimiser's moments if it is to be resumed."""
    moments = {
        f"{OPTIMIZER_PREFIX}{moment}.{name}": tensor
        for moment in (_MOMENTS[recipe.optimizer] if resumable else ())
        for name, tensor in optax.tree.get(state.optimizer, moment).items()
    }
    return jax.tree.map(np.asarray, state.parameters | state.statistics | moments)


def resume(recipe: Recipe, step: int, tensors: Mapping[str, Any], origin: object) -> State:
    """Returns the state that `to_tensors` stored."""
    state = init(recipe, 0, tensors, origin)
    fields: Tensors = {
        moment: {name: tensors[f"{OPTIMIZER_PREFIX}{moment}.{name}"] for name in state.parameters}
        for moment in _MOMENTS[recipe.optimizer]
    }
    if recipe.optimizer == "adam":
        fields["count"] = jnp.int32(step)
    return state._replace(step=jnp.int32(step), optimizer=optax.tree.set(state.optimizer, **fields))


@functools.partial(jax.jit, static_argnames=("recipe", "steps"), donate_argnames="state")
def train_step(
    recipe: Recipe,
    steps: int,
    state: State,
    key: PRNGKeyArray,
    pixels: UInt8[Array, "batch height width 3"],
    labels: Labels,
) -> tuple[State, Float[Array, ""]]:
    """Takes one of so many `steps`, and returns the new state and the batch's loss."""
    augmenting_key, attacking_key = jax.random.split(jax.random.fold_in(key, state.step))
    augment = jax.vmap(functools.partial(_augment, recipe.shift))
    images = augment(jax.random.split(augmenting_key, len(pixels)), pixels / 255)
    if recipe.adversarial_radius:
        images = _attack(recipe, attacking_key, state.parameters, images, labels)
    (loss, seen), gradients = jax.value_and_grad(_loss, has_aux=True)(
        state.parameters, images, labels, recipe
    )
    directions, optimizer = _optimizer(recipe).update(gradients, state.optimizer, state.parameters)
    rate = optax.warmup_cosine_decay_schedule(
        0, recipe.learning_rate, int(_WARM_UP_SHARE * steps), steps
    )(state.step)
    parameters = optax.tree.add_scale(state.parameters, -rate, directions)
    statistics = optax.incremental_update(seen, state.statistics, 1 - _STATISTICS_MEMORY)
    return State(state.step + 1, parameters, statistics, optimizer), loss


def _optimizer(recipe: Recipe) -> optax.GradientTransformation:
    smooth = optax.trace(0.9, nesterov=True) if recipe.optimizer == "sgd" else optax.scale_by_adam()
    return optax.chain(optax.add_decayed_weights(recipe.weight_decay), smooth)


def _loss(
    parameters: Tensors, images: Features, labels: Labels, recipe: Recipe
) -> tuple[Float[Array, ""], Any]:
    """Returns the mean loss, and the batch's statistics under the names of the running ones."""
    checkpoint = _Traced(parameters)
    logits = card(recipe.model).build(checkpoint)(images)
    if recipe.multi_label:
        losses = optax.sigmoid_binary_cross_entropy(logits, labels)
    else:
        losses = optax.softmax_cross_entropy(logits, labels)
    return losses.mean(), checkpoint.batch_statistics


def _augment(shift: int, key: PRNGKeyArray, image: Float[Array, "h w 3"]) -> Float[Array, "h w 3"]:
    shift_key, mirror_key = jax.random.split(key)
    row, column = jax.random.randint(shift_key, (2,), 0, 2 * shift + 1)
    padded = jnp.pad(image, ((shift, shift), (shift, shift), (0, 0)))
    image = jax.lax.dynamic_slice(padded, (row, column, 0), image.shape)
    return jnp.where(jax.random.bernoulli(mirror_key), image[:, ::-1], image)


def _attack(
    recipe: Recipe, key: PRNGKeyArray, parameters: Tensors, images: Features, labels: Labels
) -> Features:
    """L-inf PGD from a random point."""
    radius = recipe.adversarial_radius / 255
    lowest, highest = jnp.maximum(images - radius, 0), jnp.minimum(images + radius, 1)

    def ascend(_: Array, points: Features) -> Features:
        slope, _ = jax.grad(_loss, argnums=1, has_aux=True)(parameters, points, labels, recipe)
        stride = 2.5 * radius / recipe.adversarial_steps
        return jnp.clip(points + stride * jnp.sign(slope), lowest, highest)

    first = jax.random.uniform(key, images.shape, minval=lowest, maxval=highest)
    return jax.lax.fori_loop(0, recipe.adversarial_steps, ascend, first)
