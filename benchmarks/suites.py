"""The cases on which the authors' code was run, and cached runs of ours on them."""

import dataclasses
import functools
import hashlib
import json
import pickle
import re
from pathlib import Path
from typing import Any

import jax
import numpy as np
from absl import flags
from jaxtyping import Float, UInt8

import querax
import querax_models
from gsbak_jax import GSBAK, AdaptiveGSBAK
from querax_experiments.data.images import read_image
from sparseevo_jax import AdaptiveSparseEvo, SparseEvo

SHARED = flags.DEFINE_string("shared", "../shared", "The folder of data, weights and reference.")
SEEDS = flags.DEFINE_integer("seeds", 3, "How many seeds to run on ResNet-20.")
IMAGENET_SEEDS = flags.DEFINE_integer("imagenet_seeds", 1, "How many on the larger models.")
CACHE = flags.DEFINE_string(
    "cache", "runs/benchmarks", "Where finished runs are kept. Empty it after changing an attack."
)


@dataclasses.dataclass(frozen=True)
class Suite:
    """One attack of the authors', on one model and goal."""

    name: str
    paper: str
    model: str
    reduction_factor: int | None
    budgets: list[int]
    images: UInt8[np.ndarray, "cases height width 3"]
    starts: UInt8[np.ndarray, "cases height width 3"] | None
    goal: querax.Goal
    distances: Float[np.ndarray, "cases budgets"]  # The authors'; inf before a success.

    @property
    def title(self) -> str:
        kind = "targeted" if self.goal.is_targeted else "untargeted"
        model = self.model.removeprefix("cifar10_").replace("resnet", "ResNet-")
        title = f"{self.adaptive_attack.norm.upper()}, {model}, {kind}"
        return title + f", K={self.goal.k}, f={self.reduction_factor}" * (self.paper == "gsbak")

    @property
    def published_attack(self) -> querax.Attack:
        return GSBAK(self.reduction_factor) if self.paper == "gsbak" else SparseEvo()

    @property
    def adaptive_attack(self) -> querax.Attack:
        return AdaptiveGSBAK() if self.paper == "gsbak" else AdaptiveSparseEvo()

    def first(self, cases: int) -> "Suite":
        """Returns the suite of the first so many cases."""
        names = ("images", "starts", "goal", "distances")
        rows = {name: getattr(self, name) for name in names}
        return dataclasses.replace(self, **jax.tree.map(lambda array: array[:cases], rows))


def load_suites(pattern: str) -> list[Suite]:
    """Returns the reference files whose names match a regular expression."""
    files = sorted(Path(SHARED.value, "reference").glob("*.json"))
    suites = [_load_suite(file) for file in files if re.search(pattern, file.stem)]
    if not suites:
        raise ValueError(f"no file under {SHARED.value}/reference matches {pattern!r}")
    return suites


def _load_suite(file: Path) -> Suite:
    content = json.loads(file.read_text(encoding="utf-8"))
    cases = content["cases"]
    model = content["model"].removeprefix("timm/").removesuffix(".tv_in1k")
    size = querax_models.card(model).image_size
    paths = {path.name: path for path in Path(SHARED.value, "data").glob("*/*/*")}

    def read(field: str) -> np.ndarray:
        return np.stack([read_image(paths[case[field]], (size, size, 3)) for case in cases])

    labels = [case["label"] for case in cases]
    goal = querax.untargeted(labels, content["k"])
    if content["goal"] == "targeted":
        goal = querax.targeted([case["targets"] for case in cases])
    distances = np.array([case["distance"] for case in cases], float)
    distances[np.isnan(distances)] = np.inf
    if content["attack"] == "sparseevo":
        distances[distances == size * size] = np.inf
    return Suite(
        name=file.stem,
        paper=content["attack"],
        model=model,
        reduction_factor=content.get("reduction_factor"),
        budgets=content["queries"],
        images=read("image"),
        starts=read("start") if cases[0].get("start") else None,
        goal=goal,
        distances=distances,
    )


@functools.cache
def load_model(name: str, weights: str | None = None) -> Any:
    local = Path(SHARED.value, "weights", f"{name}.safetensors")
    return querax_models.load(name, weights or (local if local.exists() else None))


def measure(
    attack: querax.Attack, suite: Suite, seed: int, model: Any = None, tag: str = "", **options: Any
) -> querax.Result:
    """Runs `attack` on a suite, or reads the run back. `tag` names any other `model`."""
    options = {"budget": suite.budgets[-1], **options}
    settings = repr((attack, suite.model, len(suite.images), tag, sorted(options.items())))
    digest = hashlib.sha256(settings.encode()).hexdigest()[:8]
    file = Path(CACHE.value, f"{suite.name}-{type(attack).__name__}-{digest}-{seed}.pickle")
    if file.exists():
        return pickle.loads(file.read_bytes())
    model = load_model(suite.model) if model is None else model
    key = jax.random.key(seed)
    result = querax.run(
        attack,
        model,
        suite.images,
        suite.goal,
        key=key,
        starts=suite.starts,
        **options,
    )
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_bytes(pickle.dumps(result))
    return result


def measure_seeds(attack: querax.Attack, suite: Suite) -> list[querax.Result]:
    """Runs `--seeds` seeds on ResNet-20, and `--imagenet_seeds` on the larger models."""
    seeds = SEEDS if suite.model == "cifar10_resnet20" else IMAGENET_SEEDS
    return [measure(attack, suite, seed) for seed in range(seeds.value)]
