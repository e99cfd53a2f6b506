"""The statistics and the tables, on figures whose answers are known."""

import numpy as np
import pandas as pd
import pytest

from benchmarks import ratios, tables
from querax import History

IMAGES = ["a", "b", "c", "d"]


def falling(scales, budget=100, seed=0):
    """Curves on which each image's distance is its scale over the number of queries."""
    image, queries = (grid.ravel() for grid in np.indices((len(scales), budget)))
    history = History(image, queries + 1, np.array(scales)[image] / (queries + 1))
    return ratios.to_curves(history, IMAGES[: len(scales)], budget, seed)


def test_a_ratio_pairs_images_by_name_and_leaves_out_failures():
    ours, theirs = falling([2, 4, 6, np.inf])[100], falling([1, 2, 3, 4])[100]
    assert ratios.ratio(ours[::-1], theirs) == "2.00 [2.00, 2.00]"
    assert (ratios.solved(ours), ratios.solved(theirs)) == ("3", "4")


def test_an_interval_resamples_images_and_not_seeds():
    ours, theirs = (
        pd.concat([falling(scales, seed=seed)[100] for seed in range(20)])
        for scales in ([1, 4], [1, 1])
    )
    assert ratios.ratio(ours, theirs) == "2.00 [1.00, 4.00]"


def test_a_saving_is_the_budget_over_the_queries_to_match():
    assert ratios.saving(falling([1, 1]), falling([4, 4])) == "4.0x [4.0x, 4.0x]"
    assert ratios.saving(falling([1, 1]), falling([2, 10])) == "4.3x [2.0x, 10.0x]"


def test_an_attack_that_fails_an_image_or_runs_too_briefly_has_no_saving():
    assert ratios.saving(falling([1, np.inf]), falling([4, 4])).startswith("under 1.0x")
    assert ratios.saving(falling([3], budget=50), falling([4])) == "under 2.0x"
    assert ratios.saving(falling([1]), falling([np.inf])) == "-"


def test_text_cannot_break_out_of_a_cell():
    assert tables.cell("a|b\n<i> [x](y) _z_ a_b") == r"a\|b \<i> [x]\(y) \_z\_ a_b"


def test_an_unclosed_marker_does_not_swallow_the_next_table(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("<!-- table: a -->\nprose\n<!-- table: b -->\n<!-- end of table -->")
    with pytest.raises(ValueError, match="has no <!-- table: a -->"):
        tables.split_page(f"{page}#a")
