"""The one call that attacks a batch of images."""

from collections.abc import Callable, Sequence
from typing import Any

from querax.attack import Attack
from querax.checks import Checks
from querax.goals import Goal
from querax.precision import Precision
from querax.result import Result
from querax.session import Session
from querax.types import Key


def run(
    attack: Attack,
    model: Any,
    images: Any,
    goal: Goal,
    *,
    key: Key,
    budget: int = 5000,
    starts: Any = None,
    ids: Sequence[Any] | None = None,
    quantize: bool = False,
    stop_at: float | None = None,
    mask: Any = None,
    precision: Precision = "auto",
    batch_size: int | None = None,
    width: int | None = None,
    devices: Sequence[Any] | None = None,
    check: bool | Checks = True,
    progress: Callable[[int], object] | None = None,
) -> Result:
    """Attacks every image, and returns the closest adversarial image found for each.

    Args:
        attack: The attack and its settings.
        model: A Flax NNX module, a `JaxModel` or a `HostModel`.
        images: `[B, H, W, C]`, as floats in [0, 1] or as uint8.
        goal: From `untargeted` or `targeted`, with one row for each image.
        key: A PRNG key. Each image's own key comes from it and from the image's id.
        budget: The most queries for each image, those of its source and start included.
        starts: Images that meet the goal. Targeted label-only attacks need them.
        ids: An integer or a string for each image. The default is a hash of its content.
        quantize: Whether results must be 8-bit images, which survive being saved as PNG.
        stop_at: An image stops once its result is within this distance.
        mask: `[H, W]` or `[B, H, W]`, true at the pixels that may change.
        precision: "fast" searches a JAX model in reduced precision, and confirms each result in
            full precision. "highest" never does. "auto" is fast where that pays.
        batch_size: The most rows in a model call. The default suits the images' size.
        width: The most queries of one image in a model call. The default fills the batch.
        devices: The devices that share each batch. The default is all local ones.
        check: Whether to check the model first, or `Checks` that say what is known of it.
        progress: Called now and then with a count that ends at `len(images) * budget`.

    Raises:
        ValueError: If an argument is malformed, or the model fails a check.
        Interrupted: If a host model raises or breaks down. The run can be continued.

    Example:
        >>> result = querax.run(RandomWalk(), model, images, goal, key=key, budget=300)
        >>> result.found.tolist(), result.queries.tolist()
        ([True, True], [300, 300])
    """
    # A session takes every argument but the last, under the same name.
    arguments = dict(locals())
    del arguments["progress"]
    return Session(**arguments).finish(progress)
