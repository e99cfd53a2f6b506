"""One device-sized batch in progress, with the history drained from it."""

import functools
import time
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from querax import driver, loop
from querax.attack import Attack
from querax.consulting import consult
from querax.driver import State
from querax.models import HostModel, Model
from querax.result import History, Result
from querax.status import Status

_SECONDS_PER_CHUNK = 1.0


class Batch:
    """Advances the states of some images, a chunk at a time.

    Where chunks end has no effect on the results. Rows of `states` beyond `size` are
    padding, with no budget.
    """

    def __init__(
        self, attack: Attack, model: Model, states: State, size: int, devices: Sequence[Any]
    ) -> None:
        self._attack, self._size = attack, size
        self._mesh = Mesh(np.array(devices), (loop.AXIS,)) if len(devices) > 1 else None
        self._split: Any = devices[0]
        whole: Any = devices[0]
        if self._mesh is not None:
            self._split = NamedSharding(self._mesh, PartitionSpec(loop.AXIS))
            whole = NamedSharding(self._mesh, PartitionSpec())
        self._model = model if isinstance(model, HostModel) else jax.device_put(model, whole)
        self._states = jax.device_put(states, self._split)
        self._history: list[History] = []
        self._steps = 1

    @property
    def done(self) -> bool:
        return not self._running().any()

    @property
    def settled_queries(self) -> int:
        """The queries made, plus those that finished images no longer need."""
        task = self._states.task
        return int(np.where(self._running(), task.queries, task.budget).sum())

    def advance(self) -> None:
        """Makes about a second's worth of queries, or one for each image of a host model."""
        queries, distance = np.array(self._states.queries), np.array(self._states.distance)
        if isinstance(self._model, HostModel):
            self._states = self._query_host(self._model)
            trace = np.array(self._states.distance)[:, None]
        else:
            started = time.monotonic()
            self._states, trace = loop.run_chunk(
                self._attack, self._model, self._states, self._steps, self._mesh
            )
            trace = np.asarray(trace)
            pace = self._steps / max(time.monotonic() - started, 1e-6)
            self._steps = int(np.clip(pace * _SECONDS_PER_CHUNK, 1, loop.LONGEST_CHUNK))
        image, step = np.nonzero(trace < np.column_stack([distance, trace[:, :-1]]))
        if len(image):
            counts = (queries[image] + step + 1).astype(np.int32)
            self._history.append(History(image.astype(np.int32), counts, trace[image, step]))

    def _query_host(self, model: HostModel) -> State:
        queries, running = loop.ask_batch(self._attack, self._states), self._running()
        asked = jax.tree.map(
            lambda rows: np.asarray(rows)[running], (queries, self._states.task.goal)
        )

        def in_their_slots(answered: np.ndarray) -> np.ndarray:
            rows = np.zeros((len(running), *answered.shape[1:]), answered.dtype)
            rows[running] = answered
            return rows

        answers = jax.tree.map(in_their_slots, consult(self._attack, model, *asked))
        return loop.tell_batch(self._attack, self._states, queries, answers, model.outputs)

    def _running(self) -> np.ndarray:
        return np.asarray(self._states.status) == Status.RUNNING

    def result(self) -> Result:
        """Returns the results so far."""
        states = self._states
        diagnostics = jax.vmap(functools.partial(driver.diagnostics, self._attack))(states)
        best, distance, queries, status, diagnostics = jax.tree.map(
            lambda rows: np.asarray(rows)[: self._size].copy(),
            (states.best, states.distance, states.queries, states.status, diagnostics),
        )
        history = History.join(self._history)
        order = np.lexsort((history.queries, history.image))
        history = History(*(column[order] for column in history))
        return Result(best, distance, queries, status, history, 0, diagnostics)

    def snapshot(self) -> dict[str, np.ndarray]:
        """Returns all that `restore` needs, as named arrays. Padding is left out."""
        history = History.join(self._history)._asdict()
        return {f"history.{name}": column for name, column in history.items()} | {
            _name(path): _to_numpy(leaf)[: self._size]
            for path, leaf in jax.tree.leaves_with_path(self._states)
        }

    def restore(self, arrays: Mapping[str, np.ndarray]) -> None:
        """Continues from the `snapshot` of a batch with the same attack and images."""

        def read(path: Any, leaf: Any) -> Any:
            rows = _to_numpy(leaf)
            rows[: self._size] = arrays[_name(path)]
            return jax.random.wrap_key_data(jnp.asarray(rows)) if _is_key(leaf) else rows

        self._states = jax.device_put(jax.tree.map_with_path(read, self._states), self._split)
        self._history = [History(*(arrays[f"history.{name}"] for name in History._fields))]


def _to_numpy(leaf: Any) -> np.ndarray:
    return np.array(jax.random.key_data(leaf) if _is_key(leaf) else leaf)


def _name(path: Any) -> str:
    return "state." + jax.tree_util.keystr(path, simple=True, separator=".")


def _is_key(leaf: Any) -> bool:
    return jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)
