"""The wrapper base, and the 8-bit search that is built on it."""

import numpy as np
import pytest

import querax
import toys
from gsbak_jax import AdaptiveGSBAK
from gsbak_jax.baselines import Square
from sparseevo_jax.baselines import PGD0


def test_a_wrapper_forwards_every_member_of_the_contract():
    members = {*vars(querax.Attack), *querax.Attack.__annotations__}
    public = {name for name in members if not name.startswith("_")}
    assert public - set(vars(querax.Wrapper)) == {"distance"}  # That follows from `norm`.


@pytest.mark.slow
def test_a_plain_wrapper_changes_nothing():
    toys.assert_same(toys.run(querax.Wrapper(PGD0())), toys.run(PGD0()))


def test_steps_finer_than_a_level_give_8_bit_results():
    attack = toys.RandomWalk(step_size=0.0005)
    floats, result = (toys.run(attack, budget=2000, quantize=q) for q in (False, True))
    toys.assert_fooled(result)
    np.testing.assert_array_equal(np.round(result.adversarial * 255) / 255, result.adversarial)
    assert np.all(result.distance < 2 * floats.distance)


@pytest.mark.parametrize(
    "kind", [pytest.param(AdaptiveGSBAK, marks=pytest.mark.slow), Square, toys.RandomWalk]
)
def test_quantize_keeps_a_subclasss_overrides(kind):
    class Bright(kind):
        def ask(self, search, task):
            return super().ask(search, task).at[0, 0].set(1)

    recorder = toys.Recorder()
    toys.run(Bright(), toys.host(recorder), toys.pictures(1), budget=9, quantize=True, check=False)
    assert np.all(recorder.rows[1][0, 0] == 1)
