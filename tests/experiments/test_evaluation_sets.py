"""Which images a run attacks, and at which targets."""

import collections
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

import commands
import toys
from commands import attack, read_run
from querax_experiments import cli
from querax_experiments.data import folders
from querax_experiments.data.classes import Classes
from querax_experiments.runs.cases import job_cases
from querax_experiments.runs.manifest import Job, Source

CLASSES = Classes(commands.CLASS_NAMES)
RANKING = toys.ranking(toys.pictures(90))


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    """90 images, of which every third is in the folder of its runner-up."""
    folder = commands.write_images(tmp_path_factory.mktemp("images"), 90)
    for index in range(0, 90, 3):
        path = next(folder.glob(f"*/{index}.png"))
        path.rename(folder / commands.CLASS_NAMES[RANKING[index, 1]] / path.name)
    return folder


def planned(images, out, *flags):
    assert attack(images, out, "--budget=2", *flags) == 0
    rows = read_run(out)
    return rows.assign(number=rows.image.str.extract(r"(\d+)")[0].astype(int))


def test_a_correct_sample_is_full_seeded_and_no_measure_of_accuracy(images, tmp_path, capsys):
    flags = "--sample=correct", "--limit=20"
    first, again, other = (
        planned(images, tmp_path / name, *flags, f"--seed={seed}").number
        for name, seed in zip("abc", (0, 0, 1), strict=True)
    )
    assert len(first) == 20
    assert all(first % 3)
    assert set(first) == set(again) != set(other)
    assert "100.0%" not in capsys.readouterr().out


def test_a_balanced_sample_has_as_many_of_each_class(images, tmp_path):
    rows = planned(images, tmp_path, "--sample=balanced", "--limit=12")
    assert all(rows.number % 3)
    assert list(collections.Counter(rows.labels).values()) == [2] * 6


@pytest.mark.parametrize(("choice", "ranks"), [("best", [1, 2]), ("worst", [5, 4])])
def test_targets_are_the_best_or_worst_other_classes(images, tmp_path, choice, ranks):
    flags = f"--target_choice={choice}", "--k=2", "--sample=correct", "--limit=8"
    for row in planned(images, tmp_path, *flags).itertuples():
        assert list(map(int, row.targets.split())) == RANKING[row.number, ranks].tolist()


@pytest.mark.parametrize("choice", ["image", "random"])
def test_each_image_meets_every_other_class_from_a_correct_start(images, tmp_path, choice):
    flags = f"--target_choice={choice}", "--targets_per_image=5", "--sample=correct", "--limit=4"
    rows = planned(images, tmp_path, "--attack=commands:ShrinkFromStart", *flags)
    assert len(rows) == 20
    for _, cases in rows.groupby("image"):
        assert {*cases.targets, *cases.labels} == set("012345")
    for row in rows.itertuples():
        assert row.start.split("/")[1] == commands.CLASS_NAMES[int(row.targets)]
    assert set(rows.found) == {"True"}


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--sample=balanced", "needs --limit"),
        ("--target_choice=best --goal=untargeted", "need --goal=targeted"),
        ("--targets_per_image=6", "only 5 sets"),
        ("--target_choice=worst --targets_per_image=3 --k=2", "too large"),
        ("--target_choice=best --attack=sparseevo --model=commands:labels_model", "gives scores"),
    ],
)
def test_a_set_that_cannot_be_drawn_names_the_cause(images, tmp_path, flags, cause, capsys):
    assert attack(images, tmp_path, *flags.split()) != 0
    assert cause in capsys.readouterr().err


def test_finding_targets_takes_a_few_steps_for_each_image(monkeypatch):
    labels = [1, *[0] * 200, 2, 3, *[0] * 200]
    sources = [Source(str(i), "", [label], False, [label], True) for i, label in enumerate(labels)]
    settings = SimpleNamespace(
        source_set="labels", sample="all", targets=[], target_choice="image", targets_per_image=2
    )
    looks = []
    monkeypatch.setattr(Source, "can_donate", lambda source, _: not looks.append(source))
    cases = job_cases(Job("", "sparseevo", {}, "l0", "targeted", 1), settings, sources)
    targets = [case.targets[0] for case in cases]
    assert targets == [0, 2, *[2, 3] * 200, 3, 0, 0, 1, *[1, 2] * 200]
    assert len(looks) < 5 * len(sources)


def test_reports_give_means_sparsity_and_accuracy_under_attack(images, tmp_path):
    rows = planned(images, tmp_path, "--attack=adaptive_sparseevo", "--limit=12", "--budget=60")
    assert cli.main(["report", str(tmp_path), "--budgets=60", "--l0_thresholds=1"]) == 0
    pixels = rows.distance.astype(float)
    medians, rates = (pd.read_csv(tmp_path / f"report/{n}.csv") for n in ("distance", "success"))
    assert 0 < np.sum(pixels == 0) < np.sum(pixels <= 1) < 12
    assert medians["mean"][0] == pytest.approx(pixels[pixels > 0].mean())
    assert medians.median_sparsity[0] == pixels[pixels > 0].median() / 64
    assert rates.accuracy_under_attack[0] == pytest.approx(np.mean(pixels > 1))


def test_voc_annotations_give_each_object_once_and_no_parts(tmp_path):
    objects = "".join(f"<object><name>{name}</name></object>" for name in ("dog", "ant", " dog"))
    part = "<object><name>bee</name><part><name>head</name></part></object>"
    (tmp_path / "a.xml").write_bytes(f"\ufeff<annotation>{objects}{part}</annotation>".encode())
    (tmp_path / "b.XML").write_text("<annotation></annotation>")
    files = ["x/a.jpg", "b.jpg", "c.jpg"]
    assert folders.labels_from_annotations(files, CLASSES, tmp_path) == {"x/a.jpg": [0, 1, 3]}
    (tmp_path / "c.xml").write_text("<annotation><object>")
    with pytest.raises(ValueError, match=r"c\.xml: no element found"):
        folders.labels_from_annotations(files, CLASSES, tmp_path)


def test_an_image_list_and_a_label_count_narrow_the_images(images, tmp_path, capsys):
    listing = tmp_path / "list.txt"
    listing.write_text("4\r\n7.png\r\n8\r\n9\r\n\r\n", encoding="utf-8-sig")
    assert set(planned(images, tmp_path / "a", f"--image_list={listing}").number) == {4, 7, 8, 9}
    assert attack(images, tmp_path / "b", "--label_count=2") == 1
    assert "no image has exactly 2" in capsys.readouterr().err
    listing.write_text("4\n400")
    assert attack(images, tmp_path / "b", f"--image_list={listing}") == 1
    assert "'400'" in capsys.readouterr().err
