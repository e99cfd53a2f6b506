"""Decides which images of a group hold the device's slots, and for how long.

Turns depend on query counts alone and never on the clock, so a run repeats exactly.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Int

# A slot whose image stops idles for half a turn on average: a 40th of the image's queries.
_TURNS_PER_LIFETIME = 20
_SHORTEST_TURN = 4
# Below this share of busy slots, a CPU is faster on one image at a time.
_LEAST_OCCUPANCY = 0.8


class Turn(NamedTuple):
    """Rows of the group, one for each slot, and the queries that each may make."""

    rows: Int[np.ndarray, " slots"]
    steps: int


def next_turn(
    queries: Int[np.ndarray, " images"],
    budgets: Int[np.ndarray, " images"],
    running: Bool[np.ndarray, " images"],
    slots: int,
    devices: int,
    may_narrow: bool,
) -> Turn:
    """Gives the slots to the images with the most queries left, so that all end together."""
    left = np.where(running, budgets.astype(np.int64) - queries, 0)
    if may_narrow and running.sum() < _LEAST_OCCUPANCY * slots:
        slots = devices
    if len(left) == slots and not may_narrow:
        return Turn(np.arange(slots), int(left.max()))

    order = np.argsort(-left, kind="stable")
    chosen, waiting = order[:slots], order[slots:]
    stopped = np.sum(~running & (queries < budgets))
    steps = queries.sum(dtype=np.int64) // (stopped + 1) // _TURNS_PER_LIFETIME
    if longest_wait := left[waiting].max(initial=0):
        # Any longer, and a waiting image would still be running after all others had ended.
        steps = min(steps, left.sum() // slots - longest_wait)
    steps = min(max(steps, _SHORTEST_TURN), left[chosen][running[chosen]].min())
    # Dealing the rows out gives every device its share of the running ones.
    return Turn(chosen.reshape(-1, devices).T.ravel(), int(steps))
