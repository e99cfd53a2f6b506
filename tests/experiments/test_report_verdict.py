"""The report's headline and remarks, on run folders whose results are written directly."""

import dataclasses
import hashlib
from math import inf

import numpy as np
import pandas as pd
import pytest

from querax_experiments import cli
from querax_experiments.papers import measures
from querax_experiments.report import best, curves, grid, outcomes, remarks, tables
from querax_experiments.runs.manifest import Job, Manifest, Settings, Source
from querax_experiments.runs.store import RunFolder

SETTINGS = Settings(
    "net", [], ["untargeted"], [1], [], 100, 0, False, None, [4, 4], 3, "squash", [], 1
)
ACCESS = {"cgba": "labels", "fmn": "gradients"}


@pytest.fixture
def run(tmp_path):
    def write(attack, results, *, name=None, columns=None, top=(0, 1), **changes):
        """Stores a run. `changes` are fields of its settings, job or manifest.

        `results` has a distance, or a status and a distance, for each image. Each is found
        with the last query. Images whose names begin with the same letter have the same content.
        """

        def changed(record):
            own = {field.name for field in dataclasses.fields(record)} & set(changes)
            return dataclasses.replace(record, **{field: changes[field] for field in own})

        settings, count = changed(SETTINGS), len(results)
        job = Job("job", attack, {}, "l2", "untargeted", 1, count, checked=True)
        job = changed(dataclasses.replace(job, access=ACCESS.get(attack, "scores")))
        sources = [
            Source(file, hashlib.sha256(file[0].encode()).hexdigest(), [0], False, list(top), True)
            for file in results
        ]
        manifest = Manifest(
            settings, None, None, "", [1.0, 0.0], 4, None, 4, {}, [job], sources, []
        )
        folder = RunFolder(tmp_path / (name or attack))
        (part := folder.part(job, 0, 0).path).mkdir(parents=True)
        folder.save_plan(changed(manifest))

        ends = [
            end if isinstance(end, tuple) else ("budget_spent", end) for end in results.values()
        ]
        status, distance = map(np.array, zip(*ends, strict=True))
        rows = {
            "image": [f"./{file}" for file in results],
            "labels": "0",
            "targets": "",
            "start": "",
        }
        rows |= {"status": status, "found": distance < inf, "distance": distance}
        rows |= {"queries": settings.budget, "top_before": "0", "top_after": "1", "png": ""}
        rows = pd.DataFrame(rows | (columns or {}))
        rows.to_csv(part / "rows.csv", index=False)
        history = rows.loc[rows.found, ["queries", "distance"]]
        history.to_csv(part / "history.csv", index_label="row")
        source = np.zeros((count, 4, 4, 3), np.uint8)
        np.savez(part / "images.npz", source=source, adversarial=source + np.float32(0.1))
        return folder

    return write


def tasks(*folders):
    return best.headed_tasks(outcomes.read_runs(folders))


def group(*folders):
    (only,) = tasks(*folders).values()
    return only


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
    assert tables.summary(outcomes.read_runs([first, second])).finished[0] == "3/5"
    text = said(first, second)
    assert "sum of their budgets, up to 400 queries" in text
    assert "Not every attack has a result for 2 of the headline's 3 images" in text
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
    rows = list(grid.apply(group(folder), [100], [2]))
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
    rows = list(grid.apply(group(run("gsbak", {"a": ("invalid_scores", inf)})), [], []))
    assert tables.success_rates(rows).accuracy_under_attack.isna().all()


def test_a_plain_run_needs_no_remark(run):
    diagnostics = {"found_by_labels": [True, False, False, False]}
    assert not said(run("auto_l2", dict.fromkeys("abcd", 1), columns=diagnostics))


@pytest.mark.parametrize(
    ("attack", "changes", "words"),
    [
        ("gsbak", {"is_random": True}, "The model was random"),
        ("gsbak", {"checked": False}, "checks of the model were skipped for gsbak"),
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
    assert "lies below the headline: it got closer on 3 of 3 images" in text
    assert "the distance of the headline is 3 times as large" in text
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
    rows = list(grid.apply(group(folder), [100], [0.1, 3]))
    rates = tables.success_rates(rows)
    assert rates[["threshold", "successes"]].to_numpy().tolist() == [[0.5, 2], [3, 3], [inf, 3]]
    distances = tables.median_distances(rows).iloc[0]
    assert (distances.found, distances.images) == (3, 3)
    assert distances["median":].isna().all()
    assert tables.summary(outcomes.read_runs([folder]))["median"].tolist() == ["-"]
    assert all(np.isnan(row["value"]) for row in measures.rows(rows[0], ["median", "mean"]))
    medians, _, by_threshold = (axes.lines[0] for axes in curves.overview(rows).axes)
    assert np.isnan(medians.get_ydata()).all()
    assert 0.5 <= min(by_threshold.get_xdata()) < 0.52
    assert "within 0.5, and closer results may exist" in said(folder)


def test_the_headline_has_a_median_unless_it_rests_on_a_stopped_search(run):
    stopped = run("gsbak", STOPPED, stop_at=0.5)
    closer, farther = (run("cgba", dict.fromkeys("abc", d), name=str(d)) for d in (0.4, 0.42))
    medians = (
        tables.summary(outcomes.read_runs([stopped, o]))["median"] for o in (closer, farther)
    )
    assert [column[0] for column in medians] == ["0.4", "-"]


def test_every_output_begins_with_the_headline(run, tmp_path, capsys):
    first = run("square", {"a": 0.01, "b": 0.05}, norm="linf", name="<i>", checked=False)
    second = run("square", {"b": 0.02, "a": 0.04}, norm="linf")
    flags = "--linf_thresholds=0.03", "--budgets=100", f"--out={tmp_path}"
    assert cli.main(["report", str(first.path), str(second.path), *flags]) == 0
    printed, page = capsys.readouterr().out, (tmp_path / "report.html").read_text("utf-8")
    for text in (printed, page, (tmp_path / "tables.tex").read_text("utf-8")):
        assert text.index(best.NAME) < text.index("square")
    assert "The checks of the model were skipped" in printed
    assert page.index("The checks of the model were skipped") < page.index("<h2>")
    assert "<i>" not in page
    assert "a: L-infinity distance 0.01" in page

    rates, distances, images = (
        pd.read_csv(tmp_path / f"{name}.csv") for name in ("success", "distance", "images")
    )
    assert rates.attack[0] == distances.attack[0] == images.attack[0] == best.NAME
    assert rates.successes[rates.threshold == 0.03].tolist() == [2, 1, 1]
    assert distances["median"].tolist() == pytest.approx([0.015, 0.03, 0.03])
    assert images.distance.tolist()[:2] == [0.01, 0.02]
    figure = curves.overview(list(grid.apply(group(first, second), [], [])))
    assert figure.axes[0].lines[0].get_xydata()[-1] == pytest.approx([100, 0.015])
