"""Reads small data sets that TensorFlow Datasets itself prepares, under its own features."""

import io

import numpy as np
import pytest
from PIL import Image

import commands
import querax_models
import toys
from querax_experiments.data import datasets
from querax_experiments.data.classes import Classes

pytestmark = pytest.mark.slow

PIXELS = np.round(toys.pictures(6, (32, 32, 3)) * 255).astype(np.uint8)


def encoded(pixels, kind="JPEG"):
    Image.fromarray(pixels).save(file := io.BytesIO(), kind)
    return io.BytesIO(file.getvalue())


@pytest.fixture(params=["array_record", "parquet"])
def prepare(request, tmp_path, monkeypatch):
    """Runs the library's own builder, with our examples in place of its download."""
    import tensorflow_datasets as tfds

    # The library reads TFDS_DATA_DIR once, on import.
    monkeypatch.setattr(tfds.core.constants, "DATA_DIR", str(tmp_path / "tfds"))
    monkeypatch.setattr(tfds.core.utils.gcs_utils, "_is_gcs_disabled", True)

    def prepare(name, split, example):
        builder = tfds.builder(name, file_format=request.param)
        assert builder.data_path.is_relative_to(tmp_path)
        examples = {split: ((index, example(index)) for index in range(len(PIXELS)))}
        with monkeypatch.context() as patch:
            patch.setattr(type(builder), "_split_generators", lambda *_: examples)
            builder.download_and_prepare()

    return prepare


def classes_of(model):
    card = querax_models.card(model)
    return Classes(card.class_names, card.wordnet_ids)


def test_cifar10_keeps_names_labels_and_pixels_and_is_attacked(prepare, tmp_path):
    prepare(
        "cifar10",
        "test",
        lambda i: {"id": f"test_{i}", "image": encoded(PIXELS[i], "PNG"), "label": i},
    )
    dataset = datasets.open_dataset("tfds:cifar10/test")
    labels = dataset.labels(classes_of("cifar10_resnet18"), None)
    assert list(labels.items()) == [(f"test_{i}", [i]) for i in range(6)]
    np.testing.assert_array_equal(dataset.read("test_4", (32, 32, 3), "squash"), PIXELS[4])
    names = ",".join(querax_models.card("cifar10_resnet18").class_names[:6])
    assert commands.attack("tfds:cifar10/test", tmp_path / "run", f"--class_names={names}") == 0
    assert set(commands.read_run(tmp_path / "run").found) == {"True"}
    with pytest.raises(ValueError, match="it has test"):
        datasets.open_dataset("tfds:cifar10/train")


def test_imagenet_labels_follow_wordnet_ids(prepare):
    def example(index):
        return {"file_name": f"{index}.JPEG", "image": encoded(PIXELS[index]), "label": 199 * index}

    prepare("imagenet2012", "validation", example)
    dataset = datasets.open_dataset("tfds:imagenet2012/validation")
    assert dataset.labels(classes_of("resnet50"), None) == {
        f"{i}.JPEG": [199 * i] for i in range(6)
    }
    expected = np.asarray(Image.open(encoded(PIXELS[2])))
    np.testing.assert_array_equal(dataset.read("2.JPEG", (32, 32, 3), "squash"), expected)


def test_voc_images_have_several_labels_but_no_difficult_ones(prepare):
    def example(index):
        labels = {"labels": [index, 14, 19], "labels_no_difficult": [index, 14], "objects": []}
        return {"image/filename": f"{index}.jpg", "image": encoded(PIXELS[index]), **labels}

    prepare("voc/2012", "validation", example)
    for revision, difficult in ((1, [19]), (2, [])):
        dataset = datasets.open_dataset("tfds:voc/2012/validation", revision)
        labels = dataset.labels(classes_of("voc_inception_v3"), None)
        assert labels == {f"{i}.jpg": [i, 14, *difficult] for i in range(6)}


def test_an_unprepared_data_set_is_named_and_not_downloaded(prepare, tmp_path):
    with pytest.raises(ValueError, match="tfds build cifar10"):
        datasets.open_dataset("tfds:cifar10/test")
    assert not (tmp_path / "tfds").exists()
