import jax.numpy as jnp
import numpy as np
from hypothesis import given
from hypothesis import strategies as st

import querax
from querax.answers import judge

# Few distinct scores, so that ties are common.
scores = st.lists(st.integers(-2, 2), min_size=7, max_size=7).map(np.float32)
orders = st.permutations(range(7))


@given(scores, orders, st.integers(1, 3), st.integers(1, 3))
def test_untargeted_success_needs_k_classes_strictly_above_every_label(scores, order, count, k):
    labels = order[:count]
    goal = querax.untargeted(labels + [-1] * (3 - count), k)
    expected = np.sum(scores > scores[labels].max()) >= k
    assert judge(jnp.asarray(scores), "logits", goal, 0.0).adversarial == expected


@given(scores, orders, st.integers(1, 3))
def test_targeted_success_needs_every_target_strictly_above_the_rest(scores, order, k):
    expected = scores[order[:k]].min() > scores[order[k:]].max()
    verdict = judge(jnp.asarray(scores), "logits", querax.targeted(order[:k]), 0.0)
    assert verdict.adversarial == expected


@given(orders, orders, st.integers(1, 3), st.booleans())
def test_top_labels_and_scores_give_the_same_verdict(ranking, order, k, targeted):
    goal = querax.targeted(order[:k]) if targeted else querax.untargeted(order[:2], k)
    scores = -jnp.argsort(jnp.array(ranking)).astype(jnp.float32)
    from_labels = judge(jnp.array(ranking), "labels", goal, 0.0)
    assert from_labels.adversarial == judge(scores, "logits", goal, 0.0).adversarial


def test_sigmoid_scores_are_not_passed_through_softmax():
    scores = jnp.array([0.9, 0.8, 0.1])
    answer = judge(scores, "sigmoid", querax.untargeted([0]), 0.0).answer
    np.testing.assert_array_equal(answer.probabilities, scores)
    np.testing.assert_allclose(answer.logits, np.log([9, 4, 1 / 9]), rtol=1e-5)


def test_a_hair_past_the_boundary_is_adversarial_but_not_recorded():
    verdict = judge(jnp.array([1.0, 1.00001]), "logits", querax.untargeted([0]), 1e-4)
    assert verdict.adversarial
    assert not verdict.holds
