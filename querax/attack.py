"""The contract between the driver and an attack."""

import abc
import dataclasses
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jaxtyping import Array

from querax import distances
from querax.goals import Goal
from querax.settings import register_settings, static
from querax.status import Status
from querax.types import Count, Flag, Image, Key, Mask, Real, Scalar, Scores, Whole


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Task:
    """What an attack may know about its problem.

    Attributes:
        source: The image to stay close to.
        start: An image that meets the goal, if the user gave one.
        goal: This image's goal.
        key: A PRNG key that is new for each query. `ask` and `tell` get the same one.
        queries: How many queries came before this one.
        budget: How many queries may be made in all.
        mask: The pixels that may change, or None for all. The driver resets the others.
        blur: The L2 distance from the boundary within which a label may flip in another call.
        stop_at: The driver ends the search once its result is within this distance. 0 if none.
        noise: The measured error of one logit in a fast search, in the units of an `Answer`.
            It is 0 in full precision.
        is_heard: For `if_heard`.
        quantize: Whether only 8-bit images count as results.
        is_random: Whether the model is. The driver then repeats each would-be result, and
            the attack hears only the last draw. `queries` and `budget` leave out the repeats.
    """

    source: Image
    start: Image | None
    goal: Goal
    key: Key
    queries: Count
    budget: Count
    mask: Mask | None = None
    blur: Real = 0.0
    stop_at: Real = 0.0
    noise: Real = 0.0
    is_heard: Flag | bool = True
    quantize: bool = static(False)
    is_random: bool = static(False)

    replace = dataclasses.replace

    @property
    def origin(self) -> Image:
        """The image that the search leaves from."""
        return self.source if self.start is None else self.start

    @property
    def changeable_share(self) -> Real:
        """The share of the pixels that may change."""
        return 1.0 if self.mask is None else jnp.mean(self.mask, dtype=jnp.float32)

    def if_heard(self, condition: Flag) -> Flag | bool:
        """Returns `condition`, for a `when`, `select` or `overwrite` in `tell`.

        `tell` also runs for images of a batch that have no new answer, and the driver undoes
        its changes for them. That takes a pass over each array that `tell` may have changed.
        Arrays that change only under conditions from here are spared that pass.
        """
        return False if self.is_heard is False else self.is_heard & condition

    def confine(self, image: Image) -> Image:
        """Resets the pixels that may not change."""
        return image if self.mask is None else jnp.where(self.mask[..., None], image, self.source)

    def clear_of_boundary(self, radius: Scalar) -> Scalar:
        """Lengthens an L2 perturbation that just meets the goal, until rounding cannot undo that.

        A thousandth of the distance is about as much of the source's margin.
        """
        return radius + jnp.clip(self.blur, 1e-3 * radius, 0.25 * radius)


class Attack[Search](abc.ABC):
    """A state machine for one image, which never calls the model.

    An attack is a frozen dataclass of settings, and a pytree: floats, arrays and models
    are traced, while integers, booleans and words are static. All that changes is in its
    `Search`, a pytree of fixed shapes. The driver queries the source and the start, then
    alternates `ask` and `tell`. It clips and counts each query, and keeps the best.

    Attributes:
        norm: The distance to minimise: "l2", "l0", "linf" or a `Distance`.
        needs_scores: If true, `tell` hears an `Answer`. If false, it hears only a
            boolean: whether the query met the goal.
        accepts_scores: If true without `needs_scores`, `tell` hears an `Answer` from a model
            that gives scores, and the boolean from one that gives labels.
        needs_gradient: If true, the attack is white-box: each `Answer` holds the gradient
            of `objective` at the query.
        survives_rounding: Whether it works with every query rounded to 8 bits. If not,
            `quantize` leaves its queries alone, and looks for 8-bit results between them.
        survives_float16: Whether a fast search costs it at most 5% in distance at equal
            queries. If so, `precision="auto"` is fast on hardware where that pays.

    Example:
        >>> @dataclasses.dataclass(frozen=True)
        ... class Noise(querax.Attack):
        ...     deviation: float = 0.5
        ...     norm, needs_scores = "l2", False
        ...     def init(self, task): return ()
        ...     def tell(self, search, task, query, answer): return ()
        ...     def ask(self, search, task):
        ...         return task.source + self.deviation * jax.random.normal(task.key, (8, 8, 3))
        >>> querax.run(Noise(), model, images, goal, key=key, budget=50).found.tolist()
        [True, True]
    """

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        register_settings(cls)

    # A subclass may set these as plain class attributes.
    norm: ClassVar[Any]
    needs_scores: ClassVar[Any]
    accepts_scores: ClassVar[Any] = False
    needs_gradient: ClassVar[Any] = False
    survives_rounding: ClassVar[Any] = False
    survives_float16: ClassVar[Any] = False

    @property
    def distance(self) -> distances.Distance:
        """The distance that `norm` stands for."""
        return distances.by_name(self.norm)

    @property
    def needs_start(self) -> bool:
        """Whether a targeted goal needs a start. Labels alone do not lead to a target."""
        return not self.needs_scores

    @abc.abstractmethod
    def init(self, task: Task) -> Search:
        """Returns the first search state. Raises if the settings do not fit the task."""

    def hear_source(self, search: Search, task: Task, answer: Any) -> Search:
        """Hears the answer for the source, which is the first query."""
        return search

    def begin(self, search: Search, task: Task, answer: Any) -> Search:
        """Hears the answer for `task.origin`, before the first `ask`."""
        return search

    def resume(self, search: Search, task: Task, image: Image, answer: Any) -> Search:
        """Moves a search that has just begun to `image`, which another search found.

        By default the image becomes the start, unless that would change the search's shapes.
        """
        task = task.replace(start=image)
        resumed = self.begin(self.init(task), task, answer)
        structures = {jax.tree.structure(tree) for tree in (search, resumed)}
        return resumed if len(structures) == 1 else search

    @abc.abstractmethod
    def ask(self, search: Search, task: Task) -> Image:
        """Returns the next query."""

    @abc.abstractmethod
    def tell(self, search: Search, task: Task, query: Image, answer: Any) -> Search:
        """Hears the answer for `query`, which is what `ask` returned after clipping."""

    def round_size(self, shape: tuple[int, ...]) -> int | None:
        """Returns how many independent queries come together, or None if that varies."""
        return 1

    def usual_round_size(self, shape: tuple[int, ...]) -> int | None:
        """Returns the size that most rounds have, for a model that prefers them whole."""
        return self.round_size(shape)

    def independent_queries(self, search: Search, task: Task) -> Whole:
        """Counts the next queries that can be asked before any of them is answered."""
        return 1

    def skip(self, search: Search, count: Count) -> Search:
        """Returns the search as `ask` must see it after `count` of the independent queries.

        Queries that differ only by `task.key` need no change.
        """
        return search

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
