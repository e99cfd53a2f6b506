"""The installed package works away from the checkout."""

import os
import shutil
import subprocess
import sysconfig
from pathlib import Path

import pytest
from PIL import Image

ROOT = Path(__file__).parents[1]


def run(*command, cwd):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
@pytest.mark.parametrize("version", ["3.11", "3.12"])
def test_the_demo_runs_from_an_installed_package(version, source, tmp_path):
    """Installs the last commit. uv finds each Python on the PATH, or downloads it."""
    uv = shutil.which("uv", path=sysconfig.get_path("scripts"))
    package = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        run("git", "clone", ROOT, "clone", cwd=tmp_path)
        run(uv, "build", "clone", "--out-dir=dist", cwd=tmp_path)
        shutil.rmtree(tmp_path / "clone")
        (package,) = tmp_path.glob("dist/*.whl")
    run(uv, "venv", f"--python={version}", "env", cwd=tmp_path)
    run(uv, "pip", "install", "--python=env", package, cwd=tmp_path)
    installed = {path.name for path in tmp_path.glob("env/lib/*/site-packages/*")}
    assert not installed & {"models", "experiments", "tests", "benchmarks", "torch"}
    assert list(tmp_path.glob("env/lib/*/site-packages/querax_experiments/report/page.html"))
    assert "sparseevo_table5" in run(tmp_path / "env/bin/querax", "experiment", cwd=tmp_path).stdout

    demo = run(tmp_path / "env/bin/querax", "demo", cwd=tmp_path)
    assert "L2 distance" in demo.stdout
    assert "changed" in demo.stdout
    assert "Deprecat" not in demo.stderr
    assert Image.open(tmp_path / "querax-demo.png").width > 1000
