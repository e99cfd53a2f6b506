"""Awkward and bad inputs, through the command line."""

import numpy as np
import pytest
from PIL import Image

import commands
import toys
from commands import attack, read_run
from querax_experiments import catalog, cli
from querax_experiments.data import folders
from querax_experiments.data.classes import Classes, read_class_names
from querax_experiments.data.images import read_image
from querax_experiments.runs.classifier import load_classifier
from querax_models import card

PIXELS = np.round(toys.pictures(1, (6, 10, 3))[0] * 255).astype(np.uint8)
GREY = np.repeat(PIXELS[..., :1], 3, axis=-1)
CLASSES = Classes(commands.CLASS_NAMES)


@pytest.fixture
def images(tmp_path):
    return commands.write_images(tmp_path / "images", 4)


def rotated_by_exif():
    exif = Image.Exif()
    exif[0x0112] = 6
    return Image.fromarray(np.rot90(PIXELS)), {"exif": exif}


def half_transparent():
    alpha = np.where(np.arange(10) < 5, 0, 255).astype(np.uint8)
    return Image.fromarray(np.dstack([PIXELS, np.broadcast_to(alpha, (6, 10))])), {}


@pytest.mark.parametrize(
    ("name", "make", "expected"),
    [
        ("grey.png", lambda: (Image.fromarray(GREY[..., 0]), {}), GREY),
        ("deep.png", lambda: (Image.fromarray(GREY[..., 0].astype(np.uint16) * 257), {}), GREY),
        ("cmyk.tif", lambda: (Image.fromarray(PIXELS).convert("CMYK"), {}), PIXELS),
        ("palette.GIF", lambda: (Image.fromarray(PIXELS).quantize(), {}), PIXELS),
        ("横向き.PNG", rotated_by_exif, PIXELS),
        ("alpha.png", half_transparent, np.where(np.arange(10)[:, None] < 5, 255, PIXELS)),
    ],
)
def test_files_are_read_as_a_viewer_shows_them(tmp_path, name, make, expected):
    image, options = make()
    image.save(tmp_path / name, **options)
    assert folders.list_images(tmp_path) == [name]
    np.testing.assert_array_equal(read_image(tmp_path / name, (6, 10, 3)), expected)


def test_strays_are_skipped_and_a_corrupt_image_is_named(images, tmp_path, capsys):
    for stray in (".DS_Store", "notes.txt", "._0.png"):
        (images / stray).write_text("no picture")
    (images / "cut.png").write_bytes(next(images.glob("*/0.png")).read_bytes()[:90])
    assert attack(images, tmp_path / "run") == 0
    assert "cut.png" in capsys.readouterr().err
    assert len(read_run(tmp_path / "run")) == 4


def test_labels_follow_names_and_wordnet_ids_and_never_positions():
    imagenet = Classes(card("resnet18").class_names, card("resnet18").wordnet_ids)
    files = ["n02123045/a.jpg", "Goldfish/b.jpg", "great_white_shark/c.jpg", "17/d.jpg", "e.jpg"]
    labels = folders.labels_from_folders(files, imagenet)
    assert list(labels.values()) == [[281], [1], [2], [17], []]
    with pytest.raises(ValueError, match="the folder 'unicorn' is not"):
        folders.labels_from_folders(["unicorn/a.jpg"], imagenet)


@pytest.mark.parametrize(
    "text",
    [
        "image,label\na.png,cat\nb/c.png,dog\nb/c.png,0\n",
        "image;label\na.png;cat\nb/c.png;dog\nb/c.png;0\n",
        '\ufeffLabel , Image\r\n"Cat","./a.png"\r\n\r\ndog, b\\c.png\r\nant,b/c.png',
    ],
)
def test_label_tables_read_alike_however_they_were_saved(tmp_path, text):
    (tmp_path / "labels.csv").write_bytes(text.encode())
    labels = folders.labels_from_table(["a.png", "b/c.png"], CLASSES, tmp_path / "labels.csv")
    assert labels == {"a.png": [2], "b/c.png": [0, 3]}


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"a.png,cat", "the header"),
        (b"image,label\nz.png,cat", "line 2: 'z.png' is not an image"),
        (b"image,label\na.png,yak", "line 2: 'yak' is not"),
        (b"image,label\na.png,cat,dog", "own row"),
        ("image,label\na.png,cat".encode("utf-16"), "not UTF-8"),
    ],
)
def test_bad_label_tables_name_the_cause(tmp_path, content, cause):
    (tmp_path / "labels.csv").write_bytes(content)
    with pytest.raises(ValueError, match=cause):
        folders.labels_from_table(["a.png"], CLASSES, tmp_path / "labels.csv")


def test_accents_in_file_names_match_however_they_are_spelled(tmp_path):
    (tmp_path / "labels.csv").write_text("image,label\n\u00e9.png,cat", encoding="utf-8")
    labels = folders.labels_from_table(["e\u0301.png"], CLASSES, tmp_path / "labels.csv")
    assert labels == {"e\u0301.png": [2]}


def test_class_names_come_from_a_file_or_a_list(tmp_path):
    (tmp_path / "names.txt").write_bytes("\ufeffant \r\nbée\r\n\r\n".encode())
    assert read_class_names(str(tmp_path / "names.txt")) == read_class_names("ant, bée")


def test_flags_come_from_a_flagfile_as_editors_save_it(images, tmp_path):
    _, *flags = commands.attack_command(images, tmp_path / "run", "--budget=7")
    (tmp_path / "flags").write_bytes(("\ufeff" + " \r\n".join(flags) + "\r\n").encode())
    assert cli.main(["attack", f"--flagfile={tmp_path / 'flags'}"]) == 0
    assert set(read_run(tmp_path / "run").queries) == {"7"}


def test_images_with_several_labels_share_a_batch(images, tmp_path):
    ranking = toys.ranking(toys.pictures())
    files = [next(images.glob(f"*/{index}.png")).relative_to(images) for index in range(4)]
    rows = [f"{files[i]},{label}" for i in range(4) for label in ranking[i, : 1 + i % 2]]
    (tmp_path / "labels.csv").write_text("\n".join(["image,label", *rows]))
    assert attack(images, tmp_path / "run", f"--labels={tmp_path / 'labels.csv'}") == 0
    rows = read_run(tmp_path / "run")
    assert sorted(len(labels.split()) for labels in rows.labels) == [1, 1, 2, 2]
    assert all(row.top_after.split()[0] not in row.labels.split() for row in rows.itertuples())


def test_clean_accuracy_is_shown_and_misclassified_images_leave_the_rates(images, tmp_path, capsys):
    path = next(images.glob("*/0.png"))
    wrong = next(name for name in commands.CLASS_NAMES if name != path.parent.name)
    (images / wrong).mkdir(exist_ok=True)
    path.rename(images / wrong / path.name)
    next(images.glob("*/1.png")).rename(images / "loose.png")
    assert attack(images, tmp_path / "run") == 0
    output = capsys.readouterr().out
    assert "clean accuracy 66.7% (2 of 3), 1 model-labelled" in output
    assert " 3/3 " in output
    assert "1 already adversarial" in output


@pytest.mark.parametrize("budget", [0, 1])
def test_the_smallest_budgets_run_and_report(images, tmp_path, budget):
    assert attack(images, tmp_path / "run", f"--budget={budget}") == 0
    assert set(read_run(tmp_path / "run").queries) == {str(budget)}
    assert cli.main(["report", str(tmp_path / "run")]) == 0


@pytest.mark.slow
def test_greyscale_and_non_square_inputs_work(images, tmp_path):
    assert attack(images, tmp_path / "run", "--channels=1", "--image_size=5x7", "--quantize") == 0
    assert "budget_spent" in set(read_run(tmp_path / "run").query("found == 'True'").status)
    assert commands.verify(tmp_path / "run") == 0
    with np.load(next(tmp_path.glob("run/*/*/images.npz"))) as arrays:
        assert arrays["adversarial"].shape == (4, 5, 7, 1)


def test_targets_are_given_by_name(images, tmp_path):
    assert attack(images, tmp_path / "run", "--targets=fox", "--budget=300") == 0
    assert {row.top_after.split()[0] for row in read_run(tmp_path / "run").itertuples()} == {"5"}


def test_the_models_own_top_k_can_be_the_source_set(images, tmp_path):
    assert attack(images, tmp_path / "run", "--source_set=top_k", "--k=2", "--budget=400") == 0
    for row in read_run(tmp_path / "run").itertuples():
        assert row.labels.split() == row.top_before.split()[:2]
        assert not set(row.labels.split()) & set(row.top_after.split()[:2])
    assert commands.verify(tmp_path / "run") == 0


@pytest.mark.parametrize(
    "names",
    [
        "square:radius=1,gsbak:initialization=random:boundary_approach=6",
        *(pytest.param(name, marks=pytest.mark.slow) for name in catalog.ATTACKS),
    ],
)
def test_attacks_and_ablations_run_by_name(images, tmp_path, names):
    run = tmp_path / "run"
    assert attack(images, run, f"--attack={names}", "--goal=targeted", "--budget=1500") == 0
    rows = read_run(run)
    assert len(rows) == 4 * len(names.split(","))
    assert set(rows.job[rows.found == "True"]) == set(rows.job)
    needs_start = rows.job.str.match(r".*(auto|sparseevo|cgba|pointwise|hsja|random)")
    assert ((rows.start != "") == needs_start).all()
    assert commands.verify(run) == cli.main(["report", str(run)]) == 0


def test_a_label_only_model_serves_a_sparse_attack(images, tmp_path):
    flags = "--model=commands:labels_model", "--attack=adaptive_sparseevo"
    assert attack(images, tmp_path / "run", *flags) == 0
    assert set(read_run(tmp_path / "run").found) == {"True"}
    assert commands.verify(tmp_path / "run") == 0


def test_the_weights_hash_follows_the_weights():
    names = "toys:jax_model", "toys:jax_model", "commands:other_model"
    first, again, other = (load_classifier(name, None).weights_sha256 for name in names)
    assert first == again != other


@pytest.mark.parametrize(
    ("flag", "cause"),
    [
        ("--budgett=5", "budgett"),
        ("--budget=-1", "budget"),
        ("--budget=many", "budget"),
        ("stray", "unexpected argument"),
        ("--attack=fgsm", "choose from"),
        ("--attack=gsbak:speed=1", "no setting 'speed'"),
        ("--attack=gsbak:reduction_factor=9", "reduction_factor=9"),
        ("--attack=gsbak:reduction_factor=four", "reduction_factor must be an integer"),
        ("--attack=cgba:search=round", "one of None, flat, curved"),
        ("--attack=gsbak:walk_method=3", "no target classes"),
        ("--goal=both", "--goal"),
        ("--k=0", "--k"),
        ("--k=6", "too large"),
        ("--targets=ant,ant", "repeated"),
        ("--targets=yak", "'yak'"),
        ("--model=resnet19", "choose from"),
        ("--model=absent:model", "No module named"),
        ("--model=toys:absent", "absent"),
        ("--stop_at=-1", "--stop_at"),
        ("--stop_at=inf", "--stop_at"),
        ("--mask=absent.png", "absent.png"),
        ("--model=commands:probabilities_model", "outputs='probabilities'"),
        ("--model=commands:labels_model", "needs scores"),
        ("--images=/absent", "not a folder"),
        ("--labels=absent.csv", "absent.csv"),
        ("--flagfile=absent", "absent"),
        ("--image_size=9000", "pixels"),
        ("--image_size=big", "--image_size"),
        ("--class_names=ant,bee,cat,dog,eel,fox,gnu", "7 names"),
        ("--class_names=a,b,c,d,e,f", "the folder"),
        ("--shard=2/2", "--shard"),
        ("--width=0", "width"),
        ("--incremental", "only the built-in ResNets and VGG-16"),
    ],
)
def test_a_mistake_ends_in_one_line_before_the_run(images, tmp_path, flag, cause, capsys):
    assert attack(images, tmp_path / "run", flag) != 0
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line
    assert not (tmp_path / "run" / "run.json").exists()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("atack", "unknown command"),
        ("attack", "--model is required"),
        ("report", "name the run"),
        ("verify absent", "absent is not a run"),
        ("demo --budget=0", "--budget=0"),
    ],
)
def test_other_commands_fail_in_one_line(arguments, cause, capsys):
    assert cli.main(arguments.split()) != 0
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line


@pytest.mark.parametrize("command", ["attack", "demo", "experiment", "report", "train", "verify"])
def test_each_command_has_help(command, capsys):
    assert cli.main([command, "--help"]) == 0
    assert f"usage: querax {command}" in capsys.readouterr().out
