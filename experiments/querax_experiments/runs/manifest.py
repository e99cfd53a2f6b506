"""What a run is: the content of its `run.json`."""

import dataclasses
import importlib.metadata
import json
import platform
from typing import Any

import jax

from querax.distances import Norm
from querax_experiments.data.images import Resize

FORMAT_VERSION = 1

_LIBRARIES = ("querax", "jax", "jaxlib", "flax", "numpy", "pillow")


@dataclasses.dataclass(frozen=True)
class Settings:
    """The flags that decide a run's results, under the flags' names."""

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
    resize: Resize
    class_names: list[str]
    shard_count: int
    source_set: str = "labels"
    sample: str = "all"
    target_choice: str = "image"
    targets_per_image: int = 1

    @property
    def image_shape(self) -> tuple[int, ...]:
        return (*self.image_size, self.channels)


@dataclasses.dataclass(frozen=True)
class Source:
    """One readable image file.

    Attributes:
        file: Its path within the image folder.
        sha256: The hash of the file.
        labels: Its true labels, or the model's top label if it is `model_labelled`.
        model_labelled: Whether it came without a label.
        top: The model's best labels for it, best first.
        attacked: False if it lies outside the sample, and only serves as a start.
        candidates: With `--target_choice`, the classes from which its targets come, in order.
    """

    file: str
    sha256: str
    labels: list[int]
    model_labelled: bool
    top: list[int]
    attacked: bool
    candidates: list[int] = dataclasses.field(default_factory=list)

    def can_donate(self, settings: Settings) -> bool:
        """Whether it may lend its top K as targets, and itself as a start."""
        return settings.sample == "all" or self.top[0] in self.labels


@dataclasses.dataclass(frozen=True)
class Job:
    """One attack with one goal: a cell of the sweep.

    Attributes:
        name: The name of its folder.
        attack: The attack, as `--attack` spelled it.
        attack_settings: All its settings, defaults included.
        norm: "l2" or "l0".
        goal: "untargeted" or "targeted".
        k: The K of the goal.
        images: How many images it attacks.
        clearance: The margin that a success needs, from the checks.
        check_queries: What the checks cost.
    """

    name: str
    attack: str
    attack_settings: dict[str, Any]
    norm: Norm
    goal: str
    k: int
    images: int = 0
    clearance: float = 0.0
    check_queries: int = 0


@dataclasses.dataclass(frozen=True)
class Manifest:
    """A run, fixed before its first attack query.

    Attributes:
        settings: The flags.
        weights: The `--weights` file, if one was given.
        weights_sha256: The hash of the weights, if they can be seen.
        images_sha256: A hash over the images' names, contents and labels.
        fingerprint: The model's output for the first image.
        batch_size: How many images the model sees at once.
        group_size: How many take turns in a batch, and are stored together.
        versions: Those of Python and the libraries, and the kind of device.
        jobs: The sweep.
        sources: The images, in the order in which they are attacked.
        unreadable: The image files that could not be decoded.
    """

    settings: Settings
    weights: str | None
    weights_sha256: str | None
    images_sha256: str
    fingerprint: list[float | None]
    batch_size: int
    group_size: int
    versions: dict[str, str]
    jobs: list[Job]
    sources: list[Source]
    unreadable: list[str]

    def to_json(self) -> str:
        return json.dumps({"format_version": FORMAT_VERSION, **dataclasses.asdict(self)}, indent=1)

    @classmethod
    def from_json(cls, text: str) -> "Manifest":
        content = json.loads(text)
        if (version := content.pop("format_version")) != FORMAT_VERSION:
            raise ValueError(f"it has format version {version}; upgrade querax to read it")
        content["settings"] = Settings(**content["settings"])
        content["jobs"] = [Job(**job) for job in content["jobs"]]
        content["sources"] = [Source(**source) for source in content["sources"]]
        return cls(**{"group_size": content["batch_size"], **content})

    def identity(self) -> str:
        """Returns what is the same for all shards of a run, even in separate folders."""
        attacks = [job.attack_settings for job in self.jobs]
        return repr((self.settings, attacks, self.weights_sha256, self.images_sha256))

    def clean_accuracy(self) -> tuple[int, int]:
        """Returns how many labelled images have a true label on top, and how many there are."""
        # A sample of correctly classified images says nothing about accuracy.
        seen = [s for s in self.sources if s.attacked or self.settings.sample != "all"]
        labelled = [source for source in seen if not source.model_labelled]
        return sum(source.top[0] in source.labels for source in labelled), len(labelled)


def current_versions() -> dict[str, str]:
    libraries = {name: importlib.metadata.version(name) for name in _LIBRARIES}
    device = jax.local_devices()[0].device_kind
    return {"python": platform.python_version(), **libraries, "device": device}
