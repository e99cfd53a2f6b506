"""The attacks by their command-line names."""

import ast
import dataclasses
from typing import Any

from gsbak_jax import GSBAK, AdaptiveGSBAK
from gsbak_jax.baselines import CGBA, PPBA, SimBA, Square
from querax import Attack
from sparseevo_jax import AdaptiveSparseEvo, SparseEvo
from sparseevo_jax.baselines import L0HSJA, PGD0, Pointwise

ATTACKS: dict[str, Any] = {
    "adaptive_gsbak": AdaptiveGSBAK,
    "adaptive_sparseevo": AdaptiveSparseEvo,
    "gsbak": GSBAK,
    "sparseevo": SparseEvo,
    "square": Square,
    "simba": SimBA,
    "ppba": PPBA,
    "cgba": CGBA,
    "pointwise": Pointwise,
    "pgd0": PGD0,
    "l0_hsja": L0HSJA,
}


def parse_attack(text: str) -> Attack:
    """Builds an attack from its name and settings, as in `gsbak:reduction_factor=1`."""
    name, *assignments = text.split(":")
    if name not in ATTACKS:
        raise ValueError(f"unknown attack {name!r}; choose from {', '.join(ATTACKS)}")
    known = [field.name for field in dataclasses.fields(ATTACKS[name])]
    settings = {}
    for assignment in assignments:
        setting, _, value = assignment.partition("=")
        if setting not in known:
            raise ValueError(f"{name} has no setting {setting!r}; it has {', '.join(known)}")
        try:
            settings[setting] = ast.literal_eval(value)
        except (ValueError, SyntaxError):
            settings[setting] = value  # A word, which the attack accepts or names as wrong.
    return ATTACKS[name](**settings)
