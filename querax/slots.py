"""The images that are in progress on the devices."""

import time

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Bool

from querax import loop
from querax.attack import Attack
from querax.consulting import consult
from querax.driver import State
from querax.in_flight import Dispatcher
from querax.layout import Layout
from querax.models import HostModel, JaxModel, Model

EMPTY = -1
_SECONDS_PER_CHUNK = 1.0


class Slots:
    """A batch of states, and the model that they query.

    Attributes:
        images: The image in each slot, or `EMPTY`.
        states: Their states. That of an empty slot is done.
    """

    states: State

    def __init__(
        self, attack: Attack, model: Model, layout: Layout, dispatcher: Dispatcher | None
    ) -> None:
        self._dispatcher = dispatcher
        self.images = np.full(layout.slots, EMPTY)
        self._width, self._pieces = layout.width, layout.pieces
        self._chunk_calls, self._mesh = 1, None
        whole = self._split = layout.devices[0]
        if len(layout.devices) > 1:
            self._mesh = Mesh(np.array(layout.devices), (loop.AXIS,))
            self._split = NamedSharding(self._mesh, PartitionSpec(loop.AXIS))
            whole = NamedSharding(self._mesh, PartitionSpec())
        self._attack = jax.device_put(attack, whole)
        self._model = model if isinstance(model, HostModel) else jax.device_put(model, whole)

    def load(self, states: State, replaced: Bool[np.ndarray, " slots"]) -> None:
        states = jax.device_put(states, self._split)
        if not replaced.all():
            states = jax.device_put(loop.replace_slots(self.states, states, replaced), self._split)
        self.states = states

    def advance(self, most_calls: int) -> tuple[int, loop.Trace]:
        """Calls a host model once, or a JAX model for about a second. Returns how often."""
        if isinstance(self._model, HostModel):
            return 1, self._call_host(self._model)
        calls = min(self._chunk_calls, most_calls)
        return calls, self._run_chunk(self._model, calls)

    def _run_chunk(self, model: JaxModel, calls: int) -> loop.Trace:
        started = time.monotonic()
        options = {"width": self._width, "pieces": self._pieces, "mesh": self._mesh}
        self.states, trace = loop.run_chunk(self._attack, model, self.states, calls, **options)
        trace.block_until_ready()
        pace = calls / max(time.monotonic() - started, 1e-6)
        self._chunk_calls = int(np.clip(pace * _SECONDS_PER_CHUNK, 1, loop.LONGEST_CHUNK))
        return trace

    def _call_host(self, model: HostModel) -> loop.Trace:
        queries, counts = loop.ask_batch(self._attack, self.states, width=self._width)
        meant = np.arange(self._width) < np.asarray(counts)[:, None]
        about = self.states.task.goal, self.states.evidence.scale
        goals, scales = jax.tree.map(lambda rows: np.asarray(rows)[meant.nonzero()[0]], about)
        rows = queries if model.takes_device_arrays else np.asarray(queries)
        rows = rows if meant.all() else rows.take(np.flatnonzero(meant), axis=0)
        answers = consult(self._attack, model, rows, goals, scales, self._dispatcher)
        # A place that is not meant gets some other answer, which is not heard.
        places = np.maximum(np.cumsum(meant) - 1, 0).reshape(meant.shape)
        answers = jax.tree.map(lambda answered: answered.take(places, axis=0), answers)
        self.states, trace = loop.tell_batch(
            self._attack, self.states, queries, counts, answers, outputs=model.outputs
        )
        return trace
