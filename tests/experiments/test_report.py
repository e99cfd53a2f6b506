import dataclasses
import functools
import re
import shutil
import subprocess
from math import inf

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from matplotlib.figure import Figure

import querax
import written_runs
from querax_experiments import cli
from querax_experiments.papers import measures
from querax_experiments.report import (
    best,
    curves,
    formats,
    gallery,
    grid,
    latex,
    outcomes,
    statistics,
    tables,
)
from querax_experiments.runs.store import Part, RunFolder

RESULTS = {"=1+1.png": 0.02, "<b>.png": 0.01, "50%_$&.png": 0.04, "é.png": 0.03}
MODEL = "=a_$<i>$"
distances = st.lists(st.floats(0.01, 100) | st.just(np.inf), min_size=1, max_size=30).map(np.array)


@pytest.fixture
def run(tmp_path):
    return functools.partial(written_runs.write, tmp_path)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """The report on an experiment's folder, which holds two runs."""
    folder = tmp_path_factory.mktemp("experiment")
    write = functools.partial(written_runs.write, folder / "runs", "rays", norm="linf")
    write(RESULTS | {"<b>.png": 0.5, "é.png": 0.015}, name="a", model_name=MODEL, checked=False)
    write(RESULTS, name="b", model_name=MODEL)
    assert cli.main(["report", str(folder), "--budgets=3,100", "--linf_thresholds=6/255"]) == 0
    return folder / "report"


@pytest.fixture(scope="module")
def outcome(folder):
    return outcomes.read_runs([RunFolder(folder.parent / "runs" / "b")])[0]


@given(distances)
def test_quartiles_are_numpys_with_failures_at_infinity(distances):
    expected = np.quantile(np.minimum(distances, 1e30), [0.5, 0.25, 0.75])
    expected = np.where(expected > 100, np.inf, expected)
    np.testing.assert_allclose(statistics.quartiles(distances), expected)


def test_the_medians_interval_needs_six_images():
    assert statistics.median(np.arange(1.0, 6)) == (3, 0, np.inf)
    assert statistics.median(np.arange(1.0, 7)) == (3.5, 1, 6)
    # Of 20 fair coins, at most 5 are heads with probability 0.021, and at most 6 with 0.058.
    assert statistics.median(np.arange(1.0, 21)) == (10.5, 6, 15)


def test_the_mean_has_students_interval_unless_an_image_failed():
    # The standard error is 1 / sqrt(3), and the quantile for two degrees of freedom is 4.303.
    assert statistics.mean(np.float32([9, 10, 11])) == pytest.approx((10, 7.516, 12.484), abs=1e-3)
    assert statistics.mean(np.float32([9, 10, np.inf])) == (np.inf, 0, np.inf)


@pytest.mark.parametrize("images", [6, 40])
def test_the_medians_interval_covers_the_true_median(images):
    samples = np.random.default_rng(0).random((400, images))
    medians = map(statistics.median, samples)
    assert np.mean([m.low <= 0.5 <= m.high for m in medians]) > 0.93


def test_rates_have_wilsons_interval():
    assert statistics.rate(np.arange(10) < 8) == pytest.approx((0.8, 0.4902, 0.9433), abs=1e-4)


def test_a_failure_counts_and_an_image_that_met_the_goal_is_only_an_error(outcome):
    rows = outcome.rows.assign(status=["already_adversarial"] + ["budget_spent"] * 3)
    history = querax.History(np.arange(3), np.array([1, 5, 9]), np.float32([0, 0.1, 0.2]))
    outcome = dataclasses.replace(outcome, rows=rows, history=history)
    assert outcome.fooled(9, 0.1).tolist() == outcome.fooled(8).tolist() == [True, False, False]
    assert outcome.fooled(9).tolist() == [True, True, False]
    assert outcome.withstood(9, 0.1).mean() == 2 / 4


def test_tables_agree_with_the_rows_and_keep_failures_in_the_denominator(folder):
    medians, rates, images = (
        pd.read_csv(folder / f"{name}.csv") for name in ("distance", "success", "images")
    )
    assert list(medians.attack.unique()) == [best.NAME, "rays (a)", "rays (b)"]
    assert rates.attack[0] == images.attack[0] == best.NAME
    assert medians["median"].tolist() == pytest.approx([inf, 0.0175, inf, 0.03, inf, 0.025])
    assert rates.threshold[:2].tolist() == pytest.approx([6 / 255, inf])
    assert set(rates.images) == {4}
    assert rates.successes[:4].tolist() == [0, 0, 3, 4]
    assert images.distance[:4].tolist() == [0.02, 0.01, 0.04, 0.015]


def test_the_curves_pass_through_the_rows_and_say_what_they_show(outcome):
    figure = curves.overview(grid.arrange([outcome], [], {"linf": [0.025]})[0])
    medians, by_queries, by_threshold = (axes.lines[0].get_xydata() for axes in figure.axes)
    assert medians[-1] == pytest.approx([100, 255 * 0.025])
    assert figure.axes[0].yaxis.get_major_formatter()(4) == "4/255"
    assert by_queries[[0, -1]].tolist() == [[0, 0], [100, 50]]
    final = 255 * outcome.rows.distance
    assert by_threshold[:, 1].tolist() == [100 * np.mean(final <= x) for x in by_threshold[:, 0]]
    assert set(by_threshold[:, 1]) >= {0, 100}
    assert MODEL in figure.get_suptitle()
    assert [text.get_text() for text in figure.legends[0].texts] == ["rays, 4 images"]
    assert [axes.get_ylabel().split("with ")[1] for axes in figure.axes[:2]] == [
        "quartiles",
        "95% interval",
    ]


def test_equal_curves_do_not_hide_each_other(run):
    rows = written_runs.group(run("gsbak", RESULTS), run("cgba", RESULTS))
    curves.distance_by_queries("", rows, axes := Figure().add_subplot())
    combined, first, second = axes.lines
    assert combined.get_linewidth() > 3 * first.get_linewidth()
    assert combined.get_zorder() < first.get_zorder()
    assert first.get_marker() != second.get_marker()
    assert first.get_markevery()[0] != second.get_markevery()[0]


@pytest.mark.parametrize(("change", "caption"), [(1, "difference"), (0.1, "magnified 5 times")])
def test_a_difference_is_never_shrunk(change, caption):
    source = np.zeros((4, 4, 3))
    assert gallery.magnified_difference("l2", source, source + change)[1].endswith(caption)


def test_examples_are_in_order_of_distance_and_read_their_batch_once(outcome, monkeypatch):
    reads, read = [], Part.images
    monkeypatch.setattr(Part, "images", lambda part: reads.append(part) or read(part))
    examples = gallery.typical_examples(outcome, 4)
    assert reads == outcome.parts
    changes = [np.max(example.result - example.source) for example in examples]
    assert changes == pytest.approx(np.tanh(sorted(RESULTS.values())))


def test_users_text_stays_text(folder):
    page, tex = ((folder / name).read_text("utf-8") for name in ("report.html", "tables.tex"))
    assert "&lt;b&gt;.png" in page
    assert "<b>.png" not in page
    assert "<i>" not in page
    assert r"=a\_\$\textless{}i\textgreater{}\$" in tex.replace(r"\allowbreak{}", "")
    assert {name[2:] for name in pd.read_csv(folder / "images.csv").image} == set(RESULTS)
    assert formats.to_csv(pd.DataFrame({"a": ["=1", "b"], "c": [-1, 2]})).split()[1] == "'=1,-1"


def test_the_page_is_self_contained_and_the_curves_are_written(folder):
    page = (folder / "report.html").read_text("utf-8")
    assert page.count("src=") == page.count('src="data:image/png') == 2 + 2 * 4 * 3
    assert "href=" not in page
    for kind in ("curves", "accuracy"):
        assert next(folder.glob(f"{kind}-*.pdf")).read_bytes().startswith(b"%PDF")
        assert next(folder.glob(f"{kind}-*.png")).read_bytes().startswith(b"\x89PNG")


def test_the_page_gives_the_answer_first_and_then_its_doubts(folder):
    page = (folder / "report.html").read_text("utf-8")
    order = "clean accuracy of 100%", "25% within an L-infinity distance of 6/255", "upper bound"
    order += "<table>", "checks of the model were skipped", "Each attack on", "Damaged: the"
    assert sorted(order, key=page.index) == list(order)
    assert "precision highest" in page
    assert not re.search(r"\b(inf|nan)\b", re.sub(r'src="[^"]*"', "", page))


def test_a_run_in_which_no_image_needed_attacking_is_reported(run, monkeypatch, capsys):
    monkeypatch.setattr(Figure, "savefig", lambda _, path: path.touch())
    folder = run("gsbak", dict.fromkeys("ab", ("already_adversarial", 0)))
    assert cli.main(["report", str(folder.path)]) == 0
    printed = capsys.readouterr().out
    assert printed.startswith("net has a clean accuracy of 0%")
    assert "no images" in printed


def test_a_folder_without_a_run_is_named(tmp_path, capsys):
    assert cli.main(["report", str(tmp_path)]) == 1
    assert f"{tmp_path} is not a run, and holds none" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("drops_failures", "measure", "cell"),
    [
        (False, "median L2 distance,", "too few fooled"),
        (True, "median L2 distance of the successes,", "2 (of 2)"),
    ],
)
def test_a_papers_median_says_whether_it_is_over_the_successes(run, drops_failures, measure, cell):
    (job,) = written_runs.group(run("gsbak", {"a": 1, "b": 3, "c": inf, "d": inf}))
    job = dataclasses.replace(job, budgets=[100], thresholds=[2], drops_failures=drops_failures)
    rows = pd.DataFrame(measures.rows(job, ["median", "success"]))
    medians, rates = measures.readable("Mine.", rows)
    assert measure in medians.caption
    assert medians.cells["100 queries"].tolist() == [cell]
    assert rates.cells["100 queries"][0].startswith("25 [")


def test_an_image_that_never_reached_the_boundary_is_dropped_like_a_failure(run):
    columns = {"first_boundary_distance": [2, 4, -1], "first_boundary_queries": [10, 30, -1]}
    (job,) = written_runs.group(run("gsbak", {"a": 1, "b": 3, "c": inf}, columns=columns))
    for drops_failures, values in ((True, [3, 3, 20, 20]), (False, [4, inf, 30, inf])):
        rows = measures.rows(
            dataclasses.replace(job, drops_failures=drops_failures), ["first_boundary"]
        )
        assert [row["value"] for row in rows] == values


def awkward_tables(run):
    """Returns tables with long names, and more columns, rows and captions than a page holds."""
    results = dict(zip("abcdefg", np.geomspace(1e-5, 0.9, 7), strict=True))
    models = ["timm/vit_tiny_patch16_224.augreg_in21k_ft_in1k", "W" * 60, "[é] *50%_$&#{~^<|>}\\"]
    attacks = ["gsbak:initialization=random:boundary_approach=7", "[M]" * 9]
    folders = [
        run(attack, results, name=f"{i}{j}", model=model, norm="linf", surrogates=models[:1])
        for i, model in enumerate(models)
        for j, attack in enumerate(attacks)
    ]
    thresholds = {"linf": np.geomspace(1e-4, 0.5, 7).tolist()}
    (rows,) = grid.arrange(outcomes.read_runs(folders), range(20, 101, 20), thresholds)
    in_a_panel = [dataclasses.replace(row, task="panel") for row in rows]
    paper = pd.DataFrame(r for row in in_a_panel[:5] for r in measures.rows(row, ["median"]))
    return [
        tables.side_by_side(best.headlines(rows)),
        *(t for task in outcomes.grouped(rows, "task").values() for t in tables.of_task(task)),
        *measures.readable("GSBA^K, Table 1.", paper),
    ]


def test_an_ordinary_table_is_not_split(run):
    results = dict(zip("abcdefg", [0.123, 0.234, 0.345, 1.23, 2.34, 159, inf], strict=True))
    (rows,) = grid.arrange(outcomes.read_runs([run("auto_l2", results, budget=5000)]))
    text = latex.to_latex([tables.side_by_side(rows), *tables.of_task(rows)])
    assert text.count(r"\begin{table}") == 3


def test_a_table_that_is_split_keeps_every_cell():
    values = [[f"r{row}c{column}x" for column in range(30)] for row in range(70)]
    cells = pd.DataFrame(values, columns=[f"column {index}" for index in range(30)])
    text = latex.to_latex([tables.Table("Wide and long.", cells, keys=1)])
    assert text.count("Continued.") == text.count(r"\begin{table}") - 1 > 3
    assert {text.count(cell) for row in values for cell in row[1:]} == {1}


@pytest.mark.slow
@pytest.mark.parametrize("size", ["10pt", "12pt"])
def test_the_tables_fit_the_page_of_article(run, folder, tmp_path, size):
    assert shutil.which("pdflatex"), "this test needs pdflatex and the booktabs package"
    (tmp_path / "awkward.tex").write_text(latex.to_latex(awkward_tables(run)), "utf-8")
    shutil.copy(folder / "tables.tex", tmp_path)
    (tmp_path / "paper.tex").write_text(
        rf"\documentclass[{size}]{{article}}\usepackage{{booktabs}}"
        r"\begin{document}\input{tables}\clearpage\input{awkward}\end{document}"
    )
    command = ["pdflatex", "-interaction=nonstopmode", "-halt-on-error", "paper.tex"]
    compiled = subprocess.run(command, cwd=tmp_path, capture_output=True, errors="replace")
    assert compiled.returncode == 0, compiled.stdout
    assert not re.findall(r"Overfull.*|Float too large.*", compiled.stdout)
