"""Decides whether a run searches in reduced precision."""

from typing import Any, Literal, get_args

from querax.attack import Attack
from querax.models import HostModel, Model
from querax.settings import require_choice

Precision = Literal["auto", "highest", "fast"]

_FIRST_WITH_TF32 = 8  # The compute capability of NVIDIA's A100.


def require_precision(precision: Precision) -> None:
    require_choice("precision", precision, get_args(Precision))


def is_fast(precision: Precision, attack: Attack, model: Model, device: Any) -> bool:
    """A host model keeps its own precision, whatever is asked for."""
    if precision == "highest" or isinstance(model, HostModel):
        return False
    # Without scores, nothing shows which successes are too narrow to hold in full precision.
    pays = attack.survives_float16 and model.outputs != "labels" and has_tensor_cores(device)
    return precision == "fast" or pays


def has_tensor_cores(device: Any) -> bool:
    """Says whether both float16 and TF32 are faster on this device than float32."""
    major = str(getattr(device, "compute_capability", "")).partition(".")[0]
    return major.isdigit() and int(major) >= _FIRST_WITH_TF32
