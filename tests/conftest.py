import os

import jax
import pytest
from hypothesis import settings

from querax_experiments.catalog import ATTACKS

jax.config.update("jax_num_cpu_devices", 3)
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


def pytest_configure(config):
    # Compiling is most of the quick tests' time. The slow tests compile as users do.
    if config.option.markexpr == "not slow":
        emitters = " --xla_cpu_use_fusion_emitters=false" * jax.__version__.startswith("0.10.")
        os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=1" + emitters)


@pytest.fixture(params=ATTACKS)
def attack(request):
    return ATTACKS[request.param]()
