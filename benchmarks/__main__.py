"""Measures one table. For distances, flags that are not listed here go to `querax attack`."""

import argparse
import sys
from pathlib import Path

from benchmarks import comparison, distances, reach, speed, tables
from querax_experiments.commands import process

_DISTANCE_TABLES = {
    "ratios": distances.ratio_table,
    "savings": distances.saving_table,
    "reach": reach.table,
    "comparison": comparison.table,
}


def _parse(arguments: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks", None, __doc__, allow_abbrev=False)
    add = parser.add_argument
    add("table", choices=[*_DISTANCE_TABLES, *speed.TABLES])
    add("--write", metavar="PAGE#MARKER", help="Put the table between the markers of a page.")
    add("--data", type=Path, default="data", help="The folder of image sets and weights.")
    add("--images", help="An image folder, in place of the set under --data.")
    add("--image_size", help="The side of the images, for your own model.")
    add("--model", action="append", help="A model. Repeat the flag for more rows.")
    add("--attack", action="append", help="An attack. Repeat the flag for more rows.")
    add("--limit", type=int, action="append", help="How many images. Repeat it for more rows.")
    add("--budget", type=int, help="The queries for each image.")
    add("--bound", type=float, action="append", help="For reach: a distance. It may be repeated.")
    add("--width", type=int, help="The most queries of one image in a model call.")
    add("--batch_size", type=int, help="The most rows in a call. Timings default to all images.")
    add("--seeds", type=int, default=1, help="For distances: how many seeds to run.")
    add("--baseline", help="The attack to compare with, in place of the authors' results.")
    add("--suites", default="", help="A regular expression that picks files of their results.")
    add("--reference", type=Path, default=Path(__file__).parent / "reference", help="Their folder.")
    add("--store", type=Path, default="runs/benchmarks", help="Where the runs are kept.")
    add("--figure", type=Path, help="For distances: where to draw distance against queries.")
    add("--seconds", type=float, default=4, help="About how long a timing without --budget lasts.")
    add("--interface", action="append", choices=speed.INTERFACES, help="The default is run.")
    options, passed_on = parser.parse_known_args(arguments)
    options.passed_on = passed_on
    if options.passed_on and options.table in speed.TABLES:
        parser.error(f"{options.table} does not take {options.passed_on[0]}")
    numbers = (
        options.seeds,
        options.budget,
        options.width,
        options.batch_size,
        *(options.limit or []),
    )
    if any(number is not None and number < 1 for number in numbers):
        parser.error("--seeds, --budget, --width, --batch_size and --limit must be at least 1")
    return options


def main(arguments: list[str]) -> None:
    options = _parse(arguments)
    if options.write:
        tables.split_page(options.write)  # A wrong marker should not cost an hour's measuring.
    table = tables.show(_DISTANCE_TABLES.get(options.table, speed.table)(options))
    if options.write:
        page, before, after = tables.split_page(options.write)
        page.write_text(before + table + after, encoding="utf-8")


if __name__ == "__main__":
    process.split_cpu()
    try:
        main(sys.argv[1:])
    except (ValueError, OSError) as error:
        sys.exit(f"benchmarks: {error}")
