"""What makes runs fast must change no result, and waste no model rows."""

import functools

import jax
import numpy as np
import pandas as pd
import pytest
from flax import nnx
from hypothesis import given
from hypothesis import strategies as st

import commands
import querax
import querax_models
import toys
from gsbak_jax import AdaptiveGSBAK
from gsbak_jax.baselines import Square
from querax import group, schedule
from querax_experiments.commands import process
from querax_models import resnet, vgg
from querax_models.checkpoint import Checkpoint

EARLY_STOPPER = Square(radius=0.25, schedule_queries=1000)


def simulate(lifetimes, budget, slots, devices, may_narrow):
    """Returns the rows that the schedule sends to the model. An idle device sends none."""
    queries, budgets, rows = np.zeros_like(lifetimes), np.full_like(lifetimes, budget), 0
    while (running := queries < lifetimes).any():
        turn = schedule.next_turn(queries, budgets, running, slots, devices, may_narrow)
        assert len(set(turn.rows)) == len(turn.rows) in (slots, devices)
        made = np.minimum(turn.steps, lifetimes - queries)[turn.rows]
        assert made.any()
        queries[turn.rows] += made
        rows += made.reshape(devices, -1).max(axis=1).sum() * len(made) // devices
    return rows


@given(st.integers(0, 10**6), st.integers(1, 3), st.integers(1, 6), st.floats(0, 1))
def test_the_schedule_wastes_few_rows_whenever_images_stop(seed, devices, each, stopping_share):
    rng, slots = np.random.default_rng(seed), devices * each
    early = np.minimum(1 + rng.lognormal(5.5, 1.2, 16 * slots).astype(int), 3000)
    lifetimes = np.where(rng.random(16 * slots) < stopping_share, early, 3000)
    assert simulate(lifetimes, 3000, slots, devices, True) <= 1.05 * lifetimes.sum()


def test_one_image_more_than_the_slots_costs_no_second_batch():
    lifetimes = np.array([2000] * 9 + [0] * 7)
    assert simulate(lifetimes, 2000, 8, 1, False) <= 1.01 * lifetimes.sum()


@pytest.mark.parametrize("devices", [1, 3])
def test_refilled_slots_give_the_same_results_for_few_more_rows(devices, monkeypatch):
    monkeypatch.setattr(group, "_LONG_RUN", 0)
    images, seen = toys.pictures(90), []

    def counting(weights, batch):
        jax.debug.callback(functools.partial(seen.append, len(batch)))
        return toys.exact_logits(weights, batch)

    model, options = querax.JaxModel(counting, toys.weights()), {"budget": 600, "check": False}
    chosen = jax.devices()[:devices]
    result = toys.run(EARLY_STOPPER, model, images, batch_size=6, devices=chosen, **options)
    expected = toys.run(EARLY_STOPPER, toys.host_model(), images, batch_size=6, **options)
    toys.assert_same(result, expected)
    np.testing.assert_array_equal(result.history, expected.history)
    assert 20 < np.sum(result.queries < 300) < 90
    assert result.queries.sum() <= sum(seen) <= 1.05 * result.queries.sum()


def test_a_group_resumes_inside_a_turn_with_the_same_turns():
    images = toys.pictures(20)
    goal = querax.untargeted(toys.ranking(images)[:, 0])
    options = {"key": toys.KEY, "budget": 200, "batch_size": 6, "devices": jax.devices()[:1]}
    session = querax.Session(EARLY_STOPPER, toys.exact(), images, goal, **options)
    stopped, resumed = session.group(0, 20), session.group(0, 20)
    stopped.advance()
    snapshot = stopped.snapshot()
    assert snapshot["turn.steps"] > 0
    resumed.restore(snapshot)
    np.testing.assert_equal(resumed.snapshot(), snapshot)
    for each in (stopped, resumed):
        while not each.done:
            each.advance()
        toys.assert_same(each.result(), session.finish())


def test_the_command_splits_the_cpu_and_caches_its_programs(tmp_path, monkeypatch):
    for name in ("JAX_NUM_CPU_DEVICES", "JAX_COMPILATION_CACHE_DIR"):
        monkeypatch.delenv(name, raising=False)
    images, programs = commands.write_images(tmp_path / "images", 9), []
    for run, budget in (("first", 50), ("second", 80)):
        flags = "--model=commands:announcing_model", "--attack=sparseevo", f"--budget={budget}"
        arguments = commands.attack_command(images, tmp_path / run, *flags)
        process = commands.launch(arguments, XDG_CACHE_HOME=str(tmp_path))
        output, _ = process.communicate(timeout=300)
        assert process.returncode == 0, output
        assert f"{min(querax.memory.cores(), 8)} devices" in output
        programs.append(set(tmp_path.glob("querax/*run_chunk*")))
    assert programs[0] == programs[1] != set()
    assert len(pd.read_csv(next(tmp_path.glob("second/*/*/rows.csv")))) == 9


class RandomTensors(Checkpoint):
    def __init__(self):
        super().__init__({}, "nowhere")
        self.rng = np.random.default_rng(0)

    def take(self, name, *shape):
        if len(shape) == 1:
            return self.rng.uniform(0.5, 1, shape) - name.endswith(("bias", "mean"))
        return self.rng.standard_normal(shape, np.float32) * np.sqrt(2 / np.prod(shape[1:]))


def small_vgg(monkeypatch):
    """VGG's own stages, narrow, and with their features for logits."""
    monkeypatch.setattr(vgg, "_LEVELS", ((4, 2), (4, 2), (4, 3)))
    monkeypatch.setattr(vgg, "Dense", lambda *_: nnx.Linear(1, 1, rngs=nnx.Rngs(0)))
    monkeypatch.setattr(vgg.VGG16, "classify", lambda _, x: x.reshape(len(x), -1))
    return vgg.VGG16(RandomTensors())


@pytest.mark.parametrize("kind", ["basic", "bottleneck", "cifar", "vgg"])
def test_incremental_features_equal_the_plain_ones(kind, monkeypatch):
    monkeypatch.setattr(resnet.ResNet, "classify", lambda _, x: x.reshape(len(x), -1))
    options = {"bottleneck": kind == "bottleneck", "cifar": kind == "cifar", "width": 4}
    plain = (
        small_vgg(monkeypatch)
        if kind == "vgg"
        else resnet.ResNet(RandomTensors(), (1, 2), **options)
    )
    model, rng = querax_models.Incremental(plain, side=9), np.random.default_rng(0)
    shape = (224, 224) if kind == "vgg" else (160, 192)
    known = rng.random((3, *shape, 3), np.float32)
    cache = model.empty_cache(known)
    assert len(cache) == len(plain.stages()) + 1
    both = jax.jit(
        lambda model, images, cache: (model(images), *model.call_with_cache(images, cache))
    )
    cache = both(model, known, cache)[2]
    for _ in range(40):
        images, before = known.copy(), np.asarray(cache[0])
        sides = rng.choice([0, 1, 5, 9, 9, 9, 10], (3, 2))
        for image, (height, width) in zip(images, sides, strict=True):
            room = np.subtract(shape, (height, width))
            top, left = np.clip(rng.integers(-40, room + 40), 0, room)
            image[top : top + height, left : left + width] = rng.random((height, width, 3))
        expected, found, cache = both(model, images, cache)
        np.testing.assert_allclose(found, expected, atol=1e-4)
        too_large = (sides.max(axis=1) > 9) & (sides.min(axis=1) > 0)
        np.testing.assert_array_equal(np.any(cache[0] != before, axis=(1, 2, 3)), too_large)
        known[too_large] = images[too_large]


def test_an_attack_on_an_incremental_model_holds_on_the_plain_one(monkeypatch):
    monkeypatch.setattr(resnet.ResNet, "classify", lambda _, x: x[:, 3::8, 3::8, 0].reshape(-1, 16))
    plain = resnet.ResNet(RandomTensors(), (1,), cifar=True, width=4)
    images, model = toys.pictures(5, (32, 32, 3)), querax_models.Incremental(plain, side=8)
    assert querax.models.as_model(model).empty_cache(images) is not None
    predict = jax.jit(lambda images: plain(images).argmax(axis=1))
    goal = querax.untargeted(predict(images))
    result = toys.run(AdaptiveGSBAK(), model, images, goal, devices=jax.devices(), batch_size=3)
    assert result.found.all()
    assert np.all(predict(result.adversarial) != predict(images))


def test_other_models_cannot_be_incremental(tmp_path, capsys):
    images = commands.write_images(tmp_path / "images")
    assert commands.attack(images, tmp_path / "run", "--incremental") == 1
    assert "only the built-in ResNets and VGG-16" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.skipif(not process.memory_maps(), reason="only Linux limits memory maps")
def test_the_command_frees_old_programs_before_they_use_up_the_memory_maps(tmp_path, monkeypatch):
    held = []
    monkeypatch.setattr(process, "_MOST_MEMORY_MAPS", 0)
    for radius in (1, 2, 3):
        flags = "--model=toys:jax_model", f"--attack=square:radius={radius}", "--budget=5"
        assert (
            commands.attack(
                commands.TESTS / "stored/version1/images", tmp_path / str(radius), *flags
            )
            == 0
        )
        held.append(process.memory_maps())
    assert held[2] - held[1] < 100
