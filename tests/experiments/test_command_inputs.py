"""Awkward and bad inputs, through the command line."""

import os
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, PngImagePlugin

import commands
import toys
from commands import attack, read_run
from querax_experiments import catalog, cli
from querax_experiments.data import folders
from querax_experiments.data.classes import Classes, read_class_names, read_classes
from querax_experiments.data.images import read_image
from querax_experiments.data.names import ImageNames
from querax_experiments.runs.classifier import load_classifier
from querax_experiments.runs.store import RunFolder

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


def with_palette():
    """Gives each pixel an entry of its own, since `quantize` may merge close colours."""
    image = Image.fromarray(np.arange(60, dtype=np.uint8).reshape(6, 10))
    image.putpalette(PIXELS.tobytes())
    return image, {}


def half_transparent():
    alpha = np.where(np.arange(10) < 5, 0, 255).astype(np.uint8)
    return Image.fromarray(np.dstack([PIXELS, np.broadcast_to(alpha, (6, 10))])), {}


@pytest.mark.parametrize(
    ("name", "make", "expected"),
    [
        ("grey.png", lambda: (Image.fromarray(GREY[..., 0]), {}), GREY),
        ("deep.png", lambda: (Image.fromarray(GREY[..., 0].astype(np.uint16) * 257), {}), GREY),
        ("cmyk.tif", lambda: (Image.fromarray(PIXELS).convert("CMYK"), {}), PIXELS),
        ("palette.GIF", with_palette, PIXELS),
        ("横向き.PNG", rotated_by_exif, PIXELS),
        ("alpha.png", half_transparent, np.where(np.arange(10)[:, None] < 5, 255, PIXELS)),
    ],
)
def test_files_are_read_as_a_viewer_shows_them(tmp_path, name, make, expected):
    image, options = make()
    image.save(tmp_path / name, **options)
    assert folders.list_images(tmp_path) == [name]
    np.testing.assert_array_equal(read_image(tmp_path / name, (6, 10, 3)), expected)


@pytest.mark.parametrize(
    ("name", "kind", "white"),
    [
        ("unit.tif", np.float32, 1),
        ("bytes.tif", np.float32, 255),
        ("bytes.tif", np.int32, 255),
        ("deep.tif", np.int32, 65535),
        ("deep.tif", ">u2", 65535),
    ],
)
def test_deep_pictures_are_scaled_by_their_range(tmp_path, name, kind, white):
    Image.fromarray((GREY[..., 0] * float(white) / 255).astype(kind)).save(tmp_path / name)
    np.testing.assert_array_equal(read_image(tmp_path / name, (6, 10, 3)), GREY)


def test_twelve_bits_are_read_if_the_file_declares_them(tmp_path):
    (tmp_path / "a.pgm").write_bytes(b"P2 3 1 4095 0 257 819")
    assert read_image(tmp_path / "a.pgm", (1, 3, 1)).ravel().tolist() == [0, 16, 51]


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        (np.uint16([0, 4095]), "reach only about 4095 of 65535"),
        (np.uint16([0, 255]), "reach only about 255 of 65535"),
        (np.float32([0, 7.5]), "reach only about 7.5 of 255"),
        (np.float32([-1, 1]), "run from -1 to 1"),
        (np.float32([0, np.nan]), "run from nan"),
        (np.int32([0, 70_000]), "run from 0 to 70000"),
    ],
)
def test_an_unclear_range_is_named(tmp_path, values, cause):
    Image.fromarray(values[None]).save(tmp_path / "a.tif")
    with pytest.raises(ValueError, match=f"a.tif: its values {cause}"):
        read_image(tmp_path / "a.tif", (1, 2, 1))


def test_twelve_bits_in_16_bit_colours_are_named(tmp_path):
    def read(*colour):
        with (tmp_path / "a.png").open("wb") as file:
            file.write(b"\x89PNG\r\n\x1a\n")
            PngImagePlugin.putchunk(file, b"IHDR", struct.pack(">IIB4B", 1, 1, 16, 2, 0, 0, 0))
            PngImagePlugin.putchunk(file, b"IDAT", zlib.compress(struct.pack(">x3H", *colour)))
            PngImagePlugin.putchunk(file, b"IEND")
        return read_image(tmp_path / "a.png", (1, 1, 3)).ravel().tolist()

    assert read(65535, 257, 0) == [255, 1, 0]
    with pytest.raises(ValueError, match="unclear which value is white"):
        read(4095, 16, 0)


@pytest.mark.slow
@pytest.mark.parametrize("size", [(375, 500), (500, 333), (257, 259), (100, 151)])
def test_crop_is_torchvisions(tmp_path, size):
    from torchvision import transforms

    picture = Image.fromarray(np.round(toys.pictures(1, (*size, 3))[0] * 255).astype(np.uint8))
    picture.save(tmp_path / "a.png")
    expected = transforms.CenterCrop(224)(transforms.Resize(256)(picture))
    np.testing.assert_array_equal(read_image(tmp_path / "a.png", (224, 224, 3), "crop"), expected)


def test_a_crop_begins_at_a_whole_pixel(tmp_path):
    pixels = np.round(toys.pictures(1, (8, 11, 3))[0] * 255).astype(np.uint8)
    Image.fromarray(pixels).save(tmp_path / "a.png")
    cropped = read_image(tmp_path / "a.png", (7, 7, 3), "crop")
    np.testing.assert_array_equal(cropped, pixels[:7, 2:9])


def test_strays_are_skipped_and_a_corrupt_image_is_named(images, tmp_path, capsys):
    for stray in (".DS_Store", "notes.txt", "._0.png"):
        (images / stray).write_text("no picture")
    (images / "cut.png").write_bytes(next(images.glob("*/0.png")).read_bytes()[:90])
    for broken in ("gone.png", "eel2"):
        (images / broken).symlink_to("absent")
    (images / "loop").symlink_to(images)
    os.mkfifo(images / "pipe.png")
    assert attack(images, tmp_path / "run") == 0
    warnings = capsys.readouterr().err
    assert all(name in warnings for name in ("cut.png", "gone.png", "eel2", "pipe.png"))
    assert len(read_run(tmp_path / "run")) == 4


def test_a_run_inside_the_image_folder_resumes(images):
    assert attack(images, images / "run") == 0
    assert list(images.glob("run/*/*/*.png"))
    assert attack(images, images / "run", "--budget=210") == 0
    assert len(read_run(images / "run")) == 4


def test_a_tilde_is_the_home_folder(images, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(images)
    (tmp_path / "flags").write_text("--images=~/images")
    assert attack("absent", "~/run", "--flagfile=~/flags") == 0
    assert len(read_run(tmp_path / "run")) == 4


@pytest.mark.parametrize(
    ("line", "image"),
    [
        ("0/0001.png", "0/0001.png"),
        ("1\\0001", "1/0001.png"),
        ("./a.png", "a.png"),
        ("a.png", "a.png"),
        ("photos/1/a.png", "1/a.png"),
        ("cafe\u0301.png", "1/caf\u00e9.png"),
        ("caf\u00e9", "1/caf\u00e9.png"),
    ],
)
def test_a_list_names_images_in_any_usual_way(line, image):
    files = ["0/0001.png", "1/0001.png", "1/a.png", "1/caf\u00e9.png", "a.png"]
    names = ImageNames(files, Path("photos"))
    assert names.find(line) == names.find(str(Path("photos", image).absolute())) == image
    with pytest.raises(ValueError, match=r"'0001\.png' may be 0/0001\.png or 1/0001\.png"):
        names.find("0001.png")


def test_labels_follow_names_and_wordnet_ids_and_never_positions():
    imagenet = read_classes("imagenet")
    files = ["n02123045/a.jpg", "Goldfish/b.jpg", "great_white_shark/c.jpg", "17/d.jpg", "e.jpg"]
    labels = folders.labels_from_folders(files, imagenet)
    assert list(labels.values()) == [[281], [1], [2], [17], []]
    with pytest.raises(ValueError, match="the folder 'unicorn' is not"):
        folders.labels_from_folders(["unicorn/a.jpg"], imagenet)


@pytest.mark.parametrize(
    "text",
    [
        "image,label\na.png,cat\nb/c.png,dog\nb/c.png,0\n",
        'image,label,note\na,cat,"two\nlines"\nc.png,dog,5" wide\nb/c,0\n',
        "sep=;\nLabels, checked twice\n\nimage;label\na.png;cat\nb/c.png;dog\nb/c.png;0\n",
        "image;label\na.png;cat\nb/c.png;dog\nb/c.png;0\n",
        '\ufeffLabel , Image\r\n"Cat","./a.png"\r\n\r\ndog, b\\c.png\r\nant,b/c.png',
    ],
)
def test_label_tables_read_alike_however_they_were_saved(tmp_path, text):
    (tmp_path / "labels.csv").write_bytes(text.encode())
    labels = folders.labels_from_table(
        ImageNames(["a.png", "b/c.png"]), CLASSES, tmp_path / "labels.csv"
    )
    assert labels == {"a.png": [2], "b/c.png": [0, 3]}


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"a.png,cat", "the header"),
        (b"image,label\nz.png,cat", "line 2: 'z.png' is not an image"),
        (b"image,label\na.png,yak", "line 2: 'yak' is not"),
        (b"image,label\na.png,cat,dog", "own row"),
        (b'image,label,note\n\na.png,1,"big\na.png,2,\na.png,3,', "line 3: .* check its quotes"),
        (b'image,label,note\na.png,1,"big\na.png,2,"small"', "line 2: .* check its quotes"),
        ("image,label\na.png,cat".encode("utf-16"), "not UTF-8"),
    ],
)
def test_bad_label_tables_name_the_cause(tmp_path, content, cause):
    (tmp_path / "labels.csv").write_bytes(content)
    with pytest.raises(ValueError, match=cause):
        folders.labels_from_table(ImageNames(["a.png"]), CLASSES, tmp_path / "labels.csv")


def test_accents_in_file_names_match_however_they_are_spelled(tmp_path):
    (tmp_path / "labels.csv").write_text("image,label\n\u00e9.png,cat", encoding="utf-8")
    labels = folders.labels_from_table(
        ImageNames(["e\u0301.png"]), CLASSES, tmp_path / "labels.csv"
    )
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
    flags = f"--attack={names}", "--goal=targeted", "--budget=1500"
    assert attack(images, run, *flags, *commands.surrogate_for(names)) == 0
    rows = read_run(run)
    assert len(rows) == 4 * len(names.split(","))
    assert set(rows.job[rows.found == "True"]) == set(rows.job)
    needs_start = rows.job.str.match(r".*(auto|sparseevo|cgba|rays|pointwise|hsja|random)")
    assert ((rows.start != "") == needs_start).all()
    assert commands.verify(run) == cli.main(["report", str(run)]) == 0


def test_a_label_only_model_is_attacked_and_verified(images, tmp_path):
    assert attack(images, tmp_path / "run", "--model=commands:labels_model") == 0
    assert set(read_run(tmp_path / "run").found) == {"True"}
    assert commands.verify(tmp_path / "run") == 0


def test_numbers_may_be_fractions(images, tmp_path):
    assert catalog.parse_attack("square:radius=4/255").radius == 4 / 255
    assert attack(images, tmp_path / "run", "--stop_at=4/255") == 0
    assert RunFolder(tmp_path / "run").plan().settings.stop_at == 4 / 255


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
        ("--stop_at=4/0", "'4/0' is not a number"),
        ("--precision=half", "auto|highest|fast"),
        ("--onnx_mean=0.5", "only for an .onnx file"),
        ("--coordinator=nowhere", "HOST:PORT"),
        ("--mask=absent.png", "absent.png"),
        ("--model=commands:probabilities_model --attack=adaptive_gsbak", "outputs='probabilities'"),
        ("--model=commands:labels_model --attack=adaptive_gsbak", "needs scores"),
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
    assert attack(images, tmp_path / "run", *flag.split()) != 0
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
