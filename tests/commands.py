"""Runs the `querax` command on folders of small images."""

import contextlib
import dataclasses
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from PIL import Image

import querax
import toys
from querax.levels import LEVELS
from querax_experiments import cli

TESTS = Path(__file__).parent
CLASS_NAMES = ["ant", "bee", "cat", "dog", "eel", "fox"]

_batch_sizes = []


@dataclasses.dataclass(frozen=True)
class Shrink(querax.Attack):
    """Tries noise until it succeeds, and then moves towards the source. It compiles quickly."""

    noise: float = 0.3

    norm = "l2"
    needs_scores = needs_start = False
    survives_rounding = True

    def init(self, task):
        return task.origin

    def ask(self, search, task):
        change = search - task.source
        scale = jnp.where(change.any(), jnp.abs(change).max() / 30, self.noise)
        query = task.source + 0.9 * change + scale * jax.random.normal(task.key, change.shape)
        return jnp.asarray(LEVELS)[jnp.round(255 * query.clip(0, 1)).astype(int)]

    def tell(self, search, task, query, answer):
        return jnp.where(answer, query, search)


class ShrinkFromStart(Shrink):
    needs_start = True


def write_images(folder, count=5, names=None, seed=0):
    """Saves images in the class folders that the toy model agrees with."""
    images = toys.pictures(len(names) if names else count, seed=seed)
    for index, (image, label) in enumerate(zip(images, toys.ranking(images)[:, 0], strict=True)):
        path = folder / CLASS_NAMES[label] / (names[index] if names else f"{index}.png")
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.round(image * 255).astype(np.uint8)).save(path, "PNG")
    return folder


def attack_command(images, out, *flags):
    """Later flags override these. This model and this attack are the quickest to compile."""
    return [
        "attack",
        "--model=toys:host_model",
        "--attack=commands:Shrink",
        "--image_size=8",
        f"--class_names={','.join(CLASS_NAMES)}",
        "--budget=200",
        "--batch_size=4",
        f"--images={images}",
        f"--out={out}",
        *flags,
    ]


def attack(images, out, *flags):
    return cli.main(attack_command(images, out, *flags))


def surrogate_for(attack_name):
    """Returns the flag for the one attack that cannot run without a surrogate."""
    return ["--surrogate=toys:jax_model"] * (attack_name == "gfcs")


def verify(run, *flags):
    """Names the run's own model, which the command itself would not import."""
    model = json.loads(Path(run, "run.json").read_text())["settings"]["model"]
    return cli.main(["verify", str(run), f"--model={model}", *flags])


def launch(arguments, **environment):
    return subprocess.Popen(
        [sys.executable, "-m", "querax_experiments", *arguments],
        cwd=TESTS,
        env=os.environ | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def read_run(*folders):
    """Reads runs as docs/run-format.md says, into one row for each job and image."""
    tables = []
    for part in (path.parent for folder in folders for path in Path(folder).glob("*/*/rows.csv")):
        rows = pd.read_csv(part / "rows.csv", dtype=str, keep_default_na=False)
        history = pd.read_csv(part / "history.csv")
        with np.load(part / "images.npz") as images:
            rows["adversarial"] = [image.tobytes() for image in images["adversarial"]]
        rows["history"] = [
            history[history.row == row].to_numpy()[:, 1:].tolist() for row in rows.index
        ]
        tables.append(rows.drop(columns="png").assign(job=part.parent.name))
    return pd.concat(tables).sort_values(["job", "image"], ignore_index=True)


def assert_same_run(expected, *folders):
    pd.testing.assert_frame_equal(read_run(*folders), read_run(expected))


def assert_continues(before, after, budget):
    """Checks that `after` has spent the budget, and has lost nothing of `before`."""
    assert set(after.queries) == {str(budget)}
    for old, new in zip(before.itertuples(), after.itertuples(), strict=True):
        assert [entry for entry in new.history if entry[0] <= int(old.queries)] == old.history
        assert float(new.distance) <= float(old.distance)


@contextlib.contextmanager
def rows_sent():
    """Yields a list that ends with the size of each batch that `model` has answered meanwhile."""
    sizes, first = [], len(_batch_sizes)
    yield sizes
    sizes += _batch_sizes[first:]


def contents(folder):
    files = (path for path in Path(folder).rglob("*") if path.is_file())
    return {path: path.read_bytes() for path in files if ".locks" not in path.parts}


def wait_for(path, process):
    deadline = time.monotonic() + 300
    while not path.exists():
        assert process.poll() is None, process.communicate()[0]
        assert time.monotonic() < deadline
        time.sleep(0.02)


def model():
    """The toy model. On call number PAUSE_AT it makes the file PAUSED, and waits for it to go."""
    calls = 0

    def logits(images):
        nonlocal calls
        calls += 1
        if calls == int(os.environ.get("FAIL_AT", 0)):
            raise ConnectionError("the service is down")
        if calls == int(os.environ.get("PAUSE_AT", 0)):
            paused = Path(os.environ["PAUSED"])
            paused.touch()
            while paused.exists():
                time.sleep(0.02)
        _batch_sizes.append(len(images))
        return toys.logits(images) + float(os.environ.get("DRIFT", 0)) * np.arange(6)

    return toys.host(logits)


def probabilities_model():
    return querax.HostModel(lambda images: toys.softmax(toys.logits(images)))


def labels_model():
    return querax.HostModel(lambda images: toys.ranking(images)[:, 0], outputs="labels")


def constant_model():
    return querax.HostModel(lambda images: np.tile(np.arange(6.0), (len(images), 1)))


def other_model():
    return toys.exact(seed=2)


def announcing_model():
    print(jax.local_device_count(), "devices")
    return toys.exact()
