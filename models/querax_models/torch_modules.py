"""What timm's and Transformers' models share: how they fail to load, and where they run."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import querax
from querax_models.hub import Repository, one_line


@contextlib.contextmanager
def loading(repository: Repository) -> Iterator[None]:
    """Turns whatever a library raises about a model's files into one line."""
    try:
        yield
    except Exception as error:
        raise ValueError(f"cannot load {repository.name}: {one_line(error)}") from error


def on_best_device(
    module: Any, mean: Sequence[float], deviation: Sequence[float], channels_last: bool = False
) -> querax.TorchModel:
    """Wraps a module, on a GPU if PyTorch has one. `channels_last` is a faster memory format."""
    import torch

    module.eval().to("cuda" if torch.cuda.is_available() else "cpu")
    if channels_last and all(weight.ndim <= 4 for weight in module.state_dict().values()):
        module.to(memory_format=torch.channels_last)
    return querax.TorchModel(module, mean=mean, deviation=deviation)
