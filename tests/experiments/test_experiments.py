"""The papers' flagfiles name real things, and run through to their tables and figures."""

import collections
import re

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import commands
import querax
import querax_models
import toys
from querax_experiments import cli
from querax_experiments.catalog import parse_attack
from querax_experiments.commands import attack, usage
from querax_experiments.data import datasets
from querax_experiments.papers import definitions

SHIPPED = definitions.shipped()
SHAPE, CLASSES = (16, 16, 3), 120
WEIGHTS = np.random.default_rng(0).normal(size=(np.prod(SHAPE), CLASSES)).astype(np.float32)


def wide_logits(images):
    return (images.reshape(len(images), -1) - 0.5) @ WEIGHTS


def wide_model():
    """Has classes enough for the largest K."""
    return toys.host(wide_logits, backward=lambda x, slopes: (slopes @ WEIGHTS.T).reshape(x.shape))


def test_every_table_and_figure_has_a_flagfile(capsys):
    ranges = {"gsbak_table": (1, 11), "gsbak_figure": (4, 12)}
    ranges |= {"sparseevo_table": (2, 5), "sparseevo_figure": (4, 9)}
    assert cli.main(["experiment"]) == 0
    listed = set(capsys.readouterr().out.split())
    for stem, (first, last) in ranges.items():
        assert {f"{stem}{number}" for number in range(first, last + 1)} <= listed


@pytest.mark.parametrize("name", SHIPPED)
def test_a_flagfile_names_real_models_data_and_attacks(name):
    for run in definitions.read_runs(SHIPPED[name]).values():
        card = querax_models.card(run.model)
        assert card.hub_id or run.weights
        data = re.fullmatch(r"tfds:(.*)/(test|validation)", run.images)[1]
        assert data in datasets._TFDS_FEATURES
        assert len(card.class_names) == {"cifar10": 10, "imagenet2012": 1000, "voc/2012": 20}[data]
        attacks, _, ks = attack.sweep(run)
        assert max(ks) < len(card.class_names) / 2
        assert all(isinstance(parse_attack(text), querax.Attack) for text in attacks)
        assert max(usage.numbers(run, "budgets", int), default=0) <= run.budget
        assert run.table or run.figure


def test_experiments_that_share_a_run_name_share_the_run():
    stored, versions = list(usage.new_flags(attack.define_flags)), collections.defaultdict(set)
    for path in SHIPPED.values():
        for name, run in definitions.read_runs(path).items():
            versions[name].add(repr([run[flag].value for flag in stored]))
    assert [name for name, settings in versions.items() if len(settings) > 1] == []


@pytest.fixture(scope="module")
def toy_flags(tmp_path_factory):
    """Images of 20 classes, of which every second also has a label that ranks last."""
    folder, pictures = tmp_path_factory.mktemp("toy"), toys.pictures(400, SHAPE)
    ranking = np.argsort(-wide_logits(pictures), axis=1)
    rows = ["image,label"]
    for count, index in enumerate(np.flatnonzero(ranking[:, 0] < 20)):
        Image.fromarray(np.round(pictures[index] * 255).astype(np.uint8)).save(
            folder / f"{index}.png"
        )
        rows += [f"{index}.png,{label}" for label in ranking[index, [0, -1][: 1 + count % 2]]]
    (folder / "labels.csv").write_text("\n".join(rows))
    model = "--model=test_experiments:wide_model", "--image_size=16", "--resize=squash"
    data = f"--images={folder}", f"--labels={folder / 'labels.csv'}"
    return [*model, *data, "--limit=2", "--budget=100", "--batch_size=2"]


def test_a_flagfile_of_ones_own_gives_the_measures_of_its_rows(toy_flags, tmp_path):
    lines = "# Mine.", "--attack=sparseevo", "--table=median,success", "--thresholds=0.02"
    lines += "--figure=distance_by_queries,gallery", "--run=one", "--run=two", "--seed=1"
    (tmp_path / "mine.flags").write_text("\r\n".join(lines), encoding="utf-8-sig")
    arguments = [str(tmp_path / "mine.flags"), f"--out={tmp_path}", *toy_flags, "--limit=5"]
    assert cli.main(["experiment", *arguments]) == 0
    table = pd.read_csv(tmp_path / "mine.csv").set_index(["panel", "measure"]).value
    for run in ("one", "two"):
        sparsity = commands.read_run(tmp_path / "runs" / run).distance.astype(float) / 256
        assert table[run, "median sparsity"] == pytest.approx(sparsity.median())
        assert table[run, "success rate (%)"] == pytest.approx(100 * np.mean(sparsity <= 0.02))
    assert Image.open(tmp_path / "mine.png").width > 500
    assert Image.open(tmp_path / "mine-gallery.png").width > 500


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["gsbak_table99"], "no experiment or flagfile"),
        (["gsbak_table1", "--runs=absent"], "has no run 'absent'"),
        (["gsbak_table1", "--table=mode"], "--table takes any of"),
        (["gsbak_table1", "--thresholds=-1"], "positive numbers"),
        (["sparseevo_table5", f"--images={commands.TESTS}/stored"], "no weights file"),
    ],
)
def test_a_mistake_is_named_before_anything_is_written(arguments, cause, tmp_path, capsys):
    assert cli.main(["experiment", *arguments, f"--out={tmp_path / 'out'}"]) != 0
    assert cause in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


@pytest.fixture(scope="module")
def shared_out(tmp_path_factory):
    return tmp_path_factory.mktemp("experiments")


@pytest.mark.slow
@pytest.mark.parametrize("name", SHIPPED)
def test_a_flagfile_runs_at_toy_scale(name, toy_flags, shared_out):
    assert cli.main(["experiment", name, f"--out={shared_out}", *toy_flags]) == 0
    runs = definitions.read_runs(SHIPPED[name]).values()
    if panels := {run.panel for run in runs if run.table}:
        table = pd.read_csv(shared_out / f"{name}.csv")
        assert set(table.panel) == panels
        assert (table.images > 0).all()
        assert table.value.notna().all()
        assert "\\begin{tabular}" in (shared_out / f"{name}.tex").read_text()
    for kind in {kind for run in runs for kind in run.figure}:
        picture = Image.open(shared_out / f"{name}{'-gallery' * (kind == 'gallery')}.png")
        assert np.asarray(picture).std() > 10
