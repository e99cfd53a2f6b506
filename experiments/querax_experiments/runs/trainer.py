"""Feeds images to the training step, and keeps its one checkpoint file."""

import dataclasses
import functools
import json
import math
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import numpy as np
import safetensors
import safetensors.numpy
from tqdm import tqdm

from querax.levels import LEVELS
from querax.models import as_model
from querax_experiments.data.datasets import Dataset, Labelled, images_sha256, readable
from querax_experiments.data.images import REVISION
from querax_experiments.runs import files, resuming
from querax_experiments.runs.classifier import top_labels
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
        self.names = [name for name, _ in readable(labelled, self._read)]
        if not self.names:
            raise ValueError(f"none of the images in {dataset.location} can be read")
        self.labels = np.zeros((len(self.names), classes), np.float32)
        for row, name in zip(self.labels, self.names, strict=True):
            row[labelled[name]] = 1
        self.sha256 = images_sha256({name: dataset.sha256(name) for name in self.names}, labelled)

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
    """One training run."""

    recipe: Recipe
    seed: int  # Decides the first weights, the order of the images and their augmentation.
    identity: dict[str, Any]  # What else must be the same for the run to be resumed.
    examples: Examples
    tests: Examples | None  # The images on which accuracy is measured after each epoch.
    out: Path  # The checkpoint.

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
        key = jax.random.key(self.seed)
        progress = tqdm(total=self._steps, initial=done, unit="step", disable=None)
        with progress, resuming.checkpointing(checkpoint_seconds) as pause:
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
                    if done < self._steps:
                        pause(functools.partial(self._save, state))
                    else:
                        self._save(state)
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
        rows = np.split(np.arange(count), range(size, count, size))
        hits = [
            np.take_along_axis(labels, top_labels(model, LEVELS[pixels], 1), axis=1)
            for pixels, labels in self.tests.batches(rows)
        ]
        return np.concatenate(hits).mean()

    def _save(self, state: State) -> None:
        step = int(state.step)
        tensors = training.to_tensors(self.recipe, state, resumable=step < self._steps)
        facts = {"format_version": FORMAT_VERSION, "step": step, "settings": self._settings}
        contiguous = jax.tree.map(np.ascontiguousarray, tensors)
        metadata = {_METADATA_KEY: json.dumps(facts)}
        files.replace(self.out, safetensors.numpy.save(contiguous, metadata))

    def _stored_step(self) -> int:
        facts = _stored_facts(self.out)
        resuming.require_same(self.out, facts["settings"], self._settings)
        return facts["step"]


def revision_of(out: Path) -> int:
    """Returns the revision of the rules by which the training in `out` reads its images."""
    return _stored_facts(out)["settings"].get("revision", 1) if out.exists() else REVISION


def _stored_facts(out: Path) -> dict[str, Any]:
    try:
        with safetensors.safe_open(out, "numpy") as file:
            facts = json.loads((file.metadata() or {})[_METADATA_KEY])
    except (safetensors.SafetensorError, KeyError) as error:
        raise ValueError(f"{out} is another file; give --out a new name") from error
    if facts["format_version"] != FORMAT_VERSION:
        raise ValueError(f"{out} has format version {facts['format_version']}; upgrade")
    return facts
