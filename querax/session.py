"""Runs an attack on many images: validation, checks, batches and results."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from querax import inputs, loop, memory
from querax.attack import Attack
from querax.checks import Checks, check_model
from querax.consulting import require_access
from querax.eight_bit import ROUND_OFF
from querax.goals import Goal
from querax.group import Group
from querax.models import HostModel, as_model
from querax.result import History, Result
from querax.settings import require_integer
from querax.types import Key


class Interrupted(RuntimeError):
    """A host model raised, and nothing is lost: `error.session.finish()` goes on from there."""

    def __init__(self, session: "Session", cause: Exception) -> None:
        super().__init__(f"the model raised {type(cause).__name__}: {cause}")
        self.session = session


class Session:
    """A run that can be continued. It takes the arguments of `run`, which describes them.

    Attributes:
        checks: What the checks cost and found. Another session on the same model and
            attack can take it as `check`.
    """

    def __init__(
        self,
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
        batch_size: int | None = None,
        devices: Sequence[Any] | None = None,
        check: bool | Checks = True,
    ) -> None:
        inputs.require_attack(attack)
        require_integer("budget", budget, minimum=0)
        self._attack, self._model, self._budget = attack, as_model(model), int(budget)
        require_access(attack, self._model)
        self._key, self._quantize = inputs.typed_key(key), bool(quantize)
        self._images = inputs.image_batch("images", images)
        self._starts = None if starts is None else inputs.image_batch("starts", starts)
        if self._starts is not None and self._starts.shape != self._images.shape:
            raise ValueError(f"starts must be {self._images.shape}, not {self._starts.shape}")
        if quantize and attack.norm == "l0":
            _require_8_bit(self._images)
        self._goal = inputs.goal_batch(goal, len(self._images))
        self._id_words = inputs.id_words(ids, self._images)

        if batch_size is None:
            batch_size = min(len(self._images), memory.default_batch_size(self._images.shape[1:]))
        else:
            require_integer("batch_size", batch_size, minimum=1)
        self._batch_size = max(batch_size, 1)
        devices = jax.local_devices() if devices is None else list(devices)
        self._devices = devices[: 1 if isinstance(self._model, HostModel) else self._batch_size]
        self._slots = -(-self._batch_size // len(self._devices)) * len(self._devices)
        self._group_size = memory.group_size(
            self._model, len(self._images), self._batch_size, self._images.shape[1:]
        )

        self.checks = check if isinstance(check, Checks) else Checks()
        self._results: list[Result] = []
        self._group: Group | None = None
        if len(self._images):
            # Tracing costs no query, and raises on settings that do not fit.
            states = loop.init_batch.eval_shape(*self._init_arguments(0, 1))
            memory.require_room([states] * -(-self._group_size // self._slots), self._devices)
            if check is True and budget > 0:
                self.checks = check_model(attack, self._model, self._images, self._goal)

    def _init_arguments(self, first: int, end: int) -> tuple[Any, ...]:
        """Gathers one batch from image `first` on. Rows from `end` on are padding."""
        rows = np.arange(first, first + self._slots)
        budgets = np.where(rows < end, self._budget, 0).astype(np.int32)
        words, images, goal, starts = jax.tree.map(
            lambda array: array[np.minimum(rows, end - 1)],
            (self._id_words, self._images, self._goal, self._starts),
        )
        per_image = (words, images, goal, budgets, starts)
        return self._attack, self._key, *per_image, self.checks.clearance, self._quantize

    def group(self, first: int, size: int) -> Group:
        """Returns up to `size` images from image `first` on, for a caller to advance."""
        end = min(first + size, len(self._images))
        batches = [
            loop.init_batch(*self._init_arguments(begin, end))
            for begin in range(first, end, self._slots)
        ]
        states = loop.join_rows(batches) if len(batches) > 1 else batches[0]
        return Group(self._attack, self._model, states, end - first, self._slots, self._devices)

    def finish(self, progress: Callable[[int], object] | None = None) -> Result:
        """Runs what is left, and returns the results for all images."""
        while (first := len(self._results) * self._group_size) < len(self._images):
            self._group = self._group or self.group(first, self._group_size)
            while not self._group.done:
                try:
                    self._group.advance()
                except Exception as error:
                    if isinstance(self._model, HostModel):
                        raise Interrupted(self, error) from error
                    raise
                if progress is not None:
                    progress(first * self._budget + self._group.settled_queries)
            self._results.append(self._group.result())
            self._group = None
        return self._joined()

    def _joined(self) -> Result:
        parts = self._results
        history = History.join(
            [part.history.after(index * self._group_size) for index, part in enumerate(parts)]
        )
        columns = [(p.adversarial, p.distance, p.queries, p.status, p.diagnostics) for p in parts]
        if not columns:
            counts = np.zeros(0, np.int32)
            columns = [(self._images, np.zeros(0, np.float32), counts, counts, {})]
        best, distance, queries, status, diagnostics = jax.tree.map(
            lambda *rows: np.concatenate(rows), *columns
        )
        return Result(best, distance, queries, status, history, self.checks.queries, diagnostics)


def _require_8_bit(images: np.ndarray) -> None:
    if any(np.any(np.abs(image - np.round(image * 255) / 255) > ROUND_OFF) for image in images):
        raise ValueError(
            "with quantize=True a sparse attack needs 8-bit images, since rounding "
            "would change every pixel; round the images first"
        )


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
    batch_size: int | None = None,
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
        batch_size: How many images the model sees at once. The default suits their size.
        devices: The devices that share each batch. The default is all local ones.
        check: Whether to check the model first, with at most 19 queries.
        progress: Called now and then with a count that ends at `len(images) * budget`.

    Raises:
        ValueError: If an argument is malformed, or the model fails a check.
        Interrupted: If a host model raises part-way. The run can be continued.
    """
    session = Session(
        attack,
        model,
        images,
        goal,
        key=key,
        budget=budget,
        starts=starts,
        ids=ids,
        quantize=quantize,
        batch_size=batch_size,
        devices=devices,
        check=check,
    )
    return session.finish(progress)
