import os

import huggingface_hub.constants
import jax
import pytest
from hypothesis import settings

import toys

jax.config.update("jax_num_cpu_devices", 3)
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True, scope="session")
def private_program_cache(tmp_path_factory):
    """Keeps the commands that tests launch out of the user's cache, but for the hub's files."""
    os.environ.setdefault("HF_HOME", huggingface_hub.constants.HF_HOME)
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(params=toys.ATTACKS, scope="session")
def attack_name(request):
    """Every attack. The scope keeps one attack's tests together, so they share its programs."""
    return request.param


@pytest.fixture
def attack(attack_name):
    return toys.attack(attack_name)
