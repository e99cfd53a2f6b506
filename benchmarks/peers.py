"""Checks our baselines against Foolbox's and ART's, on ResNet-20 at equal counted queries."""

import contextlib
import dataclasses
from collections.abc import Callable
from typing import Any

import foolbox
import numpy as np
from absl import app, flags
from art.attacks import evasion
from art.estimators.classification import BlackBoxClassifierNeuralNetwork
from scipy.special import softmax

import comparison
import suites
from gsbak_jax.baselines import SimBA, Square
from querax import distances
from querax.checks import evaluate
from querax.eight_bit import LEVELS
from querax.models import as_model
from sparseevo_jax.baselines import L0HSJA, Pointwise

IMAGES = flags.DEFINE_integer("images", 12, "How many cases of each suite.")

_RADIUS, _STEP, _BAND = 0.6, 0.05, 16


@dataclasses.dataclass(frozen=True)
class HopSkipJump(L0HSJA):
    norm = "l2"


class BudgetSpent(Exception):
    pass


class Referee:
    """The model as a peer sees it. An image that the peer sends again costs it nothing."""

    def __init__(self, suite: suites.Suite, case: int, norm: distances.Norm, budget: int) -> None:
        self.model, self.norm, self.budget = as_model(suites.load_model(suite.model)), norm, budget
        self.source, self.label = LEVELS[suite.images[case]], int(suite.goal.labels[case].item())
        self.target = None if suite.starts is None else int(suite.goal.targets[case].item())
        self.start = None if suite.starts is None else LEVELS[suite.starts[case]]
        self.seen: dict[bytes, np.ndarray] = {}
        self.distance = self.first_success = np.inf

    def __call__(self, images: np.ndarray) -> np.ndarray:
        return np.stack([self._answer(image) for image in images.astype(np.float32)])

    def _answer(self, image: np.ndarray) -> np.ndarray:
        if (name := image.tobytes()) not in self.seen:
            if len(self.seen) == self.budget:
                raise BudgetSpent
            self.seen[name] = evaluate(self.model, image[None])[0]
            top = self.seen[name].argmax()
            if top != self.label if self.target is None else top == self.target:
                distance = float(distances.distance(self.norm, image, self.source))
                self.distance = min(self.distance, distance)
                self.first_success = min(self.first_success, len(self.seen))
        return self.seen[name]


def with_foolbox(attack: Any) -> Callable[[Referee], Any]:
    def run(referee: Referee) -> Any:
        model = foolbox.NumPyModel(referee, bounds=(0, 1))
        goal = foolbox.TargetedMisclassification(np.array([referee.target]))
        return attack.run(model, referee.source[None], goal, starting_points=referee.start[None])

    return run


def with_art(kind: Any, squash: Callable[[np.ndarray], Any], **settings: Any) -> Callable[..., Any]:
    def run(referee: Referee) -> Any:
        model = BlackBoxClassifierNeuralNetwork(
            lambda images: squash(referee(images)),
            referee.source.shape,
            nb_classes=10,
            channels_first=False,
            clip_values=(0, 1),
        )
        attack = kind(model, max_iter=referee.budget, verbose=False, **settings)
        return attack.generate(referee.source[None].copy(), np.eye(10)[[referee.label]])

    return run


def main(_: list[str]) -> None:
    targeted, untargeted = (s.first(IMAGES.value) for s in suites.load_suites("sparseevo_resnet20"))
    square = with_art(evasion.SquareAttack, np.asarray, norm=2, eps=_RADIUS, p_init=0.1)
    simba = with_art(evasion.SimBA, lambda z: softmax(z, axis=1), epsilon=_STEP, freq_dim=_BAND)
    pairs = [
        ("Foolbox", with_foolbox(foolbox.attacks.PointwiseAttack()), Pointwise(1, True), 3000),
        (
            "Foolbox",
            with_foolbox(foolbox.attacks.HopSkipJumpAttack()),
            HopSkipJump(keep="all"),
            1000,
        ),
        ("ART", square, Square(_RADIUS), 1000),
        ("ART", simba, SimBA(_STEP, _BAND), 1000),
    ]
    rows = []
    for library, run, attack, budget in pairs:
        suite = untargeted if attack.needs_scores else targeted
        referees = [Referee(suite, case, attack.norm, budget) for case in range(IMAGES.value)]
        for referee in referees:
            np.random.seed(0)  # noqa: NPY002 - Both libraries draw from the global generator.
            with contextlib.suppress(BudgetSpent):
                run(referee)
        ours = suites.measure(attack, suite, 0, budget=budget)
        theirs, spent = np.array([(r.distance, r.first_success) for r in referees]).T
        first = np.where(ours.found, ours.queries, np.inf)
        rows.append(
            {
                "Attack": type(attack).__name__,
                "Peer": library,
                "Goal": "targeted" if suite.goal.is_targeted else "untargeted",
                "Queries": budget,
                "We solve": comparison.successes(ours.distance),
                "They solve": comparison.successes(theirs),
                "Our distance / theirs": comparison.paired_ratio(ours.distance[None], theirs),
                "Our queries to succeed / theirs": (
                    comparison.paired_ratio(first[None], spent) if attack.needs_scores else "-"
                ),
            }
        )
    comparison.print_table(rows)


if __name__ == "__main__":
    app.run(main)
