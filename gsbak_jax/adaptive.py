"""An L2 attack that learns where to probe, and never bisects."""

import dataclasses
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from gsbak_jax import energy, precision
from gsbak_jax.atoms import Atoms, Basis
from querax import Answer, Attack, Goal, Status, Task, select, when
from querax.arithmetic import sample
from querax.distances import length, unit
from querax.settings import require_between, require_choice, require_positive
from querax.status import first_status
from querax.types import Count, Flag, Image, Key, Scalar

# Choosing atoms.
_PRIORITY_NOISE = 0.6
_STALENESS_ANGLE = 30.0

# Stepping.
_SLOPE_EXPONENT = 0.5
_LOW_PASS_EXPONENT = 0.5
_DECAY = 0.45
_ANNEALING_QUERIES = 300
_SATURATING_RADIUS = 6.0

# The walk to the first success.
_WALK_YIELD = 0.65
_WALK_GROWTH, _WALK_SHRINKAGE = 0.5, 0.2
_URGENT_STRIDE = 1.4
_STEP_PER_ATOM = 0.029
_LARGEST_BUNDLE = 6
_WALK_TURN = 0.9
_FIRST_SCOUT, _SCOUT_GROWTH, _SCOUT_SHRINKAGE = 4.0, 2.0, 0.7

# Holding the boundary.
_RADIAL_GAIN = 1.25
_LARGEST_SHRINK = 0.3
_AIM = 0.002

_PROBE_SHARE = 0.25
_PATIENCE = 10
_ROUND_OFF = 3e-7


class Scale(NamedTuple):
    """The defaults that follow from an image's size; docs/adaptive.md lists them."""

    basis: Basis
    probes: int  # In a round.
    bundle: int  # The most atoms in a probe.
    walk_step: float  # The shortest, for each probe of a round.
    patient_rounds: int  # After which the shortest step has doubled.
    curvature: float  # Sets the low-pass filter, with the step.

    @classmethod
    def of(cls, shape: tuple[int, ...]) -> "Scale":
        size = max(shape[0] * shape[1] / 32**2, 1)
        basis = Basis(shape, side=round(8 * size**0.32))
        probes = min(round(12 * size**0.18), math.prod(shape))
        return cls(
            basis,
            probes,
            min(_LARGEST_BUNDLE, math.prod(shape) // probes),
            _STEP_PER_ATOM * size**0.47,
            round(2 * size**0.41),
            90 * size**0.14,
        )


class Round(NamedTuple):
    """The probes around one centre."""

    indices: Int[Array, " atoms"]  # Best first; probe i holds atoms i, i + probes, ...
    atoms: Atoms
    signs: Float[Array, " atoms"]
    changes: Float[Array, " probes"]  # In the objective.
    answered: Count  # The centre is asked for when this is -1.


class Search(NamedTuple):
    point: Image  # The iterate.
    centre: Image  # The iterate as last queried, which may be rounded to 8 bits.
    objective: Scalar  # At the centre.
    surplus: Scalar  # The centre's margin beyond what a success needs.
    deficit: Scalar  # The source's shortfall of margin, which sets the scale of scores.
    walking: Flag  # Whether no centre has been adversarial yet.
    step: Scalar  # The length of the next step, for each probe of a round.
    promised: Scalar  # The gain that the slopes predicted for the last step.
    scout_length: Scalar
    velocity: Image
    travelled: Scalar  # The angle through which the perturbation has turned.
    probed_at: Image  # For each atom, `travelled` when it was last probed.
    round: Round
    energy: energy.Energy
    precision: precision.Precision


@dataclasses.dataclass(frozen=True)
class AdaptiveGSBAK(Attack[Search]):
    """Finds a small L2 change that meets any goal, from scores.

    A round probes a few local cosines, chosen where the gradient has proved large and has
    not been measured lately. It turns the perturbation towards their slopes, and rescales
    it to stay on the boundary, for one more query. docs/adaptive.md has the method.
    The defaults suit any image size and goal.

    A start, if given, is only a first result: walking from the source gets closer.

    Attributes:
        angle: How far the first rounds turn the perturbation, in radians for 12 probes.
        momentum: The share of each step that repeats the one before.
        learn_energy: Whether to learn which blocks and frequencies matter.
        low_pass: How strongly long steps favour low frequencies; 0 for not at all.
        staleness: Whether to pass over atoms that were probed lately.
        shortest_probe: The least L2 length of a probe. It grows by itself if the
            model's rounding drowns it.
    """

    angle: float = 0.25
    momentum: float = 0.35
    learn_energy: bool = True
    low_pass: float = 1.0
    staleness: bool = True
    shortest_probe: float = 1e-3

    norm = "l2"
    needs_scores = True

    def __post_init__(self) -> None:
        require_positive("angle", self.angle, maximum=1)
        require_positive("shortest_probe", self.shortest_probe)
        require_between("momentum", self.momentum, 0, 0.99)
        require_between("low_pass", self.low_pass, 0, 1000)
        for name in ("learn_energy", "staleness"):
            require_choice(name, getattr(self, name), (True, False))

    def _shortest_probe(self, scale: Scale) -> float:
        return self.shortest_probe

    def init(self, task: Task) -> Search:
        scale, zero = Scale.of(task.source.shape), jnp.float32(0)
        search = Search(
            point=task.source,
            centre=task.source,
            objective=zero,
            surplus=zero,
            deficit=zero,
            walking=jnp.asarray(True),
            step=jnp.float32(scale.walk_step),
            promised=zero,
            scout_length=jnp.float32(_FIRST_SCOUT * scale.walk_step * math.sqrt(scale.probes)),
            velocity=jnp.zeros_like(task.source),
            travelled=zero,
            probed_at=jnp.full_like(task.source, -jnp.inf),
            round=None,  # type: ignore[arg-type]
            energy=energy.init(scale.basis),
            precision=precision.init(self._shortest_probe(scale)),
        )
        return search._replace(round=self._plan(task.key, search, scale))

    def begin(self, search: Search, task: Task, answer: Answer) -> Search:
        if task.start is not None:
            return search
        return self._after_centre(*_heard(search, task, answer), task, task.source, answer)

    def ask(self, search: Search, task: Task) -> Image:
        scale, slot = Scale.of(task.source.shape), search.round.answered
        echo = search.precision.wants_echo & (slot == scale.probes - 1)
        members = jnp.where(echo, 0, slot) + scale.probes * jnp.arange(
            scale.bundle, dtype=jnp.int32
        )
        weights = self._probe_length(search, scale) * _weights(search, scale)[members]
        weights *= jnp.where(echo, precision.ECHO_SHARE, 1)
        probe = search.round.atoms.take(members).combine(weights)
        query = jnp.where(slot < 0, search.point, search.centre + probe)
        if task.goal.is_targeted:
            return query
        scout = task.source + search.scout_length * unit(search.point - task.source)
        return jnp.where(slot == _scout_slot(search, task, scale), scout, query)

    def _probe_length(self, search: Search, scale: Scale) -> Scalar:
        wanted = jnp.maximum(_PROBE_SHARE * search.step, search.precision.shortest_probe)
        return jnp.minimum(wanted, _longest_probe(scale))

    def tell(self, search: Search, task: Task, query: Image, answer: Answer) -> Search:
        scale, slot = Scale.of(task.source.shape), search.round.answered
        search, objective = _heard(search, task, answer)
        change = objective - search.objective
        # Equal scores can give objectives that differ in their last bit.
        responded = answer.valid & (
            jnp.abs(change) > _ROUND_OFF * (jnp.abs(search.objective) + search.deficit)
        )
        changes = search.round.changes.at[slot].set(jnp.where(responded, change, 0))
        scouted = search.scout_length * jnp.where(
            answer.adversarial, _SCOUT_SHRINKAGE, _SCOUT_GROWTH
        )
        probed = search._replace(
            round=search.round._replace(changes=changes, answered=slot + 1),
            scout_length=jnp.where(
                slot == _scout_slot(search, task, scale),
                jnp.minimum(scouted, math.sqrt(query.size)),
                search.scout_length,
            ),
        )
        search = select(
            slot < 0, self._after_centre(search, objective, task, query, answer), probed
        )
        # Rounds have one length, so a batch ends them together and pays for this once a round.
        ended = search.round.answered == scale.probes
        return when(ended, self._end_round, search, task)

    def _after_centre(
        self, search: Search, objective: Scalar, task: Task, query: Image, answer: Answer
    ) -> Search:
        scale = Scale.of(task.source.shape)
        walking = search.walking & ~answer.adversarial

        age = 1 + task.queries.astype(jnp.float32) / _ANNEALING_QUERIES
        radius = length(search.point - task.source)
        # Slopes flatten over a fixed length, so far from the source an equal angle overshoots.
        turn = self.angle * radius * jax.lax.rsqrt(12 * age * (1 + radius / _SATURATING_RADIUS))
        walk_step = _walk_step(search, task, scale, gain=objective - search.objective)
        step = jnp.where(walking, jnp.maximum(walk_step, _WALK_TURN * turn), turn)

        moved = search._replace(
            centre=query,
            objective=objective,
            surplus=answer.margin - answer.clearance,
            walking=walking,
            step=step,
        )
        # Probes around a point without scores would tell nothing, so such a step is undone.
        search = select(answer.valid, moved, search._replace(point=search.centre))
        return search._replace(round=search.round._replace(answered=jnp.int32(0)))

    def _end_round(self, search: Search, task: Task) -> Search:
        scale = Scale.of(task.source.shape)
        indices, changes = search.round.indices, search.round.changes
        probe_length = self._probe_length(search, scale)
        limits = self._shortest_probe(scale), _longest_probe(scale)
        slots = jnp.arange(scale.probes, dtype=jnp.int32)
        is_echo = search.precision.wants_echo & (slots == scale.probes - 1) & (slots > 0)
        real = ~is_echo & (slots != _scout_slot(search, task, scale))
        weights = _weights(search, scale) * jnp.tile(real, scale.bundle).astype(jnp.float32)
        # The signs are random, so what long probes share is curvature and the centre's rounding.
        is_long = probe_length > jnp.maximum(_PROBE_SHARE * search.step, self.shortest_probe)
        shared = jnp.where(is_long & (scale.probes > 3), jnp.mean(changes, where=real), 0)
        slopes = jnp.tile((changes - shared) * (1 / probe_length), scale.bundle)
        shares = jnp.square(weights)  # How much of a probe each atom was.

        # An atom in a bundle is only partly measured, and so is soon worth probing again.
        probed_at = search.probed_at.ravel()
        stamps = jnp.where(
            shares > 0, search.travelled - _STALENESS_ANGLE * (1 - shares), probed_at[indices]
        )
        search = self._move(search, task, scale, weights * slopes, shares)._replace(
            probed_at=probed_at.at[indices].set(stamps).reshape(task.source.shape),
            precision=precision.update(search.precision, changes, real, probe_length, limits),
        )
        if self.learn_energy:
            search = search._replace(
                energy=energy.update(search.energy, scale.basis, indices, slopes, shares)
            )
        return search._replace(round=self._plan(task.key, search, scale))

    def _move(
        self,
        search: Search,
        task: Task,
        scale: Scale,
        gradient: Float[Array, " atoms"],
        shares: Float[Array, " atoms"],
    ) -> Search:
        """Steps along the probed atoms, and rescales the perturbation towards the boundary."""
        atoms, perturbation = search.round.atoms, search.point - task.source
        frequencies = energy.frequency_cells(scale.basis, search.round.indices)[:2]
        direction = (
            gradient * self._low_pass(search, scale)[frequencies][:, 0] ** _LOW_PASS_EXPONENT
        )
        # The steepest slopes flatten soonest, so they are trusted less than in proportion.
        direction = unit(jnp.sign(direction) * jnp.abs(direction) ** _SLOPE_EXPONENT)
        stride = search.step * math.sqrt(scale.probes)

        velocity = self.momentum * search.velocity + (1 - self.momentum) * atoms.combine(direction)
        # What a probed atom held is partly replaced by what it is now known to be worth.
        singles = atoms.take(slice(scale.probes))
        decay = singles.combine(
            _DECAY * shares[: scale.probes] * singles.coefficients(perturbation)
        )
        moved = perturbation + stride * velocity - jnp.where(search.walking, 0, decay)

        radius = length(perturbation)
        angle = jnp.minimum(stride / jnp.maximum(radius, 1e-12), 1)
        # The margin rose by about `deficit` from the source to here, which gives the radial
        # slope more reliably than a probe does.
        excess = search.surplus / search.deficit - _AIM
        factor = 1 + jnp.clip(-_RADIAL_GAIN * excess, -_LARGEST_SHRINK, angle**2 / 2)
        moved = jnp.where(search.walking, moved, factor * radius * unit(moved))
        return search._replace(
            point=jnp.clip(task.source + moved, 0, 1),
            promised=stride * jnp.sum(direction * gradient),
            velocity=velocity,
            travelled=search.travelled + angle,
        )

    def _low_pass(self, search: Search, scale: Scale) -> Float[Array, "side side 1"]:
        """High frequencies have the most curvature, which matters more the longer the step."""
        strength = self.low_pass * scale.curvature * search.step
        return 1 / (1 + strength * energy.squared_frequencies(scale.basis))

    def _plan(self, key: Key, search: Search, scale: Scale) -> Round:
        noise_key, sign_key = jax.random.split(key)
        priority = energy.expected(search.energy, scale.basis, self._low_pass(search, scale))
        priority *= jnp.exp(_PRIORITY_NOISE * sample(jax.random.normal, noise_key, priority.shape))
        if self.staleness:
            priority *= 1.001 - jnp.exp((search.probed_at - search.travelled) / _STALENESS_ANGLE)
        _, indices = jax.lax.top_k(priority.ravel(), scale.probes * scale.bundle)
        signs = jax.random.rademacher(sign_key, indices.shape, jnp.float32)
        changes = jnp.zeros(scale.probes, jnp.float32)
        return Round(indices, scale.basis.atoms(indices), signs, changes, jnp.int32(-1))

    def status(self, search: Search) -> Count:
        return first_status((search.precision.silent_rounds >= _PATIENCE, Status.STALLED))

    def for_8_bit(self) -> "AdaptiveGSBAK":
        return _EightBitAdaptiveGSBAK(**dataclasses.asdict(self))


class _EightBitAdaptiveGSBAK(AdaptiveGSBAK):
    """Begins with probes that move their pixels by about one level, so rounding keeps them."""

    def _shortest_probe(self, scale: Scale) -> float:
        height, width, channels = scale.basis.shape
        values = min(scale.basis.side, height) * min(scale.basis.side, width) * channels
        return max(self.shortest_probe, 0.6 * math.sqrt(values) / 255)


def _heard(search: Search, task: Task, answer: Answer) -> tuple[Search, Scalar]:
    """Returns the search, which takes its scale from the first answer, and the objective."""
    is_first = (search.deficit <= 0) & answer.valid
    deficit = jnp.where(is_first, answer.clearance - answer.margin, search.deficit)
    return search._replace(deficit=deficit), _objective(answer, task.goal, deficit)


def _scout_slot(search: Search, task: Task, scale: Scale) -> Count:
    """Returns the probe that this round gives up to a scout, or an index past the last.

    The walk arrives close but late. A multiple of its perturbation is an early result.
    """
    can_scout = not task.goal.is_targeted and scale.probes > 3
    scouts = can_scout & search.walking & (search.travelled > 0)
    return jnp.where(scouts, scale.probes - 2, scale.probes + 1).astype(jnp.int32)


def _objective(answer: Answer, goal: Goal, deficit: Scalar) -> Scalar:
    """Returns the margin with a soft minimum and maximum, so that all close classes count."""
    rising, falling = goal.sides(answer.logits)
    temperature = jnp.clip(deficit / 10, 1e-6, 1)
    scores = (answer.logits - jnp.max(answer.logits)) * (1 / temperature)
    return -temperature * (
        jax.nn.logsumexp(-scores, where=rising) + jax.nn.logsumexp(scores, where=falling)
    )


def _walk_step(search: Search, task: Task, scale: Scale, gain: Scalar) -> Scalar:
    """Lengthens the step while it yields most of what was promised, and as the walk drags on.

    Short steps arrive closest, but a far goal is reached in fewer queries by long ones.
    """
    achieved = gain / jnp.where(search.promised > 0, search.promised, jnp.inf)
    excess = jnp.clip(achieved - _WALK_YIELD, -1, 1)
    growth = jnp.exp(jnp.where(excess > 0, _WALK_GROWTH, _WALK_SHRINKAGE) * excess)
    # The sum of squares is exact, and so the same whether or not XLA fuses it.
    patience = (scale.patient_rounds * (scale.probes + 1)) ** 2
    urgency = patience + jnp.square(task.queries.astype(jnp.float32))
    longest_floor = max(_URGENT_STRIDE / math.sqrt(scale.probes), scale.walk_step)
    floor = jnp.minimum(scale.walk_step / patience * urgency, longest_floor)
    return jnp.maximum(growth * search.step, floor)


def _weights(search: Search, scale: Scale) -> Float[Array, " atoms"]:
    """Returns each atom's coefficient in its probe.

    A long step of the walk is spread over more atoms, since each one's slope soon flattens.
    """
    wanted = jnp.clip(jnp.round(search.step / _STEP_PER_ATOM), 1, scale.bundle)
    bundle = jnp.where(search.walking, wanted, 1)
    layer = jnp.arange(scale.probes * scale.bundle, dtype=jnp.int32) // scale.probes
    return jnp.where(
        layer.astype(jnp.float32) < bundle, search.round.signs * jax.lax.rsqrt(bundle), 0
    )


def _longest_probe(scale: Scale) -> float:
    return scale.basis.side / 8
