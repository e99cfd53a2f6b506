"""The attacks by their command-line names."""

import ast
import contextlib
import dataclasses
import json
from collections.abc import Sequence
from typing import Any

from gsbak_jax import GSBAK, AdaptiveGSBAK, AutoL2, AutoLinf
from gsbak_jax.baselines import CGBA, FMN, GFCS, PPBA, RayS, SimBA, Square, SquareLinf
from querax import Attack, Surrogate
from querax_experiments import user_code
from querax_experiments.data.text import read_number
from sparseevo_jax import AdaptiveSparseEvo, AutoL0, SparseEvo
from sparseevo_jax.baselines import L0HSJA, PGD0, BruSLeAttack, Pointwise

ATTACKS: dict[str, Any] = {
    "auto_l2": AutoL2,
    "auto_l0": AutoL0,
    "auto_linf": AutoLinf,
    "adaptive_gsbak": AdaptiveGSBAK,
    "adaptive_sparseevo": AdaptiveSparseEvo,
    "gsbak": GSBAK,
    "sparseevo": SparseEvo,
    "square": Square,
    "simba": SimBA,
    "ppba": PPBA,
    "cgba": CGBA,
    "square_linf": SquareLinf,
    "rays": RayS,
    "fmn": FMN,
    "gfcs": GFCS,
    "brusle": BruSLeAttack,
    "pointwise": Pointwise,
    "pgd0": PGD0,
    "l0_hsja": L0HSJA,
}


def parse_attack(text: str, surrogates: Sequence[Surrogate] = ()) -> Attack:
    """Builds an attack from `NAME` or `package.module:Class`, and any `:setting=value` after it.

    An attack that has the setting `surrogate` is given the `surrogates`.
    """
    name, *assignments = text.split(":")
    if name in ATTACKS:
        kind = ATTACKS[name]
    elif assignments and assignments[0].isidentifier():
        name += ":" + assignments.pop(0)
        with user_code.failing_as(f"cannot load the attack {name}"):
            kind = user_code.find(name)
        if not (isinstance(kind, type) and issubclass(kind, Attack)):
            raise ValueError(f"{name} is not a subclass of querax.Attack")
    else:
        choices = ", ".join(ATTACKS)
        raise ValueError(f"unknown attack {name!r}; choose from {choices}, or package.module:Class")
    known = [field.name for field in dataclasses.fields(kind)]
    settings: dict[str, Any] = {}
    if surrogates and "surrogate" in known:
        settings["surrogate"] = tuple(surrogates)
    for assignment in assignments:
        setting, _, value = assignment.partition("=")
        if setting == "surrogate":
            raise ValueError(f"name the surrogates with --surrogate, and not as in {text}")
        if setting not in known:
            raise ValueError(f"{name} has no setting {setting!r}; it has {', '.join(known)}")
        settings[setting] = _read_value(value)
    with user_code.failing_as(f"cannot set up {name}"):
        return kind(**settings)


def _read_value(text: str) -> Any:
    with contextlib.suppress(ValueError, SyntaxError):
        return ast.literal_eval(text)
    with contextlib.suppress(ValueError):
        return read_number(text) if "/" in text else text
    return text  # A word, which the attack accepts or names as wrong.


def takes_surrogates(attack: Any) -> bool:
    return any(field.name == "surrogate" for field in dataclasses.fields(attack))


def settings_of(attack: Any) -> dict[str, Any]:
    """Returns an attack's settings as JSON holds them, apart from its surrogates."""
    settings = {}
    for name in (field.name for field in dataclasses.fields(attack) if field.name != "surrogate"):
        with user_code.failing_as(f"a run cannot store {type(attack).__name__}'s {name} as JSON"):
            text = json.dumps(getattr(attack, name), allow_nan=False, default=dataclasses.asdict)
        settings[name] = json.loads(text)
    return settings


def with_settings(attack: Any, recorded: dict[str, Any]) -> Attack:
    """Undoes changes of default since `settings_of` gave `recorded`, for settings in both."""
    changed = {
        n: recorded[n] for n, now in settings_of(attack).items() if recorded.get(n, now) != now
    }
    return dataclasses.replace(attack, **changed)
