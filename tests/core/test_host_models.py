"""The ways in which a host model can ask to be called."""

import threading

import jax
import numpy as np
import pytest

import querax
import toys
from gsbak_jax import GSBAK
from querax.levels import LEVELS


class RoundsOfEight(toys.RandomWalk):
    """Its steps are long enough to outlast rounding to 8 bits."""

    survives_rounding = True

    def round_size(self, shape):
        return 8

    def independent_queries(self, search, task):
        return 8


ATTACK = RoundsOfEight(step_size=0.02)
OPTIONS = {"budget": 60, "check": False, "width": 8}


def test_a_model_can_take_device_arrays():
    class OnDevice(querax.HostModel):
        takes_device_arrays = True

    def function(images):
        assert isinstance(images, jax.Array)
        return toys.logits(images)

    result = toys.run(ATTACK, OnDevice(function), batch_size=32, **OPTIONS | {"check": True})
    toys.assert_same(result, toys.run(ATTACK, toys.host_model(), batch_size=32, **OPTIONS))


def test_calls_are_in_flight_together_and_keep_to_the_batch_size():
    together, sizes = threading.Barrier(4, timeout=60), []

    def service(images):
        together.wait()
        sizes.append(len(images))
        return toys.logits(images)

    result = toys.run(ATTACK, querax.HostModel(service, calls_in_flight=4), batch_size=8, **OPTIONS)
    toys.assert_same(result, toys.run(ATTACK, toys.host_model(), batch_size=32, **OPTIONS))
    assert max(sizes) == 8
    assert sum(sizes) == result.queries.sum()


@pytest.mark.parametrize("from_checkpoint", [False, True])
def test_a_failed_call_costs_the_others_in_flight_nothing(from_checkpoint):
    recorder, lock = toys.Recorder(fail_on_call=14), threading.Lock()

    def service(images):
        with lock:
            return recorder(images)

    model, options = querax.HostModel(service, calls_in_flight=4), {"batch_size": 8, **OPTIONS}
    with pytest.raises(querax.Interrupted, match="down") as caught:
        toys.run(ATTACK, model, **options)
    session = caught.value.session
    if from_checkpoint:
        session = toys.session(ATTACK, model, checkpoint=session.checkpoint(), **options)
    result = session.finish()
    toys.assert_same(result, toys.run(ATTACK, toys.host_model(), batch_size=32, **OPTIONS))
    assert (len(recorder.rows), result.check_queries) == (result.queries.sum(), 0)


def test_a_model_that_takes_8_bit_images_is_sent_no_others():
    recorder, images = toys.Recorder(), toys.pictures() + np.float32(1e-3)
    model = querax.HostModel(recorder, takes_8_bit=True)
    result = toys.run(ATTACK, model, images, width=1)
    assert result.found.any()
    assert len(recorder.rows) == result.queries.sum() + result.check_queries
    assert np.isin(recorder.rows, LEVELS).all()
    with pytest.raises(ValueError, match="only 8-bit"):
        toys.run(GSBAK(), model)
    with pytest.raises(ValueError, match="quantize=True"):
        querax.step(ATTACK, model, querax.init(ATTACK, toys.KEY, images[0], querax.untargeted(0)))


@pytest.mark.parametrize(
    "options", [{"calls_in_flight": 0}, {"calls_in_flight": 2, "backward": toys.backward}]
)
def test_bad_settings_are_refused(options):
    with pytest.raises(ValueError, match="calls_in_flight"):
        querax.HostModel(toys.logits, **options)
