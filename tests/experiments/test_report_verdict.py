"""The report's opening, best rows and remarks, on runs whose results are written directly."""

import functools
from math import inf

import numpy as np
import pytest

import written_runs
from querax_experiments.papers import measures
from querax_experiments.report import curves, grid, opening, outcomes, remarks, tables
from written_runs import group, tasks


@pytest.fixture
def run(tmp_path):
    return functools.partial(written_runs.write, tmp_path)


def arranged(*folders, budgets=(), **thresholds):
    (only,) = grid.arrange(outcomes.read_runs(folders), budgets, thresholds)
    return only


def opened(*folders, **thresholds):
    paragraphs = opening.paragraphs(grid.arrange(outcomes.read_runs(folders), (), thresholds))
    return " ".join(" ".join([text, *map(" ".join, items)]) for text, items in paragraphs)


def said(*folders):
    return " ".join(remarks.about(group(*folders)))


def test_the_headline_joins_images_by_content_in_any_order(run):
    first = run("gsbak", {"a": 1, "b": 5, "c": inf, "d": inf})
    second = run("cgba", {"d": inf, "c-renamed": 3, "b": 2, "a": 4})
    headline, *jobs = group(run("fmn", dict.fromkeys("abcd", 0.5)), first, second)
    assert [job.method for job in jobs] == ["gsbak", "cgba", "fmn"]
    assert headline.distances_at(100).tolist() == [1, 2, 3, inf]
    assert headline.rows.best_attack.tolist() == ["gsbak", "cgba", "cgba", "gsbak"]
    assert headline.rows.queries.tolist() == [200] * 4
    assert "Not every attack" not in said(first, second)


def test_one_black_box_attack_has_no_separate_headline(run):
    rows = group(run("fmn", {"a": 1}), run("gsbak", {"a": 2}))
    assert [outcome.method for outcome in rows] == ["gsbak", "fmn"]


def test_other_labels_or_targets_make_another_case_and_copies_stay_apart(run):
    results = {"a": 1, "b": 1, "c": 1, "c-copy": 1}
    first = run("gsbak", results, columns={"targets": "2 3"})
    goals = {"labels": ["0", "1", "0", "0"], "targets": ["2 4", "2 3", "3 2", "3 2"]}
    second = run("cgba", dict.fromkeys(results, 0.5), columns=goals)
    assert group(first, second)[0].distances_at(100).tolist() == [1, 1, 0.5, 0.5, 0.5, 0.5]


def test_runs_of_other_samples_budgets_and_depths_are_joined_and_it_is_said(run):
    first = run("gsbak", {"a": 1, "b": 1}, images=5, budget=300)
    second = run("cgba", {"b": 2, "c": 3}, quantize=True)
    headline = group(first, second)[0]
    assert headline.distances_at(100).tolist() == [inf, 2, 3]
    assert headline.distances_at(headline.budget).tolist() == [1, 1, 3]
    assert tables.summary(group(first, second)).cells.finished[0] == "3/5"
    text = said(first, second)
    assert "sum of their budgets, up to 400 queries" in text
    assert "Not every attack has a result for 2 of the 3 images in" in text
    assert "not 8-bit" in text


def test_results_beyond_a_members_budget_stay_out_of_the_headline(run):
    continued = run("gsbak", {"a": 1, "b": 1}, budget=300, columns={"queries": [300, 100]})
    headline = group(continued, run("cgba", {"a": 2, "b": 2}, budget=300))[0]
    assert headline.distances_at(300).tolist() == headline.rows.distance.tolist() == [2, 1]


@pytest.mark.parametrize(
    ("changes", "names"),
    [
        (
            {"mask": "abcdef0123"},
            ["net, untargeted, K=1, L2", "net, untargeted, K=1, L2, mask abcdef01"],
        ),
        ({"weights_sha256": "1"}, ["net #1", "net #2"]),
        ({"fingerprint": [1.0, 0.5]}, ["net #1", "net #2"]),
        ({"top": (0, 2)}, ["net #1", "net #2"]),
        ({"resize": "crop"}, ["net #1", "net #2"]),
        ({"interpolation": "bicubic"}, ["net #1", "net #2"]),
        ({"fingerprint": [1.0, 1e-5]}, ["net, "]),
        ({"fingerprint": [1.0, 0.5], "is_random": True}, ["net, "]),
    ],
)
def test_another_mask_or_model_is_another_task(run, changes, names):
    found = tasks(run("gsbak", {"a": 1}), run("cgba", {"a": 2}, **changes))
    assert [task[: len(name)] for task, name in zip(found, names, strict=True)] == names
    for task, rows in found.items():
        assert ("kept apart" in " ".join(remarks.about(rows))) == ("#" in task)


BROKEN = {
    "a": 1,
    "b": inf,
    "c": ("already_adversarial", 0),
    "d": ("invalid_scores", inf),
    "e": ("start_not_adversarial", inf),
    "f": ("invalid_scores", 3),
}


def test_an_image_that_was_not_evaluated_is_not_robust(run):
    folder = run("gsbak", BROKEN)
    rows = arranged(folder, budgets=[100], l2=[2])
    rates = tables.success_rates(rows)[["successes", "images", "accuracy_under_attack"]]
    assert rates.to_numpy().tolist() == [[1, 3, 2 / 4], [2, 3, 1 / 4]]
    assert tables.median_distances(rows)[["images", "median"]].to_numpy().tolist() == [[3, 3]]
    text = said(folder)
    assert "could not evaluate 1 of 6 images, which its figures leave out. Too many" in text
    assert "leave out. The start does not meet the goal" in text
    assert "ended gsbak early on 1 image that" in text


def test_the_headline_leaves_out_only_what_no_attack_evaluated(run):
    other = run("cgba", {"d": inf, "e": ("invalid_input", inf)})
    headline = group(run("gsbak", BROKEN), other)[0]
    assert headline.distances_at(100).tolist() == [1, inf, inf, 3]
    assert headline.withstood(100, inf).mean() == 2 / 5


def test_a_run_without_an_evaluated_image_has_no_accuracy(run):
    rows = arranged(folder := run("gsbak", {"a": ("invalid_scores", inf)}))
    assert tables.success_rates(rows).accuracy_under_attack.isna().all()
    assert "gsbak could evaluate no image" in opened(folder)


def test_a_plain_run_needs_no_remark(run):
    diagnostics = {"found_by_labels": [True, False, False, False]}
    assert not said(run("auto_l2", dict.fromkeys("abcd", 1), columns=diagnostics))


@pytest.mark.parametrize(
    ("attack", "changes", "words"),
    [
        ("gsbak", {"is_random": True}, "The model was random"),
        ("gsbak", {"checked": False}, "checks of the model were skipped for gsbak"),
        ("gsbak", {"images": 5}, "gsbak has finished 2 of its 5 images"),
        ("gsbak", {"columns": {"confirming_queries": [3, 4]}}, "took 7 queries in all"),
        ("square:radius=1", {}, "fixed in advance for square:radius=1"),
        ("auto_l2", {"columns": {"found_by_labels": [True, False]}}, "labels alone on 1 of 2"),
    ],
)
def test_what_a_run_recorded_is_said(run, attack, changes, words):
    assert words in said(run(attack, {"a": 1, "b": 1}, **changes))


def test_labels_beat_scores_only_at_equal_queries(run):
    scores, results = run("gsbak", {"a": 4, "b": 1, "c": inf}), {"c": 1, "b": 2, "a": 1}
    text = said(scores, run("cgba", results))
    assert "Labels beat scores: cgba" in text
    assert "closer on 2 of 3 images, and in the median the distance of gsbak is 4 times" in text
    assert "Labels beat" not in said(scores, run("cgba", results, name="longer", budget=500))
    assert "Labels beat" not in said(scores, run("cgba", {"a": 5, "b": 2}, name="worse"))


def test_labels_do_not_beat_scores_that_were_never_shown(run):
    columns = {"found_by_labels": True}
    assert not said(run("auto_l2", {"a": 1}, columns=columns, access="labels"))


def test_the_white_box_is_paired_with_the_headline(run):
    black = run("gsbak", {"a": 2, "b": 90, "c": 8}), run("cgba", {"a": 9, "b": 30, "c": 9})
    text = said(*black, run("fmn", {"z": 0.1, "c": 1, "b": 10, "a": 1}))
    assert 'fmn beats "best per image": it got closer on 3 of 3 images' in text
    assert 'the distance of "best per image" is 3 times as large' in text
    assert "masked" not in text
    assert "masked gradients" in said(*black, run("fmn", {"a": 3, "b": inf}, name="masked"))
    assert "shares no fooled image" in said(*black, run("fmn", {"z": 1}, name="apart"))


def test_an_attack_that_is_stuck_points_to_the_auto_attack(run):
    results = {"a": ("stalled", 5), "b": ("no_start_found", inf), "c": 1}
    stuck, auto = run("gsbak", results), run("auto_l2", results)
    assert "stalled or found nothing on 2 of 3 images" in said(stuck)
    assert "--attack=auto_l2" in said(stuck)
    assert "--attack" not in said(stuck, auto)
    assert not said(auto)


STOPPED = {"a": ("close_enough", 0.45), "b": ("close_enough", 0.4), "c": 2}


def test_a_run_that_stopped_early_shows_only_what_it_measured(run):
    folder = run("gsbak", STOPPED, stop_at=0.5)
    rows = arranged(folder, budgets=[100], l2=[0.1, 3])
    rates = tables.success_rates(rows)
    assert rates[["threshold", "successes"]].to_numpy().tolist() == [[0.5, 2], [3, 3], [inf, 3]]
    distances = tables.median_distances(rows).iloc[0]
    assert (distances.found, distances.images) == (3, 3)
    assert distances["median":].isna().all()
    assert tables.summary(rows).cells["median"].tolist() == ["-"]
    assert all(np.isnan(row["value"]) for row in measures.rows(rows[0], ["median", "mean"]))
    medians, _, by_threshold = (axes.lines[0] for axes in curves.overview(rows).axes)
    assert np.isnan(medians.get_ydata()).all()
    assert 0.5 <= min(by_threshold.get_xdata()) < 0.52
    assert "within 0.5, and closer results may exist" in said(folder)


def test_the_headline_has_a_median_unless_it_rests_on_a_stopped_search(run):
    stopped = run("gsbak", STOPPED, stop_at=0.5)
    closer, farther = (run("cgba", dict.fromkeys("abc", d), name=str(d)) for d in (0.4, 0.42))
    medians = (tables.summary(group(stopped, o)).cells["median"] for o in (closer, farther))
    assert [column[0] for column in medians] == ["0.4", "-"]


def test_a_run_that_stored_no_name_joins_a_named_one_of_the_same_weights(run):
    weights = {"weights": "/w.pth", "weights_sha256": "1"}
    named = run("gsbak", {"a": 1}, model_name="net (w.pth)", **weights)
    assert len(tasks(named, run("cgba", {"a": 2}, **weights))) == 1
    assert len(tasks(named, run("simba", {"a": 2}, model_name="Mine", **weights))) == 2


def test_the_opening_answers_the_question(run):
    results = {"a": 0.5, "b": 1.5, "c": 3, "d": inf, "e": ("already_adversarial", 0)}
    text = opened(
        run("gsbak", results, model_name="My net"), run("cgba", results, model_name="My net")
    )
    assert text.startswith("My net has a clean accuracy of 80%: it classifies 4 of 5")
    assert "accuracy is 60% within an L2 distance of 1, 40% within 2 and 20% within 4." in text
    assert "sought any wrong answer. It saw the model's scores" in text
    assert "had 200 queries for each of 5 images" in text
    assert "Every distance is an upper bound" in text


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"access": "labels"}, "saw only the labels"),
        ({"access": "gradients"}, "Under white-box attack"),
        ({"model_labelled": True}, "it has no clean accuracy"),
        ({"sample": "correct"}, "chosen among those that the model classifies correctly"),
        ({"goal": "targeted"}, "its share of images not fooled is"),
        ({"k": 3}, "its top-3 accuracy is"),
        ({"image_size": [32, 32]}, "an L2 distance of 0.25, 100% within 0.5 and 0% within 1."),
        ({"norm": "l0"}, "0% within 1 changed pixel, 0% within 10,"),
    ],
)
def test_the_opening_claims_only_what_the_run_shows(run, changes, words):
    assert words in opened(run("gsbak", {"a": 1}, **changes))


def test_an_8_bit_change_of_n_levels_is_within_n_over_255(run):
    levels = np.arange(256, dtype=np.float32) / np.float32(255)
    worst = float(np.max(levels[4:] - levels[:-4]))
    assert worst > np.float32(4 / 255)
    text = opened(run("rays", {"a": worst, "b": 5 / 255}, norm="linf"))
    assert "100% within an L-infinity distance of 2/255, 50% within 4/255 and 0% within 8" in text


def test_a_threshold_is_added_near_the_median_unless_that_is_a_damaged_picture(run):
    assert arranged(run("gsbak", {"a": 18}))[0].thresholds == [1, 2, 4, 20]
    assert arranged(run("cgba", {"a": 159}))[0].thresholds == [1, 2, 4]


def test_a_damaged_picture_is_marked_wherever_it_counts(run):
    rows = arranged(folder := run("gsbak", {"a": 159, "b": 38, "c": inf}), budgets=[100])
    assert "damaged pictures: 1 of 2 for gsbak. Their distance is over 38.8" in said(folder)
    rates, distances = (table.cells.iloc[0] for table in tables.of_task(rows))
    assert rates["any distance"].endswith("(1 damaged)")
    assert distances.fooled == tables.summary(rows).cells.fooled[0] == "2/3 (1 damaged)"
    assert tables.success_rates(rows).damaged.tolist() == [0, 0, 0, 1]


def test_results_with_surrogates_are_never_merged_with_those_without(run):
    plain = run("gsbak", {"a": 3, "b": 6}), run("cgba", {"a": 5, "b": 5})
    guided = [
        run("gsbak", {"a": 1, "b": 2}, name="one", surrogates=["vit"]),
        run("gfcs", {"a": 2, "b": 1}, surrogates=["vgg"]),
    ]
    assert [(row.method, row.distances_at(100).tolist()) for row in group(*guided, *plain)] == [
        ("best per image", [3, 5]),
        ("gsbak", [3, 6]),
        ("cgba", [5, 5]),
        ("best per image with surrogates vit + vgg", [1, 1]),
        ("gsbak with surrogate vit", [1, 2]),
        ("gfcs with surrogate vgg", [2, 1]),
    ]
    assert len(group(plain[0], guided[0])) == 2
    text = opened(*guided, *plain)
    assert "Under attack, its accuracy is 100% within an L2 distance of 1," in text
    assert "Under attack with surrogates vit + vgg, its accuracy is 0% within" in text


SEVEN = dict(zip("abcdefg", [1, 1.5, 2, 2.5, 3, 3.5, 4], strict=True))


def test_models_are_paired_on_equal_terms(run):
    weak = run("gsbak", SEVEN)
    doubled = {image: 2 * distance for image, distance in reversed(SEVEN.items())}
    strong = run("gsbak", doubled | {"z": 0.1}, name="strong", model="big")
    only_here = run("cgba", dict.fromkeys(SEVEN, 0.1), model="big")
    guided = run("gsbak", dict.fromkeys(SEVEN, 0.1), name="guided", model="big", surrogates=["v"])
    text = opened(weak, strong, only_here, guided)
    assert "big is more robust than net. Seeking any wrong answer (L2 distance) with 100" in text
    assert "gsbak needed a larger change for big on 7 of 7 images and a smaller one on 0" in text
    assert "(sign test, p = 0.016)" in text
    assert "in the median 2 [2, 2] times as large" in text
    assert text.count("sign test") == 1
    assert "big is more robust than net" in opened(strong, weak)
    assert "met different attacks" in opened(weak, only_here)
    helped = run("gsbak", SEVEN, name="helped", surrogates=["big"])
    assert "net is more robust than big under attack with surrogates." in opened(helped, guided)


def test_few_images_or_stopped_searches_rank_no_models(run):
    first = run("gsbak", {"a": 1, "b": 1})
    assert "Neither net nor big" in opened(
        first, run("gsbak", {"a": 9, "b": 9}, name="b", model="big")
    )
    stopped = dict.fromkeys(SEVEN, ("close_enough", 5))
    text = opened(run("cgba", SEVEN), run("cgba", stopped, name="s", model="big", stop_at=5))
    assert "on 0 of 7 images and a smaller one on 0" in text
    assert "times as large" not in text


def test_models_stand_side_by_side_at_the_same_thresholds(run):
    rows = arranged(
        run("gsbak", {"a": 0.1, "b": 0.1}), run("cgba", {"a": 0.1, "b": 3}, model="big")
    )
    cells = tables.side_by_side(rows).cells.set_index("model")
    assert list(cells.columns) == ["net", "big"]
    assert cells.loc["accuracy within 2"].tolist() == ["0% [0, 66]", "50% [9, 91]"]
    assert cells.loc["median L2 distance"].tolist() == ["0.1", "1.55"]
    figure = curves.accuracy(rows)
    at_2 = [dict(line.get_xydata())[2] for line in figure.axes[0].lines[:2]]
    assert at_2 == [0, 50]
    labels = [text.get_text() for text in figure.legends[0].texts]
    assert labels == ["net: gsbak, 100 queries, 2 images", "big: cgba, 100 queries, 2 images"]
