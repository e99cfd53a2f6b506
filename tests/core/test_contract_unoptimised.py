"""The promises of every attack that are checked with XLA's optimiser off."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, PartitionSpec

import querax
import toys
from querax import compiling
from querax_experiments.catalog import ATTACKS

IMAGES = toys.pictures()
GOAL = querax.untargeted(toys.ranking(IMAGES)[:, 0])
KEYS = jax.random.split(toys.KEY, 4)
LABEL_ONLY = [
    name for name, kind in ATTACKS.items() if not (kind.needs_scores or kind.accepts_scores)
]


@pytest.mark.parametrize("attack_name", LABEL_ONLY)
def test_scores_change_no_bit_of_a_label_only_result(attack):
    """Scores and labels need two programs, whose sums the optimiser may order differently."""
    compiling._program.cache_clear()  # The contract suite has left optimised ones there.
    labels_only = toys.host(lambda images: toys.ranking(images)[:, 0], outputs="labels")
    toys.assert_same(toys.run(attack, toys.host_model()), toys.run(attack, labels_only))


def test_step_functions_work_inside_shard_map_vmap_and_grad_under_strict_promotion(attack):
    """The settings are mapped too, one set for each image."""
    mesh, split = Mesh(np.array(jax.devices()[:2]), ("images",)), PartitionSpec("images")
    attacks = jax.tree.map(lambda setting: jnp.full(4, setting), attack)

    def solve(model, attack, key, image, goal):
        state = querax.init(attack, key, image, goal, budget=120)
        return jax.lax.scan(lambda s, _: querax.step(attack, model, s), state, length=150)

    def loss(scale, images):
        model = querax.JaxModel(lambda s, x: s * toys.exact()(x), scale)
        each = jax.vmap(solve, (None, 0, 0, 0, 0))
        specs = {"in_specs": (PartitionSpec(), split, split, split, split), "out_specs": split}
        states, info = jax.shard_map(each, mesh=mesh, **specs)(model, attacks, KEYS, images, GOAL)
        return scale * states.best.sum(), (states, info)

    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        gradients, (states, info) = jax.jit(jax.grad(loss, (0, 1), has_aux=True))(1.0, IMAGES)
    chex.assert_trees_all_close(gradients, (states.best.sum(), 0 * IMAGES), rtol=1e-5)
    assert states.done.all()
    assert states.found.any()
    np.testing.assert_array_equal(info.queried.sum(axis=1), states.queries)
    np.testing.assert_array_equal(toys.ranking(states.best)[:, 0] != GOAL.labels, states.found)
