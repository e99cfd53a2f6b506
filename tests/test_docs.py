"""Runs the examples in the manual."""

import base64
import email.utils
import http.server
import io
import json
import re
import shlex
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pytest
from matplotlib import cbook
from PIL import Image

import commands
import graphs
import servers
import toys
from querax_experiments import cli

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "DESIGN.md", *sorted(ROOT.glob("docs/*.md"))]
WEIGHTS = (np.random.default_rng(0).normal(size=(32 * 32 * 3, 2)) / 10).astype(np.float32)


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    photograph = Image.open(cbook.get_sample_data("grace_hopper.jpg", asfileobj=False))
    for name in ("goldfish/a.jpg", "tabby/a.jpg"):
        Path("photos", name).parent.mkdir(parents=True)
        photograph.save(Path("photos", name))
    photograph.rotate(10).save("photos/b.jpg")


def follow(page, heading=None, budget=400):
    """Saves the blocks that begin with a file name, and runs the others. Returns exit statuses."""
    text = (ROOT / "docs" / page).read_text(encoding="utf-8")
    if heading:
        text = text.split(f"\n## {heading}\n")[1].split("\n## ")[0]
    blocks, names, statuses = re.findall(r"```(python|sh)\n(.*?)```", text, re.DOTALL), {}, []
    assert blocks
    for language, code in blocks:
        if language == "sh":
            for _, *arguments in map(shlex.split, code.splitlines()):
                statuses.append(
                    cli.main(arguments + [f"--budget={budget}"] * (arguments[0] == "attack"))
                )
        elif file := re.match(r"# (\w+\.py)\n", code):
            Path(file[1]).write_text(code, encoding="utf-8")
        else:
            exec(compile(code, page, "exec"), names)
    return statuses


def assert_fooled(run):
    rows = commands.read_run(run)
    assert "budget_spent" in set(rows.status[rows.found == "True"])
    assert commands.verify(run) == 0


@pytest.mark.parametrize(
    "page",
    [
        "step-functions.md",
        "new-attack.md",
        pytest.param("defended.md", marks=pytest.mark.slow),
    ],
)
@pytest.mark.filterwarnings("ignore:the model is random")
def test_the_examples_run(page):
    assert not any(follow(page))


@pytest.mark.parametrize(
    "heading",
    ["A JAX model", "On the command line", pytest.param("A model by name", marks=pytest.mark.slow)],
)
def test_the_examples_of_own_models_run(heading):
    assert not any(follow("own-model.md", heading, budget=20 if "name" in heading else 400))


def test_a_run_is_read_with_pandas_and_numpy(capsys):
    assert commands.attack(commands.write_images(Path("images"), 4), "runs/first") == 0
    follow("run-format.md")
    assert capsys.readouterr().out.count(".png") == 4


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8").lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings]


class Service(http.server.BaseHTTPRequestHandler):
    """A classifier of PNG files. It gives the server's `refusals`, by the request's number."""

    def do_POST(self):
        server, body = self.server, self.rfile.read(int(self.headers["Content-Length"]))
        with server.arrival:
            status, retry_after = server.refusals.get(server.requests, (200, None))
            server.requests += 1
            # Until two requests have overlapped, each lingers to let another arrive.
            server.overlapped |= server.lingering
            server.lingering = True
            server.arrival.notify_all()
            server.arrival.wait_for(lambda: server.overlapped, timeout=0.02)
            server.lingering = False
        files = (io.BytesIO(base64.b64decode(text)) for text in json.loads(body)["images"])
        images = np.stack([Image.open(file, formats=["PNG"]) for file in files])
        scores = toys.softmax((images.reshape(len(images), -1) / 255 - 0.5) @ WEIGHTS)
        self.send_response(status)
        if retry_after:
            self.send_header("Retry-After", retry_after)
        self.end_headers()
        self.wfile.write(json.dumps({"probabilities": scores.tolist()}).encode())


def test_the_http_recipe_waits_when_refused_and_resumes_after_an_outage(monkeypatch, capsys):
    waits, in_an_hour = [], email.utils.formatdate(time.time() + 3600, usegmt=True)
    monkeypatch.setattr(time, "sleep", waits.append)
    with servers.serving(Service, monkeypatch) as server:
        monkeypatch.setenv("MODEL_URL", server.url)
        server.arrival, server.requests = threading.Condition(), 0
        server.lingering = server.overlapped = False
        server.refusals = {0: (429, "7"), 1: (503, in_an_hour), 2: (503, None), 60: (500, None)}
        assert follow("host-models.md", "A service") == [1]
        assert "500" in capsys.readouterr().err
        assert waits == [7, pytest.approx(3600, rel=0.5), 4]
        assert follow("host-models.md", "A service") == [0]
        assert_fooled("runs/http")
    assert server.overlapped
    assert list(Path("runs/http").glob("*/*/*.png"))


@pytest.mark.slow
def test_the_pytorch_recipe_agrees_with_our_port():
    assert follow("host-models.md", "PyTorch", budget=300) == [0]
    assert_fooled("runs/torch")
    assert cli.main(["verify", "runs/torch", "--model=resnet18"]) == 0


@pytest.mark.slow
def test_the_onnx_recipe():
    graphs.write_linear("model.onnx", WEIGHTS, side=32)
    assert follow("host-models.md", "ONNX Runtime") == [0]
    assert_fooled("runs/onnx")


@pytest.mark.slow
@pytest.mark.parametrize("page", ["quick-start.md", "running.md", "experiments.md"])
def test_the_examples_on_resnet18_run(page):
    assert not any(follow(page, budget=10))
