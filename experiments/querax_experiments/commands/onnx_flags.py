"""The flags that say what an ONNX graph does not: its normalisation, and its kind of output."""

from typing import Any, get_args

from absl import flags

from querax.answers import Outputs
from querax_experiments.commands import usage


def define(values: flags.FlagValues) -> None:
    about_mean = "Subtracted from an ONNX model's images in [0, 1]: one number, or one a channel."
    flags.DEFINE_list("onnx_mean", None, about_mean, flag_values=values)
    flags.DEFINE_list("onnx_deviation", None, "Divides them after that.", flag_values=values)
    about_outputs = "What an ONNX model returns. The default is logits."
    flags.DEFINE_enum("onnx_outputs", None, get_args(Outputs), about_outputs, flag_values=values)


def read(values: flags.FlagValues) -> dict[str, Any]:
    """Returns those that are given, as arguments of `querax_models.pretrained`."""
    given: dict[str, Any] = {"outputs": values.onnx_outputs} if values.onnx_outputs else {}
    for name in ("mean", "deviation"):
        if items := getattr(values, f"onnx_{name}"):
            given[name] = [usage.number(f"onnx_{name}", item) for item in items]
    return given
