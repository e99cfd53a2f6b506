"""Runs an ONNX file with ONNX Runtime, in the form that its graph asks for."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Float

import querax
from querax.answers import Outputs
from querax.memory import cores
from querax.normalization import Normalization
from querax_models.description import Preprocessing, Pretrained
from querax_models.extras import import_extra
from querax_models.hub import one_line

_INPUT_TYPES = {
    "tensor(float)": np.float32,
    "tensor(float16)": np.float16,
    "tensor(double)": np.float64,
    "tensor(uint8)": np.uint8,
}
_CHANNELS = (1, 3, 4)


def load(
    file: Path,
    mean: float | Sequence[float] = 0.0,
    deviation: float | Sequence[float] = 1.0,
    outputs: Outputs = "logits",
) -> Pretrained:
    graph = _Graph(file, Normalization(mean, deviation), outputs)
    # Exporters put large weights beside the graph, as NAME.onnx.data or NAME.onnx_data.
    beside = (file.with_name(file.name + ending) for ending in (".data", "_data"))
    files = (file, *filter(Path.is_file, beside))
    model = querax.HostModel(graph, outputs, takes_8_bit=graph.takes_bytes)
    return Pretrained(model, file.name, graph.input_shape, Preprocessing(), (), (), files)


class _Graph:
    """Maps any number of `[H, W, C]` images in [0, 1] to the graph's outputs."""

    def __init__(self, file: Path, normalization: Normalization, outputs: Outputs) -> None:
        self._session, self._normalization = _open(file), normalization
        self._input, *others = self._session.get_inputs()
        if others or len(self._input.shape) != 4 or self._input.type not in _INPUT_TYPES:
            found = ", ".join(f"{i.type} {i.shape}" for i in (self._input, *others))
            raise ValueError(f"{file} must take one batch of float or uint8 images, not {found}")
        # An axis of any length has a name, or None, in place of a number.
        self._batch, *axes = (n if isinstance(n, int) else None for n in self._input.shape)
        self._channels_first = axes[0] in _CHANNELS
        if self._channels_first == (axes[2] in _CHANNELS):
            raise ValueError(
                f"cannot tell which axis of {self._input.shape} holds the channels in {file}: "
                "either the second or the last must have a length of 1, 3 or 4"
            )
        self.input_shape: Any = (*axes[1:], axes[0]) if self._channels_first else tuple(axes)
        normalization.require_channels(self.input_shape[-1])
        self.takes_bytes = self._input.type == "tensor(uint8)"
        if self.takes_bytes and (normalization.mean.any() or (normalization.deviation != 1).any()):
            raise ValueError(f"{file} takes uint8 images, so no mean or deviation applies")
        self._output = _output_name(self._session, outputs, file)

    def __call__(self, images: Float[np.ndarray, "b h w c"]) -> np.ndarray:
        if self.takes_bytes:
            inputs = np.round(images * 255)
        else:
            inputs = (images - self._normalization.mean) / self._normalization.deviation
        if self._channels_first:
            inputs = inputs.transpose(0, 3, 1, 2)
        inputs = inputs.astype(_INPUT_TYPES[self._input.type], order="C")
        size = self._batch or len(inputs)
        # A graph with a fixed batch size gets its last batch filled with repeats.
        filled = np.resize(inputs, (-(-len(inputs) // size) * size, *inputs.shape[1:]))
        batches = np.split(filled, len(filled) // size)
        return np.concatenate([self._run(batch) for batch in batches])[: len(images)]

    def _run(self, batch: np.ndarray) -> np.ndarray:
        (output,) = self._session.run([self._output], {self._input.name: batch})
        # A network that ends in a pooling gives [B, classes, 1, 1].
        return output[:, :, 0, 0] if output.shape[2:] == (1, 1) else output


def _open(file: Path) -> Any:
    if not file.is_file():
        raise FileNotFoundError(f"there is no ONNX file at {file}")
    runtime = import_extra("onnxruntime", extra="onnx", needed_by=file)
    options = runtime.SessionOptions()
    # By default it pins a thread to each of the machine's cores, also those of other jobs.
    options.intra_op_num_threads = cores()
    # Its idle threads would otherwise spin on the cores that the attack needs between calls.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    wanted = ("CUDAExecutionProvider", "CPUExecutionProvider")
    providers = [name for name in wanted if name in runtime.get_available_providers()]
    try:
        return runtime.InferenceSession(file, options, providers)
    except Exception as error:  # Its errors share no narrower type.
        raise ValueError(f"cannot load {file}: {one_line(error)}") from error


def _output_name(session: Any, outputs: Outputs, file: Path) -> str:
    """Returns the first output of the declared kind, since a graph may give labels and scores."""
    kinds = (
        ("tensor(int", "tensor(uint") if outputs == "labels" else ("tensor(float", "tensor(double")
    )
    for output in session.get_outputs():
        if output.type.startswith(kinds):
            return str(output.name)
    found = ", ".join(output.type for output in session.get_outputs())
    raise ValueError(f"{file} gives {found}, which does not fit outputs={outputs!r}")
