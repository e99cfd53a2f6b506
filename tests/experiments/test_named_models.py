"""A model's own description sets the command's defaults, and a begun run keeps its own."""

import dataclasses
import json

import numpy as np
import pytest
from PIL import Image

import commands
import querax
import querax_models
import toys
from querax_experiments import cli
from querax_experiments.commands import request
from querax_models import Preprocessing, Pretrained

PHOTOGRAPH = Image.fromarray(np.round(toys.pictures(1, (12, 15, 3))[0] * 255).astype(np.uint8))
BILINEAR, BICUBIC = Image.Resampling.BILINEAR, Image.Resampling.BICUBIC


@pytest.fixture
def attack(tmp_path, monkeypatch):
    """Attacks four copies of the photograph on a model that describes itself."""
    own = Preprocessing("crop", 0.8, "bicubic")
    found = Pretrained(toys.host_model(), "Toy", toys.SHAPE, own, commands.CLASS_NAMES, (), ())
    monkeypatch.setattr(querax_models, "pretrained", lambda *_: found)
    monkeypatch.setattr(querax_models, "locate", lambda *_: ("toy", "weights"))
    monkeypatch.chdir(tmp_path)
    (tmp_path / "images").mkdir()
    for index in range(4):
        PHOTOGRAPH.save(tmp_path / f"images/{index}.png")
    command = "attack --model=toy --images=images --out=run --attack=commands:Shrink --budget=5"
    return lambda *flags: cli.main([*command.split(), "--batch_size=4", *flags])


def stored_source(run):
    with np.load(next(run.glob("*/*/images.npz"))) as arrays:
        return arrays["source"][0]


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ((), PHOTOGRAPH.resize((12, 10), BICUBIC).crop((2, 1, 10, 9))),
        (("--resize=crop",), PHOTOGRAPH.resize((11, 9), BILINEAR).crop((2, 0, 10, 8))),
        (("--resize=squash",), PHOTOGRAPH.resize((8, 8), BILINEAR)),
    ],
)
def test_the_preprocessing_is_the_models_own_unless_a_flag_overrides_it(
    attack, tmp_path, flags, expected
):
    assert attack(*flags) == attack("--budget=9") == cli.main(["verify", "run"]) == 0
    np.testing.assert_array_equal(stored_source(tmp_path / "run"), expected)
    manifest = json.loads((tmp_path / "run/run.json").read_text())
    assert manifest["model_name"] == "Toy"
    assert manifest["settings"]["class_names"] == commands.CLASS_NAMES
    assert attack("--budget=9", "--resize=own") == len(flags)


@pytest.mark.parametrize(
    ("resize", "box"), [("squash", (0, 0, 15, 12)), ("crop", (2.25, 0.75, 12.75, 11.25))]
)
def test_an_earlier_run_keeps_its_pixels_labels_and_precision(
    attack, tmp_path, resize, box, monkeypatch
):
    (tmp_path / "voc").mkdir()
    for index in range(4):
        (tmp_path / f"voc/{index}.xml").write_text(
            "<annotation><object><name>ant</name><difficult>0</difficult></object>"
            "<object><name>bee</name><difficult>1</difficult></object></annotation>"
        )
    with monkeypatch.context() as patch:
        patch.setattr(request, "REVISION", 1)
        assert attack("--labels=voc", f"--resize={resize}", "--budget=0") == 0
    manifest = json.loads((tmp_path / "run/run.json").read_text())
    for name in ("revision", "precision", "crop_fraction", "interpolation", "onnx", "surrogate"):
        del manifest["settings"][name]
    (tmp_path / "run/run.json").write_text(json.dumps(manifest))

    assert attack("--labels=voc", *["--resize=crop"] * (resize == "crop")) == 0
    expected = PHOTOGRAPH.resize((8, 8), BILINEAR, box)
    np.testing.assert_array_equal(stored_source(tmp_path / "run"), expected)
    assert set(commands.read_run("run").labels) == {"0 1"}
    settings = json.loads((tmp_path / "run/run.json").read_text())["settings"]
    assert (settings["budget"], settings["precision"]) == (5, "highest")
    assert attack("--labels=voc", "--out=new", "--budget=0") == 0
    assert set(commands.read_run("new").labels) == {"0"}


def test_a_model_that_takes_8_bits_is_sent_nothing_else(tmp_path, monkeypatch):
    recorder = toys.Recorder()
    model = dataclasses.replace(toys.host(recorder), takes_8_bit=True)
    monkeypatch.setattr(toys, "host_model", lambda: model)
    images, run = commands.write_images(tmp_path / "images", 4), tmp_path / "run"
    assert commands.attack(images, run) == commands.verify(run) == 0
    assert json.loads((run / "run.json").read_text())["settings"]["quantize"]
    assert np.isin(recorder.rows, querax.levels.LEVELS).all()


def test_a_fast_run_stores_and_prints_its_confirming_queries(tmp_path, capsys):
    images, run = commands.write_images(tmp_path / "images", 4), tmp_path / "run"
    assert commands.attack(images, run, "--model=toys:jax_model", "--precision=fast") == 0
    confirming = commands.read_run(run).confirming_queries.astype(int)
    assert confirming.min() > 0
    printed = " ".join(capsys.readouterr().out.split())
    assert f"full precision took {confirming.sum():,} queries" in printed
    assert commands.attack(images, run, "--model=toys:jax_model") == commands.verify(run) == 0
    assert commands.attack(images, run, "--model=toys:jax_model", "--precision=auto") == 1
    assert "--precision was fast" in capsys.readouterr().err


@pytest.mark.slow
def test_a_timm_model_needs_only_its_hub_id(tmp_path, capsys):
    (tmp_path / "images/n01443537").mkdir(parents=True)
    PHOTOGRAPH.save(tmp_path / "images/a.png")
    PHOTOGRAPH.save(tmp_path / "images/n01443537/b.png")
    name, run = "timm/mobilenetv3_small_100.lamb_in1k", tmp_path / "run"
    flags = f"--images={tmp_path / 'images'}", f"--out={run}", "--attack=commands:Shrink"
    assert cli.main(["attack", f"--model={name}", *flags, "--budget=9"]) == 0
    assert cli.main(["verify", str(run)]) == 0
    output = capsys.readouterr().out
    assert f"{name}: 2 images" in output
    assert "1 of 1 successes hold" in output
    expected = PHOTOGRAPH.resize((320, 256), BICUBIC).crop((48, 16, 272, 240))
    np.testing.assert_array_equal(stored_source(run), expected)
    assert commands.read_run(run).labels[1] == "1"


@pytest.mark.slow
def test_an_onnx_file_needs_only_its_normalisation(tmp_path, capsys):
    import onnx

    graph = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["" : 17]>
        toy (float[B, 8, 8, 3] images) => (float[B, 6] scores) {
            rows = Flatten(images)
            logits = MatMul(rows, weights)
            scores = Softmax(logits)
        }""")
    weights = toys.weights().astype(np.float32) / 4
    graph.graph.initializer.append(onnx.numpy_helper.from_array(weights, "weights"))
    onnx.save(graph, file := tmp_path / "toy.onnx")
    images, run = commands.write_images(tmp_path / "images", 4), tmp_path / "run"
    flags = f"--model={file}", "--image_size=", "--onnx_mean=1/2", "--onnx_outputs=probabilities"
    assert commands.attack(images, run, *flags, "--onnx_deviation=0.5,0.5,0.5") == 0
    assert cli.main(["verify", str(run)]) == 2
    assert commands.verify(run) == 0
    output = capsys.readouterr().out
    assert "100.0% (4 of 4)" in output
    assert "4 of 4 successes hold" in output
    assert commands.attack(images, run, *flags) == 1
