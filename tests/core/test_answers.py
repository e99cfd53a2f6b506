import chex
import jax.numpy as jnp
import numpy as np
import pytest

import querax
import toys
from gsbak_jax import AdaptiveGSBAK
from querax.answers import judge


def answer(scores, outputs="logits", label=0, k=1):
    return judge(jnp.array(scores), outputs, querax.untargeted([label], k), 0.0).answer


@pytest.mark.parametrize(
    ("scores", "outputs"),
    [
        ([2.0, 1.0, -np.inf, -np.inf], "logits"),
        ([2.0, 1.0, -1e9, -1e9], "logits"),
        ([0.7, 0.2, 0.0, 0.0], "probabilities"),
        ([0.7, 0.2, 0.05, 0.05], "probabilities"),
    ],
)
def test_hidden_classes_lie_below_the_visible_ones(scores, outputs):
    heard = answer(scores, outputs)
    assert heard.valid
    assert heard.visible.tolist() == [True, True, False, False]
    chex.assert_tree_all_finite(heard.logits)
    assert heard.logits[1] > heard.logits[2] == heard.logits[3] > -10
    assert answer(scores, outputs, label=2, k=2).adversarial
    assert not answer(scores, outputs, label=2, k=3).adversarial


@pytest.mark.parametrize("scores", [[0, np.nan, 1], [0, np.inf, 1], [-np.inf] * 3])
def test_unusable_scores_show_nothing(scores):
    heard = answer(scores)
    assert not (heard.valid or heard.adversarial or heard.visible.any())
    chex.assert_tree_all_finite(heard.logits)


def test_classes_masked_by_minus_infinity_are_as_good_as_very_low():
    def masked(low):
        return toys.host(lambda x: np.pad(toys.logits(x), ((0, 0), (0, 3)), constant_values=low))

    result = toys.run(AdaptiveGSBAK(), masked(-np.inf))
    toys.assert_fooled(result)
    toys.assert_same(result, toys.run(AdaptiveGSBAK(), masked(-1e9)))
