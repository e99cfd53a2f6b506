"""The loop that runs an attack on many images, and can be stopped and continued."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from querax import driver, inputs, layout, loop, memory
from querax.attack import Attack
from querax.checks import Checks, check_model
from querax.consulting import ModelFailure, require_access
from querax.goals import Goal
from querax.in_flight import Dispatcher
from querax.ledger import Indices, Ledger, stored_precision
from querax.models import HostModel, JaxModel, as_model
from querax.outages import Watch
from querax.precision import Precision, is_fast, require_precision
from querax.result import Result
from querax.settings import require_between, require_integer
from querax.slots import EMPTY, Slots
from querax.status import Status
from querax.types import Key

# Slots are refilled so often in an average image's life, which leaves a 40th of them idle.
_REFILLS_PER_LIFETIME = 20
_FEWEST_CALLS_BETWEEN_REFILLS = 4
# The pixels of unused rows from which a CPU is faster compiling a loop with fewer slots.
_COST_OF_COMPILING = 5e7


class Interrupted(RuntimeError):
    """A host model raised or broke down. Nothing is lost: `error.session.finish()` goes on.

    Example:
        >>> failures = [ConnectionError("the service is down")]
        >>> def unreliable(batch):
        ...     if failures: raise failures.pop()
        ...     return model(batch)
        >>> service = querax.HostModel(unreliable)
        >>> try:
        ...     querax.run(RandomWalk(), service, images, goal, key=key, budget=9, check=False)
        ... except querax.Interrupted as error:
        ...     print(error, error.session.finish().queries)
        the model raised ConnectionError: the service is down [9 9]
    """

    def __init__(self, session: Session, message: str) -> None:
        super().__init__(message)
        self.session = session


class Session:
    """A run that can be continued. `run` describes the arguments that it shares.

    Args:
        checkpoint: What `checkpoint()` returned for the same attack and images, with the
            same budget or a smaller one.
        keep_searches: Whether checkpoints hold the searches of images that have spent their
            budget, so that a larger budget continues them exactly.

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
        stop_at: float | None = None,
        mask: Any = None,
        precision: Precision = "auto",
        batch_size: int | None = None,
        width: int | None = None,
        devices: Sequence[Any] | None = None,
        check: bool | Checks = True,
        checkpoint: Mapping[str, np.ndarray] | None = None,
        keep_searches: bool = False,
    ) -> None:
        inputs.require_attack(attack)
        require_integer("budget", budget, minimum=0)
        self._attack, self._model, self._budget = attack, as_model(model), int(budget)
        self._stop_at = 0.0 if stop_at is None else stop_at
        require_between("stop_at", self._stop_at, 0, math.inf)
        require_precision(precision)
        quantize = quantize or (isinstance(self._model, HostModel) and self._model.takes_8_bit)
        self._key, self._quantize = inputs.typed_key(key), bool(quantize)
        images = inputs.image_batch("images", images)
        starts = None if starts is None else inputs.image_batch("starts", starts)
        if starts is not None and starts.shape != images.shape:
            raise ValueError(f"starts must be {images.shape}, not {starts.shape}")
        if quantize and attack.distance.needs_8_bit_source:
            inputs.require_8_bit(images)
        goal = inputs.goal_batch(goal, len(images))
        require_access(attack, self._model, lacks_start=goal.is_targeted and starts is None)
        masks = None if mask is None else inputs.mask_batch(mask, images.shape)
        self._problems = loop.Problems(inputs.id_words(ids, images), images, goal, starts, masks)
        really_run = driver.variant(attack, self._quantize)
        plan = functools.partial(layout.plan, really_run, self._model, images.shape, batch_size)
        self._layout = plan(width, devices)
        if precision == "auto" and checkpoint is not None:
            precision = stored_precision(checkpoint)
        self._is_fast = is_fast(precision, attack, self._model, self._layout.devices[0])

        self.checks, blank = check if isinstance(check, Checks) else Checks(), None
        if len(images):
            # Tracing costs no query, and raises on settings that do not fit.
            first = np.zeros(self._layout.slots, int)
            blank = jax.eval_shape(functools.partial(self._first_states, first), self._problems)
            memory.require_room(blank, self._layout.devices)
            if check is True and budget > 0:
                self.checks = check_model(attack, self._model, images, goal, batch_size, quantize)
        if self.checks.is_random:  # Any answer may call for repeats, in full precision.
            self._layout, self._is_fast = plan(1, devices), False
            blank = blank and blank.replace(draft=None)
        round_size = really_run.round_size(images.shape[1:]) or 1
        self._calls_per_round = math.ceil(round_size / self._layout.width)
        self._watch: Watch | None = None
        self._dispatcher: Dispatcher | None = None
        if isinstance(self._model, HostModel):
            # `backward` must follow the very call that it belongs to.
            self._watch = Watch(self._model, may_ask_again=not attack.needs_gradient)
            self._dispatcher = Dispatcher(self._watch, self._model.calls_in_flight)

        self._ledger, self._keep_searches = Ledger(images, blank), keep_searches
        self._slots: Slots | None = None
        self._calls_until_refill = 0
        if checkpoint is not None:
            self._ledger.restore(checkpoint, self._budget)
            self._restore_slots(checkpoint)
            if self._dispatcher:
                self._dispatcher.restore(checkpoint)

    @property
    def settled_queries(self) -> int:
        """The queries made, plus those that finished images no longer need."""
        return int(np.where(self._ledger.running, self._ledger.queries, self._budget).sum())

    def finish(self, progress: Callable[[int], object] | None = None) -> Result:
        """Runs what is left, and returns the results for all images.

        `progress` is called with `settled_queries` about once a second. It may take a
        `checkpoint`, or raise. When it is called has no effect on the results.
        """
        ledger = self._ledger
        while ledger.running.any():
            if self._calls_until_refill == 0 or not ledger.running[self._occupants()[0]].any():
                self._refill()
                continue
            assert self._slots is not None
            try:
                calls, trace = self._slots.advance(self._calls_until_refill)
            except ModelFailure as failure:
                raise Interrupted(self, str(failure)) from failure.__cause__
            self._calls_until_refill -= calls
            ledger.note_progress(*self._occupants(), self._slots.states, trace)
            if progress is not None:
                progress(self.settled_queries)
        self._note(*self._occupants())
        self._slots = None
        unheard = self._watch.queries if self._watch else 0
        unheard += self._dispatcher.unused_answers if self._dispatcher else 0
        return ledger.result(self.checks.queries + unheard, self.checks.is_random)

    def checkpoint(self) -> dict[str, np.ndarray]:
        """Returns all that another session needs to go on from here, as named arrays."""
        self._note(*self._occupants())
        arrays = self._ledger.to_arrays() | (
            self._dispatcher.to_arrays() if self._dispatcher else {}
        )
        if self._slots is not None:
            arrays["slots.images"] = self._slots.images.copy()
            arrays["slots.calls_until_refill"] = np.array(self._calls_until_refill)
        return arrays

    def _restore_slots(self, checkpoint: Mapping[str, np.ndarray]) -> None:
        """An image's place affects rounding, so each returns to its slot if the devices allow."""
        images = checkpoint.get("slots.images", np.zeros(0, int))
        fewer = self._layout.holding(len(images))
        if 0 < len(images) == fewer.slots <= self._layout.slots:
            self._slots = Slots(self._attack, self._model, fewer, self._dispatcher)
            images = np.where(self._ledger.running[images], images, EMPTY)
            self._admit(images, np.ones(len(images), bool))
            self._calls_until_refill = int(checkpoint["slots.calls_until_refill"])

    def _occupants(self) -> tuple[Indices, Indices]:
        """Returns the images that are in slots, and those slots."""
        images = np.zeros(0, int) if self._slots is None else self._slots.images
        return images[images != EMPTY], np.flatnonzero(images != EMPTY)

    def _note(self, images: Indices, slots: Indices) -> None:
        """Copies what the slots hold of these images to the ledger."""
        if self._slots is None or not len(images):
            return
        states, status = self._slots.states, self._ledger.status[images]
        self._ledger.note_results(images, slots, states, loop.diagnostics(self._attack, states))
        kept = (status == Status.RUNNING) | (self._keep_searches & (status == Status.BUDGET_SPENT))
        self._ledger.note_searches(images[kept], slots[kept], states)
        for image in images[~kept].tolist():
            self._ledger.searches.pop(image, None)

    def _refill(self) -> None:
        """Gives the slots of finished images to waiting ones.

        It depends on query counts alone and never on the clock, so a run repeats exactly.
        """
        ledger, (images, slots) = self._ledger, self._occupants()
        needed = self._layout.holding(min(ledger.running.sum(), self._layout.slots))
        if self._slots is None or self._repays_compiling(len(self._slots.images) - needed.slots):
            self._note(images, slots)
            self._slots = Slots(self._attack, self._model, needed, self._dispatcher)
        else:
            finished = ~ledger.running[images]
            self._note(images[finished], slots[finished])
            self._slots.images[slots[finished]] = EMPTY

        occupants = self._slots.images.copy()
        waiting = np.setdiff1d(np.flatnonzero(ledger.running), occupants)
        if len(waiting) and (free := occupants == EMPTY).any():
            # Dealing the slots out in turn gives every device its share.
            dealt = np.arange(len(free)).reshape(len(needed.devices), -1).T.ravel()
            taken = dealt[free[dealt]][: len(waiting)]
            occupants[taken] = waiting[: len(taken)]
            self._admit(occupants, free)

        lifetime = ledger.queries.sum(dtype=np.int64) / (np.sum(~ledger.running) + 1)
        calls = max(lifetime / needed.width / _REFILLS_PER_LIFETIME, _FEWEST_CALLS_BETWEEN_REFILLS)
        # Newcomers then end their rounds together with the others, which shares that work.
        self._calls_until_refill = math.ceil(calls / self._calls_per_round) * self._calls_per_round

    def _repays_compiling(self, spare_slots: int) -> bool:
        if not isinstance(self._model, JaxModel) or self._layout.devices[0].platform != "cpu":
            return False
        left = self._budget - int(self._ledger.queries[self._ledger.running].min())
        unused_pixels = spare_slots * left * math.prod(self._ledger.best.shape[1:3])
        return unused_pixels > _COST_OF_COMPILING and 2 * spare_slots >= self._ledger.running.sum()

    def _admit(self, occupants: Indices, replaced: np.ndarray) -> None:
        """Begins or continues the search of the occupant of each slot that is `replaced`."""
        assert self._slots is not None
        ledger, slots = self._ledger, np.flatnonzero(replaced & (occupants != EMPTY))
        fresh = self._first_states(occupants, self._problems)
        states = ledger.carry_on(occupants[slots], slots, fresh)
        if ledger.restarted_at.any():
            states = states.replace(restarted_at=ledger.restarted_at[occupants])
        self._slots.load(states, replaced)
        self._slots.images = occupants
        ledger.status[occupants[slots]] = np.asarray(states.status)[slots]

    def _first_states(self, images: Indices, problems: loop.Problems) -> driver.State:
        """An empty slot gets some image's state, with no budget."""
        budgets = np.where(images == EMPTY, 0, self._budget).astype(np.int32)
        problems = jax.tree.map(lambda rows: rows[images], problems)
        shared = self._attack, self._key, self.checks, float(self._stop_at)
        return loop.init_batch(
            *shared, problems, budgets, quantize=self._quantize, is_fast=self._is_fast
        )
