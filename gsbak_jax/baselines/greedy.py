"""What most baselines share: keep a proposal if it scores better, until one succeeds."""

import abc
from typing import Any, NamedTuple

import jax.numpy as jnp

from gsbak_jax.climbing import score_to_beat
from querax import Answer, Attack, Status, Task
from querax.status import first_status
from querax.types import Count, Flag, Image, Scalar

# The search has stalled after so many queries in a row that leave the objective as it was.
_PATIENCE = 1000
# Keeps an L2 distance below a radius, however its sum rounds.
ROUNDING_ROOM = 1e-4


class Search(NamedTuple):
    proposer: Any
    objective: Scalar  # Of the last accepted proposal.
    ignored_queries: Count
    succeeded: Flag


class Greedy[Proposer](Attack[Search]):
    """Raises `objective` from the source. A start, if given, is only a first result."""

    norm = "l2"
    needs_scores = True

    @abc.abstractmethod
    def _first(self, task: Task) -> Proposer:
        """Returns the first state of what makes the proposals."""

    @abc.abstractmethod
    def _propose(self, proposer: Proposer, task: Task) -> Image:
        """Returns the next query."""

    @abc.abstractmethod
    def _update(
        self, proposer: Proposer, task: Task, query: Image, answer: Answer, accepted: Flag
    ) -> Proposer:
        """Hears whether the proposal raised the objective."""

    def init(self, task: Task) -> Search:
        return Search(self._first(task), jnp.float32(-jnp.inf), jnp.int32(0), jnp.asarray(False))

    def hear_source(self, search: Search, task: Task, answer: Answer) -> Search:
        return search._replace(objective=self.objective(answer.logits, task.goal))

    def resume(self, search: Search, task: Task, image: Image, answer: Answer) -> Search:
        return search._replace(succeeded=answer.adversarial)

    def ask(self, search: Search, task: Task) -> Image:
        return self._propose(search.proposer, task)

    def tell(self, search: Search, task: Task, query: Image, answer: Answer) -> Search:
        objective = self.objective(answer.logits, task.goal)
        accepted = answer.valid & (objective > search.objective)
        responded = answer.valid & (objective != search.objective)
        kept = score_to_beat(search.objective, objective, answer, task)
        return Search(
            proposer=self._update(search.proposer, task, query, answer, accepted),
            objective=jnp.where(accepted, objective, kept),
            ignored_queries=jnp.where(responded, 0, search.ignored_queries + 1),
            succeeded=answer.margin > answer.clearance,
        )

    def status(self, search: Search) -> Count:
        return first_status(
            (search.succeeded, Status.CONVERGED),
            (search.ignored_queries >= _PATIENCE, Status.STALLED),
        )
