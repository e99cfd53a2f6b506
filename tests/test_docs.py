"""Runs the examples in the manual."""

import http.server
import json
import re
import shlex
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
from matplotlib import cbook
from PIL import Image

import commands
import querax_models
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
        "own-model.md",
        "step-functions.md",
        "new-attack.md",
        pytest.param("defended.md", marks=pytest.mark.slow),
    ],
)
@pytest.mark.filterwarnings("ignore:the model is random")
def test_the_examples_run(page):
    assert not any(follow(page))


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


def test_the_http_recipe_resumes_after_an_outage(monkeypatch, capsys):
    requests = []

    class Service(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            images = np.array(
                json.loads(self.rfile.read(int(self.headers["Content-Length"])))["images"]
            )
            requests.append(len(images))
            if len(requests) == 40:
                self.send_error(503)
                return
            scores = toys.softmax((images.reshape(len(images), -1) / 255 - 0.5) @ WEIGHTS)
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps({"probabilities": scores.tolist()}).encode())

        def log_message(self, *_):
            pass

    with http.server.HTTPServer(("127.0.0.1", 0), Service) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("MODEL_URL", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        try:
            assert follow("host-models.md", "A service") == [1]
            assert "503" in capsys.readouterr().err
            assert follow("host-models.md", "A service") == [0]
            assert_fooled("runs/http")
        finally:
            server.shutdown()
    assert list(Path("runs/http").glob("*/*/*.png"))


@pytest.mark.slow
def test_the_pytorch_recipe_agrees_with_our_port():
    Path("classes.txt").write_text("\n".join(querax_models.card("resnet18").class_names))
    assert follow("host-models.md", "PyTorch", budget=300) == [0]
    assert_fooled("runs/torch")
    assert cli.main(["verify", "runs/torch", "--model=resnet18"]) == 0


@pytest.mark.slow
def test_the_onnx_recipe():
    import onnx
    import onnx.parser

    model = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["": 17]>
        linear (float[B, 3, 32, 32] images) => (float[B, 2] logits) {
            flat = Flatten(images)
            logits = MatMul(flat, weights)
        }""")
    model.graph.initializer.append(onnx.numpy_helper.from_array(WEIGHTS, "weights"))
    onnx.save(model, "model.onnx")
    assert follow("host-models.md", "ONNX Runtime") == [0]
    assert_fooled("runs/onnx")


@pytest.mark.slow
@pytest.mark.parametrize("page", ["quick-start.md", "running.md", "experiments.md"])
def test_the_examples_on_resnet18_run(page):
    assert not any(follow(page, budget=10))
