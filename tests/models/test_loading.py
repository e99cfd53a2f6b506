"""Models from timm and Transformers, by hub id or folder."""

import json
import math
import shutil
import subprocess
import sys

import jax
import numpy as np
import pytest
import safetensors.numpy
from matplotlib import cbook
from PIL import Image

import querax
import querax_models
from querax_models import Preprocessing, classes, pretrained, timm_models
from querax_models.checkpoint import read_tensors
from querax_models.hub import Repository
from querax_models.layers import IMAGENET

HALVES = {"mean": [0.5] * 3, "std": [0.5] * 3}
VIT = {
    **{"model_type": "vit", "hidden_size": 192, "num_attention_heads": 3},
    **{"intermediate_size": 768, "id2label": dict(enumerate(classes.IMAGENET_CLASSES))},
}


def write_folder(folder, config, processor=None):
    """Writes a model whose weights fit nothing."""
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "preprocessor_config.json").write_text(json.dumps({"size": 224} | (processor or {})))
    safetensors.numpy.save_file({"weight": np.ones(1)}, folder / "model.safetensors")
    return folder


def timm_config(architecture, /, **settings):
    return {"architecture": architecture, "pretrained_cfg": settings}


@pytest.mark.parametrize(
    ("config", "processor", "is_port"),
    [
        (timm_config("resnet18", input_size=[3, 160, 160]), None, True),
        (timm_config("resnetblur18"), None, False),
        (timm_config("resnet18", **HALVES), None, False),
        (timm_config("deit_small_patch16_224", input_size=[3, 160, 160]), None, False),
        (timm_config("resnet18") | {"num_classes": 10}, None, False),
        (timm_config("resnet18") | {"global_pool": "max"}, None, False),
        (timm_config("resnet18") | {"model_args": {"act_layer": "silu"}}, None, False),
        (timm_config("inception_v3", input_size=[3, 299, 299]), None, False),
        (timm_config("deit_tiny_patch16_224"), None, False),
        (VIT, None, True),
        (VIT | {"hidden_act": "relu"}, None, False),
        (VIT | {"num_attention_heads": 6}, None, False),
        (VIT, {"image_mean": IMAGENET.mean}, False),
    ],
)
def test_the_configuration_decides_on_a_port(config, processor, is_port, tmp_path, monkeypatch):
    for library in ("timm", "transformers"):
        monkeypatch.setitem(sys.modules, library, None)
    with pytest.raises(ValueError, match="does not fit" if is_port else "its `torch` extra"):
        pretrained(write_folder(tmp_path, config, processor))


def test_a_built_in_model_refuses_weights_of_another_configuration(tmp_path):
    with pytest.raises(ValueError, match="another network or normalisation"):
        pretrained("resnet50", write_folder(tmp_path, timm_config("resnetblur50")))


def test_mistakes_are_named(tmp_path, monkeypatch):
    with pytest.raises(ValueError, match="`mean` is only for an ONNX file"):
        pretrained("resnet18", mean=0.5)
    with pytest.raises(FileNotFoundError, match=r"no model\.safetensors"):
        pretrained(tmp_path)
    with pytest.raises(FileNotFoundError, match="no ONNX file"):
        pretrained("models/absent.onnx")
    with pytest.raises(ValueError, match="not a classifier"):
        pretrained(write_folder(tmp_path, timm_config("resnet18", num_classes=0)))
    (tmp_path / "config.json").write_text('{"architec')
    with pytest.raises(ValueError, match=r"config\.json is not a JSON object"):
        pretrained(tmp_path)
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    (tmp_path / "model.onnx").touch()
    with pytest.raises(ValueError, match="its `onnx` extra"):
        pretrained(tmp_path / "model.onnx")


def test_imagenet_is_recognised_by_its_names_and_not_by_their_number():
    names, ids = classes.IMAGENET_CLASSES, classes.IMAGENET_IDS
    short = [name.split(",")[0] for name in names]
    assert classes.names_and_ids(short) == (names, ids)
    assert classes.names_and_ids(["background", *short])[1] == ("", *ids)
    assert classes.names_and_ids(names[::-1]) == (names[::-1], ())
    assert classes.names_and_ids(ids[5:7]) == (names[5:7], ids[5:7])


@pytest.mark.slow
def test_importing_the_package_imports_no_other_framework():
    heavy = "{'huggingface_hub', 'onnxruntime', 'timm', 'torch', 'transformers'}"
    code = f"import sys, querax_models; sys.exit(str({heavy} & set(sys.modules) or '') or None)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def photograph():
    return Image.open(cbook.get_sample_data("grace_hopper.jpg", asfileobj=False))


def assert_same_logits(found, expected, atol=1e-3):
    """Prepares the photograph as the description says, and compares the model's logits."""
    from torchvision.transforms import functional

    side, steps = found.input_shape[0], found.preprocessing
    resized = [math.floor(side / steps.crop_fraction)] * (2 if steps.resize == "squash" else 1)
    image = functional.resize(photograph(), resized, Image.Resampling[steps.interpolation.upper()])
    batch = np.asarray(functional.center_crop(image, side))[None] / np.float32(255)
    is_port = not isinstance(found.model, querax.TorchModel)
    logits = jax.jit(lambda model: model(batch))(found.model) if is_port else found.model(batch)
    assert expected.std() > 20 * atol
    np.testing.assert_allclose(logits, expected.detach().numpy(), atol=atol, rtol=0)


def timm_logits(module):
    import timm

    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(module))
    return module.eval()(transform(photograph())[None])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "is_port"),
    [("mobilenetv3_small_100.lamb_in1k", False), ("deit_small_patch16_224.fb_in1k", True)],
)
def test_a_hub_model_agrees_with_timm(name, is_port):
    import timm

    found = pretrained(f"timm/{name}")
    assert isinstance(found.model, querax.TorchModel) != is_port
    assert (found.name, found.wordnet_ids[1]) == (f"timm/{name}", "n01443537")
    assert_same_logits(found, timm_logits(timm.create_model(name, pretrained=True)))


@pytest.mark.slow
def test_a_timm_folder_brings_its_own_size_normalisation_and_classes(tmp_path):
    import timm
    import torch

    settings = {"input_size": (3, 32, 32), "crop_mode": "squash", "crop_pct": 0.9, **HALVES}
    module = timm.create_model("resnetblur18", num_classes=3, pretrained_cfg_overlay=settings)
    torch.nn.init.normal_(module.fc.weight, generator=torch.manual_seed(0))
    labels = {"label_names": ["ant", "bee", "cat"]}
    timm.models.save_for_hf(module, tmp_path, labels, safe_serialization=False)
    found = pretrained(tmp_path)
    assert (found.input_shape, found.class_names) == ((32, 32, 3), ("ant", "bee", "cat"))
    assert found.weights_files == (tmp_path / "pytorch_model.bin",)
    assert_same_logits(found, timm_logits(module))


@pytest.mark.slow
def test_a_port_takes_the_size_in_its_configuration(tmp_path):
    write_folder(tmp_path, timm_config("resnet18", input_size=[3, 160, 160]))
    shutil.copy(querax_models.weights_file("resnet18"), tmp_path)
    found = pretrained("resnet18", tmp_path)
    assert found.input_shape == found.model.input_shape == (160, 160, 3)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", [name for name, card in querax_models.MODELS.items() if "timm/" in str(card.hub_id)]
)
def test_a_card_agrees_with_timms_configuration(name, tmp_path):
    import timm

    card = querax_models.card(name)
    model = card.hub_id.removeprefix("timm/")
    own = timm.get_pretrained_cfg(model)
    assert card.preprocessing == Preprocessing("crop", own.crop_pct, own.interpolation)
    folder = write_folder(tmp_path, timm_config(model.split(".")[0], **own.to_dict()))
    assert timm_models.find_port(Repository(folder)) == name.removesuffix("_adv")


def transformers_logits(location):
    import transformers

    processor = transformers.AutoImageProcessor.from_pretrained(location, use_fast=False)
    module = transformers.AutoModelForImageClassification.from_pretrained(location)
    return module(**processor(photograph(), return_tensors="pt")).logits


@pytest.mark.slow
def test_a_hub_model_agrees_with_transformers():
    found = pretrained("microsoft/resnet-50")
    assert found.preprocessing == Preprocessing("crop", 0.875, "bicubic")
    assert found.wordnet_ids == classes.IMAGENET_IDS
    assert_same_logits(found, transformers_logits("microsoft/resnet-50"))


def save_transformers(folder, processor="ViT", head=True, **options):
    import torch
    import transformers

    torch.manual_seed(0)
    config = transformers.ViTConfig(
        **{"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "image_size": 32},
        **{"intermediate_size": 8, "initializer_range": 0.5, "num_labels": 9},
    )
    kind = transformers.ViTForImageClassification if head else transformers.ViTModel
    kind(config).save_pretrained(folder, max_shard_size="10KB")
    processor = {"image_processor_type": f"{processor}ImageProcessor", "size": 32} | options
    (folder / "preprocessor_config.json").write_text(json.dumps(processor))
    return folder


@pytest.mark.slow
@pytest.mark.parametrize(
    ("processor", "options"),
    [
        ("ViT", {"image_mean": [0.1, 0.5, 0.9]}),
        ("DeiT", {"size": 40, "crop_size": 32}),
        ("Bit", {"size": 36, "crop_size": 32}),
        ("PoolFormer", {"crop_size": 32, "crop_pct": 0.88}),
        ("MobileViT", {"size": 36, "crop_size": 32}),  # It wants blue first.
    ],
)
def test_a_transformers_folder_brings_its_own_preprocessing(processor, options, tmp_path):
    found = pretrained(save_transformers(tmp_path, processor, **options))
    assert set(found.weights_files) == set(tmp_path.glob("*.safetensors"))
    assert not found.class_names
    assert_same_logits(found, transformers_logits(tmp_path))


@pytest.mark.slow
def test_a_network_without_a_trained_head_is_refused(tmp_path):
    with pytest.raises(ValueError, match=r"not a trained classifier, as it lacks classifier\.bias"):
        pretrained(save_transformers(tmp_path, head=False))


@pytest.mark.slow
def test_code_in_a_repository_is_not_run(tmp_path):
    config = json.loads((save_transformers(tmp_path) / "config.json").read_text())
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    config["auto_map"] = {"AutoConfig": "own.Config", "AutoModelForImageClassification": "own.Net"}
    (tmp_path / "config.json").write_text(json.dumps(config | {"attn_implementation": "other"}))
    assert pretrained(tmp_path).model.module.config._attn_implementation == "sdpa"
    (tmp_path / "config.json").write_text(json.dumps(config | {"model_type": "own"}))
    with pytest.raises(ValueError, match="custom code"):
        pretrained(tmp_path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.slow
@pytest.mark.parametrize("key", ["net", "model", "model_state_dict"])
def test_a_state_dict_is_found_in_a_training_checkpoint(key, tmp_path):
    import torch

    torch.save({key: {"weight": torch.ones(2)}, "acc": 95.1, "epoch": 3}, tmp_path / "ckpt.pth")
    assert list(read_tensors(tmp_path / "ckpt.pth")) == ["weight"]
