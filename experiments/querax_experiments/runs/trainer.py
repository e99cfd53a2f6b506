"""Feeds images to the training step, and keeps its one checkpoint file."""

import dataclasses
import functools
import json
import math
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import numpy as np
import safetensors
import safetensors.numpy
from absl import logging
from tqdm import tqdm

from querax.levels import LEVELS
from querax.models import as_model
from querax_experiments.data.datasets import Dataset, Labelled
from querax_experiments.runs import files
from querax_experiments.runs.classifier import top_labels
from querax_experiments.runs.signals import stop_requests
from querax_models import card, training
from querax_models.checkpoint import Checkpoint, read_tensors
from querax_models.registry import build
from querax_models.training import Recipe, State

FORMAT_VERSION = 1

_METADATA_KEY = "querax_training"
_CACHE_BYTES = 2**30


class Examples:
    """Labelled images at one size. They stream from disk, past a cache of 1 GiB."""

    def __init__(self, dataset: Dataset, labelled: Labelled, side: int, classes: int) -> None:
        shape = (side, side, 3)
        read = functools.partial(dataset.read, shape=shape, resize="squash")
        self._read = functools.lru_cache(_CACHE_BYTES // math.prod(shape))(read)
        for name, labels in labelled.items():
            if not labels or max(labels) >= classes:
                raise ValueError(f"{dataset.location / name} has none of the model's labels")
        self.names = [name for name in labelled if self._is_readable(name)]
        if not self.names:
            raise ValueError(f"none of the images in {dataset.location} can be read")
        self.labels = np.zeros((len(self.names), classes), np.float32)
        for row, name in zip(self.labels, self.names, strict=True):
            row[labelled[name]] = 1

    def _is_readable(self, name: str) -> bool:
        try:
            self._read(name)
        except ValueError as error:
            logging.warning("left out: %s", error)
            return False
        return True

    def batches(self, rows: Sequence[np.ndarray]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yields pixels and labels, and reads the next batch meanwhile."""

        def read(some: np.ndarray) -> np.ndarray:
            return np.stack([self._read(self.names[row]) for row in some])

        with ThreadPoolExecutor(1) as reader:
            coming = reader.submit(read, rows[0])
            for some, following in zip(rows, [*rows[1:], rows[-1]], strict=True):
                pixels, coming = coming.result(), reader.submit(read, following)
                yield pixels, self.labels[some]


@dataclasses.dataclass(frozen=True)
class Trainer:
    """One training run.

    Attributes:
        recipe: How to train.
        seed: Decides the first weights, the order of the images and their augmentation.
        identity: What else must be the same for the run to be resumed.
        examples: The training images.
        tests: The images on which accuracy is measured after each epoch, if any.
        out: The checkpoint.
    """

    recipe: Recipe
    seed: int
    identity: dict[str, Any]
    examples: Examples
    tests: Examples | None
    out: Path

    @property
    def _settings(self) -> dict[str, Any]:
        return dataclasses.asdict(self.recipe) | {"seed": self.seed} | self.identity

    @property
    def _steps_per_epoch(self) -> int:
        return max(len(self.examples.names) // self.recipe.batch_size, 1)

    @property
    def _steps(self) -> int:
        return self._steps_per_epoch * self.recipe.epochs

    def run(self, initial_weights: Path | None, checkpoint_seconds: float) -> None:
        with files.sole_writer(self.out.with_name(f".{self.out.name}.lock"), self.out):
            done = self._stored_step() if self.out.exists() else 0
            if done == self._steps:
                return
            if self.out.exists():
                state = training.resume(self.recipe, done, read_tensors(self.out), self.out)
            else:
                tensors = read_tensors(initial_weights) if initial_weights else {}
                state = training.init(self.recipe, self.seed, tensors, initial_weights)
            self._train(state, done, checkpoint_seconds)

    def _train(self, state: State, done: int, checkpoint_seconds: float) -> None:
        key, saved_at = jax.random.key(self.seed), time.monotonic()
        progress = tqdm(total=self._steps, initial=done, unit="step", disable=None)
        with progress, stop_requests() as stop:
            while done < self._steps:
                epoch, first = divmod(done, self._steps_per_epoch)
                losses = []
                for batch in self.examples.batches(self._epoch_rows(epoch)[first:]):
                    state, loss = training.train_step(self.recipe, self._steps, state, key, *batch)
                    losses.append(float(loss))
                    if not math.isfinite(losses[-1]):
                        raise ValueError("the loss is no longer finite; lower --learning_rate")
                    done += 1
                    progress.update()
                    is_due = time.monotonic() - saved_at >= checkpoint_seconds
                    if is_due or stop.is_set() or done == self._steps:
                        self._save(state)
                        saved_at = time.monotonic()
                    if stop.is_set():
                        raise KeyboardInterrupt
                tested = f", test accuracy {self._accuracy(state):.1%}" if self.tests else ""
                progress.write(f"epoch {epoch + 1}: loss {np.mean(losses):.3f}{tested}")

    def _epoch_rows(self, epoch: int) -> list[np.ndarray]:
        """Shuffles the images, and leaves out those beyond the last full batch."""
        order = np.random.default_rng([self.seed, epoch]).permutation(len(self.examples.names))
        kept = order[: self._steps_per_epoch * self.recipe.batch_size]
        return np.split(kept, self._steps_per_epoch)

    def _accuracy(self, state: State) -> float:
        """Returns the share of test images with a true label on top, as `load` would see them."""
        assert self.tests is not None
        tensors = training.to_tensors(self.recipe, state, resumable=False)
        model = as_model(build(card(self.recipe.model), Checkpoint(tensors, self.out)))
        count, size = len(self.tests.names), self.recipe.batch_size
        correct = sum(
            np.take_along_axis(labels, top_labels(model, LEVELS[pixels], 1), axis=1).sum()
            for pixels, labels in self.tests.batches(
                np.split(np.arange(count), range(size, count, size))
            )
        )
        return correct / count

    def _save(self, state: State) -> None:
        step = int(state.step)
        tensors = training.to_tensors(self.recipe, state, resumable=step < self._steps)
        facts = {"format_version": FORMAT_VERSION, "step": step, "settings": self._settings}
        contiguous = jax.tree.map(np.ascontiguousarray, tensors)
        metadata = {_METADATA_KEY: json.dumps(facts)}
        files.replace(self.out, safetensors.numpy.save(contiguous, metadata))

    def _stored_step(self) -> int:
        try:
            with safetensors.safe_open(self.out, "numpy") as file:
                facts = json.loads((file.metadata() or {})[_METADATA_KEY])
        except (safetensors.SafetensorError, KeyError) as error:
            raise ValueError(f"{self.out} is another file; give --out a new name") from error
        if facts["format_version"] != FORMAT_VERSION:
            raise ValueError(f"{self.out} has format version {facts['format_version']}; upgrade")
        if differences := [
            f"other {name}" if name in ("images", "initial_weights") else f"--{name} was {value}"
            for name, value in facts["settings"].items()
            if self._settings[name] != value
        ]:
            raise ValueError(
                f"{self.out} holds another training run ({'; '.join(differences)}); "
                "repeat its command to resume it, or give --out a new name"
            )
        return facts["step"]
