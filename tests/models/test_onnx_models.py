"""ONNX files as models."""

import numpy as np
import pytest

import graphs
import toys
from querax_models import pretrained

pytestmark = pytest.mark.slow
IMAGES = toys.pictures(5)


def write_graph(folder, inputs):
    """The graph's scores are its input, so that they show what it was given."""
    text = f"""model ({inputs}) => (int64[?, 1] label, float[?, ?] scores) {{
        flat = Flatten(images)
        scores = Cast<to=1>(flat)
        label = ArgMax<axis=1>(scores)
    }}"""
    return graphs.write(folder / "model.onnx", text)


@pytest.mark.parametrize(
    ("form", "axes", "shape"),
    [
        ("float[B, 3, 8, 8]", (0, 3, 1, 2), (8, 8, 3)),
        ("float[B, 8, 8, 3]", (0, 1, 2, 3), (8, 8, 3)),
        ("float[1, 3, H, W]", (0, 3, 1, 2), (None, None, 3)),
        ("float16[2, 3, 8, 8]", (0, 3, 1, 2), (8, 8, 3)),
    ],
)
def test_the_graph_decides_the_layout_size_and_batch(form, axes, shape, tmp_path):
    file, mean = write_graph(tmp_path, f"{form} images"), [0.4, 0.5, 0.6]
    found = pretrained(file, mean=mean, deviation=0.5)
    assert (found.name, found.input_shape, found.weights_files) == ("model.onnx", shape, (file,))
    expected = ((IMAGES - mean) / 0.5).transpose(axes).reshape(5, -1)
    np.testing.assert_allclose(found.model(IMAGES), expected, atol=1e-3)


def test_a_graph_of_bytes_takes_8_bit_images_and_may_give_labels(tmp_path):
    file = write_graph(tmp_path, "uint8[B, 8, 8, 3] images")
    scores, labels = (pretrained(file, outputs=kind).model for kind in ("logits", "labels"))
    assert scores.takes_8_bit
    np.testing.assert_array_equal(scores(IMAGES), np.round(IMAGES * 255).reshape(5, -1))
    np.testing.assert_array_equal(labels(IMAGES)[:, 0], scores(IMAGES).argmax(axis=1))
    with pytest.raises(ValueError, match="no mean or deviation applies"):
        pretrained(file, mean=0.5)


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ("float[B, 192] images", "one batch of float or uint8 images"),
        ("float[B, 3, 8, 8] images, float[1] other", "one batch of float or uint8 images"),
        ("float[B, C, H, W] images", "which axis"),
        ("float[B, 1, 8, 8] images", "mean has 3 values"),
        ("float[B, 3, 8, 8] misnamed", "^cannot load .*model.onnx: [^\n]*$"),
    ],
)
def test_a_graph_that_does_not_fit_is_refused(inputs, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        pretrained(write_graph(tmp_path, inputs), mean=[0.4, 0.5, 0.6])
