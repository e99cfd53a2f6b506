"""Lets long work stop at a checkpoint, and lets only the same work resume from there."""

import contextlib
import os
import signal
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

# Long work calls this, with a function that saves it, wherever it could stop.
Pause = Callable[[Callable[[], None]], None]

_TOO_LONG_TO_SHOW = ("class_names", "images", "mask", "surrogate", "weights", "initial_weights")
_NOT_FLAGS = ("crop_fraction", "interpolation", "onnx")


@contextlib.contextmanager
def checkpointing(seconds: float, rescue: Callable[[], bool] = lambda: False) -> Iterator[Pause]:
    """Yields a `Pause` that saves every so many seconds.

    After a first Ctrl-C or SIGTERM, it saves and raises `KeyboardInterrupt`. The work may
    hang and never pause again, so each signal also calls `rescue`, which saves at once if it
    can, and says whether it did. A second signal then acts as usual.
    """
    saved_at, stopping = time.monotonic(), False

    def pause(save: Callable[[], None]) -> None:
        nonlocal saved_at
        if (stop := stopping) or time.monotonic() - saved_at >= seconds:
            save()
            saved_at = time.monotonic()
        if stop:
            raise KeyboardInterrupt

    def restore_handlers() -> None:
        for number, handler in previous.items():
            signal.signal(number, handler)

    def request_stop(number: int, _: Any) -> None:
        nonlocal stopping
        is_second, stopping = stopping, True
        is_saved = rescue()
        if is_second:
            restore_handlers()
            signal.raise_signal(number)
            return
        doing = "saved, and waiting for the model" if is_saved else "stopping at a checkpoint"
        # The signal may have interrupted a write to `sys.stderr`, which cannot be entered twice.
        with contextlib.suppress(OSError):  # Ctrl-C also ends a `tee` that reads it.
            os.write(2, f"\nquerax: {doing}; Ctrl-C again quits at once\n".encode())

    previous = {n: signal.signal(n, request_stop) for n in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield pause
    finally:
        restore_handlers()
    if stopping:
        raise KeyboardInterrupt


def require_same(out: Path, stored: Mapping[str, Any], asked: Mapping[str, Any]) -> None:
    """Raises if a flag that `out` has stored differs from the one that is asked for."""
    if differences := [
        _difference(name, value) for name, value in stored.items() if asked[name] != value
    ]:
        raise ValueError(
            f"{out} holds another run ({'; '.join(differences)}); "
            "repeat its command to resume it, or give another --out"
        )


def _difference(name: str, value: Any) -> str:
    if name in _TOO_LONG_TO_SHOW:
        return f"other {name}"
    return "--" * (name not in _NOT_FLAGS) + f"{name} was {value}"
