"""Runs the tables that need PyTorch, Foolbox or ART, on a ResNet-20 with random weights."""

import argparse
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import toys
from benchmarks import speed
from benchmarks.workload import Workload
from querax_models.layers import IMAGENET

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    import safetensors.torch
    import torch

    from benchmarks import originals

    data = tmp_path_factory.mktemp("data")
    for folder in ("cifar10_test", "weights"):
        (data / folder).mkdir()
    # The images are nearly alike, and the classes' boundaries will run between them.
    random = np.random.default_rng(0)
    pixels = np.uint8(
        random.integers(250, size=(32, 32, 3)) + random.integers(3, size=(4, 32, 32, 3))
    )
    for index, image in enumerate(pixels):
        Image.fromarray(image).save(Path(data, "cifar10_test", f"{index}.png"))
    torch.manual_seed(0)
    torch.set_num_threads(1)  # Threads only slow down batches this small.
    network = originals._resnet20().requires_grad_(False)
    normalised = np.float32((pixels / 255 - IMAGENET.mean) / IMAGENET.deviation)
    network.linear.bias -= network.eval()(originals.to_tensor(normalised).cpu()).mean(dim=0)
    safetensors.torch.save_file(network.state_dict(), data / "weights/cifar10_resnet20.safetensors")
    options = dict.fromkeys(["images", "image_size", "width", "batch_size"])
    options |= {"seconds": 0.05, "budget": 100}
    return Workload(argparse.Namespace(data=data, **options), "cifar10_resnet20", 2)


def test_the_original_is_the_same_network_as_the_port(load):
    from benchmarks import originals

    theirs = originals.Original(load)(originals.to_tensor(load.images)).cpu().numpy()
    np.testing.assert_allclose(theirs, load.forward(load.images), atol=1e-4)
    row = originals.port(load)
    assert row["Ratio"] == row["querax, per second"] / row["PyTorch, per second"] > 0


@pytest.mark.parametrize("peer", ["Pointwise", "HopSkipJump", "Square", "SimBA"])
def test_each_peer_is_checked_and_raced(load, peer):
    pytest.importorskip("foolbox", reason="needs the peers extra")
    from benchmarks import peers

    checked, raced = peers.check(load, peer), peers.race(load, peer)
    assert int(checked["We solve"]) > 0
    assert int(checked["They solve"]) > 0
    assert raced["Solved"] > 0
    # HopSkipJump's nine steps take some 2,000 queries, which our 100 cannot match.
    assert np.isinf(raced["Our queries"]) == (peer == "HopSkipJump")
    assert raced["Our time / its"].startswith("over") == (peer == "HopSkipJump")


def test_the_incremental_interface_is_timed(load):
    assert speed.throughput(load, "gsbak", "incremental")["Queries"] == 2 * 100


def test_every_way_to_call_a_model_is_timed_without_its_weights(tmp_path, monkeypatch, capsys):
    import torch

    from benchmarks import against_pytorch
    from benchmarks.__main__ import main

    # The real ones would take minutes to compile.
    monkeypatch.setattr(torch, "compile", lambda module: module)
    monkeypatch.setattr(against_pytorch, "AdaptiveGSBAK", toys.RandomWalk)
    sizes = "--model=cifar10_resnet20", "--limit=1", "--budget=3"
    main(["against_pytorch", f"--data={tmp_path}", "--seconds=0.01", *sizes])
    printed = capsys.readouterr()
    rates = [row.split("|")[2] for row in printed.out.splitlines()[2:]]
    assert len(rates) == 11
    assert all(float(rate.replace(",", "")) > 0 for rate in rates)
    assert "random weights" in printed.err
