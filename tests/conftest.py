import jax
import pytest
from hypothesis import settings

from querax_experiments.catalog import ATTACKS

jax.config.update("jax_num_cpu_devices", 3)
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


@pytest.fixture(params=ATTACKS)
def attack(request):
    return ATTACKS[request.param]()
