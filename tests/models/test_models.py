import doctest

import jax
import numpy as np
import pytest
import safetensors.numpy
from matplotlib import cbook

import querax_models
from querax_experiments.data.images import read_image


def resnet_tensors(depth=3):
    rng, tensors = np.random.default_rng(0), {}

    def add(conv, norm, inputs, outputs):
        tensors[f"{conv}.weight"] = rng.normal(size=(outputs, inputs, 3, 3)) / (3 * inputs**0.5)
        for name in ("weight", "bias", "running_mean", "running_var"):
            tensors[f"{norm}.{name}"] = rng.uniform(0.5, 1, outputs)

    add("conv1", "bn1", 3, 16)
    for stage, (inputs, width) in enumerate([(16, 16), (16, 32), (32, 64)], start=1):
        for block in range(depth):
            name = f"layer{stage}.{block}"
            add(f"{name}.conv1", f"{name}.bn1", width if block else inputs, width)
            add(f"{name}.conv2", f"{name}.bn2", width, width)
            tensors[f"{name}.bn2.weight"] /= depth  # Keeps the features in range.
    tensors |= {"linear.weight": rng.normal(size=(10, 64)), "linear.bias": rng.normal(size=10)}
    return {name: tensor.astype(np.float32) for name, tensor in tensors.items()}


def load_resnet(tensors, path, name="cifar10_resnet20"):
    safetensors.numpy.save_file(tensors, path / "weights.safetensors")
    return querax_models.load(name, weights=path / "weights.safetensors")


def photographs(size):
    path = cbook.get_sample_data("grace_hopper.jpg", asfileobj=False)
    views = [read_image(path, (size, size, 3), resize) for resize in ("squash", "crop")]
    return np.stack(views) / np.float32(255)


def torch_input(images, mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225)):
    import torch

    normalized = (images - mean) / std
    return torch.tensor(normalized.transpose(0, 3, 1, 2), dtype=torch.float32)


def predict(model, images):
    return jax.jit(lambda model, images: model(images))(model, images)


def test_module_prefixes_and_batch_counters_are_handled(tmp_path):
    tensors = resnet_tensors()
    wrapped = {f"module.{name}": tensor for name, tensor in tensors.items()}
    wrapped["module.bn1.num_batches_tracked"] = np.zeros(1, np.int64)
    models = [load_resnet(version, tmp_path) for version in (tensors, wrapped)]
    plain, prefixed = (predict(model, photographs(32)) for model in models)
    assert plain.shape == (2, 10)
    np.testing.assert_array_equal(plain, prefixed)


def test_missing_extra_and_misshapen_tensors_are_all_named(tmp_path):
    tensors = resnet_tensors() | {"extra": np.zeros(1), "linear.bias": np.zeros(7)}
    del tensors["bn1.bias"]
    with pytest.raises(
        ValueError, match=r"missing: bn1.bias.*linear.bias is \(7,\).*unexpected: extra"
    ):
        load_resnet(tensors, tmp_path)


def test_a_bare_file_is_recognised_by_its_tensors(tmp_path):
    named, file = load_resnet(resnet_tensors(), tmp_path), tmp_path / "weights.safetensors"
    assert jax.tree.all(jax.tree.map(np.array_equal, named, querax_models.load(file)))
    safetensors.numpy.save_file({"weight": np.ones(1)}, file)
    with pytest.raises(ValueError, match="fits none of the built-in models"):
        querax_models.load(file)


def test_load_says_what_is_wrong(tmp_path):
    (tmp_path / "cut.safetensors").write_bytes(b"\x10\0\0")
    with pytest.raises(ValueError, match="not a readable safetensors"):
        querax_models.load("resnet18", tmp_path / "cut.safetensors")
    with pytest.raises(FileNotFoundError, match="no weights file"):
        querax_models.load("resnet18", tmp_path / "absent.pth")
    with pytest.raises(FileNotFoundError, match="no weights file"):
        querax_models.load("resnet18", "weights/absent.safetensors")
    with pytest.raises(ValueError, match="choose from resnet18"):
        querax_models.load("resnet19")
    with pytest.raises(ValueError, match="local file"):
        querax_models.load("cifar10_resnet20")


@pytest.mark.parametrize(
    "name",
    [
        "card",
        *(pytest.param(n, marks=pytest.mark.slow) for n in ("load", "pretrained", "Incremental")),
    ],
)
def test_docstring_examples_run_with_their_downloads(name):
    text = getattr(querax_models, name).__doc__.replace("# doctest: +SKIP", "")
    examples = doctest.DocTestParser().get_doctest(text, vars(querax_models), name, None, 0)
    failed, attempted = doctest.DocTestRunner().run(examples)
    assert attempted
    assert not failed


def assert_matches(original, name, weights=None, **statistics):
    images = photographs(querax_models.card(name).image_size)
    output = original.eval()(torch_input(images, **statistics))
    expected = getattr(output, "logits", output).detach().numpy()
    assert expected.std() > 0.1
    assert np.abs(expected[0] - expected[1]).max() > 0.01
    logits = predict(querax_models.load(name, weights), images)
    np.testing.assert_allclose(logits, expected, atol=1e-3, rtol=0)


def assert_matches_on_random_weights(original, name, folder, **statistics):
    import torch

    # Batch norm needs true statistics to keep a random network's activations in range.
    for module_name, module in original.named_modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = 1.0
            module.weight.data.uniform_(0.1, 0.3 if module_name.endswith("bn3") else 1.5)
            module.bias.data.uniform_(0, 1)
    original.train()(torch_input(photographs(querax_models.card(name).image_size), **statistics))
    torch.save({"state_dict": original.state_dict()}, folder / "random.pth")
    assert_matches(original, name, folder / "random.pth", **statistics)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "hub_id"),
    [
        *((name, None) for name in ("resnet18", "resnet50", "vgg16", "inception_v3")),
        *((name, None) for name in ("vit_tiny", "deit_small")),
        ("resnet18", "timm/resnet18.a1_in1k"),
    ],
)
def test_logits_match_timm(name, hub_id):
    import timm

    repository = hub_id or querax_models.card(name).hub_id
    original = timm.create_model(repository.removeprefix("timm/"), pretrained=True)
    statistics = {key: original.pretrained_cfg[key] for key in ("mean", "std")}
    assert_matches(original, name, hub_id, **statistics)


@pytest.mark.slow
def test_vit_matches_transformers():
    import transformers

    hub_id = querax_models.card("vit_b16").hub_id
    original = transformers.ViTForImageClassification.from_pretrained(hub_id)
    assert_matches(original, "vit_b16", mean=0.5, std=0.5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("resnet101", {"zero_init_last": False}),
        ("inception_v3_adv", {}),
        ("inception_resnet_v2_adv", {}),
    ],
)
def test_logits_match_timm_on_random_weights(name, options, tmp_path):
    import timm
    import torch

    torch.manual_seed(0)
    original = timm.create_model(querax_models.card(name).hub_id.removeprefix("timm/"), **options)
    statistics = {key: original.pretrained_cfg[key] for key in ("mean", "std")}
    assert_matches_on_random_weights(original, name, tmp_path, **statistics)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["voc_inception_v3", "cifar10_resnet18", "vgg16"])
def test_logits_match_torchvision_on_random_weights(name, tmp_path):
    import torch
    from torchvision import models

    torch.manual_seed(0)
    if name == "voc_inception_v3":
        original, statistics = models.inception_v3(init_weights=False), {"mean": 0.5, "std": 0.5}
        original.fc = torch.nn.Linear(2048, 20)
    elif name == "cifar10_resnet18":
        original = models.resnet18(num_classes=10)
        original.conv1 = torch.nn.Conv2d(3, 64, 3, padding=1, bias=False)
        original.maxpool = torch.nn.Identity()
        statistics = {"mean": (0.4914, 0.4822, 0.4465), "std": (0.2023, 0.1994, 0.2010)}
    else:
        original, statistics = models.vgg16(), {}
        original.classifier[6].weight.data *= 10
    assert_matches_on_random_weights(original, name, tmp_path, **statistics)


@pytest.mark.slow
@pytest.mark.parametrize(("model", "depth"), [("cifar10_resnet20", 3), ("cifar10_resnet56", 9)])
def test_narrow_resnets_match_a_pytorch_forward_pass(model, depth, tmp_path):
    import torch
    from torch.nn import functional

    tensors = {name: torch.tensor(tensor) for name, tensor in resnet_tensors(depth).items()}

    def layer(features, prefix, index, stride=1):
        features = functional.conv2d(
            features, tensors[f"{prefix}conv{index}.weight"], None, stride, 1
        )
        names = ("running_mean", "running_var", "weight", "bias")
        return functional.batch_norm(features, *(tensors[f"{prefix}bn{index}.{n}"] for n in names))

    features = layer(torch_input(photographs(32)), "", 1).relu()
    for stage, block in np.ndindex(3, depth):
        prefix, stride = f"layer{stage + 1}.{block}.", 2 if stage and not block else 1
        residual = layer(layer(features, prefix, 1, stride).relu(), prefix, 2)
        padding = (0, 0, 0, 0, *2 * [(residual.shape[1] - features.shape[1]) // 2])
        features = (residual + functional.pad(features[..., ::stride, ::stride], padding)).relu()
    expected = features.mean((2, 3)) @ tensors["linear.weight"].T + tensors["linear.bias"]
    logits = predict(load_resnet(resnet_tensors(depth), tmp_path, model), photographs(32))
    assert np.abs(logits[0] - logits[1]).max() > 0.01
    np.testing.assert_allclose(logits, expected, atol=1e-3, rtol=0)


@pytest.mark.slow
def test_a_pickle_cannot_run_code(tmp_path):
    import torch

    class Payload:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    torch.save({"conv1.weight": Payload()}, tmp_path / "bad.pth")
    with pytest.raises(ValueError, match="plain tensors"):
        querax_models.load("resnet18", tmp_path / "bad.pth")
    assert not (tmp_path / "ran").exists()
