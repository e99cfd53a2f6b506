"""`--attack=package.module:Class` runs an attack from the working directory."""

import json
import sys
from pathlib import Path

import pytest

import commands
from commands import assert_same_run, read_run
from querax_experiments import cli

MODULE = """
import dataclasses
import os

import jax
import jax.numpy as jnp

import querax
import toys


@dataclasses.dataclass(frozen=True)
class Noise(querax.Attack):
    scale: float = 0.25
    note: tuple = ("any", "JSON")

    norm = "l2"
    needs_scores = False

    def init(self, task):
        return jnp.zeros(())

    def ask(self, search, task):
        return task.source + self.scale * jax.random.normal(task.key, task.source.shape)

    def tell(self, search, task, query, answer):
        return search

    def diagnostics(self, search):
        return {"queries": search, "unknown": jnp.float32(jnp.nan)}


@dataclasses.dataclass(frozen=True)
class Downhill(Noise):
    surrogate: object = None

    def ask(self, search, task):
        lead = lambda logits: jnp.diff(jax.lax.top_k(logits, 2)[0])[0]
        return task.source + self.surrogate[-1].gradient(lead, task.source)


def hidden_weights():
    weights = toys.weights(seed=int(os.environ.get("SEED", 1)))
    return lambda images: (images - 0.5).reshape(len(images), -1) @ weights


@dataclasses.dataclass(frozen=True)
class Unfinished(querax.Attack):
    pass
"""


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    commands.write_images(Path("images"), 4)
    Path("mine").mkdir()
    Path("mine/attacks.py").write_text(MODULE)
    Path("mine/broken.py").write_text("def (")
    yield
    forget_the_module()


def forget_the_module():
    for name in ("mine", "mine.attacks"):
        sys.modules.pop(name, None)


def attack(out, text, *flags):
    return commands.attack("images", out, f"--attack={text}", "--budget=30", *flags)


def test_it_runs_with_its_settings_and_is_not_imported_for_reading(capsys):
    assert attack("run", "mine.attacks:Noise:scale=0,mine.attacks:Noise") == 0
    assert read_run("run").found.tolist() == ["False"] * 4 + ["True"] * 4
    assert set(read_run("run").queries) == {"30"}
    first, _ = json.loads(Path("run/run.json").read_text())["jobs"]
    assert first["attack_settings"] == {"scale": 0, "note": ["any", "JSON"]}
    forget_the_module()
    assert cli.main(["report", "run"]) == commands.verify("run") == 0
    assert "4 of 4 successes hold" in capsys.readouterr().out
    assert "mine" not in sys.modules


def test_a_run_keeps_the_defaults_that_it_began_with():
    assert attack("whole", "mine.attacks:Noise", "--budget=60") == 0
    assert attack("run", "mine.attacks:Noise") == 0
    Path("mine/attacks.py").write_text(MODULE.replace("0.25", "0.01"))
    forget_the_module()
    assert attack("run", "mine.attacks:Noise", "--budget=60") == 0
    assert_same_run("whole", "run")


def test_surrogates_reach_the_attacks_that_take_them_and_are_recorded(monkeypatch, capsys):
    attacks = "mine.attacks:Downhill,mine.attacks:Noise"
    names = ["commands:other_model", "mine.attacks:hidden_weights"]
    flags = f"--surrogate={','.join(names)}", "--model_name=The toy"
    assert attack("run", attacks, *flags) == 0
    assert f"Downhill uses surrogates: {', '.join(names)}." in capsys.readouterr().out
    # The last surrogate equals the model, so the first step after the source succeeds.
    assert [history[0][0] for history in read_run("run").history[:4]] == [2] * 4
    manifest = json.loads(Path("run/run.json").read_text())
    assert [job["surrogates"] for job in manifest["jobs"]] == [names, []]
    assert manifest["model_name"] == "The toy"

    before = commands.contents("run")
    assert attack("run", attacks, *flags) == 0
    for others in ("", names[1], f"toys:jax_model,{names[1]}"):
        assert attack("run", attacks, f"--surrogate={others}") == 1
        assert "(other surrogate)" in capsys.readouterr().err
    monkeypatch.setenv("SEED", "2")
    assert attack("run", attacks, *flags) == 1
    assert "hidden_weights gave other outputs" in capsys.readouterr().err
    assert commands.contents("run") == before
    forget_the_module()
    assert commands.verify("run") == 0
    assert "mine" not in sys.modules


@pytest.mark.parametrize(
    ("text", "surrogate", "cause"),
    [
        ("gsbak", "toys:jax_model", "needs an attack that takes one"),
        ("mine.attacks:Downhill:surrogate=resnet18", "", "with --surrogate"),
        ("mine.attacks:Downhill", "toys:host_model", "must be a JAX model"),
        ("mine.attacks:Downhill", "resnet19", "choose from"),
        ("mine.attacks:Downhill", "cifar10_resnet20=absent.pt", "no weights file at absent.pt"),
    ],
)
def test_a_wrong_surrogate_ends_in_one_line(text, surrogate, cause, capsys):
    assert attack("run", text, f"--surrogate={surrogate}") != 0
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("absent:Noise", "No module named 'absent'"),
        ("mine.attacks:Absent", "no attribute 'Absent'"),
        ("mine.broken:Noise", "SyntaxError"),
        ("mine.attacks", "package.module:Class"),
        ("mine.attacks:jax", "not a subclass of querax.Attack"),
        ("pathlib:Path", "not a subclass of querax.Attack"),
        ("mine.attacks:Unfinished", "abstract"),
        ("mine.attacks:Noise:size=1", "no setting 'size'"),
        ("mine.attacks:Noise:note=1j", "cannot store Noise's note as JSON"),
        ("mine.attacks:Noise:scale=1e999", "cannot store Noise's scale as JSON"),
        ("mine.attacks:Noise:scale=1,mine.attacks:Noise:scale=-1", "share a folder"),
    ],
)
def test_a_mistake_ends_in_one_line_before_the_run(text, cause, capsys):
    assert attack("run", text) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line
    assert not Path("run/run.json").exists()
