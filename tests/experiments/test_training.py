"""`querax train` learns, resumes exactly, and writes checkpoints that `load` reads."""

import json
import shutil

import chex
import jax
import numpy as np
import pytest
import safetensors
import safetensors.numpy
from PIL import Image

import commands
import querax_models
from querax_experiments import cli
from querax_experiments.runs import trainer
from querax_models import registry, training
from querax_models.layers import IMAGENET
from querax_models.resnet import ResNet

MODEL = "cifar10_resnet20"
COLOURS = {"cat": (150, 110, 110), "dog": (110, 150, 110), "frog": (110, 110, 150)}
STORED = commands.TESTS / "stored" / "training1"


def tiny_network(checkpoint):
    return ResNet(checkpoint, (1,), cifar=True, width=8)


@pytest.fixture(autouse=True)
def tiny_model(monkeypatch):
    """Puts one block behind the model's name, which spares minutes of compiling."""
    card = querax_models.card(MODEL)
    monkeypatch.setitem(
        registry.MODELS, MODEL, type(card)(tiny_network, None, 16, card.class_names)
    )


def write_colours(folder, seed, count=16):
    rng = np.random.default_rng(seed)
    for name, colour in COLOURS.items():
        (folder / name).mkdir(parents=True)
        for index in range(count):
            pixels = np.clip(rng.normal(colour, 30, (16, 16, 3)), 0, 255).astype(np.uint8)
            Image.fromarray(pixels).save(folder / name / f"{index}.png")
    return folder


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    return write_colours(tmp_path_factory.mktemp("train"), 0)


def train(images, out, *flags):
    own = f"--model={MODEL}", f"--images={images}", f"--out={out}", "--epochs=12", "--batch_size=12"
    return cli.main(["train", *own, *flags])


def interrupt_after(step, monkeypatch):
    save = trainer.Trainer._save

    def save_and_stop(self, state):
        save(self, state)
        if state.step == step:
            raise KeyboardInterrupt

    monkeypatch.setattr(trainer.Trainer, "_save", save_and_stop)


def accuracy(weights, folder):
    files, names = sorted(folder.glob("*/*.png")), querax_models.card(MODEL).class_names
    images = np.stack([np.asarray(Image.open(file)) for file in files]) / np.float32(255)
    logits = jax.jit(lambda model: model(images))(querax_models.load(MODEL, weights))
    return np.mean(logits.argmax(axis=1) == np.array([names.index(f.parent.name) for f in files]))


def test_accuracy_rises_and_is_that_of_the_loaded_checkpoint(images, tmp_path, capsys):
    tests, out = write_colours(tmp_path / "test", 1), tmp_path / "model.safetensors"
    assert train(images, out, f"--test_images={tests}") == 0
    epochs = [line for line in capsys.readouterr().out.splitlines() if line.startswith("epoch")]
    assert len(epochs) == 12
    assert accuracy(out, tests) > 0.9
    assert epochs[-1].endswith(f"{accuracy(out, tests):.1%}")
    assert querax_models.locate(out) == (MODEL, out)
    assert not any(name.startswith("optimizer.") for name in safetensors.numpy.load_file(out))


@pytest.mark.parametrize("optimizer", ["sgd", "adam"])
def test_a_resumed_run_ends_with_the_same_weights(images, tmp_path, optimizer, monkeypatch):
    monkeypatch.setitem(training.RECIPES, MODEL, training.Recipe(MODEL, optimizer=optimizer))
    whole, resumed = tmp_path / "whole.safetensors", tmp_path / "resumed.safetensors"
    assert train(images, whole) == 0
    with monkeypatch.context() as patch:
        interrupt_after(6, patch)
        assert train(images, resumed, "--checkpoint_seconds=0") == 130
    assert resumed.read_bytes() != whole.read_bytes()
    querax_models.load(MODEL, resumed)
    assert train(images, resumed) == 0
    assert resumed.read_bytes() == whole.read_bytes()


def test_running_statistics_move_a_tenth_of_the_way_to_the_batch():
    recipe = training.Recipe(MODEL, shift=0)
    state = training.init(recipe, 0, {}, None)
    half = np.random.default_rng(0).integers(0, 256, (4, 16, 8, 3), np.uint8)
    pixels = np.concatenate([half, half[:, :, ::-1]], axis=2)  # Mirroring changes nothing.
    inputs = (pixels / 255 - IMAGENET.mean) / IMAGENET.deviation
    kernel = state.parameters["conv1.weight"]
    features = jax.lax.conv(np.float32(inputs).transpose(0, 3, 1, 2), kernel, (1, 1), "SAME")
    state, _ = training.train_step(recipe, 100, state, jax.random.key(0), pixels, np.eye(10)[:4])
    chex.assert_trees_all_close(
        (state.statistics["bn1.running_mean"], state.statistics["bn1.running_var"]),
        (0.1 * features.mean((0, 2, 3)), 0.9 + 0.1 * features.var((0, 2, 3))),
        atol=1e-5,
    )


def test_other_runs_and_files_are_refused_and_kept(images, tmp_path, capsys):
    out, foreign = tmp_path / "model.safetensors", tmp_path / "foreign.safetensors"
    assert train(images, out) == 0
    safetensors.numpy.save_file({"weight": np.ones(1)}, foreign)
    before = out.read_bytes(), foreign.read_bytes()
    for arguments, cause in [
        ((images, out, "--epochs=13"), "--epochs was 12"),
        ((write_colours(tmp_path / "other", 2), out), "other images"),
        ((images, foreign), "another file"),
        ((images, tmp_path / "model.pth"), "must end in .safetensors"),
        ((images, out, "--learning_rate=nan"), "must be finite"),
    ]:
        assert train(*arguments) != 0
        assert cause in capsys.readouterr().err
    assert (out.read_bytes(), foreign.read_bytes()) == before


def test_pgd_raises_the_loss_within_its_radius():
    recipe = training.Recipe(MODEL, adversarial_radius=8, adversarial_steps=4)
    parameters, labels = training.init(recipe, 0, {}, None).parameters, np.eye(10)[:6]
    images = np.random.default_rng(0).random((6, 16, 16, 3), np.float32)

    @jax.jit
    def attack(images):
        attacked = training._attack(recipe, jax.random.key(0), parameters, images, labels)
        noisy = images + (attacked - images)[::-1]
        return attacked, [
            training._loss(parameters, x, labels, recipe)[0] for x in (attacked, noisy)
        ]

    attacked, (loss, loss_under_noise) = attack(images)
    assert np.abs(attacked - images).max() == pytest.approx(8 / 255, rel=1e-4)
    assert 0 <= attacked.min() <= attacked.max() <= 1
    assert loss > loss_under_noise


def test_a_stored_checkpoint_of_format_1_loads_and_resumes(tmp_path, capsys):
    out = shutil.copy(STORED / "unfinished.safetensors", tmp_path)
    with safetensors.safe_open(out, "numpy") as file:
        facts = json.loads(file.metadata()["querax_training"])
    assert (facts["format_version"], facts["step"]) == (1, 6)
    querax_models.load(MODEL, out)
    assert train(STORED / "images", out, "--epochs=48") == 0
    assert capsys.readouterr().out.startswith("epoch 7:")  # An epoch is one step here.
    assert accuracy(out, STORED / "images") == 1


@pytest.mark.slow
def test_voc_fine_tuning_learns_several_labels_from_imagenet_weights(tmp_path):
    names, rng = querax_models.card("voc_inception_v3").class_names, np.random.default_rng(0)
    pictures, rows = [], ["image,label"]
    (tmp_path / "images").mkdir()
    for index in range(8):
        pixels = rng.normal([(200, 60, 60), (60, 60, 200)][index % 2], 20, (80, 80, 3))
        pictures.append(np.clip(pixels, 0, 255).astype(np.uint8))
        Image.fromarray(pictures[-1]).save(tmp_path / "images" / f"{index}.png")
        rows += [f"{index}.png,{names[label]}" for label in (index % 2, 2 + index % 2)]
    (tmp_path / "labels.csv").write_text("\n".join(rows))
    flags = "--model=voc_inception_v3", f"--labels={tmp_path / 'labels.csv'}", "--image_size=80"
    out = tmp_path / "voc.safetensors"
    steps = "--epochs=60", "--batch_size=8", "--learning_rate=0.001"
    assert train(tmp_path / "images", out, *flags, *steps) == 0
    model = querax_models.load("voc_inception_v3", out)
    logits = jax.jit(lambda model: model(np.stack(pictures) / np.float32(255)))(model)
    assert np.sort(np.argsort(-logits)[:, :2]).tolist() == [[0, 2], [1, 3]] * 4
