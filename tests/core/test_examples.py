"""Runs the example in the docstring of every public name."""

import dataclasses
import doctest

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import querax
import toys
from querax_experiments.catalog import ATTACKS

LABELS = toys.ranking(toys.pictures(2))[:, 0]
# docs/api.md tells readers what the examples take for granted.
NAMES = {
    **{"dataclasses": dataclasses, "jax": jax, "jnp": jnp, "np": np, "querax": querax},
    **{kind.__name__: kind for kind in (*ATTACKS.values(), toys.RandomWalk)},
    **{"model": toys.exact(), "images": toys.pictures(2), "key": toys.KEY},
    **{"labels": LABELS, "goal": querax.untargeted(LABELS)},
}
# These only hold what the others return or are given.
RECORDS = {"Answer", "Goal", "History", "Info", "State", "Task", "L0", "L2", "LINF", "Session"}
PUBLIC = [
    *(getattr(querax, name) for name in querax.__all__ if name not in {*RECORDS, "TorchModel"}),
    *(
        pytest.param(kind, marks=pytest.mark.slow)
        for kind in (querax.TorchModel, *ATTACKS.values())
    ),
]


@pytest.mark.parametrize("member", PUBLIC, ids=lambda member: member.__name__)
def test_the_example_runs(member):
    example = doctest.DocTestParser().get_doctest(member.__doc__, NAMES, member.__name__, None, 0)
    failed, attempted = doctest.DocTestRunner().run(example)
    assert attempted > 0
    assert failed == 0
