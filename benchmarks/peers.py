"""Runs Foolbox's and ART's attacks, the peers, on ResNet-20: to check ours, and to race them."""

import contextlib
import dataclasses
from typing import Any, ClassVar

import foolbox
import numpy as np
import pandas as pd
import torch
from art.attacks import evasion
from art.estimators.classification import PyTorchClassifier

from benchmarks import ratios
from benchmarks.originals import DEVICE, Original, to_tensor
from benchmarks.tables import Row
from benchmarks.workload import Workload, timed
from gsbak_jax import GSBAK, AdaptiveGSBAK, AutoLinf
from gsbak_jax.baselines import CGBA, SimBA, Square, SquareLinf
from sparseevo_jax import AdaptiveSparseEvo
from sparseevo_jax.baselines import L0HSJA, Pointwise


@dataclasses.dataclass(frozen=True)
class HopSkipJump(L0HSJA):
    norm: ClassVar[Any] = GSBAK.norm


# For each peer: our version of it, and our best attack in its threat model.
_OURS: dict[str, tuple[Any, Any]] = {
    "Pointwise": (Pointwise(1, True), AdaptiveSparseEvo()),
    "HopSkipJump": (HopSkipJump(keep="all"), CGBA(reduction_factor=1)),
    "Square": (Square(radius=0.6), AdaptiveGSBAK()),
    "SquareLinf": (SquareLinf(radius=4 / 255), AutoLinf()),
    "SimBA": (SimBA(step_size=0.05, first_band=16), AdaptiveGSBAK()),
}


def _attack(peer: str, network: Any, load: Workload, rows: Any, budget: int, racing: bool) -> Any:
    """Attacks some rows as one batch. In a race the goal is untargeted, and runs are short."""
    np.random.seed(0)  # noqa: NPY002 - Both libraries draw from the global generators.
    torch.manual_seed(0)
    if peer in ("Pointwise", "HopSkipJump"):
        return _with_foolbox(peer, network, load, rows, racing)
    kind: Any = evasion.SquareAttack
    settings: dict[str, Any] = {"norm": 2, "eps": 1.5 if racing else 0.6, "p_init": 0.1}
    if peer == "SquareLinf":
        settings = {"norm": "inf", "eps": 4 / 255, "p_init": 0.05}
    if peer == "SimBA":
        kind, settings = evasion.SimBA, {"epsilon": 0.05, "freq_dim": 16}
        network = torch.nn.Sequential(network, torch.nn.Softmax(1))
    images, one_hot = load.images[rows].transpose(0, 3, 1, 2).copy(), np.eye(10)[load.labels[rows]]
    model = PyTorchClassifier(network, None, images.shape[1:], 10, clip_values=(0, 1))
    attack = kind(model, max_iter=budget // 2 if racing else budget, verbose=False, **settings)
    return torch.tensor(attack.generate(images, one_hot), device=DEVICE)


def _with_foolbox(peer: str, network: Any, load: Workload, rows: Any, racing: bool) -> Any:
    attack: Any = foolbox.attacks.HopSkipJumpAttack(steps=9 if racing else 64)
    starts: Any = to_tensor(load.others[rows])
    if peer == "Pointwise":
        noise = foolbox.attacks.SaltAndPepperNoiseAttack(steps=100)
        attack = foolbox.attacks.PointwiseAttack(noise, l2_binary_search=not racing)
        starts = None if racing else starts
    classes = torch.tensor((load.labels if racing else load.other_labels)[rows], device=DEVICE)
    goal = classes if racing else foolbox.TargetedMisclassification(classes)
    model = foolbox.PyTorchModel(network, (0, 1), DEVICE)
    return attack.run(model, to_tensor(load.images[rows]), goal, starting_points=starts)


def _distance(peer: str, image: torch.Tensor, source: np.ndarray) -> float:
    change = image.permute(1, 2, 0).cpu().numpy() - source
    if peer == "Pointwise":
        return float(change.any(axis=-1).sum())
    return float(np.linalg.norm(change.ravel(), np.inf if peer == "SquareLinf" else 2))


class _Referee(torch.nn.Module):
    """Scores a peer on one image, and stops it at the budget. A repeated query costs nothing."""

    def __init__(self, peer: str, load: Workload, row: int, budget: int, targeted: bool) -> None:
        super().__init__()
        self.peer, self.source, self.budget = peer, load.images[row], budget
        classes = np.arange(10)
        self.fooled = classes == load.other_labels[row] if targeted else classes != load.labels[row]
        self.network, self.distance, self.first_success = Original(load), np.inf, np.inf
        self.seen: dict[bytes, torch.Tensor] = {}

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return torch.stack([self._answer(image.float()) for image in images])

    def _answer(self, image: torch.Tensor) -> torch.Tensor:
        if (name := image.cpu().numpy().tobytes()) not in self.seen:
            if len(self.seen) == self.budget:
                raise InterruptedError
            self.seen[name] = self.network(image[None])[0]
            if self.fooled[int(self.seen[name].argmax())]:
                self.distance = min(self.distance, _distance(self.peer, image, self.source))
                self.first_success = min(self.first_success, len(self.seen))
        return self.seen[name]


def _by_image(values: Any) -> pd.Series:
    return pd.concat([pd.Series(values, dtype=float)], keys=[0], names=["seed", "image"])


def check(load: Workload, peer: str) -> Row:
    """Compares our version of a peer with the peer, at equal counted queries."""
    attack, budget = _OURS[peer][0], load.options.budget or (3000 if peer == "Pointwise" else 1000)
    targeted, scores = not attack.needs_scores, []
    for row in range(len(load.images)):
        referee = _Referee(peer, load, row, budget, targeted).eval()
        with contextlib.suppress(InterruptedError):
            _attack(peer, referee, load, [row], budget, racing=False)
        scores.append((referee.distance, referee.first_success))
    theirs, their_queries = map(_by_image, zip(*scores, strict=True))
    result = load.run(attack, budget, targeted)
    ours, our_queries = map(
        _by_image, (result.distance, np.where(result.found, result.queries, np.inf))
    )
    return {
        "Attack": peer,
        "Queries": budget,
        "We solve": ratios.solved(ours),
        "They solve": ratios.solved(theirs),
        "Our distance / theirs": ratios.ratio(ours, theirs),
        "Our queries to succeed / theirs": "-"
        if targeted
        else ratios.ratio(our_queries, their_queries),
    }


def race(load: Workload, peer: str) -> Row:
    """Times a peer, and then our best attack until it has reached the peer's distances."""
    attack, budget, network = _OURS[peer][1], load.options.budget or 2000, Original(load)
    results, their_seconds = timed(_attack, peer, network, load, slice(None), budget, True)
    their_queries, fooled = network.rows, network(results).argmax(1).cpu().numpy() != load.labels
    distances = [_distance(peer, *pair) for pair in zip(results, load.images, strict=True)]
    theirs = _by_image(np.where(fooled, distances, np.inf))
    ours = ratios.to_curves(load.run(attack, budget, False).history, range(len(theirs)), budget)
    needed = ratios.queries_to_match(ours, theirs)[0]()
    result, seconds = timed(load.run, attack, int(min(needed, budget)), False)
    return {
        "Peer": peer,
        "Solved": fooled.sum(),
        "Its queries": their_queries // len(theirs),
        "Its rate": their_queries / their_seconds,
        "Ours": type(attack).__name__,
        "Our queries": needed,
        "Our rate": result.queries.sum() / seconds,
        "Our time / its": f"{'over ' * bool(np.isinf(needed))}{seconds / their_seconds:.2f}",
    }
