"""A run survives whatever stops it, and gives one result however it is divided."""

import errno
import json
import shutil
import signal
import socket

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import commands
import toys
from commands import assert_same_run, attack, attack_command, contents, read_run, rows_sent
from querax import memory
from querax_experiments import cli
from querax_experiments.runs import files

MODEL = "--model=commands:model"
# It computes in whole numbers, so no division of a run rounds differently.
SPARSE = "--attack=sparseevo"
SCORES = "--attack=adaptive_gsbak"


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    return commands.write_images(tmp_path_factory.mktemp("images"), 7)


@pytest.fixture(scope="module")
def whole(images, tmp_path_factory):
    out = tmp_path_factory.mktemp("whole")
    assert attack(images, out, MODEL) == 0
    return out


@pytest.fixture(scope="module")
def sparse(images, tmp_path_factory):
    out = tmp_path_factory.mktemp("sparse")
    assert attack(images, out, MODEL, SPARSE) == 0
    return out


def test_a_run_holds_settings_versions_rows_histories_and_images(whole):
    manifest, rows = json.loads((whole / "run.json").read_text()), read_run(whole)
    assert manifest["format_version"] == 2
    assert manifest["settings"]["budget"] == 200
    assert {"querax", "jax", "python"} <= set(manifest["versions"])
    assert len(rows) == 7
    for row in rows.itertuples():
        image = np.frombuffer(row.adversarial, np.float32).reshape(1, *toys.SHAPE)
        assert toys.ranking(image)[0, 0] != int(row.labels)
        assert row.history[-1][1] == pytest.approx(float(row.distance))


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL])
@pytest.mark.slow
def test_a_stopped_run_resumes_inside_its_batch(images, whole, tmp_path, stop, capsys):
    out, paused = tmp_path / "run", tmp_path / "paused"
    flags = [MODEL, *["--checkpoint_seconds=0"] * (stop == signal.SIGKILL)]
    process = commands.launch(
        attack_command(images, out, *flags), PAUSE_AT="160", PAUSED=str(paused)
    )
    try:
        commands.wait_for(paused, process)
        before = contents(out)
        assert attack(images, out, MODEL) == 1
        assert "another process is writing" in capsys.readouterr().err
        assert contents(out) == before
        process.send_signal(stop)
        paused.unlink()
        output, _ = process.communicate(timeout=60)
    finally:
        process.kill()
    assert process.returncode == (130 if stop == signal.SIGINT else -signal.SIGKILL)
    assert "Traceback" not in output
    (checkpoint,) = out.glob("*/*.checkpoint.npz")
    with np.load(checkpoint) as arrays:
        made = arrays["queries"].sum()
    with rows_sent() as rows:
        assert attack(images, out, MODEL) == 0
    # Beside the queries that were left, the model labels the first image and each result.
    assert made > 4 * 100
    assert sum(rows) == 7 * 200 - made + 1 + 7
    assert_same_run(whole, out)
    assert not checkpoint.exists()


def test_a_failing_host_call_loses_no_query(images, tmp_path, attack_name, monkeypatch, capsys):
    # With their default bounds these fool the toy at once, before the failing call.
    bounds = {"square": "radius=0.1", "square_linf": "radius=0.005", "gfcs": "radius=0.01"}
    bound = (bounds | {"brusle": "pixels=1"}).get(attack_name)
    text = f"{attack_name}:{bound}" if bound else attack_name
    flags = MODEL, f"--attack={text}", "--limit=4", *commands.surrogate_for(attack_name)
    with rows_sent() as expected:
        assert attack(images, tmp_path / "whole", *flags) == 0
    with rows_sent() as rows:
        monkeypatch.setenv("FAIL_AT", "14")
        assert attack(images, tmp_path / "run", *flags) == 1
        assert "the service is down; the same command resumes" in capsys.readouterr().err
        monkeypatch.delenv("FAIL_AT")
        assert attack(images, tmp_path / "run", *flags) == 0
    assert sum(rows) == sum(expected) + 1  # Resuming shows the model the first image.
    assert_same_run(tmp_path / "whole", tmp_path / "run")


@pytest.mark.parametrize("victim", ["run.json", "checkpoint.npz", "images.npz"])
def test_a_full_disk_loses_nothing(images, whole, tmp_path, victim, monkeypatch, capsys):
    write, writes = files.write_durably, []

    def write_until_full(path, content):
        writes.append(path)
        if victim in path.name and (victim == "run.json" or len(writes) > 9):
            path.write_bytes(content[: len(content) // 2])
            raise OSError(errno.ENOSPC, "No space left on device")
        write(path, content)

    with monkeypatch.context() as patch:
        patch.setattr(files, "write_durably", write_until_full)
        assert attack(images, tmp_path, MODEL, "--checkpoint_seconds=0") == 1
    assert "make room" in capsys.readouterr().err
    assert attack(images, tmp_path, MODEL) == 0
    assert_same_run(whole, tmp_path)


@pytest.mark.parametrize(
    ("flag", "cause"),
    [
        ("--width=2", "--width was"),
        ("--seed=1", "--seed was 0"),
        ("--attack=commands:Shrink:noise=1", "--attack was"),
        ("--batch_size=2", "--batch_size was 4"),
        ("--shard=0/2", "--shard_count was 1"),
    ],
)
def test_other_settings_are_refused_and_overwrite_nothing(images, whole, flag, cause, capsys):
    before = contents(whole)
    assert attack(images, whole, MODEL, flag) == 1
    assert cause in capsys.readouterr().err
    assert contents(whole) == before


def test_other_images_models_and_files_are_refused(images, whole, tmp_path, monkeypatch, capsys):
    assert attack(commands.write_images(tmp_path, 7, seed=1), whole, MODEL) == 1
    assert "other images" in capsys.readouterr().err
    assert attack(images, tmp_path, MODEL) == 1
    assert "holds other files" in capsys.readouterr().err
    monkeypatch.setenv("DRIFT", "1")
    assert attack(images, whole, MODEL) == 1
    assert "other outputs" in capsys.readouterr().err


def test_repeating_a_finished_run_changes_nothing(images, whole):
    before = contents(whole)
    with rows_sent() as rows:
        assert attack(images, whole, MODEL) == 0
    assert rows == [1]
    assert contents(whole) == before


@pytest.mark.slow
def test_few_images_fill_the_batch_up_to_the_width_that_the_run_began_with(images, tmp_path):
    flags = MODEL, SCORES, "--limit=1", "--batch_size=16"
    with rows_sent() as filled:
        assert attack(images, tmp_path / "filled", *flags) == 0
    with rows_sent() as narrow:
        assert attack(images, tmp_path / "narrow", *flags, "--width=4", "--budget=100") == 0
        assert attack(images, tmp_path / "narrow", *flags) == 0
    assert max(narrow) == 4 < max(filled) <= 16
    assert sum(filled) + 2 == sum(narrow)


@pytest.mark.slow
def test_the_command_splits_the_cpu_and_caches_its_programs(images, tmp_path, monkeypatch):
    for name in ("JAX_NUM_CPU_DEVICES", "JAX_COMPILATION_CACHE_DIR"):
        monkeypatch.delenv(name, raising=False)
    programs = []
    for run, budget in (("first", 50), ("second", 80)):
        flags = "--model=commands:announcing_model", "--attack=sparseevo", f"--budget={budget}"
        arguments = attack_command(images, tmp_path / run, *flags)
        process = commands.launch(arguments, XDG_CACHE_HOME=str(tmp_path))
        output, _ = process.communicate(timeout=300)
        assert process.returncode == 0, output
        assert f"{min(memory.cores(), 8)} devices" in output
        programs.append(set(tmp_path.glob("querax/*run_chunk*")))
    assert programs[0] == programs[1] != set()


@pytest.mark.slow
def test_a_jax_model_on_several_devices_gives_the_same_run(images, sparse, tmp_path):
    assert attack(images, tmp_path, "--model=toys:jax_model", SPARSE) == 0
    assert_same_run(sparse, tmp_path)
    assert len(json.loads((tmp_path / "run.json").read_text())["weights_sha256"]) == 64


@pytest.mark.parametrize("folders", ["aa", "ab"])
def test_shards_report_as_one_run(images, sparse, tmp_path, folders):
    outs = [tmp_path / name for name in folders]
    for index, out in enumerate(outs):
        assert attack(images, out, MODEL, SPARSE, f"--shard={index}/2") == 0
    assert_same_run(sparse, *set(outs))
    assert cli.main(["report", *map(str, outs), f"--out={tmp_path / 'joined'}"]) == 0
    assert cli.main(["report", str(sparse), f"--out={tmp_path / 'single'}"]) == 0
    for table in ("success.csv", "distance.csv"):
        assert (tmp_path / "joined" / table).read_text() == (
            tmp_path / "single" / table
        ).read_text()


@pytest.mark.slow
def test_two_processes_of_two_devices_give_the_same_run(images, sparse, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        flags = "--model=toys:jax_model", f"--coordinator=127.0.0.1:{free.getsockname()[1]}"
    processes = [
        commands.launch(
            attack_command(images, tmp_path, SPARSE, *flags, f"--shard={index}/2"),
            JAX_NUM_CPU_DEVICES="2",
        )
        for index in range(2)
    ]
    try:
        for process in processes:
            output, _ = process.communicate(timeout=300)
            assert process.returncode == 0, output
    finally:
        for process in processes:
            process.kill()
    assert_same_run(sparse, tmp_path)


@pytest.mark.slow
def test_a_sweep_runs_each_attack_goal_and_k(images, tmp_path):
    flags = "--attack=adaptive_gsbak,adaptive_sparseevo", "--goal=untargeted,targeted", "--k=1,2"
    assert attack(images, tmp_path, *flags, "--limit=4", "--budget=300") == 0
    rows = read_run(tmp_path)
    assert rows.job.value_counts().tolist() == [4] * 8
    for row in rows.itertuples():
        image = np.frombuffer(row.adversarial, np.float32).reshape(1, *toys.SHAPE)
        top = {str(label) for label in toys.ranking(image)[0, : int(row.job[-1])]}
        assert row.labels not in top
        assert not row.targets or top == set(row.targets.split())


@pytest.mark.parametrize("quantize", [False, True])
@pytest.mark.slow
def test_only_pictures_that_stay_adversarial_are_written(images, tmp_path, quantize):
    assert attack(images, tmp_path, SCORES, f"--quantize={quantize}", "--limit=4") == 0
    (table,) = tmp_path.glob("*/*/rows.csv")
    rows = pd.read_csv(table)
    assert rows.found.all()
    assert len(list(table.parent.glob("*.png"))) == rows.png.count() == 4 * quantize
    for row in rows.dropna(subset="png").itertuples():
        picture = np.asarray(Image.open(table.parent / row.png)) / np.float32(255)
        assert toys.ranking(picture[None])[0, 0] != row.labels


def test_verify_passes_a_true_run_and_names_a_false_success(whole, tmp_path, capsys):
    assert commands.verify(whole) == 0
    assert "7 of 7 successes hold" in capsys.readouterr().out
    copy = shutil.copytree(whole, tmp_path / "copy")
    file = next(copy.glob("*/*/images.npz"))
    arrays = dict(np.load(file))
    arrays["adversarial"][0] = arrays["source"][0] / 255
    np.savez(file, **arrays)
    assert commands.verify(copy) == 1
    assert ".png: does not meet its goal" in capsys.readouterr().out
