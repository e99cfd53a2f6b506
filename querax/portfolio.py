"""One search from scores and one from labels, which share a budget and a best image."""

import abc
from typing import Any, ClassVar, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float

from querax.answers import Answer
from querax.attack import Attack, Task
from querax.control import select, when
from querax.levels import is_8_bit
from querax.status import Status, first_status
from querax.types import Count, Flag, Image, Scalar

SCORES, LABELS = 0, 1

# Scores jump at the boundary if the margins on its two sides stay this far apart, as a
# share of the largest margin seen.
_LARGEST_JUMP = 0.03
_TURN_SHARE = 0.15  # Of the queries so far.
_SLOWEST_PACE, _FASTEST_PACE = 0.1, 1.5
_LEAD = 0.9  # A member is behind if the best distance is below this share of its own.
_CLEAR_LEAD = 0.75
_LEAST_APPROACH = 0.01


class Record(NamedTuple):
    """What one member has achieved.

    Its pace is the slope of its best distance against the queries, with both on a logarithmic
    scale: 0.5 says that four times the queries would halve the distance.
    """

    distance: Float[Array, "..."]
    pace: Float[Array, "..."]


class Turn(NamedTuple):
    member: Count
    began: Count
    ends: Count
    first_distance: Scalar  # The best when the turn began.
    first_approach: Scalar
    resumes: Flag  # Whether the next query is the best image, to which the member then moves.

    @property
    def is_opening(self) -> Flag:
        return (self.began == 0) & (self.member == LABELS)


class Margins(NamedTuple):
    """The last margins that a bisection saw on each side of the boundary, and the largest."""

    clean: Scalar
    adversarial: Scalar
    largest: Scalar

    def after(self, answer: Answer) -> Margins:
        sides = select(
            answer.adversarial, (self.clean, answer.margin), (answer.margin, self.adversarial)
        )
        largest = jnp.maximum(self.largest, jnp.abs(answer.margin))
        return select(answer.valid, Margins(*sides, largest), self)

    @property
    def jump(self) -> Flag:
        return self.adversarial - self.clean > _LARGEST_JUMP * self.largest


class Search(NamedTuple):
    searches: tuple[Any, Any]  # Of the two members.
    records: Record  # One entry for each member.
    best: Image
    turn: Turn
    margins: Margins
    approach: Scalar  # The highest so far.
    opening_distance: Scalar
    trusts_scores: Flag
    label_queries: Count


class Portfolio(Attack[Search]):
    """Uses scores while they lead somewhere, and labels where they do not.

    The two members take turns. Each turn goes to the member whose distance has lately been
    falling faster, and a member that is behind first moves to the best image. The judge is
    always the distance of real successes, which no change to the scores can fake.

    Attributes:
        opening_queries: The label member goes first for about so many, to bisect to the
            boundary. Scores that jump there are never used. With 0, scores go first.
        shortest_turns: The fewest queries in a turn of each member.
        first_pace: The pace that is expected of each member before its first turn.
        forgiveness: How much the pace of each waiting member rises while the queries grow
            by a factor of e, so that it is tried again.
    """

    needs_scores = False
    accepts_scores = True
    survives_rounding = True

    opening_queries: ClassVar[int] = 0
    shortest_turns: ClassVar[tuple[int, int]] = (36, 72)
    first_pace: ClassVar[float] = 0.7
    forgiveness: ClassVar[tuple[float, float]] = (0.15, 0.03)

    @abc.abstractmethod
    def members(self) -> tuple[Attack, Attack]:
        """Returns the attack that hears scores, and the one that hears labels."""

    def approach(self, search: Any) -> Scalar:
        """Says how far the score member has come towards a success: 0 at the source, 1 there.

        While this rises, it keeps the turn without improving on the best distance.
        """
        return jnp.float32(0)

    def is_on_course(self, search: Any) -> Flag | bool:
        """Says whether the score member sees that its scores are sound. It then keeps the turn."""
        return False

    def has_bisected(self, search: Any) -> Flag:
        """Says whether the label member has queried close to the boundary, on both its sides."""
        return jnp.asarray(False)

    def from_labels(self, opening_distance: Scalar, task: Task) -> Scalar:
        """Guesses where labels alone would be by now. Scores well below that keep the turn."""
        return jnp.float32(0)

    @property
    def needs_start(self) -> bool:
        return False

    def round_size(self, shape: tuple[int, ...]) -> int | None:
        return 1 if all(member.round_size(shape) == 1 for member in self.members()) else None

    def usual_round_size(self, shape: tuple[int, ...]) -> int | None:
        return self.members()[SCORES].round_size(shape)

    def _whole_rounds(self, queries: Any, task: Task) -> Any:
        """Turns last whole rounds, so that all images of a batch end theirs together."""
        size = self.usual_round_size(task.source.shape) or 1
        return -(-queries // size) * size

    def init(self, task: Task) -> Search:
        zero, infinity = jnp.float32(0), jnp.float32(jnp.inf)
        opens = self.opening_queries > 0 and not _lacks_start(task)
        opening = self._whole_rounds(
            self.opening_queries if opens else self.shortest_turns[SCORES], task
        )
        member, began = jnp.int32(LABELS if opens else SCORES), 1 + (task.start is not None)
        from_scores, from_labels = self.members()
        return Search(
            searches=(from_scores.init(task), from_labels.init(task)),
            records=Record(jnp.full(2, infinity), jnp.full(2, self.first_pace, jnp.float32)),
            best=task.origin,
            turn=Turn(member, jnp.int32(0), jnp.int32(began + opening), infinity, zero, zero > 0),
            margins=Margins(zero, zero, zero),
            approach=zero,
            opening_distance=zero,
            trusts_scores=jnp.asarray(True),
            label_queries=jnp.int32(0),
        )

    def _from_each(self, method: str, search: Search, *arguments: Any) -> list[Any]:
        """Returns what a method of each member says about its own search."""
        members = zip(self.members(), search.searches, strict=True)
        return [getattr(member, method)(own, *arguments) for member, own in members]

    def _tell_each(
        self, method: str, search: Search, *arguments: Any, answer: Answer | Flag, only: Any = None
    ) -> Search:
        """Lets both members hear an answer, or those that `only` marks, as far as each may."""
        heard = {LABELS: answer}
        if isinstance(answer, Answer):
            heard = {SCORES: answer, LABELS: answer.adversarial}
        searches = list(search.searches)
        for index, disclosed in heard.items():
            hear, given = (
                getattr(self.members()[index], method),
                (searches[index], *arguments, disclosed),
            )
            searches[index] = hear(*given) if only is None else when(only[index], hear, *given)
        return search._replace(searches=tuple(searches))

    def hear_source(self, search: Search, task: Task, answer: Answer | Flag) -> Search:
        search = self._tell_each("hear_source", search, task, answer=answer)
        if isinstance(answer, Answer):
            return search._replace(margins=search.margins.after(answer))
        turn = search.turn._replace(member=jnp.int32(LABELS))
        return search._replace(turn=turn, trusts_scores=jnp.asarray(False))

    def begin(self, search: Search, task: Task, answer: Answer | Flag) -> Search:
        search = self._tell_each("begin", search, task, answer=answer)
        return self._note(search, task, task.origin, answer, jnp.int32(LABELS), True)

    def resume(self, search: Search, task: Task, image: Image, answer: Answer | Flag) -> Search:
        search = self._tell_each("resume", search, task, image, answer=answer)
        distance = self.distance.between(image, task.source)
        records = search.records._replace(distance=jnp.full(2, distance))
        turn = search.turn._replace(began=task.queries)
        return search._replace(records=records, best=image, turn=turn)

    def _acting(self, search: Search) -> tuple[Flag, Flag]:
        """Says for each member whether the next query is its own."""
        turn = search.turn
        return (turn.member == SCORES) & ~turn.resumes, (turn.member == LABELS) & ~turn.resumes

    def ask(self, search: Search, task: Task) -> Image:
        query = search.best
        for index, acts in enumerate(self._acting(search)):
            ask, own = self.members()[index].ask, search.searches[index]
            query = when(acts, lambda _, *given, ask=ask: ask(*given), query, own, task)
        return query

    def independent_queries(self, search: Search, task: Task) -> Count:
        counts = [*map(jnp.int32, self._from_each("independent_queries", search, task))]
        count = jnp.select(self._acting(search), counts, 1)
        return jnp.minimum(count, search.turn.ends - task.queries)

    def skip(self, search: Search, count: Count) -> Search:
        return search._replace(searches=tuple(self._from_each("skip", search, count)))

    def is_candidate(self, search: Search) -> Flag:
        return jnp.select(self._acting(search), self._from_each("is_candidate", search), False)

    def tell(self, search: Search, task: Task, query: Image, answer: Answer | Flag) -> Search:
        turn, is_candidate, acting = search.turn, self.is_candidate(search), self._acting(search)
        search = self._with_margins(search, answer)
        search = self._tell_each("tell", search, task, query, answer=answer, only=acting)
        moving = [turn.resumes & (turn.member == member) for member in (SCORES, LABELS)]
        search = self._tell_each("resume", search, task, query, answer=answer, only=moving)
        search = self._note(search, task, query, answer, turn.member, is_candidate)
        search = search._replace(
            turn=turn._replace(resumes=jnp.asarray(False), ends=self._end_of_turn(search, task)),
            approach=jnp.maximum(search.approach, self.approach(search.searches[SCORES])),
            label_queries=search.label_queries + (turn.member == LABELS).astype(jnp.int32),
        )
        is_over = (task.queries + 1 >= search.turn.ends) | ~self._running(search)[turn.member]
        return select(is_over, self._next_turn(search, task), search)

    def _with_margins(self, search: Search, answer: Answer | Flag) -> Search:
        """Notes the margins that the opening sees."""
        if not (self.opening_queries and isinstance(answer, Answer)):
            return search
        is_past = self.has_bisected(search.searches[LABELS])
        return search._replace(
            margins=select(is_past, search.margins, search.margins.after(answer))
        )

    def _end_of_turn(self, search: Search, task: Task) -> Count:
        """An opening that has found a success is lengthened until it has finished its bisection."""
        turn = search.turn
        if not self.opening_queries:
            return turn.ends
        is_bisecting = turn.is_opening & jnp.isfinite(search.records.distance[LABELS])
        is_bisecting &= ~self.has_bisected(search.searches[LABELS])
        is_due = task.queries + 1 >= turn.ends
        return turn.ends + jnp.where(is_due & is_bisecting, self._whole_rounds(1, task), 0)

    def _note(
        self, search: Search, task: Task, query: Image, answer: Any, member: Count, counts: Any
    ) -> Search:
        """Keeps what the driver would record as a success."""
        if isinstance(answer, Answer):
            answer = answer.margin > answer.clearance
        counts &= answer & (is_8_bit(query) if task.quantize else True)
        distance = jnp.where(counts, self.distance.between(query, task.source), jnp.inf)
        distances = search.records.distance
        return search._replace(
            best=jnp.where(distance < jnp.min(distances), query, search.best),
            records=search.records._replace(distance=distances.at[member].min(distance)),
        )

    def _running(self, search: Search) -> Array:
        return self._statuses(search) == Status.RUNNING

    def _statuses(self, search: Search) -> Array:
        return jnp.stack(self._from_each("status", search))

    def _paces(self, search: Search, task: Task) -> tuple[Array, Flag]:
        """Takes in the turn that ends now. Also says whether scores earned the next."""
        turn, (distances, paces) = search.turn, search.records
        growth = jnp.log(jnp.float32(task.queries + 1) / jnp.float32(jnp.maximum(turn.began, 1)))
        best = jnp.min(distances)
        fall = jnp.where(best < turn.first_distance, jnp.log(turn.first_distance / best), 0)
        is_approaching = search.approach > turn.first_approach + _LEAST_APPROACH
        pace = jnp.clip(fall / growth, jnp.where(is_approaching, self.first_pace, 0), _FASTEST_PACE)
        rival = jnp.minimum(self.from_labels(search.opening_distance, task), distances[LABELS])
        is_promising = (turn.member == SCORES) & (
            is_approaching
            | (distances[SCORES] < _CLEAR_LEAD * rival)
            | (pace > paces[LABELS])
            | (self.is_on_course(search.searches[SCORES]) & (paces[SCORES] > _SLOWEST_PACE))
        )
        forgiven = paces + growth * jnp.float32(self.forgiveness)
        # One slow turn may be bad luck, so the earlier ones count for half.
        return forgiven.at[turn.member].set((pace + paces[turn.member]) / 2), is_promising

    def _next_turn(self, search: Search, task: Task) -> Search:
        turn, distances, queries = search.turn, search.records.distance, task.queries + 1
        is_opening = turn.is_opening
        # Noise hides a jump, and fakes one.
        jumps = is_opening & search.margins.jump & (not task.is_random)
        jumps &= self.has_bisected(search.searches[LABELS])
        trusts_scores = search.trusts_scores & ~jumps
        paces, is_promising = self._paces(search, task)
        paces = jnp.where(is_opening, search.records.pace, paces)
        claims = paces.at[SCORES].max(jnp.where(is_promising, jnp.inf, 0))

        best, running = jnp.min(distances), self._running(search)
        # The score member's first turn leaves from the source, which gets closer.
        is_behind = (best < _LEAD * distances) & jnp.stack([~is_opening, jnp.asarray(True)])
        has_lead = jnp.isfinite(best) | (not _lacks_start(task))
        is_able = jnp.stack([trusts_scores, has_lead]) & (running | is_behind)
        member = jnp.argmax(jnp.where(is_able, claims, -1)).astype(jnp.int32)
        goes_on = (member == turn.member) & running[member]
        resumes = is_behind[member] & ~goes_on

        share = jnp.where(goes_on, _TURN_SHARE * jnp.float32(queries), 0).astype(jnp.int32)
        skipped = int(task.start is not None)  # The start is no part of any round.
        wanted = queries - skipped + jnp.maximum(share, jnp.int32(self.shortest_turns)[member])
        ends = jnp.where(jnp.any(is_able), skipped + self._whole_rounds(wanted, task), -1)
        return search._replace(
            records=Record(distances.at[member].min(jnp.where(resumes, best, jnp.inf)), paces),
            turn=Turn(member, queries, ends, best, search.approach, resumes),
            opening_distance=jnp.where(is_opening, best, search.opening_distance),
            trusts_scores=trusts_scores,
        )

    def status(self, search: Search) -> Count:
        statuses, is_stuck = self._statuses(search), search.turn.ends < 0
        return first_status(
            (jnp.any(statuses == Status.CONVERGED), Status.CONVERGED),
            (is_stuck & jnp.isinf(jnp.min(search.records.distance)), Status.NO_START_FOUND),
            (is_stuck, Status.STALLED),
        )

    def diagnostics(self, search: Search) -> dict[str, Array]:
        from_scores, from_labels = search.records.distance
        return {"label_queries": search.label_queries, "found_by_labels": from_labels < from_scores}


def _lacks_start(task: Task) -> bool:
    """Labels alone do not lead to a target."""
    return task.goal.is_targeted and task.start is None
