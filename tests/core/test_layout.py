"""How a step is divided among images, devices and model calls, and what it costs."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import querax
import toys
from gsbak_jax import GSBAK, AdaptiveGSBAK, AutoL2
from querax import layout, memory
from querax.pieces import on_rows


class Gpu(NamedTuple):
    gibibytes: float = 60
    platform: str = "gpu"

    def memory_stats(self):
        return {"bytes_limit": self.gibibytes * 2**30}


def plan(attack, model, images, devices):
    return layout.plan(attack, model, (images, 224, 224, 3), None, None, devices)


def test_defaults_follow_the_devices_that_the_model_uses_and_their_memory():
    gpus = [Gpu()] * 8
    assert plan(GSBAK(), toys.exact(), 1024, gpus).slots == 1024
    assert plan(GSBAK(), toys.host_model(), 1024, gpus).slots == 128
    assert plan(GSBAK(), toys.exact(), 1024, [Gpu(6)]).slots == 64
    states = jax.ShapeDtypeStruct((2**30,), np.float32)
    memory.require_room(states, gpus[:1])
    with pytest.raises(ValueError, match=r"4\.0 GiB .* limit is 1\.5 GiB"):
        memory.require_room(states, [Gpu(6)])


@pytest.mark.parametrize(
    ("attack", "images", "width", "pieces"),
    [
        (AdaptiveGSBAK(), 1, 25, ()),
        (AdaptiveGSBAK(), 8, 13, ()),
        (AutoL2(), 2, 25, (50, 2)),
        (GSBAK(), 1, 32, (32, 1)),
        (GSBAK(), 128, 1, ()),
    ],
)
def test_few_images_fill_an_accelerator_with_whole_rounds(attack, images, width, pieces):
    planned = plan(attack, toys.exact(), images, [Gpu()])
    assert (planned.width, planned.pieces) == (width, pieces)


def test_a_cpu_takes_large_images_a_few_at_a_time(monkeypatch):
    monkeypatch.setattr(memory, "cores", lambda: 2)
    for devices, piece in [(1, 8), (2, 4)]:
        cpus = jax.devices("cpu")[:devices]
        assert layout.plan(GSBAK(), toys.exact(), (64, 224, 224, 3), 64, 1, cpus).pieces == (piece,)


def test_pieces_evaluate_the_wanted_rows_and_few_others():
    sizes = []

    def double(rows):
        jax.debug.callback(functools.partial(sizes.append, len(rows)), ordered=True)
        return 2 * rows

    evaluate = jax.jit(functools.partial(on_rows, double, sizes=(4, 1)))
    for count, expected in [(0, []), (1, [1]), (5, [4, 1]), (7, [4, 4]), (9, [4, 4, 1])]:
        sizes.clear()
        wanted, rows = np.random.default_rng(count).permutation(9) < count, np.arange(1, 10)
        np.testing.assert_array_equal(evaluate(wanted, rows), 2 * rows * wanted)
        jax.effects_barrier()
        assert sizes == expected


def test_a_query_of_gsbak_selects_only_the_image_that_it_must():
    """Each such choice is a pass through the whole batch's memory. Rare work is in loops."""
    state = querax.init(GSBAK(), toys.KEY, toys.pictures()[0], querax.untargeted(0))
    tell = jax.make_jaxpr(functools.partial(querax.tell, GSBAK()))
    outside_loops = tell(state, state.best, jnp.zeros(6)).eqns
    choices = [each for each in outside_loops if each.params.get("name") == "_where"]
    assert [each.outvars[0].aval.shape for each in choices].count(toys.SHAPE) == 1


def test_images_keep_their_own_randomness_with_an_rbg_key():
    run = functools.partial(toys.run, toys.RandomWalk(), toys.host_model(), check=False)
    key, order = jax.random.key(0, impl="rbg"), [2, 0, 3, 1]
    result = run(key=key)
    assert result.found.any()
    toys.assert_same(result, run(toys.pictures()[order], key=key), order)
