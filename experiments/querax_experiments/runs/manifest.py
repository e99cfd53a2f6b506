"""What a run is: the content of its `run.json`."""

import dataclasses
import importlib.metadata
import json
import platform
from typing import Any, Literal

import jax

from querax.precision import Precision
from querax_experiments.data.images import RESIZES
from querax_experiments.runs import format1
from querax_models import Preprocessing

FORMAT_VERSION = 2

_LIBRARIES = ("querax", "jax", "jaxlib", "flax", "numpy", "pillow")
# What these attacks heard in the runs that do not record it. All others heard scores.
_EARLIER_ACCESS = {
    "adaptive_sparseevo": "labels",
    "cgba": "labels",
    "l0_hsja": "labels",
    "pgd0": "gradients",
    "pointwise": "labels",
    "sparseevo": "labels",
}


@dataclasses.dataclass(frozen=True)
class Settings:
    """The flags that decide a run's results, under the flags' names.

    A new flag needs only a field here, whose default is what older runs did.
    """

    model: str
    attack: list[str]
    goal: list[str]
    k: list[int]
    targets: list[int]
    budget: int
    seed: int
    quantize: bool
    limit: int | None
    image_size: list[int]
    channels: int
    resize: Literal["squash", "crop"]
    class_names: list[str]
    shard_count: int
    source_set: str = "labels"
    sample: str = "all"
    target_choice: str = "image"
    targets_per_image: int = 1
    stop_at: float | None = None
    mask: str | None = None  # The hash of its file.
    # For each surrogate, the hash of its weights, or its name if they cannot be seen.
    surrogate: list[str] = dataclasses.field(default_factory=list)
    precision: Precision = "highest"  # As it was asked for.
    crop_fraction: float = 1.0  # With `resize` and `interpolation`, the `preprocessing`.
    interpolation: str = "bilinear"
    onnx: dict[str, Any] = dataclasses.field(default_factory=dict)  # The `--onnx_` flags given.
    revision: int = 1  # That of the rules by which the run reads its inputs.

    @property
    def preprocessing(self) -> Preprocessing:
        return Preprocessing(self.resize, self.crop_fraction, self.interpolation)

    @property
    def image_shape(self) -> tuple[int, ...]:
        return (*self.image_size, self.channels)


@dataclasses.dataclass(frozen=True)
class Source:
    """One readable image file."""

    file: str  # Its path within the image folder.
    sha256: str
    labels: list[int]  # Its true labels, or the model's top label if it came without one.
    model_labelled: bool
    top: list[int]  # The model's best labels for it, best first; none if it gave no answer.
    attacked: bool  # False if it lies outside the sample, and only serves as a start.
    # With `--target_choice`, the classes from which its targets come, in order.
    candidates: list[int] = dataclasses.field(default_factory=list)

    @property
    def is_correct(self) -> bool:
        return bool(self.top) and self.top[0] in self.labels

    def can_donate(self, settings: Settings) -> bool:
        """Whether it may lend its top K as targets, and itself as a start."""
        return bool(self.top) if settings.sample == "all" else self.is_correct


@dataclasses.dataclass(frozen=True)
class Job:
    """One attack with one goal: a cell of the sweep."""

    name: str  # The name of its folder.
    attack: str  # As `--attack` spelled it.
    attack_settings: dict[str, Any]  # All of them, defaults included.
    norm: str  # The name of its distance.
    goal: str  # "untargeted" or "targeted".
    k: int
    images: int = 0  # How many it attacks.
    clearance: float = 0.0  # The margin that a success needs, from the checks.
    check_queries: int = 0  # What the checks cost.
    checked: bool = False  # False if the checks were skipped.
    is_random: bool = False  # Whether the model answers equal calls differently.
    blur: float = 0.0  # How far beyond the boundary a success must lie, if no margin shows.
    access: str = "scores"  # What the attack heard: "labels", "scores" or "gradients".
    # The names of the surrogate models whose gradients guided the attack.
    surrogates: list[str] = dataclasses.field(default_factory=list)

    @classmethod
    def from_stored(cls, fields: dict[str, Any]) -> Job:
        """Fills in what earlier runs did not record."""
        access = _EARLIER_ACCESS.get(fields["attack"].partition(":")[0], "scores")
        return cls(**{"access": access, "checked": fields["check_queries"] > 0, **fields})


@dataclasses.dataclass(frozen=True)
class Manifest:
    """The plan of a run. Only its budget can change after the first attack query."""

    settings: Settings
    weights: str | None  # The `--weights` file, if one was given.
    weights_sha256: str | None  # None if the weights cannot be seen.
    images_sha256: str  # A hash over the images' names, contents and labels.
    fingerprint: list[float | None]  # The model's output for the first image that it answered.
    batch_size: int  # The most rows in one model call.
    width: int | None  # The most queries of one image in a call; None to fill the batch.
    group_size: int  # How many images are attacked and stored together.
    versions: dict[str, str]  # Those of Python and the libraries, and the kind of device.
    jobs: list[Job]
    sources: list[Source]  # In the order in which they are attacked.
    unreadable: list[str]  # The image files that could not be decoded.
    # Those that were left out because their goals depend on an answer that was unusable.
    unanswered: list[str] = dataclasses.field(default_factory=list)
    model_name: str = ""  # What reports call the model. `from_json` never leaves it empty.
    # The output of each of `settings.surrogate` for the image of `fingerprint`.
    surrogate_fingerprints: list[list[float | None]] = dataclasses.field(default_factory=list)

    @property
    def is_random(self) -> bool:
        return any(job.is_random for job in self.jobs)

    def to_json(self) -> str:
        return json.dumps({"format_version": FORMAT_VERSION, **dataclasses.asdict(self)}, indent=1)

    @classmethod
    def from_json(cls, text: str) -> Manifest:
        content = json.loads(text)
        if (version := content.pop("format_version")) == 1:
            content = format1.manifest(content)
        elif version != FORMAT_VERSION:
            raise ValueError(f"it has format version {version}; upgrade querax to read it")
        earlier = dataclasses.asdict(RESIZES[content["settings"]["resize"]])
        content["settings"] = Settings(**earlier | content["settings"])
        content["model_name"] = content.get("model_name") or content["settings"].model
        content["jobs"] = [Job.from_stored(job) for job in content["jobs"]]
        content["sources"] = [Source(**source) for source in content["sources"]]
        return cls(**content)

    def with_budget(self, budget: int) -> Manifest:
        return dataclasses.replace(self, settings=dataclasses.replace(self.settings, budget=budget))

    def identity(self) -> str:
        """Returns what is the same for all shards of a run, even in separate folders."""
        attacks = [job.attack_settings for job in self.jobs]
        return repr((self.settings, attacks, self.weights_sha256, self.images_sha256))

    def clean_accuracy(self) -> tuple[int, int]:
        """Returns how many labelled images have a true label on top, and how many there are."""
        # A sample of correctly classified images says nothing about accuracy.
        seen = [s for s in self.sources if s.attacked or self.settings.sample != "all"]
        labelled = [source for source in seen if source.top and not source.model_labelled]
        return sum(source.is_correct for source in labelled), len(labelled)


def current_versions() -> dict[str, str]:
    libraries = {name: importlib.metadata.version(name) for name in _LIBRARIES}
    device = jax.local_devices()[0].device_kind
    return {"python": platform.python_version(), **libraries, "device": device}
