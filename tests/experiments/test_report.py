import dataclasses

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import commands
import querax
from commands import attack, read_run
from querax_experiments import cli
from querax_experiments.report import curves, formats, gallery, grid, outcomes, statistics
from querax_experiments.runs.store import Part, RunFolder

NAMES = ["=1+1.png", "<b>.png", "50%_$&.png", "é.png"]
distances = st.lists(st.floats(0.01, 100) | st.just(np.inf), min_size=1, max_size=30).map(np.array)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("report")
    images = commands.write_images(folder / "images", names=NAMES)
    runs = [folder / "=a_$<i>$", folder / "b"]
    for seed, run in enumerate(runs):
        assert attack(images, run, f"--seed={seed}") == 0
    flags = "--budgets=3,200", "--l2_thresholds=0.1", f"--out={folder}"
    assert cli.main(["report", *map(str, runs), *flags]) == 0
    return folder


@pytest.fixture(scope="module")
def outcome(folder):
    return outcomes.read_runs([RunFolder(folder / "b")])[0]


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
    final = read_run(folder / "b").distance.astype(float)
    medians, rates = (pd.read_csv(folder / name) for name in ("distance.csv", "success.csv"))
    medians, rates = (table[table.attack.str.endswith("b)")] for table in (medians, rates))
    assert medians["median"].tolist() == pytest.approx([np.inf, final.median()])
    assert rates.images.tolist() == [4] * 4
    assert rates.successes.tolist() == [0, 0, (final <= 0.1).sum(), 4]


def test_the_curves_pass_through_the_rows(outcome):
    final = outcome.rows.distance
    threshold = final.median()
    figure = curves.overview(list(grid.apply([outcome], [], [threshold])))
    medians, by_queries, by_threshold = (axes.lines[0].get_xydata() for axes in figure.axes)
    assert medians[-1] == pytest.approx([200, final.median()])
    assert by_queries[[0, -1]].tolist() == [[0, 0], [200, 50]]
    assert by_threshold[:, 1].tolist() == [100 * np.mean(final <= x) for x in by_threshold[:, 0]]
    assert set(by_threshold[:, 1]) >= {0, 100}
    assert [text.get_text() for text in figure.legends[0].texts] == [f"{outcome.method}, n = 4"]


def test_examples_are_in_order_of_distance_and_read_their_batch_once(outcome, monkeypatch):
    reads, read = [], Part.images
    monkeypatch.setattr(Part, "images", lambda part: reads.append(part) or read(part))
    examples = gallery.typical_examples(outcome, 4)
    assert reads == outcome.parts
    lengths = [np.linalg.norm(example.result - example.source) for example in examples]
    assert lengths == pytest.approx(sorted(outcome.rows.distance), rel=1e-4)


def test_users_text_stays_text(folder):
    page, latex = ((folder / name).read_text("utf-8") for name in ("report.html", "tables.tex"))
    assert "&lt;b&gt;.png" in page
    assert "<b>.png" not in page
    assert "<i>" not in page
    assert r"=a\_\$\textless{}i\textgreater{}\$" in latex
    assert {name.split("/")[-1] for name in pd.read_csv(folder / "images.csv").image} == set(NAMES)
    assert formats.to_csv(pd.DataFrame({"a": ["=1", "b"], "c": [-1, 2]})).split()[1] == "'=1,-1"


def test_the_page_is_self_contained_and_the_curves_are_written(folder):
    page = (folder / "report.html").read_text("utf-8")
    assert page.count("src=") == page.count('src="data:image/png') == 1 + 2 * 4 * 3
    assert "href=" not in page
    assert next(folder.glob("curves-*.pdf")).read_bytes().startswith(b"%PDF")
    assert next(folder.glob("curves-*.png")).read_bytes().startswith(b"\x89PNG")


def test_a_run_in_which_no_image_needed_attacking_is_reported(tmp_path, capsys):
    images = commands.write_images(tmp_path / "images", 4)
    rows = [f"{path.relative_to(images)},ant" for path in images.glob("*/*.png")]
    (images / "labels.csv").write_text("\n".join(["image,label", *rows]))
    flags = "--model=commands:constant_model", f"--labels={images / 'labels.csv'}"
    assert attack(images, tmp_path / "run", *flags) == 0
    assert cli.main(["report", str(tmp_path / "run")]) == 0
    assert "no images" in capsys.readouterr().out
