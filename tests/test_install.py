"""The installed package works away from the checkout, with the newest and the oldest libraries."""

import os
import re
import shutil
import subprocess
import sysconfig
import tomllib
from pathlib import Path

import pytest
from PIL import Image

import commands
import graphs
import toys

ROOT = Path(__file__).parents[1]
UV = shutil.which("uv", path=sysconfig.get_path("scripts"))

pytestmark = pytest.mark.slow


def run(*command, cwd):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


def install(folder, python, *arguments):
    """Makes the environment `env`. uv finds each Python on the PATH, or downloads it."""
    run(UV, "venv", f"--python={python}", "env", cwd=folder)
    run(UV, "pip", "install", "--python=env", *arguments, cwd=folder)
    (packages,) = folder.glob("env/lib/*/site-packages")
    installed = {path.name for path in packages.iterdir()}
    assert not installed & {"models", "experiments", "tests", "benchmarks"}
    assert ("torch" in installed) == ("--extra=torch" in arguments)
    assert (packages / "querax_experiments/report/page.html").exists()
    return installed


def querax(folder, *arguments):
    return run(folder / "env/bin/querax", *arguments, cwd=folder)


def assert_the_demo_runs(folder, *flags):
    assert "sparseevo_table5" in querax(folder, "experiment").stdout
    demo = querax(folder, "demo", *flags)
    assert "changed" in demo.stdout
    assert Image.open(folder / "querax-demo.png").width > 1000
    return demo


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    """The last commit, with its wheel in `dist`."""
    folder = tmp_path_factory.mktemp("clone")
    run("git", "clone", ROOT, ".", cwd=folder)
    run(UV, "build", cwd=folder)
    return folder


@pytest.mark.parametrize(("python", "source"), [("3.14", "git"), ("3.15", "wheel")])
def test_the_newest_libraries(python, source, clone, tmp_path):
    (wheel,) = clone.glob("dist/*.whl")
    install(tmp_path, python, wheel if source == "wheel" else f"git+{ROOT.as_uri()}")
    demo = assert_the_demo_runs(tmp_path)
    assert "L2 distance" in demo.stdout
    assert "Deprecat" not in demo.stderr


def install_the_oldest(clone, folder, extra):
    # Only with the project's file do our dependencies count as direct ones.
    options = ["--resolution=lowest-direct", "-r", clone / "pyproject.toml", f"--extra={extra}"]
    installed = install(folder, "3.14", *options, *clone.glob("dist/*.whl"))
    project = tomllib.loads((clone / "pyproject.toml").read_text())["project"]
    for requirement in project["dependencies"] + project["optional-dependencies"][extra]:
        name, floor = re.match(r"(.+)>=([\d.]+)", requirement).groups()
        record = rf"{name.replace('-', '_')}-{floor}(\.0)*\.dist-info"
        assert any(re.fullmatch(record, entry, re.IGNORECASE) for entry in installed), requirement


def test_the_oldest_pytorch_libraries_that_we_declare(clone, tmp_path):
    install_the_oldest(clone, tmp_path, "torch")
    (tmp_path / "photos").mkdir()
    Image.fromarray((toys.pictures(1)[0] * 255).astype("uint8")).save(tmp_path / "photos/a.png")
    for index, model in enumerate(["timm/mobilenetv3_small_100.lamb_in1k", "microsoft/resnet-50"]):
        flags = "--images=photos", "--attack=square", "--budget=3", "--nocheck"
        done = querax(tmp_path, "attack", f"--model={model}", f"--out=run{index}", *flags)
        assert "1/1" in done.stdout


def test_the_oldest_tensorflow_datasets_that_we_declare(clone, tmp_path):
    install_the_oldest(clone, tmp_path, "tfds")
    run(UV, "pip", "install", "--python=env", "chex", "hypothesis", "pytest-xdist", cwd=tmp_path)
    tests = clone / "tests/experiments/test_tfds.py"
    run(tmp_path / "env/bin/pytest", "-m", "slow", tests, cwd=tmp_path)


def test_the_oldest_libraries_that_we_declare(clone, tmp_path):
    install_the_oldest(clone, tmp_path, "onnx")
    assert_the_demo_runs(tmp_path, "--budget=100")

    # These commands use the libraries that the demo does not.
    for name, image in zip(("cat", "dog"), toys.pictures(2), strict=True):
        (tmp_path / "images" / name).mkdir(parents=True)
        Image.fromarray((image * 255).astype("uint8")).save(tmp_path / "images" / name / "a.png")
    graphs.write_linear(tmp_path / "model.onnx", toys.weights(), side=8)
    flags = "--model=model.onnx", "--attack=square"
    querax(tmp_path, *commands.attack_command("images", "run", *flags))
    querax(tmp_path, "report", "run")
    flags = "--model=cifar10_resnet20", "--epochs=1", "--batch_size=2"
    querax(tmp_path, "train", *flags, "--images=images", "--out=trained.safetensors")
