"""Reads PyTorch-layout checkpoints and accounts for every tensor in them."""

import pickle
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from jaxtyping import Float

from querax_models.extras import import_extra

# The optimiser's tensors, in a file that `querax train` has yet to finish.
OPTIMIZER_PREFIX = "optimizer."
# The keys under which training scripts store the state dict, beside the epoch and the like.
_STATE_DICT_KEYS = ("state_dict", "model_state_dict", "model", "net")


class Checkpoint:
    """Hands out tensors by name, and remembers what did not fit.

    A model is built by taking its tensors one by one. `finish` then reports all
    missing, misshapen and unused ones together. If `hasty`, the first of them raises.

    Attributes:
        batch_statistics: None for inference. In training, batch norm uses the mean and
            variance of each batch, and leaves them here under its running tensors' names.
    """

    batch_statistics: dict[str, Any] | None = None

    def __init__(self, tensors: Mapping[str, Any], origin: object, hasty: bool = False) -> None:
        self._origin, self._hasty = origin, hasty
        self._tensors = {
            name.removeprefix("module."): tensor
            for name, tensor in tensors.items()
            if not name.endswith("num_batches_tracked") and not name.startswith(OPTIMIZER_PREFIX)
        }
        self._missing: list[str] = []
        self._misshapen: list[str] = []

    def shape(self, name: str) -> tuple[int, ...] | None:
        """Returns the shape of a tensor that is yet to be taken, if there is one."""
        return self._tensors[name].shape if name in self._tensors else None

    def rename(self, parts: Mapping[str, str]) -> None:
        """Replaces parts of the names in turn, for a library that calls layers something else."""
        for old, new in parts.items():
            self._tensors = {name.replace(old, new): t for name, t in self._tensors.items()}

    def drop(self, prefix: str) -> None:
        """Forgets the tensors of a part that inference does not use."""
        self._tensors = {n: t for n, t in self._tensors.items() if not n.startswith(prefix)}

    def take(self, name: str, *shape: int) -> Float[np.ndarray, "..."]:
        """Returns a tensor in float64, so that folding layers together rounds only once."""
        tensor = self._tensors.pop(name, None)
        if tensor is None:
            self._missing.append(name)
        elif tensor.shape != shape:
            self._misshapen.append(f"{name} is {tensor.shape}, not {shape}")
        else:
            return tensor.astype(np.float64)
        if self._hasty:
            self.finish()
        return np.ones(shape)

    def finish(self) -> None:
        """Raises unless the model took exactly the tensors that the file holds."""
        faults = {
            "missing": self._missing,
            "misshapen": self._misshapen,
            "unexpected": list(self._tensors),
        }
        listed = [f"{kind}: {', '.join(names)}" for kind, names in faults.items() if names]
        if listed:
            raise ValueError(f"{self._origin} does not fit this model; {'; '.join(listed)}")


def read_tensors(path: Path) -> dict[str, np.ndarray]:
    """Reads a safetensors file, or else a PyTorch state dict."""
    if path.suffix.lower() != ".safetensors":
        return _read_pickle(path)
    try:
        return safetensors.numpy.load_file(path)
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is not a readable safetensors file: {error}") from error


def _read_pickle(path: Path) -> dict[str, np.ndarray]:
    torch = import_extra("torch", extra="torch", needed_by=path)
    try:
        content = torch.load(path, map_location="cpu", weights_only=True)
        nested = (content.get(key) for key in _STATE_DICT_KEYS)
        tensors = next((entry for entry in nested if isinstance(entry, Mapping)), content)
        return {name: tensor.detach().float().numpy() for name, tensor in tensors.items()}
    except (pickle.UnpicklingError, RuntimeError, EOFError, AttributeError) as error:
        raise ValueError(f"{path} is not a PyTorch state dict of plain tensors") from error
