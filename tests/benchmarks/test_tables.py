"""Runs each table once, on the toy classifier and a few images of 8x8 pixels."""

import concurrent.futures
import json
import subprocess
import sys
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
from PIL import Image

import commands
import querax
import toys
from benchmarks import data, imprecise, runs, speed
from benchmarks.__main__ import main

ROOT = Path(__file__).parents[2]
MODEL, SIMBA = "toys:exact", "simba:step_size=0.05"
PICTURES = toys.pictures(6)
LABELS = toys.ranking(PICTURES)[:, 0].tolist()


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(commands.TESTS), prepend=":")
    commands.write_images(Path("images"), len(PICTURES))
    Path("reference").mkdir()


@pytest.fixture
def measure(capsys, monkeypatch):
    """Returns a table's rows. Timings share this process, which spares them its start-up."""
    threads = concurrent.futures.ThreadPoolExecutor
    monkeypatch.setattr(speed, "ProcessPoolExecutor", lambda *_: threads(1))

    def measure(*arguments):
        capsys.readouterr()
        main(["--images=images", "--image_size=8", "--reference=reference", *arguments])
        return read_table(capsys.readouterr().out)

    return measure


def read_table(text):
    heading, _, *rows = (line[2:-2].split(" | ") for line in text.strip().splitlines())
    return [dict(zip(heading, row, strict=True)) for row in rows]


def write_suite(attack, goal, distance, **fields):
    """Saves made-up results for three images, each aimed at the last image of another class."""
    cases = []
    for index, label in enumerate(LABELS[:3]):
        start = max(other for other in range(len(LABELS)) if LABELS[other] != label)
        case = {"image": f"{index}.png", "label": label, "targets": None, "distance": distance}
        if goal == "targeted":
            case["targets"] = [LABELS[start]]
            case |= {"start": f"{start}.png"} if attack == "sparseevo" else {}
        cases.append(case)
    suite = {"attack": attack, "model": MODEL, "goal": goal, "k": 1, "queries": [100, 200]}
    content = json.dumps(suite | fields | {"cases": cases})
    Path(f"reference/{attack}_{goal}.json").write_text(content)
    return cases


def stored(seed="*"):
    return commands.read_run(*Path("runs/benchmarks").glob(f"*/*/seed{seed}"))


def geometric_mean(rows):
    return np.exp(np.log(rows.distance.astype(float)).mean())


def test_ratios_run_the_authors_cases_and_can_be_reported(measure):
    cases = write_suite("sparseevo", "targeted", [64, 2])
    early, late = measure("ratios", "--seeds=2")
    assert (early["Baseline solves"], early["Distance ratio"]) == ("0", "-")
    assert (late["Images x seeds"], late["Solved"], late["Baseline solves"]) == ("3 x 2", "3", "3")
    assert late["Distance ratio"].startswith(f"{geometric_mean(stored()) / 2:.2f} [")
    assert list(stored(0).history) != list(stored(1).history)
    used = {Path(r.image).name: (r.targets, Path(r.start).name) for r in stored(1).itertuples()}
    assert used == {case["image"]: (str(case["targets"][0]), case["start"]) for case in cases}
    assert commands.verify(next(Path("runs").glob("*/*/*/seed0"))) == 0


def test_savings_are_written_to_the_page_and_not_measured_twice(measure):
    cases = write_suite("gsbak", "targeted", [None, 100.0], reduction_factor=1)
    page = Path("page.md")
    page.write_text("Before\n<!-- table: it -->\nold\n<!-- end of table -->\nAfter")
    arguments = "savings", f"--attack={SIMBA}"
    (row,) = measure(*arguments, "--write=page.md#it")
    # Any success beats a distance of 100, so we match them with our last first success.
    needed = max(history[0][0] for history in stored().history)
    assert row["Queries to match"] == f"{needed:.0f}"
    assert row["Saving"].startswith(f"{200 / needed:.1f}x [")
    used = {Path(run.image).name: [int(run.targets)] for run in stored().itertuples()}
    assert used == {case["image"]: case["targets"] for case in cases}
    first, _, *table, _, last = page.read_text().splitlines()
    assert (first, read_table("\n".join(table)), last) == ("Before", [row], "After")

    times = {file: file.stat().st_mtime_ns for file in Path("runs").rglob("rows.csv")}
    assert measure(*arguments) == [row]
    assert {file: file.stat().st_mtime_ns for file in Path("runs").rglob("rows.csv")} == times


def test_savings_on_any_model_give_each_attack_its_own_flags(measure):
    names = f"--class_names={','.join(commands.CLASS_NAMES)}"
    attacks = f"--baseline={SIMBA}", f"--attack={SIMBA}", f"--attack={SIMBA} --budget=2"
    same, brief = measure(
        "savings", f"--model={MODEL}", "--limit=3", "--budget=300", names, *attacks
    )
    assert (same["Distance ratio"], same["Solved"]) == ("1.00 [1.00, 1.00]", "3")
    assert (brief["Queries"], brief["Baseline's queries"], brief["Solved"]) == ("2", "300", "0")
    assert brief["Saving"].startswith("under 150.0x")


def test_reach_counts_the_queries_to_a_bound_and_a_failure_as_the_budget(measure):
    flags = f"--model={MODEL}", f"--class_names={','.join(commands.CLASS_NAMES)}", "--limit=3"
    flags += "--budget=200", "--attack=square:radius=BOUND"
    (wide,) = measure("reach", *flags, "--bound=3")
    rows = stored()
    assert (wide["Within it"], list(rows.found)) == ("3", ["True"] * 3)
    assert float(wide["Mean queries"]) == pytest.approx(rows.queries.astype(int).mean(), rel=0.01)
    (narrow,) = measure("reach", *flags, "--bound=0.001")
    assert (narrow["Within it"], narrow["Mean queries"]) == ("0", "200")


def test_a_timing_gives_an_attack_the_surrogates_that_follow_it():
    assert len(data.load_attack(f"gfcs --surrogate={MODEL},{MODEL}").surrogate) == 2
    assert data.load_attack("adaptive_gsbak").surrogate == ()
    with pytest.raises(ValueError, match="not --budget"):
        data.load_attack("adaptive_gsbak --budget=5")


def test_the_comparison_has_medians_and_draws_them(measure):
    write_suite("sparseevo", "targeted", [64, 2])
    (row,) = measure("comparison", "--attack=sparseevo", "--figure=figure.png")
    assert row["Distance"] == "L0"
    assert row["Targeted, 200"] == f"{stored().distance.astype(float).median():g} (3)"
    # The curve is the only thing in colour, and it crosses the panel.
    pixels = np.asarray(Image.open("figure.png").convert("RGB")).astype(int)
    assert (np.ptp(pixels, axis=2) > 100).any(axis=0).sum() > 200


def test_other_code_gets_another_folder(monkeypatch):
    monkeypatch.syspath_prepend(Path.cwd())
    Path("my_attack.py").write_text("STEP = 1")
    flags = ["--attack=my_attack:Mine"]
    before = runs.code_hash(flags)
    runs._sources.cache_clear()
    assert runs.code_hash(flags) == before
    Path("my_attack.py").write_text("STEP = 2")
    runs._sources.cache_clear()
    assert runs.code_hash(flags) != before
    assert Path(querax.goals.__file__).read_bytes() in runs._sources("querax")


def test_mistakes_are_named_before_anything_runs(measure):
    write_suite("sparseevo", "targeted", [64, 2])
    Path("page.md").write_text("No markers")
    for arguments, message in [
        (["--write=page.md#it"], "has no <!-- table: it -->"),
        (["--suites=other"], "matches 'other'"),
        (["--images=elsewhere"], "has 0.png"),
        ([f"--model={MODEL}"], "needs --attack and --baseline"),
    ]:
        with pytest.raises(ValueError, match=message):
            measure("ratios", *arguments)
    assert not Path("runs").exists()


def float_model():
    weights = jnp.asarray(toys.weights(), float) / 7
    return querax.JaxModel(lambda w, images: images.reshape(len(images), -1) @ w, weights)


def test_the_imprecise_models_round(monkeypatch):
    monkeypatch.setenv("QUERAX_EXACT_MODEL", f"{__name__}:float_model")
    exact, images = float_model(), jnp.asarray(PICTURES)
    assert imprecise.bfloat16()(images).dtype == jnp.bfloat16
    np.testing.assert_allclose(imprecise.rounded_logits()(images), exact(images).round(2))
    np.testing.assert_allclose(imprecise.rounded_input()(images + 1e-3), exact(images), atol=1e-4)


@pytest.mark.parametrize(
    "interface", ["run", "step", "host", pytest.param("command", marks=pytest.mark.slow)]
)
def test_throughput_counts_the_queries_of_each_interface(measure, interface):
    flags = f"--model={MODEL}", "--attack=pointwise", "--limit=3", "--budget=10", "--seconds=0.01"
    (row,) = measure("throughput", *flags, f"--interface={interface}")
    assert int(row["Queries"]) == 3 * (10 - 2 * (interface == "command"))
    assert float(row["Bare, per second"].replace(",", "")) > 0


def test_own_work_counts_the_kernels_that_run(measure):
    flags = f"--model={MODEL}", "--attack=pointwise", "--limit=2", "--budget=10", "--seconds=0.01"
    (row,) = measure("own_work", *flags)
    assert row["Steps"] == "10"
    assert float(row["Kernels in a step"].replace(",", "")) > 5
    assert float(row["Memory, in batches"]) > 1


def test_calls_are_counted_in_a_process_of_their_own():
    flags = f"--model={MODEL}", f"--attack={SIMBA}", "--limit=1", "--budget=10", "--image_size=8"
    command = [sys.executable, "-m", "benchmarks", "calls", f"--images={Path.cwd()}/images"]
    (row,) = read_table(subprocess.check_output([*command, *flags], cwd=ROOT, text=True))
    assert (row["Host queries"], row["Host rows"]) == ("10", "10")
    assert 1 <= int(row["Host calls"]) <= 10
    assert float(row["JAX rows / query"]) >= 1
