"""Scores change no bit of a label-only attack's result.

Scores and labels need two programs. XLA's optimiser may add up their sums in different orders,
so this test stands outside the contract suite, where the optimiser is off.
"""

import pytest

import toys
from querax_experiments.catalog import ATTACKS

LABEL_ONLY = [
    name for name, kind in ATTACKS.items() if not (kind.needs_scores or kind.accepts_scores)
]


@pytest.mark.parametrize("attack_name", LABEL_ONLY)
def test_scores_give_the_same_result_as_labels(attack):
    labels_only = toys.host(lambda images: toys.ranking(images)[:, 0], outputs="labels")
    toys.assert_same(toys.run(attack, toys.host_model()), toys.run(attack, labels_only))
