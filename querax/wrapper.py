"""The base of attacks that run another attack inside."""

import dataclasses
import operator
from typing import Any, NamedTuple

from jaxtyping import Array

from querax.attack import Attack, Task
from querax.goals import Goal
from querax.types import Count, Flag, Image, Key, Scalar, Scores, Whole


class Wrapped(NamedTuple):
    """The search of the inner attack, and whatever the wrapper keeps beside it."""

    inner: Any
    own: Any = None


def _forwarded(name: str) -> Any:
    return property(operator.attrgetter(f"attack.{name}"))


@dataclasses.dataclass(frozen=True)
class Wrapper(Attack[Wrapped]):
    """Behaves exactly as `attack` does. A subclass overrides only what it changes.

    Its search has the inner attack's as `inner`, and the subclass's as `own`. A subclass
    that sends queries of its own must also override `independent_queries`.

    Example:
        >>> class Counting(querax.Wrapper):
        ...     def init(self, task):
        ...         return super().init(task)._replace(own=jnp.int32(0))
        ...     def tell(self, search, task, query, answer):
        ...         return super().tell(search, task, query, answer)._replace(own=search.own + 1)
        ...     def diagnostics(self, search):
        ...         return {"told": search.own}
        >>> result = querax.run(Counting(RandomWalk()), model, images, goal, key=key, budget=10)
        >>> result.diagnostics["told"].tolist()
        [9, 9]
    """

    attack: Attack

    norm = _forwarded("norm")
    needs_scores = _forwarded("needs_scores")
    accepts_scores = _forwarded("accepts_scores")
    needs_gradient = _forwarded("needs_gradient")
    needs_start = _forwarded("needs_start")
    survives_rounding = _forwarded("survives_rounding")
    survives_float16 = _forwarded("survives_float16")

    def init(self, task: Task) -> Wrapped:
        return Wrapped(self.attack.init(task))

    def hear_source(self, search: Wrapped, task: Task, answer: Any) -> Wrapped:
        return search._replace(inner=self.attack.hear_source(search.inner, task, answer))

    def begin(self, search: Wrapped, task: Task, answer: Any) -> Wrapped:
        return search._replace(inner=self.attack.begin(search.inner, task, answer))

    def resume(self, search: Wrapped, task: Task, image: Image, answer: Any) -> Wrapped:
        return search._replace(inner=self.attack.resume(search.inner, task, image, answer))

    def ask(self, search: Wrapped, task: Task) -> Image:
        return self.attack.ask(search.inner, task)

    def tell(self, search: Wrapped, task: Task, query: Image, answer: Any) -> Wrapped:
        return search._replace(inner=self.attack.tell(search.inner, task, query, answer))

    def round_size(self, shape: tuple[int, ...]) -> int | None:
        return self.attack.round_size(shape)

    def usual_round_size(self, shape: tuple[int, ...]) -> int | None:
        return self.attack.usual_round_size(shape)

    def independent_queries(self, search: Wrapped, task: Task) -> Whole:
        return self.attack.independent_queries(search.inner, task)

    def skip(self, search: Wrapped, count: Count) -> Wrapped:
        return search._replace(inner=self.attack.skip(search.inner, count))

    def status(self, search: Wrapped) -> Count:
        return self.attack.status(search.inner)

    def is_candidate(self, search: Wrapped) -> Flag | bool:
        return self.attack.is_candidate(search.inner)

    def objective(self, logits: Scores, goal: Goal) -> Scalar:
        return self.attack.objective(logits, goal)

    def diagnostics(self, search: Wrapped) -> dict[str, Array]:
        return self.attack.diagnostics(search.inner)

    def smallest_probe(self, key: Key, shape: tuple[int, ...]) -> Image | None:
        return self.attack.smallest_probe(key, shape)
