"""What is known about every image of a run, on the host. It is also the checkpoint."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float, Int

from querax.driver import State
from querax.precision import Precision
from querax.result import History, Result
from querax.status import Status

Indices = Int[np.ndarray, " some"]

# These arrays, the history and the diagnostics are the format that every release reads.
_COLUMNS = ("best", "distance", "queries", "status", "confirming_queries")


class Ledger:
    """One row for each image.

    Attributes:
        searches: By image, the leaves of a search that is not in a slot, if it may go on.
        restarted_at: The queries that an image had made when its search was lost.
    """

    def __init__(self, images: Float[np.ndarray, "b h w c"], blank: State | None) -> None:
        self.best = np.fmax(images, 0)  # `fmax` turns NaN into 0.
        self.best.clip(max=1, out=self.best)
        self.distance = np.full(len(images), np.inf, np.float32)
        counts = np.zeros((4, len(images)), np.int32)
        self.queries, self.status, self.confirming_queries, self.restarted_at = counts
        self.diagnostics: dict[str, np.ndarray] = {}
        self.searches: dict[int, list[np.ndarray]] = {}
        self._history: list[History] = []
        self._fingerprint = {name: _form(leaf) for name, leaf in _named_leaves(blank).items()}

    @property
    def running(self) -> Bool[np.ndarray, " images"]:
        return self.status == Status.RUNNING

    def note_progress(self, images: Indices, slots: Indices, states: State, trace: Any) -> None:
        """Takes the counts of the `images` in these `slots`, and the improvements in `trace`."""
        trace = np.asarray(trace)[slots]
        before = np.minimum.accumulate(np.column_stack([self.distance[images], trace]), axis=1)
        row, place = np.nonzero(trace < before[:, :-1])
        if len(row):
            counts = (self.queries[images[row]] + place + 1).astype(np.int32)
            self._history.append(History(images[row].astype(np.int32), counts, trace[row, place]))
        for name in ("distance", "queries", "status", "confirming_queries"):
            getattr(self, name)[images] = np.asarray(getattr(states, name))[slots]

    def note_results(
        self, images: Indices, slots: Indices, states: State, diagnostics: Mapping[str, Any]
    ) -> None:
        # Fresh memory for a copy of the batch would cost as much as dozens of steps on a GPU.
        best = np.asarray(states.best)
        for image, slot in zip(images, slots, strict=True):
            self.best[image] = best[slot]
        for name, values in diagnostics.items():
            blank = np.zeros((len(self.best), *values.shape[1:]), values.dtype)
            self.diagnostics.setdefault(name, blank)[images] = np.asarray(values)[slots]

    def note_searches(self, images: Indices, slots: Indices, states: State) -> None:
        if len(images):
            leaves = [_to_numpy(leaf) for leaf in jax.tree.leaves(_private(states))]
            for image, slot in zip(images.tolist(), slots, strict=True):
                self.searches[image] = [leaf[slot].copy() for leaf in leaves]

    def carry_on(self, images: Indices, slots: Indices, fresh: State) -> State:
        """Gives the `fresh` states in these `slots` all that their `images` have done before."""
        begun = self.queries[images] > 0
        if not begun.any():
            return fresh
        images, slots = images[begun], slots[begun]
        columns = {name: np.array(getattr(fresh, name)) for name in _COLUMNS}
        for name, column in columns.items():
            column[slots] = getattr(self, name)[images]
        leaves, structure = jax.tree.flatten(_private(fresh))
        arrays = [np.array(_to_numpy(leaf)) for leaf in leaves]
        for image, slot in zip(images.tolist(), slots, strict=True):
            for array, row in zip(arrays, self.searches.pop(image, ()), strict=False):
                array[slot] = row
        restored = map(_from_numpy, arrays, leaves, strict=True)
        search, evidence, draft = jax.tree.unflatten(structure, restored)
        if draft is not None:  # A search that starts again has only the result to beat.
            draft = draft._replace(distance=np.minimum(draft.distance, columns["distance"]))
        task = fresh.task.replace(queries=columns.pop("queries"))
        return fresh.replace(task=task, search=search, evidence=evidence, draft=draft, **columns)

    def result(self, check_queries: int, is_random: bool) -> Result:
        history = History.join(self._history)
        order = np.lexsort((history.queries, history.image))
        history = History(*(column[order] for column in history))
        return Result(
            self.best,
            self.distance,
            self.queries,
            self.status,
            history,
            check_queries,
            self.diagnostics,
            self.confirming_queries,
            is_random,
        )

    def to_arrays(self) -> dict[str, np.ndarray]:
        leaves = zip(*self.searches.values(), strict=True)
        return {
            **{name: getattr(self, name).copy() for name in _COLUMNS},
            **_prefixed("history", History.join(self._history)._asdict()),
            **_prefixed("diagnostics", self.diagnostics),
            **dict(zip(self._fingerprint, map(np.stack, leaves), strict=False)),
            "searching.images": np.array(list(self.searches), np.int32),
            "searching.restarted_at": self.restarted_at.copy(),
        }

    def restore(self, arrays: Mapping[str, np.ndarray], budget: int) -> None:
        """Reads what `to_arrays` wrote. Some images run again.

        One that used up a smaller budget goes on. One that bad answers spoiled begins anew.
        """
        for name in _COLUMNS:
            # Checkpoints from before there were fast searches lack their column.
            getattr(self, name)[:] = arrays[name] if name in _COLUMNS[:4] else arrays.get(name, 0)
        if self.queries.max(initial=0) > budget:
            raise ValueError(f"the checkpoint has made more queries than the budget of {budget}")
        self._history = [History(*(arrays[f"history.{name}"] for name in History._fields))]
        for name, values in arrays.items():
            if name.startswith("diagnostics."):
                self.diagnostics[name.removeprefix("diagnostics.")] = np.array(values)
        self.status[(self.status == Status.BUDGET_SPENT) & (self.queries < budget)] = Status.RUNNING
        spoiled = (self.status == Status.INVALID_SCORES) & np.isinf(self.distance)
        self.status[spoiled], self.queries[spoiled] = Status.RUNNING, 0

        stored = {name: rows for name, rows in arrays.items() if name.startswith("search.")}
        if {name: _form(rows) for name, rows in stored.items()} == self._fingerprint != {}:
            self.restarted_at[:] = arrays["searching.restarted_at"]
            for row, image in enumerate(arrays["searching.images"].tolist()):
                self.searches[image] = [stored[name][row] for name in self._fingerprint]
        lost = self.running & ~np.isin(np.arange(len(self.best)), list(self.searches))
        self.restarted_at[lost | spoiled] = self.queries[lost | spoiled]


def stored_precision(arrays: Mapping[str, np.ndarray]) -> Precision:
    """Returns the precision in which a checkpoint's searches go on, or "auto" if it has none."""
    if "search.2.image" in arrays:
        return "fast"
    return "highest" if any(name.startswith("search.") for name in arrays) else "auto"


def _private(states: State) -> tuple[Any, Any, Any]:
    """Returns the part of a state that may change from one release to the next."""
    return states.search, states.evidence, states.draft


def _named_leaves(states: State | None) -> dict[str, Any]:
    leaves = jax.tree.leaves_with_path(states and _private(states))
    return {f"search.{jax.tree_util.keystr(p, simple=True, separator='.')}": x for p, x in leaves}


def _form(rows: Any) -> tuple[tuple[int, ...], Any]:
    """A stored search is used only if its arrays have the names and forms that the attack's do."""
    rows = jax.eval_shape(jax.random.key_data, rows) if _is_key(rows) else rows
    return rows.shape[1:], rows.dtype


def _prefixed(prefix: str, arrays: Mapping[Any, np.ndarray]) -> dict[str, np.ndarray]:
    return {f"{prefix}.{name}": array.copy() for name, array in arrays.items()}


def _is_key(leaf: Any) -> bool:
    return jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _to_numpy(leaf: Any) -> np.ndarray:
    return np.asarray(jax.random.key_data(leaf) if _is_key(leaf) else leaf)


def _from_numpy(array: np.ndarray, like: Any) -> Any:
    if _is_key(like):
        return jax.random.wrap_key_data(jnp.asarray(array), impl=jax.random.key_impl(like))
    return array
