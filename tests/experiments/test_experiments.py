"""The papers' flagfiles name real things, and run through to their tables and figures."""

import collections
import re

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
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
        is_gsbak = name.startswith("gsbak")
        assert all(run[flag].present for flag in ("resize", "failures", "precision"))
        assert run.precision == "highest"
        assert run.resize == ("crop" if data == "imagenet2012" and not is_gsbak else "squash")
        assert run.failures == ("dropped" if is_gsbak else "infinite")
        scaled = [text for text in attacks if text.startswith("gsbak") and "inception" in run.model]
        assert all(parse_attack(text).input_scale == 0.5 for text in scaled)


def flags_of(path):
    return {name: run.flag_values_dict() for name, run in definitions.read_runs(path).items()}


@pytest.mark.parametrize("name", ["gsbak_figure11", "sparseevo_table3"])
def test_what_show_prints_is_the_whole_experiment(name, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert cli.main(["experiment", name, "--show"]) == 0
    shown, saved = capsys.readouterr().out, tmp_path / "saved.flags"
    saved.write_text(shown)
    assert "--flagfile" not in shown
    assert definitions.title(saved) == definitions.title(SHIPPED[name])
    assert flags_of(saved) == flags_of(SHIPPED[name])


def test_ones_own_includes_start_at_the_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "seed.flags").write_text("--seed=7")
    (mine := tmp_path / "elsewhere" / "mine.flags").parent.mkdir()
    mine.write_text("--flagfile=seed.flags\n--flagfile=papers:gsbak_table7")
    (run,) = definitions.read_runs(mine).values()
    assert (run.seed, run.model, run.budget) == (7, "resnet50", 40000)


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
    model = f"--model={__name__}:wide_model", "--image_size=16", "--resize=squash"
    data = f"--images={folder}", f"--labels={folder / 'labels.csv'}"
    return [*model, "--model_name=toy", *data, "--limit=2", "--budget=100", "--batch_size=2"]


@pytest.fixture
def drawn(monkeypatch):
    """The figures that have been saved, by their files' names."""
    figures, save = {}, Figure.savefig

    def note_and_save(figure, path):
        figures[path.name] = figure
        save(figure, path)

    monkeypatch.setattr(Figure, "savefig", note_and_save)
    return figures


def test_a_flagfile_of_ones_own_gives_the_measures_of_its_rows(toy_flags, drawn, tmp_path):
    lines = "# Mine.", "--attack=sparseevo", "--table=median,success", "--thresholds=0.02"
    lines += "--figure=distance_by_queries,gallery", "--run=one", "--run=two", "--seed=1"
    (tmp_path / "mine.flags").write_text("\r\n".join(lines), encoding="utf-8-sig")
    arguments = [str(tmp_path / "mine.flags"), f"--out={tmp_path}", *toy_flags, "--limit=5"]
    assert cli.main(["experiment", *arguments]) == 0
    table = pd.read_csv(tmp_path / "mine.csv").set_index(["panel", "measure"]).value
    for run, axes in zip(("one", "two"), drawn["mine.png"].axes, strict=True):
        sparsity = commands.read_run(tmp_path / "runs" / run).distance.astype(float) / 256
        assert axes.get_title() == f"{run}: toy"
        assert axes.get_ylabel() == "median sparsity, with quartiles"
        assert axes.lines[0].get_xydata()[-1] == pytest.approx([100, sparsity.median()])
        assert table[run, "median sparsity"] == pytest.approx(sparsity.median())
        assert table[run, "success rate (%)"] == pytest.approx(100 * np.mean(sparsity <= 0.02))
    pictures = [axes.images[0].get_array() for axes in drawn["mine-gallery.png"].axes]
    assert len(pictures) == 2 * 3 * 3  # Runs, images, and the source, result and difference.
    with np.load(min(tmp_path.glob("runs/one/*/*/images.npz"))) as stored:
        np.testing.assert_allclose(pictures[0], stored["source"][0] / 255, atol=1e-6)
        np.testing.assert_array_equal(pictures[1], stored["adversarial"][0])


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["gsbak_table99"], "no experiment or flagfile"),
        (["gsbak_table1", "--runs=absent"], "has no run 'absent'"),
        (["gsbak_table1", f"--images={commands.TESTS}/stored", "--model=a.onnx"], "a.onnx"),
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
def test_a_flagfile_runs_at_toy_scale(name, toy_flags, drawn, shared_out):
    assert cli.main(["experiment", name, f"--out={shared_out}", *toy_flags]) == 0
    runs = definitions.read_runs(SHIPPED[name]).values()
    if panels := {run.panel for run in runs if run.table}:
        table = pd.read_csv(shared_out / f"{name}.csv")
        assert set(table.panel) == panels
        assert (table.images > 0).all()
        assert (table.value.notna() == (table.counted > 0)).all()
        assert "\\begin{tabular}" in (shared_out / f"{name}.tex").read_text()
    if curved := {run.panel for run in runs if set(run.figure) - {"gallery"}}:
        plots = drawn[f"{name}.png"].axes
        assert {axes.get_title().partition(": toy")[0] for axes in plots} == curved
        for run in runs:
            lines = [
                line
                for axes in plots
                if axes.get_title().startswith(run.panel)
                for line in axes.lines
            ]
            methods = {line.get_label().partition(", ")[0] for line in lines}
            assert methods >= {re.sub(r":radius=\d+", "", text) for text in run.attack}
        rates = [
            line.get_ydata() for axes in plots if "%" in axes.get_ylabel() for line in axes.lines
        ]
        assert all(((rate >= 0) & (rate <= 100)).all() for rate in rates)
    if shown := [run for run in runs if "gallery" in run.figure]:
        captions = "\n".join(axes.get_title() for axes in drawn[f"{name}-gallery.png"].axes)
        for run in shown:
            assert run.panel in captions
            assert all(f"K={k}" in captions for k in run.k or [1])
