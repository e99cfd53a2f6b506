"""SparseEvo, as published."""

import dataclasses
from typing import Literal, NamedTuple, get_args

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from querax import Attack, Status, Task, select, when
from querax.distances import length
from querax.pixels import changed_pixels, pixel_count
from querax.settings import require_between, require_choice, require_integer, require_positive
from querax.status import first_status
from querax.types import Count, Flag, Image, Mask, Real
from sparseevo_jax import draws, masks, starts


class Population(NamedTuple):
    """Masks that say which pixels come from `start`."""

    start: Image
    members: Bool[Array, "members height width"]  # The start's own mask until replaced.
    fitness: Float[Array, " members"]  # L2 distance.
    sizes: Int[Array, " members"]
    filled: Count  # Members that initialisation has settled.
    failures: Count  # Failed tries for the member being initialised.

    @property
    def best(self) -> Count:
        # Nested masks can tie in float32, and then the smaller is better.
        fittest = self.fitness == jnp.min(self.fitness)
        return jnp.argmin(jnp.where(fittest, self.sizes, jnp.max(self.sizes) + 1)).astype(jnp.int32)


class Search(NamedTuple):
    population: Population
    noise: starts.NoiseSearch
    needed: Mask  # Pixels of the best member that could not be removed alone.


@dataclasses.dataclass(frozen=True)
class SparseEvo(Attack[Search]):
    """An evolutionary search for the fewest pixels of an adversarial start that suffice.

    Each query recombines the best mask with two others, clears some of its bits, and
    replaces the worst mask if the result is adversarial and closer.

    Attributes:
        population_size: The number of masks.
        initial_rate: The share of all pixels that each first mask drops from the start.
        mutation_rate: The share of a child's pixels that mutation drops. The default is
            the paper's: 0.04 untargeted and 0.01 targeted, and a tenth of that for images
            larger than 85x85.
        crossover_rate: The chance that a bit comes from the first of the two other masks.
        stop_early: Whether to stop once all further queries would be repeats, because no
            single pixel can go. It changes the query count and never the result.
        recombination: "random" takes a random mask in place of the best (Appendix A.3).
        one_bit_share: Below 1, mutation also brings pixels back, and this share of its
            flips drop one (the paper's beta).
        start_noise: The noise that finds a start: "salt_and_pepper", "uniform" or "gaussian".

    Example:
        >>> querax.run(SparseEvo(), model, images, goal, key=key, budget=200).found.tolist()
        [True, True]

    Reference:
        Vo, Abbasnejad and Ranasinghe, "Query Efficient Decision Based Sparse Attacks
        Against Black-Box Deep Learning Models", 2022.
    """

    population_size: int = 10
    initial_rate: Real = 0.004
    mutation_rate: Real | None = None
    crossover_rate: Real = 0.5
    stop_early: bool = False
    recombination: Literal["best", "random"] = "best"
    one_bit_share: Real = 1.0
    start_noise: starts.Noise = "salt_and_pepper"

    norm = "l0"
    needs_scores = False
    survives_float16 = True
    survives_rounding = True

    def __post_init__(self) -> None:
        require_integer("population_size", self.population_size, minimum=3)
        require_positive("initial_rate", self.initial_rate, maximum=1)
        require_positive("crossover_rate", self.crossover_rate, maximum=1)
        require_choice("stop_early", self.stop_early)
        if self.mutation_rate is not None:
            require_positive("mutation_rate", self.mutation_rate, maximum=1)
        require_choice("recombination", self.recombination, ("best", "random"))
        require_between("one_bit_share", self.one_bit_share, 0.5, 1)
        require_choice("start_noise", self.start_noise, get_args(starts.Noise))
        if self.stop_early and (self.recombination != "best" or self.one_bit_share < 1):
            raise ValueError("stop_early needs the default recombination and one_bit_share")

    def init(self, task: Task) -> Search:
        return Search(
            population=self._populate(task.origin, task),
            noise=starts.init(task, self.start_noise),
            needed=jnp.zeros(task.source.shape[:2], bool),
        )

    def _populate(self, start: Image, task: Task) -> Population:
        mask = changed_pixels(start, task.source)
        return Population(
            start=start,
            members=jnp.repeat(mask[None], self.population_size, axis=0),
            fitness=jnp.full(self.population_size, length(start - task.source)),
            sizes=jnp.full(self.population_size, pixel_count(mask)),
            filled=jnp.int32(0),
            failures=jnp.int32(0),
        )

    def ask(self, search: Search, task: Task) -> Image:
        population = search.population
        recombination_key, mutation_key = draws.split(task.key)
        base, initialising = population.best, population.filled < self.population_size
        if self.recombination == "random":
            base_key, recombination_key = jax.random.split(recombination_key)
            base = jax.random.randint(base_key, (), 0, self.population_size, jnp.int32)
        child = masks.recombine(recombination_key, population.members, base, self.crossover_rate)
        parent, drop = select(
            initialising,
            (population.members[-1], self._initial_drop(population) - population.failures),
            (child, self._mutation_drop(pixel_count(child), task)),
        )
        mask = masks.clear_random(mutation_key, parent, drop)
        revives = jnp.asarray(self.one_bit_share < 1) & ~initialising
        mask = when(revives, self._revive, mask, task, population.start, parent, drop)
        query = jnp.where(mask[..., None], population.start, task.source)
        if task.start is not None:
            return query
        return jnp.where(search.noise.finished, query, search.noise.candidate)

    def _revive(self, mask: Mask, task: Task, start: Image, parent: Mask, drop: Count) -> Mask:
        """Brings pixels back. Their count is rounded at random, or it would be 0."""
        rounding_key, key = jax.random.split(jax.random.fold_in(task.key, 2))
        absent = changed_pixels(start, task.source) & ~parent
        wanted = drop.astype(jnp.float32) * (1 / self.one_bit_share - 1)
        count = (wanted + jax.random.uniform(rounding_key, (), jnp.float32)).astype(jnp.int32)
        return mask | (absent & ~masks.clear_random(key, absent, count))

    def _mutation_rate(self, task: Task) -> Real:
        if self.mutation_rate is not None:
            return self.mutation_rate
        rate = 0.01 if task.goal.is_targeted else 0.04
        return rate if masks.is_small(task.source) else rate / 10

    def _mutation_drop(self, size: Count, task: Task) -> Count:
        rate = self._mutation_rate(task) * self.one_bit_share
        return jnp.maximum(1, (rate * size.astype(jnp.float32)).astype(jnp.int32))

    def _initial_drop(self, population: Population) -> Count:
        drop = jnp.int32(self.initial_rate * population.members[0].size)
        # Dropping every pixel would only query the source again.
        return jnp.maximum(1, jnp.minimum(drop, population.sizes[-1] - 1))

    def tell(self, search: Search, task: Task, query: Image, answer: Flag) -> Search:
        seeking = ~search.noise.finished
        search = select(task.if_heard(~seeking), self._evolve(search, task, query, answer), search)
        if task.start is not None:
            return search
        return when(task.if_heard(seeking), self._seek, search, task, query, answer)

    def _seek(self, search: Search, task: Task, query: Image, adversarial: Flag) -> Search:
        """Takes an answer in the search for a start."""
        return search._replace(
            population=select(adversarial, self._populate(query, task), search.population),
            noise=starts.tell(search.noise, task, adversarial, self.start_noise),
        )

    def _evolve(self, search: Search, task: Task, query: Image, adversarial: Flag) -> Search:
        population = search.population
        mask = changed_pixels(query, task.source)
        size, fitness = pixel_count(mask), length(query - task.source)
        initialising = population.filled < self.population_size
        worst = jnp.argmax(jnp.where(_is_largest(population.fitness), population.sizes, -1))
        slot = jnp.where(initialising, population.filled, worst.astype(jnp.int32))
        rival = population.fitness[slot]
        fitter = (fitness < rival) | ((fitness == rival) & (size < population.sizes[slot]))
        replaced = adversarial & fitter & (jnp.arange(self.population_size) == slot)

        gave_up = population.failures + 1 >= self._initial_drop(population)
        settled = initialising & (adversarial | gave_up)
        updated = population._replace(
            members=jnp.where(replaced[:, None, None], mask[None], population.members),
            fitness=jnp.where(replaced, fitness, population.fitness),
            sizes=jnp.where(replaced, size, population.sizes),
            filled=population.filled + settled.astype(jnp.int32),
            failures=jnp.where(initialising & ~settled, population.failures + 1, 0),
        )
        if not self.stop_early:
            return search._replace(population=updated)
        best = population.members[population.best]
        removed = best & ~mask
        only_one_can_go = self._mutation_drop(pixel_count(best), task) == 1
        informative = ~initialising & only_one_can_go & (pixel_count(removed) == 1)
        needed = (search.needed | (removed & informative)) & ~adversarial
        return search._replace(population=updated, needed=needed)

    def status(self, search: Search) -> Count:
        population = search.population
        start_size = jnp.max(population.sizes)
        converged = start_size == 1
        if self.stop_early:
            best = population.members[population.best]
            nested = jnp.all(population.members | ~best[None])
            converged |= (pixel_count(best) == 1) | (nested & jnp.all(search.needed == best))
        has_start = search.noise.finished
        return first_status(
            (has_start & (start_size == 0), Status.NO_START_FOUND),
            (has_start & converged, Status.CONVERGED),
        )


def _is_largest(values: Float[Array, " members"]) -> Bool[Array, " members"]:
    return values == jnp.max(values)
