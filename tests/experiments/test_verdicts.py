"""Random and broken models, damaged files and untrusted runs never give a false verdict."""

import json
import shutil
import signal
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import commands
import querax
import toys
from commands import assert_same_run, contents, read_run, verify
from querax_experiments import cli
from querax_experiments.commands import attack as attack_command
from querax_experiments.commands import usage
from querax_experiments.papers import definitions
from querax_experiments.runs.watched import WatchedModel

PICTURES = toys.pictures(8)
BUDGET = 30
# The checks' warning is part of what the command prints.
pytestmark = pytest.mark.filterwarnings("default:the model is random")


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    return commands.write_images(tmp_path_factory.mktemp("images"), len(PICTURES))


@pytest.fixture
def serve(monkeypatch):
    """Puts a function behind the model that `attack` names."""

    def serve(function, outputs="logits"):
        monkeypatch.setattr(toys, "host_model", lambda: toys.host(function, outputs))

    return serve


def attack(images, out, *flags):
    return commands.attack(images, out, f"--budget={BUDGET}", *flags)


@pytest.fixture(scope="module")
def whole(images, tmp_path_factory):
    out = tmp_path_factory.mktemp("whole")
    assert attack(images, out) == 0
    return out


@pytest.fixture
def run(whole, tmp_path):
    return shutil.copytree(whole, tmp_path / "run")


def manifest(run):
    return json.loads((run / "run.json").read_text())


def edit_manifest(run, edit):
    content = manifest(run)
    edit(content)
    (run / "run.json").write_text(json.dumps(content))


def error_line(capsys):
    (line,) = (line for line in capsys.readouterr().err.split("\n") if "querax:" in line)
    return line


def unlabelled(images, folder):
    folder.mkdir()
    for path in images.glob("*/*.png"):
        shutil.copy(path, folder)
    return folder


def without_attack(images, out, *flags):
    arguments = commands.attack_command(images, out, *flags)
    return cli.main([each for each in arguments if not each.startswith("--attack=")])


def test_a_run_of_the_earlier_default_takes_the_same_command(tmp_path):
    run = shutil.copytree(commands.TESTS / "stored/version1/adaptive_gsbak", tmp_path / "run")
    images, flags = commands.TESTS / "stored/version1/images", ["--model=commands:model"]
    assert without_attack(images, run, *flags, "--batch_size=1", "--budget=210") == 0
    assert read_run(run).queries.tolist() == ["210", "210"]
    assert manifest(run)["settings"]["attack"] == ["adaptive_gsbak"]
    assert commands.attack(images, run, *flags, "--batch_size=1", "--attack=auto_l2") == 1


def test_the_default_is_auto_l2_and_no_paper_relies_on_it():
    assert usage.new_flags(attack_command.define_flags)["attack"].value == ["auto_l2"]
    for path in definitions.shipped().values():
        assert all(run["attack"].present for run in definitions.read_runs(path).values()), path


@pytest.mark.slow
def test_the_default_attack_gets_the_starts_that_there_are(images, tmp_path):
    assert without_attack(images, tmp_path, "--target_choice=worst", "--budget=300") == 0
    rows = read_run(tmp_path)
    in_folder = {str(label) for label in toys.ranking(PICTURES)[:, 0]}
    assert (rows.start != "").tolist() == rows.targets.isin(in_folder).tolist()
    assert set(rows.start != "") == {True, False}
    assert rows.found.tolist() == ["True"] * len(PICTURES)
    assert verify(tmp_path) == 0


@pytest.mark.parametrize(
    ("flag", "cause"),
    [
        ("--targets=fox", "auto_l2 sees only labels, so it needs a start"),
        ("--goal=targeted", "add an image that the model puts in other classes"),
    ],
)
def test_a_label_only_model_needs_an_image_of_the_target(tmp_path, flag, cause, capsys):
    images = commands.write_images(tmp_path / "images", 1)
    assert without_attack(images, tmp_path / "run", "--model=commands:labels_model", flag) == 1
    assert cause in error_line(capsys)


def test_stop_at_ends_an_image_at_its_first_success_within_it(images, whole, tmp_path):
    full = read_run(whole)
    limit = full.distance.astype(float).median()
    assert attack(images, tmp_path, f"--stop_at={limit}") == 0
    rows = read_run(tmp_path)
    first = [min([q for q, d in each if d <= limit], default=BUDGET) for each in full.history]
    assert rows.queries.astype(int).tolist() == first
    assert ((rows.status == "close_enough") == (rows.distance.astype(float) <= limit)).all()
    assert attack(images, tmp_path) == 1


def test_a_mask_confines_the_change_and_belongs_to_the_run(images, tmp_path, capsys):
    run, file, picture = tmp_path / "run", tmp_path / "mask.png", np.zeros((32, 32), np.uint8)
    Image.fromarray(picture + 1).save(file)
    assert attack(images, run, f"--mask={file}") == 1
    assert "mask.png has no light pixel" in error_line(capsys)
    picture[:, :16] = 255
    Image.fromarray(picture).save(file)
    assert attack(images, run, f"--mask={file}") == verify(run) == 0
    stored = next(run.glob("*/*/images.npz"))
    arrays = dict(np.load(stored))
    changed = arrays["adversarial"] != arrays["source"] / np.float32(255)
    assert changed[:, :, :4].any()
    assert not changed[:, :, 4:].any()

    Image.fromarray(picture.T).save(file)
    assert attack(images, run, f"--mask={file}") == 1
    assert "other mask" in error_line(capsys)
    np.savez(stored, **arrays | {"mask": ~arrays["mask"]})
    assert verify(run) == 1
    assert "is changed outside the mask" in capsys.readouterr().out


def noisy(outputs, seed=0, weights_seed=1):
    generator, weights = np.random.default_rng(seed), toys.weights(seed=weights_seed)

    def function(images):
        scores = toys.exact_logits(weights, images, np) + generator.normal(size=(len(images), 6))
        return scores.argmax(axis=1) if outputs == "labels" else scores

    return function, outputs


@pytest.mark.parametrize(
    ("outputs", "check"), [("logits", True), ("logits", False), ("labels", True)]
)
def test_a_random_model_plans_resumes_and_verifies(images, tmp_path, serve, outputs, check, capsys):
    flags = f"--check={check}", "--limit=4"
    serve(*noisy(outputs))
    assert attack(images, tmp_path, *flags, "--budget=100") == 0
    assert "the model is random" in capsys.readouterr().err
    (job,) = manifest(tmp_path)["jobs"]
    assert (job["is_random"], job["checked"], job["access"]) == (True, check, "labels")
    serve(*noisy(outputs, seed=1))
    assert attack(images, tmp_path, *flags, "--budget=200") == verify(tmp_path) == 0
    assert "4 of 4 successes hold in a majority of 41 new draws" in capsys.readouterr().out
    serve(*noisy(outputs, weights_seed=2))
    assert attack(images, tmp_path, *flags, "--budget=300") == 1
    assert "other outputs" in capsys.readouterr().err
    assert verify(tmp_path) == 1
    assert " of 41 draws" in capsys.readouterr().out


def test_unchecked_random_labels_are_noticed_in_the_results(images, tmp_path, serve, capsys):
    serve(*noisy("labels"))
    assert attack(images, tmp_path, "--nocheck", "--budget=200") == 0
    assert "successes did not hold when the model was asked again" in capsys.readouterr().err


def test_the_most_frequent_label_comes_first():
    """Label 7 has the best mean place, but label 2 is on top most often."""
    answers = iter([[9, 7, 5], [2, 7, 5], [2, 7, 5], [7, 9, 5]] * 11)
    model = querax.HostModel(lambda _: np.array([next(answers)]), outputs="labels")
    assert WatchedModel(model).rankings(PICTURES[:1], is_random=True) == [[2, 7, 9]]


BREAKDOWNS = {
    "nan": lambda scores: scores * np.nan,
    "fewer classes": lambda scores: scores[:, :3],
    "all equal": np.zeros_like,
    "raises": lambda scores: scores.absent,
}


@pytest.mark.parametrize("breakdown", BREAKDOWNS)
def test_a_model_may_break_down_at_any_stage(images, whole, tmp_path, serve, breakdown, capsys):
    serve(counter := toys.Recorder())
    assert attack(images, tmp_path / "count") == 0
    group_calls = BUDGET + 1  # The last one is for `top_after`.
    planning = counter.calls - 2 * group_calls
    second_group = planning + group_calls
    # The survey, the checks, an attack, `top_after`, and the first call of the next group.
    for good_calls in (1, planning - 2, planning + 9, second_group - 1, second_group):
        out, calls = tmp_path / str(good_calls), iter(range(good_calls))

        def function(images, calls=calls):
            scores = toys.logits(images)
            return BREAKDOWNS[breakdown](scores) if next(calls, None) is None else scores

        serve(function)
        capsys.readouterr()
        assert attack(images, out) == 1
        assert "querax: the model " in error_line(capsys)
        assert len(list(out.glob("*/*.checkpoint.npz"))) == (good_calls > planning)
        serve(toys.logits)
        assert attack(images, out) == 0
        assert_same_run(whole, out)
        assert manifest(out) == manifest(whole)


@pytest.mark.parametrize("hangs", [False, True])
def test_ctrl_c_saves_at_once_while_the_model_is_busy(images, whole, tmp_path, serve, hangs, capfd):
    recorder, checkpoints = toys.Recorder(), []

    def function(batch):
        if recorder.calls == 20:
            signal.raise_signal(signal.SIGINT)
            checkpoints.extend(tmp_path.glob("*/*.checkpoint.npz"))
            if hangs:
                signal.raise_signal(signal.SIGINT)
        return recorder(batch)

    serve(function)
    assert attack(images, tmp_path) == 130
    assert len(checkpoints) == 1
    assert recorder.calls == 21 - hangs
    assert "saved, and waiting for the model" in capfd.readouterr().err
    with np.load(checkpoints[0]) as arrays:
        made = arrays["queries"].sum()
    serve(recorder := toys.Recorder())
    assert attack(images, tmp_path) == 0
    assert 0 < made == 8 * BUDGET + 1 + 8 - len(recorder.rows)
    assert_same_run(whole, tmp_path)


def test_backward_follows_its_own_call_after_an_answer_was_asked_for_again():
    recorder = toys.Recorder(failing_on(PICTURES[:1]))
    WatchedModel(toys.host(recorder)).for_attack(is_white_box=True)(PICTURES[:2])
    assert recorder.calls > 1
    np.testing.assert_array_equal(recorder.rows[-2:], PICTURES[:2])


def failing_on(pictures):
    def function(images):
        fails = np.any(np.all(images[:, None] == pictures, axis=(2, 3, 4)), axis=1)
        return np.where(fails[:, None], np.nan, toys.logits(images))

    return function


def test_an_image_without_answers_is_named_and_redone(images, whole, tmp_path, serve, capsys):
    first = int(Path(manifest(whole)["sources"][0]["file"]).stem)
    serve(failing_on(PICTURES[[first]]))
    assert attack(images, tmp_path) == 0
    assert "1 of 8 images were not evaluated (invalid_scores)" in capsys.readouterr().err
    assert manifest(tmp_path)["sources"][0]["top"] == []
    serve(recorder := toys.Recorder())
    assert attack(images, tmp_path) == 0
    assert len(recorder.rows) == 1 + BUDGET + 4
    assert "not evaluated" not in capsys.readouterr().err
    redone, expected = (read_run(run).drop(columns="top_before") for run in (tmp_path, whole))
    assert redone.equals(expected)
    assert cli.main(["report", str(tmp_path)]) == 0


def test_an_unusable_answer_never_becomes_a_label(images, tmp_path, serve, capsys):
    serve(failing_on(PICTURES[:1]))
    assert attack(unlabelled(images, tmp_path / "images"), tmp_path / "run") == 0
    assert "0.png was not evaluated" in capsys.readouterr().err
    assert "./0.png" not in set(read_run(tmp_path / "run").image)
    serve(failing_on(PICTURES))
    assert attack(images, tmp_path / "other") == 1
    assert "no usable answer for any image" in error_line(capsys)


def test_a_run_that_evaluated_nothing_fails(images, whole, tmp_path, serve, capsys):
    serve(failing_on(PICTURES[[int(Path(manifest(whole)["sources"][0]["file"]).stem)]]))
    assert attack(images, tmp_path, "--shard=0/8") == 1
    assert "1 of 1 images were not evaluated" in error_line(capsys)


def test_a_model_may_take_exactly_one_image(images, tmp_path, serve):
    serve(lambda images: toys.logits(images.reshape(1, *toys.SHAPE)))
    assert attack(images, tmp_path, "--batch_size=1", "--limit=2") == verify(tmp_path) == 0


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda images: toys.ranking(images)[:, :5], "outputs='labels'"),
        (lambda images: toys.ranking(images)[:, 0], "outputs='labels'"),
        (lambda images: {"logits": toys.logits(images)}, "not a dict"),
        (lambda images: (toys.logits(images), None), "not a tuple"),
    ],
)
def test_an_output_of_another_form_is_named(images, tmp_path, serve, function, cause, capsys):
    serve(function)
    assert attack(images, tmp_path, "--nocheck") == 1
    assert cause in error_line(capsys)


DAMAGES = {
    "a line less": lambda content: content[: content.rindex(b"\n", 0, -1) + 1],
    "cut in a line": lambda content: content[:-2],
    "only a header": lambda content: content[: content.index(b"\n") + 1],
    "empty": lambda content: b"",
    "missing": None,
}


@pytest.mark.parametrize("damage", DAMAGES)
@pytest.mark.parametrize("name", ["rows.csv", "history.csv", "images.npz"])
@pytest.mark.parametrize("version", [1, 2])
def test_a_damaged_result_is_named(tmp_path, version, name, damage, capsys):
    run = shutil.copytree(commands.TESTS / f"stored/version{version}/gsbak", tmp_path / "run")
    (file,) = run.glob(f"*/*/{name}")
    if DAMAGES[damage]:
        file.write_bytes(DAMAGES[damage](file.read_bytes()))
    else:
        file.unlink()
    images, before = commands.TESTS / "stored/version1/images", contents(run)
    flags = "--model=commands:model", "--attack=gsbak", "--batch_size=1"
    for command in (
        lambda: cli.main(["report", str(run)]),
        lambda: verify(run),
        lambda: commands.attack(images, run, *flags),
    ):
        assert command() == 1
        assert f"{file} is damaged" in error_line(capsys)
    assert contents(run) == before


@pytest.mark.parametrize("damage", ["cut", "a changed byte", "other arrays"])
@pytest.mark.parametrize("is_checkpoint", [False, True])
def test_a_damaged_search_is_named_and_can_be_deleted(images, run, is_checkpoint, damage, capsys):
    file = min(run.glob("*/*/search.npz"))
    if is_checkpoint:
        file = file.rename(f"{file.parent}.checkpoint.npz")
    content = bytearray(file.read_bytes())
    content[500] ^= 1
    file.write_bytes(content[:900] if damage == "cut" else content)
    if damage == "other arrays":
        np.savez(file, best=np.zeros(4))
    assert attack(images, run, "--budget=35") == 1
    assert f"{file} is damaged" in error_line(capsys)
    file.unlink()
    assert attack(images, run, "--budget=35") == 0


def test_a_copied_group_is_not_counted_twice(run, capsys):
    part = min(run.glob("*-k1/shard*"))
    shutil.copytree(part, f"{part} 2")
    assert cli.main(["report", str(run)]) == 1
    assert "holds 12 results, but run.json plans 8" in error_line(capsys)


def test_verify_says_what_is_unfinished(run, capsys):
    first, second = sorted(run.glob("*-k1/shard*"))
    shutil.rmtree(second)
    assert verify(run) == 0
    assert "4 of 8 images are unfinished" in capsys.readouterr().out
    shutil.rmtree(first)
    assert verify(run) == 1
    assert "unfinished, with none of its 8 images stored" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("model", "weights", "flag"),
    [
        ("run.chosen:load", None, "--model"),
        ("run/chosen.pt", None, "--model"),
        ("run", None, "--model"),
        ("resnet18", "run/chosen.pt", "--weights"),
    ],
)
def test_a_run_chooses_no_code_for_verify(run, model, weights, flag, monkeypatch, capsys):
    monkeypatch.chdir(run.parent)
    (run / "chosen.py").write_text("load = None")
    (run / "chosen.pt").touch()
    (run / "pytorch_model.bin").touch()
    edit_manifest(run, lambda content: content["settings"].update(model=model))
    edit_manifest(run, lambda content: content.update(weights=weights))
    assert cli.main(["verify", "run"]) == 2
    assert f"name it with {flag}" in error_line(capsys)
    assert "run.chosen" not in sys.modules


@pytest.mark.parametrize("field", [{"attack": "run.chosen:Attack"}, {"name": "../elsewhere"}])
def test_a_run_chooses_no_code_or_folder_on_resuming(images, run, field, capsys):
    edit_manifest(run, lambda content: content["jobs"][0].update(field))
    assert attack(images, run) == 1
    assert "its jobs do not follow its settings" in error_line(capsys)


def test_naming_the_runs_own_model_still_checks_its_weights(run, capsys):
    edit_manifest(run, lambda content: content.update(weights_sha256="0" * 64))
    assert verify(run) == 1
    assert "not the weights" in error_line(capsys)
    assert cli.main(["verify", str(run), "--model=commands:model"]) == 0
