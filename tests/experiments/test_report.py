import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import commands
from commands import attack, read_run
from querax_experiments import cli
from querax_experiments.report import formats, statistics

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


@given(distances)
def test_quartiles_are_numpys_with_failures_at_infinity(distances):
    found = statistics.median(distances)
    expected = np.quantile(np.minimum(distances, 1e30), [0.25, 0.5, 0.75])
    quartiles = [found.first_quartile, found.median, found.third_quartile]
    np.testing.assert_allclose(quartiles, np.where(expected > 100, np.inf, expected))
    assert found.median_low <= found.median <= found.median_high


@pytest.mark.parametrize("images", [3, 6, 40])
def test_the_medians_interval_covers_the_true_median(images):
    samples = np.random.default_rng(0).random((400, images))
    medians = map(statistics.median, samples)
    assert np.mean([m.median_low <= 0.5 <= m.median_high for m in medians]) > 0.93


def test_rates_have_wilsons_interval_and_count_failures():
    rate = statistics.success_rate(np.float32([0.1] * 8 + [0.2, np.inf]), 0.1)
    assert rate == pytest.approx((8, 10, 0.8, 0.4902, 0.9433), abs=1e-4)
    assert statistics.success_rate(np.float32([1, np.inf]), np.inf).successes == 1


def test_tables_agree_with_the_rows_and_keep_failures_in_the_denominator(folder):
    final = read_run(folder / "b").distance.astype(float)
    medians, rates = (pd.read_csv(folder / name) for name in ("distance.csv", "success.csv"))
    medians, rates = (table[table.attack.str.endswith("b)")] for table in (medians, rates))
    assert medians["median"].tolist() == pytest.approx([np.inf, final.median()])
    assert rates.images.tolist() == [4] * 4
    assert rates.successes.tolist() == [0, 0, (final <= 0.1).sum(), 4]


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
