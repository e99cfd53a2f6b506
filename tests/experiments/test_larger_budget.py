"""Repeating a command with a larger budget continues its run, and pays for no query twice."""

import itertools
import json
import shutil
from pathlib import Path

import pandas as pd
import pytest

import commands
from commands import assert_continues, assert_same_run, contents, read_run, rows_sent
from querax_experiments import cli

IMAGES = 8


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    return commands.write_images(tmp_path_factory.mktemp("images"), IMAGES)


@pytest.fixture(scope="module")
def attack(images):
    def attack(out, budget, *flags):
        return commands.attack(images, out, "--model=commands:model", f"--budget={budget}", *flags)

    return attack


@pytest.fixture(scope="module")
def runs(attack, tmp_path_factory):
    """Runs that were given each budget from the first."""
    folder = tmp_path_factory.mktemp("runs")
    assert attack(folder / "30", 30) == attack(folder / "60", 60) == 0
    return folder


@pytest.fixture
def run(runs, tmp_path):
    return shutil.copytree(runs / "30", tmp_path / "run")


def reported(out, *folders):
    assert cli.main(["report", *map(str, folders), f"--out={out}", "--gallery=0"]) == 0
    return pd.read_csv(out / "distance.csv").drop(columns="attack")


def test_a_finished_run_ends_as_if_the_budget_had_been_given_at_first(attack, runs, run):
    with rows_sent() as rows:
        assert attack(run, 60) == 0
    # Beside the new queries, the model labels the first image and each result.
    assert sum(rows) == 30 * IMAGES + 1 + IMAGES
    assert_same_run(runs / "60", run)
    assert json.loads((run / "run.json").read_text())["settings"]["budget"] == 60
    assert commands.verify(run) == 0


@pytest.mark.slow
def test_a_score_attack_continues_at_the_default_width(images, tmp_path):
    flags = "--model=commands:model", "--attack=adaptive_gsbak", "--limit=2", "--batch_size=16"
    assert commands.attack(images, tmp_path, *flags, "--budget=101") == 0
    before = read_run(tmp_path)
    with rows_sent() as rows:
        assert commands.attack(images, tmp_path, *flags) == 0
    assert sum(rows) == 2 * 99 + 1 + 2
    assert_continues(before, read_run(tmp_path), 200)


@pytest.mark.parametrize("failing_call", [20, 55])
def test_a_half_finished_run_continues(attack, runs, tmp_path, failing_call, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("FAIL_AT", str(failing_call))
        assert attack(tmp_path, 30) == 1
    assert attack(tmp_path, 60) == 0
    assert_same_run(runs / "60", tmp_path)


def test_without_its_searches_a_run_continues_from_its_results(attack, run):
    before, searches = read_run(run), list(run.glob("*/*/search.npz"))
    assert len(searches) == 2
    for file in searches:
        file.unlink()
    with rows_sent() as rows:
        assert attack(run, 60) == 0
    assert sum(rows) == 30 * IMAGES + 1 + IMAGES
    assert_continues(before, read_run(run), 60)
    assert (read_run(run).distance.astype(float) < before.distance.astype(float)).any()
    assert commands.verify(run) == 0


def test_images_that_have_stopped_keep_no_search_and_cost_nothing_more(attack, tmp_path):
    flags = "--stop_at=100", "--limit=4"
    assert attack(tmp_path, 30, *flags) == 0
    before = contents(tmp_path)
    assert not list(tmp_path.glob("*/*/search.npz"))
    with rows_sent() as rows:
        assert attack(tmp_path, 60, *flags) == 0
    assert rows == [1]
    assert [path.name for path, now in contents(tmp_path).items() if now != before[path]] == [
        "run.json"
    ]


def test_a_run_without_a_budget_is_checked_once_it_has_one(attack, runs, tmp_path):
    assert attack(tmp_path, 0) == attack(tmp_path, 30) == 0
    assert_same_run(runs / "30", tmp_path)
    assert (tmp_path / "run.json").read_text() == (runs / "30" / "run.json").read_text()


@pytest.mark.slow
def test_a_crash_at_any_rename_loses_no_query(attack, runs, tmp_path, monkeypatch):
    for fatal in itertools.count():
        run, renames = shutil.copytree(runs / "30", tmp_path / str(fatal)), itertools.count()

        def rename(source, target, fatal=fatal, renames=renames, real=Path.replace):
            if next(renames) == fatal:
                raise KeyboardInterrupt
            return real(source, target)

        with rows_sent() as rows:
            with monkeypatch.context() as patch:
                patch.setattr(Path, "rename", rename)
                patch.setattr(Path, "replace", rename)
                status = attack(run, 60)
            if status == 0:
                break
            assert cli.main(["verify", str(run), "--model=toys:host_model"]) == 0
            assert attack(run, 60) == 0
        assert_same_run(runs / "60", run)
        assert not list(run.glob("*/*.npz")) + list(run.glob("*/.*"))
        # Only a crash before a group's last checkpoint repeats its queries.
        if fatal not in (1, 5):
            assert sum(rows) <= 30 * IMAGES + 2 + 2 * IMAGES
    assert fatal == 9  # One for the plan, and four for each of two groups.


def test_reports_stay_at_the_old_budget_until_every_result_has_the_new_one(
    attack, runs, run, tmp_path, monkeypatch, capsys
):
    with monkeypatch.context() as patch:
        patch.setenv("FAIL_AT", "45")
        assert attack(run, 60) == 1
    assert set(read_run(run).queries) == {"30", "60"}
    pd.testing.assert_frame_equal(
        reported(tmp_path / "a", run), reported(tmp_path / "b", runs / "30")
    )
    assert "counts as a run of 30 queries" in capsys.readouterr().err
    assert attack(run, 60) == 0
    assert reported(tmp_path / "c", run).queries.max() == 60


@pytest.mark.parametrize("folders", ["aa", "ab"])
def test_shards_continue_one_by_one(attack, runs, tmp_path, folders):
    first, second = (tmp_path / name for name in folders)
    assert attack(first, 30, "--shard=0/2") == attack(second, 30, "--shard=1/2") == 0
    assert attack(first, 60, "--shard=0/2") == 0
    table = reported(tmp_path / "report", first, second)
    assert table.images[table.queries > 30].max(skipna=False) != IMAGES
    assert attack(second, 60, "--shard=1/2") == 0
    table = reported(tmp_path / "report", first, second)
    assert table.images[table.queries == 60].tolist() == [IMAGES]
    assert_same_run(runs / "60", *{first, second})


@pytest.mark.parametrize(
    ("flags", "cause"),
    [("--budget=29", "cannot be lowered"), ("--budget=60 --seed=1", "--seed was 0")],
)
def test_nothing_but_a_larger_budget_is_taken(attack, run, flags, cause, capsys):
    before = contents(run)
    assert attack(run, 30, *flags.split()) == 1
    assert cause in capsys.readouterr().err
    assert contents(run) == before
