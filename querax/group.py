"""Some images in progress, which take turns in the slots of one compiled loop."""

import functools
import math
import time
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from querax import driver, loop, schedule
from querax.attack import Attack
from querax.consulting import consult
from querax.driver import State
from querax.models import HostModel, JaxModel, Model
from querax.result import History, Result
from querax.status import Status

_SECONDS_PER_CHUNK = 1.0
# The pixels of all queries, from which a run repays compiling a narrower loop for its end.
_LONG_RUN = 5e7


class Group:
    """Advances the states of some images, a chunk at a time.

    Where chunks end has no effect on the results. Rows of `states` beyond `size` are
    padding, with no budget.
    """

    def __init__(
        self,
        attack: Attack,
        model: Model,
        states: State,
        size: int,
        slots: int,
        devices: Sequence[Any],
    ) -> None:
        self._attack, self._size, self._slots, self._devices = attack, size, slots, devices
        self._mesh = Mesh(np.array(devices), (loop.AXIS,)) if len(devices) > 1 else None
        self._split: Any = devices[0]
        whole: Any = devices[0]
        if self._mesh is not None:
            self._split = NamedSharding(self._mesh, PartitionSpec(loop.AXIS))
            whole = NamedSharding(self._mesh, PartitionSpec())
        self._model = model if isinstance(model, HostModel) else jax.device_put(model, whole)
        self._budgets = np.array(states.task.budget)
        self._may_narrow = (
            isinstance(model, JaxModel)
            and devices[0].platform == "cpu"
            and slots > len(devices)
            and self._budgets.sum(dtype=float) * math.prod(states.best.shape[1:3]) >= _LONG_RUN
        )
        self._history: list[History] = []
        self._chunk_steps = 1
        self._caches: dict[int, Any] = {}  # The model's, by the number of slots.
        self._begin(states, schedule.Turn(np.arange(slots), 0))

    def _begin(self, states: State, turn: schedule.Turn) -> None:
        self._resting = jax.device_put(states, self._devices[0])
        self._active: State | None = None  # The turn's rows, while they are ahead of `_resting`.
        self._turn = turn
        self._queries, self._distance = np.array(states.queries), np.array(states.distance)
        self._running = np.asarray(states.status) == Status.RUNNING

    @property
    def done(self) -> bool:
        return not self._running.any()

    @property
    def settled_queries(self) -> int:
        """The queries made, plus those that finished images no longer need."""
        return int(np.where(self._running, self._queries, self._budgets).sum())

    def advance(self) -> None:
        """Makes up to a second's worth of queries, or one for each image of a host model."""
        if self._turn.steps == 0 or not self._running[self._turn.rows].any():
            self._change_turn()
        rows = self._turn.rows
        if self._active is None:
            taken = self._resting if self._takes_all else loop.take_rows(self._resting, rows)
            self._active = jax.device_put(taken, self._split)
        if isinstance(self._model, HostModel):
            steps, self._active = 1, self._query_host(self._model, self._active)
            trace = np.array(self._active.distance)[:, None]
        else:
            steps = min(self._chunk_steps, self._turn.steps)
            self._active, trace = self._run_chunk(self._model, self._active, steps)
        self._turn = schedule.Turn(rows, self._turn.steps - steps)

        slot, step = np.nonzero(trace < np.column_stack([self._distance[rows], trace[:, :-1]]))
        if len(slot):
            counts = (self._queries[rows[slot]] + step + 1).astype(np.int32)
            self._history.append(History(rows[slot].astype(np.int32), counts, trace[slot, step]))
        self._queries[rows], self._distance[rows] = self._active.queries, self._active.distance
        self._running[rows] = np.asarray(self._active.status) == Status.RUNNING

    @property
    def _takes_all(self) -> bool:
        return np.array_equal(self._turn.rows, np.arange(len(self._budgets)))

    def _change_turn(self) -> None:
        counts = self._queries, self._budgets, self._running
        turn = schedule.next_turn(*counts, self._slots, len(self._devices), self._may_narrow)
        if set(turn.rows) == set(self._turn.rows):
            turn = turn._replace(rows=self._turn.rows)
        else:
            self._states()
        self._turn = turn

    def _states(self) -> State:
        """Puts the turn's rows back, and returns the states of all images."""
        if self._active is not None:
            active, self._active = jax.device_put(self._active, self._devices[0]), None
            self._resting = (
                active if self._takes_all else loop.put_rows(self._resting, self._turn.rows, active)
            )
        return self._resting

    def _run_chunk(self, model: JaxModel, states: State, steps: int) -> tuple[State, np.ndarray]:
        started, slots = time.monotonic(), len(states.distance)
        if slots not in self._caches:
            self._caches = {slots: jax.device_put(model.empty_cache(states.best), self._split)}
        states, trace, self._caches[slots] = loop.run_chunk(
            self._attack, model, states, steps, self._caches[slots], self._mesh
        )
        distances = np.asarray(trace)
        pace = steps / max(time.monotonic() - started, 1e-6)
        self._chunk_steps = int(np.clip(pace * _SECONDS_PER_CHUNK, 1, loop.LONGEST_CHUNK))
        return states, distances

    def _query_host(self, model: HostModel, states: State) -> State:
        queries, running = loop.ask_batch(self._attack, states), self._running[self._turn.rows]
        asked = jax.tree.map(lambda rows: np.asarray(rows)[running], (queries, states.task.goal))

        def in_their_slots(answered: np.ndarray) -> np.ndarray:
            rows = np.zeros((len(running), *answered.shape[1:]), answered.dtype)
            rows[running] = answered
            return rows

        answers = jax.tree.map(in_their_slots, consult(self._attack, model, *asked))
        return loop.tell_batch(self._attack, states, queries, answers, model.outputs)

    def result(self) -> Result:
        """Returns the results so far."""
        states = self._states()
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
        return (
            {f"history.{name}": column for name, column in history.items()}
            | {"turn.rows": self._turn.rows, "turn.steps": np.array(self._turn.steps)}
            | {
                _name(path): _to_numpy(leaf)[: self._size]
                for path, leaf in jax.tree.leaves_with_path(self._states())
            }
        )

    def restore(self, arrays: Mapping[str, np.ndarray]) -> None:
        """Continues from the `snapshot` of a group with the same attack and images."""

        def read(path: Any, leaf: Any) -> Any:
            rows = _to_numpy(leaf)
            rows[: self._size] = arrays[_name(path)]
            return jax.random.wrap_key_data(jnp.asarray(rows)) if _is_key(leaf) else rows

        states = jax.tree.map_with_path(read, self._states())
        rows = arrays.get("turn.rows", np.zeros(0, int))
        # On another number of devices the stored turn does not fit, and a new one begins.
        fits = len(rows) in (self._slots, len(self._devices)) and max(rows) < len(self._budgets)
        stored = schedule.Turn(np.array(rows), int(arrays["turn.steps"])) if fits else self._turn
        self._begin(states, stored)
        self._history = [History(*(arrays[f"history.{name}"] for name in History._fields))]


def _to_numpy(leaf: Any) -> np.ndarray:
    return np.array(jax.random.key_data(leaf) if _is_key(leaf) else leaf)


def _name(path: Any) -> str:
    return "state." + jax.tree_util.keystr(path, simple=True, separator=".")


def _is_key(leaf: Any) -> bool:
    return jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)
