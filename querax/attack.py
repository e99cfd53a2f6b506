"""The contract between the driver and an attack."""

import abc
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

import jax.numpy as jnp
from jaxtyping import Array

from querax.distances import Norm
from querax.goals import Goal
from querax.status import Status
from querax.types import Count, Flag, Image, Key, Scalar, Scores

Search = TypeVar("Search")


class Task(NamedTuple):
    """What an attack may know about its problem.

    Attributes:
        source: The image to stay close to.
        start: An image that meets the goal, if the user gave one.
        goal: This image's goal.
        key: A PRNG key that is new for each query. `ask` and `tell` get the same one.
        queries: How many queries came before this one.
        budget: How many queries may be made in all.
    """

    source: Image
    start: Image | None
    goal: Goal
    key: Key
    queries: Count
    budget: Count

    @property
    def origin(self) -> Image:
        """The image that the search leaves from."""
        return self.source if self.start is None else self.start


class Attack(abc.ABC, Generic[Search]):
    """A state machine for one image, which never calls the model.

    An attack is a frozen dataclass of settings. All that changes is in its `Search`,
    a pytree of fixed shapes. The driver queries the source and the start, then
    alternates `ask` and `tell`. It clips and counts each query, and keeps the best.

    Attributes:
        norm: The distance to minimise.
        needs_scores: If true, `tell` hears an `Answer`. If false, it hears only a
            boolean: whether the query met the goal.
        needs_gradient: If true, the attack is white-box: each `Answer` holds the gradient
            of `objective` at the query.
    """

    norm: ClassVar[Norm]
    needs_scores: ClassVar[bool]
    needs_gradient: ClassVar[bool] = False

    @property
    def needs_start(self) -> bool:
        """Whether a targeted goal needs a start. Labels alone do not lead to a target."""
        return not self.needs_scores

    @abc.abstractmethod
    def init(self, task: Task) -> Search:
        """Returns the first search state. Raises if the settings do not fit the task."""

    def begin(self, search: Search, task: Task, answer: Any) -> Search:
        """Hears the answer for `task.origin`, before the first `ask`."""
        return search

    @abc.abstractmethod
    def ask(self, search: Search, task: Task) -> Image:
        """Returns the next query."""

    @abc.abstractmethod
    def tell(self, search: Search, task: Task, query: Image, answer: Any) -> Search:
        """Hears the answer for `query`, which is what `ask` returned after clipping."""

    def status(self, search: Search) -> Count:
        """Returns anything but `Status.RUNNING` to stop before the budget does."""
        return jnp.int32(Status.RUNNING)

    def is_candidate(self, search: Search) -> Flag | bool:
        """Says whether the next query may become the result.

        Without scores, only the attack knows which queries lie too close to the boundary
        to hold in another forward pass.
        """
        return True

    def objective(self, logits: Scores, goal: Goal) -> Scalar:
        """Returns the score to raise. An attack with `needs_gradient` hears its gradient."""
        return goal.soft_margin(logits)

    def diagnostics(self, search: Search) -> dict[str, Array]:
        """Returns scalars that only this attack knows."""
        return {}

    def smallest_probe(self, key: Key, shape: tuple[int, ...]) -> Image | None:
        """Returns a change that the scores must resolve, if the attack depends on one."""
        return None

    def for_8_bit(self) -> "Attack | None":
        """Returns the variant to run when every query is rounded to 8 bits.

        None says that the attack cannot work that way. It then keeps its float queries,
        and `EightBitSearch` looks for 8-bit results between them.
        """
        return self
