"""A broken model is not a robust one."""

import numpy as np
import pytest

import querax
import toys
from querax import Status

ATTACK = toys.RandomWalk()


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda scores: scores * np.nan, "unusable"),
        (lambda scores: scores * 0, "unusable"),
        (lambda scores: scores[:, :3], "shape changed"),
    ],
    ids=["NaN", "zeros", "fewer classes"],
)
def test_an_outage_stops_the_run_and_spoils_nothing(spoil, cause):
    is_down = True

    def service(images):
        return (
            spoil(toys.logits(images)) if is_down and recorder.calls >= 30 else toys.logits(images)
        )

    recorder = toys.Recorder(service)
    with pytest.raises(querax.Interrupted, match=cause) as caught:
        toys.run(ATTACK, toys.host(recorder))
    is_down = False
    result = caught.value.session.finish()
    toys.assert_same(result, toys.run(ATTACK, toys.host_model()))
    assert len(recorder.rows) == result.queries.sum() + result.check_queries


def test_a_lost_answer_is_asked_for_again():
    def flaky(images):
        scores = toys.logits(images)
        scores[0] *= np.nan if recorder.calls % 7 == 1 else 1
        return scores

    recorder = toys.Recorder(flaky)
    result = toys.run(ATTACK, toys.host(recorder), check=False)
    toys.assert_same(result, toys.run(ATTACK, toys.host_model()))
    assert len(recorder.rows) - result.queries.sum() == result.check_queries > 0


def test_an_image_whose_probes_get_no_answer_is_not_robust_and_is_redone():
    source = toys.pictures()[1]

    def blind_spot(images):
        gaps = np.abs(images - source).max(axis=(1, 2, 3))
        return np.where(((gaps > 0) & (gaps < 0.1))[:, None], np.nan, toys.logits(images))

    first = toys.session(ATTACK, toys.host(blind_spot))
    result = first.finish()
    assert result.status[1] == Status.INVALID_SCORES
    assert result.attacked.tolist() == result.evaluated.tolist() == [True, False, True, True]
    redone = toys.run(ATTACK, toys.host_model(), checkpoint=first.checkpoint())
    toys.assert_same(redone, toys.run(ATTACK, toys.host_model()))
