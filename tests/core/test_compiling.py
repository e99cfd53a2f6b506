import functools
import gc
import sys
from pathlib import Path

import chex
import jax
import pytest

import querax
import toys
from querax import compiling


def run_new_functions(count):
    for _ in range(count):
        model = querax.JaxModel(lambda w, x: toys.exact_logits(w, x), toys.weights())
        assert toys.run(toys.RandomWalk(), model, budget=5, check=False).queries.sum() == 20
    gc.collect()
    return len(jax.devices()[0].client.live_executables())


def test_old_programs_are_freed_and_the_users_are_not(monkeypatch):
    few = functools.lru_cache(4)(compiling._program.__wrapped__)
    monkeypatch.setattr(compiling, "_program", few)
    own = jax.jit(chex.assert_max_traces(lambda x: x + 1, n=1))
    own(1)
    full = run_new_functions(2)
    assert run_new_functions(2) <= full
    assert own(1) == 2


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux limits memory maps")
def test_300_model_functions_in_a_row_do_not_use_up_the_memory_maps():
    def memory_maps():
        return Path("/proc/self/maps").read_bytes().count(b"\n")

    run_new_functions(50)
    before = memory_maps()
    run_new_functions(250)
    assert memory_maps() < before + 1000
