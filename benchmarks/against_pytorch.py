"""Times our ports against their originals, and our attacks against Foolbox's and ART's."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

import comparison
import workload
from originals import DEVICE, Original
from querax import distances
from querax.eight_bit import LEVELS
from querax_experiments.catalog import parse_attack

_PEER_IMAGES, _PEER_BUDGET = 16, 2000


def _tensor(images: np.ndarray) -> torch.Tensor:
    return torch.from_numpy(LEVELS[images]).permute(0, 3, 1, 2).to(DEVICE)


def pytorch_work(name: str, images: np.ndarray) -> workload.Work:
    """Reads each answer before the next call, as an attack's loop must."""
    original, batch = Original(name), _tensor(images)

    @torch.inference_mode()
    def work(calls: int) -> int:
        return sum(len(original(batch).cpu()) for _ in range(calls))

    return work


def port(name: str, images: int) -> dict[str, Any]:
    load = workload.load(name, images)
    works = workload.Forward(load).work, pytorch_work(name, load.images)
    sizes = [workload.size_for(work, workload.SECONDS.value / 3) for work in works]
    rates = [list(map(workload.rate, works, sizes)) for _ in range(3)]
    ours, theirs = np.median(rates, axis=0)
    return {
        "Model": name,
        "Images": images,
        "querax, per second": f"{ours:.3g}" if ours < 100 else f"{ours:.0f}",
        "querax / PyTorch": f"{ours / theirs:.2f}",
    }


def _peers(original: Original, load: workload.Workload) -> dict[str, Callable[[], Any]]:
    """Each attacks the whole batch at once where it can, with no more than it needs."""
    import foolbox
    from art.attacks import evasion
    from art.estimators.classification import PyTorchClassifier

    images, labels = _tensor(load.images), torch.tensor(load.labels, device=DEVICE).long()
    arrays, one_hot = images.cpu().numpy(), np.eye(10)[load.labels]
    boxed = foolbox.PyTorchModel(original, bounds=(0, 1), device=DEVICE)

    def art(kind: Any, network: torch.nn.Module, **settings: Any) -> Callable[[], Any]:
        model = PyTorchClassifier(network, nn_loss, arrays.shape[1:], 10, clip_values=(0, 1))
        attack = kind(model, verbose=False, **settings)
        return lambda: attack.generate(arrays.copy(), one_hot)

    def pointwise() -> Any:
        starts = foolbox.attacks.SaltAndPepperNoiseAttack(steps=100).run(boxed, images, labels)
        attack = foolbox.attacks.PointwiseAttack(l2_binary_search=False)
        return attack.run(boxed, images, labels, starting_points=starts)

    nn_loss, hop_skip_jump = torch.nn.CrossEntropyLoss(), foolbox.attacks.HopSkipJumpAttack(steps=9)
    square = {"norm": 2, "eps": 1.5, "p_init": 0.1, "batch_size": len(arrays)}
    softmax = torch.nn.Sequential(original, torch.nn.Softmax(1))
    return {
        "Foolbox Pointwise": pointwise,
        "Foolbox HopSkipJump": lambda: hop_skip_jump.run(
            boxed, images, labels, starting_points=_tensor(load.others)
        ),
        "ART Square": art(evasion.SquareAttack, original, max_iter=_PEER_BUDGET // 2, **square),
        "ART SimBA": art(
            evasion.SimBA, softmax, max_iter=_PEER_BUDGET // 2, epsilon=0.05, freq_dim=16
        ),
    }


# Our best attack for each peer's threat model.
RIVALS = {
    "Foolbox Pointwise": "adaptive_sparseevo",
    "Foolbox HopSkipJump": "cgba:reduction_factor=1",
    "ART Square": "adaptive_gsbak",
    "ART SimBA": "adaptive_gsbak",
}


def peer(name: str) -> dict[str, Any]:
    """Runs a peer on ResNet-20, and times us to its geometric-mean distance where it succeeded."""
    load, attack = workload.load("cifar10_resnet20", _PEER_IMAGES), parse_attack(RIVALS[name])
    original = Original(load.name)
    np.random.seed(0)  # noqa: NPY002 - Both libraries draw from the global generators.
    torch.manual_seed(0)
    with torch.no_grad():
        results, their_seconds = workload.timed(lambda run: run(), _peers(original, load)[name])
        their_rows, results = original.rows, torch.as_tensor(results, device=DEVICE).float()
        fooled = original(results).argmax(1).cpu().numpy() != load.labels
    pairs = zip(results.permute(0, 2, 3, 1).cpu().numpy(), LEVELS[load.images], strict=True)
    theirs = np.where(fooled, [distances.distance(attack.norm, *pair) for pair in pairs], np.inf)

    run = functools.partial(load.run, attack)
    needed = comparison.queries_to_match([run(_PEER_BUDGET)], theirs)
    result, seconds = workload.timed(run, int(min(needed, _PEER_BUDGET)))
    return {
        "Peer": name,
        "Solved": f"{fooled.sum()} of {len(fooled)}",
        "Its queries": their_rows // len(fooled),
        "Its rate": f"{their_rows / their_seconds:.0f}",
        "Ours": type(attack).__name__,
        "Our queries": f"{needed:.0f}",
        "Our rate": f"{result.queries.sum() / seconds:.0f}",
        "Our time / its": f"{'over ' * bool(np.isinf(needed))}{seconds / their_seconds:.2f}",
    }
