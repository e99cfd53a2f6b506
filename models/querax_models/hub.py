"""Finds a model's files in a local folder, or in a repository of the Hugging Face hub."""

import functools
import json
import os
import re
from pathlib import Path
from typing import Any

Location = str | os.PathLike[str]

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_FILE_SUFFIXES = (".safetensors", ".pth", ".pt", ".bin", ".tar", ".th", ".ckpt", ".onnx")
# In the order in which timm and Transformers prefer them. An index lists the weights' parts.
_WEIGHTS = (
    *("model.safetensors", "model.safetensors.index.json"),
    *("pytorch_model.bin", "pytorch_model.bin.index.json"),
)


def is_repository(location: Location) -> bool:
    """Says whether `location` is a folder, or has the form of a hub id."""
    if Path(location).exists() or not isinstance(location, str):
        return Path(location).is_dir()
    return bool(_HUB_ID.fullmatch(location)) and not location.lower().endswith(_FILE_SUFFIXES)


class Repository:
    """The files of one model. The hub is asked only for those that are not in its local cache.

    Attributes:
        name: The hub id, or the folder's name.
    """

    def __init__(self, location: Location) -> None:
        self._folder = Path(location).resolve() if Path(location).is_dir() else None
        self.name = self._folder.name if self._folder else str(location)
        self._revision: str | None = None

    def find(self, file: str) -> Path | None:
        """Returns a file's local path, or None if the repository has no such file."""
        if self._folder:
            return self._folder / file if (self._folder / file).is_file() else None
        path = _download(self.name, file, self._revision)
        if path and not self._revision:
            # The cache has a folder for each revision, and all files must be in the same one.
            self._revision = path.parent.name
        return path

    def read_json(self, file: str) -> dict[str, Any]:
        """Returns the settings in a file, which are empty if there is no such file."""
        if not (path := self.find(file)):
            return {}
        try:
            return dict(json.loads(path.read_text(encoding="utf-8")))
        except (ValueError, TypeError) as error:
            raise ValueError(f"{path} is not a JSON object: {error}") from error

    @functools.cached_property
    def config(self) -> dict[str, Any]:
        return self.read_json("config.json")

    def weights(self) -> tuple[Path, ...]:
        """Returns the file that holds the weights, or all of their parts."""
        first = next(filter(None, map(self.find, _WEIGHTS)), None)
        if first is None:
            raise FileNotFoundError(f"there is no model.safetensors in {self.name}")
        if first.suffix != ".json":
            return (first,)
        names = sorted(set(self.read_json(first.name)["weight_map"].values()))
        parts = tuple(filter(None, map(self.find, names)))
        if len(parts) < len(names):
            raise FileNotFoundError(f"{self.name} lacks some of the files in its {first.name}")
        return parts


def _download(hub_id: str, file: str, revision: str | None) -> Path | None:
    import huggingface_hub

    cached = huggingface_hub.try_to_load_from_cache(hub_id, file, revision=revision)
    if cached is not None:  # The cache also remembers which files do not exist.
        return Path(cached) if isinstance(cached, str) else None
    try:
        return Path(huggingface_hub.hf_hub_download(hub_id, file, revision=revision))
    except Exception as error:  # Its HTTP and Xet clients raise types of their own.
        cause = error.__cause__ or error
        status = getattr(getattr(cause, "response", None), "status_code", None)
        if isinstance(error, huggingface_hub.errors.GatedRepoError):
            reason = "it is gated; accept its terms on its page, and set HF_TOKEN"
        elif isinstance(error, huggingface_hub.errors.RepositoryNotFoundError):
            reason = "there is no such folder or repository, or it is private and needs HF_TOKEN"
        elif status == 404:
            return None
        else:
            reason = one_line(cause)
        raise OSError(f"cannot download {hub_id}: {reason}") from error


def one_line(error: BaseException) -> str:
    """Returns the type of another library's error, and the first line of its message."""
    first_line, _, _ = str(error).strip().partition("\n")
    return f"{type(error).__name__}: {first_line}"
