"""Reads run format 1 as format 2. The folders of finished groups are alike in both."""

from typing import Any

import numpy as np

_DIAGNOSTICS = (
    "boundary_points",
    "first_boundary_distance",
    "first_boundary_queries",
    "iterate_pixels",
)
# The query counts that the columns of L0-HSJA's `pixels_at` stand for.
_MILESTONES = (500, 1000, 2000, 4000, 8000, 12_000, 16_000, 20_000)


def manifest(content: dict[str, Any]) -> dict[str, Any]:
    return {"group_size": content["batch_size"], "width": 1, **content}


def checkpoint(arrays: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Keeps the results, and offers the searches. Those of attacks that have changed restart."""
    # With --quantize, the attack's state may lie inside that of the 8-bit search.
    search = {n.removeprefix("state.search.").removeprefix("inner."): a for n, a in arrays.items()}
    diagnostics = {name: search[name] for name in _DIAGNOSTICS if name in search}
    for queries, column in zip(
        _MILESTONES, np.transpose(search.get("pixels_at", [])), strict=False
    ):
        diagnostics[f"iterate_pixels_at_{queries}"] = column
    zeros, own = np.zeros_like(arrays["state.status"]), "state.search."
    evidence = {"clearance": arrays["state.clearance"], "scale": np.ones(len(zeros), np.float32)}
    evidence |= dict.fromkeys(("unusable", "repeats", "tally"), zeros)
    return {
        **{f"search.0.{n.removeprefix(own)}": a for n, a in arrays.items() if n.startswith(own)},
        **{f"search.1.{name}": column for name, column in evidence.items()},
        "searching.images": np.arange(len(zeros)),
        "searching.restarted_at": zeros,
        "queries": arrays["state.task.queries"],
        **{name: arrays[f"state.{name}"] for name in ("best", "distance", "status")},
        **{name: column for name, column in arrays.items() if name.startswith("history.")},
        **{f"diagnostics.{name}": column for name, column in diagnostics.items()},
    }
