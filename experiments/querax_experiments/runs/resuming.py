"""Lets long work stop at a checkpoint, and lets only the same work resume from there."""

import contextlib
import signal
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

# Long work calls this, with a function that saves it, wherever it could stop.
Pause = Callable[[Callable[[], None]], None]

_TOO_LONG_TO_SHOW = ("class_names", "images", "mask", "surrogate", "weights", "initial_weights")


@contextlib.contextmanager
def checkpointing(seconds: float) -> Iterator[Pause]:
    """Yields a `Pause` that saves every so many seconds.

    After a first Ctrl-C or SIGTERM, it saves and raises `KeyboardInterrupt`. A second
    signal acts as usual.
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

    def request_stop(*_: Any) -> None:
        nonlocal stopping
        stopping = True
        restore_handlers()

    previous = {n: signal.signal(n, request_stop) for n in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield pause
    finally:
        restore_handlers()


def require_same(out: Path, stored: Mapping[str, Any], asked: Mapping[str, Any]) -> None:
    """Raises if a flag that `out` has stored differs from the one that is asked for."""
    if differences := [
        f"other {name}" if name in _TOO_LONG_TO_SHOW else f"--{name} was {value}"
        for name, value in stored.items()
        if asked[name] != value
    ]:
        raise ValueError(
            f"{out} holds another run ({'; '.join(differences)}); "
            "repeat its command to resume it, or give another --out"
        )
