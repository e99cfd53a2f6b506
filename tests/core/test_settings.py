"""Attacks are pytrees of their settings."""

import dataclasses
from typing import Any

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import querax
import toys
from gsbak_jax import GSBAK, AdaptiveGSBAK
from gsbak_jax.baselines import Square


@dataclasses.dataclass(frozen=True)
class Guided(toys.RandomWalk):
    """Follows the gradient of a model that it holds."""

    surrogate: Any = None
    repeats: int = 2
    sign: float = querax.static(1.0)

    def ask(self, search, task):
        gradient = jax.grad(lambda x: task.goal.margin(self.surrogate(x[None])[0]))(search.image)
        step = sum([self.step_size] * self.repeats) if self.sign > 0 else 0
        return search.image + step * gradient


def test_a_sweep_of_a_setting_runs_under_vmap():
    def distance(attack):
        image, goal = toys.pictures()[0], querax.untargeted(toys.ranking(toys.pictures())[0, 0])
        state = querax.init(attack, toys.KEY, image, goal, budget=100)
        step = lambda state, _: querax.step(attack, toys.exact(), state)  # noqa: E731
        return jax.lax.scan(step, state, length=100)[0].distance

    radii = jnp.array([0.6, 0.8, 1.0])
    built_inside = jax.jit(jax.vmap(lambda radius: distance(Square(radius=radius))))(radii)
    np.testing.assert_allclose(built_inside, radii, rtol=1e-3)
    np.testing.assert_allclose(jax.vmap(distance)(Square(radius=radii)), radii, rtol=1e-3)


def test_an_attack_holds_a_model_whose_weights_are_leaves():
    attack = Guided(surrogate=toys.exact())
    assert [np.shape(leaf) for leaf in jax.tree.leaves(attack)] == [(), (192, 6)]
    toys.assert_fooled(toys.run(attack, budget=20))


@pytest.mark.parametrize("value", [1, np.float32(1), np.int64(1), jnp.asarray(1.0)])
def test_equal_numbers_of_any_type_are_one_setting(value):
    attack = GSBAK(reduction_factor=jnp.int32(2), step_size=value)
    chex.assert_trees_all_equal(attack, GSBAK(reduction_factor=2, step_size=1.0))
    assert {type(leaf) for leaf in jax.tree.leaves(attack)} == {int, float}


def test_an_attack_survives_any_leaves():
    axes = jax.tree.map(lambda _: 0, Guided(surrogate=toys.exact()))
    assert jax.tree.leaves(axes) == [0, 0]
    assert {type(leaf) for leaf in jax.tree.leaves(axes)} == {int}


def test_a_setting_that_decides_a_shape_cannot_be_traced():
    with pytest.raises(ValueError, match="reduction_factor shapes the compiled program"):
        jax.vmap(lambda factor: jax.tree.leaves(GSBAK(factor)))(jnp.array([1, 2]))


def test_a_batch_of_settings_is_refused_outside_vmap():
    with pytest.raises(ValueError, match="angle must be one number"):
        toys.run(AdaptiveGSBAK(angle=jnp.array([0.1, 0.2])))


def test_every_setting_rejects_nonsense(attack):
    for name in vars(attack):
        for value in (-1, float("nan"), "4", jnp.asarray(-1.0)):
            with pytest.raises(ValueError, match=name):
                type(attack)(**{name: value})


def test_attacks_with_the_same_weightless_surrogate_share_a_program():
    def surrogate(images):
        return images.sum(axis=(1, 2))

    first, second = (jax.tree.structure(AdaptiveGSBAK(surrogate=surrogate)) for _ in range(2))
    assert first == second
    assert first != jax.tree.structure(AdaptiveGSBAK(surrogate=lambda images: -surrogate(images)))
