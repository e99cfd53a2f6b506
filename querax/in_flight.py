"""Sends one batch to a slow host model as several calls at once."""

import hashlib
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from querax.types import AnyImages


class Dispatcher:
    """Divides each batch among `calls` threads, and waits for them all.

    If a call fails, the answers of the others are kept until their queries are sent again,
    so none is paid for twice.
    """

    def __init__(self, function: Callable[[AnyImages], np.ndarray], calls: int) -> None:
        self._function, self._calls = function, calls
        self._kept: list[tuple[int, np.ndarray]] = []  # A query's digest, and its answer.

    def __call__(self, images: AnyImages) -> np.ndarray:
        if self._calls == 1 and not self._kept:
            return self._function(images)
        answers = self._take_kept(images)
        rows = np.setdiff1d(np.arange(len(images)), list(answers))
        shares = [share for share in np.array_split(rows, self._calls) if len(share)]
        try:
            with ThreadPoolExecutor(self._calls) as pool:

                def send(share: np.ndarray) -> None:
                    output = self._function(images[share])
                    answers.update(zip(share.tolist(), output, strict=True))

                calls = [pool.submit(send, share) for share in shares]
            for call in calls:
                call.result()
        except BaseException:
            self._kept += [(_digest(images[row]), answer) for row, answer in answers.items()]
            raise
        return np.stack([answers[row] for row in range(len(images))])

    def _take_kept(self, images: AnyImages) -> dict[int, np.ndarray]:
        """Returns the kept answers that belong to these images, by row. Each serves once."""
        answers = {}
        for row, image in enumerate(images if self._kept else ()):
            digests = [digest for digest, _ in self._kept]
            if (digest := _digest(image)) in digests:
                answers[row] = self._kept.pop(digests.index(digest))[1]
        return answers

    @property
    def unused_answers(self) -> int:
        return len(self._kept)

    def to_arrays(self) -> dict[str, np.ndarray]:
        """Returns the kept answers, for a checkpoint."""
        if not self._kept:
            return {}
        digests, answers = zip(*self._kept, strict=True)
        return {"kept.digests": np.array(digests, np.uint64), "kept.answers": np.stack(answers)}

    def restore(self, arrays: Mapping[str, np.ndarray]) -> None:
        """Reads what `to_arrays` wrote."""
        if "kept.digests" in arrays:
            digests = arrays["kept.digests"].tolist()
            self._kept = list(zip(digests, arrays["kept.answers"], strict=True))


def _digest(image: AnyImages) -> int:
    return int.from_bytes(hashlib.blake2b(np.asarray(image).tobytes(), digest_size=8).digest())
