"""The adapter for PyTorch modules. PyTorch itself is imported only when one is made."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np

from querax.answers import Outputs
from querax.models import HostModel
from querax.normalization import Normalization
from querax.types import Images

if TYPE_CHECKING:
    import torch


class TorchModel(HostModel):
    """A PyTorch module, which runs on its own device and in its own precision.

    JAX and PyTorch share each batch through DLPack, so it does not leave a GPU that both
    use. The module is called in evaluation mode. White-box attacks get its gradients.

    Args:
        module: Maps normalised images to outputs. It may return them as the `logits` of
            an object or a dictionary, as the models of Transformers do.
        outputs: As for `JaxModel`.
        mean: Subtracted from the images in [0, 1]: one number, or one for each channel.
        deviation: Divides the images after that.
        channels_first: Whether the module takes `[B, C, H, W]`, and not `[B, H, W, C]`.

    Example:
        >>> from torch import nn
        >>> net = nn.Sequential(nn.Flatten(), nn.Linear(192, 10))
        >>> querax.TorchModel(net, mean=0.5, deviation=0.25)(images).shape
        (2, 10)
    """

    takes_device_arrays = True
    module: "torch.nn.Module"

    def __init__(
        self,
        module: "torch.nn.Module",
        outputs: Outputs = "logits",
        *,
        mean: float | Sequence[float] = 0.0,
        deviation: float | Sequence[float] = 1.0,
        channels_first: bool = True,
    ) -> None:
        import torch

        if not isinstance(module, torch.nn.Module):
            raise ValueError(f"TorchModel takes a torch.nn.Module, not a {type(module).__name__}")
        passes = _Passes(module, Normalization(mean, deviation), channels_first)
        super().__init__(passes.forward, outputs, passes.backward)
        self.module = module


class _Passes:
    """The forward and the backward pass of a module, between JAX's arrays and PyTorch's."""

    def __init__(
        self, module: "torch.nn.Module", normalization: Normalization, channels_first: bool
    ) -> None:
        import torch

        self._module, self._channels_first = module, channels_first
        self._normalization = normalization
        weights = [w for w in (*module.parameters(), *module.buffers()) if w.is_floating_point()]
        like = weights[0] if weights else torch.zeros(0)
        self._device, self._dtype = like.device, like.dtype
        self._mean, self._deviation = (
            torch.tensor(values, device=self._device)
            for values in (normalization.mean, normalization.deviation)
        )
        # Our batches have the channels last in memory. That is faster, but it breaks
        # `Tensor.view`, so it is kept only for a module that was converted to it.
        self._keeps_layout = any(w.ndim == 4 and not w.is_contiguous() for w in weights)

    def forward(self, images: Images) -> np.ndarray:
        import torch

        with torch.no_grad(), _evaluating(self._module):
            output = self._apply(self._shared(images)).detach()
        # NumPy has no bfloat16.
        return (output.float() if output.dtype == torch.bfloat16 else output).cpu().numpy()

    def backward(self, images: Images, slopes: np.ndarray) -> Images:
        """Repeats the forward pass, so that black-box attacks never pay for recording it."""
        import torch

        inputs = self._shared(images).requires_grad_()
        with torch.enable_grad(), _evaluating(self._module):
            output = self._apply(inputs)
            (gradient,) = torch.autograd.grad(output, inputs, output.new_tensor(slopes))
        return jax.device_put(jnp.from_dlpack(gradient.contiguous()), images.sharding)

    def _shared(self, images: Images) -> "torch.Tensor":
        """Returns a tensor in the same memory, unless only JAX uses the accelerator."""
        import torch

        if self._device.type != "cuda":
            images = jax.device_put(images, jax.local_devices(backend="cpu")[0])
        return torch.from_dlpack(images)

    def _apply(self, images: "torch.Tensor") -> "torch.Tensor":
        import torch

        self._normalization.require_channels(images.shape[-1])
        # This makes a new tensor, so a module that works in place cannot change JAX's array.
        inputs = (images.to(self._device) - self._mean).div_(self._deviation).to(self._dtype)
        if self._channels_first:
            inputs = inputs.permute(0, 3, 1, 2)
        output = self._module(inputs if self._keeps_layout else inputs.contiguous())
        if isinstance(output, Mapping):
            output = output.get("logits", output)
        output = getattr(output, "logits", output)
        if not isinstance(output, torch.Tensor):
            raise ValueError(
                "the module must return a tensor, or something with `logits`, "
                f"not a {type(output).__name__}"
            )
        return output


@contextlib.contextmanager
def _evaluating(module: "torch.nn.Module") -> Iterator[None]:
    """Suspends training mode, in which every query would change batch norm's statistics.

    A module in evaluation mode is left alone, since a defence may keep its dropout on.
    """
    modes = {part: part.training for part in module.modules()} if module.training else {}
    if modes:
        module.eval()
    try:
        yield
    finally:
        for part, training in modes.items():
            part.training = training
