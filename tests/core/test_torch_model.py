"""PyTorch modules as models."""

import types

import jax.numpy as jnp
import numpy as np
import pytest

import querax
import toys
from sparseevo_jax.baselines import PGD0

pytestmark = pytest.mark.slow
torch = pytest.importorskip("torch")
nn = torch.nn

IMAGES = toys.pictures()
MEAN, DEVIATION = np.float32([0.4, 0.5, 0.6]), np.float32([0.2, 0.3, 0.4])


class Toy(nn.Module):
    """The toy classifier, for normalised channels-first images. It works in place, with `view`."""

    def __init__(self, wrap=lambda logits: logits):
        super().__init__()
        matrix = toys.weights().reshape(*toys.SHAPE, -1) * DEVIATION[:, None]
        self.matrix = nn.Parameter(torch.tensor(matrix).float().permute(2, 0, 1, 3).flatten(0, 2))
        self.shift = torch.tensor((MEAN - 0.5) / DEVIATION)[:, None, None]
        self.wrap = wrap

    def forward(self, images):
        return self.wrap(images.add_(self.shift).view(len(images), -1) @ self.matrix)


def toy(*arguments):
    return querax.TorchModel(Toy(*arguments), mean=MEAN, deviation=DEVIATION)


@pytest.mark.parametrize(
    "wrap", [lambda x: x, lambda x: {"logits": x}, lambda x: types.SimpleNamespace(logits=x)]
)
def test_images_are_normalised_and_transposed_and_logits_are_unwrapped(wrap):
    np.testing.assert_allclose(toy(wrap)(IMAGES), toys.logits(IMAGES), atol=1e-4)


def test_a_batch_is_shared_with_pytorch_and_left_as_it_was(monkeypatch):
    batch, shared, from_dlpack = jnp.array(IMAGES), [], torch.from_dlpack
    monkeypatch.setattr(torch, "from_dlpack", lambda x: shared.append(from_dlpack(x)) or shared[0])
    module = nn.Sequential(nn.Threshold(0.5, 0, inplace=True), nn.Flatten())
    output = querax.TorchModel(module, channels_first=False)(batch)
    assert shared[0].data_ptr() == batch.unsafe_buffer_pointer()
    np.testing.assert_array_equal(batch, IMAGES)
    np.testing.assert_array_equal(output, np.where(IMAGES > 0.5, IMAGES, 0).reshape(4, -1))


def test_gradients_are_with_respect_to_the_images():
    model, slopes = toy(), np.random.default_rng(0).integers(-3, 4, (4, 6)).astype(np.float32)
    gradient = model.backward(jnp.array(IMAGES), slopes)
    np.testing.assert_allclose(gradient, toys.backward(IMAGES, slopes), atol=1e-4)
    assert model.module.matrix.grad is None


def test_a_white_box_attack_fools_a_module():
    toys.assert_fooled(toys.run(PGD0(), toy()))


def test_a_module_in_training_mode_is_evaluated_and_left_in_that_mode():
    module = nn.Sequential(nn.BatchNorm2d(3, eps=1e-12), nn.Dropout().eval(), nn.Flatten())
    output = querax.TorchModel(module)(IMAGES)
    np.testing.assert_allclose(output, IMAGES.transpose(0, 3, 1, 2).reshape(4, -1), rtol=1e-6)
    assert not module[0].running_mean.any()
    assert [part.training for part in module.modules()] == [True, True, False, True]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_a_module_runs_in_its_own_precision(dtype):
    module = nn.Sequential(nn.Conv2d(3, 6, 8), nn.Flatten())
    expected = querax.TorchModel(module)(IMAGES)
    model = querax.TorchModel(module.to(dtype, memory_format=torch.channels_last))
    np.testing.assert_allclose(model(IMAGES), expected, atol=0.02)
    assert model.backward(jnp.array(IMAGES), expected).dtype == np.float32


def test_mistakes_are_named():
    with pytest.raises(ValueError, match=r"torch\.nn\.Module, not a function"):
        querax.TorchModel(toys.logits)
    with pytest.raises(ValueError, match="deviation positive"):
        querax.TorchModel(Toy(), deviation=0)
    with pytest.raises(ValueError, match="mean has 3 values, but the images have 1 channels"):
        toy()(IMAGES[..., :1])
    with pytest.raises(ValueError, match="not a tuple"):
        toy(lambda logits: (logits, logits))(IMAGES)
