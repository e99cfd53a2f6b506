"""Runs of earlier releases open whole. Each has a finished group, and a checkpoint in the next."""

import json
import shutil

import numpy as np
import pytest

import commands
import querax
from commands import assert_continues, contents, read_run, rows_sent
from querax_experiments import cli
from querax_experiments.runs import format1
from querax_experiments.runs.store import Part

STORED = commands.TESTS / "stored"
NAMES = ["adaptive_gsbak", "adaptive_sparseevo", "gsbak", "sparseevo"]
RUNS = [f"version1/{name}" for name in NAMES] + ["version2/gsbak", "version2/sparseevo"]


def copy(name, tmp_path):
    return shutil.copytree(STORED / name, tmp_path / name)


def attack(run, *flags):
    own = "--model=commands:model", f"--attack={run.name}", "--batch_size=1"
    return commands.attack(STORED / "version1/images", run, *own, *flags)


def read_checkpoint(run):
    with np.load(next(run.glob("*/*.checkpoint.npz"))) as arrays:
        return dict(arrays)


@pytest.mark.parametrize("name", RUNS)
def test_a_stored_run_reports_resumes_and_continues(name, tmp_path, capsys):
    run = copy(name, tmp_path)
    finished, checkpoint = read_run(run), read_checkpoint(run)
    (count,) = checkpoint.get("queries", checkpoint.get("state.task.queries"))
    history = np.column_stack([checkpoint["history.queries"], checkpoint["history.distance"]])
    assert commands.verify(run) == cli.main(["report", str(run), "--gallery=1"]) == 0
    assert "1 of 1 successes hold" in capsys.readouterr().out

    with rows_sent() as rows:
        assert attack(run) == 0
    resumed = read_run(run)
    # Beside the queries that were left, the model labels the first image and the result.
    assert sum(rows) == 200 - count + 2
    assert resumed.iloc[:1].equals(finished)
    np.testing.assert_allclose([e for e in resumed.history[1] if e[0] <= count], history, 1e-6)

    with rows_sent() as rows:
        assert attack(run, "--budget=300") == 0
    assert sum(rows) == 2 * 100 + 3
    assert_continues(resumed, read_run(run), 300)
    assert json.loads((run / "run.json").read_text())["format_version"] == 2
    assert commands.verify(run) == 0
    assert "2 of 2 successes hold" in capsys.readouterr().out


def test_a_search_of_format_1_goes_on_if_its_attack_has_not_changed(tmp_path):
    run = copy("version1/gsbak", tmp_path)
    assert attack(run) == 0
    rows = read_run(run)
    assert rows.first_boundary_queries.tolist() == ["80", "80"]
    assert int(rows.boundary_points[1]) > 2


def test_stored_diagnostics_stay_with_images_that_have_stopped(tmp_path):
    run = copy("version1/gsbak", tmp_path)
    stalled = {"state.status": np.array([querax.Status.STALLED])}
    np.savez(next(run.glob("*/*.checkpoint.npz")), **read_checkpoint(run) | stalled)
    (table,) = run.glob("*/*/rows.csv")
    stored = Part(table.parent).load_checkpoint()
    assert stored["diagnostics.first_boundary_distance"] == pytest.approx([1.3877369])
    assert attack(run) == 0
    rows = read_run(run)
    assert rows.first_boundary_queries.tolist() == ["80", "80"]
    assert rows.boundary_points.tolist() == ["3", "2"]


@pytest.mark.parametrize("prefix", ["state.search.", "state.search.inner."])
def test_the_diagnostics_of_every_attack_are_found(prefix):
    own = {"iterate_pixels": np.array([7]), "pixels_at": np.arange(8)[None], "phase": np.array([1])}
    arrays = read_checkpoint(STORED / "version1/sparseevo")
    migrated = format1.checkpoint(arrays | {prefix + name: rows for name, rows in own.items()})
    found = {n: rows.tolist() for n, rows in migrated.items() if n.startswith("diagnostics.")}
    assert len(found) == 9
    assert (
        found["diagnostics.iterate_pixels"] == found["diagnostics.iterate_pixels_at_20000"] == [7]
    )


def test_a_checkpoint_that_is_older_than_its_results_is_passed_over(tmp_path):
    """Format 1 left one if it was killed just after storing the results."""
    run = copy("version1/gsbak", tmp_path)
    part = Part(next(run.glob("*/*0")))
    next(run.glob("*/*.checkpoint.npz")).rename(part.checkpoint)
    assert part.load_checkpoint()["queries"].tolist() == [200]


def test_a_finished_run_of_format_1_takes_its_command_and_stays_as_it_is(tmp_path):
    """Format 1 cut the batch size to the number of images."""
    run = copy("version1/sparseevo", tmp_path)
    assert attack(run) == 0
    manifest = json.loads((STORED / "version1/sparseevo/run.json").read_text())
    (run / "run.json").write_text(json.dumps(manifest | {"batch_size": 2, "group_size": 1}))
    before = contents(run)
    assert attack(run, "--batch_size=64") == 0
    assert contents(run) == before


def test_a_run_outlasts_new_renamed_and_removed_settings(tmp_path):
    run = copy("version1/gsbak", tmp_path)
    manifest = json.loads((run / "run.json").read_text())
    settings = manifest["jobs"][0]["attack_settings"]
    settings["old_name"] = settings.pop("base_probes")
    (run / "run.json").write_text(json.dumps(manifest))
    assert attack(run) == 0
    assert len(read_run(run)) == 2


def test_a_later_format_is_refused(tmp_path, capsys):
    (tmp_path / "run.json").write_text('{"format_version": 99}')
    assert cli.main(["report", str(tmp_path)]) == 1
    assert "upgrade querax" in capsys.readouterr().err
