"""Draws distance against queries."""

import math
from pathlib import Path

import matplotlib
import numpy as np
from matplotlib.figure import Figure

from benchmarks.ratios import Curves
from querax_experiments.report import curves

Panels = dict[tuple[str, str], dict[str, Curves]]  # By distance and title, and then by attack.


def draw(panels: Panels, file: Path) -> None:
    """Gives each panel the median over the images, in which a failure counts as infinite."""
    rows, columns = math.ceil(len(panels) / 2), min(len(panels), 2)
    with matplotlib.rc_context(curves.STYLE):
        figure = Figure(figsize=(5 * columns, 3.25 * rows))
        for index, ((distance, title), attacks) in enumerate(panels.items(), start=1):
            axes = figure.add_subplot(rows, columns, index, title=title, xscale="log", yscale="log")
            axes.set_prop_cycle(color=curves.COLOURS)
            for name, best in attacks.items():
                axes.plot(best.columns[10:], np.median(best, axis=0)[10:], label=name)
            budget = max(best.columns[-1] for best in attacks.values())
            axes.set(xlim=(10, budget), xlabel="queries", ylabel=f"median {distance} distance")
            curves.label_plainly(axes.xaxis)
            curves.label_plainly(axes.yaxis)
            axes.legend(fontsize="small")
        figure.savefig(file, dpi=110)
