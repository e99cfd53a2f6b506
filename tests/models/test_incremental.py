"""`Incremental` gives the plain model's logits and gradients, from fewer full passes."""

import chex
import jax
import numpy as np
import pytest
from flax import nnx
from jax.sharding import PartitionSpec

import commands
import querax
import toys
from gsbak_jax import AdaptiveGSBAK
from querax_models import Incremental, resnet, vgg
from querax_models.checkpoint import Checkpoint

SIDE = 9


class RandomTensors(Checkpoint):
    def __init__(self):
        super().__init__({}, "nowhere")
        self.rng = np.random.default_rng(0)

    def take(self, name, *shape):
        if len(shape) == 1:
            return self.rng.uniform(0.5, 1, shape) - name.endswith(("bias", "mean"))
        return self.rng.standard_normal(shape, np.float32) * np.sqrt(2 / np.prod(shape[1:]))


def one_block(width=4):
    return resnet.ResNet(RandomTensors(), (1,), cifar=True, width=width)


def without_head(kind, monkeypatch):
    """Returns a narrow network that outputs its features, since pooling would hide errors."""
    for network in (resnet.ResNet, vgg.VGG16):
        monkeypatch.setattr(network, "classify", lambda _, x: x.reshape(len(x), -1))
    if kind == "vgg":
        monkeypatch.setattr(vgg, "_LEVELS", ((4, 2), (4, 2), (4, 3)))
        monkeypatch.setattr(vgg, "linear", lambda *_: nnx.Linear(1, 1, rngs=nnx.Rngs(0)))
        return vgg.VGG16(RandomTensors())
    options = {"bottleneck": kind == "bottleneck", "cifar": kind == "cifar", "width": 4}
    return resnet.ResNet(RandomTensors(), (1, 2), **options)


def round_of(rng, shape, rectangles):
    """Returns an image, and a copy for each rectangle that differs there, often at an edge."""
    images = np.repeat(rng.random((1, *shape, 3), np.float32), 1 + len(rectangles), axis=0)
    for image, (height, width) in zip(images[1:], rectangles, strict=True):
        room = np.subtract(shape, (height, width))
        top, left = np.clip(rng.integers(-room // 4, room * 5 // 4), 0, room)
        image[top : top + height, left : left + width] = rng.random((height, width, 3))
    return images


@pytest.fixture
def full_passes(monkeypatch):
    """A list that gains an entry whenever a full pass runs."""
    passes, full_pass = [], Incremental._full_pass

    def counted(self, inputs):
        jax.debug.callback(lambda _: passes.append(1), inputs[0, 0, 0, 0])
        return full_pass(self, inputs)

    monkeypatch.setattr(Incremental, "_full_pass", counted)
    return passes


@pytest.mark.parametrize("kind", ["basic", "bottleneck", "cifar", "vgg"])
def test_patched_features_equal_the_plain_ones(kind, monkeypatch, full_passes):
    plain, rng = without_head(kind, monkeypatch), np.random.default_rng(0)
    model, shape = Incremental(plain, SIDE), (224, 224) if kind == "vgg" else (160, 192)
    both = jax.jit(lambda images: (model(images), plain(images)))
    for _ in range(8):
        rectangles = rng.choice([0, 1, 5, SIDE, SIDE, SIDE, SIDE + 1], (12, 2))
        images = round_of(rng, shape, rectangles)
        full_passes.clear()
        chex.assert_trees_all_close(*both(images), atol=1e-4)
        too_large = (rectangles.max(axis=1) > SIDE) & (rectangles.min(axis=1) > 0)
        assert len(full_passes) == 1 + too_large.sum()
    assert len(model._windows(images)) == len(plain.stages())


def test_each_round_and_each_unrelated_image_costs_one_full_pass(monkeypatch, full_passes):
    plain, rng = without_head("cifar", monkeypatch), np.random.default_rng(0)
    both = jax.jit(lambda images: (Incremental(plain, SIDE)(images), plain(images)))
    wide, probe = [(30, 30)], [(SIDE, SIDE)]
    rounds = [round_of(rng, (40, 40), 2 * wide + 10 * probe + wide + 11 * probe) for _ in range(3)]
    spoiled = np.concatenate(rounds)
    spoiled[0] = np.nan
    for images, passes in [
        (np.concatenate(rounds), 3 * 4),
        (rng.random((75, 40, 40, 3), np.float32), 75),
        (np.zeros((75, 40, 40, 3), np.float32), 3),  # A reference serves up to 32 rows.
    ]:
        full_passes.clear()
        chex.assert_trees_all_close(*both(images), atol=1e-4)
        assert len(full_passes) == passes
    found, expected = both(spoiled)
    assert np.isnan(found[0]).all()
    chex.assert_trees_all_close(found[1:], expected[1:], atol=1e-4)


def test_logits_and_gradients_are_the_plain_ones_under_shard_map_and_vmap():
    plain, rng = one_block(), np.random.default_rng(0)
    images = np.stack([round_of(rng, (32, 32), [(SIDE, SIDE)] * 2) for _ in range(3)])

    def evaluate(model, images):
        return model(images), jax.grad(lambda images: (model(images) ** 2).sum())(images)

    mesh, rows = jax.sharding.Mesh(jax.devices(), "rows"), PartitionSpec("rows")
    sharded = jax.shard_map(evaluate, mesh=mesh, in_specs=(PartitionSpec(), rows), out_specs=rows)
    model, flat = Incremental(plain, SIDE), images.reshape(9, 32, 32, 3)
    expected = jax.jit(evaluate)(plain, flat)
    chex.assert_trees_all_close(jax.device_get(jax.jit(sharded)(model, flat)), expected, atol=1e-5)
    mapped = jax.jit(jax.vmap(evaluate, (None, 0)))(model, images)
    chex.assert_trees_all_close(tuple(map(np.concatenate, mapped)), expected, atol=1e-5)


@pytest.mark.slow
def test_an_attack_on_an_incremental_model_holds_on_the_plain_one(monkeypatch):
    monkeypatch.setattr(resnet.ResNet, "classify", lambda _, x: x[:, 3::8, 3::8, 0].reshape(-1, 16))
    plain, images = one_block(), toys.pictures(5, (32, 32, 3))
    predict = jax.jit(lambda images: plain(images).argmax(axis=1))
    model, goal = Incremental(plain, side=8), querax.untargeted(predict(images))
    result = toys.run(AdaptiveGSBAK(), model, images, goal, devices=jax.devices(), batch_size=3)
    assert result.found.all()
    assert np.all(predict(result.adversarial) != predict(images))


def test_other_models_cannot_be_incremental(tmp_path, capsys):
    images = commands.write_images(tmp_path / "images")
    assert commands.attack(images, tmp_path / "run", "--incremental") == 1
    assert "only the built-in ResNets and VGG-16" in capsys.readouterr().err


@pytest.mark.parametrize("side", [0, 2.5, "28"])
def test_the_side_must_be_a_positive_whole_number(side):
    with pytest.raises(ValueError, match="side must be"):
        Incremental(one_block(), side)
